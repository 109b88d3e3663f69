"""Cross-validation: the scores of each target label from a model that was fitted without it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewshift.solvers.baselines import Baselines
from fewshift.solvers.problem import Labels, Problem
from fewshift.solvers.self_training import Solution
from fewshift.utils.arrays import Floats, Integers, Mask
from fewshift.utils.progress import track_progress

FOLD_COUNT = 5


class HeldOutScores(NamedTuple):
    """Each array has a row for each label."""

    logits: Floats  # of the classes
    predictions: dict[str, Integers]  # of the `model`, with its rejections, and of the `probe`
    is_only_label: Mask  # whether the training folds had no label of its class
    only_label_effect: float  # the proportion of the model's predictions that need such labels


def cross_validate(
    problem: Problem,
    labels: Labels,
    groups: Integers,
    refit: Callable[[Labels], Solution],
    baselines: Baselines,
    model_predictions: Integers,
) -> HeldOutScores:
    count, folds = len(labels.rows), _split_folds(labels.values, groups[labels.rows])
    logits = np.zeros((count, problem.class_count), np.float32)
    predictions = {name: np.zeros(count, np.int64) for name in ("model", "probe")}
    is_only_label, is_changed = np.zeros(count, bool), np.zeros(len(problem.target), bool)
    with track_progress("Estimating accuracy", len(folds)) as advance:
        for fold in folds:
            training, rows = labels.select(~fold), labels.rows[fold]
            solution = refit(training)
            fold_predictions = solution.predict(problem.class_count)
            logits[fold] = solution.logits[rows, : problem.class_count]
            predictions["model"][fold] = fold_predictions[rows]
            if probe := baselines.fit_probe(training, approximate=True):
                predictions["probe"][fold] = baselines.predict(probe, problem.target[rows])
            is_only_label[fold] = ~np.isin(labels.values[fold], training.values)
            is_affected = np.isin(model_predictions, labels.values[fold & is_only_label])
            is_changed |= is_affected & (fold_predictions != model_predictions)
            advance(1)
    return HeldOutScores(logits, predictions, is_only_label, float(is_changed.mean()))


def _split_folds(classes: Integers, groups: Integers) -> list[Mask]:
    """Assign whole groups, stratified by class.

    scikit-learn's `StratifiedGroupKFold` refuses classes that all have fewer labels than folds.
    """
    ordered = dict.fromkeys(groups[classes.argsort(kind="stable")].tolist())
    fold_by_group = {group: rank % FOLD_COUNT for rank, group in enumerate(ordered)}
    folds = np.array([fold_by_group[group] for group in groups.tolist()])
    return [folds == index for index in range(min(FOLD_COUNT, len(ordered)))]
