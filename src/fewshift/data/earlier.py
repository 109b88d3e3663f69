"""Merging the stored inputs of earlier runs with newly listed ones."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fewshift.data.dataset import Dataset, Example, make_sets
from fewshift.data.findings import Finding
from fewshift.data.images import InputImage
from fewshift.data.rows import REVIEWED
from fewshift.options.inputs import ROLES
from fewshift.utils.errors import format_count


@dataclass(frozen=True)
class EarlierInputs:
    """Each image of `datasets` has its `features`, so its file need not exist."""

    datasets: Sequence[Dataset] = ()
    parent_settings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def images(self) -> dict[str, InputImage]:
        """The stored images by digest."""
        return {i.digest: i for dataset in self.datasets for i in dataset.get_images(*ROLES)}

    @property
    def classes(self) -> list[str]:
        return [name for dataset in self.datasets for name in dataset.classes]

    def merge_into(self, dataset: Dataset, withdrawn: Collection[str]) -> Dataset:
        """Add the stored examples to `dataset`, whose label space has all their classes.

        The stored target labels of the digests in `withdrawn` are removed.
        """
        for image in dataset.get_images(*ROLES):
            stored = self.images.get(image.digest)
            if stored and stored.key == image.key:
                image.features, image.signature = stored.features, stored.signature
        for earlier in self.datasets:
            dataset = _merge_datasets(dataset, _remove_labels(earlier, withdrawn))
        return dataset


def convert_to_source(dataset: Dataset) -> Dataset:
    """Keep a run's source domains, and add its target's training labels as one more."""
    source = dataset.sets["source"]
    target = dataset.get_examples("labeled", "validation")
    domain = _count_domains(source)
    sets = make_sets({"source": source + [e._replace(domain=domain, picked="") for e in target]})
    return Dataset(dataset.label_space, sets).drop_none_labels()


def _remove_labels(dataset: Dataset, digests: Collection[str]) -> Dataset:
    labeled, unlabeled = dataset.sets["labeled"], dataset.sets["unlabeled"]
    removed = [e._replace(label=None) for e in labeled if e.image.digest in digests]
    kept = [example for example in labeled if example.image.digest not in digests]
    return dataset.replace_sets({"labeled": kept, "unlabeled": unlabeled + removed})


def _count_domains(source: list[Example]) -> int:
    return 1 + max((example.domain for example in source), default=-1)


def _merge_datasets(new: Dataset, earlier: Dataset) -> Dataset:
    """Where both have an image, the path and the label in `new` take precedence."""
    names = new.label_space.labels
    indices = [new.label_space.get_index(name, "--rename") for name in earlier.label_space.labels]
    labels = {e.image.digest: e.label for e in new.get_examples(*ROLES) if e.label is not None}
    sets, changes = make_sets({}), []
    for role in ROLES:
        stored = []
        for example in earlier.sets[role]:
            if example.label is not None:
                old_label = indices[example.label]
                label = labels.get(example.image.digest, old_label)
                if label != old_label:
                    changes.append(f"{example.image.name} ({names[old_label]} to {names[label]})")
                example = example._replace(label=label)
            stored.append(example)
        if role == "source":
            offset = _count_domains(new.sets[role])
            stored = [example._replace(domain=example.domain + offset) for example in stored]
        sets[role] = _merge_examples(new.sets[role], stored)
    domains = {d: index for index, d in enumerate(sorted({e.domain for e in sets["source"]}))}
    sets["source"] = [e._replace(domain=domains[e.domain]) for e in sets["source"]]
    message = f"New labels replace {format_count(len(changes), 'label')} of an earlier run"
    answered = {image.name for image in new.get_images("labeled", "test")}
    return replace(
        new,
        sets=sets,
        findings=new.findings + [Finding("changed_labels", message, changes)] * bool(changes),
        old_labels={k: indices[v] for k, v in earlier.old_labels.items()} | new.old_labels,
        skipped=new.skipped | (earlier.skipped - answered),
        skipped_in_test=new.skipped_in_test | (earlier.skipped_in_test - answered),
    )


def _merge_examples(new: list[Example], stored: list[Example]) -> list[Example]:
    """An image that is listed again keeps its group, and the way it was first selected."""
    by_digest = {example.image.digest: example for example in stored}
    merged = [
        example._replace(
            group=example.group or first.group,
            picked=REVIEWED if example.picked == REVIEWED else first.picked,
        )
        if (first := by_digest.get(example.image.digest))
        else example
        for example in new
    ]
    listed = {example.image.digest for example in new}
    return merged + [example for example in stored if example.image.digest not in listed]
