import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import hmean

from fewshift.solvers.constants import CONSTANTS
from fewshift.solvers.problem import Labels
from fewshift.solvers.proportions import compute_class_excess, fit_bias
from fewshift.utils.arrays import softmax


@pytest.mark.parametrize("seed", range(3))
def test_bias_maximizes_the_posterior(seed):
    rng = np.random.default_rng(seed)
    logits, labels = 2 * rng.standard_normal((60, 3)), Labels(np.arange(12), rng.integers(0, 3, 12))

    def compute_loss(bias):
        posterior = softmax(logits + bias)
        likelihoods = (posterior / posterior.mean(axis=0))[labels.rows, labels.values]
        penalty = bias @ bias / (2 * CONSTANTS.bias_deviation**2)
        class_means = [np.log(likelihoods[labels.values == k]).mean() for k in range(3)]
        return penalty - CONSTANTS.label_weight * hmean(np.bincount(labels.values)) * sum(
            class_means
        )

    expected = minimize(compute_loss, np.zeros(3), method="Powell").x
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(
        fit_bias(logits, labels, np.zeros(3), CONSTANTS), expected, atol=0.02
    )


def test_labels_that_omit_a_class_give_no_bias():
    logits = np.repeat([[3.0, 0], [0, 3]], 20, axis=0)
    labels = Labels(np.arange(10), np.zeros(10, int))
    assert not fit_bias(logits, labels, np.zeros(2), CONSTANTS).any()


def compute_excess(sizes, label_counts, is_class=(True, True, True)):
    arrays = np.array(sizes, "f"), np.array(label_counts, "f"), np.array(is_class)
    return compute_class_excess(*arrays, CONSTANTS)


def test_excess_is_relative_to_the_label_counts_unless_they_omit_a_class():
    np.testing.assert_allclose(compute_excess([800, 100, 100], [8000, 1000, 1000]), 1, atol=0.01)
    np.testing.assert_allclose(compute_excess([100, 100, 100], [50, 5, 0]), 1, atol=1e-6)
    large, small, empty = compute_excess([250, 50, 0], [3, 3, 3])
    assert large > 1 > small > empty > 0


def test_outliers_have_no_excess_and_change_no_other():
    excess = compute_excess([100, 100, 900], [3, 3, 3], [True, True, False])
    np.testing.assert_allclose(excess, 1, atol=1e-6)
