"""Group stored runs into table rows, and compute the paired gain between two rows."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from scipy.stats import t as student_t

from fewshift.benchmark.datasets import DomainPair
from fewshift.benchmark.store import Run
from fewshift.options.presets import METHODS
from fewshift.utils.errors import InputError

_VARIANT_SUFFIXES = {"plain": "", "control": ", α = 0", "sla": " + SLA"}  # noqa: RUF001


class Gain(NamedTuple):
    mean: float
    interval: tuple[float, float] | None  # 95% confidence interval; None if pair_count is 1
    pair_count: int
    is_complete: bool  # True if no pair is missing


@dataclass(eq=False)
class Row:
    """Runs that differ only in task and seed."""

    runs: list[Run]
    name: str = ""

    @property
    def first_run(self) -> Run:
        return self.runs[0]

    def get_scores(self, score: str) -> dict[tuple[DomainPair, int], float]:
        return {(run.task, run.seed): run.scores[score] for run in self.runs if score in run.scores}

    def find_differing_options(self, other: "Row") -> list[str]:
        """Return the names of the options that both rows have, with different values."""
        options, other_options = self.first_run.options, other.first_run.options
        return [name for name in options if other_options.get(name, options[name]) != options[name]]


def group_runs(runs: Iterable[Run]) -> list[Row]:
    """Group `runs` into rows, sorted in the paper's order.

    A row's name includes the options that differ among rows of the same method and variant.
    """
    grouped: dict[str, Row] = {}
    for run in sorted(runs, key=lambda run: run.seed):
        key = json.dumps([run.method, run.variant, run.options], sort_keys=True)
        grouped.setdefault(key, Row([])).runs.append(run)
    rows = list(grouped.values())
    for row in rows:
        run = row.first_run
        similar_rows = [
            other
            for other in rows
            if (other.first_run.method, other.first_run.variant) == (run.method, run.variant)
        ]
        differing_options = {
            name for other in similar_rows for name in row.find_differing_options(other)
        }
        if run.options.get("corrector", "ppc") != "ppc":
            differing_options.add("corrector")
        option_labels = [
            f"{k}={v}" for k, v in run.options.items() if k in differing_options and v is not None
        ]
        row.name = (
            run.method
            + _VARIANT_SUFFIXES[run.variant]
            + (f" ({', '.join(option_labels)})" if option_labels else "")
        )
        row.name = row.name.replace("method_options.", "") + " [oracle]" * run.is_oracle
    return sorted(rows, key=_get_sort_key)


def _get_sort_key(row: Row) -> tuple[Any, ...]:
    run, method_names = row.first_run, list(METHODS)
    rank = (
        method_names.index(name)
        if (name := normalize_method_name(run.method)) in method_names
        else len(method_names)
    )
    values = [
        (0, v, "") if isinstance(v, int | float) else (1, 0, str(v)) for v in run.options.values()
    ]
    return rank, run.method, list(_VARIANT_SUFFIXES).index(run.variant), run.is_oracle, values


def normalize_method_name(title: str) -> str:
    """Return a key that is equal for a method's title and its command-line name."""
    return title.rpartition(":")[2].casefold().replace("s+t", "st")


def find_control(row: Row, rows: list[Row]) -> Row | None:
    """Return the control row that differs from the SLA row `row` only in alpha=0, if any."""
    controls = (
        other
        for other in rows
        if other.first_run.method == row.first_run.method and other.first_run.variant == "control"
    )
    matches = (other for other in controls if row.find_differing_options(other) == ["alpha"])
    return next(matches, None) if row.first_run.variant == "sla" else None


def find_baseline(row: Row, rows: list[Row], baseline: str) -> Row | None:
    """Return the row of `baseline` (METHOD or METHOD+sla) whose options are closest to `row`'s.

    Return None if that is `row` itself.
    """
    name = normalize_method_name(baseline).replace(" ", "")
    candidates = [
        other
        for other in rows
        if normalize_method_name(other.first_run.method).replace(" ", "")
        == name.removesuffix("+sla")
        and (other.first_run.variant == "sla") == name.endswith("+sla")
        and not other.first_run.is_oracle
    ]
    if not candidates:
        method_names = ", ".join(dict.fromkeys(other.first_run.method for other in rows))
        raise InputError(f"--baseline: no row is {baseline!r}. The methods are {method_names}.")

    def compute_distance(other: Row) -> tuple[bool, bool, int]:
        differences, has_restart = (
            row.find_differing_options(other),
            row.first_run.variant != "plain",
        )
        restart_differs = has_restart != (other.first_run.variant != "plain")
        return "backbone" in differences, restart_differs, len(differences)

    return None if (closest := min(candidates, key=compute_distance)) is row else closest


def compute_paired_gain(differences: list[float], expected_count: int) -> Gain | None:
    """Return the mean of the paired `differences` with its 95% Student's t interval."""
    if len(differences) < 2:
        return Gain(differences[0], None, 1, expected_count == 1) if differences else None
    mean, pair_count = fmean(differences), len(differences)
    half_width = float(student_t.ppf(0.975, pair_count - 1)) * stdev(differences) / pair_count**0.5
    return Gain(
        mean, (mean - half_width, mean + half_width), pair_count, expected_count == pair_count
    )
