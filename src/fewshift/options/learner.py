"""Options for the learner: method, training hyperparameters, SLA and decision rule."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fewshift.options.fields import (
    AnyCase,
    Name,
    OptionGroup,
    define_option,
    normalize_case,
    to_mapping,
)
from fewshift.options.presets import (
    BACKBONE_LEARNING_RATE,
    FROZEN,
    LEARNERS,
    METHODS,
    ORIGINAL,
    PRESETS,
    SOLVER,
    TRANSFORMER_LEARNING_RATE,
    TUNED_BLOCKS,
    describe_defaults,
    get_preset_method,
)

Corrector = Literal["ppc", "labeled-centres", "self", "ideal-centres", "ideal-model"]
ORACLES = ("ideal-centres", "ideal-model")  # these use the unlabelled set's ground truth
_Recall = Annotated[float, Field(gt=0, lt=1)]


class MethodOptions(OptionGroup):
    """Base class of a method's hyperparameters, which `--method-options` sets."""


class LearnerOptions(OptionGroup):
    """Training options. None selects a default that depends on the backbone or the data."""

    always_answer: bool = define_option(False, "Decisions", "", "Never answer (none).")
    min_precision: float | None = define_option(
        None,
        "Decisions",
        "P",
        "Mark predictions for review, so the rest are this often right.",
        gt=0,
        lt=1,
    )
    min_recall: Annotated[dict[Name, _Recall], BeforeValidator(to_mapping)] = define_option(
        {},
        "Decisions",
        "CLASS=P",
        "This share of CLASS gets its label or is marked for review. Repeatable.",
    )
    normal_class: Name | None = define_option(
        None, "Decisions", "CLASS", "The class with no defect. Others may lie in a small region."
    )

    mode: Annotated[Literal["frozen", "finetune"], AnyCase] = define_option(
        "frozen", "Training", "MODE", "frozen trains a head; finetune trains all."
    )
    tune: bool = define_option(
        False, "Training", "", "Also train the end of the backbone. It takes minutes."
    )
    preset: str | None = define_option(
        None, "Training", "NAME", f"The paper's settings for {', '.join(PRESETS)}."
    )
    recipe: Annotated[Literal["sla", "original"], AnyCase] = define_option(
        "sla", "Training", "NAME", "Train as SLA's authors do, or as each method's own: original."
    )
    preset_of: str | None = define_option(
        None, "Training", "NAME", "Give a method of your own the settings of this built-in one."
    )
    seed: int = define_option(0, "Training", "N", "Decides every random draw.", ge=0)
    bottleneck: bool = define_option(
        True, "Training", "", "Put a linear layer before the classifier."
    )
    classifier: Annotated[Literal["linear", "ppc"], AnyCase] = define_option(
        "linear", "Training", "NAME", "What predicts: linear, or ppc for the nearest pseudo centre."
    )
    cuda_graphs: bool = define_option(True, "Training", "", "Finetune faster, in more GPU memory.")
    compile: bool = define_option(
        False, "Training", "", "Compile the CUDA graphs. It pays in long runs."
    )
    method: Any = define_option(
        None,
        "Training",
        "NAME",
        f"{', '.join(LEARNERS)}, or FILE.py:Class. {describe_defaults('method')}",
    )
    method_options: Annotated[dict[str, Any], BeforeValidator(to_mapping)] = define_option(
        {}, "Training", "NAME=VALUE", "A constant of the method. Repeat for more."
    )
    steps: int = define_option(
        None, "Training", "N", f"Iterations. {describe_defaults('steps')}", ge=1
    )
    batch_size: int = define_option(
        24, "Training", "N", "Images from each set per iteration.", ge=2
    )
    unlabeled_batch_size: int | None = define_option(
        None, "Training", "N", "Another batch size for the unlabelled set.", ge=2
    )
    head_rate: float = define_option(
        None, "Training", "X", "The head's learning rate. Default: by mode and method.", gt=0
    )
    backbone_rate: float | None = define_option(
        None,
        "Training",
        "X",
        f"The backbone's learning rate. Default: {BACKBONE_LEARNING_RATE}, or "
        f"{TRANSFORMER_LEARNING_RATE} to finetune a vision transformer.",
        ge=0,
    )
    validation_interval: int | None = define_option(
        None, "Training", "N", "Steps between validations. Default: 5% of --steps.", ge=1
    )
    warm_start: bool = define_option(
        False, "Training", "", f"Start finetuning from the head that {SOLVER} finds."
    )
    last_blocks: int | None = define_option(
        None,
        "Training",
        "N",
        f"Train only the last N blocks. --tune has {TUNED_BLOCKS}.",
        ge=1,
    )
    flip: bool = define_option(True, "Training", "", "Mirror half the images when finetuning.")
    unlabeled_padding: float = define_option(
        0, "Training", "X", "How far unlabelled crops may pass the edge, as a share.", ge=0, le=0.5
    )
    feature_dropout: float = define_option(
        0.5, "Training", "X", "The share of features that a frozen strong view drops.", ge=0, lt=1
    )

    sla: bool = define_option(True, "SLA", "", "Adapt the source labels to the target.")
    corrector: Annotated[Corrector, AnyCase] = define_option(
        "ppc", "SLA", "NAME", "What the labels move towards: ppc, labeled-centres or self."
    )
    alpha: float = define_option(0.3, "SLA", "X", "How far the labels move.", ge=0, le=1)
    alpha_ramp: int | None = define_option(
        None, "SLA", "N", "Grow alpha over this many steps, in place of a warm-up.", ge=1
    )
    temperature: float = define_option(
        0.6, "SLA", "X", "Multiplies distances to the centres.", gt=0
    )
    warmup: int | None = define_option(
        None, "SLA", "N", "Steps before SLA starts. Default: 5% or 20% of --steps.", ge=0
    )
    interval: int | None = define_option(
        None, "SLA", "N", "Steps between rebuilds of the centres. Default: 5% of --steps.", ge=1
    )

    @field_validator("preset", "preset_of")
    @classmethod
    def _validate_preset_name(cls, name: str, info: Any) -> str:
        valid_names = PRESETS if info.field_name == "preset" else METHODS
        if (name := normalize_case(name)) not in valid_names:
            raise ValueError(f"should be one of {', '.join(valid_names)}")
        return str(name)

    @field_validator("method")
    @classmethod
    def _validate_method(cls, method: Any) -> Any:
        if isinstance(method, type) or (isinstance(method, str) and ":" in method):
            return method
        if normalize_case(method) not in LEARNERS:
            raise ValueError(f"should be one of {', '.join(LEARNERS)}, or FILE.py:Class")
        return normalize_case(method)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.sla and self.warmup is not None and self.warmup >= self.steps:
            raise ValueError(
                f"A warm-up of {self.warmup:,} steps leaves SLA none of the run's {self.steps:,}. "
                "Lower --warmup, raise --steps, or use --no-sla."
            )
        if self.tune and (self.method != SOLVER or self.mode != "frozen"):
            raise ValueError(
                f"--tune is for the default method, {SOLVER}, with --mode frozen; got --method "
                f"{self.method_name} and --mode {self.mode}. To train the last blocks with "
                "another method, use --mode finetune and --last-blocks."
            )
        if self.normal_class and (self.tune or self.method != SOLVER):
            option = "--tune" if self.tune else f"--method {self.method_name}"
            raise ValueError(
                f"--normal-class needs --method {SOLVER} without --tune; got {option}."
            )
        if self.mode == "frozen" and self.warm_start:
            raise ValueError("--warm-start needs --mode finetune.")
        if self.mode == "frozen" and self.last_blocks and not self.tune:
            raise ValueError("--last-blocks needs --tune, or --mode finetune.")
        if self.mode == "frozen" and self.recipe == "original":
            raise ValueError("--recipe original needs --mode finetune, or a --preset.")
        return self

    @property
    def method_name(self) -> str:
        method = self.method
        return method if isinstance(method, str) else f"{method.__module__}:{method.__name__}"

    @property
    def preset_method(self) -> str:
        """The built-in method whose defaults apply."""
        return get_preset_method(self.method, self.preset_of)

    def preset_method_options(self) -> dict[str, Any]:
        """Return the method options from all applicable presets; later presets take precedence."""
        presets = [PRESETS[self.preset]] if self.preset else [FROZEN] * (self.mode == "frozen")
        presets += [ORIGINAL] * (self.recipe == "original")
        return {
            name: value
            for preset in presets
            for name, value in preset.method_options(self.preset_method).items()
        }
