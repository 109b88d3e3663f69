"""Junk, new classes and drift, on generated features."""

import pytest

from fewshift.model.drift import DriftMonitor
from tests.solvers.synthetic import (
    WIDTH,
    SyntheticDomains,
    compute_accuracy,
    concatenate_sets,
    decide,
    fit,
)


@pytest.mark.parametrize("shots", [0, 3])
def test_outliers_are_rejected_and_shifted_inliers_are_not(shots):
    domains = SyntheticDomains(drift=0.6, noise=0.8)
    data = domains.make_dataset(
        domains.sample_target(shots),
        concatenate_sets(domains.sample_target(60), domains.sample_outliers(40)),
    )
    fitted = fit(data)
    assert compute_accuracy(fitted, domains.sample_outliers(200)) > 0.9
    assert compute_accuracy(fitted, domains.sample_target(100)) > 0.98
    assert decide(fit(data, always_answer=True), domains.sample_outliers(9)[0]).none is None


def remove_last_source_class(domains):
    features, labels = domains.source
    domains.source = features[labels < domains.classes - 1], labels[labels < domains.classes - 1]


def test_none_labels_reject_near_misses():
    domains = SyntheticDomains(classes=5, noise=0.8)
    domains.move_near(4, 0)
    remove_last_source_class(domains)
    labeled, target, fresh = (
        domains.sample_target(3),
        domains.sample_target(50),
        domains.sample_target([0, 0, 0, 0, 100]),
    )
    domains.classes = 4  # so the last one's number is that of `(none)`
    untold = fit(domains.make_dataset(tuple(each[labeled[1] < 4] for each in labeled), target))
    told = fit(domains.make_dataset(labeled, target))
    assert compute_accuracy(untold, fresh) < 0.5
    assert compute_accuracy(told, fresh) > 0.9
    assert decide(told, fresh[0]).probabilities.shape == (100, 4)


@pytest.mark.parametrize("labels", [(3, 3, 3, 3), (0, 0, 0, 3)])
def test_a_class_with_no_source_image_is_learnt_from_three_labels(labels):
    domains = SyntheticDomains(drift=0.6)
    remove_last_source_class(domains)
    fitted = fit(domains.make_dataset(domains.sample_target(labels), domains.sample_target(60)))
    assert compute_accuracy(fitted, domains.sample_target([0, 0, 0, 100])) > 0.8
    assert compute_accuracy(fitted, domains.sample_target([50, 50, 50, 0])) > 0.9


def test_a_class_that_is_a_hundredth_of_the_target_is_found():
    domains = SyntheticDomains(classes=2, noise=2)
    fitted = fit(domains.make_dataset(domains.sample_target(3), domains.sample_target([990, 10])))
    assert compute_accuracy(fitted, domains.sample_target([0, 200])) > 0.9


def test_covariate_shift_is_drift_and_label_shift_is_not():
    def drifted(features):
        monitor = DriftMonitor(fitted.rule.drift)
        monitor.add(features, decide(fitted, features).probabilities)
        return monitor.drifted

    domains = SyntheticDomains()
    fitted = fit(domains.make_dataset(domains.sample_target(3), domains.sample_target(60)))
    assert not any(
        drifted(domains.sample_target(counts)[0]) for counts in (13, [50, 0, 0, 0], [0, 9, 41, 0])
    )
    assert drifted(domains.sample_target(13)[0] + 1.5 * domains.rng.normal(size=WIDTH))


def test_labelled_bursts_cause_no_false_rejections():
    def make_bursts(images):
        features, labels = (each.repeat(6, axis=0) for each in images)
        return features + 0.05 * domains.rng.normal(size=features.shape), labels

    domains = SyntheticDomains(drift=1.5, noise=2)
    labeled = domains.sample_target(15)
    fitted = fit(
        domains.make_dataset(
            labeled,
            concatenate_sets(make_bursts(labeled), rest := make_bursts(domains.sample_target(12))),
        )
    )
    assert decide(fitted, rest[0]).none.mean() <= 0.02


def test_strongly_shifted_class_is_not_rejected():
    def with_varied_class(images):
        features, labels = images
        return features + 3.2 * (labels == 0)[:, None] * domains.rng.normal(
            size=features.shape
        ), labels

    domains = SyntheticDomains(drift=0.2, noise=0.4)
    target = with_varied_class(domains.sample_target(60))
    fitted = fit(domains.make_dataset(with_varied_class(domains.sample_target(3)), target))
    assert decide(fitted, target[0]).none.mean() <= 0.02
