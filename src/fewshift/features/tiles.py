"""Patch tokens of a frame that is cut into near-square tiles, cached in float16."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter

from fewshift.data.images import InputImage
from fewshift.data.preprocessing import Pixels
from fewshift.features.cached_pass import CachedPass
from fewshift.features.description import MAX_TILE_COUNT, Tiling, require_dinov2
from fewshift.features.encoder import Encoder, Engine
from fewshift.features.onnx_graph import GraphWriter, Value
from fewshift.features.vit_graph import (
    PATCH_SIZE,
    count_blocks,
    normalize_patch_tokens,
    write_frozen_layers,
    write_patch_tokens,
)
from fewshift.utils.arrays import Floats
from fewshift.utils.cache import CacheTable
from fewshift.utils.parallel import map_in_threads

_MAX_DOWNSCALING = 2  # of a tile, unless that takes more than `MAX_TILE_COUNT` tiles
_SMOOTHING = 0.5  # a defect spans neighbouring patches, and noise does not
_CHUNK_SIZE = 16  # frames in memory at a time


def select_tiling(sizes: Sequence[tuple[int, int]], encoder: Encoder) -> Tiling:
    """Return the tiling for the median of the frames' (height, width) `sizes`."""
    size = np.median(sizes, axis=0)
    side = min(size.min(), _MAX_DOWNSCALING * min(encoder.description.preprocessing.size))
    while math.prod(grid := np.rint(size / side).clip(min=1).astype(int)) > MAX_TILE_COUNT:
        side *= 1.05
    rows, columns = grid.tolist()
    block = count_blocks(encoder.weights) * 3 // 4
    return Tiling(rows=rows, columns=columns, block=block, smoothing=_SMOOTHING)


class PatchEncoder:
    """Maps a frame to its layer-normalized patch tokens, in row-major order of `grid`."""

    def __init__(self, encoder: Encoder, tiling: Tiling) -> None:
        description = encoder.description
        require_dinov2(description, "--normal-class")
        self.encoder, self.tiling = encoder, tiling
        self._skipped_block_count = count_blocks(encoder.weights) - tiling.block
        if self._skipped_block_count < 1:
            raise ValueError(f"tiling.block={tiling.block} must be less than the backbone's depth")
        height, width = self._tile_size = description.preprocessing.size
        size = tiling.rows * height, tiling.columns * width
        self.preprocessing = replace(description.preprocessing, size=size, centre_crop=False)
        self.grid = size[0] // PATCH_SIZE, size[1] // PATCH_SIZE
        self._shape = math.prod(self.grid), description.width

    def iterate_tokens(
        self, images: Sequence[InputImage], store: bool, strict: bool = True
    ) -> Iterator[NDArray[Any]]:
        """Yield float16 (frames, patches, width) in chunks.

        An unreadable image raises `InputError` if `strict`, and otherwise gets an `error`.
        """
        key = [self.encoder.cache_key, self.tiling.model_dump(exclude_defaults=True)]
        table = CacheTable("patches", key)
        cached_pass = CachedPass(table, self._shape, np.float16, _CHUNK_SIZE, self._encode)
        # A pass overwrites `signature`, which must remain that of the whole-frame encoder.
        originals = iter(images)
        for chunk, tokens in cached_pass.iterate_features(list(map(replace, images)), store):
            for copy, image in zip(chunk, originals, strict=False):
                if strict:
                    copy.require_readable()
                image.error = copy.error
            yield tokens

    def run(self, frame: Pixels) -> Floats:
        """Return the tokens of one frame of `preprocessing.size`."""
        (height, width), rows, columns = self._tile_size, self.tiling.rows, self.tiling.columns
        tiles = frame.reshape(rows, height, columns, width, 3).swapaxes(1, 2)
        tokens = self._engine.run(tiles.reshape(-1, height, width, 3))
        patches = normalize_patch_tokens(tokens, self.encoder.weights)
        by_tile = patches.reshape(rows, columns, height // PATCH_SIZE, -1)
        patches, weight = by_tile.swapaxes(1, 2).reshape(*self.grid, -1), self.tiling.smoothing
        means = uniform_filter(patches, (3, 3, 1), mode="nearest")
        return np.asarray((1 - weight) * patches + weight * means).reshape(self._shape)

    def write_graph(self, graph: GraphWriter, frames: Value) -> Value:
        """Add the nodes that map normalized `frames` to (batch, patches, width) tokens."""
        (height, width), rows, columns = self._tile_size, self.tiling.rows, self.tiling.columns
        description, weights = self.encoder.description, self.encoder.weights
        tiles = graph.Reshape(frames, [-1, 3, rows, height, columns, width])
        tiles = graph.Transpose(tiles, perm=[0, 2, 4, 1, 3, 5])
        tiles = graph.Reshape(tiles, [-1, 1, 3, height, width])
        # Scan over single tiles, so that int8 quantization ranges do not depend on the batch.
        body = GraphWriter("tile.")
        tokens = write_frozen_layers(body, "tile", description, weights, self._skipped_block_count)
        body_graph = body.build_graph(
            {"tile": [1, 3, height, width]},
            {write_patch_tokens(body, tokens, weights): [1, None, description.width]},
        )
        patches = graph.Scan(tiles, body=body_graph, num_scan_inputs=1)
        tile_shape = height // PATCH_SIZE, width // PATCH_SIZE * description.width
        by_tile = graph.Reshape(patches, [-1, rows, columns, *tile_shape])
        patches = graph.Reshape(graph.Transpose(by_tile, perm=[0, 1, 3, 2, 4]), [0, *self.grid, -1])
        patches, weight = graph.Transpose(patches, perm=[0, 3, 1, 2]), self.tiling.smoothing
        padded = graph.Pad(patches, [0, 0, 1, 1, 0, 0, 1, 1], mode="edge")
        means = graph.Mul(
            graph.AveragePool(padded, kernel_shape=[3, 3]), np.array(weight, np.float32)
        )
        smoothed = graph.Add(graph.Mul(patches, np.array(1 - weight, np.float32)), means)
        return str(graph.Reshape(graph.Transpose(smoothed, perm=[0, 2, 3, 1]), [0, *self._shape]))

    @cached_property
    def _engine(self) -> Engine:
        return self.encoder.engine.truncate(self._skipped_block_count)

    def _encode(self, images: Sequence[InputImage], for_cache: bool) -> list[Floats | None]:
        def encode_image(image: InputImage) -> Floats | None:
            rendered = self.preprocessing.resize_and_crop(image)
            return self.run(rendered[0]) if rendered else None

        _ = self._engine  # build it once, before the threads start
        if self.encoder.description.engine == "pytorch":  # it has its own threads
            return list(map(encode_image, images))
        return map_in_threads(encode_image, images)

    def __getstate__(self) -> dict[str, Any]:
        """An engine cannot be pickled, and is rebuilt on demand."""
        return {name: value for name, value in vars(self).items() if name != "_engine"}
