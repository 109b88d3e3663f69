"""Expand a grid specification into the settings of each run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from fewshift.benchmark.datasets import Benchmark, DomainPair
from fewshift.options.fields import UserPath, format_flag, to_mapping
from fewshift.options.learner import ORACLES, LearnerOptions
from fewshift.options.loading import load_settings, parse_pairs
from fewshift.options.presets import LEARNERS, METHODS
from fewshift.options.settings import NOT_IN_GRIDS, Settings
from fewshift.utils.errors import InputError
from fewshift.workflow.learner import create_learner

# "control" is SLA with alpha=0. Unlike "plain", it restarts the learning-rate schedule.
Variant = Literal["plain", "control", "sla"]

_ADAPTATION_OPTIONS = ("corrector", "alpha_ramp", "temperature", "interval")
_SLA_OPTIONS = ("alpha", "warmup", *_ADAPTATION_OPTIONS)


def _coerce_to_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list | tuple | range) else [value]


_NonEmptyList = BeforeValidator(_coerce_to_list), Field(min_length=1)


class Grid(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    root: UserPath | None = None
    lists: UserPath | None = None
    tasks: Annotated[list[str], *_NonEmptyList] | None = None
    shots: Annotated[list[PositiveInt], *_NonEmptyList] = [1, 3]
    seeds: Annotated[list[NonNegativeInt], *_NonEmptyList] = [0, 1, 2]
    methods: Annotated[list[Any], *_NonEmptyList] = list(METHODS)
    variants: Annotated[list[Variant], *_NonEmptyList] = ["plain", "control", "sla"]
    vary: Annotated[
        dict[str, Annotated[list[Any], *_NonEmptyList]], BeforeValidator(to_mapping)
    ] = {}


@dataclass(frozen=True)
class RunConfig:
    """The settings shared by the runs of one table row, across tasks and seeds."""

    title: str
    variant: Variant
    settings: Settings
    vary_description: str = ""  # the `--vary` values, formatted for display

    @property
    def options(self) -> dict[str, Any]:
        """The options that affect the result. Runs with equal options are deduplicated."""
        unused_by_variant = {"plain": _SLA_OPTIONS, "control": _ADAPTATION_OPTIONS, "sla": ()}
        ignored = {*NOT_IN_GRIDS, *unused_by_variant[self.variant], "preset", "preset_of"}
        options = {k: v for k, v in self.settings.to_dict().items() if k not in ignored}
        if self.settings.learner.method not in LEARNERS:
            options["method"] = self.title  # the code is identified by its hash, not its path
        method_options = options.pop("method_options")
        return options | {f"method_options.{name}": method_options[name] for name in method_options}


@dataclass(frozen=True)
class GridCell:
    config: RunConfig
    task: DomainPair
    shots: int
    seed: int

    def __str__(self) -> str:
        config = self.config
        oracle_suffix = " [oracle]" if config.settings.learner.corrector in ORACLES else ""
        description = f"{config.title}, {config.variant}{config.vary_description}{oracle_suffix}"
        return f"{self.task}, {self.shots}-shot, seed {self.seed}: {description}"


def expand_grid(grid: Grid, dataset: Benchmark, options: dict[str, Any]) -> list[GridCell]:
    """Return the grid's cells in seed-major order, so a partial grid has complete seeds."""
    tasks = [dataset.parse_task(text) for text in grid.tasks] if grid.tasks else dataset.tasks
    configs = [
        replace(
            build_run_config(
                method, variant, _resolve_grid_options(method, varied_options, grid, dataset)
            ),
            vary_description=description,
        )
        for varied_options, description in _expand_variations(grid.vary, options)
        for method in grid.methods
        for variant in grid.variants
    ]
    methods_by_title: dict[str, object] = {}
    for config in configs:
        if (
            methods_by_title.setdefault(config.title, method := config.settings.learner.method)
            != method
        ):
            raise InputError(f"Two of --methods have the title {config.title!r}. Change one.")
    combinations = product(grid.seeds, tasks, grid.shots, configs)
    return [GridCell(config, task, shots, seed) for seed, task, shots, config in combinations]


def build_run_config(method: Any, variant: Variant, options: dict[str, Any]) -> RunConfig:
    """Resolve the settings of `method`, and reset the SLA options that `variant` does not use."""
    settings = load_settings(
        {**options, "source": ".", "method": method, "sla": variant != "plain"}
    )
    if (backbone_count := len(settings.encoder.backbone_names)) > 1:
        raise InputError(
            f"A benchmark takes one --backbone; got {backbone_count}. To compare backbones, use "
            "--vary backbone=A,B."
        )
    learner = create_learner(learner_options := settings.learner)
    resolved = learner.resolve_options()
    if variant == "sla" and learner_options.alpha == 0:
        variant = "control"
    if variant != "sla":
        resolved |= {
            name: LearnerOptions.model_fields[name].default for name in _ADAPTATION_OPTIONS
        }
        resolved |= {"alpha": 0.0, "interval": learner_options.interval}
    return RunConfig(
        learner.title,
        variant,
        replace(settings, learner=learner_options.model_copy(update=resolved)),
    )


def _resolve_grid_options(
    method: Any, options: dict[str, Any], grid: Grid, dataset: Benchmark
) -> dict[str, Any]:
    """Return `options` plus the dataset's preset, minus the `method_options` of other methods."""

    def get_method_option_names(method: Any) -> set[str]:
        settings = load_settings({"source": ".", "method": method})
        return set(create_learner(settings.learner).method_options.model_dump())

    other_method_keys = set().union(
        *map(get_method_option_names, grid.methods)
    ) - get_method_option_names(method)
    method_options = {
        k: v for k, v in options["method_options"].items() if k not in other_method_keys
    }
    uses_preset = dataset.lists_subdirectory and str(options.get("mode")).lower() != "frozen"
    return (
        ({"preset": dataset.name} if uses_preset else {})
        | options
        | {"method_options": method_options}
    )


def _expand_variations(
    vary: dict[str, list[Any]], options: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the options and the display text for each combination of the `vary` values."""
    names = [name.removeprefix("--").replace("-", "_") for name in vary]
    if disallowed := [name for name in [*names, *options] if name in NOT_IN_GRIDS]:
        raise InputError(
            f"{format_flag(disallowed[0])} is not an option of a grid, which has --tasks, "
            "--shots, --seeds, --methods and --variants."
        )
    for values in product(*vary.values()):
        varied_options = dict(options)
        method_options = parse_pairs(options.get("method_options"), "--method-options")
        for name, value in zip(names, values, strict=True):
            key = name.removeprefix("method_options.")
            (varied_options if key == name else method_options)[key] = value
        description = "".join(
            f", {name}={value}" for name, value in zip(names, values, strict=True)
        )
        yield varied_options | {"method_options": method_options}, description
