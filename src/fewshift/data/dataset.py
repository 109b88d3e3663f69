"""The images of one run, by role, with their labels, groups and domains."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fewshift.data.findings import Finding
from fewshift.data.images import InputImage
from fewshift.data.levels import Levels
from fewshift.data.names import LabelSpace
from fewshift.options.inputs import ROLES, Role


class Example(NamedTuple):
    image: InputImage
    label: int | None  # an index of `LabelSpace.labels`
    group: str = ""
    picked: str = ""  # how fewshift selected it for labelling, if it did
    domain: int = 0  # of a source image: equal for the images of one --source

    @property
    def group_id(self) -> str:
        """Equal for images that are not independent samples: one group, or identical content."""
        return self.group or self.image.digest

    @property
    def sort_key(self) -> tuple[str, int]:
        """Independent of the files' paths and of the order in which they were listed."""
        return self.image.digest, self.label or 0


Sets = dict[Role, list[Example]]


def make_sets(given: Mapping[Role, Sequence[Example]]) -> Sets:
    return {role: list(given.get(role, ())) for role in ROLES}


@dataclass(frozen=True)
class Dataset:
    """`read_dataset` includes every listed image, and `validate_dataset` keeps the usable ones."""

    label_space: LabelSpace
    sets: Sets  # has every role
    findings: list[Finding] = field(default_factory=list)
    levels: Levels = field(default_factory=dict)  # of the target, which a saved model keeps
    old_labels: dict[str, int] = field(default_factory=dict)  # of --old-predictions, by digest
    # The paths that the user skipped while labelling, in --labeled and in --test.
    skipped: frozenset[str] = frozenset()
    skipped_in_test: frozenset[str] = frozenset()

    @property
    def classes(self) -> list[str]:
        return self.label_space.classes

    def get_examples(self, *roles: Role) -> list[Example]:
        return [example for role in roles for example in self.sets[role]]

    def get_images(self, *roles: Role) -> list[InputImage]:
        return [example.image for example in self.get_examples(*roles)]

    def get_labels(self, role: Role) -> list[int]:
        return [example.label for example in self.sets[role] if example.label is not None]

    def replace_sets(self, sets: Mapping[Role, list[Example]]) -> "Dataset":
        return replace(self, sets={**self.sets, **sets})

    def drop_none_labels(self) -> "Dataset":
        """Remove the images labelled `(none)`, for a closed-set method."""
        none_index = self.label_space.none_index
        return self.replace_sets(
            {role: [e for e in self.sets[role] if e.label != none_index] for role in ROLES}
        )

    def subsample_source(self, per_class: int) -> "Dataset":
        """Keep `per_class` images of each class and domain. A higher limit keeps a superset."""
        kept, counts = [], Counter[tuple[int, int | None]]()
        for example in sorted(self.sets["source"], key=lambda example: example.image.digest):
            counts[example.domain, example.label] += not example.image.error
            if counts[example.domain, example.label] <= per_class or example.image.error:
                kept.append(example)
        return self.replace_sets({"source": kept})

    def decode_images(self, decode: Callable[[Sequence[InputImage]], object]) -> None:
        """Pass each distinct image to `decode` once, and copy the outcome to identical files."""
        images = [image for image in self.get_images(*ROLES) if not image.error]
        distinct = {image.key: image for image in images}
        decode(list(distinct.values()))
        for image in images:
            decoded = distinct[image.key]
            image.error, image.signature = decoded.error, decoded.signature

    def hash_sets(self) -> dict[str, str]:
        """Return a digest of each set's content, labels, groups and domains, but not its paths."""
        contents: dict[str, object] = {
            role: [self.classes, sorted((e.image.key, str(e.label), e.group, e.domain) for e in s)]
            for role, s in self.sets.items()
        }
        contents["old_predictions"] = sorted(self.old_labels.items())
        return {k: hashlib.sha256(repr(v).encode()).hexdigest()[:16] for k, v in contents.items()}
