"""The confidence above which predictions need no review, selected on held-out labels."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewshift.evaluation.scores import compute_wilson_interval
from fewshift.model.results import Review
from fewshift.utils.arrays import Floats, Mask

REVIEW_ALL = 2.0  # a threshold that no confidence reaches
_Z_SQUARED = 1.645**2
_CANDIDATE_COUNT = 20


class ReviewSample(NamedTuple):
    """Held-out predictions. The `weights` of a group sum to 1."""

    confidence: Floats
    is_correct: Mask
    weights: Floats

    @classmethod
    def empty(cls) -> "ReviewSample":
        return cls(np.zeros(0, np.float32), np.zeros(0, bool), np.zeros(0, np.float32))


def select_review_threshold(sample: ReviewSample, precision: float, labels_in: str) -> Review:
    """Select the lowest threshold at which the 95% lower bound on precision is high enough.

    Thresholds are tested from the top, and two consecutive failures end the search, so that
    testing many does not find one that passes by chance.
    """
    order = np.argsort(-sample.confidence, kind="stable")
    counts = np.cumsum(sample.weights[order], dtype=float)
    hits = np.cumsum((sample.weights * sample.is_correct)[order], dtype=float)
    min_count = _Z_SQUARED * precision / (1 - precision)  # of labels, if all are correct
    threshold, failure_count = REVIEW_ALL, 0
    if len(counts) and counts[-1] >= min_count:
        sizes = np.linspace(min_count, counts[-1], _CANDIDATE_COUNT)
        for end in np.unique(np.searchsorted(counts, sizes).clip(max=len(counts) - 1)):
            observed = min(1, hits[end] / counts[end])
            if compute_wilson_interval(observed, counts[end])[0] >= precision - 1e-6:
                threshold, failure_count = float(sample.confidence[order[end]]), 0
            elif (failure_count := failure_count + (observed < precision)) == 2:
                break
    # New images may be harder than any label. Confidences uniform above this floor still suffice.
    threshold = max(threshold, 2 * precision - 1)
    needed = _count_needed_labels(counts, hits, precision, min_count)
    return Review(
        min_precision=precision,
        threshold=threshold,
        more_labels_needed=needed if threshold == REVIEW_ALL else 0,
        labels_in=labels_in,
        answered=None,
    )


def _count_needed_labels(
    counts: NDArray[Any], hits: NDArray[Any], precision: float, min_count: float
) -> int:
    """Assume that the more confident half of the predictions keeps its accuracy."""
    if not len(counts):
        return math.ceil(2 * min_count)
    half = len(counts) // 2
    margin = max((hits[half] + precision) / (counts[half] + 1) - precision, (1 - precision) / 3)
    needed = 2 * max(min_count, _Z_SQUARED * precision * (1 - precision) / margin**2)
    return math.ceil(float(max(needed - counts[-1], counts[-1] / 2)))
