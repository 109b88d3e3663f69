"""Adapt an image classifier to a new domain from a few labelled images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fewshift.utils.errors import FewshiftError, InputError

if TYPE_CHECKING:
    from fewshift.api import check, evaluate, export, fit, load, strip_model, update_model
    from fewshift.estimator import FeatureClassifier
    from fewshift.model.model import Model
    from fewshift.utils.processes import distributed
    from fewshift.workflow.suggest import suggest

__all__ = [
    "FeatureClassifier",
    "FewshiftError",
    "InputError",
    "Model",
    "check",
    "distributed",
    "evaluate",
    "export",
    "fit",
    "load",
    "strip_model",
    "suggest",
    "update_model",
]
_MODULES = {
    "FeatureClassifier": "estimator",
    "Model": "model.model",
    "distributed": "utils.processes",
    "suggest": "workflow.suggest",
}


def __getattr__(name: str) -> Any:
    # Imports take time, and the command line's help needs none of these.
    if name in __all__:
        return getattr(import_module(f"fewshift.{_MODULES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'fewshift' has no attribute {name!r}")
