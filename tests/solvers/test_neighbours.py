import numpy as np

from fewshift.solvers import neighbours
from fewshift.solvers.neighbours import NeighbourGraph
from fewshift.utils.arrays import normalize_rows


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_near_duplicates_and_user_groups_are_merged():
    points = normalize_rows(
        np.tile(normalize_rows(sample_normal(40, 30)), (5, 1))
        + 0.01 * sample_normal(200, 30, seed=1)
    )
    groups = np.arange(200)
    groups[41] = 0  # joins the copies of the first two originals
    graph = NeighbourGraph(points, groups)
    np.testing.assert_array_equal(graph.duplicates, np.tile(graph.duplicates[:40], 5))
    assert (len(set(graph.duplicates)), len(set(graph.groups))) == (40, 39)


def test_a_burst_longer_than_the_neighbour_list_is_one_duplicate_set():
    points = normalize_rows(
        np.tile(normalize_rows(sample_normal(6, 30)), (40, 1))
        + 0.02 * sample_normal(240, 30, seed=1)
    )
    assert len(set(NeighbourGraph(points, np.arange(240)).duplicates)) == 6


def test_a_slow_video_is_split_into_sets_of_similar_frames():
    scenes, share = (
        normalize_rows(sample_normal(11, 30)),
        np.linspace(0, 1, 40, dtype=np.float32)[:, None],
    )
    points = normalize_rows(
        np.concatenate([(1 - share) * scenes[i] + share * scenes[i + 1] for i in range(10)])
    )
    sets = NeighbourGraph(points, np.arange(400)).duplicates
    assert len(set(sets)) >= 10
    assert (points @ points.T)[sets[:, None] == sets].min() > 0.3


def test_neighbours_come_from_other_groups():
    groups = np.arange(60) % 3
    graph = NeighbourGraph(normalize_rows(sample_normal(60, 20)), groups, merge_copies=False)
    assert (groups[graph.neighbours] != groups[:, None]).all()


def test_a_search_by_cells_finds_nearly_all_of_the_true_neighbours(monkeypatch):
    points, rows = (
        normalize_rows(
            np.tile(1.5 * sample_normal(30, 20), (200, 1)) + sample_normal(6000, 20, seed=1)
        ),
        np.arange(6000),
    )
    exact = neighbours.find_neighbours(points, rows)[1]
    monkeypatch.setattr(neighbours, "_MAX_EXACT_COUNT", 2000)
    monkeypatch.setattr(neighbours, "_CELL_SIZE", 100)
    similarity, found = neighbours.find_neighbours(points, rows)
    assert 0.9 < (found[:, :, None] == exact[:, None]).any(axis=2).mean() < 1
    np.testing.assert_allclose(similarity[:, 0], (points * points[found[:, 0]]).sum(1), atol=1e-5)
