"""Datasets for finetune mode: decoded once, then preloaded on the device or read from disk."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
from numpy.random import Generator
from torch import Tensor

from fewshift.data.images import InputImage
from fewshift.data.perceptual_hash import compute_signature
from fewshift.data.preprocessing import Pixels, Preprocessing
from fewshift.networks.augment import apply_strong_augmentation, apply_weak_augmentation
from fewshift.networks.backbone import normalize_images
from fewshift.networks.hardware import Hardware
from fewshift.networks.image_sets import Indices
from fewshift.networks.stored_rows import StoredRows
from fewshift.utils.cache import CacheTable
from fewshift.utils.parallel import map_in_threads

Size = tuple[int, int]


class PixelStore:
    """A disk cache of decoded images at the evaluation and training sizes."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        sizes = (preprocessing.size, preprocessing.training_size)
        self._tables = {size: CacheTable("pixels", [size, asdict(preprocessing)]) for size in sizes}

    def add_images(self, images: Sequence[InputImage]) -> list[tuple[bytes, str]]:
        """Decode uncached images, and return each image's perceptual hash and error message."""
        loaded = zip(images, self._load_pixels(images, self.preprocessing.size), strict=True)
        return [
            (b"" if pixels is None else compute_signature(pixels), image.error)
            for image, pixels in loaded
        ]

    def read(self, images: Sequence[InputImage], size: Size) -> Pixels:
        """Return pixels of shape (n, *size, 3). Unreadable images get zeros and a `error`."""
        black_image = np.zeros((*size, 3), np.uint8)
        return np.stack(
            [
                black_image if pixels is None else pixels
                for pixels in self._load_pixels(images, size)
            ]
        )

    def _load_pixels(self, images: Sequence[InputImage], size: Size) -> list[Pixels | None]:
        cached = self._tables[size].get([image.key for image in images])
        missing = [image for image in images if image.key not in cached]
        preprocessing = self.preprocessing
        renderings = map_in_threads(
            lambda image: preprocessing.resize_and_crop(image, preprocessing.training_size), missing
        )
        for index, (table_size, table) in enumerate(self._tables.items()):
            new_entries = {
                image.key: rendering[index].tobytes()
                for image, rendering in zip(missing, renderings, strict=True)
                if rendering
            }
            table.put(new_entries)
            cached |= new_entries if table_size == size else {}
        buffers = (cached.get(image.key) for image in images)
        return [np.ndarray((*size, 3), np.uint8, buffer) if buffer else None for buffer in buffers]


class PixelSet:
    def __init__(
        self,
        images: Sequence[InputImage],
        store: PixelStore,
        hardware: Hardware,
        flip: bool,
        padding: float = 0,
    ) -> None:
        preprocessing = self._preprocessing = store.preprocessing
        # Scale the batch size by up to 8 for images below 224x224, to saturate the device.
        self.inference_batch_size = hardware.inference_batch * max(
            1, min(8, 224**2 // math.prod(preprocessing.size))
        )
        self._image_count, self._flip, self._padding = len(images), flip, padding
        self._evaluation_pixels, self._training_pixels = (
            StoredRows(images, partial(store.read, size=size), hardware)
            for size in (preprocessing.size, preprocessing.training_size)
        )

    def __len__(self) -> int:
        return self._image_count

    def get_unaugmented(self, indices: Indices) -> Tensor:
        return normalize_images(
            self._evaluation_pixels[indices].permute(0, 3, 1, 2), self._preprocessing
        )

    def augment_weak(self, indices: Indices, rng: Generator) -> Tensor:
        return normalize_images(self._sample_crops(indices, rng), self._preprocessing)

    def augment_strong(self, indices: Indices, rng: Generator) -> Tensor:
        return normalize_images(
            apply_strong_augmentation(self._sample_crops(indices, rng), rng), self._preprocessing
        )

    def _sample_crops(self, indices: Indices, rng: Generator) -> Tensor:
        images = self._training_pixels[indices].permute(0, 3, 1, 2)
        return apply_weak_augmentation(
            images, self._preprocessing.size, self._flip, rng, self._padding
        )
