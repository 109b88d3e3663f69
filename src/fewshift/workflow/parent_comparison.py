"""Whether to switch to an updated model: a paired comparison with its parent."""

from fewshift.data.dataset import Example
from fewshift.evaluation.comparison import PairedOutcome, compare_outcomes
from fewshift.model.model import Model
from fewshift.model.results import ParentComparison
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import Fitted


def compare_with_parent(
    model: Model, parent: Model, data: EncodedDataset, fitted: Fitted
) -> ParentComparison | None:
    """Compare on the test set, or else on the cross-validated labels. None if there are neither."""
    label_space, has_test = data.dataset.label_space, bool(data.dataset.sets["test"])
    examples: list[Example]
    if has_test:
        examples = data.dataset.sets["test"]
        predictions = model.decide(data.get_features("test")).get_labels()
        groups = [example.group_id for example in examples]
    elif fitted.held_out and (held_out := fitted.held_out.select_independent()).examples:
        examples, predictions = list(held_out.examples), held_out.predictions
        groups = list(map(str, held_out.groups))
    else:
        return None
    features = data.store.get_features([example.image for example in examples])
    # The parent has memorised its own labels, so only its cross-validated predictions count there.
    trained_on = parent.fingerprints["with_labels"].digests
    records = parent.record.images if parent.record else []
    cross_validated = {each.digest: each.held_out for each in records if each.held_out}
    outcomes, parent_predictions = [], parent.decide(features).get_labels()
    for (image, label, *_), group, prediction, index in zip(
        examples, groups, predictions.tolist(), parent_predictions, strict=True
    ):
        if image.digest not in trained_on or image.digest in cross_validated:
            name = cross_validated.get(image.digest, parent.label_space.labels[index])
            is_parent_correct = label_space.find_index(name) == label
            outcomes.append(PairedOutcome(prediction == label, is_parent_correct, group))
    if not (comparison := compare_outcomes(outcomes, parent.id)):
        return None
    return ParentComparison(
        **dict(comparison),
        estimated_by="test" if has_test else "cross-validation",
        verdict="switch" if comparison.low > 0 else "keep" if comparison.high < 0 else "undecided",
    )
