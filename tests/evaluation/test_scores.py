import pytest
from scipy.stats import binomtest

from fewshift.evaluation.scores import compute_wilson_interval, score_predictions


@pytest.mark.parametrize(("correct", "count"), [(0, 5), (7, 9), (93, 93), (2200, 2724)])
def test_the_interval_agrees_with_scipy(correct, count):
    expected = binomtest(correct, count).proportion_ci(0.9, "wilson")
    assert compute_wilson_interval(correct / count, count) == pytest.approx(tuple(expected))


def test_copies_add_no_evidence_and_balance_ignores_absent_classes():
    labels, predicted, groups = [0, 0, 0, 2], [0, 0, 0, 1], list("abcd")
    once = score_predictions(labels, predicted, groups, "xyz")
    often = score_predictions(labels * 9, predicted * 9, groups * 9, "xyz")
    assert (once.value, once.balanced_accuracy) == (0.75, 0.5)
    assert (often.low, often.high) == pytest.approx((once.low, once.high))
