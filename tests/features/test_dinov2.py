"""DINOv2's safetensors, read without PyTorch, compared with timm."""

import numpy as np
import pytest
import timm
import torch
from safetensors.numpy import save_file
from timm.layers import resample_abs_pos_embed

from fewshift import InputError, check
from fewshift.features.dinov2 import read_dinov2
from fewshift.features.loading import wrap_backbone
from fewshift.features.position_embedding import resize_position_embedding
from fewshift.options.encoder import EncoderOptions
from fewshift.options.loading import load_settings
from tests.networks.backbones import build_backbone

REGISTER_MODEL = "vit_small_patch14_reg4_dinov2"


@pytest.mark.parametrize("grid", [(16, 16), (4, 7), (37, 37), (37, 16), (48, 32), (1, 1)])
@pytest.mark.parametrize("prefix_count", [0, 1])
def test_position_embedding_is_resized_as_in_timm(grid, prefix_count):
    embedding = np.random.default_rng(0).standard_normal((1, prefix_count + 37**2, 8), np.float32)
    expected = resample_abs_pos_embed(torch.tensor(embedding), grid, num_prefix_tokens=prefix_count)
    np.testing.assert_allclose(resize_position_embedding(embedding, grid), expected, atol=1e-5)


def test_default_backbone_equals_timm():
    description, weights = read_dinov2(load_settings({"source": "s"}).encoder)
    expected = wrap_backbone(build_backbone(), pooled=True)
    assert weights.keys() == expected.weights.keys()
    for name, array in weights.items():
        np.testing.assert_allclose(array, expected.weights[name], atol=1e-6, err_msg=name)
    excluded = {"engine", "weights_digest"}  # PyTorch's rounding depends on its build
    actual_fields = description.model_dump(exclude=excluded)
    assert actual_fields == expected.description.model_dump(exclude=excluded)
    # The digest of the weights that timm loads on x86, under which users have cached features.
    assert description.weights_digest.startswith("e1cb768f57cb722914d9fe10a3907449")


def test_weights_file_is_read_only_in_timm_layout(tmp_path):
    with torch.device("meta"):
        state = timm.create_model(REGISTER_MODEL, img_size=56).state_dict()
    arrays = {name: np.ones(value.shape, np.float32) for name, value in state.items()}
    file = tmp_path / "weights.safetensors"
    options = EncoderOptions(backbone=file, architecture=REGISTER_MODEL, image_size="28x42")
    save_file(arrays, file)
    np.testing.assert_allclose(read_dinov2(options)[1]["pos_embed"], np.ones((1, 6, 384)), 1e-6)
    save_file({"module.cls_token": arrays["cls_token"]}, file)
    assert read_dinov2(options) is None
    file.write_bytes(b"truncated")
    with pytest.raises(InputError, match=r"weights\.safetensors cannot be read as weights"):
        read_dinov2(options)


def test_check_times_dinov2_without_download_or_timm(task, monkeypatch, private_cache):
    monkeypatch.delattr("fewshift.features.dinov2._download_weights")
    monkeypatch.delattr("fewshift.networks.pretrained.make_backbone")
    options = {"backbone": REGISTER_MODEL, "image_size": 28, "device": "cpu"}
    assert check(**task | options)["first_fit_seconds"] is not None
    assert not list(private_cache.rglob("graph-*"))


def test_image_size_must_be_a_multiple_of_the_patch_size():
    with pytest.raises(InputError, match="--image-size 100x100 must be a multiple"):
        read_dinov2(EncoderOptions(backbone=REGISTER_MODEL, image_size=100))
