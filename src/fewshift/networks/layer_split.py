"""Splitting a backbone into frozen layers, run once per image, and trainable layers.

Augmenting pixels would require rerunning the frozen layers, so their activations are augmented.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from timm.layers.attention import Attention
from timm.models.resnet import ResNet
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from fewshift.networks.augment import crop_batch, sample_crop_indices
from fewshift.networks.hardware import copy_to_device

_PATCH_KEEP_RATIO = 0.5
_CROP_SIDE_RATIO = 7 / 8  # same ratio as image crops
_CHANNEL_DROPOUT_RATE = 0.2


class TrainableLayers(nn.Module, ABC):
    """The last blocks of a network, sharing its parameters. Inputs are channels-last."""

    layers: nn.Module

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = blocks

    @abstractmethod
    def run_frozen_layers(self, network: Any, images: Tensor) -> Tensor:
        """Run the frozen layers of `network` and return the input of the trainable layers."""

    @abstractmethod
    def augment_weak(self, batch: Tensor, rng: Generator) -> Tensor: ...

    def compute_typical_norm(self, batch: Tensor) -> float:
        """Return the typical L2 norm of the activations that a perturbation would affect."""
        return float(self.augment_weak(batch, np.random.default_rng(0)).norm() / len(batch) ** 0.5)

    def augment_strong(self, batch: Tensor, rng: Generator) -> Tensor:
        return drop_channels(self.augment_weak(batch, rng), _CHANNEL_DROPOUT_RATE, rng)


def drop_channels(batch: Tensor, dropout_rate: float, rng: Generator) -> Tensor:
    """Apply channel dropout with `dropout_rate`, using one mask per image at all positions."""
    shape = len(batch), *[1] * (batch.ndim - 2), batch.shape[-1]
    return (
        batch * copy_to_device(rng.random(shape) >= dropout_rate, batch.device) / (1 - dropout_rate)
    )


def get_trainable_layers(network: nn.Module, blocks: int) -> TrainableLayers | None:
    """Return the last `blocks` blocks, or None if `network` cannot be split at that depth."""
    if type(network) is ResNet and blocks < len(_list_residual_blocks(network)):
        return ResNetTrainableLayers(network, blocks)
    if type(network) is VisionTransformer and blocks < len(network.blocks):
        return TransformerTrainableLayers(network, blocks) if _is_standard_vit(network) else None
    return None


class ResNetTrainableLayers(TrainableLayers):
    def __init__(self, network: Any, blocks: int) -> None:
        super().__init__(blocks)
        self.layers = nn.Sequential(*_list_residual_blocks(network)[-blocks:], network.global_pool)

    def run_frozen_layers(self, network: Any, images: Tensor) -> Tensor:
        stem = network.conv1, network.bn1, network.act1, network.maxpool
        feature_maps: Tensor = nn.Sequential(
            *stem, *_list_residual_blocks(network)[: -self.blocks]
        )(images)
        return feature_maps.permute(0, 2, 3, 1)

    def forward(self, feature_maps: Tensor) -> Tensor:
        features: Tensor = self.layers(feature_maps.permute(0, 3, 1, 2))
        return features

    def augment_weak(self, batch: Tensor, rng: Generator) -> Tensor:
        """Return a random crop of each feature map."""
        rows, columns = (
            sample_crop_indices(len(batch), side, max(1, int(_CROP_SIDE_RATIO * side)), rng)
            for side in batch.shape[1:3]
        )
        return crop_batch(batch, rows, columns)


class TransformerTrainableLayers(TrainableLayers):
    layers: nn.ModuleList

    def __init__(self, network: Any, blocks: int) -> None:
        super().__init__(blocks)
        self.layers = nn.ModuleList(network.blocks[-blocks:])
        self.norm, self.num_prefix_tokens = network.norm, network.num_prefix_tokens

    def run_frozen_layers(self, network: Any, images: Tensor) -> Tensor:
        tokens = network.norm_pre(network._pos_embed(network.patch_embed(images)))
        output_tokens: Tensor = network.blocks[: -self.blocks](tokens)
        return output_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        for block in list(self.layers)[:-1]:
            tokens = block(tokens)
        return self.compute_class_token(tokens)

    def compute_class_token(self, tokens: Tensor) -> Tensor:
        """Compute the last block and the final normalization for the class token only.

        The query is multiplied by the key weights, and attention pooling precedes the value
        projection, so no other token passes through a linear layer.
        """
        block: Any = self.layers[-1]
        attention, normalized = block.attn, block.norm1(tokens)
        head_count, width = attention.num_heads, tokens.shape[-1]
        query_weight, key_weight, value_weight = attention.qkv.weight.view(3, head_count, -1, width)
        # The key bias adds a constant to all scores, so it cancels in the softmax.
        query_bias, _, value_bias = attention.qkv.bias.view(3, head_count, -1)
        query = torch.einsum("nw,hdw->nhd", normalized[:, 0], query_weight) + query_bias
        scores = torch.einsum("nhd,hdw->nhw", query * attention.scale, key_weight) @ normalized.mT
        value = torch.einsum("nhw,hdw->nhd", scores.softmax(dim=-1) @ normalized, value_weight)
        token = tokens[:, 0] + block.ls1(attention.proj((value + value_bias).flatten(1)))
        features: Tensor = self.norm(token + block.ls2(block.mlp(block.norm2(token))))
        return features

    def compute_typical_norm(self, batch: Tensor) -> float:
        return float(batch[:, 0].norm(dim=1).mean())  # the class token dominates the output

    def augment_weak(self, batch: Tensor, rng: Generator) -> Tensor:
        """Keep the prefix tokens and a random 50% of patches (PatchDropout; Liu et al., 2023)."""
        sort_keys, prefix_count = rng.random(batch.shape[:2]), self.num_prefix_tokens
        sort_keys[:, :prefix_count] = np.arange(-prefix_count, 0)
        token_count = prefix_count + max(
            1, round(_PATCH_KEEP_RATIO * (batch.shape[1] - prefix_count))
        )
        indices = np.arange(len(batch))[:, None], sort_keys.argsort(axis=1)[:, :token_count]
        return batch[tuple(copy_to_device(index, batch.device) for index in indices)]


def _list_residual_blocks(network: Any) -> list[nn.Module]:
    return [*network.layer1, *network.layer2, *network.layer3, *network.layer4]


def _is_standard_vit(network: Any) -> bool:
    """Return whether `compute_class_token` implements every operation of the last block."""
    last_block = network.blocks[-1]
    if type(last_block) is not Block or type(attention := last_block.attn) is not Attention:
        return False
    optional_norms = network.fc_norm, attention.q_norm, attention.norm
    return (
        network.global_pool == "token"
        and attention.qkv.bias is not None
        and getattr(attention, "gate", None) is None
        and all(isinstance(layer, nn.Identity) for layer in optional_norms)
    )
