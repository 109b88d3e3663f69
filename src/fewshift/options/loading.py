"""Merging the options: flags or keywords, then the TOML file, then the preset."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fewshift.options.encoder import is_weights_file, normalize_backbone
from fewshift.options.fields import format_flag, to_list, to_mapping
from fewshift.options.inputs import IMAGE_OPTIONS, ReadingOptions
from fewshift.options.learner import LearnerOptions
from fewshift.options.presets import resolve_defaults
from fewshift.options.settings import FIELDS, GROUPS, PATH_OPTIONS, Settings
from fewshift.utils.errors import InputError, suggest_spelling
from fewshift.utils.progress import log

Options = TypeVar("Options", bound=BaseModel)


def load_settings(
    options: Mapping[str, Any], inherited: Mapping[str, Any] | None = None
) -> Settings:
    """Validate `options`, in which None means not given. `inherited` values replace defaults."""
    given = {name: value for name, value in options.items() if value is not None}
    config = _read_toml(Path(given["config"]).expanduser()) if given.get("config") else {}
    origins = {name: f"{given['config']}: {name}" for name in config if name not in given}
    values = config | given
    for name in config.keys() & given.keys():
        values[name] = _merge_values(name, config[name], given[name])
    if unknown := next((name for name in values if name not in FIELDS), None):
        raise InputError(_describe_unknown(unknown, origins, FIELDS))
    values = normalize_backbone(values)
    given_names = frozenset(values)
    values = {k: v for k, v in (inherited or {}).items() if v is not None} | values
    values = resolve_defaults(values) | values
    groups: list[Any] = [
        validate_options(group, {k: values[k] for k in values if k in group.model_fields}, origins)
        for group in GROUPS
    ]
    inputs, run, encoder, learner = groups
    return Settings(inputs, run, encoder, learner, given_names)


def _merge_values(name: str, configured: Any, given: Any) -> Any:
    """Labels and class declarations accumulate. Any other flag overrides the file."""
    if name in ("labeled", "new_class"):
        return to_list(configured) + to_list(given)
    if name in ("method_options", "rename", "min_recall"):
        return parse_pairs(configured, format_flag(name)) | parse_pairs(given, format_flag(name))
    if name in IMAGE_OPTIONS:
        replaced = ", ".join(map(str, to_list(configured)))
        log.warning("%s replaces %s of --config.", format_flag(name), replaced)
    return given


def load_reading_options(options: Mapping[str, Any]) -> ReadingOptions:
    given = {name: value for name, value in options.items() if value is not None}
    return validate_options(ReadingOptions, given, {})


def load_method_options(options: LearnerOptions, model: type[Options]) -> Options:
    """A method that uses another's preset gets those of its constants that `model` has too."""
    preset = {k: v for k, v in options.preset_method_options().items() if k in model.model_fields}
    origins = {name: f"--method-options {name}" for name in options.method_options}
    return validate_options(model, preset | options.method_options, origins)


def parse_pairs(value: Any, option: str) -> dict[str, Any]:
    """Parse a list of NAME=VALUE, a mapping or None."""
    try:
        return dict(to_mapping(value or {}))
    except (TypeError, ValueError):
        raise InputError(
            f"{option} should be NAME=VALUE, once for each name; got {value!r}."
        ) from None


def validate_options(
    model: type[Options], values: Mapping[str, Any], origins: Mapping[str, str]
) -> Options:
    """Build `model`. An error names the option by its entry in `origins`, or else as a flag."""
    try:
        return model.model_validate(dict(values))
    except ValidationError as error:
        # A misspelt name also makes the correct one missing, and is the more useful to report.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise InputError(_describe_error(first, values, origins, model.model_fields)) from None


def _describe_error(
    detail: Mapping[str, Any],
    values: Mapping[str, Any],
    origins: Mapping[str, str],
    known: Iterable[str],
) -> str:
    reason: str = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not detail["loc"]:
        return reason
    name = str(detail["loc"][0])
    origin = origins.get(name, format_flag(name))
    if detail["type"] == "extra_forbidden":
        return _describe_unknown(name, origins, known)
    if name not in values:
        return f"{origin} is required."
    if detail["type"] in ("missing", "too_long"):
        reason = "has the wrong number of values"
    return f"{origin} {reason}; got {values[name]!r}."


def _describe_unknown(name: str, origins: Mapping[str, str], known: Iterable[str]) -> str:
    return f"{origins.get(name, name)} is not an option.{suggest_spelling(name, known)}"


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read --config {file}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"--config {file} is not valid UTF-8 TOML: {error}") from error
    options = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_")) in options:
            raise InputError(f"--config {file} sets {name} twice, once as {key}.")
        options[name] = _resolve_paths(file, value, name in PATH_OPTIONS)
    return options


def _resolve_paths(file: Path, value: Any, is_path_option: bool) -> Any:
    if isinstance(value, list):
        return [_resolve_paths(file, item, is_path_option) for item in value]
    if not (value and isinstance(value, str)):
        return value
    is_path = is_path_option or is_weights_file(value) or re.search(r"\.py:\w+$", value.lower())
    return str(file.parent / os.path.expanduser(value)) if is_path else value
