"""In-memory storage of the features of a run's images."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fewshift.data.images import InputImage
from fewshift.features.encoder import Encoder
from fewshift.utils.arrays import Floats


class FeatureSource(Protocol):
    """Provides image features, the only input that a learner needs in frozen mode."""

    width: int  # dimension of the backbone output, the first columns of each row
    extra_widths: tuple[int, ...]  # of the extra backbones' outputs, the last columns
    device: str

    def get_features(self, images: Sequence[InputImage]) -> Floats: ...


class ImageStore(FeatureSource, Protocol):
    encoder: Encoder  # the encoder before training
    runs_backbone: bool  # whether `add_images` runs the backbone or only decodes images

    def add_images(self, images: Sequence[InputImage]) -> None:
        """Decode or encode all `images` once, which also detects corrupt files."""


class FeatureTable:
    """A feature matrix with one row per image key in `keys`."""

    extra_widths: tuple[int, ...] = ()

    def __init__(self, keys: Sequence[str], rows: Floats, width: int, device: str = "cpu") -> None:
        self.width, self.device = width, device
        self._row_index_by_key = {key: row_index for row_index, key in enumerate(keys)}
        self._rows = rows

    def get_features(self, images: Sequence[InputImage]) -> Floats:
        return self._rows[
            np.array([self._row_index_by_key[image.key] for image in images], np.int64)
        ]


class FeatureStore:
    """Features of a frozen encoder, precomputed by `add_images` using the cache."""

    runs_backbone = True

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.width, self.device = encoder.description.width, encoder.device
        self.extra_widths = encoder.extra_widths
        self.add_images([])

    def add_images(self, images: Sequence[InputImage]) -> None:
        new_images = [image for image in images if image.features is None]
        rows = self.encoder.get_features(new_images, store=True)
        if stored := {image.key: image.features for image in images if image.features is not None}:
            rows = np.vstack([rows, *stored.values()])
        self._table = FeatureTable([*(i.key for i in new_images), *stored], rows, self.width)

    def get_features(self, images: Sequence[InputImage]) -> Floats:
        return self._table.get_features(images)


class LazyStore:
    """Features of a frozen encoder, computed on demand. Use it if few images are needed."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.width, self.device = encoder.description.width, encoder.device
        self.extra_widths = encoder.extra_widths

    def get_features(self, images: Sequence[InputImage]) -> Floats:
        return self.encoder.get_features(images, store=True)
