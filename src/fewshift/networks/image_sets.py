"""Datasets of network inputs: cached features in frozen mode, pixels in finetune mode."""

from typing import Protocol

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from fewshift.networks.hardware import copy_to_device

Indices = NDArray[np.int64]


class ImageSet(Protocol):
    """A dataset of float32 batches on the device: unaugmented (`plain`), `weak` or `strong`."""

    inference_batch_size: int

    def __len__(self) -> int: ...
    def get_unaugmented(self, indices: Indices) -> Tensor: ...
    def augment_weak(self, indices: Indices, rng: Generator) -> Tensor: ...
    def augment_strong(self, indices: Indices, rng: Generator) -> Tensor: ...


class FeatureSet:
    """Backbone features. `weak` only centres them; `strong` also applies dropout."""

    inference_batch_size = 4096

    def __init__(self, features: Tensor, dropout: float, centre: Tensor | float = 0) -> None:
        """Wrap `features`. `centre` is subtracted in `weak` and `strong`, but not in `plain`."""
        self._features, self._dropout, self._centre = features, dropout, centre

    def __len__(self) -> int:
        return len(self._features)

    def get_unaugmented(self, indices: Indices) -> Tensor:
        return self._features.index_select(0, copy_to_device(indices, self._features.device))

    def augment_weak(self, indices: Indices, rng: Generator) -> Tensor:
        return self.get_unaugmented(indices) - self._centre

    def augment_strong(self, indices: Indices, rng: Generator) -> Tensor:
        features = self.augment_weak(indices, rng)
        keep_mask = copy_to_device(
            rng.random(features.shape, np.float32) >= self._dropout, features.device
        )
        return features * keep_mask / (1 - self._dropout)
