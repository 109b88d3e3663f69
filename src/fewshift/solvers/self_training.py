"""The default: ridge regression that trains on its own held-out predictions.

`docs/default.md` states the model in equations.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt

from fewshift.options.learner import MethodOptions
from fewshift.sla.equations import FEATURE_LENGTH, adapt_labels, compute_protonet_logits
from fewshift.solvers.constants import CONSTANTS
from fewshift.solvers.embedding import embed, fit_blocks
from fewshift.solvers.imbalance import detect_imbalance
from fewshift.solvers.linear import Linear
from fewshift.solvers.neighbours import NeighbourGraph, compute_group_weights
from fewshift.solvers.outliers import OutlierDetector
from fewshift.solvers.problem import MASKED_LOGIT, Labels, Problem
from fewshift.solvers.proportions import compute_class_excess, fit_bias
from fewshift.solvers.ridge import Ridge
from fewshift.solvers.supervised import SupervisedModel
from fewshift.utils.arrays import (
    Floats,
    Integers,
    Mask,
    centre_rows,
    normalize_rows,
    one_hot,
    softmax,
    subsample,
)

_OLD_LABEL_NOISE = 10  # times the source's, or the head would memorise an earlier model's errors
_IGNORED_ROW_NOISE = 1000
_SAMPLE_SIZE = 4000  # target rows for the means and the class proportions


class SelfTrainingOptions(MethodOptions):
    rounds: NonNegativeInt = 6
    balance: float = Field(default=0.9, ge=0, le=1)
    merge_copies: bool = True
    patch_statistics: bool = True


class SlaOptions(NamedTuple):
    alpha: float
    temperature: float


class Solution(NamedTuple):
    head: Linear  # on the embedding. If any label is `(none)`, that has the last output
    logits: Floats  # of the target rows
    supervised_predictions: Integers  # of the target rows, before any self-training
    is_outlier: Mask
    corrections: Floats | None  # SLA's class probabilities for each source row

    def predict(self, class_count: int) -> Integers:
        """Return each target row's class, which is `class_count` for `(none)`."""
        return np.where(self.is_outlier, class_count, self.logits.argmax(axis=1))


class _Head(NamedTuple):
    weights: Floats  # of the embedding's columns, followed by those of the domain indicators
    logits: Floats  # of the target rows
    corrections: Floats | None


class SelfTraining:
    """Work that no target label affects is done once, so a repeated `solve` is cheap."""

    def __init__(
        self,
        problem: Problem,
        options: SelfTrainingOptions,
        sla: SlaOptions | None,
    ) -> None:
        self.problem, self.options, self.sla = problem, options, sla
        self.constants = constants = CONSTANTS
        self.detector = OutlierDetector(problem, constants)
        inliers = np.flatnonzero(~self.detector.find_outliers(Labels.empty()))
        sample = problem.target[subsample(inliers, _SAMPLE_SIZE)]
        source, self.blocks = fit_blocks(problem, sample, constants, options.patch_statistics)
        target, old = embed(self.blocks, problem.target), problem.old_labels
        self.graph = NeighbourGraph(target, problem.groups, options.merge_copies)
        self._target_weights = compute_group_weights(self.graph.duplicates)

        # An earlier model's predictions are a further, noisy source, in the target's domain.
        self._source_labels = np.r_[problem.source_labels, old.values]
        target_domain = problem.source_domains.max(initial=0) + 1
        domains = np.r_[problem.source_domains, np.full(len(old.rows) + len(target), target_domain)]
        self._source_domains = domains[: len(self._source_labels)]
        # The indicator columns give each domain its own intercept.
        indicators = one_hot(domains, target_domain + 1)
        points = np.hstack([np.vstack([source, target[old.rows], target]), indicators])
        self._source, self._target = np.split(points, [len(self._source_labels)])
        self._width = target.shape[1]

        # Each source class has the same total weight, as does each set of near-duplicates.
        counts = np.bincount(self._source_labels).astype(np.float32)
        mean_count = len(self._source) / max(1, len(np.unique(self._source_labels)))
        source_noise = constants.source_noise * counts[self._source_labels] / mean_count
        source_noise[len(problem.source) :] *= _OLD_LABEL_NOISE
        self._points, self._source_noise = points, source_noise
        # Each model is factorised once for each set of ignored domains.
        self._supervised_models: dict[tuple[int, ...], SupervisedModel] = {}
        self._joint_ridges: dict[tuple[int, ...], Ridge] = {}

    def replace_problem(self, **changes: Floats | Labels) -> "SelfTraining":
        """Return a solver with the same settings, for `problem` with these fields changed."""
        problem = replace(self.problem, **changes)  # type: ignore[arg-type]
        return SelfTraining(problem, self.options, self.sla)

    def solve(self, labels: Labels, round_count: int) -> Solution:
        *_, solution = self.iterate_rounds(labels, round_count)
        return solution

    def iterate_rounds(self, labels: Labels, round_count: int) -> Iterator[Solution]:
        """Yield the supervised solution, and then that of each round of self-training."""
        class_count, is_outlier = self.problem.class_count, self.detector.find_outliers(labels)
        # The model has an output for each class that has a label in either domain.
        classes: Integers = np.union1d(self._source_labels, labels.values)
        classes = classes if len(classes) else np.arange(class_count)
        expansion = one_hot(classes, max(class_count, classes[-1] + 1))
        mask = np.float32(MASKED_LOGIT) * (1 - expansion.sum(axis=0))
        labels = labels._replace(values=np.searchsorted(classes, labels.values))
        heads = self._iterate_heads(classes, labels, is_outlier)
        supervised = next(heads)
        for weights, logits, corrections in chain([supervised], islice(heads, round_count)):
            bias = weights[-1] @ expansion + mask
            yield Solution(
                Linear(weights[: self._width] @ expansion, bias),
                logits @ expansion + mask,
                classes[supervised.logits.argmax(axis=1)],
                is_outlier,
                None if corrections is None else corrections @ expansion[:, :class_count],
            )

    def _iterate_heads(
        self, classes: Integers, labels: Labels, is_outlier: Mask
    ) -> Iterator[_Head]:
        """Yield the supervised head, then one per round. `labels` are indices of `classes`."""
        constants, source_count = self.constants, len(self._source)
        is_none = classes == self.problem.class_count
        source_targets = (self._source_labels[:, None] == classes).astype(np.float32)
        label_targets = one_hot(labels.values, len(classes))
        misleading = self._get_supervised_model(()).find_misleading_domains(
            source_targets, self._source_domains, labels.rows, label_targets
        )
        supervised_model = self._get_supervised_model(misleading)
        sample = np.union1d(subsample(np.flatnonzero(~is_outlier), _SAMPLE_SIZE), labels.rows)
        sample_labels = labels._replace(rows=np.searchsorted(sample, labels.rows))

        def get_gain(scores: Floats) -> float:
            return constants.logit_scale / (float(scores[sample].std()) + 1e-6)

        supervised = supervised_model.fit(source_targets, labels.rows, label_targets, get_gain)
        inlier_logits = supervised.held_out_logits[sample][:, ~is_none]
        imbalance = detect_imbalance(inlier_logits, constants.imbalance_evidence)
        offset = np.zeros(len(classes), np.float32)
        offset[~is_none] = imbalance.probability * imbalance.offset
        supervised = supervised_model.add_offset(supervised, offset)
        yield _Head(supervised.weights, supervised.logits, None)

        label_counts = label_targets.sum(axis=0)
        # Least squares lets classes mask each other, the more so the more classes there are.
        masking = len(classes) / (len(classes) + constants.masking_class_count)
        exponent = self.options.balance * masking * (1 - imbalance.probability)
        scores, share = supervised.held_out_logits, constants.supervised_share
        bias = np.zeros(len(classes), np.float32)
        fitted = np.zeros((len(self._points), len(classes)), np.float32)
        joint_ridge = self._get_joint_ridge(misleading)
        while True:
            logits = get_gain(scores) * scores
            bias = fit_bias(logits[sample], sample_labels, bias, constants)
            pseudo_labels = softmax(constants.sharpening * (logits + bias))
            pseudo_labels[is_outlier] = is_none
            pseudo_labels[labels.rows] = label_targets
            adapted, corrections = self._adapt_source_labels(source_targets, pseudo_labels)
            # A class's scores grow with its size, so a large class would absorb its neighbours.
            sizes = self._target_weights @ pseudo_labels
            excess = compute_class_excess(sizes, label_counts, ~is_none, constants)
            targets = centre_rows(np.vstack([adapted, pseudo_labels / excess**exponent]))
            # A step towards the squared hinge loss: a score below its negative target is no error.
            targets += masking * (targets < 0) * np.minimum(fitted - targets, 0)
            weights = joint_ridge.solve(targets)
            fitted, held_out = joint_ridge.predict(targets, weights)
            scores = held_out[source_count:]
            gain = (1 - share) * get_gain(scores)
            yield _Head(
                share * supervised.weights + gain * weights,
                share * supervised.logits + gain * fitted[source_count:],
                corrections,
            )

    def _get_supervised_model(self, ignored_domains: tuple[int, ...]) -> SupervisedModel:
        if ignored_domains not in self._supervised_models:
            noise = self._get_source_noise(ignored_domains)
            model = SupervisedModel(self._source, noise, self._target, self.graph, self.constants)
            self._supervised_models[ignored_domains] = model
        return self._supervised_models[ignored_domains]

    def _get_joint_ridge(self, ignored_domains: tuple[int, ...]) -> Ridge:
        if ignored_domains not in self._joint_ridges:
            noise = self.constants.target_noise / self._target_weights
            noise = np.r_[self._get_source_noise(ignored_domains), noise]
            groups = np.r_[np.arange(-len(self._source), 0), self.graph.groups]
            self._joint_ridges[ignored_domains] = Ridge(self._points, noise, groups)
        return self._joint_ridges[ignored_domains]

    def _get_source_noise(self, ignored_domains: tuple[int, ...]) -> Floats:
        is_ignored = np.isin(self._source_domains, ignored_domains)
        return np.where(is_ignored, _IGNORED_ROW_NOISE, self._source_noise)

    def _adapt_source_labels(
        self, source_targets: Floats, pseudo_labels: Floats
    ) -> tuple[Floats, Floats | None]:
        """Apply SLA, with the pseudo centres of the target. Also return its corrections."""
        if not self.sla:
            return source_targets, None
        weighted = pseudo_labels.T * self._target_weights
        logits = compute_protonet_logits(
            self._source[:, : self._width],
            normalize_rows(weighted @ self._target[:, : self._width]),
            weighted.any(axis=1),
            FEATURE_LENGTH * self.sla.temperature,
        )
        corrections = softmax(np.asarray(logits))
        return adapt_labels(source_targets, corrections, self.sla.alpha), corrections
