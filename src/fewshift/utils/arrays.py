"""Array operations that NumPy lacks, on float32 matrices."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Products of smaller exponentials are denormal in float32, which slows a matrix product 100-fold.
_MIN_EXPONENT = -40
_BLOCK_SIZE = 12


def normalize_rows(rows: NDArray[Any]) -> Floats:
    lengths = np.sqrt((rows * rows).sum(1, keepdims=True))
    scaled: Floats = rows / np.maximum(lengths, 1e-12)
    return scaled


def centre_rows(rows: Floats) -> Floats:
    centred: Floats = rows - rows.mean(1, keepdims=True)
    return centred


def to_proportions(rows: NDArray[Any], axis: int = -1) -> Floats:
    """Return `rows` scaled to sum to 1 along `axis`."""
    scaled: Floats = (rows / np.maximum(rows.sum(axis, keepdims=True), 1e-30)).astype(np.float32)
    return scaled


def standardize_rows(features: Floats, width: int) -> Floats:
    """Return rows whose dot products are correlations. A ReLU network's cosines are all high."""
    return normalize_rows(centre_rows(features[:, :width]))


def softmax(logits: NDArray[Any]) -> Floats:
    return to_proportions(np.exp(np.maximum(logits - logits.max(1, keepdims=True), _MIN_EXPONENT)))


def one_hot(labels: Integers, class_count: int) -> Floats:
    rows = np.zeros((len(labels), class_count), np.float32)
    rows[np.arange(len(labels)), labels] = 1
    return rows


def subsample(rows: NDArray[Any], max_count: int = 4000) -> NDArray[Any]:
    """Return at most `max_count` evenly spaced rows."""
    return rows[:: max(1, math.ceil(len(rows) / max_count))]


def sample_by_class(labels: Integers, max_count: int) -> Integers:
    """Return at most `max_count` indices, drawn round-robin so that rare classes keep all rows."""
    by_class = np.argsort(labels, kind="stable")
    rank = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(by_class[np.argsort(rank, kind="stable")[:max_count]])


def find_top_indices(scores: NDArray[Any], count: int) -> Integers:
    """Return the column indices of each row's top `count` scores, in descending order."""
    if count == 1:
        return np.asarray(scores.argmax(axis=1)[:, None])
    if scores.shape[1] > 4 * _BLOCK_SIZE * count:
        columns = _find_candidate_columns(scores, count)
        best = find_top_indices(np.take_along_axis(scores, columns, axis=1), count)
        return np.take_along_axis(columns, best, axis=1)
    best = np.sort(np.argpartition(scores, -count, axis=1)[:, -count:], axis=1)
    order = np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1, kind="stable")
    return np.take_along_axis(best, order, axis=1)


def _find_candidate_columns(scores: NDArray[Any], count: int) -> Integers:
    """Return a superset of the top columns: those of the `count` blocks with the highest maxima."""
    row_count, block_count = len(scores), scores.shape[1] // _BLOCK_SIZE
    blocks = scores[:, : _BLOCK_SIZE * block_count].reshape(row_count, _BLOCK_SIZE, block_count)
    members = (
        np.sort(find_top_indices(blocks.max(axis=1), count))[:, None]
        + block_count * np.arange(_BLOCK_SIZE)[:, None]
    )
    remainder = np.tile(np.arange(_BLOCK_SIZE * block_count, scores.shape[1]), (row_count, 1))
    return np.hstack([members.reshape(row_count, _BLOCK_SIZE * count), remainder])


def compute_class_means(rows: Floats, labels: Integers, class_count: int) -> Floats:
    """Return each class's mean row, or zeros for a class without rows."""
    return to_proportions(one_hot(labels, class_count), axis=0).T @ rows
