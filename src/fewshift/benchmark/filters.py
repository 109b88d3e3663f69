"""Filter stored runs by their settings, for `--where`."""

from typing import Any

from fewshift.benchmark.rows import normalize_method_name
from fewshift.benchmark.store import Run
from fewshift.options.loading import parse_pairs
from fewshift.utils.errors import InputError


def filter_runs(runs: list[Run], where: Any) -> list[Run]:
    """Return the runs that match every filter in `where`. Commas separate alternative values.

    A run matches a filter on an option that it lacks: a control run matches any `corrector`.
    """
    for name, requested in parse_pairs(where, "--where").items():
        name, allowed_values = (
            name.replace("-", "_"),
            {_normalize_value(value) for value in str(requested).split(",")},
        )
        run_settings = [_collect_settings(run) for run in runs]
        if not any(name in settings for settings in run_settings):
            raise InputError(f"--where {name}: no run has such a setting.")
        matches = [
            name not in settings or _normalize_value(settings[name]) in allowed_values
            for settings in run_settings
        ]
        if not any(matches):
            raise InputError(f"--where {name}={requested}: no run matches.")
        runs = [run for run, is_match in zip(runs, matches, strict=True) if is_match]
    return runs


def _collect_settings(run: Run) -> dict[str, Any]:
    """Return the settings that `--where` can filter on. A control's fixed alpha=0 is omitted."""
    fields = run.model_dump(include={"dataset", "shots", "seed", "variant", "method"})
    options = {k: v for k, v in run.options.items() if (k, run.variant) != ("alpha", "control")}
    return options | fields | {"task": run.task}


def _normalize_value(value: Any) -> str | float:
    text = str(value).strip().replace(":", "→")
    try:
        return float(text)
    except ValueError:
        return normalize_method_name(text)
