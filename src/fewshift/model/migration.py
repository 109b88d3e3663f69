"""Reading what releases before model format 5 stored."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fewshift.data.tables import CsvLayout, parse_csv, read_lines
from fewshift.features.description import Weights
from fewshift.model.head import get_input_width, select_prefix
from fewshift.model.record import ImageRecord, RunRecord
from fewshift.options.presets import SOLVER
from fewshift.utils.csv_cells import decode_path
from fewshift.utils.errors import InputError


def migrate_description(document: dict[str, Any], tensors: Weights) -> dict[str, Any]:
    """Describe the encoder of a model of format 1 or 2, which differ only in their heads."""
    if document["format_version"] > 2:
        return document
    settings = dict(document["settings"])
    width, member_count = get_input_width(select_prefix("head.", tensors))
    encoder = {
        "architecture": document["backbone"],
        "weights_digest": document["weights_sha256"],
        "view": document["preprocessing"]["view"],
        "width": width * (member_count if settings.get("mode") == "finetune" else 1),
        "pooled_blocks": (),
        "engine": "pytorch",
        "precision": "float32" if settings.get("precision") == "float32" else "bfloat16",
    }
    return document | {"encoder": encoder, "levels": document["preprocessing"]["levels"]}


def migrate_options(options: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the method options of the default of formats 3 and 4, so that its runs can refit.

    `settings` has the resolved options, which identify that solver by `reach`.
    """
    if settings.get("method") != SOLVER or "reach" not in (settings.get("method_options") or ()):
        return options
    removed = {"reach", "align", "balance"}
    given = options.get("method_options") or {}
    return options | {"method_options": {k: v for k, v in given.items() if k not in removed}}


class _StoredState(BaseModel, defer_build=True):
    """The keys of `metrics.json` that held state."""

    labeled_paths: list[str] = []
    scored_paths: list[str] = []
    untold_paths: list[str] = []
    groups: dict[str, str] = {}
    images: dict[str, int] = {}
    saved_in: str | None = None
    working_directory: str | None = None
    thumbnails: bool = False
    predictions_sha256: str | None = None


def migrate_record(metrics: Any, predictions_file: Path) -> RunRecord:
    """Build the record of a run that kept its state in `metrics.json` and `predictions.csv`."""
    state = _StoredState.model_validate(metrics)
    unlabeled = _read_predicted_paths(predictions_file)
    if len(unlabeled) < state.images.get("unlabeled", 0):
        unlabeled = []  # the user has deleted rows, so the rest would be a biased subset
    images = [
        *(ImageRecord(path, "labeled") for path in state.labeled_paths),
        *(ImageRecord(path, "test") for path in state.scored_paths),
        *(ImageRecord(path, "labeled", "skipped") for path in state.untold_paths),
        *(ImageRecord(path, "unlabeled") for path in unlabeled),
    ]
    return RunRecord(
        images=[image._replace(group=state.groups.get(image.path, "")) for image in images],
        results=None,
        imported_metrics=metrics,
        working_directory=state.working_directory,
        thumbnails=state.thumbnails,
        directory=state.saved_in,
        predictions_sha256=state.predictions_sha256,
    )


def _read_predicted_paths(file: Path) -> list[str]:
    try:
        lines = read_lines(str(file)) if file.is_file() else []
        table = parse_csv(str(file), lines, CsvLayout(0, ","))
    except (InputError, ValueError):  # it is missing, or was saved in another form
        return []
    rows = (dict(zip(table.header, record.cells, strict=True)) for record in table.records)
    return [decode_path(row["path"]) for row in rows if row.get("path") and not row.get("problem")]
