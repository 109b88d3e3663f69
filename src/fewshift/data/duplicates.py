"""The definition of a duplicate.

- A *copy* is the same picture, confirmed on its pixels, with no other label. It may be removed.
- A *near-duplicate* is only similar, by perceptual hash or by features. It is never removed, but
  its group counts as one sample in every estimate.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewshift.data.dataset import Example
from fewshift.data.images import InputImage
from fewshift.data.levels import Level
from fewshift.data.perceptual_hash import Hashes, compute_hamming_distances, extract_hashes
from fewshift.utils.parallel import map_in_threads

_MAX_HAMMING_DISTANCE = 20
# Under a fixed camera all hashes are close, so a match must also be much closer than the
# neighbour of this rank.
_REFERENCE_RANK = 12
_MAX_PAIRS_IN_MEMORY = 2**22
# Pixels are compared as means over cells, which average out compression and resampling.
_MAX_COMPARED_SIDE, _CELL_SIDE = 1024, 4
# The tolerance of a cell, in 8-bit levels, grows with the local contrast.
_BASE_TOLERANCE, _CONTRAST_TOLERANCE, _MAX_MEAN_SHIFT = 8, 0.3, 1.5


class Overlap(NamedTuple):
    """Indices of examples."""

    shared: set[int]  # copies, and members of a shared group
    similar: set[int]  # near-duplicates with a compatible label


class _File(NamedTuple):
    """What determines an image's pixels, as a cache key."""

    path: str
    digest: str
    level: Level | None


class _Cells(NamedTuple):
    means: NDArray[np.uint8]  # (3, height, width)
    contrast: NDArray[np.uint8]  # (height, width): the largest range among adjacent cells


def find_overlap(
    examples: Sequence[Example], others: Sequence[Example], by_group: bool, by_pixels: bool
) -> Overlap:
    """Find the `examples` that `others` also hold: by digest, and optionally by group or pixels."""
    by_digest = {other.image.digest: other for other in others}
    labels = {(other.image.digest, other.label) for other in others}
    groups = {other.group for other in others if other.group and by_group}

    def is_compatible(example: Example, digest: str) -> bool:
        return example.label is None or bool({(digest, example.label), (digest, None)} & labels)

    shared = {
        index
        for index, example in enumerate(examples)
        if example.group in groups
        or (example.image.digest in by_digest and is_compatible(example, example.image.digest))
    }
    if not (by_pixels and others):
        return Overlap(shared, set())
    originals = [other.image for other in by_digest.values()]
    hashes = extract_hashes([example.image.signature for example in examples])
    pairs = [
        (index, originals[other])
        for index, other in match_hashes(hashes, extract_hashes([i.signature for i in originals]))
        if index not in shared and is_compatible(examples[index], originals[other].digest)
    ]
    pairs.sort(key=lambda pair: pair[1].signature)  # so that cached cells are reused
    is_equal = map_in_threads(lambda pair: compare_pixels(examples[pair[0]].image, pair[1]), pairs)
    equal = {
        (examples[index].image.digest, original.digest)
        for (index, original), matches in zip(pairs, is_equal, strict=True)
        if matches
    }
    # A many-to-many match shows that the camera gives equal pixels for different objects.
    left, right = (Counter(pair[side] for pair in equal) for side in (0, 1))
    copies = {first for first, second in equal if min(left[first], right[second]) == 1}
    shared |= {index for index, _ in pairs if examples[index].image.digest in copies}
    return Overlap(shared, {index for index, _ in pairs} - shared)


def match_hashes(hashes: Hashes, originals: Hashes) -> list[tuple[int, int]]:
    """Return the (row of `hashes`, row of `originals`) pairs that are near-duplicates."""
    if not (len(hashes) and len(originals)):
        return []
    blocks = np.array_split(hashes, len(hashes) * len(originals) // _MAX_PAIRS_IN_MEMORY + 1)
    nearest = np.concatenate([compute_hamming_distances(b, originals).min(axis=1) for b in blocks])
    has_detail = np.bitwise_count(hashes).sum(axis=1) > 2 * _MAX_HAMMING_DISTANCE
    distinct, pairs = np.unique(np.concatenate([hashes, originals]), axis=0), []
    rank = min(_REFERENCE_RANK, len(distinct) - 1)
    for row in np.flatnonzero(has_detail & (nearest <= _MAX_HAMMING_DISTANCE)).tolist():
        spacing = np.partition(compute_hamming_distances(hashes[[row]], distinct)[0], rank)[rank]
        distances = compute_hamming_distances(hashes[[row]], originals)[0]
        close = np.flatnonzero(distances <= min(_MAX_HAMMING_DISTANCE, (int(spacing) - 8) / 3))
        pairs += [(row, other) for other in close[:_REFERENCE_RANK].tolist()]
    return pairs


def compare_pixels(first: InputImage, second: InputImage) -> bool:
    """Whether the images differ by no more than compression and resizing explain, everywhere."""
    is_equal = _compare_files(*(_File(i.name, i.digest, i.level) for i in (first, second)))
    if is_equal is not None:
        return is_equal
    # A stored image's file is deleted. Its run has excluded its copies, but a new image may be one.
    return first.features is None or second.features is None


# Under a fixed camera each image is in many pairs, and the app repeats them after each answer.
@lru_cache(maxsize=2**17)
def _compare_files(first: _File, second: _File) -> bool | None:
    """Return None if either file cannot be decoded."""
    left, right = _compute_cells(first), _compute_cells(second)
    if left and right and left.contrast.shape != right.contrast.shape:
        height, width = np.minimum(left.contrast.shape, right.contrast.shape).tolist()
        left, right = (_compute_cells(file, (width, height)) for file in (first, second))
    if not (left and right):
        return None
    # The lower contrast of the two, so that a defect in one image cannot raise its own tolerance.
    tolerance = _BASE_TOLERANCE + _CONTRAST_TOLERANCE * np.minimum(left.contrast, right.contrast)
    difference = left.means.astype(np.int16) - right.means
    is_shifted = abs(difference.mean()) > _MAX_MEAN_SHIFT
    return not is_shifted and bool((np.abs(difference) <= tolerance).all())


@lru_cache(maxsize=128)
def _compute_cells(file: _File, size: tuple[int, int] | None = None) -> _Cells | None:
    """`size` is in cells. Returns None if the file cannot be decoded."""
    image = InputImage(file.path, file.digest, level=file.level).decode(_MAX_COMPARED_SIDE)
    if not image:
        return None
    sides = np.maximum(np.minimum(image.size, _MAX_COMPARED_SIDE) // _CELL_SIDE, 3)
    width, height = size or sides.tolist()
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    means = np.asarray(resized).transpose(2, 0, 1).copy()
    padded = np.pad(means, [(0, 0), (1, 1), (1, 1)], "edge")
    neighbours = [padded[:, y : y + height, x : x + width] for y, x in np.ndindex(3, 3)]
    return _Cells(means, np.ptp(neighbours, axis=0).max(axis=0))
