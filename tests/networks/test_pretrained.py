"""timm models as backbones: preprocessing, weight loading and finetuning defaults."""

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import fewshift
from fewshift import InputError
from fewshift.networks.engine import TorchEngine
from fewshift.options.settings import format_fit_command
from tests.helpers import TINY_BACKBONE
from tests.networks.backbones import build_backbone


def test_preprocessing_defaults_come_from_backbone_config():
    tiny, default = build_backbone(backbone=TINY_BACKBONE), build_backbone()
    assert (tiny.preprocessing.size, tiny.preprocessing.mean, tiny.width) == (
        (160, 160),
        (0.5,) * 3,
        96,
    )
    assert (default.preprocessing.size, default.preprocessing.mean[0], default.width) == (
        (224, 224),
        0.485,
        384,
    )


def test_cached_weights_match_timm_weights(monkeypatch):
    actual = build_backbone(backbone=TINY_BACKBONE).module
    # The weights are cached now, so timm's own loader needs no request to the Hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    expected = timm.create_model(TINY_BACKBONE, pretrained=True, num_classes=0)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet34.tv_in1"}, "Did you mean 'resnet34.tv_in1k'"),
        ({"backbone": "hf-hub:someone/something"}, "timm has no model"),
        ({"image_size": 100}, "multiple of this backbone's patch size, 14"),
        ({"backbone": "missing.safetensors", "architecture": "resnet18"}, "missing.safetensors"),
        ({"backbone": nn.Conv2d(3, 4, 3)}, "one vector"),
        ({"backbone": nn.Conv2d(1, 4, 3)}, "gives no features"),
    ],
)
def test_invalid_backbone_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        build_backbone(**options)


@pytest.mark.parametrize(
    ("options", "expected_rate"),
    [({}, 1e-4), ({"preset": "office31"}, 1e-4), ({"backbone_rate": 1e-3}, 1e-3)],
)
def test_transformer_finetuning_uses_lower_rate_and_freezes_patch_embedding(
    task, tmp_path, options, expected_rate
):
    module = timm.create_model("test_vit", img_size=48, num_classes=0)
    save_file(module.state_dict(), file := tmp_path / "custom.safetensors")
    short_run_options = {
        "backbone": file,
        "architecture": "test_vit",
        "mode": "finetune",
        "steps": 2,
        "warmup": 1,
        "batch_size": 4,
    }
    model = fewshift.fit(**task | short_run_options | options)
    assert model.settings["backbone_rate"] == expected_rate
    assert f"--backbone-rate {expected_rate} " in format_fit_command(model.settings)
    finetuned = model.encoder.engine.backbone.module
    assert torch.equal(finetuned.patch_embed.proj.weight, module.patch_embed.proj.weight)
    assert not torch.equal(finetuned.blocks[0].mlp.fc1.weight, module.blocks[0].mlp.fc1.weight)


def test_convolutional_backbone_uses_paper_learning_rate(task):
    model = fewshift.fit(**task | {"mode": "finetune", "steps": 1, "batch_size": 4})
    assert model.settings["backbone_rate"] == 0.001


@pytest.mark.parametrize(("pool", "expected_token_count"), [("token", 1), ("avg", 103)])
def test_skipping_unused_tokens_preserves_features(pool, expected_token_count):
    module = timm.create_model("test_vit", global_pool=pool, reg_tokens=2)
    backbone, token_counts = build_backbone(backbone=module), []
    last_mlp = backbone.module.blocks[-1].mlp
    last_mlp.register_forward_pre_hook(lambda _, x: token_counts.append(x[0].shape[1]))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 160, 160, 3), np.uint8)
    actual = TorchEngine(backbone, ()).run(pixels)
    expected = backbone(torch.tensor(backbone.preprocessing.normalize(pixels)))
    torch.testing.assert_close(torch.tensor(actual), expected, atol=1e-4, rtol=1e-4)
    assert token_counts == [expected_token_count, 103]
