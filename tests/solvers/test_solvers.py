from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from fewshift.solvers.baselines import Baselines
from fewshift.solvers.constants import Constants
from fewshift.solvers.embedding import embed, fit_blocks
from fewshift.solvers.linear import compute_principal_axes
from fewshift.solvers.outliers import OutlierDetector
from fewshift.solvers.problem import Labels, Problem
from fewshift.utils.arrays import normalize_rows, softmax
from fewshift.workflow.encoded_dataset import EncodedDataset
from tests.solvers.synthetic import (
    WIDTH,
    SyntheticDomains,
    compute_accuracy,
    concatenate_sets,
    decide,
    fit,
)


def test_probe_matches_scikit_learn():
    domains = SyntheticDomains()
    data = domains.make_dataset(
        labeled := domains.sample_target(2), unlabeled := domains.sample_target(80)
    )
    features, labels = concatenate_sets(domains.source, labeled)
    expected = LogisticRegression(C=10, tol=1e-8, max_iter=1000)
    expected.fit(normalize_rows(features), labels, sample_weight=[1] * 200 + [25] * 8)
    logits = (
        Baselines(data.problem)
        .fit_probe(data.labels)
        .compute_logits(points := normalize_rows(unlabeled[0]))
    )
    np.testing.assert_allclose(softmax(logits[:, :4]), expected.predict_proba(points), atol=5e-3)


def test_principal_axes_reconstruct_low_rank_covariance():
    rows = np.random.default_rng(0).standard_normal((9, 300), np.float32)
    variances, axes = compute_principal_axes(rows)
    assert axes.shape == (300, 8)
    np.testing.assert_allclose(axes * variances @ axes.T, np.cov(rows.T, bias=True), atol=1e-4)


@pytest.mark.parametrize("counts", [(80, 80, 80, 80), (200, 60, 15, 5), (100, 100, 0, 0)])
def test_default_beats_probe_by_class_proportions(counts):
    gains = []
    for seed in range(24):  # the gain's standard deviation between seeds is up to 8 points
        domains = SyntheticDomains(seed=seed, drift=1.5, noise=2.4)
        fitted = fit(
            domains.make_dataset(domains.sample_target(1), target := domains.sample_target(counts))
        )
        gains.append(
            compute_accuracy(fitted, target)
            - np.mean(fitted.baselines(target[0])["probe"] == target[1])
        )
    assert np.mean(gains) > 0.02


def test_labels_of_one_class_do_not_collapse_predictions():
    losses = []
    for seed in range(4):
        domains = SyntheticDomains(classes=3, seed=seed, drift=0.8, noise=3)
        target, counts = domains.sample_target(100), ([0, 0, 0], [50, 0, 0])
        none, lopsided = (
            fit(domains.make_dataset(domains.sample_target(each), target)) for each in counts
        )
        losses.append(compute_accuracy(none, target) - compute_accuracy(lopsided, target))
    assert np.mean(losses) < 0.02


def test_refit_with_cached_solver_equals_first_fit():
    domains = SyntheticDomains()
    target, none = domains.sample_target(40), domains.sample_target(0)
    encoded, new = (domains.make_dataset(none, target) for _ in range(2))
    labels = {
        each.image.digest: int(k) for each, k in zip(encoded.target, target[1][:9], strict=False)
    }
    before = fit(encoded).head.compute_logits(target[0])
    again, once = (
        fit(each.set_labels({k: (v, "") for k, v in labels.items()})).head.compute_logits(target[0])
        for each in (encoded, new)
    )
    np.testing.assert_array_equal(again, once)
    assert not np.allclose(before, again)


def test_sla_moves_a_wrong_source_label_towards_the_targets_class():
    domains = SyntheticDomains(drift=0.3, noise=0.5)
    features, actual = domains.source
    domains.source = features, np.r_[(actual[:40] + 1) % 4, actual[40:]]
    data = domains.make_dataset(domains.sample_target(1), domains.sample_target(80))
    without, adapted = (
        decide(fit(data, assess=True, sla=sla), features)
        .probabilities[range(40), actual[:40]]
        .mean()
        for sla in (False, True)
    )
    assert adapted > without + 0.02


def test_validation_selects_a_significantly_better_round():
    domains = SyntheticDomains(drift=1.5, noise=2.4)
    data = domains.make_dataset(domains.sample_target(1), target := domains.sample_target(80))
    first, last = (
        decide(fit(data, method_options={"rounds": n}), target[0]).get_labels() for n in (0, 6)
    )
    changed = first != last
    sets = {"source": domains.source, "labeled": (data.get_features("labeled"), data.labels.values)}
    sets |= {"unlabeled": (target[0], None), "validation": (target[0][changed], first[changed])}
    selection = fit(EncodedDataset.from_arrays(list("abcd"), sets)).results.to_dict()["selection"]
    assert (selection["round"], selection["accuracy"]) == (0, 1)


def test_domain_means_are_removed_from_the_embedding():
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    features = rng.normal(size=(3, 200))[labels] + rng.normal(size=(3, 300, 200))
    *sources, target = (features + np.array([0, -2, 2])[:, None, None]).astype(np.float32)
    domains, no_labels = np.repeat([0, 1], 300), Labels.empty()
    problem = Problem(
        3, WIDTH, np.vstack(sources), np.tile(labels, 2), domains, target, labels, no_labels
    )
    source_points, blocks = fit_blocks(problem, target, Constants())
    points = embed(blocks, target)
    for domain_points in np.split(source_points, 2):
        assert np.linalg.norm(domain_points.mean(axis=0) - points.mean(axis=0)) < 0.15
    np.testing.assert_allclose(np.linalg.norm(points, axis=1), 1, atol=1e-5)


def test_source_domain_with_permuted_labels_costs_under_one_point():
    domains = SyntheticDomains(noise=2.5)
    target, fresh = (
        (domains.sample_target(2), domains.sample_target(10)),
        domains.sample_target(500),
    )
    expected = compute_accuracy(fit(domains.make_dataset(*target)), fresh)
    features, labels = domains.source
    domains.source = concatenate_sets(domains.source, (features + 1, (labels + 1) % 4))
    merged = domains.make_dataset(*target)
    examples = enumerate(merged.dataset.get_examples("source"))
    source = [example._replace(domain=row // len(labels)) for row, example in examples]
    separated = EncodedDataset(merged.dataset.replace_sets({"source": source}), merged.store)
    assert compute_accuracy(fit(merged), fresh) < expected - 0.05
    assert compute_accuracy(fit(separated), fresh) > expected - 0.01


def test_class_that_shifts_far_from_the_source_is_not_an_outlier():
    rng, labels = np.random.default_rng(0), np.arange(400) % 4
    means = rng.standard_normal((5, 200), np.float32)
    source = means[labels] + 0.5 * rng.standard_normal((400, 200), np.float32)
    # The last class keeps a trace of its source mean, and comes to resemble class 0 slightly more.
    shifted = means[:4] + 0.6 * means[0]
    shifted[3] = 0.6 * means[0] + 0.5 * means[3] + 1.5 * means[4]
    target = shifted[labels] + 0.5 * rng.standard_normal((400, 200), np.float32)
    problem = Problem(4, 200, source, labels, 0 * labels, target, np.arange(400), Labels.empty())
    assert not OutlierDetector(problem, Constants()).find_outliers(Labels.empty()).any()


def test_old_predictions_replace_source_and_are_outperformed():
    domains = SyntheticDomains(noise=2.4)
    domains.source, (features, actual) = domains.sample_target(0), domains.sample_target(80)
    data = domains.make_dataset(domains.sample_target(0), (features, actual))
    noisy = np.where(np.arange(320) % 3, actual, domains.rng.integers(4, size=320))
    old = {each.image.digest: k for each, k in zip(data.target, noisy.tolist(), strict=True)}
    fitted = fit(replace(data, dataset=replace(data.dataset, old_labels=old)))
    assert np.mean(noisy == actual) < 0.8
    assert compute_accuracy(fitted, domains.sample_target(100)) > 0.9


@settings(max_examples=25)
@example(1, 5, 5, False, True)  # every target row is dissimilar to the source
@given(st.integers(0, 99), st.integers(1, 20), st.integers(0, 5), st.booleans(), st.booleans())
def test_any_tiny_or_degenerate_task_gives_a_finite_head(seed, unlabeled, labeled, alike, pooled):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((3 + labeled + unlabeled, 18 if pooled else 6), np.float32)
    rows = rows[[0] * len(rows)] if alike else rows
    labels = rng.integers(5, size=labeled)  # class 3 is not in the source, and 4 is `(none)`
    sets = {"source": (rows[:3], np.arange(3)), "labeled": (rows[3 : 3 + labeled], labels)}
    sets["unlabeled"] = rows[3 + labeled :], None
    fitted = fit(EncodedDataset.from_arrays(list("abcd"), sets, 6), assess=True, min_precision=0.9)
    assert np.isfinite(fitted.head.compute_logits(rows)).all()
    for estimate in fitted.results.to_dict().get("estimates", {}).values():
        assert 0 <= estimate["low"] <= estimate["value"] <= estimate["high"] <= 1


def test_labels_of_one_class_do_not_shift_the_mean_supervised_scores():
    domains = SyntheticDomains(classes=3, noise=3)
    data = domains.make_dataset(domains.sample_target([8, 0, 0]), domains.sample_target(20))
    logits = fit(data, method_options={"rounds": 0}).head.compute_logits(data.problem.target)
    assert np.ptp(logits.mean(axis=0)) < 0.5 * logits.std()
