"""Resize and normalize decoded images into network inputs."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewshift.data.images import InputImage
from fewshift.data.perceptual_hash import compute_signature

Pixels = NDArray[np.uint8]  # (height, width, 3)


@dataclass(frozen=True)
class Preprocessing:
    """Resizes the full image to `size`, then normalizes it with `mean` and `std`."""

    size: tuple[int, int]  # height, width
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    interpolation: Literal["bilinear", "bicubic"]
    centre_crop: bool = False  # resize to `training_size`, then crop the centre to `size`

    @property
    def training_size(self) -> tuple[int, int]:
        """The image size before cropping: `size` scaled by 256/224."""
        return round(self.size[0] * 256 / 224), round(self.size[1] * 256 / 224)

    @property
    def min_decoded_side(self) -> int:
        """The minimum side for JPEG draft decoding. The 2x margin avoids downscaling artifacts."""
        return 2 * max(self.size)

    def resize_and_crop(
        self, image: InputImage, *other_sizes: tuple[int, int]
    ) -> list[Pixels] | None:
        """Return the image resized to `size` and each of `other_sizes`, or None if unreadable."""
        if (decoded := image.decode(self.min_decoded_side)) is None:
            return None
        resample = Image.Resampling[self.interpolation.upper()]
        sizes = self.training_size if self.centre_crop else self.size, *other_sizes
        rendered = [np.asarray(decoded.resize(size[::-1], resample)) for size in sizes]
        (height, width), (top, left) = self.size, np.subtract(sizes[0], self.size) // 2
        rendered[0] = rendered[0][top : top + height, left : left + width]
        image.signature = compute_signature(rendered[0])
        return rendered

    def normalize(self, pixels: Pixels) -> NDArray[np.float32]:
        """Convert uint8 (..., height, width, 3) to normalized float32 (..., 3, height, width)."""
        mean, std = np.array([self.mean, self.std], np.float32)[..., None, None]
        channels_first = np.ascontiguousarray(np.moveaxis(pixels, -1, -3), np.float32)
        return np.asarray((channels_first / 255 - mean) / std)
