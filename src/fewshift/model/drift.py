"""Detect distribution drift between images and the model's target domain.

Each feature vector is compared with the centre of its predicted class, so a change in class
proportions is not drift. A shift common to all images, such as blur, changes the mean residual.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from fewshift.solvers.linear import compute_principal_axes
from fewshift.utils.arrays import Floats, Integers, compute_class_means, normalize_rows, subsample
from fewshift.utils.progress import log

MIN_IMAGE_COUNT = 30  # in the target domain, and for a warning
WINDOW_SIZE = 50
_MIN_CLASS_SIZE = 3
# The limit on the squared mean residual, as a proportion of the residual variance. It grows with
# anisotropy: a clustered target (for example, by person) also differs between its clusters.
_MIN_RELATIVE_LIMIT, _ANISOTROPY_WEIGHT = 0.17, 2.0
_MAX_PRINCIPAL_COMPONENTS = 10
_VARIANCE_FLOOR = 0.1  # relative to the mean variance


class Drift(NamedTuple):
    """The result of a drift check on `images` images."""

    score: float
    threshold: float  # 1, or higher for fewer than 30 images
    drifted: bool  # whether `score` exceeds `threshold`
    images: int


class DriftReference(NamedTuple):
    centres: Floats  # (classes, width)
    main_directions: Floats  # (width, k); top principal components, projected out of residuals
    limit: Floats  # scalar; threshold on the squared norm of the mean residual
    # The defaults describe formats 3 and 4.
    first_column: Integers = np.array(0)  # of the `width` features that are compared
    scale: Floats = np.array(1, np.float32)  # of each residual feature

    @classmethod
    def from_features(
        cls, features: Floats, labels: Integers, width: int, classes: int
    ) -> "DriftReference | None":
        """Fit the reference to target features, or return None if there are too few images.

        Any columns after the first `width` are patch statistics, and then only those are used.
        They respond more to the camera and the site, and less to the content.
        """
        class_counts = np.bincount(labels, minlength=classes)
        has_centre = class_counts >= _MIN_CLASS_SIZE
        if len(features) < MIN_IMAGE_COUNT or not has_centre.any():
            return None
        first_column = width if features.shape[1] > width else 0
        normalized = normalize_rows(features[:, first_column:])
        # A zero centre excludes a class from the comparison.
        centres = compute_class_means(normalized, labels, classes) * has_centre[:, None]
        residuals = subsample((normalized - centres[labels])[has_centre[labels]], 1000)
        if first_column:
            feature_variances = residuals.var(axis=0)
            scale = (feature_variances + _VARIANCE_FLOOR * feature_variances.mean() + 1e-12) ** -0.5
            residuals, directions = residuals * scale, np.zeros((len(scale), 0), np.float32)
            total = variance = float(np.square(residuals).sum()) / len(residuals)
            top = _estimate_top_variance(residuals)
        else:
            variances, axes = compute_principal_axes(residuals)
            removed = np.argsort(-variances)[: min(_MAX_PRINCIPAL_COMPONENTS, len(variances) // 4)]
            scale, directions = np.array(1, np.float32), np.ascontiguousarray(axes[:, removed])
            total, top = variances.sum(), variances.max(initial=0)
            variance = total - variances[removed].sum()
        # Allow for the sampling error of a centre, which does not cancel in a single-class batch.
        sampling_error = 2 / np.median(class_counts[has_centre])
        anisotropy = top / (total + 1e-12)
        relative_limit = max(_MIN_RELATIVE_LIMIT, _ANISOTROPY_WEIGHT * anisotropy) + sampling_error
        limit = np.array(relative_limit * variance, np.float32)
        return cls(centres, directions, limit, np.array(first_column), scale)

    def compute_residuals(self, features: Floats, probabilities: Floats) -> Floats:
        """Return a row for each image whose predicted class has a centre."""
        centres, start = self.centres[probabilities.argmax(axis=1)], int(self.first_column)
        normalized = normalize_rows(features[:, start : start + centres.shape[1]])
        return np.asarray((normalized - centres)[centres.any(axis=1)] * self.scale)

    def measure_drift(self, residual_sum: Floats, image_count: int) -> Drift:
        mean, directions = residual_sum / max(1, image_count), self.main_directions
        squared_norm = float(np.square(mean - directions @ (mean @ directions)).sum())
        score = squared_norm / max(float(self.limit), 1e-12)
        # Without drift, the expected score of a small sample is inversely proportional to its size.
        threshold = max(1.0, MIN_IMAGE_COUNT / max(1, image_count))
        return Drift(score, threshold, score > threshold, image_count)


class DriftMonitor:
    """Accumulates the mean residual over the batches of one call, in constant memory."""

    def __init__(self, reference: DriftReference | None) -> None:
        self._reference = reference
        self._residual_sum = np.zeros(reference.centres.shape[1] if reference else 0, np.float32)
        self._image_count = 0

    def add(self, features: Floats, probabilities: Floats) -> Floats:
        """Add a batch, and return its residuals."""
        if not self._reference:
            return features[:0]
        residuals = self._reference.compute_residuals(features, probabilities)
        self._residual_sum += residuals.sum(axis=0)
        self._image_count += len(residuals)
        return residuals

    def measure_drift(self) -> Drift | None:
        """Return None if the model has no reference."""
        reference = self._reference
        return reference.measure_drift(self._residual_sum, self._image_count) if reference else None

    @property
    def drifted(self) -> bool:
        return bool((drift := self.measure_drift()) and drift.drifted)


class DriftWindow:
    """The residuals of a model's latest images, across calls.

    A deque's `extend` and `copy` are atomic, so threads need no lock, which could not be pickled.
    """

    def __init__(self) -> None:
        self._residuals: deque[Floats] = deque(maxlen=WINDOW_SIZE)
        self._has_warned = False

    def add(self, residuals: Floats) -> None:
        self._residuals.extend(list(residuals[-WINDOW_SIZE:]))

    def measure_drift(self, reference: DriftReference) -> Drift:
        rows = self._residuals.copy()
        return reference.measure_drift(sum(rows, np.zeros_like(reference.centres[0])), len(rows))

    def warn_if_drifted(self, reference: DriftReference, call: Drift) -> None:
        """Judge a large `call` by itself. For small ones, warn once each time the window drifts."""
        is_large = call.images >= MIN_IMAGE_COUNT
        drift = call if is_large else self.measure_drift(reference)
        drifted = drift.drifted and drift.images >= MIN_IMAGE_COUNT
        if drifted and (is_large or not self._has_warned):
            log.warning(
                "%s show drift: their features differ from the model's target domain, so accuracy "
                "and confidence may be unreliable. Check the camera, or refit on them.",
                "These images" if is_large else f"The last {drift.images} images",
            )
        self._has_warned = drifted


def _estimate_top_variance(residuals: Floats) -> float:
    """Return the variance along the first principal axis, by power iteration."""
    axis = np.random.default_rng(0).standard_normal((1, residuals.shape[1]), np.float32)
    for _ in range(10):
        axis = normalize_rows(axis @ residuals.T @ residuals)
    return float(np.square(residuals @ axis[0]).mean())
