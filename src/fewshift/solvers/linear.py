"""Weighted softmax regression with soft labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewshift.solvers.lbfgs import minimize
from fewshift.utils.arrays import Floats, to_proportions


class Linear(NamedTuple):
    weight: Floats  # (features, classes)
    bias: Floats  # (classes,)

    def compute_logits(self, features: Floats) -> Floats:
        return features @ self.weight + self.bias

    def scale(self, factor: float) -> "Linear":
        return Linear(self.weight * np.float32(factor), self.bias * np.float32(factor))


class WeightedRows(NamedTuple):
    features: Floats  # (n, features)
    targets: Floats  # (n, classes); each row sums to 1
    weights: Floats  # (n,)

    def sample(self, max_count: int) -> "WeightedRows":
        """Return at most `max_count` random rows, with the same total weight."""
        if len(self.features) <= max_count:
            return self
        rows = np.sort(np.random.default_rng(0).permutation(len(self.features))[:max_count])
        weights = to_proportions(self.weights[rows]) * self.weights.sum()
        return WeightedRows(self.features[rows], self.targets[rows], weights)


class SoftmaxRegression:
    """Minimises mean cross-entropy + penalty · ‖weight‖² / 2.

    It searches in coordinates where `sample` is white, and so needs few iterations for any rows
    that resemble `sample`.
    """

    def __init__(self, sample: Floats) -> None:
        self._mean = sample.mean(axis=0)
        self._variances, self._axes = compute_principal_axes(sample)

    def fit(
        self,
        parts: Sequence[WeightedRows],
        penalty: float,
        iteration_count: int,
        start: Linear | None = None,
    ) -> Linear:
        scales = (self._variances[:, None] + np.float32(100 * penalty)) ** -0.5
        total = sum(float(part.weights.sum()) for part in parts) or 1
        # With a class to a row, the sums over classes run along memory, and are much faster.
        prepared = [
            (
                part.features,
                np.ascontiguousarray(part.targets.T * (part.weights / total), np.float32),
                (part.weights / total).astype(np.float32),
            )
            for part in parts
            if len(part.features)
        ]

        def compute_loss(point: Floats) -> tuple[float, Floats]:
            weight = self._axes @ (scales * point[:-1])
            loss = penalty / 2 * float(np.vdot(weight, weight))
            by_weight, by_bias = np.float32(penalty) * weight, np.zeros_like(point[-1])
            for features, weighted_targets, weights in prepared:
                logits = weight.T @ features.T
                logits += (point[-1] - self._mean @ weight)[:, None]
                logits -= logits.max(axis=0)
                loss -= float(np.vdot(weighted_targets, logits))
                # The floor keeps out denormal numbers, which slow a product a hundredfold.
                errors = np.exp(np.maximum(logits, -40, out=logits), out=logits)
                sums = errors.sum(axis=0)
                loss += float(weights @ np.log(sums))
                errors *= weights / sums
                errors -= weighted_targets
                by_class = errors.sum(axis=1)
                by_weight += (errors @ features).T - np.outer(self._mean, by_class)
                by_bias += by_class
            return loss, np.vstack([scales * (self._axes.T @ by_weight), by_bias])

        point = np.zeros((len(scales) + 1, parts[0].targets.shape[1]), np.float32)
        if start:
            point[:-1] = self._axes.T @ start.weight / scales
            point[-1] = start.bias + self._mean @ start.weight
        point = minimize(compute_loss, point, iteration_count)
        weight = np.asarray(self._axes @ (scales * point[:-1]), np.float32)
        return Linear(weight, point[-1] - self._mean @ weight)


def compute_principal_axes(sample: Floats) -> tuple[Floats, Floats]:
    """Return the variances, and their axes as columns. There are at most as many as rows."""
    centred = sample - sample.mean(axis=0)
    if len(sample) < sample.shape[1]:
        # The Gram matrix has the same eigenvalues, and is smaller.
        variances, weights = np.linalg.eigh((centred @ centred.T).astype(np.float64) / len(sample))
        kept = variances > 1e-5 * variances.max()
        variances = variances[kept]
        axes = centred.T @ (weights[:, kept] / np.sqrt(len(sample) * variances)).astype(np.float32)
    else:  # in float32, LAPACK can fail to converge when many features never vary
        variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64) / len(sample))
    return variances.clip(min=0).astype(np.float32), axes.astype(np.float32)
