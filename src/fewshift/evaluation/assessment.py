"""The estimates, calibration and suspected label errors, all from one set of held-out scores."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fewshift.evaluation.estimate import estimate_accuracy, fit_logit_scale
from fewshift.evaluation.folds import HeldOutScores, cross_validate
from fewshift.evaluation.review import ReviewSample
from fewshift.evaluation.scores import score_predictions
from fewshift.model.results import Estimate, MissingLabels
from fewshift.solvers.baselines import Baselines
from fewshift.solvers.neighbours import compute_group_weights
from fewshift.solvers.problem import Labels
from fewshift.solvers.self_training import SelfTraining, Solution
from fewshift.utils.arrays import Floats, Integers, Mask, softmax, subsample

_OUTLIER_PRECISION = 0.95  # of `(none)`, before any label
_MIN_SCENE_SIZE, _MIN_SCENE_PROPORTION = 20, 0.05
_SUSPECT_ODDS = 3.0  # of another class over the label's
# There is no estimate if a larger proportion of the predictions is in classes without a label,
# or changes when its class loses its only label.
_MAX_UNCHECKED_PROPORTION = 0.3


class Assessment(NamedTuple):
    logit_scale: float  # at which the mean confidence is the estimated accuracy
    estimates: dict[str, Estimate] = {}  # of the model and its baselines
    missing_labels: MissingLabels | None = None  # why there are no estimates
    review_sample: ReviewSample = ReviewSample.empty()
    # (row, likelier class, its probability), most suspect first
    suspects: Sequence[tuple[int, int, float]] = ()
    scores: HeldOutScores | None = None  # None without labels


def assess_solution(
    solver: SelfTraining,
    solution: Solution,
    labels: Labels,
    is_independent: Mask,
    prior_accuracy: float,
    refit: Callable[[Labels], Solution],
    get_baselines: Callable[[], Baselines],
    names: Sequence[str],
) -> Assessment:
    """Only the labels marked `is_independent` judge the model; the others confirmed its answers.

    `names` are the class names, followed by `(none)`.
    """
    problem, none_index = solver.problem, solver.problem.class_count
    logits, predictions = solution.logits[:, :none_index].copy(), solution.predict(none_index)
    is_inlier = predictions != none_index
    sample = subsample(np.flatnonzero(is_inlier if is_inlier.any() else ~is_inlier))
    if not len(labels.rows):
        return Assessment(fit_logit_scale(logits[sample], prior_accuracy))

    baselines = get_baselines()
    scores = cross_validate(problem, labels, solver.graph.groups, refit, baselines, predictions)
    # The model has seen the labels of these rows, and will not have seen those of new images.
    logits[labels.rows] = scores.logits
    scale = fit_logit_scale(logits[sample], prior_accuracy)
    tested = labels.select(is_independent)
    if unlabeled := _find_unlabeled_classes(solver, tested, predictions):
        missing = MissingLabels(of_classes=[names[index] for index in unlabeled])
        suspects = _find_suspects(solver, labels, scores, scale)
        return Assessment(scale, {}, missing, suspects=suspects, scores=scores)

    classifiers = {
        "model": predictions,
        **baselines.predict_all(labels, problem.target),
        "commonest_class": np.full_like(predictions, np.bincount(predictions[sample]).argmax()),
    }
    scene_labels = _label_recurring_scenes(solver.graph.duplicates, tested)
    is_new = scene_labels[labels.rows] < 0
    for name, held_out in scores.predictions.items():
        classifiers[name][labels.rows[is_new]] = held_out[is_new]
    of_none = np.where(classifiers["model"] == none_index, _OUTLIER_PRECISION, 0)[:, None]
    probabilities = np.hstack([softmax(scale * logits) * (1 - of_none), of_none], dtype=np.float32)
    estimates = {
        name: _estimate_classifier(solver, predicted, probabilities, scene_labels, tested, names)
        for name, predicted in classifiers.items()
    }
    shift = estimates["model"].value - probabilities.max(axis=1).mean()
    scale = fit_logit_scale(logits[sample], prior_accuracy + shift / max(is_inlier.mean(), 0.1))
    review_sample = ReviewSample(
        softmax(scale * logits[tested.rows]).max(axis=1),
        classifiers["model"][tested.rows] == tested.values,
        compute_group_weights(solver.graph.groups[tested.rows]),
    )
    suspects = _find_suspects(solver, labels, scores, scale)
    if scores.only_label_effect > _MAX_UNCHECKED_PROPORTION:
        single = [names[index] for index in np.unique(labels.values[scores.is_only_label])]
        missing = MissingLabels(second_of_classes=single)
        return Assessment(scale, {}, missing, review_sample, suspects, scores)
    return Assessment(scale, estimates, None, review_sample, suspects, scores)


def _estimate_classifier(
    solver: SelfTraining,
    predictions: Integers,
    probabilities: Floats,
    scene_labels: Integers,
    tested: Labels,
    names: Sequence[str],
) -> Estimate:
    confidence = probabilities[np.arange(len(predictions)), predictions]
    held_out, groups = predictions[tested.rows], solver.graph.groups[tested.rows]
    is_new = scene_labels < 0
    interval = estimate_accuracy(
        confidence[is_new] if is_new.any() else confidence,
        confidence[tested.rows],
        held_out == tested.values,
        compute_group_weights(groups) * is_new[tested.rows],
        solver.constants,
    )
    known = float(np.mean(predictions == scene_labels))
    bounds = {name: known + float(is_new.mean()) * value for name, value in interval}
    score = score_predictions(tested.values.tolist(), held_out.tolist(), groups.tolist(), names)
    return Estimate(**dict(score) | bounds)


def _label_recurring_scenes(duplicates: Integers, labels: Labels) -> Integers:
    """Return the label of each row in a large set of near-duplicates, and -1 for other rows.

    Such a scene will be seen again, so the accuracy on it needs no estimate.
    """
    result, sizes = np.full(len(duplicates), -1), np.bincount(duplicates)
    min_size = max(_MIN_SCENE_SIZE, _MIN_SCENE_PROPORTION * len(duplicates))
    for scene in np.flatnonzero(sizes >= min_size):
        if len(values := np.unique(labels.values[duplicates[labels.rows] == scene])) == 1:
            result[duplicates == scene] = values[0]
    return result


def _find_unlabeled_classes(
    solver: SelfTraining, tested: Labels, predictions: Integers
) -> list[int]:
    """Return the classes with no label, commonest first, if they hold too much of the target."""
    class_count = solver.problem.class_count
    if not len(missing := np.setdiff1d(np.arange(class_count), tested.values)):
        return []
    # Labels draw images into their own classes, so a model without labels is consulted too.
    candidates = [predictions]
    if len(solver.problem.source) or len(solver.problem.old_labels.rows):
        candidates.append(solver.solve(Labels.empty(), 1).predict(class_count))
    counts = np.array([np.bincount(p, minlength=class_count)[:class_count] for p in candidates])
    proportions = counts[:, missing] / counts.sum(axis=1, keepdims=True).clip(min=1)
    is_minor = proportions.sum(axis=1).max() <= _MAX_UNCHECKED_PROPORTION
    if is_minor and len(missing) < class_count - 1:
        return []
    return list(missing[np.argsort(-proportions.max(axis=0))].tolist())


def _find_suspects(
    solver: SelfTraining, labels: Labels, scores: HeldOutScores, logit_scale: float
) -> list[tuple[int, int, float]]:
    """A label can be suspect only if the source or another label shows its class."""
    class_count, probabilities = solver.problem.class_count, softmax(logit_scale * scores.logits)
    is_checked = ~scores.is_only_label | np.isin(labels.values, solver.problem.source_labels)
    own = probabilities[np.arange(len(probabilities)), labels.values.clip(max=class_count - 1)]
    odds = probabilities.max(axis=1) / own * (is_checked & (labels.values < class_count))
    return [
        (int(labels.rows[i]), int(probabilities[i].argmax()), float(probabilities[i].max()))
        for i in np.argsort(-odds, kind="stable")
        if odds[i] >= _SUSPECT_ODDS
    ]
