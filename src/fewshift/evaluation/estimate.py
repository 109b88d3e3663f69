"""Estimating the accuracy on new target images, and calibrating confidence to it.

Counting correct held-out labels is biased, since labels are often balanced over the classes or
selected for being hard. So the labels only estimate one offset to the log odds of the model's own
confidence. The estimate is the mean corrected confidence over the whole target.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit, logit, ndtr

from fewshift.model.results import Interval
from fewshift.solvers.constants import Constants
from fewshift.solvers.self_training import Solution
from fewshift.utils.arrays import Floats, Integers, Mask, softmax, subsample

AGREEMENT_WEIGHTS = (-2.7, 7.3)  # from `experiments/fit_agreement.py`
_NEIGHBOUR_COUNT = 5
_MAX_CHANCE = 0.8  # so that a head that predicts one class has a finite kappa
_OFFSETS = np.linspace(-8, 8, 161)
_ANGLES = np.linspace(0, np.pi / 2, 158)
_CONFIDENCE_RANGE = 0.02, 0.98  # so that one wrong label cannot decide the offset


def measure_agreement(solution: Solution, neighbours: Integers) -> float:
    """Return the supervised head's agreement between `neighbours`, as Cohen's kappa.

    That head has not seen the unlabelled images, so agreement is evidence that it is accurate.
    """
    predictions, is_inlier = solution.supervised_predictions, ~solution.is_outlier
    chance = min(_MAX_CHANCE, float(np.square(np.bincount(predictions) / len(predictions)).sum()))
    rates = (predictions[neighbours[:, :_NEIGHBOUR_COUNT]] == predictions[:, None]).mean(axis=1)
    return (float(rates @ is_inlier) / max(1, int(is_inlier.sum())) - chance) / (1 - chance)


def predict_accuracy(agreement: Any, class_count: Any, weights: Any = AGREEMENT_WEIGHTS) -> Any:
    """Return the prior accuracy, which lies between chance and 1."""
    return 1 / class_count + (1 - 1 / class_count) * expit(weights[0] + weights[1] * agreement)


def fit_logit_scale(logits: Floats, accuracy: float) -> float:
    """Return the inverse temperature at which the mean confidence is `accuracy`."""
    # Importing `scipy.optimize` for `brentq` would take longer than the whole estimate.
    low, high = 0.01, 20.0
    for _ in range(12):
        middle = (low * high) ** 0.5
        is_overconfident = softmax(middle * logits).max(axis=1).mean() > accuracy
        low, high = (low, middle) if is_overconfident else (middle, high)
    return float((low * high) ** 0.5)


def estimate_accuracy(
    confidence: Floats,
    label_confidence: Floats,
    is_correct: Mask,
    weights: NDArray[Any],
    constants: Constants,
) -> Interval:
    """Return the posterior median and 90% interval of a classifier's accuracy.

    `confidence` is the probability that it is correct on each target image. The other arrays have
    a row for each held-out label.
    """
    log_odds = logit(label_confidence.clip(*_CONFIDENCE_RANGE)) + _OFFSETS[:, None]
    log_posterior = log_expit(np.where(is_correct, log_odds, -log_odds)) @ weights
    # Student's t with 4 degrees of freedom, so that labels can overrule a prior that is far off.
    log_posterior -= 2.5 * np.log1p((_OFFSETS / constants.offset_deviation) ** 2 / 4)
    target_log_odds = logit(subsample(confidence).clip(*_CONFIDENCE_RANGE))
    accuracies = expit(target_log_odds + _OFFSETS[:, None]).mean(axis=1)
    # New images come from other days, people or parts. The variance that this adds to an accuracy
    # p is proportional to p(1 - p), and so is constant for the angle arcsin(√p).
    deviations = (_ANGLES[:, None] - np.arcsin(accuracies**0.5)) / constants.new_group_deviation
    cumulative = ndtr(deviations) @ softmax(log_posterior[None])[0]
    value, low, high = np.sin(np.interp([0.5, 0.05, 0.95], cumulative, _ANGLES)) ** 2
    return Interval(value=value, low=low, high=high)
