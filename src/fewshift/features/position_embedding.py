"""Antialiased bicubic resizing of position embeddings, as timm does it, in NumPy.

Rounding follows PyTorch's x86 kernel, so that the weights digest, and with it the feature cache,
is the same whether fewshift or timm loaded the weights.
"""

import math
from typing import Any

import numpy as np

from fewshift.utils.arrays import Floats

_UNROLL_FACTOR = 4  # the kernel fuses the multiply-adds only in its unrolled loop's remainder


def resize_position_embedding(embedding: Floats, grid: tuple[int, int]) -> Floats:
    """Resize (1, prefix tokens + side * side, width) to (1, prefix tokens + `grid`, width)."""
    side = math.isqrt(embedding.shape[1])
    prefix, patches = np.split(embedding[0], [embedding.shape[1] - side * side])
    columns_first = patches.reshape(side, side, -1).swapaxes(0, 1)
    resized = _resize_first_axis(_resize_first_axis(columns_first, grid[1]).swapaxes(0, 1), grid[0])
    return np.vstack([prefix, resized.reshape(math.prod(grid), -1)])[None]


def _resize_first_axis(values: Floats, size: int) -> Floats:
    scale = np.float32(len(values) / size)
    stretch, resized = max(scale, np.float32(1)), []
    for index in range(size):
        centre = scale * np.float32(index + 0.5)
        start = max(0, int(centre - 2 * stretch + 0.5))
        stop = min(len(values), int(centre + 2 * stretch + 0.5))
        offsets = (np.arange(start, stop, dtype=np.float32) - centre).astype(float) + 0.5
        weights = _evaluate_cubic((offsets * (1 / stretch)).astype(np.float32))
        weights /= weights.cumsum()[-1]
        total = np.zeros_like(values[0])
        for tap, (weight, row) in enumerate(zip(weights, values[start:stop], strict=True)):
            is_fused = tap > (len(weights) - 1) // _UNROLL_FACTOR * _UNROLL_FACTOR
            total = _multiply_add(row, weight, total) if is_fused else row * weight + total
        resized.append(total)
    return np.stack(resized)


def _evaluate_cubic(offsets: Floats) -> Floats:
    """Return Keys' cubic kernel with a = -0.5."""
    x = np.abs(offsets)
    inner = _multiply_add(_multiply_add(x, 1.5, -2.5) * x, x, 1)
    outer = _multiply_add(_multiply_add(_multiply_add(x, -0.5, 2.5), x, -4), x, 2)
    return np.where(x < 1, inner, outer * (x < 2))


def _multiply_add(values: Floats, factor: Any, addend: Any) -> Floats:
    """Return `values * factor + addend`, rounded to float32 once."""
    return np.asarray(values.astype(np.float64) * factor + addend, np.float32)
