"""All options of one `fit`, in their four groups."""

import shlex
from dataclasses import dataclass, field
from typing import Any

from fewshift.options.encoder import EncoderOptions
from fewshift.options.fields import OptionGroup, format_flag, to_list
from fewshift.options.inputs import IMAGE_OPTIONS, InputOptions
from fewshift.options.learner import LearnerOptions
from fewshift.options.presets import SOLVER, resolve_defaults
from fewshift.options.run import RunOptions
from fewshift.utils.errors import InputError

GROUPS: tuple[type[OptionGroup], ...] = (InputOptions, RunOptions, EncoderOptions, LearnerOptions)
FIELDS = {name: field for group in GROUPS for name, field in group.model_fields.items()}
REPEATABLE_OPTIONS = {"backbone", *(k for k, v in FIELDS.items() if isinstance(v.default, list))}

# These do not affect the trained model.
RUNTIME_OPTIONS = {*RunOptions.model_fields, "device", "cuda_graphs", "compile"}
PATH_OPTIONS = {*IMAGE_OPTIONS, "parent", "root", "out", "config", "tensorboard"}
# A benchmark grid sets these itself, or does not use them.
NOT_IN_GRIDS = {
    *InputOptions.model_fields.keys() - {"source_per_class"},
    *RunOptions.model_fields.keys() - {"quiet"},
    *("seed", "method", "sla", "always_answer", "min_precision", "min_recall", "normal_class"),
}


@dataclass(frozen=True)
class Settings:
    inputs: InputOptions
    run: RunOptions
    encoder: EncoderOptions
    learner: LearnerOptions
    given_names: frozenset[str] = field(default=frozenset(), compare=False)  # not defaulted

    def __post_init__(self) -> None:
        learner, count = self.learner, len(self.encoder.backbone_names)
        if count > 1 and (learner.tune or learner.method != SOLVER):
            option = "--tune" if learner.tune else f"--method {learner.method_name}"
            raise InputError(
                f"{option} takes one --backbone; got {count}. Several backbones require "
                f"--method {SOLVER} without --tune."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the options that determine the result, as JSON values."""
        values: dict[str, Any] = {}
        for group in (self.inputs, self.encoder, self.learner):
            values |= group.model_dump(
                mode="json", exclude={"backbone", "method", *RUNTIME_OPTIONS}
            )
        names = self.encoder.backbone_names
        backbone = names if len(names) > 1 else names[0]
        return values | {"method": self.learner.method_name, "backbone": backbone}


def format_fit_command(options: dict[str, Any], out: str = "again") -> str:
    """Return a command with the non-default `options` of `Settings.to_dict`."""
    # These determine the other defaults, so they are always stated.
    explicit = ("mode", "method", "backbone")
    defaults = resolve_defaults({k: value for k, value in options.items() if value is not None})
    words = ["fewshift", "fit"]
    for name, info in FIELDS.items():
        value, flag = options.get(name), format_flag(name)
        if value is None or (name not in explicit and value == defaults.get(name, info.default)):
            continue
        if isinstance(value, bool):
            words.append(flag if value else format_flag(f"no_{name}"))
        elif isinstance(value, dict):
            pairs = (f"{key}={item}" for key, item in value.items() if item is not None)
            words += [word for pair in pairs for word in (flag, pair)]
        elif name in REPEATABLE_OPTIONS:
            words += [word for item in to_list(value) for word in (flag, str(item))]
        else:
            words += [flag, ",".join(map(str, to_list(value)))]
    return shlex.join([*words, "--out", out])
