"""The options of one training run, with all defaults resolved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fewshift.methods.base import Method
from fewshift.options.inputs import Role
from fewshift.options.learner import LearnerOptions, MethodOptions
from fewshift.options.presets import SHORT_WARMUP_METHODS
from fewshift.training.modes import Mode

_INTERVAL_PROPORTION = 0.05


@dataclass(frozen=True)
class TrainingPlan:
    method: type[Method]
    method_options: MethodOptions
    seed: int
    steps: int
    batch_sizes: tuple[int, int, int]  # source, labelled, unlabelled
    head_rate: float
    backbone_rate: float
    validation_interval: int
    bottleneck: bool
    classifier: str
    sla: bool
    corrector: str
    alpha: float
    alpha_ramp: int
    temperature: float
    warmup: int
    interval: int

    @classmethod
    def from_options(
        cls,
        options: LearnerOptions,
        method: type[Method],
        method_options: MethodOptions,
        mode: Mode,
        set_sizes: Mapping[Role, int],
    ) -> "TrainingPlan":
        def compute_interval(role: Role) -> int:
            min_interval = math.ceil(set_sizes[role] / mode.inference_images_per_step)
            return max(1, round(_INTERVAL_PROPORTION * options.steps), min_interval)

        source, labeled, unlabeled = (
            max(2, round(multiplier * options.batch_size)) for multiplier in method.batch_shares
        )
        backbone_rate = options.backbone_rate
        resolved: dict[str, Any] = {
            "method": method,
            "method_options": method_options,
            "batch_sizes": (source, labeled, options.unlabeled_batch_size or unlabeled),
            "backbone_rate": mode.default_backbone_rate if backbone_rate is None else backbone_rate,
            "validation_interval": options.validation_interval or compute_interval("validation"),
            "alpha_ramp": options.alpha_ramp or 1,
            "warmup": resolve_warmup(options),
            "interval": options.interval or compute_interval("unlabeled"),
        }
        unchanged = {
            name: getattr(options, name) for name in cls.__dataclass_fields__.keys() - resolved
        }
        return cls(**unchanged, **resolved)


def resolve_warmup(options: LearnerOptions) -> int:
    proportion = 0.05 if options.preset_method in SHORT_WARMUP_METHODS else 0.2
    return int(proportion * options.steps) if options.warmup is None else options.warmup
