"""Finding the images that belong to no class, by their correlation with those that do."""

import numpy as np

from fewshift.solvers.constants import Constants
from fewshift.solvers.neighbours import find_neighbours
from fewshift.solvers.problem import Labels, Problem
from fewshift.utils.arrays import (
    Floats,
    Integers,
    Mask,
    compute_class_means,
    normalize_rows,
    sample_by_class,
    standardize_rows,
    subsample,
)

_NEIGHBOUR_COUNT, _HOP_COUNT, _RESTART_PROBABILITY = 8, 10, 0.1
_MIN_TARGET_COUNT = 10  # fewer images cannot show which similarity is typical
_MAX_SOURCE_REFERENCES, _MAX_TARGET_REFERENCES = 1500, 3000
_BATCH_SIZE = 1024


class OutlierDetector:
    def __init__(self, problem: Problem, constants: Constants) -> None:
        self._class_count, self._constants = problem.class_count, constants
        self._points = standardize_rows(problem.target, problem.width)
        rows = np.flatnonzero(problem.source_labels < problem.class_count)
        rows = rows[sample_by_class(problem.source_labels[rows], _MAX_SOURCE_REFERENCES)]
        self._source = standardize_rows(problem.source[rows], problem.width)
        self._source_labels = problem.source_labels[rows]
        self._source_similarity = _find_nearest(self._points, self._source)[0]
        self._source_predictions = _predict_classes(self._source, self._source_labels, self._points)
        row_indices = np.arange(len(self._points))
        self._neighbours = find_neighbours(self._points, row_indices, _NEIGHBOUR_COUNT)[1]

    def find_outliers(self, labels: Labels) -> Mask:
        """Return the target rows that are far less similar to the source than their class is.

        Labels stand in for the source only where it lacks their class. Elsewhere they would make
        their own neighbours look typical, and the rest of the class look like outliers.
        """
        inliers = labels.select(labels.values < self._class_count)
        extra = inliers.select(~np.isin(inliers.values, self._source_labels))
        if len(self._points) < _MIN_TARGET_COUNT or not len(self._source) + len(extra.rows):
            return np.zeros(len(self._points), bool)
        similarity, nearest = _find_nearest(self._points, self._points[extra.rows])
        is_extra = similarity > self._source_similarity
        classes = self._source_predictions.copy()
        classes[is_extra] = extra.values[nearest[is_extra]]
        similarity = np.maximum(similarity, self._source_similarity)

        ratio = (similarity / self._get_typical_similarity(similarity, classes)).clip(0, 1)
        ratio[similarity > self._constants.inlier_similarity] = 1
        # Averaging over the neighbours keeps one unusual image among inliers from being flagged.
        smoothed = ratio
        for _ in range(_HOP_COUNT):
            smoothed[inliers.rows] = 1
            around = smoothed[self._neighbours].mean(axis=1)
            smoothed = around + _RESTART_PROBABILITY * (ratio - around)
        # Relative to the maximum, so that a target unrelated to the source keeps its inliers.
        is_outlier: Mask = smoothed < self._constants.outlier_ratio * smoothed.max()
        is_outlier[labels.rows] = labels.values == self._class_count
        return is_outlier

    def select_references(
        self, predictions: Integers, labels: Labels, groups: Integers
    ) -> tuple[Floats, float] | None:
        """Return reference points, and the similarity to them below which an image is rejected."""
        rows = np.flatnonzero(predictions < self._class_count)
        if len(np.unique(groups[rows])) < _MIN_TARGET_COUNT:
            return None
        labeled = subsample(np.intersect1d(labels.rows, rows), _MAX_TARGET_REFERENCES)
        rows = np.union1d(rows[sample_by_class(predictions[rows], _MAX_TARGET_REFERENCES)], labeled)
        points, constants = self._points[rows], self._constants
        # A new image has no near-duplicate among the references, so its group is held out.
        held_out = np.maximum(
            find_neighbours(points, groups[rows], 1)[0][:, 0], self._source_similarity[rows]
        )
        threshold = constants.rejection_ratio * float(np.quantile(held_out, 0.02))
        threshold = min(threshold, constants.inlier_similarity)
        is_reference = (held_out >= threshold) | np.isin(rows, labeled)
        return np.vstack([self._source, points[is_reference]]), threshold

    def _get_typical_similarity(self, similarity: Floats, classes: Integers) -> Floats:
        """Return the upper quartile of each row's class, if the classes were of equal size.

        It is counted from the top, so outliers cannot lower it.
        """
        rank = max(1, len(classes) // (4 * self._class_count))
        typical = np.zeros(self._class_count, np.float32)
        for label in np.unique(classes):
            typical[label] = np.sort(similarity[classes == label])[-rank:][0]
        # A class that the target lacks has only outliers near it.
        floor = self._constants.outlier_ratio * float(np.quantile(similarity, 0.75))
        return np.asarray(typical[classes].clip(max(floor, 1e-6)))


def _predict_classes(source: Floats, source_labels: Integers, points: Floats) -> Integers:
    """Classify `points` by the nearest class mean, with each domain centred.

    The nearest source image would misclassify a class that has shifted far, and that class would
    then be judged by another's similarity.
    """
    if not len(source):
        return np.zeros(len(points), np.int64)
    classes, indices = np.unique(source_labels, return_inverse=True)
    means = compute_class_means(source, indices, len(classes))
    scores = (points - points.mean(axis=0)) @ normalize_rows(means - means.mean(axis=0)).T
    return np.asarray(classes[scores.argmax(axis=1)])


def _find_nearest(points: Floats, references: Floats) -> tuple[Floats, Integers]:
    """Return each point's highest similarity, or -1 without references, and that row's index."""
    best, indices = np.full(len(points), -1, np.float32), np.zeros(len(points), np.int64)
    for start in range(0, len(points) if len(references) else 0, _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        similarity = points[rows] @ references.T
        best[rows], indices[rows] = similarity.max(axis=1), similarity.argmax(axis=1)
    return best, indices
