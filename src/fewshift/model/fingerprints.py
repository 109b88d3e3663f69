"""Digests of a run's images, so that a model can recognize them without pixels or names."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fewshift.data.dataset import Example
from fewshift.data.digests import DIGEST_BYTES
from fewshift.data.duplicates import match_hashes
from fewshift.data.perceptual_hash import HASH_BYTES, Hashes, extract_hashes
from fewshift.utils.arrays import Mask

# How the run used an image. A `listed` one was an input that validation excluded.
Use = Literal["with_labels", "for_selection", "without_labels", "for_testing", "listed"]
USES: tuple[Use, ...] = get_args(Use)


@dataclass(frozen=True)
class Fingerprints:
    """The images of one use."""

    digests: set[str]
    hashes: Hashes
    groups: set[str]  # the digests of their groups' names

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> "Fingerprints":
        return cls(
            {example.image.digest for example in examples},
            np.unique(extract_hashes([example.image.signature for example in examples]), axis=0),
            {_hash_group(example.group) for example in examples if example.group},
        )

    @classmethod
    def from_tensors(cls, name: str, tensors: Mapping[str, Any]) -> "Fingerprints":
        def read_rows(key: str, width: int) -> NDArray[np.uint8]:
            return np.asarray(tensors.get(key, ()), np.uint8).reshape(-1, width)

        digests, groups = (
            {row.tobytes().hex() for row in read_rows(key, DIGEST_BYTES)}
            for key in (name, f"{name}.groups")
        )
        return cls(digests, read_rows(f"{name}.hashes", HASH_BYTES), groups)

    def to_tensors(self, name: str) -> dict[str, NDArray[np.uint8]]:
        def pack_digests(digests: set[str]) -> NDArray[np.uint8]:
            joined = bytes.fromhex("".join(sorted(digests)))
            return np.frombuffer(joined, np.uint8).reshape(-1, DIGEST_BYTES)

        return {
            name: pack_digests(self.digests),
            f"{name}.hashes": self.hashes,
            f"{name}.groups": pack_digests(self.groups),
        }

    def match_images(self, examples: Sequence[Example]) -> Mask:
        """Whether each example is one of these images, or a near-duplicate of one."""
        matches = np.array([example.image.digest in self.digests for example in examples], bool)
        hashes = extract_hashes([example.image.signature for example in examples])
        matches[[row for row, _ in match_hashes(hashes, self.hashes)]] = True
        return matches

    def match_groups(self, examples: Sequence[Example]) -> Mask:
        return np.array([_hash_group(example.group) in self.groups for example in examples], bool)


FingerprintsByUse = dict[Use, Fingerprints]


def _hash_group(group: str) -> str:
    return hashlib.sha256(group.encode(errors="replace")).hexdigest()[: 2 * DIGEST_BYTES]
