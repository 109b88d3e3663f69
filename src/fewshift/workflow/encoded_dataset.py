"""A dataset with its features. Labels can change without repeating label-independent work."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fewshift.data.dataset import Dataset, Example, make_sets
from fewshift.data.duplicates import find_overlap
from fewshift.data.images import InputImage
from fewshift.data.names import LabelSpace
from fewshift.features.store import FeatureSource, FeatureTable
from fewshift.options.inputs import Role
from fewshift.solvers.problem import Labels, Problem
from fewshift.utils.arrays import Floats, Integers

Result = TypeVar("Result")


@dataclass(frozen=True)
class EncodedDataset:
    dataset: Dataset
    store: FeatureSource
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def from_arrays(
        cls,
        classes: list[str],
        sets: Mapping[Role, tuple[Floats, Integers | None]],
        width: int | None = None,
    ) -> "EncodedDataset":
        """From rows of features and their labels. The first `width` columns are the backbone's."""
        examples = make_sets({})
        for role, (rows, labels) in sets.items():
            names = (f"{role} {number:09}" for number in range(len(rows)))
            given = [None] * len(rows) if labels is None else labels.tolist()
            examples[role] = [
                Example(InputImage(name, name), label)
                for name, label in zip(names, given, strict=True)
            ]
        rows = np.concatenate([rows for rows, _ in sets.values()], dtype=np.float32)
        keys = [example.image.key for role in sets for example in examples[role]]
        dataset = Dataset(LabelSpace(classes), examples)
        return cls(dataset, FeatureTable(keys, rows, width or rows.shape[1]))

    def set_labels(self, labels: Mapping[str, tuple[int | None, str]]) -> "EncodedDataset":
        """Return a copy with a (label, picked) pair for each digest. None removes a label."""
        target = [
            example._replace(label=answer[0], picked=answer[1])
            if (answer := labels.get(example.image.digest))
            else example
            for example in self.dataset.get_examples("labeled", "unlabeled")
        ]
        labeled = [example for example in target if example.label is not None]
        unlabeled = [example for example in target if example.label is None]
        dataset = self.dataset.replace_sets({"labeled": labeled, "unlabeled": unlabeled})
        return replace(self, dataset=dataset)

    def exclude_images(self, test: Sequence[Example]) -> "EncodedDataset":
        """Return a copy without these target images, their copies and their groups."""
        sets = dict(self.dataset.sets)
        for role in ("labeled", "unlabeled"):
            shared = find_overlap(sets[role], test, by_group=True, by_pixels=True).shared
            sets[role] = [e for index, e in enumerate(sets[role]) if index not in shared]
        return EncodedDataset(self.dataset.replace_sets(sets), self.store)

    def memoize(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Cache the result of work that does not depend on the target's labels."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]  # type: ignore[no-any-return]

    def get_features(self, role: Role) -> Floats:
        return self.store.get_features(self.dataset.get_images(role))

    @cached_property
    def target(self) -> list[Example]:
        """Each distinct target image, in an order that does not depend on which have labels."""
        examples = self.dataset.get_examples("unlabeled", "labeled")
        return [example for _, example in sorted({e.image.digest: e for e in examples}.items())]

    @property
    def problem(self) -> Problem:
        return self.memoize("problem", self._build_problem)

    @property
    def labels(self) -> Labels:
        return _to_labels([example.label for example in self.target])

    def _build_problem(self) -> Problem:
        target, dataset = self.target, self.dataset
        return Problem(
            len(dataset.classes),
            self.store.width,
            self.get_features("source"),
            np.array(dataset.get_labels("source"), np.int64),
            np.array([example.domain for example in dataset.get_examples("source")], np.int64),
            self.store.get_features([example.image for example in target]),
            _assign_group_ids(target),
            _to_labels([dataset.old_labels.get(example.image.digest) for example in target]),
            self.store.extra_widths,
        )


def _assign_group_ids(target: list[Example]) -> Integers:
    first: dict[str, int] = {}
    return np.array([first.setdefault(e.group_id, row) for row, e in enumerate(target)], np.int64)


def _to_labels(by_row: list[int | None]) -> Labels:
    rows = [row for row, label in enumerate(by_row) if label is not None]
    return Labels(np.array(rows, np.int64), np.array([by_row[row] for row in rows], np.int64))
