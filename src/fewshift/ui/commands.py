"""The next steps for a run, as shell commands."""

import os
import shlex
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fewshift.features.description import is_dinov2
from fewshift.model.migration import migrate_options
from fewshift.options.fields import to_list
from fewshift.options.presets import SOLVER
from fewshift.options.settings import FIELDS, format_fit_command
from fewshift.ui.accuracy import AccuracySummary, summarize_run

if TYPE_CHECKING:
    from fewshift.model.model import Model
    from fewshift.model.results import RunResults

_MAX_ACCURACY_FOR_TUNING = 0.9
TARGET_SAMPLE_SIZE = 100  # gives an interval of about ±6 points
_MAX_SUGGESTED_COUNT = 500


class Step(NamedTuple):
    advice: str
    command: str


def get_given_options(model: "Model") -> dict[str, Any]:
    """Return a run's settings without the defaults that were resolved while it ran."""
    given = model.identity.get("options")
    given = given if isinstance(given, dict) else {}
    names = FIELDS.keys() - {"backbone", "method"}  # the identity has only their digests
    options = model.settings | {name: given[name] for name in names & given.keys()}
    return migrate_options(options, model.settings)


def list_next_steps(model: "Model", results: "RunResults", directory: Path) -> list[Step]:
    return [
        *_list_labelling_steps(model, results, directory),
        *_list_measuring_steps(model, results, directory),
        *_list_tuning_steps(model, results, directory),
        *list_usage_steps(model, directory),
    ]


def can_be_tuned(model: "Model") -> bool:
    """The gain of --tune has been measured only for DINOv2."""
    is_untuned = model.settings["method"] == SOLVER and not model.settings.get("tune")
    encoder = model.encoder
    has_pixels = not (model.provenance.parent or model.provenance.source_runs)
    is_supported = not encoder.extra_encoders and is_dinov2(encoder.description.architecture)
    return is_untuned and has_pixels and is_supported and not model.patches


def is_low_accuracy(summary: AccuracySummary) -> bool:
    """An inconclusive figure calls for a random sample, not for --tune."""
    interval = summary.interval
    return bool(summary.is_conclusive and interval and interval.value < _MAX_ACCURACY_FOR_TUNING)


def _summarize(model: "Model", results: "RunResults") -> AccuracySummary:
    assert model.record
    return summarize_run(model.record.model_copy(update={"results": results}))


def _list_measuring_steps(model: "Model", results: "RunResults", directory: Path) -> list[Step]:
    sample_size = min(TARGET_SAMPLE_SIZE, results.images["unlabeled"] // 2)
    if not (sample_size and _summarize(model, results).needs_random_sample):
        return []
    advice = "To settle how good it is, label a random sample in the page that this makes"
    if model.settings["method"] == SOLVER:
        advice += ", or under Measure in the app"
    flags = "--random", "--count", sample_size, "--out", _find_unused_name("test", ".csv")
    return [Step(advice, _format_command("suggest", directory, *flags))]


def _list_tuning_steps(model: "Model", results: "RunResults", directory: Path) -> list[Step]:
    if not (can_be_tuned(model) and is_low_accuracy(_summarize(model, results))):
        return []
    options = {name: value for name, value in get_given_options(model).items() if name != "steps"}
    advice = "If that is too low, let it learn to see your images better, which takes minutes"
    out = _find_unused_name(f"{directory}-tuned", "")
    return [Step(advice, _format_fit(model, options | {"tune": True}, out))]


def list_usage_steps(model: "Model", directory: Path) -> list[Step]:
    given = [
        each
        for role in ("unlabeled", "labeled", "source")
        for each in to_list(model.settings[role])
    ]
    images = Path(next((path for path in given if os.path.exists(path)), "."))
    predictions, onnx = (
        _find_unused_name("predictions", ".csv"),
        _find_unused_name("model", ".onnx"),
    )
    return [
        Step(
            "To classify images, with your new ones in place of these",
            _format_command("predict", directory, images, "--out", predictions),
        ),
        Step(
            "To run the model without fewshift", _format_command("export", directory, "--out", onnx)
        ),
    ]


def describe_sheet_usage(
    model: "Model", directory: Path, sheet: Path, random: bool, unfitted: Sequence[Path]
) -> str:
    """`unfitted` are the earlier label files that the model lacks."""
    if random:
        return f"Then score the model:\n  {_format_command('evaluate', directory, sheet)}"
    files = [*(os.path.relpath(path) for path in unfitted), str(sheet)]
    if _is_in_working_directory(model):
        return f"Then fit again:\n  {_format_refit(model, directory, files)}"
    flags = shlex.join(word for file in files for word in ("--labeled", file))
    return f"Then fit again, adding {flags} --overwrite."


def format_rename_command(model: "Model", directory: Path) -> str | None:
    """Return None if the run's own `fit` cannot be repeated from here."""
    if not _is_in_working_directory(model):
        return None
    return f"{_format_refit(model, directory, [])} --rename OLD=NEW"


def _is_in_working_directory(model: "Model") -> bool:
    """The run's relative paths are valid only there."""
    return bool(model.record and model.record.working_directory == os.getcwd())


def _list_labelling_steps(model: "Model", results: "RunResults", directory: Path) -> list[Step]:
    label_count = min(
        3 * len(model.classes), results.images["unlabeled"] // 2, _MAX_SUGGESTED_COUNT
    )
    if not label_count:
        return []
    if model.settings["method"] == SOLVER:
        advice = "To improve the model, label images as it learns"
        return [Step(advice, _format_command("label", directory))]
    sheet = _find_unused_name("labels", ".csv")
    suggest = _format_command("suggest", directory, "--count", label_count, "--out", sheet)
    return [
        Step("To improve the model, pick images, and label them in the page it makes", suggest),
        Step("Then fit again", _format_refit(model, directory, [sheet])),
    ]


def _format_refit(model: "Model", directory: Path, label_files: list[str]) -> str:
    options = get_given_options(model)
    options["labeled"] = list(dict.fromkeys([*options["labeled"], *label_files]))
    return _format_fit(model, options, str(directory), "--overwrite")


def _format_fit(model: "Model", options: dict[str, Any], out: str, *flags: str) -> str:
    thumbnails = [] if model.record and model.record.thumbnails else ["--no-thumbnails"]
    return " ".join([format_fit_command(options, out), *flags, *thumbnails])


def _format_command(*words: object) -> str:
    """A path that starts with a hyphen gets a prefix, or it would be parsed as an option."""
    texts = (f"./{w}" if isinstance(w, Path) and str(w).startswith("-") else str(w) for w in words)
    return shlex.join(["fewshift", *texts])


def _find_unused_name(stem: str, suffix: str) -> str:
    names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
