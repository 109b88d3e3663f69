"""Multiple-instance self-training of one direction in patch space for each defect class."""

from typing import NamedTuple

import numpy as np

from fewshift.patches.detector import PatchDetector, combine_evidence, pool_evidence, raise_evidence
from fewshift.patches.threshold import Calibration, fit_threshold, shift_threshold
from fewshift.patches.whitening import Candidates
from fewshift.solvers.problem import MASKED_LOGIT, Labels
from fewshift.utils.arrays import Floats, Integers, normalize_rows, one_hot, to_proportions
from fewshift.utils.errors import InputError

_ROUND_COUNT = 4
# Weights are in pseudo-labelled target frames.
_LABEL_WEIGHT = 5
_SOURCE_CLASS_WEIGHT = 15  # at most, in total
_PSEUDO_CLASS_WEIGHT = 45  # at most, in total, so that labels matter in a large target too
# The total weight of the target's defects at which the directions count as much as the norm.
_NORM_PRIOR_WEIGHT = 10


class PatchSolution(NamedTuple):
    detector: PatchDetector
    logits: Floats  # of the target rows, each from directions fitted without its group


class PatchTraining:
    """It works on candidates in memory, so each fold or new label can afford a `solve`."""

    def __init__(
        self,
        source: Candidates | None,
        source_labels: Integers,
        target: Candidates,
        target_groups: Integers,
        class_count: int,
        normal_class: int,
    ) -> None:
        self._class_count, self._normal_class = class_count, normal_class
        self._whitening, self._patches = target
        self._source_count = len(source_labels)
        if source:  # the domains' tilings may differ
            count = min(source.patches.shape[1], target.patches.shape[1])
            self._patches = np.vstack([source.patches[:, :count], target.patches[:, :count]])
        self._source_members = one_hot(source_labels, class_count)
        groups = np.r_[np.arange(-self._source_count, 0), target_groups]
        self._groups = np.unique(groups, return_inverse=True)[1]
        self._norms = np.sqrt(np.einsum("fpw,fpw->fp", self._patches, self._patches))[..., None]

    def solve(self, labels: Labels) -> PatchSolution:
        """Rows labelled `(none)` are ignored. A defect must have a label in either domain."""
        start, normal = self._source_count, self._normal_class
        known = np.zeros((len(self._patches), self._class_count + 1), np.float32)
        known[:start, :-1], known[start + labels.rows, labels.values] = self._source_members, 1
        known, is_inlier, is_labeled = known[:, :-1], known[:, -1] == 0, known.sum(axis=1) > 0
        defects = np.setdiff1d(np.flatnonzero(known.any(axis=0)), normal)
        if not len(defects) or not is_inlier[start:].any():
            raise InputError("Learning defects needs a labelled defect and a target image.")
        is_defective = known[:, defects].sum(axis=1) > 0
        expansion = one_hot(defects, self._class_count)
        weights = _LABEL_WEIGHT * known
        weights[:start] = _limit_class_weights(known[:start], _SOURCE_CLASS_WEIGHT)
        # Start from the norms, because the source's defects may look unlike the target's.
        evidence = (self._norms - 1).repeat(len(defects), axis=2)
        for round_number in range(_ROUND_COUNT + 1):
            if round_number:
                directions, components = self._fit_directions(evidence, weights, defects)
                defect_weight = weights[start:, defects].sum()
                norm_weight = np.array(1 / (1 + defect_weight / _NORM_PRIOR_WEIGHT), np.float32)
                evidence = combine_evidence(self._norms, components, norm_weight)
            scores = pool_evidence(evidence)
            maxima = scores.max(axis=1)
            calibration, probabilities = fit_threshold(
                maxima[is_inlier], is_labeled[is_inlier], is_defective[is_inlier], start
            )
            probabilities = probabilities[~is_labeled[is_inlier]]
            best_classes = to_proportions((scores == maxima[:, None])[~is_labeled]) @ expansion
            pseudo_labels = probabilities[:, None] * best_classes
            pseudo_labels[:, normal] = 1 - probabilities
            weights[~is_labeled] = _limit_class_weights(pseudo_labels, _PSEUDO_CLASS_WEIGHT)
        rows = start + labels.rows[labels.values < self._class_count]
        calibration = shift_threshold(calibration, maxima[rows], is_defective[rows])
        weight, bias = build_output_layer(calibration, expansion, normal)
        detector = PatchDetector(*self._whitening, directions, norm_weight, weight, bias)
        return PatchSolution(detector, scores[start:] @ weight + bias)

    def _fit_directions(
        self, evidence: Floats, weights: Floats, defects: Integers
    ) -> tuple[Floats, Floats]:
        """Return each class's unit direction, and the patches' components along it, held out."""
        attention = to_proportions(raise_evidence(evidence)[1], axis=1)
        directions, held_out = [], []
        for index, defect in enumerate(defects):
            top_patches = (attention[:, None, :, index] @ self._patches)[:, 0]
            positive, negative = (
                self._compute_means(top_patches, weights[:, label])
                for label in (defect, self._normal_class)
            )
            rows = normalize_rows(positive - negative)
            directions.append(rows[-1])
            held_out.append(self._patches @ rows[self._groups, :, None])
        return np.stack(directions, axis=1), np.concatenate(held_out, axis=2)

    def _compute_means(self, points: Floats, weights: Floats) -> Floats:
        """Return the weighted mean without each group, and last the mean of all `points`.

        A group that holds nearly all the weight is not held out.
        """
        counts = np.append(np.bincount(self._groups, weights), 0).astype(np.float32)
        sums = np.zeros((len(counts), points.shape[1]), np.float32)
        np.add.at(sums, self._groups, points * weights[:, None])
        is_held_out = counts.sum() - counts > 0.5
        remaining_counts = (counts.sum() - counts * is_held_out).clip(min=1e-6)
        remaining_sums = sums.sum(axis=0) - sums * is_held_out[:, None]
        return np.asarray(remaining_sums / remaining_counts[:, None])


def _limit_class_weights(weights: Floats, max_total: float) -> Floats:
    return np.asarray(weights / (weights.sum(axis=0) / max_total).clip(min=1))


def build_output_layer(
    calibration: Calibration, expansion: Floats, normal_class: int
) -> tuple[Floats, Floats]:
    """Return the weight and bias. `expansion` has a 1 where a score belongs to a class."""
    bias = np.where(expansion.any(axis=0), -calibration.slope * calibration.threshold, MASKED_LOGIT)
    bias[normal_class] = 0
    return expansion * np.float32(calibration.slope), bias.astype(np.float32)
