import numpy as np
import pytest
import timm
import torch

from fewshift.networks.layer_split import get_trainable_layers

SMALL_TRANSFORMER = {"depth": 4, "embed_dim": 96, "num_heads": 3}
DINOV2_OPTIONS = {"img_size": 56, "init_values": 0.5} | SMALL_TRANSFORMER
SPLITTABLE_MODELS = {
    "test_resnet": {"zero_init_last": False},
    "vit_small_patch14_dinov2": DINOV2_OPTIONS,
    "vit_small_patch14_reg4_dinov2": DINOV2_OPTIONS,
    "vit_base_patch32_clip_224": {"img_size": 64} | SMALL_TRANSFORMER,
}


def create_network_and_images(name, **options):
    torch.manual_seed(0)
    network = (
        timm.create_model(name, num_classes=0, **SPLITTABLE_MODELS.get(name, {}) | options)
        .double()
        .eval()
    )
    for (
        parameter
    ) in network.parameters():  # zero-initialized biases would mask an omitted bias term
        parameter.data += 0.02 * torch.randn_like(parameter)
    image_size = SPLITTABLE_MODELS.get(name, {}).get("img_size", 64)
    return network, torch.randn(3, 3, image_size, image_size, dtype=torch.float64)


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("name", SPLITTABLE_MODELS)
def test_split_network_matches_full_network_outputs_and_gradients(name, blocks):
    network, images = create_network_and_images(name)
    trainable_layers = get_trainable_layers(network, blocks)
    outputs = [
        network(images),
        trainable_layers(trainable_layers.run_frozen_layers(network, images)),
    ]
    torch.testing.assert_close(*outputs)
    weights = list(trainable_layers.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(output.sin().sum(), weights) for output in outputs)
    )


@pytest.mark.parametrize(
    ("name", "options", "blocks"),
    [
        ("test_convnext", {}, 1),
        ("test_resnet", {}, 4),
        ("vit_small_patch14_dinov2", {}, 4),
        ("vit_small_patch14_dinov2", {"global_pool": "avg"}, 1),
        ("vit_small_patch14_dinov2", {"qk_norm": True}, 1),
    ],
)
def test_unsupported_split_returns_none(name, options, blocks):
    assert get_trainable_layers(create_network_and_images(name, **options)[0], blocks) is None


def test_weak_augmentation_keeps_prefix_tokens_and_samples_patches():
    trainable_layers = get_trainable_layers(
        create_network_and_images("vit_small_patch14_reg4_dinov2")[0], 1
    )
    tokens = torch.arange(21.0)[:, None].expand(200, 21, 2)
    views = trainable_layers.augment_weak(tokens, np.random.default_rng(0))[..., 0]
    assert (views[:, :5] == torch.arange(5)).all()
    assert all(len(set(view)) == len(view) < 21 for view in views.tolist())
    assert set(views.flatten().tolist()) == set(range(21))


def test_feature_map_augmentation_applies_random_crop_and_channel_dropout():
    trainable_layers, rng = (
        get_trainable_layers(create_network_and_images("test_resnet")[0], 1),
        np.random.default_rng(0),
    )
    feature_maps = torch.arange(1.0, 50).view(1, 7, 7, 1).expand(100, 7, 7, 50)
    weak, strong = (
        trainable_layers.augment_weak(feature_maps, rng),
        trainable_layers.augment_strong(feature_maps, rng),
    )
    assert weak.shape == strong.shape == (100, 6, 6, 50)
    assert set(weak[:, 0, 0, 0].tolist()) == {1, 2, 8, 9}
    dropped_mask = (strong == 0).flatten(1, 2)
    assert torch.equal(dropped_mask.all(dim=1), dropped_mask.any(dim=1))
    assert 0.15 < dropped_mask.float().mean() < 0.25
