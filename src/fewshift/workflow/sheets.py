"""The label files of a run that no `fit` has used yet: its sheets, and the app's `labels.csv`."""

import json
import os
from contextlib import suppress
from pathlib import Path

from fewshift.data.listing import Lister
from fewshift.data.names import LabelSpace
from fewshift.data.rows import RANDOM, Row
from fewshift.data.stored_options import get_columns, get_renamed_classes
from fewshift.model.fitted_labels import FittedLabels
from fewshift.model.format import read_json
from fewshift.model.label_file import LABELS_FILE
from fewshift.model.model import Model
from fewshift.utils.errors import FewshiftError, InputError, format_count
from fewshift.utils.files import open_atomically
from fewshift.utils.progress import log

_SHEETS_FILE = "sheets.json"  # paths relative to the run's directory


def describe_unfitted_answers(directory: Path, count: int) -> str:
    return (
        f"The saved model lacks {format_count(count, 'answer')} of {directory / LABELS_FILE}. "
        "To add them, press Finish in `fewshift label`."
    )


def warn_of_unfitted_answers(model: Model) -> None:
    """No image is read, so that this does not delay `predict`."""
    if not ((directory := model.run_directory) and (directory / LABELS_FILE).is_file()):
        return
    with suppress(InputError):
        reader = Lister(None, get_columns(model.settings)).reader
        rows = reader.read_unverified_rows(os.path.abspath(directory / LABELS_FILE))
        fitted = _get_fitted_labels(model)
        # The rows of other images may be left from a fit to another target.
        if unfitted := fitted.list_unfitted(filter(fitted.has_image, rows)):
            log.warning("%s", describe_unfitted_answers(directory, len(unfitted)))


def register_sheet(model: Model, sheet: Path) -> None:
    model.sheets.append(sheet.absolute())
    if (directory := model.run_directory) and directory.is_dir():
        # The directory may be read-only, or on another drive.
        with suppress(FewshiftError, ValueError):
            paths = [os.path.relpath(path, directory) for path in _list_sheets(model)]
            with open_atomically(directory / _SHEETS_FILE, "w") as file:
                json.dump(paths, file, indent=2)


def read_answers(model: Model, lister: Lister) -> dict[Path, list[Row]]:
    """Return the rows that have an answer, by file."""
    app_file = [model.run_directory / LABELS_FILE] if model.run_directory else []
    answers = {}
    for file in filter(Path.is_file, [*_list_sheets(model), *app_file]):
        try:
            listing = lister.reader.read_listing(os.path.abspath(file), labeled=True)
        except InputError as error:
            log.warning("%s", error)
        else:
            answers[file] = [row for row in listing.rows if row.answered]
    return answers


def list_unfitted_files(model: Model, lister: Lister) -> list[Path]:
    """Return the files with training labels that the model lacks."""
    fitted = _get_fitted_labels(model)
    return [
        file
        for file, rows in read_answers(model, lister).items()
        if any(row.label and row.picked != RANDOM for row in fitted.list_unfitted(rows))
    ]


def _get_fitted_labels(model: Model) -> FittedLabels:
    label_space = LabelSpace(model.classes, get_renamed_classes(model.settings))
    return FittedLabels(model.get_relocated_record(), label_space)


def _list_sheets(model: Model) -> list[Path]:
    stored: list[Path] = []
    if directory := model.run_directory:
        with suppress(InputError, TypeError):
            stored = [directory / path for path in read_json(directory / _SHEETS_FILE)]
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in [*stored, *model.sheets]))
