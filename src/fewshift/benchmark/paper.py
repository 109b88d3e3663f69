"""The accuracies reported in Tables 2 and 4 to 8 of Yu & Lin (2023), read from `paper.csv`."""

import csv
from functools import cache
from importlib.resources import files

from fewshift.benchmark.store import Run

AccuraciesByTable = dict[str, dict[str, float]]  # table number -> task or "mean" -> accuracy

_IDEALLY_ADAPTED_OPTIONS = {"corrector": "ideal-model", "alpha": 1, "warmup": 0}


def get_paper_accuracies(run: Run, score: str) -> AccuraciesByTable:
    """Return the paper's accuracies for exactly the settings of `run`, or {} if it has none.

    They are keyed by table, because tables can report different values for the same settings.
    """
    if run.departures is None or run.variant == "control":
        return {}
    method = run.method + ("+SLA" if run.variant == "sla" else "")
    if (run.method, run.departures) == ("S+T", _IDEALLY_ADAPTED_OPTIONS):
        method, setting = "ideally-adapted S+T", ""
    else:
        setting = " ".join(f"{name}={value}" for name, value in run.departures.items())
    return _load_accuracies().get((run.dataset, str(run.shots), method, setting, score), {})


@cache
def _load_accuracies() -> dict[tuple[str, ...], AccuraciesByTable]:
    _, *rows = csv.reader(files(__package__).joinpath("paper.csv").read_text("utf-8").splitlines())
    accuracies: dict[tuple[str, ...], AccuraciesByTable] = {}
    for table, *key, cells in rows:
        pairs = (cell.split("=") for cell in cells.split())
        accuracies.setdefault(tuple(key), {})[table] = {task: float(value) for task, value in pairs}
    return accuracies
