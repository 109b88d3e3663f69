"""Tests for `--mode finetune --last-blocks`, which caches the frozen layers' activations."""

import numpy as np
import pytest
import timm
import torch

import fewshift
from fewshift.networks.backbone import Backbone
from fewshift.networks.hardware import Hardware
from fewshift.options.presets import METHODS
from tests.helpers import TINY, have_same_weights, list_images, write_patterns, write_task

pytestmark = pytest.mark.usefixtures("shared_cache")

RESNET = TINY | {"image_size": 96}
DINOV2 = {"backbone": "vit_small_patch14_dinov2.lvd142m", "image_size": 56, "precision": "float32"}
# DINOv2's features for these images are nearly identical, so the paper's head_rate overshoots.
DINOV2["head_rate"] = 0.0005


@pytest.fixture
def options(tmp_path):
    training = {"mode": "finetune", "last_blocks": 1, "steps": 25, "batch_size": 8}
    return write_task(tmp_path, write_patterns) | training


# These cover each use of the activations: weak and strong views, perturbation and mixup.
DINOV2_METHODS = ("ape", "cdac", "decota")


@pytest.mark.parametrize(
    ("method", "backbone"),
    [pytest.param(method, RESNET, id=f"{method}-resnet") for method in METHODS]
    + [pytest.param(method, DINOV2, id=f"{method}-dinov2") for method in DINOV2_METHODS],
)
def test_method_learns_and_exported_model_matches_trained_model(method, backbone, options):
    model = fewshift.fit(**options | backbone, method=method)
    assert "sla_loss" in model.metrics["losses"][-1]
    images = list_images(options["unlabeled"])
    recomputed = list(model.predictions(images))
    correct = [
        prediction.label == image.parent.name
        for prediction, image in zip(recomputed, images, strict=True)
    ]
    assert np.mean(correct) >= 0.9
    confidences = (
        [prediction.confidence for prediction in predictions]
        for predictions in (model.unlabeled_predictions, recomputed)
    )
    np.testing.assert_allclose(*confidences, atol=0.01)


def test_only_last_block_weights_change(options):
    options["steps"] = 4
    initial_weights = fewshift.fit(**options | RESNET, backbone_rate=0, method="st").encoder.weights
    trained_weights = fewshift.fit(**options | RESNET, method="mme").encoder.weights
    changed = {
        name.split(".")[0]
        for name in trained_weights
        if (trained_weights[name] != initial_weights[name]).any()
    }
    assert changed == {"layer4"}


def test_second_run_reuses_cached_activations(options, monkeypatch):
    options["steps"] = 4
    fewshift.fit(**options | RESNET)
    batch_sizes, run_frozen_layers = [], Backbone.run_frozen_layers
    monkeypatch.setattr(
        Backbone,
        "run_frozen_layers",
        lambda *args: batch_sizes.append(len(args[1])) or run_frozen_layers(*args),
    )
    fewshift.fit(**options | RESNET, method="cdac")
    assert batch_sizes == [2]  # only the two probe images that determine the output shape


def test_disk_streaming_matches_in_memory_training(options, monkeypatch):
    options["steps"] = 10
    in_memory = fewshift.fit(**options | RESNET, sla=False)
    monkeypatch.setattr(Hardware, "get_memory_budget", lambda _: 0)
    assert have_same_weights(in_memory, fewshift.fit(**options | RESNET, sla=False))


def test_unsplittable_backbone_trains_only_last_blocks(options, tmp_path):
    torch.save(timm.create_model("test_convnext").state_dict(), file := tmp_path / "custom.pth")
    options |= TINY | {"backbone": file, "architecture": "test_convnext", "steps": 4}
    initial_weights = fewshift.fit(**options, backbone_rate=0).encoder.weights
    trained_weights = fewshift.fit(**options).encoder.weights
    changed = {
        name[:8]
        for name in trained_weights
        if (trained_weights[name] != initial_weights[name]).any()
    }
    assert changed == {"stages.3", "head.nor"}
