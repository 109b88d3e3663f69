"""Bayesian ridge regression, factorised once for any number of targets."""

from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from fewshift.utils.arrays import Floats, Integers

_MAX_BLOCK_SIZE = 64  # larger groups are split, which keeps the cost linear in the rows


class Ridge:
    """The model is `targets = points @ weights + noise`, with a Gaussian prior on the weights.

    `noise` has each row's variance. `covariance` is the prior's, and defaults to the identity.
    """

    def __init__(
        self, points: Floats, noise: Floats, groups: Integers, covariance: Floats | None = None
    ) -> None:
        self._points, self._groups = points, groups
        projected = points if covariance is None else points @ covariance
        row_count, width = points.shape
        # Both branches give (X P X' + N)^-1 X P. Each inverts the smaller matrix.
        if row_count <= width:
            self._influence = _invert(projected @ points.T + np.diag(noise)) @ projected
        else:
            weighted = projected / noise[:, None]
            inverse = _invert(points.T @ weighted + np.eye(width, dtype=np.float32))
            self._influence = weighted @ inverse

    def solve(self, targets: Floats) -> Floats:
        """Return the posterior mean of the weights, of shape (width, outputs)."""
        return np.asarray((targets.T @ self._influence).T)

    def predict(self, targets: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return each row's fitted value, and its prediction by a fit without the row's group.

        `weights` is the result of `solve(targets)`.
        """
        fitted = self._points @ weights
        return fitted, targets - self._residual_gain @ (targets - fitted)

    @cached_property
    def posterior_covariance(self) -> Floats:
        """Of the weights, given the default prior. It is the prior for further rows."""
        identity = np.eye(self._points.shape[1], dtype=np.float32)
        return identity - self._points.T @ self._influence

    @cached_property
    def _residual_gain(self) -> sparse.csr_array:
        """The block-diagonal matrix of (I - H)^-1, where H is a group's block of the hat matrix."""
        order = np.argsort(self._groups, kind="stable")
        rank = np.arange(len(order)) - np.searchsorted(self._groups[order], self._groups[order])
        starts = np.flatnonzero(rank % _MAX_BLOCK_SIZE == 0)
        sizes = np.diff(starts, append=len(order))
        gain = sparse.csr_array((len(order), len(order)), dtype=np.float32)
        for size in np.unique(sizes):
            rows = order[starts[sizes == size, None] + np.arange(size)]
            hat = self._points[rows] @ self._influence[rows].transpose(0, 2, 1)
            blocks = np.linalg.inv(np.eye(size, dtype=np.float32) - hat)
            indices = rows.repeat(size, axis=1).ravel(), np.tile(rows, size).ravel()
            gain += sparse.csr_array((blocks.ravel(), indices), shape=gain.shape)
        return gain


def _invert(matrix: Floats) -> Floats:
    # NumPy would invert in float64, at twice the cost.
    return np.asarray(linalg.inv(matrix, overwrite_a=True, check_finite=False))
