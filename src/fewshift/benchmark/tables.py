"""Summarize stored runs: means, standard deviations, paired gains and the paper's results."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from fewshift.benchmark.datasets import DATASETS, DomainPair
from fewshift.benchmark.filters import filter_runs
from fewshift.benchmark.layout import FORMATTERS, Section, Statistic, TableRow
from fewshift.benchmark.paper import get_paper_accuracies
from fewshift.benchmark.rows import (
    Row,
    compute_paired_gain,
    find_baseline,
    find_control,
    group_runs,
)
from fewshift.benchmark.store import Run, Store
from fewshift.utils.errors import InputError, format_count, format_list
from fewshift.utils.files import PathLike

SCORE_DESCRIPTIONS = {
    "test": "accuracy on the unlabelled images that were trained on",
    "last": "accuracy on the unlabelled images, at the last step",
    "without-validation": "accuracy on the unlabelled images that are not validation images",
    "validation": "best accuracy on the validation images",
    "ppc": "accuracy on the unlabelled images with PPC as the classifier",
    "labeled-centres": "distance from the labelled centres to the ideal ones (an oracle)",
    "pseudo-centres": "distance from the pseudo centres to the ideal ones (an oracle)",
}


def table(
    results_directory: PathLike,
    format: str = "markdown",
    score: str = "test",
    baseline: str | None = None,
    where: Any = None,
    by_task: bool = True,
    outdated: bool = False,
) -> str:
    """Return one formatted table of results for each dataset and shot count.

    Parameters
    ----------
    results_directory : str or path-like
        The `out` directory of `run`.
    format : {"markdown", "csv", "latex"}, default="markdown"
        The output format.
    score : str, default="test"
        The metric: "test", "last", "without-validation", "validation", "ppc", "labeled-centres"
        or "pseudo-centres".
    baseline : str, optional
        The method that gains are computed against, as METHOD or METHOD+sla. Default: each SLA
        row's control.
    where : dict or list of str, optional
        Filters such as ``["task=Art:Clipart", "shots=1,3"]``. Commas separate alternatives.
    by_task : bool, default=True
        Whether to include a column for each task in addition to the mean.
    outdated : bool, default=False
        Whether to include runs whose code, images or weights have since changed.

    Returns
    -------
    str
        The tables. A cell is the mean and standard deviation over seeds. A gain is paired by task
        and seed, and has a 95% Student's t interval.

    Raises
    ------
    InputError
        If `format`, `score` or `baseline` is unknown, no run matches `where`, or
        `results_directory` contains no runs or an invalid one.
    """
    format, score = format.lower(), score.lower()
    for option, value, choices in (
        ("--format", format, FORMATTERS),
        ("--score", score, SCORE_DESCRIPTIONS),
    ):
        if value not in choices:
            raise InputError(f"{option} should be one of {', '.join(choices)}; got {value!r}.")
    runs, outdated_runs = Store(Path(results_directory).expanduser()).load_runs()
    for run in outdated_runs if outdated else ():
        name = f"{run.method} [outdated {run.versions[f'code of {run.method}'][12:20]}]"
        runs.append(run.model_copy(update={"method": name}))
    grouped: dict[tuple[str, int], list[Run]] = {}
    for run in filter_runs(runs, where):
        grouped.setdefault((run.dataset, run.shots), []).append(run)
    sections = [_build_section(grouped[key], score, baseline, by_task) for key in sorted(grouped)]
    if outdated_runs and not outdated:
        sections[-1].notes.append(
            f"Left out: {format_count(len(outdated_runs), 'run')} whose code, images or weights "
            "have changed. --outdated shows them."
        )
    return FORMATTERS[format](sections)


def _build_section(runs: list[Run], score: str, baseline: str | None, by_task: bool) -> Section:
    rows, first_run = group_runs(runs), runs[0]
    default_tasks = DATASETS[first_run.dataset].tasks if first_run.dataset in DATASETS else ()
    stored_tasks = {run.task for run in runs}
    tasks = [task for task in default_tasks if task in stored_tasks]
    tasks += sorted(stored_tasks - set(default_tasks))
    seeds = sorted({run.seed for run in runs})
    scale = 1 if score.endswith("centres") else 100
    columns = [*(map(str, tasks) if by_task else ()), "mean"]

    def get_scaled_scores(row: Row | None) -> dict[tuple[DomainPair, int], float]:
        return {key: scale * value for key, value in row.get_scores(score).items()} if row else {}

    table_rows, missing_summaries, rows_without_control = [], [], []
    notes = _describe_confounders(rows)
    for row in rows:
        values = get_scaled_scores(row)
        statistics = {
            str(task): _compute_statistic(
                [values[task, seed] for seed in seeds if (task, seed) in values], len(seeds)
            )
            for task in tasks
        }
        complete_seeds = [seed for seed in seeds if all((task, seed) in values for task in tasks)]
        statistics["mean"] = _compute_statistic(
            [fmean(values[task, seed] for task in tasks) for seed in complete_seeds], len(seeds)
        )
        baseline_row = find_baseline(row, rows, baseline) if baseline else find_control(row, rows)
        baseline_values = get_scaled_scores(baseline_row)
        differences = [
            values[key] - baseline_values[key] for key in values if key in baseline_values
        ]
        gain = compute_paired_gain(differences, len(tasks) * len(seeds))
        baseline_name = baseline_row.name if baseline_row and baseline else ""
        table_rows.append(
            TableRow(row.name, [statistics[column] for column in columns], gain, baseline_name)
        )

        for table_number, paper_values in get_paper_accuracies(row.first_run, score).items():
            if set(tasks) != set(default_tasks):
                paper_values = {
                    task: value for task, value in paper_values.items() if task != "mean"
                }
            task_values = [value for task, value in paper_values.items() if task != "mean"]
            if (
                task_values
                and abs(paper_values.get("mean", fmean(task_values)) - fmean(task_values)) > 0.1
            ):
                notes.append(
                    f"The paper's cells for {row.name} have the mean {fmean(task_values):.1f}."
                )
            paper_statistics = [
                Statistic(paper_values[column], None, True) if column in paper_values else None
                for column in columns
            ]
            if any(paper_statistics):
                table_rows.append(
                    TableRow(f"{row.name}: the paper, Table {table_number}", paper_statistics, None)
                )
        if missing_count := len(tasks) * len(seeds) - len(values):
            failed_count = sum(run.error is not None for run in row.runs)
            missing_summaries.append(
                f"{row.name}: {missing_count}"
                + (f" ({failed_count} failed)" if failed_count else "")
            )
        if row.first_run.variant == "sla" and not (baseline_row or baseline):
            rows_without_control.append(row.name)

    if len(table_rows) > len(rows):
        notes.append("The paper's rows without SLA are no controls: they lack SLA's restart.")
    if missing_summaries:
        notes.append(
            f"Missing runs (* marks a figure of fewer runs): {'; '.join(missing_summaries)}."
        )
    if rows_without_control:
        notes.append(f"No control to measure a gain against: {format_list(rows_without_control)}.")
    if any(row.first_run.is_oracle for row in rows):
        notes.append("An oracle trains on the very labels that it is scored on.")
    if any(row.first_run.options.get("mode") == "frozen" for row in rows):
        notes.append(
            "Frozen mode has its own defaults for the methods' constants, not the paper's."
        )
    selection_rules = sorted({run.selection["rule"] for run in runs if run.selection})
    backbones = " and ".join(sorted({run.options["backbone"] for run in runs}))
    class_counts = " or ".join(map(str, sorted({len(run.classes) for run in runs})))
    caption = (
        f"{first_run.dataset}, {first_run.shots}-shot, {class_counts} classes, on {backbones}: "
        f"{SCORE_DESCRIPTIONS[score]}. Mean ± standard deviation over "
        f"{format_count(len(seeds), 'seed')}; "
        f"checkpoint: {' or '.join(selection_rules) or 'none yet'}. "
        f"The gain over {baseline or 'the control'} is paired by task and seed."
    )
    return Section(first_run.dataset, first_run.shots, caption, columns, table_rows, notes)


def _compute_statistic(values: list[float], seed_count: int) -> Statistic | None:
    if not values:
        return None
    return Statistic(
        fmean(values), stdev(values) if len(values) > 1 else None, len(values) == seed_count
    )


def _describe_confounders(rows: list[Row]) -> list[str]:
    """Return a note for each setting that differs between `rows` and confounds their comparison."""
    getters: dict[str, Callable[[Run], Any]] = {
        "steps": lambda run: run.options["steps"] + run.pretraining_steps,
        "the step of the restart": lambda run: run.options.get("warmup"),
        "backbone": lambda run: run.options["backbone"],
        "mode": lambda run: run.options.get("mode"),
        "precision": lambda run: run.options.get("precision"),
        "the version of fewshift's training code": lambda run: run.training_code,
    }
    notes = []
    for label, get_value in getters.items():
        names_by_value: dict[Any, list[str]] = {}
        for row in rows:
            names_by_value.setdefault(get_value(row.first_run) or "none", []).append(row.name)
        if len(names_by_value) > 1:
            groups = [
                f"{value} ({names[0]}{f' and {len(names) - 1} more' if names[1:] else ''})"
                for value, names in names_by_value.items()
            ]
            notes.append(f"Rows differ in {label}: {'; '.join(groups)}.")
    return notes
