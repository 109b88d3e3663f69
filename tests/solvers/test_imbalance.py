import numpy as np
import pytest

from fewshift.solvers.imbalance import detect_imbalance
from tests.solvers.synthetic import SyntheticDomains, compute_accuracy, fit


def sample_centred_logits(separation, minority_count):
    classes = (np.arange(400) < minority_count).astype(int)
    margins = np.random.default_rng(0).standard_normal(400) - separation * classes
    return (np.c_[margins, -margins] - [margins.mean(), -margins.mean()]).astype("f"), classes


def test_offset_undoes_the_centring_of_distinct_unequal_clusters():
    logits, classes = sample_centred_logits(8, 12)
    probability, offset = detect_imbalance(logits, 1)
    assert np.mean(logits.argmax(axis=1) == classes) < 0.7
    assert probability > 0.99
    np.testing.assert_array_equal((logits + offset).argmax(axis=1), classes)


@pytest.mark.parametrize(("separation", "minority_count"), [(8, 200), (8, 150), (0.5, 12)])
def test_equal_or_overlapping_clusters_are_no_imbalance(separation, minority_count):
    logits, _ = sample_centred_logits(separation, minority_count)
    assert detect_imbalance(logits, 1).probability < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_dominant_class_is_not_split_without_labels(seed):
    domains = SyntheticDomains(classes=2, seed=seed, drift=0.3)
    target = domains.sample_target([290, 10])
    fitted = fit(domains.make_dataset(domains.sample_target(0), target))
    assert compute_accuracy(fitted, target) > 0.98
