"""The space of the ridge model: each feature block centred per domain, scaled and whitened.

`export` runs `embed` on symbolic tensors, so it uses only the operations that they have.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fewshift.solvers.constants import Constants
from fewshift.solvers.linear import compute_principal_axes
from fewshift.solvers.problem import Problem
from fewshift.utils.arrays import Floats, Integers, normalize_rows, subsample, to_proportions

_SAMPLE_SIZE = 1000  # rows per domain for the standard deviations and the axes
_AXIS_COUNT = 32  # later axes explain too little variance to be damped


class Block(NamedTuple):
    """The transform of one range of feature columns."""

    columns: Integers  # start and stop
    mean: Floats
    scale: Floats
    axes: Floats  # (columns, axes)
    damping: Floats  # the fraction that is removed along each axis
    weight: Floats  # one element: the L2 norm of the output

    def transform(self, features: Floats) -> Floats:
        start, stop = self.columns.tolist()
        points = (normalize_rows(features[:, start:stop]) - self.mean) * self.scale
        return self.weight * normalize_rows(
            points - (points @ self.axes * self.damping) @ self.axes.T
        )


def embed(blocks: Sequence[Block], features: Floats) -> Floats:
    """Return a point of L2 norm 1 for each row of `features`."""
    return np.hstack([block.transform(features) for block in blocks])


def fit_blocks(
    problem: Problem, target: Floats, constants: Constants, patch_statistics: bool = True
) -> tuple[Floats, list[Block]]:
    """Return the source's points, and the blocks that embed the target.

    `target` is a sample of the target's inliers. Backbones have equal weight.
    """
    width, extra_widths = problem.width, problem.extra_widths
    shares, extra_start = {(0, width): 1.0}, target.shape[1] - sum(extra_widths)
    if patch_statistics and extra_start > width:
        shares = {
            (0, width): 1 - constants.patch_share,
            (width, extra_start): constants.patch_share,
        }
    shares |= dict.fromkeys(pairwise(accumulate(extra_widths, initial=extra_start)), 1.0)
    source_points, blocks = [], []
    for (start, stop), share in shares.items():
        source_rows, target_rows = (
            normalize_rows(r[:, start:stop]) for r in (problem.source, target)
        )
        source_means = _compute_domain_means(source_rows, problem)
        # A target of a few images must not be centred on itself.
        prior_count = constants.mean_prior_count * bool(len(source_rows))
        prior_sum = prior_count * source_means.sum(axis=0) / max(1, len(source_rows))
        mean = (target_rows.sum(axis=0) + prior_sum) / (len(target_rows) + prior_count)
        samples = [
            subsample(source_rows, _SAMPLE_SIZE) - subsample(source_means, _SAMPLE_SIZE),
            subsample(target_rows, _SAMPLE_SIZE) - mean,
        ]
        variances = np.mean([np.square(rows).mean(axis=0) for rows in samples if len(rows)], axis=0)
        # The floor keeps a nearly constant feature, such as a dead ReLU, from being amplified.
        scale = (variances + constants.variance_floor * variances.mean() + 1e-12) ** -0.5
        axis_variances, axes = _find_main_axes(normalize_rows(np.vstack(samples) * scale))
        damping: Floats = 1 - (1 + axis_variances / constants.whitening_floor) ** np.float32(-0.5)
        weight = np.array([(share / (1 + len(extra_widths))) ** 0.5], np.float32)
        blocks.append(Block(np.array([start, stop]), mean, scale, axes, damping, weight))
        source_points.append(blocks[-1]._replace(mean=source_means).transform(problem.source))
    return np.hstack(source_points), blocks


def _compute_domain_means(source_rows: Floats, problem: Problem) -> Floats:
    """Return, for each source row, the class-balanced mean of its domain."""
    means = np.empty_like(source_rows)
    for domain in np.unique(problem.source_domains):
        is_member = problem.source_domains == domain
        labels = problem.source_labels[is_member]
        weights = to_proportions(1 / np.bincount(labels)[labels])
        means[is_member] = weights @ source_rows[is_member]
    return means


def _find_main_axes(sample: Floats) -> tuple[Floats, Floats]:
    """Return the top variances and their axes, by randomized PCA (Halko et al., 2011)."""
    shape = sample.shape[1], min(_AXIS_COUNT, sample.shape[1])
    basis = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(2):
        basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
    variances, rotation = compute_principal_axes(sample @ basis)
    return variances, basis @ rotation
