"""Accuracy on labelled images, with its confidence interval."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import NormalDist, fmean
from typing import Any

from fewshift.data.dataset import Example
from fewshift.data.names import LabelSpace
from fewshift.model.results import ClassScore, Confusion, Estimate, Evaluation, Mistake, Score
from fewshift.utils.arrays import Integers

Z_SCORE = NormalDist().inv_cdf(0.95)  # of a two-sided 90% interval


class ModelEvaluation(Evaluation):
    unknown_classes: list[str] = []  # labels that the model cannot predict


def compute_wilson_interval(proportion: float, count: float) -> tuple[float, float]:
    """Return the 90% interval of a proportion in `count` independent trials (Wilson, 1927)."""
    centre = proportion + Z_SCORE**2 / (2 * count)
    variance = proportion * (1 - proportion) / count + Z_SCORE**2 / (4 * count**2)
    radius, scale = Z_SCORE * math.sqrt(variance), 1 + Z_SCORE**2 / count
    return float(max(0, (centre - radius) / scale)), float(min(1, (centre + radius) / scale))


def compute_effective_size(group_weights: Iterable[float]) -> float:
    """Return Kish's (1965) effective sample size, if each group is right or wrong as a whole."""
    weights = list(group_weights)
    return float(sum(weights) ** 2 / sum(weight**2 for weight in weights))


def count_effective_samples(group_ids: Iterable[Hashable]) -> float:
    return compute_effective_size(Counter(group_ids).values())


def score_predictions(
    labels: Sequence[int],
    predicted: Sequence[int],
    group_ids: Sequence[Hashable],
    names: Sequence[str],
) -> Estimate:
    """Images with equal `group_ids` count as one sample in the intervals."""
    pair_counts, predicted_counts = Counter(zip(labels, predicted, strict=True)), Counter(predicted)
    groups_by_label = defaultdict(list)
    for label, group_id in zip(labels, group_ids, strict=True):
        groups_by_label[label].append(group_id)
    per_class = {}
    for label, groups in sorted(groups_by_label.items()):
        recall = (correct := pair_counts[label, label]) / len(groups)
        low, high = compute_wilson_interval(recall, count_effective_samples(groups))
        precision = correct / predicted_counts[label] if predicted_counts[label] else None
        per_class[names[label]] = ClassScore(
            images=len(groups),
            correct=correct,
            low=low,
            high=high,
            recall=recall,
            precision=precision,
        )
    confusion: Confusion = {name: {} for name in per_class}
    for (label, prediction), count in sorted(pair_counts.items()):
        confusion[names[label]][names[prediction]] = count
    accuracy = sum(score.correct for score in per_class.values()) / len(labels)
    low, high = compute_wilson_interval(accuracy, count_effective_samples(group_ids))
    return Estimate(
        value=accuracy,
        low=low,
        high=high,
        balanced_accuracy=fmean(score.recall for score in per_class.values()),
        per_class=per_class,
        confusion=confusion,
    )


def score_examples(
    examples: Sequence[Example],
    predicted: Integers,
    label_space: LabelSpace,
    skipped_count: int = 0,
) -> Score:
    """The interval holds whether the model is right or wrong on the images that were skipped."""
    labels, names = [example.label or 0 for example in examples], label_space.labels
    group_ids = [example.group_id for example in examples]
    estimate = score_predictions(labels, predicted.tolist(), group_ids, names)
    answered = len(examples) / (len(examples) + skipped_count)
    bounds: dict[str, Any] = {
        "low": estimate.low * answered,
        "high": estimate.high * answered + (1 - answered),
    }
    mistakes = [
        Mistake(path=example.image.name, label=names[label], predicted=names[prediction])
        for example, label, prediction in zip(examples, labels, predicted.tolist(), strict=True)
        if label != prediction
    ]
    return Score(
        **dict(estimate) | bounds,
        accuracy=estimate.value,
        images=len(examples),
        mistakes=mistakes,
        untold=skipped_count,
    )
