"""Advice on whether to continue labelling, to measure, or to stop."""

from typing import NamedTuple

from fewshift.app.learning_curve import EvaluationStatus
from fewshift.ui.accuracy import format_percent
from fewshift.ui.commands import is_low_accuracy
from fewshift.utils.errors import format_count, format_list

_MIN_PER_CLASS, _MIN_LABELS = 3, 20
_SUFFICIENT_PER_CLASS, _SUFFICIENT_LABELS = 10, 60

GO_ON, MEASURE, STOP = "Go on", "Measure now", "More labels no longer help"


class Advice(NamedTuple):
    verdict: str
    reason: str


NOTHING_LEFT = Advice("Finish", "Every image has an answer, or is like one that has.")


def choose_advice(
    status: EvaluationStatus, class_count: int, can_measure: bool, can_tune: bool = False
) -> Advice:
    """`can_measure` is whether the held-out sample is too small and can be extended."""
    trend, missing, summary = status.trend, status.results.labels_lacking, status.summary
    if can_measure and summary.test_count and not summary.is_conclusive:
        return Advice(
            MEASURE, "The figure now comes from the fair sample, which needs more images."
        )
    if status.label_count < (minimum := max(_MIN_PER_CLASS * class_count, _MIN_LABELS)):
        return Advice(GO_ON, f"The first labels teach the most. Aim for {minimum:,}.")
    is_sufficient = status.label_count >= max(
        _SUFFICIENT_PER_CLASS * class_count, _SUFFICIENT_LABELS
    )
    if (
        missing
        and (classes := missing.of_classes or missing.second_of_classes)
        and not is_sufficient
    ):
        return Advice(GO_ON, f"It needs more labels of {format_list(classes, 3)}.")

    reason, has_converged = "It is too soon to say what your labels change.", False
    if trend:
        changed = format_percent(trend.changed) if trend.changed >= 0.01 else "under 1%"
        labels = format_count(trend.label_count, "label")
        reason, has_converged = (
            f"Your last {labels} changed {changed} of its answers.",
            trend.has_converged,
        )
    if can_measure and (has_converged or is_sufficient or missing):
        return Advice(MEASURE, "A fair sample, under Measure, will show how good it is.")
    if can_tune and is_low_accuracy(summary) and (has_converged or is_sufficient):
        reason += " Fitting with --tune may help more. After Finish, the report has the command."
    return Advice(STOP if has_converged else GO_ON, reason)
