"""Detecting a large class imbalance from the clusters of the target's logits.

Centring the target assumes equal proportions, and so moves a dominant class onto the decision
boundary. The shape of the logits' distribution is unaffected, and shows the true proportions.
"""

from typing import NamedTuple

import numpy as np

from fewshift.utils.arrays import Floats, softmax, subsample, to_proportions

_ITERATION_COUNT, _TOLERANCE = 25, 1e-3
_SAMPLE_SIZE = 1000


class Imbalance(NamedTuple):
    probability: float  # that the classes are distinct clusters of very unequal sizes
    offset: Floats  # added to the logits, it undoes the centring in that case


class _Mixture(NamedTuple):
    """Spherical Gaussians, at `scale` times the centred one-hot vectors."""

    log_likelihood: float
    scale: float
    variance: float
    proportions: Floats


def detect_imbalance(logits: Floats, threshold: float) -> Imbalance:
    """`threshold` is the evidence at which the probability is a half."""
    logits = subsample(logits, _SAMPLE_SIZE)
    class_count, mean = logits.shape[1], logits.mean(axis=0)
    deviation = float((logits - mean).std()) + 1e-6
    points = (logits - mean) / deviation
    uniform = np.full(class_count, 1 / class_count, np.float32)
    # EM from equal sizes would split the majority. A rare class is the long tail of its own logit.
    skewed = softmax(-2 * np.mean(points * points * points, axis=0, keepdims=True))[0]
    mixtures = _fit_mixture(points, uniform, 1), _fit_mixture(points, skewed, 2)
    _, scale, variance, proportions = max(mixtures, key=lambda mixture: mixture.log_likelihood)
    divergence = float(proportions @ np.log(proportions / uniform))
    odds = (scale**2 / variance * divergence**2 / threshold) ** 4
    return Imbalance(odds / (1 + odds), deviation * scale * (proportions - uniform) - mean)


def _fit_mixture(points: Floats, proportions: Floats, relative_scale: float) -> _Mixture:
    """Run EM from `proportions` and `relative_scale`. `points` have mean 0 and variance 1."""
    row_count, class_count = points.shape
    scale, variance = relative_scale * class_count**0.5, 0.5
    for _ in range(_ITERATION_COUNT):
        # The squared distance to scale * (one-hot - proportions), less the part common to a row.
        log_joint = scale / variance * (points + scale * proportions) + np.log(proportions)
        common = scale**2 * (1 + float(proportions @ proportions)) / (2 * variance)
        posterior = softmax(log_joint)
        sizes = posterior.mean(axis=0)
        previous, proportions = np.r_[proportions, variance], to_proportions(sizes + 0.01)
        covariance = float(np.vdot(points, posterior)) / row_count
        scale = max(0.1, covariance / (1 - float(sizes @ sizes) + 1e-6))
        variance = max(1e-3, (class_count - scale * covariance) / max(1, class_count - 1))
        if np.abs(np.r_[proportions, variance] - previous).max() < _TOLERANCE:
            break
    log_sums = log_joint.max(axis=1) - np.log(posterior.max(axis=1))
    normalizer = (class_count / variance + (class_count - 1) * np.log(variance)) / 2
    return _Mixture(float(log_sums.mean() - common - normalizer), scale, variance, proportions)
