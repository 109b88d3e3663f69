from dataclasses import replace

import numpy as np
import pytest

from fewshift.data.rows import CONFIRMED
from fewshift.evaluation.estimate import estimate_accuracy, fit_logit_scale
from fewshift.solvers.constants import Constants
from fewshift.solvers.neighbours import compute_group_weights
from fewshift.utils.arrays import softmax
from tests.solvers.synthetic import (
    SyntheticDomains,
    compute_accuracy,
    concatenate_sets,
    decide,
    fit,
)


def sample_calibrated_logits(seed, count=4000):
    """Logits, and labels drawn from the very probabilities that they state."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal((count, 5), np.float32)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def estimate_from_rows(logits, actual, rows):
    is_correct, confidence = (logits.argmax(axis=1) == actual)[rows], softmax(logits).max(axis=1)
    weights = compute_group_weights(rows)
    return estimate_accuracy(
        confidence, confidence[rows], is_correct, weights, Constants()
    ).to_dict()


@pytest.mark.parametrize("overconfidence", [1, 4])
def test_interval_covers_accuracy_despite_overconfidence(overconfidence):
    held = 0
    for seed in range(200):
        logits, actual = sample_calibrated_logits(seed)
        estimate = estimate_from_rows(overconfidence * logits, actual, np.arange(40))
        held += estimate["low"] <= np.mean(logits.argmax(axis=1) == actual) <= estimate["high"]
    assert held >= 170


def test_interval_of_an_accurate_model_allows_for_easier_and_harder_groups():
    """The labelled groups score 98%, and each new group has an error rate of its own."""
    confidence = np.full(1000, 0.98, np.float32)
    is_correct = np.arange(1000) >= 20
    interval = estimate_accuracy(confidence, confidence, is_correct, np.ones(1000), Constants())
    assert interval.value == pytest.approx(0.98, abs=0.005)
    assert 0.85 < interval.low < 0.92
    assert interval.high == 1


def test_labelling_the_hardest_images_does_not_bias_the_estimate():
    logits, actual = sample_calibrated_logits(0)
    is_correct, hardest = (
        logits.argmax(axis=1) == actual,
        softmax(logits).max(axis=1).argsort()[:500],
    )
    assert is_correct[hardest].mean() < is_correct.mean() - 0.25
    assert estimate_from_rows(logits, actual, hardest)["value"] == pytest.approx(
        is_correct.mean(), abs=0.05
    )


def test_the_interval_holds_when_the_model_misjudges_only_the_hard_images_that_were_labelled():
    held = 0
    for seed in range(100):
        logits, actual = sample_calibrated_logits(seed)
        hard = softmax(logits).max(axis=1).argsort()[:1000]
        actual[hard[::3]] = logits[hard[::3]].argmin(axis=1)
        estimate = estimate_from_rows(logits, actual, hard[::10])
        held += estimate["low"] <= np.mean(logits.argmax(axis=1) == actual) <= estimate["high"]
    assert held >= 90


def test_copies_of_a_labelled_image_do_not_narrow_the_interval():
    (logits, actual), rows = sample_calibrated_logits(0), np.arange(20)
    once, often = (estimate_from_rows(logits, actual, each) for each in (rows, np.tile(rows, 8)))
    assert often == pytest.approx(once)


def test_logit_scale_corrects_overconfidence():
    logits, actual = sample_calibrated_logits(0)
    scale = fit_logit_scale(2 * logits, np.mean(logits.argmax(axis=1) == actual))
    assert scale == pytest.approx(0.5, abs=0.05)


def test_memorised_labels_do_not_raise_the_estimate():
    domains = SyntheticDomains()
    features, labels = domains.sample_target(15)
    data = domains.make_dataset(
        (features, domains.rng.permutation(labels)), domains.sample_target(80)
    )
    estimate = fit(data, assess=True).results.to_dict()["estimates"]["model"]
    assert estimate["value"] < 0.5
    assert estimate["balanced_accuracy"] < 0.4


def test_old_predictions_do_not_leak_labels_into_the_estimate():
    domains = SyntheticDomains(noise=1000)
    labeled = domains.sample_target(15)
    data = domains.make_dataset(labeled, domains.sample_target(10))
    old = {e.image.digest: e.label for e in data.dataset.sets["labeled"]}
    with_old = replace(data, dataset=replace(data.dataset, old_labels=old), _cache={})
    expected, actual = (fit(d, assess=True).results.estimate for d in (data, with_old))
    assert actual.confusion == expected.confusion


def test_a_model_of_noise_is_not_confident():
    domains = SyntheticDomains(noise=1000)
    fitted = fit(
        domains.make_dataset(domains.sample_target(0), target := domains.sample_target(50)),
        assess=True,
    )
    assert decide(fitted, target[0]).get_confidence().mean() < 0.4


def test_many_labels_and_one_unlabelled_image_give_the_accuracy_on_new_ones():
    domains = SyntheticDomains(noise=5)
    fitted = fit(
        domains.make_dataset(domains.sample_target(70), domains.sample_target([1, 0, 0, 0])),
        assess=True,
    )
    estimate, actual = (
        fitted.results.to_dict()["estimates"]["model"],
        compute_accuracy(fitted, domains.sample_target(500)),
    )
    assert estimate["low"] < actual < estimate["high"] < 0.95


def test_a_scene_that_fills_half_of_the_target_counts_for_half():
    errors = []
    for seed in range(6):
        domains = SyntheticDomains(seed=seed, noise=7)
        scene, label = domains.sample_target([1, 0, 0, 0])
        stills = scene + 0.05 * domains.rng.normal(size=(240, scene.shape[1])), label.repeat(240)
        labeled = concatenate_sets(domains.sample_target(10), tuple(each[:40] for each in stills))
        target = concatenate_sets(domains.sample_target(50), tuple(each[40:] for each in stills))
        fitted = fit(domains.make_dataset(labeled, target), assess=True)
        errors.append(
            fitted.results.to_dict()["estimates"]["model"]["value"]
            - compute_accuracy(fitted, target)
        )
    assert np.abs(errors).mean() < 0.07


def test_insufficient_labels_give_a_reason_and_no_estimate():
    def get_missing_labels(data):
        record = fit(data, assess=True).results.to_dict()
        assert "estimates" not in record
        return record["labels_lacking"]

    domains = SyntheticDomains()
    target = domains.sample_target(40)
    assert set(
        get_missing_labels(domains.make_dataset(domains.sample_target([50, 0, 0, 0]), target))[
            "of_classes"
        ]
    ) == set("bcd")
    assert get_missing_labels(
        domains.make_dataset(domains.sample_target(5), target, skipped=frozenset("123456789"))
    ) == {"skipped": 9}
    guessed = domains.make_dataset(domains.sample_target(0), target)
    labels = {e.image.digest: int(k) for e, k in zip(guessed.target, target[1][:60], strict=False)}
    assert (
        len(
            get_missing_labels(guessed.set_labels({k: (v, CONFIRMED) for k, v in labels.items()}))[
                "of_classes"
            ]
        )
        == 4
    )
    domains.source = domains.sample_target(0)
    assert get_missing_labels(domains.make_dataset(domains.sample_target(1), target)) == {
        "second_of_classes": list("abcd")
    }


@pytest.mark.parametrize("seed", range(3))
def test_wrong_label_is_the_first_suspect(seed):
    domains = SyntheticDomains(seed=seed)
    features, labels = domains.sample_target(3)
    planted = np.r_[(labels[:1] + 1) % 4, labels[1:]]
    data = domains.make_dataset((features, planted), domains.sample_target(60))
    first = fit(data, assess=True).results.to_dict()["doubtful_labels"][0]
    assert (first["path"], first["looks_like"]) == (data.target[0].image.name, "abcd"[labels[0]])


def test_unreviewed_predictions_meet_min_precision():
    kept, answered = [], []
    for seed in range(10):
        domains = SyntheticDomains(seed=seed, noise=4.5)
        data = domains.make_dataset(domains.sample_target(40), domains.sample_target(60))
        features, actual = domains.sample_target(300)
        decisions = decide(fit(data, assess=True, min_precision=0.9), features)
        is_correct = (decisions.get_labels() == actual)[~decisions.review]
        kept.append(not len(is_correct) or is_correct.mean() >= 0.9)
        answered.append(len(is_correct) / len(actual))
    assert sum(kept) >= 9
    assert 0.3 < np.mean(answered) < 0.9


def test_too_few_labels_send_all_to_review_and_say_how_many_are_needed():
    domains = SyntheticDomains()
    fitted = fit(
        domains.make_dataset(domains.sample_target(2), target := domains.sample_target(60)),
        True,
        min_precision=0.99,
    )
    assert decide(fitted, target[0]).review.all()
    assert (
        fitted.results.to_dict()["review"]["more_labels_needed"] > 260
    )  # what a flawless sample takes
