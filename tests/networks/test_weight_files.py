from argparse import Namespace
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from fewshift import InputError
from tests.networks.backbones import build_backbone


def test_custom_weights_load_without_classifier(tmp_path):
    reference = torchvision.models.resnet18(num_classes=7).eval()
    save_file(
        {f"module.{k}": v for k, v in reference.state_dict().items()},
        tmp_path / "custom.safetensors",
    )
    backbone = build_backbone(backbone=tmp_path / "custom.safetensors", architecture="resnet18")
    reference.fc, images = nn.Identity(), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(backbone(images), reference(images), atol=1e-4, rtol=1e-4)


def test_custom_vit_weights_support_non_default_image_size(tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), file := tmp_path / "custom.safetensors")
    assert build_backbone(backbone=file, architecture="test_vit", image_size="64x96").width == 64


@pytest.mark.parametrize(
    ("mutate_weights", "message"),
    [
        (lambda weights: weights.pop("bn1.weight"), "missing: bn1.weight"),
        (lambda weights: weights.update(extra=torch.ones(1)), "unexpected: extra"),
        (lambda weights: weights.update({"bn1.bias": torch.ones(1)}), "of another shape: bn1.bias"),
    ],
)
def test_mismatched_weights_raise_input_error(tmp_path, mutate_weights, message):
    mutate_weights(weights := timm.create_model("test_resnet").state_dict())
    save_file(weights, tmp_path / "custom.safetensors")
    with pytest.raises(InputError, match=message):
        build_backbone(backbone=tmp_path / "custom.safetensors", architecture="test_resnet")


def add_key_prefix(prefix, state):
    return {prefix + name: value for name, value in state.items()}


CHECKPOINTS = {
    "plain.pt": lambda state: state,
    "parallel.pth": lambda state: add_key_prefix("module.", state),
    "compiled.bin": lambda state: add_key_prefix("_orig_mod.module.", state),
    "script.pth.tar": lambda state: {"epoch": 3, "args": Namespace(lr=1), "model": state},
    "lightning.ckpt": lambda state: {
        "state_dict": add_key_prefix("model.", state) | {"loss.weight": torch.ones(3)},
        "optimizer_states": [{}],
    },
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_common_checkpoint_formats_load(tmp_path, name):
    reference = timm.create_model("test_resnet", num_classes=3)
    torch.save(CHECKPOINTS[name](reference.state_dict()), tmp_path / name)
    loaded = build_backbone(backbone=tmp_path / name, architecture="test_resnet").module
    reference.reset_classifier(0)
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_checkpoint_with_pickled_code_is_rejected_without_execution(tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model": FileCreatingPayload()}, tmp_path / "custom.pt")
    with pytest.raises(InputError, match=r"could run code. Save only its state_dict\(\)"):
        build_backbone(backbone=tmp_path / "custom.pt", architecture="test_resnet")
    assert not (tmp_path / "ran").exists()


def test_checkpoint_with_two_networks_is_rejected(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    torch.save(
        add_key_prefix("student.", state) | add_key_prefix("ema.", state), tmp_path / "custom.pt"
    )
    with pytest.raises(InputError, match="holds several networks: student"):
        build_backbone(backbone=tmp_path / "custom.pt", architecture="test_resnet")


def test_grayscale_weights_give_same_features_on_rgb_input(tmp_path):
    reference, grayscale_images = (
        timm.create_model("test_resnet", in_chans=1, num_classes=0),
        torch.randn(2, 1, 48, 48),
    )
    save_file(reference.state_dict(), tmp_path / "custom.safetensors")
    backbone = build_backbone(backbone=tmp_path / "custom.safetensors", architecture="test_resnet")
    torch.testing.assert_close(
        backbone(grayscale_images.expand(-1, 3, -1, -1)), reference.eval()(grayscale_images)
    )
