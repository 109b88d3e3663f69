"""Writing a model and its run's record, predictions and report to a directory."""

import hashlib
import io
from pathlib import Path

import numpy as np

from fewshift.data.findings import report_findings
from fewshift.data.listing import Lister, to_absolute_path
from fewshift.data.names import LabelSpace
from fewshift.data.stored_options import get_columns, get_renamed_classes
from fewshift.model.format import DESCRIPTION_FILE, Description, serialize_model, to_json
from fewshift.model.label_file import check_unused_labels
from fewshift.model.model import Model
from fewshift.model.record import RunRecord
from fewshift.model.run_directory import (
    FEATURES_FILE,
    HELD_OUT_FILE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    RECORD_FILE,
    REPORT_FILE,
    RunDirectory,
)
from fewshift.model.stored_features import read_features_file
from fewshift.utils.csv_cells import ENCODING
from fewshift.utils.errors import InputError
from fewshift.utils.outputs import record_output
from fewshift.utils.progress import log


def save_model(model: Model, directory: RunDirectory, overwrite: bool) -> None:
    """`directory` is locked. The model's record is replaced by the one that is saved."""
    files, checksum = _serialize(model)
    if directory.contains(files) and (model.directory or not overwrite):
        return  # a loaded model has no predictions or report to replace the stored ones with
    if not overwrite:
        directory.require_unused()
    if model.unlabeled_predictions is not None:
        model.get_columns().write_csv(text := io.StringIO(), model.unlabeled_predictions)
        files[PREDICTIONS_FILE] = text.getvalue().encode(ENCODING)
    if model.held_out_table:
        files[HELD_OUT_FILE] = model.held_out_table
    if record := model.record:
        record = _add_label_findings(model, record, directory.path)
        update: dict[str, str | None] = {"weights_sha256": checksum, "features_sha256": None}
        if features := model.stored_features or _read_loaded_features(model, record):
            files[FEATURES_FILE] = features
            update["features_sha256"] = hashlib.sha256(features).hexdigest()
        if PREDICTIONS_FILE in files:  # otherwise it was loaded, and its paths are as stored
            update["predictions_sha256"] = hashlib.sha256(files[PREDICTIONS_FILE]).hexdigest()
            update["directory"] = to_absolute_path(directory.path)
        model.record = record = record.model_copy(update=update)
        files[RECORD_FILE] = to_json(record.to_dict(), indent=None)
        files[METRICS_FILE] = to_json(record.to_metrics())
    if model.render_report:
        files[REPORT_FILE] = model.render_report(model, directory.path).encode(errors="replace")
    directory.publish(files)
    if model.directory is None:  # it was fitted here, so the app may trust the paths in it
        record_output(directory.path / DESCRIPTION_FILE)


def _read_loaded_features(model: Model, record: RunRecord) -> bytes | None:
    """`predict` does not need the stored features, so they are read only to be copied."""
    if not (model.directory and record.features_sha256):
        return None
    try:
        return read_features_file(model.directory, record)
    except InputError as error:
        log.warning("%s The saved copy cannot be updated.", error)
        return None


def _serialize(model: Model) -> tuple[dict[str, bytes], str]:
    description = Description(
        classes=model.classes,
        encoder=model.encoder.description,
        extra_encoders=[encoder.description for encoder in model.encoder.extra_encoders],
        tiling=model.patches.encoder.tiling if model.patches else None,
        levels=model.levels,
        settings=model.settings,
        identity=model.identity,
        provenance=model.provenance,
    )
    parts = {
        "backbone": model.encoder.weights,
        "head": model.head.tensors,
        "rule": model.rule.to_tensors(),
        "patches": model.patches.detector._asdict() if model.patches else {},
    }
    for index, encoder in enumerate(model.encoder.extra_encoders):
        parts[f"extra_backbones.{index}"] = encoder.weights
    tensors = {f"{part}.{name}": v for part, named in parts.items() for name, v in named.items()}
    for use, fingerprints in model.fingerprints.items():
        tensors |= fingerprints.to_tensors(f"seen.{use}")
    return serialize_model(description, {k: np.asarray(v, order="C") for k, v in tensors.items()})


def _add_label_findings(model: Model, record: RunRecord, directory: Path) -> RunRecord:
    lister = Lister(model.settings.get("root"), get_columns(model.settings))
    label_space = LabelSpace(model.classes, get_renamed_classes(model.settings))
    report_findings(findings := list(check_unused_labels(directory, lister, record, label_space)))
    if not record.results:
        return record
    findings += [each for each in record.results.findings if each.kind != "unused_labels"]
    results = record.results.model_copy(update={"findings": findings})
    return record.model_copy(update={"results": results})
