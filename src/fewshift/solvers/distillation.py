"""Distilling a solution into a linear head on the backbone's output, and into training targets."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewshift.sla.equations import adapt_labels
from fewshift.solvers.linear import Linear, SoftmaxRegression, WeightedRows
from fewshift.solvers.neighbours import compute_group_weights
from fewshift.solvers.problem import Labels
from fewshift.solvers.self_training import SelfTraining, Solution
from fewshift.utils.arrays import (
    Floats,
    Integers,
    normalize_rows,
    one_hot,
    softmax,
    subsample,
    to_proportions,
)

_PENALTY, _ITERATION_COUNT = 1e-4, 40
_SOURCE_WEIGHT = 0.5  # beside 1 for the labels, and 1 for the pseudo-labels


class Distillation(NamedTuple):
    rows: Integers  # indices into the source rows followed by the target rows
    targets: Floats  # with a last column for `(none)`, if any row is of no class
    probabilities: NDArray[Any]  # of sampling each row
    head: Linear  # on the backbone's L2-normalised output


def distill(solver: SelfTraining, solution: Solution, labels: Labels) -> Distillation:
    """Use the source, `labels` and the confident pseudo-labels, each balanced over its classes.

    Outliers form a class. Otherwise a backbone would learn to move them into another one.
    """
    problem, source_count = solver.problem, len(solver.problem.source)
    predictions = solution.predict(problem.class_count)
    confident = _select_confident_half(predictions, softmax(solution.logits), labels.rows)
    classes = [problem.source_labels, labels.values, predictions[confident]]
    all_classes = np.concatenate(classes)
    targets = one_hot(all_classes, problem.class_count + (problem.class_count in all_classes))
    if solver.sla and solution.corrections is not None:
        source = targets[:source_count, : problem.class_count]
        source[:] = adapt_labels(source, solution.corrections[:source_count], solver.sla.alpha)

    group_weights = compute_group_weights(solver.graph.groups)
    parts = [
        np.ones(source_count, np.float32),
        group_weights[labels.rows],
        group_weights[confident],
    ]
    weights = np.concatenate(
        [to_proportions(v / np.bincount(k, v)[k]) for k, v in zip(classes, parts, strict=True)]
    )
    weights[:source_count] *= _SOURCE_WEIGHT
    target_rows, width = np.r_[labels.rows, confident], problem.width
    points = normalize_rows(
        np.vstack([problem.source[:, :width], problem.target[target_rows, :width]])
    )
    rows = WeightedRows(points, targets := to_proportions(targets), weights)
    return Distillation(
        np.r_[np.arange(source_count), source_count + target_rows],
        targets,
        weights.astype(float) / weights.sum(dtype=float),
        SoftmaxRegression(subsample(points)).fit([rows], _PENALTY, _ITERATION_COUNT),
    )


def _select_confident_half(
    predictions: Integers, probabilities: Floats, labeled: Integers
) -> Integers:
    """Return the more confident half of the unlabelled rows of each predicted class."""
    order = np.argsort(-probabilities.max(axis=1), kind="stable")
    order = order[~np.isin(order, labeled)]
    members = (order[predictions[order] == label] for label in np.unique(predictions))
    return np.concatenate([rows[: (len(rows) + 1) // 2] for rows in members])
