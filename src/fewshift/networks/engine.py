"""PyTorch inference engine for a frozen backbone."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from fewshift.data.images import InputImage
from fewshift.data.preprocessing import Pixels
from fewshift.networks.backbone import Backbone, normalize_images
from fewshift.networks.hardware import copy_to_device
from fewshift.utils.arrays import Floats
from fewshift.utils.parallel import map_in_threads, split_chunks

# A forward pass adds hooks to a shared module, and sets the global TF32 mode.
_FORWARD_LOCK = threading.Lock()


class TorchEngine:
    def __init__(
        self, backbone: Backbone, pooled_blocks: Sequence[int], skipped_block_count: int = 0
    ) -> None:
        self.backbone = backbone
        self._pooled_blocks, self._skipped_block_count = pooled_blocks, skipped_block_count

    def truncate(self, last_blocks: int) -> "TorchEngine":
        return TorchEngine(self.backbone, (), last_blocks)

    def encode(self, images: Sequence[InputImage], for_cache: bool) -> list[Floats | None]:
        preprocessing, batch_size = (
            self.backbone.preprocessing,
            self.backbone.hardware.inference_batch,
        )
        renderings = map_in_threads(preprocessing.resize_and_crop, images)
        rows: list[Floats] = []
        for batch in split_chunks(
            [rendering[0] for rendering in renderings if rendering], batch_size
        ):
            # Floating-point rounding depends on the batch size. Pad cached batches to `batch_size`
            # so that features do not depend on which images were already cached.
            padding = [batch[0]] * (batch_size - len(batch)) if for_cache else []
            rows.extend(self.run(np.stack([*batch, *padding]))[: len(batch)])
        row_iterator = iter(rows)
        return [next(row_iterator) if rendering else None for rendering in renderings]

    @torch.inference_mode()
    def run(self, pixels: Pixels) -> Floats:
        backbone, hardware = self.backbone, self.backbone.hardware
        inputs = normalize_images(
            copy_to_device(pixels, hardware.device).permute(0, 3, 1, 2), backbone.preprocessing
        )
        with _FORWARD_LOCK, hardware.disable_tf32():
            if self._skipped_block_count:
                return backbone.run_frozen_layers(inputs, self._skipped_block_count).cpu().numpy()
            with (
                _skip_unused_tokens(backbone.module),
                record_patch_statistics(backbone.module, self._pooled_blocks) as statistics,
            ):
                return torch.cat([backbone(inputs), *statistics], dim=1).cpu().numpy()


@contextmanager
def record_patch_statistics(module: Any, blocks: Sequence[int]) -> Iterator[list[Tensor]]:
    """Yield a list that a forward pass fills with patch token statistics.

    Each block in `blocks` (1-based) appends the mean and the standard deviation of its output.
    """
    statistics: list[Tensor] = []

    def record_statistics(block: nn.Module, inputs: object, tokens: Tensor) -> None:
        patches = module.norm(tokens[:, module.num_prefix_tokens :].float())
        mean = patches.mean(dim=1)
        variance = (patches - mean[:, None]).square_().mean(dim=1)  # `var` is slow on a CPU
        statistics.extend([mean, variance.sqrt_()])

    with ExitStack() as hooks:
        for block_number in blocks:
            hooks.enter_context(
                module.blocks[block_number - 1].register_forward_hook(record_statistics)
            )
        yield statistics


@contextmanager
def _skip_unused_tokens(module: nn.Module) -> Iterator[None]:
    """Run the last MLP on the class token only, if a ViT uses class-token pooling.

    The result is broadcast to the other token positions, which are unused.
    """
    with ExitStack() as hooks:
        if (
            type(module) is VisionTransformer
            and module.global_pool == "token"
            and type(last_block := module.blocks[-1]) is Block
        ):
            for layer in map(last_block.get_submodule, ("attn.proj", "norm2")):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: x[0][:, :1]))
        yield
