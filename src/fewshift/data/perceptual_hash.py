"""An image's signature: a DCT perceptual hash, followed by the range of each channel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

HASH_BYTES = 32
SIGNATURE_BYTES = HASH_BYTES + 6

_SIDE, _FREQUENCY_COUNT = 48, 16
_DCT = np.cos(np.pi * np.outer(np.arange(_FREQUENCY_COUNT), np.arange(_SIDE) + 0.5) / _SIDE)
_MAX_FLAT_RANGE = 6  # of 255

Hashes = NDArray[np.uint8]  # (images, HASH_BYTES)


def compute_signature(pixels: NDArray[np.uint8]) -> bytes:
    """The hash is the signs of the lowest DCT coefficients, which survive re-encoding."""
    image = Image.fromarray(pixels)
    grey = np.asarray(image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX))
    # A threshold above 0 keeps rounding from setting the bits of a uniform image.
    signs = _DCT @ (grey - grey.mean()) @ _DCT.T > 1
    return np.packbits(signs).tobytes() + np.array(image.getextrema(), np.uint8).tobytes()


def extract_hashes(signatures: Sequence[bytes]) -> Hashes:
    """An image that is not yet decoded has an empty signature, and gets a hash of zeros."""
    joined = b"".join(signature[:HASH_BYTES].ljust(HASH_BYTES, b"\0") for signature in signatures)
    return np.frombuffer(joined, np.uint8).reshape(-1, HASH_BYTES)


def compute_hamming_distances(first: Hashes, second: Hashes) -> NDArray[np.uint16]:
    rows, columns = (np.ascontiguousarray(hashes).view(np.uint64) for hashes in (first, second))
    distances = np.zeros((len(rows), len(columns)), np.uint16)
    for word in range(rows.shape[1]):
        distances += np.bitwise_count(rows[:, word, None] ^ columns[:, word])
    return distances


def are_flat(signatures: Sequence[bytes]) -> bool:
    """Whether nearly all of these images have one and the same uniform colour."""
    extrema = np.array([list(signature[HASH_BYTES:]) for signature in signatures])
    minima, maxima = extrema[:, ::2], extrema[:, 1::2]
    ranges = np.quantile(maxima, 0.8, axis=0) - np.quantile(minima, 0.2, axis=0)
    return bool(ranges.max() <= _MAX_FLAT_RANGE)
