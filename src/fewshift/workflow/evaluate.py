"""Scoring a model on labelled images, and counting those that it was trained on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fewshift.data import checks
from fewshift.data.answers import find_skipped_paths, is_biased_sample, select_labeled_rows
from fewshift.data.dataset import Example
from fewshift.data.findings import raise_if_fatal, report_findings
from fewshift.data.levels import LevelOverrides
from fewshift.data.listing import Lister
from fewshift.data.names import LabelSpace
from fewshift.data.rows import NEW_CLASS, Row
from fewshift.data.stored_options import get_renamed_classes
from fewshift.evaluation.comparison import OtherModel
from fewshift.evaluation.scores import ModelEvaluation, score_examples
from fewshift.model.fingerprints import Use
from fewshift.model.model import Model
from fewshift.options.inputs import ReadingOptions
from fewshift.options.loading import load_reading_options
from fewshift.ui.accuracy import summarize_evaluation
from fewshift.ui.report import write_evaluation_report
from fewshift.utils.errors import InputError, format_list, suggest_spelling
from fewshift.utils.files import PathLike
from fewshift.utils.progress import log
from fewshift.workflow.sheets import warn_of_unfitted_answers

# By how much they inflate a score, the most first.
_TRAINING_USES: tuple[Use, ...] = ("with_labels", "for_selection", "without_labels")


def run_evaluation(
    model: Model,
    images: Any,
    reading: dict[str, Any],
    compare: Any,
    report: PathLike | None,
    thumbnails: bool,
    heatmaps: bool,
) -> ModelEvaluation:
    if heatmaps:
        if not report:
            raise InputError("--heatmaps needs --report, the page that shows them.")
        if not model.patches:
            model.encoder.require_heatmaps()
    warn_of_unfitted_answers(model)
    result, origin = _evaluate_model(model, images, load_reading_options(reading), compare)
    if report:
        write_evaluation_report(
            model, result, origin, Path(report).expanduser(), thumbnails, heatmaps
        )
    return result


def _evaluate_model(
    model: Model, images: Any, reading: ReadingOptions, compare: Any
) -> tuple[ModelEvaluation, str]:
    record, label_space = model.get_relocated_record(), _get_label_space(model)
    lister = Lister.from_options(reading, record.list_paths("unlabeled", "test"))
    listing = lister.read(images, labeled=True)
    lister.columns.require_present([listing.header])
    report_findings(listing.findings)
    if model.patches:
        label_space = label_space.merge_into_anomaly(row.label for row in listing.rows)
    rows = select_labeled_rows(listing, label_space)
    unknown_classes = _find_unknown_classes(rows, label_space, listing.origin)
    label_space = label_space.add_classes(unknown_classes)
    labels = label_space.get_indices(rows, listing.origin)
    given = LevelOverrides(reading.black_level, reading.white_level)
    scanned = model.scan_images([row.path for row in rows], given)
    raise_if_fatal(checks.check_readable(scanned, listing.origin))
    lister = replace(lister, inputs=listing.paths)
    other = None
    if compare is not None:
        other = OtherModel(compare, lister, label_space, scanned, model.encoder.device, given)
    predicted = np.concatenate([batch.get_labels() for _, batch in model.classify_images(scanned)])
    predicted[predicted == model.label_space.none_index] = label_space.none_index
    report_findings(checks.check_readable(scanned, listing.origin))
    report_findings(checks.check_contrast(scanned, listing.origin))

    groups = record.groups
    examples = [
        Example(image, label, row.group or groups.get(row.path, ""))
        for image, label, row in zip(scanned, labels, rows, strict=True)
        if not image.error
    ]
    predicted = predicted[[not image.error for image in scanned]]
    score = score_examples(examples, predicted, label_space, len(find_skipped_paths([listing])))
    trained_on, shares_group = _count_training_overlap(model, examples)
    if other:
        score = score.model_copy(update={"comparison": other.compare(examples, predicted)})
    result = ModelEvaluation(
        **dict(score),
        unreadable=len(rows) - len(examples),
        without_label=len(listing.rows) - len(rows),
        trained_on=trained_on,
        shares_group=shares_group,
        biased_sample=is_biased_sample(rows),
        unknown_classes=unknown_classes,
    )
    for warning in summarize_evaluation(result).warnings:
        log.warning("%s", warning)
    return result, listing.origin


def _get_label_space(model: Model) -> LabelSpace:
    """With the run's --rename. A name that is now a class stands for itself, as after a swap."""
    pairs = get_renamed_classes(model.settings).items()
    return LabelSpace(model.classes, {old: new for old, new in pairs if old not in model.classes})


def _find_unknown_classes(rows: list[Row], label_space: LabelSpace, origin: str) -> list[str]:
    """Return the classes of `rows` that the model lacks. A likely misspelling is not a class."""
    unknown = [row for row in rows if label_space.find_index(row.label) is None]
    if len(unknown) == len(rows) and not all(row.note == NEW_CLASS for row in rows):
        names = format_list(sorted({row.label for row in rows}))
        raise InputError(
            f"{origin}: none of its labels ({names}) is one of the model's classes, which are "
            f"{format_list(label_space.classes, 8)}."
        )
    unknown = [replace(row, label=label_space.rename_label(row.label)) for row in unknown]
    declared = {row.label for row in unknown if row.note == NEW_CLASS}
    names_in_use = LabelSpace.from_rows(unknown, origin, [*label_space.classes, *declared]).classes
    return [
        name
        for name in names_in_use
        if name not in label_space.classes
        and (name in declared or not suggest_spelling(name, label_space.classes))
    ]


def _count_training_overlap(
    model: Model, examples: list[Example]
) -> tuple[dict[str, int], dict[str, int]]:
    """Count the matches by image and by group for each use. An example counts only once."""
    by_image, by_group, counted = {}, {}, np.zeros(len(examples), bool)
    for use in _TRAINING_USES:
        fingerprints = model.fingerprints[use]
        by_image[str(use)] = int(((images := fingerprints.match_images(examples)) & ~counted).sum())
        counted |= images
        by_group[str(use)] = int(((groups := fingerprints.match_groups(examples)) & ~counted).sum())
        counted |= groups
    return by_image, by_group
