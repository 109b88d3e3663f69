"""The types of options, which parse the text of flags and the values of TOML files."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
)

from fewshift.options.frames import InMemoryTable, is_frame
from fewshift.utils.limits import MAX_IMAGE_SIDE


class OptionGroup(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def define_option(default: Any, section: str, metavar: str, description: str, **bounds: Any) -> Any:
    """Return a pydantic field with the metadata of `--help`."""
    extra: dict[str, Any] = {"section": section, "metavar": metavar}
    return Field(default, description=description, json_schema_extra=extra, **bounds)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def to_mapping(value: Any) -> Any:
    """Parse NAME=VALUE strings. Other types pass through to validation."""
    if not isinstance(value, list | str):
        return value
    mapping: dict[str, str] = {}
    for pair in to_list(value):
        name, separator, text = str(pair).partition("=")
        if not separator:
            raise ValueError("should be NAME=VALUE")
        if mapping.setdefault(name, text) != text:
            raise ValueError(f"should give {name} only one value")
    return mapping


def to_image_source(value: Any) -> Path | InMemoryTable:
    if isinstance(value, InMemoryTable):
        return value
    if is_frame(value):
        return InMemoryTable.from_frame(value)
    try:
        return Path(_require_nonempty(value)).expanduser()
    except TypeError:
        raise ValueError("should be a path or a data frame") from None


def _require_nonempty(value: Any) -> Any:
    if value == "":  # an unset shell variable, which would otherwise mean the working directory
        raise ValueError("should be a path")
    return value


def _parse_size(value: Any) -> Any:
    sides = to_list(re.split("[x,]", value.lower()) if isinstance(value, str) else value)
    return tuple(sides) * 2 if len(sides) == 1 else sides


def _split_channels(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


AnyCase = BeforeValidator(normalize_case)
UserPath = Annotated[Path, BeforeValidator(_require_nonempty), AfterValidator(Path.expanduser)]
ImageSource = Annotated[
    Path | InMemoryTable, PlainValidator(to_image_source), PlainSerializer(str, return_type=str)
]
ImageSources = Annotated[list[ImageSource], BeforeValidator(to_list)]
Name = Annotated[str, Field(pattern=r"\S", coerce_numbers_to_str=True)]
Side = Annotated[int, Field(ge=8, le=MAX_IMAGE_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_parse_size)]
Means = Annotated[tuple[float, float, float], BeforeValidator(_split_channels)]
StandardDeviations = Annotated[
    tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(_split_channels)
]
