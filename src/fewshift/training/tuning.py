"""`--tune`: briefly finetune the backbone's last blocks on the solver's distillation targets."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fewshift.data.images import InputImage
from fewshift.features.description import hash_weights
from fewshift.features.encoder import Encoder
from fewshift.features.onnx_engine import generate_probe_images
from fewshift.networks.backbone import Backbone
from fewshift.networks.engine import record_patch_statistics
from fewshift.networks.hardware import Hardware, copy_to_device
from fewshift.networks.layer_split import TrainableLayers, drop_channels, get_trainable_layers
from fewshift.networks.streams import split_batches
from fewshift.sla.equations import FEATURE_LENGTH
from fewshift.solvers.distillation import Distillation
from fewshift.solvers.linear import Linear
from fewshift.training.last_blocks import ActivationSet
from fewshift.utils.arrays import Floats
from fewshift.utils.errors import InputError
from fewshift.utils.progress import track_progress

BATCH_SIZE = 48
_SINGLE_BLOCK_LEARNING_RATE, _HEAD_LEARNING_RATE = 3e-4, 1e-3
_WARMUP_PROPORTION = 0.1
_CHANNEL_DROPOUT_RATE = 0.5  # prevents overfitting to a small labelled set


class Tuned(NamedTuple):
    backbone: Backbone
    features: Floats  # one row per image passed to `Tuner.tune`


class Tuner:
    """Finetunes the last blocks of a backbone. Each run starts from the weights of `encoder`."""

    def __init__(self, encoder: Encoder, block_count: int, step_count: int, seed: int) -> None:
        self._encoder = encoder
        self._block_count = block_count
        self._step_count = step_count
        self._seed = seed
        description = encoder.description
        is_float32 = description.precision == "float32"
        self._hardware = Hardware.select(encoder.device, "float32" if is_float32 else "auto")
        self._backbone = Backbone.from_description(
            description.architecture, encoder.weights, description.preprocessing, self._hardware
        )
        self._trainable_layers = self._require_trainable_layers(self._backbone)

    def _require_trainable_layers(self, backbone: Backbone) -> TrainableLayers:
        if trainable_layers := get_trainable_layers(backbone.module, self._block_count):
            return trainable_layers
        raise InputError(
            "--tune needs a timm ResNet or plain vision transformer, such as the default "
            f"backbone, with more than the {self._block_count} blocks of --last-blocks."
        )

    def add_images(self, images: Sequence[InputImage]) -> ActivationSet:
        activation_pass, _ = self._encoder.open_activation_pass(
            self._block_count, generate_probe_images(self._backbone.preprocessing.size, 1)
        )
        activation_pass.fill_cache(images)
        return ActivationSet(images, activation_pass, self._trainable_layers, self._hardware)

    def tune(
        self, images: ActivationSet, frozen_features: Floats, distillation: Distillation
    ) -> Tuned:
        """Return a finetuned copy of the backbone, and its features for `images`.

        `frozen_features` holds the features of `images` before finetuning.
        """
        backbone = copy.deepcopy(self._backbone)
        with self._hardware.disable_tf32():
            self._train_layers(self._require_trainable_layers(backbone), images, distillation)
            return Tuned(backbone, self._compute_features(backbone, images, frozen_features))

    def build_encoder(self, backbone: Backbone) -> Encoder:
        architecture, weights = backbone.to_description()
        digest = {"weights_digest": hash_weights(architecture, weights)}
        description = self._encoder.description.model_copy(update=digest)
        return Encoder(description, weights, self._encoder.device)

    def _train_layers(
        self, trainable_layers: TrainableLayers, images: ActivationSet, distillation: Distillation
    ) -> None:
        """Train `trainable_layers` in evaluation mode, which freezes BatchNorm's statistics."""
        device, rng = self._hardware.device, np.random.default_rng(self._seed)
        weight, bias = _create_head_parameters(distillation.head, device)
        # Exclude the final norm layer, which also normalises the frozen blocks' patch statistics.
        groups: Any = [
            {"params": trainable_layers.layers.parameters()},
            {"params": [weight, bias], "lr": _HEAD_LEARNING_RATE},
        ]
        # Each additional trainable block makes an update change the features much more.
        learning_rate = _SINGLE_BLOCK_LEARNING_RATE / self._block_count**2
        optimizer = torch.optim.AdamW(groups, learning_rate, weight_decay=0, fused=True)
        with track_progress("Tuning the backbone", self._step_count) as advance:
            for step in range(1, self._step_count + 1):
                optimizer.param_groups[0]["lr"] = learning_rate * _compute_lr_factor(
                    step / self._step_count
                )
                sampled_indices = rng.choice(
                    len(distillation.rows), BATCH_SIZE, p=distillation.probabilities
                )
                views = images.augment_weak(distillation.rows[sampled_indices], rng)
                with self._hardware.autocast():
                    output = trainable_layers(drop_channels(views, _CHANNEL_DROPOUT_RATE, rng))
                logits = FEATURE_LENGTH * F.normalize(output.float()) @ weight + bias
                optimizer.zero_grad()
                loss = F.cross_entropy(
                    logits, copy_to_device(distillation.targets[sampled_indices], device)
                )
                loss.backward()
                optimizer.step()
                advance(1)

    @torch.no_grad()
    def _compute_features(
        self, backbone: Backbone, images: ActivationSet, frozen_features: Floats
    ) -> Floats:
        """Return the features of `images` after finetuning.

        The columns are the network output, the unchanged patch statistics of the frozen blocks,
        and the recomputed patch statistics of the trainable blocks.
        """
        trainable_layers = self._require_trainable_layers(backbone)
        features = np.empty_like(frozen_features)
        pooled_blocks = self._encoder.description.pooled_blocks
        with track_progress("Running the tuned blocks", len(images)) as advance:
            for rows in split_batches(images):
                batch = images.get_unaugmented(rows)
                with (
                    self._hardware.autocast(),
                    record_patch_statistics(backbone.module, pooled_blocks) as patch_statistics,
                ):
                    output = trainable_layers(batch)
                frozen_chunks = np.split(
                    frozen_features[rows], frozen_features.shape[1] // output.shape[1], axis=1
                )
                output_features, *tuned_statistics = (
                    values.float().cpu().numpy() for values in (output, *patch_statistics)
                )
                features[rows] = np.hstack(
                    [
                        output_features,
                        *frozen_chunks[1 : len(frozen_chunks) - len(tuned_statistics)],
                        *tuned_statistics,
                    ]
                )
                advance(len(rows))
        return features


def _create_head_parameters(head: Linear, device: torch.device) -> tuple[Tensor, Tensor]:
    weight, bias = (
        torch.tensor(values, device=device, requires_grad=True)
        for values in (head.weight / FEATURE_LENGTH, head.bias)
    )
    return weight, bias


def _compute_lr_factor(progress: float) -> float:
    """Return the learning-rate factor at `progress`: linear warm-up times cosine decay."""
    return min(1, progress / _WARMUP_PROPORTION) * (1 + math.cos(math.pi * progress)) / 2
