"""Selecting which target images to label.

A label is most useful among many similar images that no other label is near. Uncertainty counts
only once each class has a label: before that, the model is confidently wrong.
"""

import heapq
from collections.abc import Iterable, Iterator

import numpy as np

from fewshift.model.decision_rule import Decisions
from fewshift.solvers.neighbours import NeighbourGraph
from fewshift.utils.arrays import (
    Floats,
    Integers,
    Mask,
    find_top_indices,
    sample_by_class,
)
from fewshift.utils.parallel import split_chunks

_MAX_CANDIDATES = 3000  # every pair of them is compared
# The labels per class at which uncertainty starts to count, and at which it counts fully.
_UNCERTAINTY_RAMP = (1, 3)
_OUTLIER_WEIGHT = 0.1  # of an inlier: one label confirms a cluster of outliers


class Pool:
    """The target's images.

    A near-duplicate of an image that is labelled or excluded is never selected either.
    """

    def __init__(self, graph: NeighbourGraph) -> None:
        self._points, self.duplicates = graph.points, graph.duplicates

    @classmethod
    def from_points(cls, points: Floats) -> "Pool":
        """`points` is the result of `Head.embed`."""
        return cls(NeighbourGraph(points, np.arange(len(points))))

    def sample_uniformly(self, count: int, seed: int, excluded: Mask) -> list[int]:
        """Return a uniform sample, in which near-duplicates keep their frequency."""
        rows = np.random.default_rng(seed).permutation(len(excluded))
        return list(
            rows[~np.isin(self.duplicates[rows], self.duplicates[excluded])][:count].tolist()
        )

    def sample_distinct(self, seed: int, excluded: Mask) -> Integers:
        """Return one row of each set of near-duplicates, in a random order weighted by size."""
        rows = np.array(self.sample_uniformly(len(excluded), seed, excluded), np.int64)
        return rows[np.sort(np.unique(self.duplicates[rows], return_index=True)[1])]

    def select_informative(
        self, count: int, decisions: Decisions, labeled: Mask, excluded: Mask
    ) -> list[int]:
        """Return rows that greedily maximise the images' similarity to a label, best first."""
        rows = self.sample_distinct(0, labeled | excluded)
        if len(rows) <= count:
            return list(rows.tolist())
        class_count, predictions = decisions.probabilities.shape[1], decisions.get_labels()[rows]
        kept = sample_by_class(predictions, max(_MAX_CANDIDATES, count))
        # A class counts as the square root of its size, so that rare ones are found early.
        importance = np.bincount(predictions) ** 0.5 / np.bincount(
            predictions[kept], minlength=predictions.max() + 1
        ).clip(min=1)
        importance[class_count:] *= _OUTLIER_WEIGHT
        rows, importance = rows[kept], importance[predictions[kept]]
        probabilities = decisions.probabilities[rows]
        first, second = np.take_along_axis(
            probabilities, find_top_indices(probabilities, 2), axis=1
        ).T
        uncertainty = (1 - first + second).clip(1e-4, 1)
        powers = np.interp(
            (labeled.sum() + np.arange(count)) / class_count, _UNCERTAINTY_RAMP, (0, 1)
        )

        points, covered = self._points[rows], np.zeros(len(rows), np.float32)
        for chunk in split_chunks(np.flatnonzero(labeled).tolist(), 1024):
            covered = np.maximum(
                covered, _compute_similarity(self._points[chunk], points).max(axis=0)
            )
        weights = ((importance * uncertainty**power).astype(np.float32) for power in powers)
        return [
            int(rows[pick])
            for pick in _select_greedily(_compute_similarity(points, points), covered, weights)
        ]


def _compute_similarity(first: Floats, second: Floats) -> Floats:
    similarity = first @ second.T
    np.square(similarity.clip(min=0, out=similarity), out=similarity)
    return similarity


def _select_greedily(
    similarity: Floats, covered: Floats, weights: Iterable[Floats]
) -> Iterator[int]:
    """Facility location, with a pick for each row of `weights`, which never rise.

    Gains then only fall, so only the best one needs recomputing (Minoux, 1978).
    """
    queue = [(-np.inf, row) for row in range(len(similarity))]
    for weight in weights:
        while True:
            _, row = heapq.heappop(queue)
            gain = float(np.maximum(similarity[row] - covered, 0) @ weight)
            if not queue or gain >= -queue[0][0]:
                break
            heapq.heappush(queue, (-gain, row))
        covered = np.maximum(covered, similarity[row])
        yield row
