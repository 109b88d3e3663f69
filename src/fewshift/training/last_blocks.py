"""Finetune mode with `--last-blocks`: train on the cached activations of the frozen layers."""

import copy
import math
from collections.abc import Sequence
from functools import partial

import torch
from numpy.random import Generator
from torch import Tensor, nn

from fewshift.data.images import InputImage
from fewshift.features.cached_pass import CachedPass
from fewshift.features.loading import wrap_backbone
from fewshift.features.onnx_engine import generate_probe_images
from fewshift.features.store import FeatureSource
from fewshift.networks.backbone import Backbone, BackboneEnsemble
from fewshift.networks.hardware import Hardware
from fewshift.networks.image_sets import ImageSet, Indices
from fewshift.networks.layer_split import TrainableLayers, get_trainable_layers
from fewshift.networks.network import Network
from fewshift.networks.stored_rows import StoredRows
from fewshift.options.inputs import Role
from fewshift.options.presets import BACKBONE_LEARNING_RATE, TRANSFORMER_LEARNING_RATE
from fewshift.training.modes import extract_features
from fewshift.utils.arrays import Floats


class ActivationSet:
    """The output of the frozen layers for a set of images, multiplied by `scale`."""

    def __init__(
        self,
        images: Sequence[InputImage],
        activation_pass: CachedPass,
        trainable_layers: TrainableLayers,
        hardware: Hardware,
        scale: float = 1,
    ) -> None:
        self.inference_batch_size = hardware.inference_batch * max(
            1, 2**17 // math.prod(activation_pass.shape)
        )
        self._rows = StoredRows(
            images, partial(activation_pass.compute_outputs, store=True), hardware
        )
        self._image_count = len(images)
        self._trainable_layers = trainable_layers
        self._scale = scale

    def __len__(self) -> int:
        return self._image_count

    def get_unaugmented(self, indices: Indices) -> Tensor:
        return self._rows[indices].float().mul_(self._scale)

    def augment_weak(self, indices: Indices, rng: Generator) -> Tensor:
        return (
            self._trainable_layers.augment_weak(self._rows[indices], rng).float().mul_(self._scale)
        )

    def augment_strong(self, indices: Indices, rng: Generator) -> Tensor:
        return (
            self._trainable_layers.augment_strong(self._rows[indices], rng)
            .float()
            .mul_(self._scale)
        )


class _TrainableLayersBackbone(nn.Module):
    def __init__(self, trainable_layers: TrainableLayers, hardware: Hardware, scale: float) -> None:
        super().__init__()
        # The attribute name `tail` is part of the tensor names in checkpoints.
        self.tail, self._hardware, self._scale = trainable_layers, hardware, scale

    def forward(self, batch: Tensor) -> Tensor:
        with self._hardware.autocast():
            features: Tensor = self.tail(batch / self._scale)
        return features.float()


class LastBlocksMode:
    """The mode for `--last-blocks`. It also implements `ImageStore`."""

    inference_images_per_step = 48
    is_data_parallel = runs_backbone = True
    extra_widths: tuple[int, ...] = ()

    def __init__(self, backbone: Backbone, trainable_layers: TrainableLayers) -> None:
        self.encoder = wrap_backbone(backbone, pooled=False)
        self.hardware = backbone.hardware
        self.width, self.device = backbone.width, self.encoder.device
        self.default_backbone_rate = (
            TRANSFORMER_LEARNING_RATE if backbone.patch_embedding else BACKBONE_LEARNING_RATE
        )
        self._backbone, self._trainable_layers = backbone, trainable_layers
        self._activation_pass, sample_activations = self.encoder.open_activation_pass(
            trainable_layers.blocks, generate_probe_images(backbone.preprocessing.size, 2)
        )
        # Scale activations to the L2 norm of an image, so that perturbation radii are comparable.
        typical_norm = trainable_layers.compute_typical_norm(torch.from_numpy(sample_activations))
        self._scale = math.sqrt(3 * math.prod(backbone.preprocessing.size)) / typical_norm
        self._predictors: list[nn.Module] = [
            _TrainableLayersBackbone(trainable_layers, self.hardware, self._scale)
        ]

    def add_images(self, images: Sequence[InputImage]) -> None:
        self._activation_pass.fill_cache(images)

    def create_image_set(self, images: Sequence[InputImage], role: Role) -> ImageSet:
        return ActivationSet(
            images, self._activation_pass, self._trainable_layers, self.hardware, self._scale
        )

    def create_trainable_backbone(self) -> nn.Module:
        return copy.deepcopy(self._predictors[0])

    def export_features(self, networks: list[Network]) -> FeatureSource:
        """Return a source that encodes with the full network but reuses cached activations."""
        trained, backbones = copy.copy(self), [copy.deepcopy(self._backbone) for _ in networks]
        trained._predictors = [network.backbone for network in networks]
        for backbone, network in zip(backbones, networks, strict=True):
            trainable_layers = get_trainable_layers(backbone.module, self._trainable_layers.blocks)
            assert trainable_layers
            trainable_layers.load_state_dict(network.backbone.get_submodule("tail").state_dict())
        trained.encoder = wrap_backbone(Backbone.create_ensemble(backbones), pooled=False)
        trained.width = trained.encoder.description.width
        return trained

    def get_features(self, images: Sequence[InputImage]) -> Floats:
        combined_backbone = BackboneEnsemble(self._predictors).eval()
        return extract_features(combined_backbone, self.create_image_set(images, "test"), self)
