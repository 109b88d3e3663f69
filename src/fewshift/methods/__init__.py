"""The built-in methods, one per module, and the public API for custom methods."""

from fewshift.utils.errors import require_pytorch

require_pytorch("Every --method except the default")

from fewshift.methods.base import Iteration, Method, Setup, paper_sgd
from fewshift.methods.supervised import Supervised, SupervisedOptions
from fewshift.options.learner import MethodOptions

__all__ = [
    "Iteration",
    "Method",
    "MethodOptions",
    "Setup",
    "Supervised",
    "SupervisedOptions",
    "paper_sgd",
]
