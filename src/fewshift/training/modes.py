"""The training modes. Each creates image sets, and backbones that accept their batches."""

import copy
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from fewshift.data.dataset import Dataset
from fewshift.data.images import InputImage
from fewshift.features.loading import wrap_backbone
from fewshift.features.store import FeatureSource
from fewshift.networks.backbone import Backbone
from fewshift.networks.hardware import Hardware
from fewshift.networks.image_sets import FeatureSet, ImageSet, Indices
from fewshift.networks.network import Adapter, Network
from fewshift.networks.pixel_sets import PixelSet, PixelStore
from fewshift.networks.streams import split_batches
from fewshift.options.inputs import Role
from fewshift.options.presets import BACKBONE_LEARNING_RATE, TRANSFORMER_LEARNING_RATE
from fewshift.utils.arrays import Floats, compute_class_means
from fewshift.utils.parallel import split_chunks
from fewshift.utils.processes import get_process_group
from fewshift.utils.progress import track_progress

_DECODING_CHUNK_SIZE = 128


class Mode(Protocol):
    hardware: Hardware
    width: int
    default_backbone_rate: float
    # The number of images that inference processes in about 25% of the time of a training step.
    inference_images_per_step: int
    # Whether `torchrun` processes use different batches and average their gradients.
    is_data_parallel: bool

    def create_image_set(self, images: Sequence[InputImage], role: Role) -> ImageSet: ...

    def create_trainable_backbone(self) -> nn.Module:
        """Return a new backbone that accepts batches from this mode's image sets."""

    def export_features(self, networks: list[Network]) -> FeatureSource:
        """Return the feature source for the trained heads. May modify the heads in place."""


class FrozenMode:
    """The mode that trains a linear adapter and the head on precomputed features."""

    inference_images_per_step = 128
    # A step on the head is faster than a gradient all-reduce, so each process trains an identical
    # replica, and the result equals that of a single process.
    is_data_parallel = False
    default_backbone_rate = BACKBONE_LEARNING_RATE

    def __init__(self, source: FeatureSource, task: Dataset, feature_dropout: float) -> None:
        self.hardware = Hardware.select(source.device)
        self.width = source.width
        self._source, self._task, self._dropout = source, task, feature_dropout

    @cached_property
    def _domain_centres(self) -> tuple[Floats, Floats]:
        """The source and target means, which per-domain BatchNorm would subtract in finetuning.

        The target mean is estimated from labelled class means, because the mean of all target
        features would confound label shift with domain shift.
        """
        means, counts = [], []
        for role in ("source", "labeled"):
            labels = np.array(self._task.get_labels(role), np.int64)
            class_count = len(self._task.classes)
            means.append(
                compute_class_means(
                    self._get_features(self._task.get_images(role)), labels, class_count
                )
            )
            counts.append(np.bincount(labels, minlength=class_count))
        source, in_both_domains = means[0][counts[0] > 0].mean(axis=0), np.all(counts, axis=0)
        # Adding 0.5 to the denominator shrinks an offset that is estimated from few classes.
        domain_offset = (means[1] - means[0])[in_both_domains].sum(axis=0) / np.float32(
            in_both_domains.sum() + 0.5
        )
        return source, source + domain_offset

    def _get_features(self, images: Sequence[InputImage]) -> Floats:
        return self._source.get_features(images)[:, : self.width]

    def create_image_set(self, images: Sequence[InputImage], role: Role) -> ImageSet:
        centred = self._get_features(images) - self._domain_centres[role != "source"]
        features = torch.tensor(centred, device=self.hardware.device)
        if role != "unlabeled":
            return FeatureSet(features, self._dropout)
        # Emulate BatchNorm by centring unlabelled training batches on the set's mean, which
        # prevents collapse to one class. Adding the class count shrinks the mean of a small set.
        unlabeled_mean = features.sum(dim=0) / (len(features) + len(self._task.classes))
        return FeatureSet(features, self._dropout, unlabeled_mean)

    def create_trainable_backbone(self) -> nn.Module:
        return Adapter(self.width)

    def export_features(self, networks: list[Network]) -> FeatureSource:
        for network in networks:
            assert isinstance(network.backbone, Adapter)
            network.backbone.merge_into(network.head, torch.tensor(self._domain_centres[1]))
        return self._source


class PixelOptions(NamedTuple):
    flip: bool
    unlabeled_padding: float
    cuda_graphs: bool
    compile: bool


class FinetuneMode:
    """The mode that trains on pixels. Also an `ImageStore` that computes features on demand."""

    inference_images_per_step = 48
    is_data_parallel = True
    runs_backbone = False
    extra_widths: tuple[int, ...] = ()

    def __init__(self, backbone: Backbone, options: PixelOptions) -> None:
        self.encoder = wrap_backbone(backbone, pooled=False)
        self.hardware = backbone.hardware
        self.width, self.device = backbone.width, self.encoder.device
        self.default_backbone_rate = (
            TRANSFORMER_LEARNING_RATE if backbone.patch_embedding else BACKBONE_LEARNING_RATE
        )
        self._backbone = backbone
        self._store = PixelStore(backbone.preprocessing)
        self._options = options

    def add_images(self, images: Sequence[InputImage]) -> None:
        processes = get_process_group()
        with track_progress("Decoding images", len(images)) as advance:
            for chunk in split_chunks(images, _DECODING_CHUNK_SIZE * processes.count):
                chunk_results = processes.map(
                    self._store.add_images, list(split_chunks(chunk, _DECODING_CHUNK_SIZE))
                )
                for image, result in zip(chunk, chain(*chunk_results), strict=True):
                    image.signature, image.error = result
                advance(len(chunk))

    def create_image_set(self, images: Sequence[InputImage], role: Role) -> ImageSet:
        padding = self._options.unlabeled_padding * (role == "unlabeled")
        return PixelSet(images, self._store, self.hardware, self._options.flip, padding)

    def create_trainable_backbone(self) -> nn.Module:
        backbone = copy.deepcopy(self._backbone)
        if self._options.cuda_graphs:
            backbone.enable_cuda_graphs(self._options.compile)
        return backbone

    def export_features(self, networks: list[Network]) -> FeatureSource:
        backbones = [
            network.backbone for network in networks if isinstance(network.backbone, Backbone)
        ]
        return FinetuneMode(Backbone.create_ensemble(backbones), self._options)

    def get_features(self, images: Sequence[InputImage]) -> Floats:
        return extract_features(self._backbone, self.create_image_set(images, "test"), self)


@torch.no_grad()
def extract_features(backbone: nn.Module, images: ImageSet, mode: Mode) -> Floats:
    processes = get_process_group()
    with track_progress("Running the backbone", len(images)) as advance:

        def run_batch(indices: Indices) -> Floats:
            advance(len(indices) * processes.count)
            features: Floats = backbone(images.get_unaugmented(indices)).cpu().numpy()
            return features

        with mode.hardware.disable_tf32():
            batches = processes.map(run_batch, split_batches(images))
    return np.concatenate([np.zeros((0, mode.width), np.float32), *batches])
