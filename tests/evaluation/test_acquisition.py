import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fewshift.evaluation.acquisition import Pool
from fewshift.model.decision_rule import Decisions
from fewshift.utils.arrays import normalize_rows


def make_clusters(sizes, seed=0):
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).standard_normal((len(cluster), 64), np.float32)
    return Pool.from_points(
        normalize_rows(np.eye(64, dtype=np.float32)[cluster] + 0.04 * noise)
    ), cluster


def make_decisions(first_class, is_outlier=None):
    margin = None if is_outlier is None else np.where(is_outlier, 1.0, -1.0)
    return Decisions(np.stack([first_class, 1 - first_class], axis=1), margin, None)


@given(st.lists(st.integers(20, 30), min_size=4, max_size=7), st.integers(0, 999))
def test_selection_prefers_unlabeled_clusters(sizes, seed):
    pool, cluster = make_clusters(sizes, seed)
    labeled = np.arange(len(cluster)) == 0
    picks = pool.select_informative(
        len(sizes) - 1, make_decisions(np.full(len(cluster), 0.5)), labeled, labeled
    )
    assert sorted(cluster[picks]) == list(range(1, len(sizes)))


def test_uncertainty_is_used_only_after_classes_have_labels():
    def first_pick(labels, uncertain_cluster):
        decisions = make_decisions(np.where(cluster == uncertain_cluster, 0.55, 0.99))
        return cluster[
            pool.select_informative(1, decisions, np.arange(120) < labels, cluster == 0)[0]
        ]

    pool, cluster = make_clusters([40, 40, 40])
    assert first_pick(1, uncertain_cluster=1) == first_pick(1, uncertain_cluster=2)
    assert [first_pick(8, uncertain_cluster) for uncertain_cluster in (1, 2)] == [1, 2]


def test_rare_class_is_selected_before_outliers():
    pool, cluster = make_clusters([100, 100, 8, 100])
    none, decisions = (
        cluster < 0,
        make_decisions(np.where(cluster == 2, 0.1, 0.9), is_outlier=cluster == 3),
    )
    assert sorted(cluster[pool.select_informative(3, decisions, none, none)]) == [0, 1, 2]


def test_random_sample_is_uniform_over_images():
    points = np.random.default_rng(0).standard_normal((400, 64), np.float32)
    points[:200] = points[0]
    rows = Pool.from_points(normalize_rows(points)).sample_uniformly(100, 0, np.zeros(400, bool))
    assert 35 < sum(row < 200 for row in rows) < 65
