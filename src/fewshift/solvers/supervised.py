"""The supervised part of the default: a ridge model of the source, updated with the labels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewshift.solvers.constants import Constants
from fewshift.solvers.neighbours import NeighbourGraph, compute_group_weights
from fewshift.solvers.ridge import Ridge
from fewshift.utils.arrays import Floats, Integers, centre_rows, subsample

_MIN_RELATIVE_CORRELATION = 0.5


class SupervisedFit(NamedTuple):
    weights: Floats
    logits: Floats  # of the target rows
    held_out_logits: Floats  # the same, but a labelled row's are from a fit without its group


class SupervisedModel:
    """The last column of `source` and `target` is the target domain's indicator."""

    def __init__(
        self,
        source: Floats,
        source_noise: Floats,
        target: Floats,
        graph: NeighbourGraph,
        constants: Constants,
    ) -> None:
        self._source_ridge = Ridge(source, source_noise, np.arange(len(source)))
        self._target, self._graph, self._constants = target, graph, constants
        self._target_mean = subsample(target).mean(axis=0)

    def find_misleading_domains(
        self, source_targets: Floats, domains: Integers, rows: Integers, label_targets: Floats
    ) -> tuple[int, ...]:
        """Return the domains whose head correlates with the labels far less than the best one's."""
        present = np.unique(domains)
        if len(present) < 2:
            return ()
        points, correlations = self._target[rows] - self._target_mean, np.zeros(len(present))
        for index, domain in enumerate(present):
            targets = centre_rows(source_targets * (domains == domain)[:, None])
            scores = points @ self._source_ridge.solve(targets)
            correlations[index] = np.vdot(scores, label_targets) / (np.linalg.norm(scores) + 1e-12)
        best = correlations.max()
        return tuple(present[correlations < _MIN_RELATIVE_CORRELATION * best]) if best > 0 else ()

    def fit(
        self,
        source_targets: Floats,
        rows: Integers,
        label_targets: Floats,
        get_gain: Callable[[Floats], float],
    ) -> SupervisedFit:
        """`label_targets` are the one-hot labels of `rows`. `get_gain` scales scores to logits."""
        source_weights = self._source_ridge.solve(centre_rows(source_targets))
        weights, held_out = self._add_labels(source_weights, rows, label_targets)
        scores, source_scores = np.hsplit(self._target @ np.hstack([weights, source_weights]), 2)
        # A few labels overfit their own scenes, which the source-only head cannot do.
        source_share, is_in_source = self._constants.source_only_weight, source_targets.any(axis=0)
        source_gain = np.float32(source_share * get_gain(source_scores)) * is_in_source
        # Only a few labels score a class that the source lacks, so it is scaled to match the rest.
        mean_squares = np.square(subsample(scores)).mean(axis=0) + 1e-12
        new_class_scales = (1 + source_share) * np.sqrt(mean_squares.mean() / mean_squares)
        gain = get_gain(scores) * np.where(is_in_source, 1, new_class_scales)
        logits = gain * scores + source_gain * source_scores
        held_out_logits = logits.copy()
        held_out_logits[rows] += gain * (held_out - scores[rows])
        blended = np.asarray(gain * weights + source_gain * source_weights, np.float32)
        return SupervisedFit(blended, logits, held_out_logits)

    def add_offset(self, fit: SupervisedFit, offset: Floats) -> SupervisedFit:
        """Add `offset` to the target's logits, through the weights of its indicator."""
        weights = np.vstack([fit.weights[:-1], fit.weights[-1] + offset])
        return SupervisedFit(weights, fit.logits + offset, fit.held_out_logits + offset)

    def _add_labels(
        self, source_weights: Floats, rows: Integers, label_targets: Floats
    ) -> tuple[Floats, Floats]:
        """Update the source's posterior. Return the weights and the rows' held-out scores."""
        if not len(rows):
            return source_weights, label_targets
        points, graph = self._target[rows], self._graph
        noise = self._constants.target_noise / compute_group_weights(graph.duplicates[rows])
        ridge = Ridge(points, noise, graph.groups[rows], self._source_ridge.posterior_covariance)
        prior_scores = points @ source_weights
        update = ridge.solve(residuals := centre_rows(label_targets) - prior_scores)
        held_out = prior_scores + ridge.predict(residuals, update)[1]
        if not label_targets.any(axis=0).all():
            # Labels that omit a class would raise their own classes' scores over the whole target.
            shift = self._target_mean @ update
            update[-1] -= shift
            held_out -= shift
        return source_weights + update, held_out
