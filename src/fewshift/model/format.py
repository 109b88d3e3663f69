"""The two files of a saved model. `docs/models.md` specifies them."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fewshift.data.levels import Levels
from fewshift.data.names import casefold_name
from fewshift.features.description import EncoderDescription, Tiling, Weights
from fewshift.model.migration import migrate_description
from fewshift.model.provenance import Provenance, read_provenance
from fewshift.utils.errors import InputError
from fewshift.utils.limits import MAX_BACKBONES, MAX_CLASSES, MAX_DESCRIPTION_BYTES

FORMAT_VERSION = 5
DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
MODEL_FILES = (DESCRIPTION_FILE, WEIGHTS_FILE)


class Description(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    classes: Annotated[list[str], Field(min_length=2, max_length=MAX_CLASSES)]
    encoder: EncoderDescription
    extra_encoders: Annotated[list[EncoderDescription], Field(max_length=MAX_BACKBONES - 1)] = []
    tiling: Tiling | None = None  # of the patch detector
    levels: Levels
    settings: dict[str, Any]
    identity: dict[str, Any]
    provenance: Provenance

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(set(map(casefold_name, self.classes))) < len(self.classes) or "" in self.classes:
            raise ValueError("a class's name is empty or repeated")
        if any(level.white <= level.black for level in self.levels.values()):
            raise ValueError("a white level is not above its black level")
        return self


class StoredModel(NamedTuple):
    description: Description
    tensors: Weights
    document: dict[str, Any]  # the description before any migration
    described_in: Path


def serialize_model(description: Description, tensors: Weights) -> tuple[dict[str, bytes], str]:
    """Return the content of each file, and the checksum of the weights."""
    checksum = hashlib.sha256(weights := save(tensors)).hexdigest()
    excluded = {name for name in ("extra_encoders", "tiling") if not getattr(description, name)}
    document = {
        "format": "fewshift",
        "format_version": FORMAT_VERSION,
        "weights_sha256": checksum,
        **description.model_dump(mode="json", exclude=excluded),
    }
    return {WEIGHTS_FILE: weights, DESCRIPTION_FILE: to_json(document)}, checksum


def deserialize_model(directory: Path, described_in: Sequence[Path]) -> StoredModel:
    """Read the weights in `directory`, with the description in `described_in` that matches them."""
    if not (candidates := [path for path in described_in if (path / DESCRIPTION_FILE).exists()]):
        read_document(directory)  # raises an error that names the missing file
    checksum = hashlib.sha256(weights := read_bytes(directory / WEIGHTS_FILE)).hexdigest()
    for candidate in candidates:
        document = read_document(candidate)
        if document.get("weights_sha256") == checksum:
            break
    else:
        raise InputError(
            f"{directory / WEIGHTS_FILE} is truncated, damaged or from another run: "
            f"its checksum is not the one in {DESCRIPTION_FILE}."
        )
    file, version = directory / DESCRIPTION_FILE, document.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{file} has format version {version}, and this fewshift reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade fewshift."
        )
    provenance = {"provenance": read_provenance(document, file)}
    try:
        tensors = load(weights)
        description = Description.model_validate(
            migrate_description(document, tensors) | provenance
        )
        return StoredModel(description, tensors, document, candidate)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or "model"
        raise InputError(f"{file} is damaged: {location}: {first['msg']}.") from None
    except (LookupError, SafetensorError, StopIteration, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged, or its weights are: {error!r}.") from error


def read_document(directory: Path) -> dict[str, Any]:
    """Return the description as plain JSON, of any format version."""
    file = directory / DESCRIPTION_FILE
    if not file.exists():
        raise InputError(f"{directory} does not hold a finished run: it has no {file.name}.")
    document = read_json(file)
    if not isinstance(document, dict) or document.get("format") != "fewshift":
        raise InputError(f"{file} is not a fewshift model.")
    return document


def read_json(file: Path) -> Any:
    data = read_bytes(file, MAX_DESCRIPTION_BYTES)
    try:
        return json.loads(data)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{file} is truncated or damaged: {error}") from error


def to_json(value: object, indent: int | None = 2) -> bytes:
    return json.dumps(value, indent=indent).encode() + b"\n"


def read_bytes(file: Path, max_size: int | None = None) -> bytes:
    if file.exists() and not file.is_file():  # reading a device or a pipe might never end
        raise InputError(f"{file} is not a file.")
    try:
        if max_size and file.stat().st_size > max_size:
            raise InputError(f"{file} is past the limit of {max_size // 10**6:,} MB.")
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
