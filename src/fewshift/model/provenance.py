"""A model's id and origin, which `fewshift info` shows."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, ValidationError

from fewshift.model.results import Result
from fewshift.options.fields import to_list
from fewshift.options.inputs import Role
from fewshift.utils.errors import InputError

ModelId = Annotated[str, Field(pattern=r"^model-[0-9a-f]{16}$")]


class InputSummary(Result):
    """The images of one role."""

    images: int
    digest: str  # of their content, labels, groups and domains
    per_class: dict[str, int]


class Provenance(Result):
    """A model of format 4 or earlier has only an `id`."""

    id: ModelId
    created: str | None = None  # ISO 8601, in UTC
    version: str | None = None  # of fewshift
    parent: ModelId | None = None
    source_runs: list[ModelId] = []
    inputs: dict[Role, InputSummary] = {}


def compute_model_id(description: object, tensors: Mapping[str, Any]) -> str:
    """Hash a JSON `description` and `tensors`, so that equal models have equal ids."""
    digest = hashlib.sha256(json.dumps(description).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + np.asarray(tensors[name]).tobytes())
    return f"model-{digest.hexdigest()[:16]}"  # a spreadsheet could parse bare digits as a number


def read_provenance(document: dict[str, Any], file: Path) -> Provenance:
    """Return the provenance in `document`, the content of the model description `file`."""
    if "provenance" not in document:
        return Provenance(id=compute_model_id(document.get("weights_sha256"), {}))
    try:
        return Provenance.model_validate(document["provenance"])
    except ValidationError as error:
        raise InputError(f"{file} is damaged: provenance: {error.errors()[0]['msg']}.") from None


def build_info(provenance: Provenance, classes: Any, settings: Any) -> dict[str, Any]:
    """Return what `fewshift info --json` prints."""
    info = provenance.model_dump(mode="json")
    settings = settings if isinstance(settings, dict) else {}
    for role, summary in info["inputs"].items():
        summary["paths"] = to_list(settings.get(role))
    return info | {"classes": to_list(classes), "settings": settings}
