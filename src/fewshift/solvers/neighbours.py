"""Nearest neighbours among the target's images, and the near-duplicates that they reveal."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fewshift.solvers.linear import compute_principal_axes
from fewshift.utils.arrays import (
    Floats,
    Integers,
    compute_class_means,
    find_top_indices,
    normalize_rows,
    subsample,
)

_NEIGHBOUR_COUNT = 15
_MAX_WIDTH = 384  # wider points are randomly projected, since a search is linear in the width
_WHITENING_FLOOR = 3.0  # in units of the mean variance; weaker axes are barely damped
# Near-duplicates are this close, relative to the distance of their last neighbour, or absolutely:
# in a long burst even the last neighbour is a duplicate.
_RELATIVE_DISTANCE, _ABSOLUTE_DISTANCE = 0.6, 0.3
# A larger set of near-duplicates is split into parts that have this cosine with their first row.
_MAX_CHAIN_LENGTH, _MIN_CHAIN_COSINE = 12, 0.8
_BATCH_ELEMENTS = 2**22  # similarities held at once
_MAX_EXACT_COUNT, _CELL_SIZE, _CELLS_PER_POINT = 15_000, 400, 10


class NeighbourGraph:
    """Each array has a row for each image.

    Near-duplicates share a number in `duplicates`. `groups` joins those sets with the user's
    groups, so each group is one independent observation. `neighbours` are from other groups.
    """

    def __init__(self, points: Floats, groups: Integers, merge_copies: bool = True) -> None:
        self.points = _whiten(points)
        count, rows = len(points), np.arange(len(points))
        similarity, self.neighbours = find_neighbours(self.points, rows)
        self.duplicates = (
            _find_duplicates(self.points, similarity, self.neighbours) if merge_copies else rows
        )
        ends = np.r_[count + groups, 2 * count + self.duplicates]
        self.groups = _label_components(3 * count, np.tile(rows, 2), ends)[:count]
        if len(np.unique(self.groups)) < count:
            self.neighbours = find_neighbours(self.points, self.groups)[1]


def compute_group_weights(groups: Integers) -> Floats:
    """Return row weights that sum to 1 within each group."""
    return np.asarray(1 / np.bincount(groups)[groups], np.float32)


def find_neighbours(
    points: Floats, groups: Integers, count: int = _NEIGHBOUR_COUNT
) -> tuple[Floats, Integers]:
    """Return the cosines and indices of each point's nearest points in other groups."""
    count = min(count, len(points))
    similarities = np.empty((len(points), count), np.float32)
    indices = np.empty((len(points), count), np.int64)
    for rows, candidates in _partition_search(points):
        others = points[candidates]
        batch_size = max(128, _BATCH_ELEMENTS // len(others))
        for batch in np.array_split(rows, len(rows) // batch_size + 1):
            similarity = points[batch] @ others.T
            similarity[groups[batch, None] == groups[candidates]] = -1
            best = find_top_indices(similarity, count)
            indices[batch] = candidates[best]
            similarities[batch] = np.take_along_axis(similarity, best, axis=1)
    return similarities, indices


def _whiten(points: Floats) -> Floats:
    """Centre `points` and damp their strongest axes, which would dominate every cosine."""
    if points.shape[1] > _MAX_WIDTH:
        shape = points.shape[1], _MAX_WIDTH
        points = points @ np.random.default_rng(0).standard_normal(shape, np.float32)
    centred = points - points.mean(axis=0)
    variances, axes = compute_principal_axes(subsample(centred))
    relative = variances / (variances.sum() / points.shape[1] + 1e-12)
    damping = 1 - (1 + relative / _WHITENING_FLOOR) ** -0.5
    return normalize_rows(centred - (centred @ axes * damping) @ axes.T)


def _partition_search(points: Floats) -> Iterator[tuple[Integers, Integers]]:
    """Yield query rows with their candidates. A large search uses k-means cells (IVF)."""
    rows = np.arange(len(points))
    if len(points) <= _MAX_EXACT_COUNT:
        yield rows, rows
        return
    sample, cell_count = subsample(points, _MAX_EXACT_COUNT), len(points) // _CELL_SIZE
    centres = np.random.default_rng(0).permutation(sample)[:cell_count]
    for _ in range(4):
        cells = (sample @ centres.T).argmax(axis=1)
        centres = normalize_rows(compute_class_means(sample, cells, cell_count))
    closest = find_top_indices(points @ centres.T, _CELLS_PER_POINT)
    order = np.argsort(closest, axis=None, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(closest.ravel()[order])) + 1):
        near, rank = np.divmod(members, _CELLS_PER_POINT)
        # The first rows join every search, so that even a tiny cell has enough candidates.
        yield near[rank == 0], np.union1d(near, rows[:_NEIGHBOUR_COUNT])


def _find_duplicates(points: Floats, similarity: Floats, neighbours: Integers) -> Integers:
    distance = np.sqrt((2 - 2 * similarity).clip(min=0))
    spacing = distance[:, -1].clip(max=1)
    limit = _RELATIVE_DISTANCE * np.minimum(spacing[:, None], spacing[neighbours])
    is_close = distance <= limit.clip(min=_ABSOLUTE_DISTANCE)
    sets = _label_components(len(points), is_close.nonzero()[0], neighbours[is_close])
    # In a slow video each frame duplicates the previous one, yet the two ends differ.
    order, numbers = np.argsort(sets, kind="stable"), itertools.count(sets.max() + 1)
    members = np.split(order, np.flatnonzero(np.diff(sets[order])) + 1)
    for rows in (rows for rows in members if len(rows) > _MAX_CHAIN_LENGTH):
        while len(rows):
            is_similar = points[rows] @ points[rows[0]] >= _MIN_CHAIN_COSINE
            is_similar[0] = True
            sets[rows[is_similar]], rows = next(numbers), rows[~is_similar]
    return np.unique(sets, return_inverse=True)[1]


def _label_components(count: int, first: Integers, second: Integers) -> Integers:
    edges = sparse.coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return np.asarray(connected_components(edges, directed=False)[1], np.int64)
