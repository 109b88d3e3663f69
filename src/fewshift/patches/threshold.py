"""The decision threshold, from a semi-supervised mixture model of the frames' scores."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from fewshift.utils.arrays import Floats, Mask, to_proportions

_ITERATION_COUNT = 50
_SOURCE_CLASS_WEIGHT = 4  # in target frames
_POOLED_VARIANCE_WEIGHT = 40  # in each component's variance, in target frames
# The threshold assumes at least this proportion of defects. At a true proportion of 1%, the
# threshold with the fewest errors would pass most of them.
_MIN_PREVALENCE = 0.2
_MIN_SCORE = 1e-2  # of a threshold or a standard deviation
_OFFSETS = np.linspace(-10, 10, 201)  # of the log odds
_LABEL_ERROR_RATE = 0.02


class Calibration(NamedTuple):
    """The log odds of a defect are `slope * (score - threshold)`."""

    threshold: float
    slope: float


def fit_threshold(
    scores: Floats, is_labeled: Mask, is_defective: Mask, source_count: int
) -> tuple[Calibration, Floats]:
    """Fit two Gaussians by EM. Return the calibration, and each frame's defect probability.

    The first `source_count` frames are the source's, which act as a prior on both components.
    Only the unlabelled frames determine the proportion of defects.
    """
    initial_threshold = np.quantile(scores[source_count:], (0.05, 0.98)).mean()
    posterior = np.where(is_labeled, is_defective, scores > initial_threshold)
    weights = np.ones(len(scores))
    source_members = np.c_[~is_defective, is_defective][:source_count]
    weights[:source_count] = _SOURCE_CLASS_WEIGHT * to_proportions(source_members, 0).sum(axis=1)
    for _ in range(_ITERATION_COUNT):
        midpoint, slope = _fit_components(
            scores, np.c_[1 - posterior, posterior] * weights[:, None]
        )
        prevalence = (posterior[~is_labeled].sum() + 1) / (np.count_nonzero(~is_labeled) + 2)
        log_odds = slope * (scores - midpoint) + logit(prevalence)
        posterior = np.where(is_labeled, is_defective, expit(log_odds))
    threshold = midpoint - logit(max(prevalence, _MIN_PREVALENCE)) / slope
    return Calibration(float(threshold), slope), posterior.astype(np.float32)


def _fit_components(scores: Floats, members: Floats) -> Calibration:
    """Return the calibration at equal priors. `members` has (normal, defective) weights."""
    means = scores @ to_proportions(members, axis=0)
    counts, squares = members.sum(axis=0), (members * (scores[:, None] - means) ** 2).sum(axis=0)
    pooled = max(squares.sum() / counts.sum(), _MIN_SCORE**2)
    variances = (squares + _POOLED_VARIANCE_WEIGHT * pooled) / (counts + _POOLED_VARIANCE_WEIGHT)
    # Defects vary in severity, so their scores spread at least as much as normal ones.
    deviations = np.sqrt(np.maximum.accumulate(variances))
    # The components must be apart, or a target with no defect would be split in two.
    means[1] = max(means[1], means[0] + deviations.sum())
    grid = np.linspace(means[0], means[1])
    log_densities = -np.log(deviations) - ((grid[:, None] - means) / deviations) ** 2 / 2
    midpoint = np.interp(0, log_densities[:, 1] - log_densities[:, 0], grid)
    return Calibration(float(midpoint), float((means[1] - means[0]) / pooled))


def shift_threshold(calibration: Calibration, scores: Floats, is_defective: Mask) -> Calibration:
    """Correct the mixture's threshold with the held-out `scores` of labelled frames.

    The shift is the posterior mean of an offset to the log odds, with a standard normal prior.
    """
    threshold, slope = calibration
    log_odds = slope * (scores - threshold) + _OFFSETS[:, None]
    likelihoods = expit(np.where(is_defective, log_odds, -log_odds))
    likelihoods = _LABEL_ERROR_RATE + (1 - 2 * _LABEL_ERROR_RATE) * likelihoods
    posterior = softmax(np.log(likelihoods).sum(axis=1) - _OFFSETS**2 / 2)
    return Calibration(max(threshold - float(posterior @ _OFFSETS) / slope, _MIN_SCORE), slope)
