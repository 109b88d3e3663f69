"""DINOv2 in the ONNX Runtime and PyTorch engines, compared with timm."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch

import fewshift
from fewshift.data.images import scan_images
from fewshift.features.loading import build_encoder, open_saved_encoder, wrap_backbone
from fewshift.features.onnx_engine import OnnxEngine, generate_probe_images
from fewshift.networks.backbone import Backbone
from fewshift.options.encoder import EncoderOptions
from fewshift.utils.arrays import normalize_rows
from tests.helpers import list_images
from tests.networks.backbones import CPU, build_backbone


@pytest.fixture(scope="module")
def dinov2():
    return build_backbone(image_size="70x98")


def create_onnx_encoder(backbone, precision):
    torch_encoder = wrap_backbone(backbone, pooled=True)
    encoder = open_saved_encoder(torch_encoder.description, torch_encoder.weights, "cpu", precision)
    assert isinstance(encoder.engine, OnnxEngine)
    return encoder


@torch.no_grad()
def compute_timm_features(backbone, pixels, blocks):
    """Return the class token, and the patch token mean and standard deviation for `blocks`."""
    images = torch.tensor(backbone.preprocessing.normalize(pixels))
    block_outputs = backbone.module.get_intermediate_layers(
        images, [block - 1 for block in blocks], norm=True
    )
    statistics = [
        statistic
        for tokens in block_outputs
        for statistic in (tokens.mean(1), tokens.std(1, correction=0))
    ]
    return torch.cat([backbone.module(images), *statistics], dim=1).numpy()


def test_both_engines_match_timm_in_float32(dinov2):
    pixels = generate_probe_images(dinov2.preprocessing.size, 3)
    expected = compute_timm_features(dinov2, pixels, blocks=(9, 11))
    for encoder in (create_onnx_encoder(dinov2, "float32"), wrap_backbone(dinov2, pooled=True)):
        np.testing.assert_allclose(encoder.engine.run(pixels), expected, atol=1e-3)


def test_concurrent_calls_of_the_pytorch_engine_are_independent(dinov2):
    engine = wrap_backbone(dinov2, pooled=True).engine
    batches = generate_probe_images(dinov2.preprocessing.size, 4)[:, None]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(engine.run, batches))
    np.testing.assert_allclose(actual, list(map(engine.run, batches)), atol=1e-4)


def test_both_engines_match_timm_with_register_tokens(dinov2):
    name, size = "vit_small_patch14_reg4_dinov2", list(dinov2.preprocessing.size)
    module = timm.create_model(name, img_size=size, depth=5)
    for parameter in module.parameters():  # the blocks are near-identity at initialization
        parameter.data += 0.05 * torch.randn_like(parameter)
    backbone = Backbone(module, {"timm": name, "image_size": size}, dinov2.preprocessing, CPU)
    pixels = generate_probe_images(dinov2.preprocessing.size, 2)
    expected = compute_timm_features(backbone, pixels, blocks=(3, 4))
    for encoder in (create_onnx_encoder(backbone, "float32"), wrap_backbone(backbone, pooled=True)):
        np.testing.assert_allclose(encoder.engine.run(pixels), expected, atol=1e-3)


def test_int8_approximates_float32_and_is_independent_of_batching(dinov2, tiny_run):
    encoder, paths = (
        create_onnx_encoder(dinov2, "int8"),
        list(map(str, list_images(tiny_run.labeled))),
    )
    batched = encoder.get_features(scan_images(paths), store=False)
    unbatched = [encoder.get_features(scan_images([path]), store=True)[0] for path in paths]
    cached = encoder.get_features(scan_images(paths[::-1]), store=False)[::-1]
    np.testing.assert_array_equal(batched, unbatched)
    np.testing.assert_array_equal(batched, cached)
    reference = create_onnx_encoder(dinov2, "float32").get_features(scan_images(paths), store=False)
    similarities = (normalize_rows(reference[:, :384]) * normalize_rows(batched[:, :384])).sum(
        axis=1
    )
    assert 0.975 < similarities.mean() < 0.99999


def test_int8_is_not_selected_when_quantization_error_is_high(dinov2, tmp_path):
    def get_selected_precision(state):
        torch.save(state, file := tmp_path / "custom.pt")
        options = {"architecture": "vit_small_patch14_dinov2", "image_size": "70x98"}
        return build_encoder(
            EncoderOptions(backbone=file, device="cpu", **options)
        ).description.precision

    state = {name: value.clone() for name, value in dinov2.module.state_dict().items()}
    assert get_selected_precision(state) == "int8"
    # Add an outlier that saturates the int8 range, and cancel it in fc1 to keep the function.
    for block in range(1, 12):
        state[f"blocks.{block}.norm2.bias"][0] += 2000
        state[f"blocks.{block}.mlp.fc1.bias"] -= (
            2000 * state[f"blocks.{block}.mlp.fc1.weight"][:, 0]
        )
    assert get_selected_precision(state) != "int8"


def test_int8_model_predicts_same_labels_in_all_precisions(default_run):
    assert fewshift.load(default_run.out, "cpu").encoder.description.precision == "int8"
    images = list_images(default_run.labeled)
    for precision in ("int8", "float32", "bfloat16"):
        model = fewshift.load(default_run.out, "cpu", precision)
        assert model.predict(images) == [path.parent.name for path in images]
