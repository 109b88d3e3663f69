"""One model per major timm family, with random weights and reduced depth for speed."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.layers import QuickGELU

from fewshift import InputError
from fewshift.networks import pretrained
from fewshift.networks.backbone import Backbone
from fewshift.networks.engine import TorchEngine
from tests.networks.backbones import CPU, build_backbone

ONE_BLOCK = {"depth": 1}
FAMILIES = {
    "lambda_resnet26t": {},
    "convnext_atto": {},
    "mobilenetv3_small_050": {},
    "regnety_002": {},
    "edgenext_xx_small": {},
    "efficientvit_m0": {},
    "levit_128s": {"depth": (1, 1, 1)},
    "swin_tiny_patch4_window7_224": {"depths": (1, 1), "num_heads": (3, 6)},
    "resmlp_12_224": {},
    "cait_xxs24_224": ONE_BLOCK,
    "eva02_tiny_patch14_224": ONE_BLOCK,
    "beit_base_patch16_224": ONE_BLOCK,
    "deit_tiny_distilled_patch16_224": ONE_BLOCK,
    "vit_small_patch16_dinov3": ONE_BLOCK,
    "vit_so400m_patch14_siglip_384": ONE_BLOCK | {"embed_dim": 64, "num_heads": 1},
}


@pytest.fixture
def classifier(name, tmp_path, monkeypatch):
    """A classifier saved to `custom.safetensors`, which also mocks the pretrained weights."""
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **FAMILIES[name]))
    monkeypatch.setattr(
        pretrained, "find_cached_weights", lambda _: str(tmp_path / "custom.safetensors")
    )
    module = timm.create_model(name).eval()
    save_file(module.state_dict(), tmp_path / "custom.safetensors")
    return module


@pytest.mark.parametrize("name", FAMILIES)
def test_features_match_timm_after_loading_and_rebuilding(name, classifier, tmp_path):
    backbone = build_backbone(backbone=tmp_path / "custom.safetensors", architecture=name)
    pixels = np.random.default_rng(0).integers(
        0, 256, (1, *backbone.preprocessing.size, 3), np.uint8
    )
    with torch.no_grad():
        tokens = classifier.forward_features(torch.tensor(backbone.preprocessing.normalize(pixels)))
        expected = classifier.forward_head(tokens, pre_logits=True).numpy()
    for candidate in (
        backbone,
        Backbone.from_description(*backbone.to_description(), backbone.preprocessing, CPU),
    ):
        features = TorchEngine(candidate, ()).run(pixels)
        np.testing.assert_allclose(features, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("from_file", [True, False])
@pytest.mark.parametrize(
    "name", [n for n in FAMILIES if n.startswith(("cait", "eva", "beit", "deit"))]
)
def test_transformer_supports_non_default_image_size(name, classifier, tmp_path, from_file):
    file_options = {"backbone": tmp_path / "custom.safetensors", "architecture": name}
    backbone = build_backbone(**file_options if from_file else {"backbone": name}, image_size=112)
    assert (backbone.preprocessing.size, backbone.width) == ((112, 112), classifier.num_features)
    assert torch.equal(backbone.module.cls_token, classifier.cls_token)


@pytest.mark.parametrize("name", ["resmlp_12_224"])
def test_fixed_size_weights_error_reports_required_image_size(name, classifier):
    with pytest.raises(InputError, match="fit only --image-size 224x224"):
        build_backbone(backbone=name, image_size=112)


@pytest.mark.parametrize(("tag", "uses_quick_gelu"), [("openai", True), ("laion2b", False)])
def test_clip_activation_matches_pretrained_tag(monkeypatch, tag, uses_quick_gelu):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1))
    backbone = build_backbone(backbone=f"vit_base_patch32_clip_224.{tag}", with_weights=False)
    assert isinstance(backbone.module.blocks[0].mlp.act, QuickGELU) == uses_quick_gelu
