"""Finding clusters of unlabelled target images that may belong to a class which the model lacks.

Such a cluster has no label, is separate from the other images, and has low supervised scores.
Self-training assigns it to a known class, so the final confidence cannot reveal it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewshift.solvers.neighbours import NeighbourGraph, find_neighbours
from fewshift.utils.arrays import Floats, Integers, subsample

LIKELY_SCORE = 0.55
_MAX_SAMPLE_SIZE = 2000  # clustering is quadratic in it
_MIN_GROUP_COUNT, _MAX_PROPORTION = 10, 1 / 3
_NEIGHBOUR_COUNT = 10
_MAX_CLUSTER_COUNT = 3


class Cluster(NamedTuple):
    rows: Integers  # of the target, the most central first
    isolation: float  # the proportion of its images' neighbours that are in it


def list_clusters(graph: NeighbourGraph) -> list[Cluster]:
    """Return the nodes of a Ward hierarchy that are of a plausible size. No label affects them."""
    sample = subsample(np.arange(len(graph.points)), _MAX_SAMPLE_SIZE)
    if _MAX_PROPORTION * len(sample) < _MIN_GROUP_COUNT:
        return []
    from scipy.cluster.hierarchy import ward

    points, groups = graph.points[sample], graph.groups[sample]
    neighbours = find_neighbours(points, groups, _NEIGHBOUR_COUNT)[1]
    cosines = (points @ points.T)[np.triu_indices(len(points), 1)]
    nodes, clusters = list(np.arange(len(points))[:, None]), []
    for left, right in ward(np.sqrt((2 - 2 * cosines).clip(min=0)))[:, :2].astype(int):
        nodes.append(rows := np.concatenate([nodes[left], nodes[right]]))
        if (
            len(rows) <= _MAX_PROPORTION * len(points)
            and len(set(groups[rows])) >= _MIN_GROUP_COUNT
        ):
            order = np.argsort(-points[rows] @ points[rows].mean(axis=0), kind="stable")
            isolation = float(np.isin(neighbours[rows], rows).mean())
            clusters.append(Cluster(sample[rows[order]], isolation))
    return clusters


def select_unexplained_clusters(
    clusters: Sequence[Cluster], supervised_logits: Floats, labeled_rows: Integers
) -> list[tuple[Integers, float]]:
    """Return the rows and scores of the best disjoint clusters, in descending order.

    The score is the isolation, minus the mean quantile of the images' highest logits.
    """
    quantiles = supervised_logits.max(axis=1).argsort().argsort() / len(supervised_logits)
    scored = [(each.rows, each.isolation - float(quantiles[each.rows].mean())) for each in clusters]
    is_excluded, selected = np.isin(np.arange(len(quantiles)), labeled_rows), []
    for rows, score in sorted(scored, key=lambda pair: -pair[1]):
        if score > 0 and not is_excluded[rows].any():
            selected.append((rows, score))
            is_excluded[rows] = True
    return selected[:_MAX_CLUSTER_COUNT]
