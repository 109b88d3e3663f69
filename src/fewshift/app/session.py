"""The app's state. Each answer is saved before the model is refitted with it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fewshift.app.learning_curve import EvaluationStatus, LearningCurve
from fewshift.app.reopening import InitialState
from fewshift.app.selection import ImageSelector
from fewshift.app.snapshot import LabelSnapshot, replace_classes
from fewshift.app.worker import BackgroundWorker
from fewshift.data.names import ANOMALY, NONE, LabelSpace, casefold_name
from fewshift.data.rows import (
    CANNOT_TELL,
    CONFIRMED,
    CORRECTED,
    HELD_OUT,
    INFORMATIVE,
    NEW_CLASS,
    REVIEWED,
    SHOWN_WITH_PREDICTION,
    Row,
)
from fewshift.model.fitted_labels import FittedLabels
from fewshift.model.label_file import LabelFile
from fewshift.model.record import RunRecord
from fewshift.model.results import LabelError
from fewshift.utils.errors import InputError
from fewshift.utils.limits import MAX_CLASSES
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.solver_learner import SolverLearner

_MAX_NAME_LENGTH = 100
_PICKED_VALUES = (INFORMATIVE, HELD_OUT, REVIEWED, *SHOWN_WITH_PREDICTION)


class Answer(NamedTuple):
    id: str  # the image's digest
    label: str | None  # empty for "cannot tell"; None clears the answer
    picked: str = ""  # empty if the user found the image in the gallery
    was: str | None = None  # the label that the page shows, to detect another tab's answer


class _Change(NamedTuple):
    before: Row | None
    after: Row | None


def _to_label(row: Row | None) -> str | None:
    return row.label if row and row.answered else None


class LabelSession:
    """Only one thread may change the answers. The workers receive immutable snapshots."""

    def __init__(
        self,
        initial: InitialState,
        file: LabelFile,
        learner: SolverLearner,
        renamed: Mapping[str, str],
    ) -> None:
        self.file, self._initial, self._renamed = file, initial, renamed
        self._learner, self._fitted = learner, FittedLabels(RunRecord(images=[], results=None))
        self.can_be_tuned = initial.can_be_tuned
        self._history: list[dict[str, _Change]] = []
        data, answers = initial.data, initial.answers
        self.images = {image.digest: image for image in data.dataset.get_images("source")}
        self.images |= {example.image.digest: example.image for example in data.target}
        names = data.dataset.label_space.labels
        self._given = dict.fromkeys(initial.skipped_elsewhere, "")
        self._given |= {e.image.digest: names[e.label] for e in data.target if e.label is not None}
        self._digest_by_path = {example.image.name: example.image.digest for example in data.target}
        self.fixed_classes = initial.fixed_classes
        declared = {row.label for row in answers.values() if row.note == NEW_CLASS}
        self.old_classes = [name for name in data.dataset.classes if name not in declared]

        self._selector = ImageSelector(data, learner)
        self.row_by_digest, self.make_mask = self._selector.row_by_digest, self._selector.make_mask
        self._set_answers(data, answers)
        self._curve = LearningCurve(learner, self.row_by_digest, initial.skipped_test_count)
        self.selection_worker = BackgroundWorker(self._update_selection)
        self.evaluation_worker = BackgroundWorker(self._update_status)
        self.status: EvaluationStatus | None = None
        self._update_selection(self.snapshot)

    def get_label(self, digest: str) -> str | None:
        """Return an empty string for "cannot tell", and None if the image has no answer."""
        return self.labels.get(digest)

    def get_prediction(self, digest: str) -> tuple[str, float] | None:
        """Return the class and its confidence, or None before the first fit or if held out."""
        predictions, row = self.status and self.status.predictions, self.row_by_digest[digest]
        if not predictions or digest in self.snapshot.held_out:
            return None
        return predictions.names[predictions.labels[row]], float(predictions.confidence[row])

    def find_label_errors(self) -> dict[str, LabelError]:
        """Return the suspected label errors that the user has not changed or reviewed since."""
        errors = {}
        for error in self.status.results.doubtful_labels if self.status else ():
            row = self.snapshot.answers.get(digest := self._digest_by_path[error.path])
            if self.get_label(digest) == error.label and not (row and row.picked == REVIEWED):
                errors[digest] = error
        return errors

    def list_cluster_images(self, index: int) -> list[str]:
        """Return the digests of a cluster that may be a new class, or none if it is gone."""
        candidates = self.status.results.new_class_candidates if self.status else []
        return [self._digest_by_path[p] for each in candidates[index:][:1] for p in each.paths]

    def set_saved_record(self, record: RunRecord) -> None:
        self._fitted = FittedLabels(record)
        self._count_unfitted()

    def save_answers(self, answers: Sequence[Answer]) -> tuple[int, list[str]]:
        """Return the step for `undo_step`, and the images that keep another tab's answer."""
        if unknown := [answer.id for answer in answers if answer.id not in self.row_by_digest]:
            raise InputError(f"This task has no image {unknown[0]!r}.")
        suspected = self.find_label_errors()
        rows = {each.id: self._make_row(each, each.id in suspected) for each in answers}
        stale = {answer.id for answer in answers if self.get_label(answer.id) != answer.was}
        conflicts = [k for k in stale if self.get_label(k) != _to_label(rows[k])]
        return self._add_step({k: row for k, row in rows.items() if k not in stale}), conflicts

    def edit_class(self, name: str, new_name: str | None) -> int:
        """Rename a class, merge it into another, or remove it (None). Returns the step."""
        if origin := self.fixed_classes.get(name):
            raise InputError(f"{name!r} is a class of {origin}. Give fit --rename to change it.")
        if not (digests := [k for k, label in self.labels.items() if name and label == name]):
            raise InputError(f"There is no class {name!r}.")
        if new_name is None:
            return self._add_step({digest: self._clear_row(digest) for digest in digests})
        label, answers = self._resolve_class(new_name, excluded=name), self.snapshot.answers
        picked = {k: answers[k].picked if k in answers else REVIEWED for k in digests}
        return self._add_step({k: self._make_labeled_row(k, label, picked[k]) for k in digests})

    def undo_step(self, step: int) -> None:
        """An answer that was changed after `step` is kept."""
        if not 0 <= step < len(self._history):
            raise InputError("There is nothing to undo.")
        changes, answers = self._history[step].items(), self.snapshot.answers
        self._apply_rows({k: each.before for k, each in changes if answers.get(k) == each.after})

    def _add_step(self, rows: Mapping[str, Row | None]) -> int:
        self._history.append(self._apply_rows(rows))
        return len(self._history) - 1

    def _make_row(self, answer: Answer, is_suspected: bool) -> Row | None:
        before = self.snapshot.answers.get(answer.id)
        if answer.picked not in ("", *_PICKED_VALUES, before and before.picked):
            raise InputError(f"{answer.picked!r} is not a way of picking an image.")
        if answer.label is None:
            return self._clear_row(answer.id)
        label = answer.label and self._resolve_class(answer.label)
        picked = answer.picked or self._infer_picked(answer.id, label, is_suspected)
        # An image never moves between the training labels and the held-out sample.
        if before and HELD_OUT in (before.picked, picked):
            picked = before.picked
        elif self._may_override(answer.id) and self._given.get(answer.id) != "":
            picked = REVIEWED
        return self._make_labeled_row(answer.id, label, picked)

    def _make_labeled_row(self, digest: str, label: str, picked: str) -> Row:
        note = "" if label in (*self.old_classes, NONE) else NEW_CLASS if label else CANNOT_TELL
        return Row(self.images[digest].name, label, "", picked, note, digest)

    def _infer_picked(self, digest: str, label: str, is_suspected: bool) -> str:
        if is_suspected:
            return REVIEWED
        if before := self.snapshot.answers.get(digest):
            return before.picked
        if digest in self._given:  # skipped in a sheet, so not selected by its prediction
            return INFORMATIVE
        prediction = self.get_prediction(digest)
        return CONFIRMED if prediction and prediction[0] == label else CORRECTED

    def _may_override(self, digest: str) -> bool:
        """Whether another file may have an answer, which only a reviewed row replaces."""
        original = self._initial.answers.get(digest)
        return digest in self._given or bool(original and original.picked == REVIEWED)

    def _clear_row(self, digest: str) -> Row | None:
        withdrawal = Row(self.images[digest].name, picked=REVIEWED, digest=digest)
        return withdrawal if self._may_override(digest) else None

    def _resolve_class(self, typed: str, excluded: str = "") -> str:
        """`typed` never resolves to `excluded`, so that a rename can change only letter case."""
        names = [name for name in self.snapshot.names if name != excluded]
        name = LabelSpace([], self._renamed).rename_label(typed)
        for spelling in (typed, name):
            if (index := LabelSpace(names[:-1]).find_index(spelling)) is not None:
                return names[index]
        # A cell with either prefix would be read back as several labels.
        if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()) or name[:2] in (
            '["',
            '{"',
        ):
            raise InputError(f"A class needs a name of 1 to {_MAX_NAME_LENGTH} plain characters.")
        if len(names) > MAX_CLASSES:
            raise InputError(f"The limit is {MAX_CLASSES:,} classes.")
        return name

    def _apply_rows(self, rows: Mapping[str, Row | None]) -> dict[str, _Change]:
        changes = {k: _Change(self.snapshot.answers.get(k), row) for k, row in rows.items()}
        if not changes:
            return changes
        answers = {k: row for k, row in {**self.snapshot.answers, **rows}.items() if row}
        base = self._match_classes(self._merge_labels(answers).values())
        self.file.save({digest: self._to_file_row(digest, row) for digest, row in rows.items()})
        self._set_answers(base, answers)
        self.selection_worker.submit(self.snapshot)
        return changes

    def _match_classes(self, labels: Iterable[str]) -> EncodedDataset:
        """Return the base dataset with the classes that Finish would have, in the same order."""
        names = {*self.fixed_classes, *labels} - {"", NONE}
        if self._learner.options.normal_class and len(names) == 1:
            names.add(ANOMALY)
        if len(classes := sorted(names, key=casefold_name)) < 2:
            raise InputError("That would leave fewer than two classes.")
        for candidate in (self.snapshot.base, initial := self._initial.data):
            if candidate.dataset.classes == classes:
                return candidate
        source_limit = self._initial.source_per_class or self._learner.get_source_limit(
            len(classes), len(self.row_by_digest)
        )
        return replace_classes(initial, classes, source_limit)

    def _set_answers(self, base: EncodedDataset, answers: dict[str, Row]) -> None:
        self.snapshot = LabelSnapshot(base, answers, self._initial.skipped_elsewhere)
        self.labels = self._merge_labels(answers)
        self._count_unfitted()

    def _merge_labels(self, answers: dict[str, Row]) -> dict[str, str]:
        """Return the labels of other files, as `answers` change or withdraw them."""
        labels = self._given | {digest: _to_label(row) for digest, row in answers.items()}
        return {digest: label for digest, label in labels.items() if label is not None}

    def _count_unfitted(self) -> None:
        """Count the answers that were given, changed or cleared since the model was saved."""
        cleared = (self._fitted.target_digests & self.row_by_digest.keys()) - self.labels.keys()
        rows = self.snapshot.answers.values()
        self.unfitted_count = len(cleared) + len(self._fitted.list_unfitted(rows))

    def _to_file_row(self, digest: str, row: Row | None) -> Row | None:
        """None tells `LabelFile.save` to restore the rows that the image had at the start."""
        if row == self._initial.answers.get(digest):
            return None
        return self._invert_rename(row) if row else Row(self.images[digest].name)

    def _invert_rename(self, row: Row) -> Row:
        """If --rename swaps two names, `fit` would otherwise rename the label that was chosen."""
        if LabelSpace([], self._renamed).rename_label(row.label) == row.label:
            return row
        key = casefold_name(row.label)
        old_names = (old for old, new in self._renamed.items() if casefold_name(new) == key)
        return replace(row, label=next(old_names, row.label))

    def _update_selection(self, snapshot: LabelSnapshot) -> None:
        self.selection = self._selector.select_images(snapshot)
        self.evaluation_worker.submit(snapshot)

    def _update_status(self, snapshot: LabelSnapshot) -> None:
        self._curve.add_point(snapshot)
        self.status = self._curve.get_status(snapshot)
        while not (self.evaluation_worker.has_pending or self.selection_worker.is_busy):
            if not self._curve.backfill_point(snapshot):
                break
            self.status = self._curve.get_status(snapshot)
