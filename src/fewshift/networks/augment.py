"""Weak and strong augmentation of uint8 batches of shape (n, 3, height, width).

Random parameters are sampled per image on the host and the pixels stay on their device, so a GPU
runs a few large kernels with no host-device synchronization.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample
from torchvision.transforms.v2 import functional as F

from fewshift.networks.hardware import copy_to_device
from fewshift.utils.arrays import Integers

_CUTOUT_SIDE_RATIO = 16 / 224
_CUTOUT_FILL_VALUE = 127

PerImageValues = NDArray[Any]  # shape (n,)


def sample_crop_indices(
    image_count: int, axis_length: int, crop_length: int, rng: Generator, padding: float = 0
) -> Integers:
    """Return the indices of random crops along one axis, of shape (image_count, crop_length)."""
    padded_indices = np.pad(np.arange(axis_length), int(padding * crop_length), "reflect")
    starts = rng.integers(len(padded_indices) - crop_length + 1, size=(image_count, 1))
    return np.asarray(padded_indices[starts + np.arange(crop_length)])


def crop_batch(channels_last: Tensor, rows: Integers, columns: Integers) -> Tensor:
    indices = np.arange(len(channels_last))[:, None, None], rows[:, :, None], columns[:, None]
    return channels_last[tuple(copy_to_device(index, channels_last.device) for index in indices)]


def apply_weak_augmentation(
    images: Tensor, size: tuple[int, int], flip: bool, rng: Generator, padding: float = 0
) -> Tensor:
    """Return random crops of `size`, flipped horizontally with probability 0.5 if `flip`.

    The images are first reflection-padded by `padding` times the crop's side length.
    """
    image_count = len(images)
    rows, columns = (
        sample_crop_indices(image_count, axis_length, crop_length, rng, padding)
        for axis_length, crop_length in zip(images.shape[2:], size, strict=True)
    )
    columns = np.where((rng.random((image_count, 1)) < 0.5) & flip, columns[:, ::-1], columns)
    crops = crop_batch(images.permute(0, 2, 3, 1), rows, columns)
    return crops.permute(0, 3, 1, 2)


def apply_strong_augmentation(weak_views: Tensor, rng: Generator) -> Tensor:
    """Apply two random operations, each with probability 0.5, and then Cutout."""
    images, image_count, names = weak_views.clone(), len(weak_views), np.array(list(OPERATIONS))
    for _ in range(2):
        sampled_names = np.where(
            rng.random(image_count) < 0.5, rng.choice(names, image_count), "identity"
        )
        magnitudes = rng.integers(1, 10, image_count) * rng.choice((-1, 1), image_count)
        for name in set(sampled_names) - {"identity"}:
            (image_indices,) = np.nonzero(sampled_names == name)
            device_indices = copy_to_device(image_indices, images.device)
            images[device_indices] = OPERATIONS[name](
                images[device_indices], magnitudes[image_indices]
            )
    cutout_side = round(_CUTOUT_SIDE_RATIO * min(images.shape[2:]))
    row_offsets, column_offsets = (
        np.arange(length) - rng.integers(length - cutout_side + 1, size=(image_count, 1))
        for length in images.shape[2:]
    )
    row_mask, column_mask = (
        copy_to_device((offsets >= 0) & (offsets < cutout_side), images.device)
        for offsets in (row_offsets, column_offsets)
    )
    return images.masked_fill_(
        row_mask[:, None, :, None] & column_mask[:, None, None], _CUTOUT_FILL_VALUE
    )


def _to_broadcast_tensor(values: PerImageValues, images: Tensor) -> Tensor:
    return copy_to_device(values, images.device).view(-1, 1, 1, 1)


def _blend_images(images: Tensor, degenerate: Tensor, magnitudes: PerImageValues) -> Tensor:
    """Interpolate from `degenerate` to `images` with weight 0.05 + 0.09 * |magnitude|."""
    weight = _to_broadcast_tensor((0.05 + 0.09 * abs(magnitudes)).astype(np.float32), images)
    return torch.lerp(degenerate.float(), images.float(), weight).round_().byte()


def _posterize_images(images: Tensor, magnitudes: PerImageValues) -> Tensor:
    dropped_bits = 4 - (0.4 * abs(magnitudes)).astype(int)
    return images & _to_broadcast_tensor((256 - 2**dropped_bits).astype(np.uint8), images)


def _solarize_images(images: Tensor, magnitudes: PerImageValues) -> Tensor:
    threshold = _to_broadcast_tensor(
        (256 - (25.6 * abs(magnitudes)).astype(int)).astype(np.uint8), images
    )
    return torch.where(images >= threshold, 255 - images, images)


def _apply_affine(images: Tensor, **overrides: PerImageValues) -> Tensor:
    """Sample output pixel (x, y) at (xx·x + xy·y + dx, yx·x + yy·y + dy), with zero padding."""
    image_count, _, height, width = images.shape
    coefficients = {"xx": 1, "xy": 0, "dx": 0, "yx": 0, "yy": 1, "dy": 0} | overrides
    matrix = np.stack(
        [np.broadcast_to(coefficient, image_count) for coefficient in coefficients.values()]
    )
    xx, xy, dx, yx, yy, dy = copy_to_device(matrix.astype(np.float32), images.device)[
        ..., None, None
    ]
    x = torch.arange(0.5, width, device=images.device)
    y = torch.arange(0.5, height, device=images.device)[:, None]
    grid = torch.stack([(xx * x + xy * y + dx) / width, (yx * x + yy * y + dy) / height], dim=3)
    return grid_sample(images.float(), 2 * grid - 1, "nearest", align_corners=False).byte()


def _rotate_images(images: Tensor, magnitudes: PerImageValues) -> Tensor:
    cos, sin = np.cos(np.radians(3 * magnitudes)), np.sin(np.radians(3 * magnitudes))
    y, x = (length / 2 for length in images.shape[2:])
    dx, dy = x - cos * x + sin * y, y - sin * x - cos * y  # rotate about the centre
    return _apply_affine(images, xx=cos, xy=-sin, dx=dx, yx=sin, yy=cos, dy=dy)


def _smooth_images(images: Tensor) -> Tensor:
    """Apply Pillow's 3x3 SMOOTH kernel (centre weight 5, others 1), except to border pixels."""
    smoothed = images.float()
    interior = smoothed[..., 1:-1, 1:-1]
    interior.copy_((9 * avg_pool2d(smoothed, 3, stride=1) + 4 * interior) / 13)
    return smoothed


def _to_grayscale(images: Tensor) -> Tensor:
    grayscale: Tensor = F.rgb_to_grayscale(images)
    return grayscale


# Each operation takes (images, magnitudes). Magnitudes are 1 to 9, with a random sign.
OPERATIONS: dict[str, Callable[[Tensor, PerImageValues], Tensor]] = {
    "identity": lambda x, m: x,
    "auto-contrast": lambda x, m: F.autocontrast(x),
    "equalise": lambda x, m: F.equalize(x.contiguous()),
    "brightness": lambda x, m: _blend_images(x, x.new_zeros(1), m),
    "colour": lambda x, m: _blend_images(x, _to_grayscale(x), m),
    "contrast": lambda x, m: _blend_images(
        x, _to_grayscale(x).float().mean((2, 3), keepdim=True), m
    ),
    "sharpness": lambda x, m: _blend_images(x, _smooth_images(x), m),
    "posterise": _posterize_images,
    "solarise": _solarize_images,
    "rotate": _rotate_images,
    "shear x": lambda x, m: _apply_affine(x, xy=0.03 * m),
    "shear y": lambda x, m: _apply_affine(x, yx=0.03 * m),
    "translate x": lambda x, m: _apply_affine(x, dx=np.trunc(0.03 * m * x.shape[3])),
    "translate y": lambda x, m: _apply_affine(x, dy=np.trunc(0.03 * m * x.shape[2])),
}
