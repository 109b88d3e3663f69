"""Converting the assessment of the default's solution to typed results."""

import numpy as np

from fewshift.evaluation.assessment import Assessment
from fewshift.evaluation.new_classes import LIKELY_SCORE, list_clusters, select_unexplained_clusters
from fewshift.evaluation.review import select_review_threshold
from fewshift.model.results import LabelError, MissingLabels, NewClassCandidate, TrainingResults
from fewshift.solvers.self_training import SelfTraining, Solution
from fewshift.workflow.encoded_dataset import EncodedDataset


def find_new_class_candidates(
    solver: SelfTraining, solution: Solution, data: EncodedDataset
) -> list[NewClassCandidate]:
    clusters = data.memoize(solver.graph, lambda: list_clusters(solver.graph))
    labels, names = data.labels, data.dataset.label_space.labels
    predictions = solution.predict(data.problem.class_count)
    return [
        NewClassCandidate(
            paths=[data.target[row].image.name for row in rows],
            predicted=names[np.bincount(predictions[rows]).argmax()],
            score=score,
            likely=score > LIKELY_SCORE,
        )
        for rows, score in select_unexplained_clusters(
            clusters, solver.solve(labels, 0).logits, labels.rows
        )
    ]


def add_assessment(
    results: TrainingResults,
    assessment: Assessment,
    data: EncodedDataset,
    min_precision: float | None,
) -> TrainingResults:
    classes, skipped_count = data.dataset.classes, len(data.dataset.skipped)
    missing, label_count = assessment.missing_labels, len(data.labels.rows)
    if not missing and 0 < label_count < 10 * skipped_count:
        missing = MissingLabels(skipped=skipped_count)
    errors = [
        LabelError(
            path=data.target[row].image.name,
            label=classes[data.target[row].label or 0],
            looks_like=classes[other],
            probability=probability,
        )
        for row, other, probability in assessment.suspects
    ]
    review = None
    if min_precision:
        review = select_review_threshold(assessment.review_sample, min_precision, "--labeled")
    return results.model_copy(
        update={
            "doubtful_labels": errors,
            "estimates": {} if missing else assessment.estimates,
            "labels_lacking": missing,
            "review": review,
        }
    )
