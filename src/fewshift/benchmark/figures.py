"""Select the stored runs of one task, and write each analysis as a PNG file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fewshift.benchmark.analyses import ANALYSES, MissingRunsError, TaskRuns
from fewshift.benchmark.filters import filter_runs
from fewshift.benchmark.plotting import render_png, use_chart_style
from fewshift.benchmark.rows import group_runs
from fewshift.benchmark.store import Store
from fewshift.data.names import LabelSpace
from fewshift.utils.errors import InputError, format_list
from fewshift.utils.files import PathLike, open_atomically
from fewshift.utils.progress import log


def figures(
    results_directory: PathLike,
    out: PathLike,
    where: Any = None,
    classes: Sequence[str] | None = None,
) -> dict[Path, str]:
    """Plot every analysis whose required runs are stored, and log a warning for the others.

    Parameters
    ----------
    results_directory : str or path-like
        The `out` directory of `run`.
    out : str or path-like
        The output directory for the PNG files.
    where : dict or list of str, optional
        Filters such as ``["task=Art:Clipart", "shots=1,3"]``. Commas separate alternatives.
        The matching runs must have one dataset, task, shot count and backbone.
    classes : sequence of str, optional
        The names of the classes to plot. Default: the most confused classes.

    Returns
    -------
    dict of Path to str
        The caption of each file written.

    Raises
    ------
    InputError
        If no finished run with a training curve matches `where`, if the matching runs differ in
        dataset, task, shot count or backbone, or if a name in `classes` is unknown.
    """
    store = Store(Path(results_directory).expanduser())
    runs = [run for run in filter_runs(store.load_runs()[0], where) if run.curve]
    if not runs:
        raise InputError(f"{results_directory} contains no finished run with a training curve.")
    for name, values in {
        "dataset": {run.dataset for run in runs},
        "task": {":".join(run.task) for run in runs},
        "shots": {str(run.shots) for run in runs},
        "backbone": {run.options["backbone"] for run in runs},
    }.items():
        if len(values) > 1:
            raise InputError(
                f"The runs differ in {name}. Select one of {format_list(sorted(values))} "
                f"with --where {name}=VALUE."
            )
    label_space = LabelSpace(runs[0].classes)
    task_runs = TaskRuns(
        store,
        group_runs(runs),
        [label_space.get_index(class_name, "--classes") for class_name in classes or ()],
    )

    captions = {}
    for name, plot in ANALYSES.items():
        try:
            with use_chart_style():
                caption = plot(task_runs, figure := Figure(figsize=(7.5, 3.6)))
                figure.suptitle(f"{runs[0].task}, {runs[0].shots}-shot", x=0.01, ha="left")
                png_bytes = render_png(figure)
        except MissingRunsError as error:
            log.warning("No %s: it needs %s.", name, error)
            continue
        with open_atomically(path := Path(out).expanduser() / f"{name}.png") as file:
            file.write(png_bytes)
        captions[path] = caption
    return captions
