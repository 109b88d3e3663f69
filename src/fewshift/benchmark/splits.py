"""Build a benchmark task's splits from the published lists or by seeded random sampling."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewshift.benchmark.datasets import Benchmark, DomainPair
from fewshift.benchmark.lists import is_published
from fewshift.data.dataset import Dataset, Example, make_sets
from fewshift.data.findings import raise_if_fatal
from fewshift.data.images import InputImage, assign_levels, measure_image_levels, scan_images
from fewshift.data.levels import LevelOverrides
from fewshift.data.listing import Lister
from fewshift.data.names import LabelSpace
from fewshift.data.rows import Row
from fewshift.data.validation import validate_dataset
from fewshift.utils.errors import InputError, format_list


@dataclass(frozen=True)
class Split:
    task: Dataset  # has no labels for the unlabelled set
    ground_truth: list[int]  # labels of the unlabelled set, for scoring and oracles only
    is_published: bool

    def compute_fingerprint(self) -> str:
        set_fingerprints = self.task.hash_sets()
        return hashlib.sha256(repr([set_fingerprints, self.ground_truth]).encode()).hexdigest()[:16]


class SplitBuilder:
    """Builds splits, caching listings and image hashes so that each image is scanned once."""

    def __init__(self, dataset: Benchmark, root: Path, lists_directory: Path | None) -> None:
        self._dataset, self._root, self._lists_directory = dataset, root, lists_directory
        self._lister = Lister(root, directory_aliases=dataset.find_directory_aliases(root))
        self._listings: dict[Path, list[Row]] = {}
        self._images: dict[str, InputImage] = {}

    def build_split(
        self, pair: DomainPair, shots: int, seed: int, source_per_class: int | None
    ) -> Split:
        dataset = self._dataset
        if self._lists_directory:
            paths = dataset.get_list_paths(self._lists_directory, pair, shots)
        else:
            source, target = (self._root / dataset.directories[domain] for domain in pair)
            paths = {"source": source, "unlabeled": target}
        classes = LabelSpace.from_rows(self._list_rows(paths["source"]), str(paths["source"]))
        sets = make_sets({role: self._load_examples(path, classes) for role, path in paths.items()})
        is_published_split = bool(self._lists_directory) and all(map(is_published, paths.values()))

        ground_truth = {example.image: example.label for example in sets["unlabeled"]}
        if not self._lists_directory:
            scored_digests = {image.digest for image in ground_truth}
            sets["source"] = [
                example for example in sets["source"] if example.image.digest not in scored_digests
            ]
            sets["labeled"] = _sample_labeled(
                sets["unlabeled"], shots, np.random.default_rng([seed, shots])
            )
        sets["unlabeled"] = [Example(image, None, "") for image in ground_truth]
        task = Dataset(classes, sets)
        if source_per_class:
            task = task.subsample_source(source_per_class)
        # The published sets overlap. Skip deduplication so that results stay comparable.
        task = task if self._lists_directory else validate_dataset(task)
        raise_if_fatal(task.findings)
        return Split(
            task,
            [ground_truth[image] or 0 for image in task.get_images("unlabeled")],
            is_published_split,
        )

    def require_readable(self) -> None:
        images = self._images.values()
        if unreadable := [f"{image.name} ({image.error})" for image in images if image.error]:
            raise InputError(
                f"Every benchmark image must be readable; cannot read {format_list(unreadable)}."
            )

    def _list_rows(self, path: Path) -> list[Row]:
        if path not in self._listings:
            rows = self._listings[path] = self._lister.read_rows(path, labeled=True)
            new_paths = [row.path for row in rows if row.path not in self._images]
            images = scan_images(new_paths)
            assign_levels(images, measure_image_levels(images, LevelOverrides()))
            self._images |= dict(zip(new_paths, images, strict=True))
            self.require_readable()
        return self._listings[path]

    def _load_examples(self, path: Path, classes: LabelSpace) -> list[Example]:
        rows = self._list_rows(path)
        labeled_rows = zip(rows, classes.get_indices(rows, str(path)), strict=True)
        return sorted(
            (Example(self._images[row.path], label, "") for row, label in labeled_rows),
            key=lambda example: example.sort_key,
        )


def _sample_labeled(examples: list[Example], shots: int, rng: np.random.Generator) -> list[Example]:
    """Sample `shots` examples per class, capped at half of the class to leave some for scoring."""
    examples_by_class: dict[int | None, list[Example]] = {}
    for index in rng.permutation(len(examples)):
        examples_by_class.setdefault(examples[index].label, []).append(examples[index])
    return [
        example
        for class_examples in examples_by_class.values()
        for example in class_examples[: min(shots, len(class_examples) // 2)]
    ]
