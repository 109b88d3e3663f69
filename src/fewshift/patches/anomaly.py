"""The detector without any example of a defect: the Mahalanobis distance of each patch."""

import math

import numpy as np

from fewshift.patches.detector import PatchDetector, pool_evidence
from fewshift.patches.threshold import Calibration
from fewshift.patches.training import PatchSolution, build_output_layer
from fewshift.patches.whitening import ReadTokens, Whitening, fit_whitening
from fewshift.utils.arrays import Floats, Integers, one_hot
from fewshift.utils.errors import InputError

_FALSE_ALARM_RATE = 0.05
_FOLD_COUNT = 4


def get_false_alarm_rate(frame_count: int) -> float:
    """Return the expected proportion of new normal frames that exceed the threshold."""
    return max(_FALSE_ALARM_RATE, 1 / (frame_count + 1))


def fit_anomaly_detector(
    read_tokens: ReadTokens,
    groups: Integers,
    class_count: int,
    normal_class: int,
    anomaly_class: int,
) -> PatchSolution:
    """Fit normal frames, one for each of `groups`. The solution's logits are theirs, held out."""
    rows, folds = np.arange(len(groups)), np.unique(groups, return_inverse=True)[1] % _FOLD_COUNT
    if not folds.any():
        raise InputError(
            "The threshold needs images of --normal-class from at least 2 groups; "
            f"got {len(set(groups.tolist()))}."
        )
    expansion = one_hot(np.array([anomaly_class]), class_count)
    scores = np.empty((len(rows), 1), np.float32)
    for fold in np.unique(folds):
        whitening = fit_whitening(read_tokens, rows[folds != fold])
        detector = _create_detector(whitening, expansion, np.zeros(class_count, np.float32))
        chunks = map(detector.compute_evidence, read_tokens(rows[folds == fold]))
        scores[folds == fold] = np.vstack(list(map(pool_evidence, chunks)))
    rank = min(len(rows), math.ceil((len(rows) + 1) * (1 - _FALSE_ALARM_RATE)))
    threshold = float(np.sort(scores[:, 0])[rank - 1])
    # The logistic distribution with the scores' standard deviation has this slope.
    slope = math.pi / 3**0.5 / max(float(scores.std()), 0.05 * threshold)
    weight, bias = build_output_layer(Calibration(threshold, slope), expansion, normal_class)
    detector = _create_detector(fit_whitening(read_tokens, rows), weight, bias)
    return PatchSolution(detector, scores @ weight + bias)


def _create_detector(whitening: Whitening, weight: Floats, bias: Floats) -> PatchDetector:
    direction = np.zeros_like(whitening.matrix[:, :1])
    return PatchDetector(*whitening, direction, np.ones((), np.float32), weight, bias)
