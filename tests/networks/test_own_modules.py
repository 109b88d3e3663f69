"""A custom `torch.nn.Module` as the backbone."""

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

import fewshift
from fewshift import InputError
from fewshift.features.loading import wrap_backbone
from tests.helpers import list_images
from tests.networks.backbones import build_backbone


class CustomNetwork(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Dropout(0.1))
        self.register_buffer("offset", torch.rand(6, 1, 1), persistent=False)
        self.classify = nn.Linear(24, 5)
        self.gain = gain

    def forward(self, x):
        x = nn.functional.max_pool2d(self.gain * self.layers(x) + self.offset, 23)
        return self.classify(x.view(x.size(0), -1))


MODULES = {
    "custom": (CustomNetwork, 24),
    "torchvision": (lambda: ResNet(BasicBlock, [1, 1, 1, 1]), 512),
    "timm": (lambda: timm.create_model("test_vit", img_size=48, depth=1), 64),
}


@pytest.mark.parametrize(
    ("kind", "mode"), [*((kind, "frozen") for kind in MODULES), ("custom", "finetune")]
)
def test_custom_module_is_not_mutated_and_survives_save_and_load(
    task, tmp_path, monkeypatch, kind, mode
):
    create_module, expected_width = MODULES[kind]
    module = create_module()
    initial_state = {name: value.clone() for name, value in module.state_dict().items()}
    model = fewshift.fit(**task | {"backbone": module, "mode": mode, "method": "mme", "steps": 5})
    assert model.encoder.description.width == expected_width
    assert module.training
    torch.testing.assert_close(module.state_dict(), initial_state, rtol=0, atol=0)

    model.save(tmp_path / "run")
    images = list_images(task["unlabeled"])[:9]  # a full batch and then a batch of one
    expected = model.predict_proba(images)
    monkeypatch.setenv("FEWSHIFT_CACHE", str(tmp_path / "empty"))
    loaded = fewshift.load(tmp_path / "run", precision="float32")
    np.testing.assert_allclose(loaded.predict_proba(images), expected, atol=1e-3)


def test_modules_with_different_code_have_different_descriptions():
    backbones = (
        build_backbone(backbone=CustomNetwork(gain), image_size=48) for gain in (1.0, 1.0, 2.0)
    )
    first, same, other = (
        wrap_backbone(backbone, pooled=False).description for backbone in backbones
    )
    assert first == same != other


def test_untraceable_module_is_rejected_before_training(task, backbone_passes):
    class DataDependentNetwork(CustomNetwork):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    with pytest.raises(InputError, match="cannot be saved"):
        fewshift.fit(**task | {"backbone": DataDependentNetwork(), "mode": "finetune"})
    assert backbone_passes == []


class Classifier(nn.Module):
    """A 32-dimensional feature extractor and a `head`. `format_output` builds the result."""

    def __init__(self, *head, format_output=lambda features, scores: scores):
        super().__init__()
        layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.features, self.head, self.format_output = (
            nn.Sequential(*layers),
            nn.Sequential(*head),
            format_output,
        )

    def forward(self, x):
        return self.format_output(features := self.features(x), self.head(features))


def create_classifier(format_output):
    return Classifier(nn.Linear(32, 3), format_output=format_output)


CLASSIFIERS = {
    "logits": Classifier(nn.Dropout(), nn.Linear(32, 3)),
    "softmax": Classifier(nn.Linear(32, 3), nn.Softmax(1)),
    "softmax over 100 classes": Classifier(nn.Linear(32, 100), nn.Softmax(1)),
    "log-softmax": Classifier(nn.Linear(32, 20), nn.LogSoftmax(1)),
    "one sigmoid": Classifier(nn.Linear(32, 1), nn.Sigmoid()),
    "single logit": Classifier(nn.Linear(32, 1), nn.Flatten(0)),
    "convolution": Classifier(nn.Unflatten(1, (32, 1, 1)), nn.Conv2d(32, 12, 1), nn.Flatten()),
    "with a temperature": create_classifier(lambda features, scores: scores / 2),
    "tuple": create_classifier(lambda features, scores: (scores.softmax(1), scores)),
    "dictionary": create_classifier(lambda features, scores: {"logits": scores}),
    "logits and embedding": create_classifier(
        lambda features, scores: {"logits": scores, "embedding": features}
    ),
    "no classifier": Classifier(format_output=lambda features, scores: [features]),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_backbone_outputs_classifier_input_features(kind):
    module, images = CLASSIFIERS[kind], torch.randn(2, 3, 16, 16)
    backbone = build_backbone(backbone=module, image_size=16)
    torch.testing.assert_close(backbone(images), module.features(images))


def test_both_heads_are_removed_from_distilled_transformer():
    module = timm.create_model("deit_tiny_distilled_patch16_224", num_classes=5, depth=1)
    assert build_backbone(backbone=module).width == 192


def test_module_without_feature_layer_is_rejected():
    module = nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Softmax(1))
    with pytest.raises(InputError, match="only 3 numbers for each image"):
        build_backbone(backbone=module, image_size=16)
