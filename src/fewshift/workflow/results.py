"""Collecting the content of a run's record."""

from collections import Counter
from datetime import UTC, datetime
from importlib.metadata import version

from fewshift.data.dataset import Dataset
from fewshift.data.names import NONE
from fewshift.data.rows import REVIEWED
from fewshift.evaluation.comparison import OtherModel
from fewshift.evaluation.scores import score_examples
from fewshift.model.held_out import HeldOutPredictions
from fewshift.model.model import Model
from fewshift.model.provenance import InputSummary, Provenance, compute_model_id
from fewshift.model.record import ImageRecord, Status
from fewshift.model.results import RunResults, Score
from fewshift.options.inputs import ROLES
from fewshift.workflow.earlier_runs import EarlierRuns
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import Fitted
from fewshift.workflow.parent_comparison import compare_with_parent


def collect_results(
    model: Model,
    data: EncodedDataset,
    fitted: Fitted,
    title: str,
    other: OtherModel | None,
    parent: Model | None,
) -> RunResults:
    dataset, training = data.dataset, dict(fitted.results)
    if scores := _score_test_set(model, data, fitted, other):
        estimates = {name: score.to_estimate() for name, score in scores.items()}
        training |= {"estimates": estimates, "labels_lacking": None}
    predictions = [each for each in model.unlabeled_predictions or () if not each.problem]
    counts = Counter(prediction.label for prediction in predictions)
    if model.rule.has_review and predictions:
        answered = sum(each.review is False for each in predictions) / len(predictions)
        training["review_proportion"] = 1 - answered
        if review := fitted.results.review:
            training["review"] = review.model_copy(update={"answered": answered})
    reviewed = {e.image.name for e in dataset.sets["labeled"] if e.picked == REVIEWED}
    training["doubtful_labels"] = [
        e for e in fitted.results.doubtful_labels if e.path not in reviewed
    ]
    return RunResults(
        **training,
        model_id=model.id,
        method=title,
        sla=model.settings["sla"],
        device=model.encoder.device,
        precision=model.encoder.description.precision,
        test=scores.get("model"),
        images={role: len(dataset.sets[role]) for role in ROLES},
        predicted_counts={name: counts[name] for name in dataset.classes},
        predicted_none=counts[NONE],
        findings=[*dataset.findings, *fitted.findings],
        parent_comparison=compare_with_parent(model, parent, data, fitted) if parent else None,
    )


def _score_test_set(
    model: Model, data: EncodedDataset, fitted: Fitted, other: OtherModel | None
) -> dict[str, Score]:
    """Score the model and each baseline."""
    dataset = data.dataset
    if not (examples := dataset.sets["test"]):
        return {}
    features = fitted.store.get_features(dataset.get_images("test"))
    frozen_features = features if fitted.store is data.store else data.get_features("test")
    predictions = {
        "model": model.decide(features).get_labels(),
        **fitted.baselines(frozen_features),
    }
    scores = {
        name: score_examples(examples, labels, dataset.label_space, len(dataset.skipped_in_test))
        for name, labels in predictions.items()
    }
    if other:
        comparison = other.compare(examples, predictions["model"])
        scores["model"] = scores["model"].model_copy(update={"comparison": comparison})
    return scores


def build_provenance(dataset: Dataset, earlier: EarlierRuns) -> Provenance:
    """Describe a model that was just fitted on `dataset`. Its `id` is not yet computed."""
    digests, names = dataset.hash_sets(), dataset.label_space.labels
    inputs = {
        role: InputSummary(
            images=len(examples),
            digest=digests[role],
            per_class=Counter(names[label] for label in sorted(dataset.get_labels(role))),
        )
        for role, examples in dataset.sets.items()
        if examples
    }
    return Provenance(
        id=compute_model_id(None, {}),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        version=version("fewshift"),
        parent=earlier.parent.description.provenance.id if earlier.parent else None,
        source_runs=[run.description.provenance.id for run in earlier.sources],
        inputs=inputs,
    )


def list_image_records(
    listed: Dataset, validated: Dataset, held_out: HeldOutPredictions | None
) -> list[ImageRecord]:
    """The first entries are the examples of `listed`, in the order of `ROLES`."""
    names, records = listed.label_space.labels, []
    old_labels = {digest: names[label] for digest, label in listed.old_labels.items()}
    pairs = zip(held_out.examples, held_out.predictions, strict=True) if held_out else ()
    predictions = {example.image.digest: names[index] for example, index in pairs}
    groups = {e.image.digest: e.group for e in listed.get_examples(*ROLES) if e.group}
    for role in ROLES:
        used = set(validated.get_images(role))
        for image, label, group, picked, domain in listed.sets[role]:
            status: Status = (
                "unreadable" if image.error else "used" if image in used else "excluded"
            )
            name, group = (
                None if label is None else names[label],
                group or groups.get(image.digest, ""),
            )
            fields = image.name, role, status, image.digest, name, group, picked, domain
            records.append(
                ImageRecord(*fields, old_labels.get(image.digest), predictions.get(image.digest))
            )
    records += [ImageRecord(path, "labeled", "skipped") for path in sorted(listed.skipped)]
    return records + [ImageRecord(p, "test", "skipped") for p in sorted(listed.skipped_in_test)]
