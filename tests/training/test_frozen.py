"""Tests for the feature centring that replaces BatchNorm in frozen mode."""

import numpy as np
import pytest

import fewshift
from fewshift.options.loading import load_settings
from fewshift.training.modes import FrozenMode
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import create_learner

CENTRES, DOMAIN_SHIFT = 4 * np.eye(8, dtype=np.float32)[:4], np.full(8, 3, np.float32)


def create_shifted_task(labeled, unlabeled):
    def sample_features(labels, shift):
        noise = np.random.default_rng(len(labels)).normal(0, 0.1, (len(labels), 8))
        return CENTRES[labels] + shift + noise, np.array(labels, np.int64)

    sets = {
        "source": sample_features([0, 1, 2, 3] * 10, 0),
        "labeled": sample_features(labeled, DOMAIN_SHIFT),
    }
    return EncodedDataset.from_arrays(
        list("abcd"), sets | {"unlabeled": (sample_features(unlabeled, DOMAIN_SHIFT)[0], None)}
    )


def get_views(task, role):
    images = FrozenMode(task.store, task.dataset, 0.5).create_image_set(
        task.dataset.get_images(role), role
    )
    indices = np.arange(len(images))
    return images.get_unaugmented(indices).numpy(), images.augment_weak(
        indices, np.random.default_rng(0)
    ).numpy()


def test_centring_aligns_domains_despite_target_class_imbalance():
    task = create_shifted_task([0, 0, 0, 0, 1, 2, 3], [0] * 100)
    source, target = get_views(task, "source")[0][0], get_views(task, "unlabeled")[0].mean(axis=0)
    np.testing.assert_allclose(target, source + DOMAIN_SHIFT * 0.5 / 4.5, atol=0.3)


def test_only_unlabeled_training_views_are_centred_on_set_mean():
    task = create_shifted_task([0, 1, 2, 3], [0] * 100)
    unaugmented, weak = get_views(task, "unlabeled")
    assert np.abs(weak.mean(axis=0)).max() < 0.2 < 2 < np.abs(unaugmented.mean(axis=0)).max()
    np.testing.assert_array_equal(*get_views(task, "labeled"))


def test_saved_head_accepts_uncentred_target_features():
    task = create_shifted_task([0, 1, 2, 3], [0, 1, 2, 3] * 10)
    learner = create_learner(load_settings({"source": ".", "method": "st", "steps": 40}).learner)
    fitted = learner.fit(task, ground_truth=[0, 1, 2, 3] * 10)
    predictions = fitted.head.compute_logits(task.get_features("unlabeled")).argmax(axis=1)
    assert predictions.tolist() == [0, 1, 2, 3] * 10


@pytest.mark.parametrize(
    ("options", "expect_warning"),
    [({"method": "dann"}, True), ({}, False), ({"method": "dann", "mode": "finetune"}, False)],
)
def test_method_ineffective_on_frozen_features_logs_warning(
    options, expect_warning, loop_task, caplog
):
    fewshift.fit(**loop_task | options | {"steps": 2})
    assert ("--last-blocks" in caplog.text) == expect_warning
