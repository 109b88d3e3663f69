import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge as ReferenceRidge

from fewshift.solvers.ridge import Ridge
from fewshift.utils.arrays import normalize_rows


def make_rows(seed, row_count, width):
    rng = np.random.default_rng(seed)
    points = normalize_rows(rng.standard_normal((row_count, width), np.float32))
    noise = rng.uniform(0.1, 1, row_count).astype(np.float32)
    groups = rng.permutation(row_count) // rng.integers(1, 4)
    return points, noise, groups, rng.standard_normal((row_count, 3), np.float32)


def fit_reference(points, noise, targets):
    return ReferenceRidge(alpha=1, fit_intercept=False).fit(points, targets, 1 / noise).coef_.T


@settings(max_examples=20)
@given(st.integers(0, 99), st.integers(4, 30), st.integers(2, 30))
def test_held_out_scores_equal_refits_without_each_group(seed, row_count, width):
    points, noise, groups, targets = make_rows(seed, row_count, width)
    ridge = Ridge(points, noise, groups)
    held_out = ridge.predict(targets, ridge.solve(targets))[1]
    for group in np.unique(groups):
        rest = groups != group
        expected = points[~rest] @ fit_reference(points[rest], noise[rest], targets[rest])
        np.testing.assert_allclose(held_out[~rest], expected, atol=1e-3)


@settings(max_examples=20)
@given(st.integers(0, 99), st.integers(0, 20), st.integers(2, 30))
def test_posterior_update_equals_joint_fit(seed, first_count, width):
    points, noise, groups, targets = make_rows(seed, 30, width)
    first, rest = slice(first_count), slice(first_count, None)
    prior = Ridge(points[first], noise[first], groups[first])
    weights = prior.solve(targets[first])
    update = Ridge(points[rest], noise[rest], groups[rest], prior.posterior_covariance)
    weights = weights + update.solve(targets[rest] - points[rest] @ weights)
    np.testing.assert_allclose(weights, fit_reference(points, noise, targets), atol=1e-3)
