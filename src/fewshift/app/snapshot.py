"""The user's answers at one moment, as a dataset for a learner."""

from dataclasses import dataclass, replace
from functools import cached_property

from fewshift.data.names import LabelSpace
from fewshift.data.rows import HELD_OUT, SHOWN_WITH_PREDICTION, Row
from fewshift.workflow.encoded_dataset import EncodedDataset


@dataclass(frozen=True)
class LabelSnapshot:
    base: EncodedDataset  # with every class that the answers name
    answers: dict[str, Row]  # by digest, the oldest first
    skipped_elsewhere: frozenset[str] = frozenset()

    @property
    def names(self) -> list[str]:
        return self.base.dataset.label_space.labels

    @cached_property
    def training_answers(self) -> dict[str, Row]:
        return {digest: row for digest, row in self.answers.items() if row.picked != HELD_OUT}

    @cached_property
    def held_out(self) -> dict[str, Row]:
        return {digest: row for digest, row in self.answers.items() if row.picked == HELD_OUT}

    @cached_property
    def data(self) -> EncodedDataset:
        """It has no label of the held-out sample."""
        indices, answers = {name: i for i, name in enumerate(self.names)}, self.training_answers
        data = self.base.set_labels(
            {k: (indices.get(r.label), r.picked) for k, r in answers.items()}
        )
        skipped = (self.skipped_elsewhere - answers.keys()) | {
            digest for digest, row in answers.items() if row.skipped
        }
        return replace(data, dataset=replace(data.dataset, skipped=skipped))

    @cached_property
    def label_count(self) -> int:
        """Without confirmed predictions, which carry little information."""
        labeled = (example for example in self.data.target if example.label is not None)
        return sum(example.picked not in SHOWN_WITH_PREDICTION for example in labeled)

    def rewind(self, proportion: float) -> "LabelSnapshot":
        """Return the snapshot from when the user had given this proportion of their labels."""
        answers = list(self.training_answers.items())
        counted = [
            index
            for index, (_, row) in enumerate(answers)
            if row.label and row.picked not in SHOWN_WITH_PREDICTION
        ]
        end = counted[int(proportion * len(counted))] if counted else 0
        return replace(self, answers=dict(answers[:end]))


def replace_classes(data: EncodedDataset, classes: list[str], source_limit: int) -> EncodedDataset:
    """Return `data` as `fit` would list it with `classes`. Labels of other classes are removed."""
    dataset, indices = data.dataset, {name: i for i, name in enumerate(LabelSpace(classes).labels)}
    names = dataset.label_space.labels
    sets = {
        role: [
            e if e.label is None else e._replace(label=indices.get(names[e.label]))
            for e in examples
        ]
        for role, examples in dataset.sets.items()
    }
    old_labels = {digest: indices[names[label]] for digest, label in dataset.old_labels.items()}
    dataset = replace(dataset, label_space=LabelSpace(classes), sets=sets, old_labels=old_labels)
    return EncodedDataset(dataset.subsample_source(source_limit), data.store)
