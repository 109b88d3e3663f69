"""The model's accuracy as a function of the number of labels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fewshift.app.snapshot import LabelSnapshot
from fewshift.data.images import InputImage
from fewshift.data.rows import Row
from fewshift.evaluation.scores import score_examples
from fewshift.model.decision_rule import Decisions
from fewshift.model.head import Head
from fewshift.model.results import Interval, Score, TrainingResults
from fewshift.ui.accuracy import AccuracySummary, summarize_results
from fewshift.utils.arrays import Floats, Integers
from fewshift.utils.parallel import split_chunks
from fewshift.workflow.learner import Fitted, Learner

# After a restart, or a change of the classes or the held-out sample, the curve is recomputed at
# these proportions of the labels. The advice depends on the first.
_BACKFILL_PROPORTIONS = (0.65, 0, 0.33, 0.16, 0.5, 0.83)
_MIN_COUNT_RATIO = 1.08  # between the label counts of consecutive points
_RECENT_PROPORTION = 1 / 3
# The proportion of changed predictions bounds the change in accuracy, and has no sampling error.
# The two thresholds are a hysteresis that keeps the advice from oscillating.
_CONVERGED_BELOW, _DIVERGED_ABOVE, _MIN_RECENT_LABELS = 0.04, 0.06, 15
_BATCH_SIZE = 4096  # the decision rule compares each row with thousands of reference rows


class TargetPredictions(NamedTuple):
    """For each row of the target."""

    names: list[str]
    labels: Integers  # indices of `names`
    confidence: Floats
    head: Head


class _Checkpoint(NamedTuple):
    """The model at one label count."""

    results: TrainingResults
    predictions: Integers  # for the target's rows, followed by the run's test images
    target: TargetPredictions


class Trend(NamedTuple):
    """The effect of the most recent labels."""

    label_count: int
    changed: float  # the proportion of the predictions
    has_converged: bool


@dataclass(frozen=True)
class EvaluationStatus:
    label_count: int
    curve: dict[int, Interval]  # by label count
    summary: AccuracySummary  # of the last point, as Finish would report it
    trend: Trend | None
    results: TrainingResults
    predictions: TargetPredictions | None = None


class LearningCurve:
    """As in `fit`, held-out images are in neither the labelled nor the unlabelled training set."""

    def __init__(
        self, learner: Learner, row_by_digest: Mapping[str, int], skipped_test_count: int
    ) -> None:
        self._learner, self._rows = learner, row_by_digest
        self._skipped_test_count = skipped_test_count
        self._checkpoints: dict[int, _Checkpoint] = {}  # by label count
        self._backfill: list[float] = []
        self._key: object = None  # the classes and the sample for which the checkpoints hold
        self._has_converged = False

    def add_point(self, snapshot: LabelSnapshot) -> None:
        sample = {self._rows[k]: row.label for k, row in snapshot.held_out.items() if row.label}
        if is_reset := self._key != (key := (snapshot.names, list(sample))):
            examples = [snapshot.base.target[row] for row in sample]
            self._base = snapshot.base.exclude_images(examples) if sample else snapshot.base
            self._key, self._checkpoints, self._backfill = key, {}, list(_BACKFILL_PROPORTIONS)
        previous, last_kept = self._checkpoints, -1.0
        self._checkpoints = {snapshot.label_count: self._fit_checkpoint(snapshot)}
        for count in sorted(previous):
            if last_kept * _MIN_COUNT_RATIO <= count < snapshot.label_count:
                self._checkpoints[count], last_kept = previous[count], count
        if is_reset:
            self.backfill_point(snapshot)

    def backfill_point(self, snapshot: LabelSnapshot) -> bool:
        """Fit one earlier point. Returns False if none is left."""
        if not self._backfill:
            return False
        earlier = snapshot.rewind(self._backfill.pop(0))
        count = earlier.label_count
        if count not in self._checkpoints and (count or snapshot.base.dataset.sets["source"]):
            self._checkpoints[count] = self._fit_checkpoint(earlier)
        return True

    def _fit_checkpoint(self, snapshot: LabelSnapshot) -> _Checkpoint:
        fitted = self._learner.fit(replace(snapshot, base=self._base).data)
        base, class_count = snapshot.base, len(snapshot.base.dataset.classes)
        images = [example.image for example in base.target] + base.dataset.get_images("test")
        decisions = _decide_batches(fitted, images, class_count)
        labels = np.concatenate([each.get_labels() for each in decisions])
        confidence = np.concatenate([each.get_confidence() for each in decisions])
        count = len(self._rows)
        target = TargetPredictions(snapshot.names, labels[:count], confidence[:count], fitted.head)
        return _Checkpoint(fitted.results, labels, target)

    def get_status(self, snapshot: LabelSnapshot) -> EvaluationStatus:
        count, checkpoints = snapshot.label_count, dict(sorted(self._checkpoints.items()))
        scores, results = self._score_checkpoints(snapshot, checkpoints), checkpoints[count].results
        curve: dict[int, Interval] = {n: score.to_estimate() for n, score in scores.items()} or {
            n: each.results.estimate for n, each in checkpoints.items() if each.results.estimate
        }
        test_rows = (Row(e.image.name, picked=e.picked) for e in snapshot.base.dataset.sets["test"])
        summary = summarize_results(results, scores.get(count), test_rows, [])
        trend = None
        if start := max(
            (n for n in checkpoints if n <= (1 - _RECENT_PROPORTION) * count), default=0
        ):
            changed = float(
                (checkpoints[start].predictions != checkpoints[count].predictions).mean()
            )
            threshold = _DIVERGED_ABOVE if self._has_converged else _CONVERGED_BELOW
            self._has_converged = changed < threshold and count - start >= _MIN_RECENT_LABELS
            trend = Trend(count - start, changed, self._has_converged)
        return EvaluationStatus(count, curve, summary, trend, results, checkpoints[count].target)

    def _score_checkpoints(
        self, snapshot: LabelSnapshot, checkpoints: dict[int, _Checkpoint]
    ) -> dict[int, Score]:
        target, dataset = snapshot.base.target, snapshot.base.dataset
        labels = {self._rows[k]: row.label for k, row in snapshot.held_out.items() if row.label}
        examples = [target[row]._replace(label=snapshot.names.index(labels[row])) for row in labels]
        examples += dataset.sets["test"]
        rows = [*labels, *range(len(target), len(target) + len(dataset.sets["test"]))]
        skipped_count = len(snapshot.held_out) - len(labels) + self._skipped_test_count
        return {
            count: score_examples(
                examples, each.predictions[rows], dataset.label_space, skipped_count
            )
            for count, each in checkpoints.items()
            if examples
        }


def _decide_batches(fitted: Fitted, images: list[InputImage], class_count: int) -> list[Decisions]:
    batches = map(fitted.store.get_features, split_chunks(images, _BATCH_SIZE))
    decide, head = fitted.rule.decide, fitted.head
    return [decide(batch, head.compute_logits(batch), class_count, False) for batch in batches]
