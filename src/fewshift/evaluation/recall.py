"""Per-class review thresholds that guarantee a recall, selected on held-out labels."""

import math
from collections.abc import Mapping

import numpy as np
from scipy.special import bdtr

from fewshift.data.names import LabelSpace
from fewshift.model.decision_rule import NO_RECALL_THRESHOLD
from fewshift.model.held_out import HeldOutPredictions
from fewshift.model.results import RecallGuarantee
from fewshift.utils.arrays import Floats
from fewshift.utils.errors import InputError

_FAILURE_PROBABILITY = 0.05
_REVIEW_ALL = -1.0  # a threshold that every probability exceeds
_ROUNDING_MARGIN = 1e-4  # relative; keeps the selected score strictly above its threshold


def resolve_recall_classes(
    min_recall: Mapping[str, float], label_space: LabelSpace
) -> dict[int, float]:
    """Return `min_recall` by class index. Of two names for one class, the last counts."""
    indices = {label_space.get_index(name, "--min-recall"): p for name, p in min_recall.items()}
    if label_space.none_index in indices:
        raise InputError("--min-recall needs a class; got (none).")
    return indices


def select_recall_thresholds(
    held_out: HeldOutPredictions | None,
    min_recall: Mapping[str, float],
    label_space: LabelSpace,
    labels_in: str,
) -> dict[str, RecallGuarantee]:
    """Return a guarantee for each class of `min_recall`. `labels_in` names the labelled set."""
    sample, guarantees = held_out.select_independent() if held_out else None, {}
    for index, recall in resolve_recall_classes(min_recall, label_space).items():
        scores = _list_group_scores(sample, index) if sample else []
        min_count = math.ceil(math.log(_FAILURE_PROBABILITY) / math.log(recall))
        guarantees[label_space.classes[index]] = RecallGuarantee(
            min_recall=recall,
            threshold=select_threshold(scores, recall),
            labels=len(scores),
            more_labels_needed=max(0, min_count - len(scores)),
            labels_in=labels_in,
        )
    return guarantees


def select_threshold(scores: list[float], recall: float) -> float:
    """Return the highest threshold that a proportion `recall` of new scores exceeds.

    This is a distribution-free tolerance bound (Wilks, 1941). The k-th lowest of n independent
    scores is too high with probability P(Binomial(n, 1 - recall) < k).
    """
    failure_probabilities = bdtr(np.arange(len(scores)), len(scores), 1 - recall)
    rank = int(np.count_nonzero(failure_probabilities <= _FAILURE_PROBABILITY))
    return sorted(scores)[rank - 1] * (1 - _ROUNDING_MARGIN) if rank else _REVIEW_ALL


def to_threshold_vector(
    guarantees: Mapping[str, RecallGuarantee], classes: list[str]
) -> Floats | None:
    """Return `DecisionRule.recall_thresholds`."""
    thresholds = [
        guarantees[c].threshold if c in guarantees else NO_RECALL_THRESHOLD for c in classes
    ]
    return np.array(thresholds, np.float32) if guarantees else None


def _list_group_scores(sample: HeldOutPredictions, class_index: int) -> list[float]:
    """A group is one observation, with its lowest probability of the class."""
    scores: dict[int, float] = {}
    for example, probabilities, _, group in zip(*sample, strict=True):
        if example.label == class_index:
            scores[group] = min(scores.get(group, 1), float(probabilities[class_index]))
    return list(scores.values())
