"""Infinite batch samplers. Each batch is a pure function of the seed, stream and step.

A stream has no state to checkpoint, so a resumed run, or a run of another method with the same
seed, gets identical batches.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.random import Generator
from torch import Tensor

from fewshift.networks.hardware import copy_to_device
from fewshift.networks.image_sets import ImageSet, Indices


class StreamId(IntEnum):
    """The identifier of a random number stream. Each value gives an independent sequence."""

    SOURCE = 1
    LABELED = 2
    UNLABELED = 3
    NETWORK = 4


_SHUFFLE_KEY, _AUGMENTATION_KEY = 1, 2


@dataclass(frozen=True)
class Batch:
    """A batch of unlabelled images. Each call samples a new augmentation of the same images."""

    _images: ImageSet
    _indices: Indices
    _rng: Generator

    def weak(self) -> Tensor:
        """Return a new weakly augmented view of the batch.

        Returns
        -------
        Tensor of shape (n_samples, ...)
            Float32 network inputs on the device: normalized images, features in frozen mode, or
            the frozen layers' activations with `--last-blocks`.
        """
        return self._images.augment_weak(self._indices, self._rng)

    def strong(self) -> Tensor:
        """Return a new strongly augmented view of the batch.

        Returns
        -------
        Tensor of shape (n_samples, ...)
            Network inputs with the same shape and dtype as those from `weak`.
        """
        return self._images.augment_strong(self._indices, self._rng)


@dataclass(frozen=True)
class LabeledBatch(Batch):
    """A batch of labelled images.

    Attributes
    ----------
    labels : Tensor of shape (n_samples,)
        The class index of each image.
    """

    labels: Tensor


@dataclass(frozen=True)
class LabeledSet:
    images: ImageSet
    labels: Tensor


class Stream:
    """A batch sampler that reshuffles every epoch and drops the last incomplete batch.

    `batch_size` is capped at the dataset size.
    """

    def __init__(self, images: ImageSet, stream_id: StreamId, seed: int, batch_size: int) -> None:
        self._images = images
        self._seed_prefix = (seed, stream_id)
        self._batch_size = min(batch_size, len(images))
        self._epoch_permutation: tuple[int, Indices] | None = None

    def sample_indices(self, step: int) -> Indices:
        if len(self._images) == 1:
            return np.zeros(2, np.int64)  # BatchNorm needs at least 2 samples
        epoch, batch_index = divmod(step - 1, len(self._images) // self._batch_size)
        if self._epoch_permutation is None or self._epoch_permutation[0] != epoch:
            self._epoch_permutation = (
                epoch,
                self._create_rng(_SHUFFLE_KEY, epoch).permutation(len(self._images)),
            )
        return self._epoch_permutation[1][batch_index * self._batch_size :][: self._batch_size]

    def sample_batch(self, step: int) -> Batch:
        return Batch(
            self._images, self.sample_indices(step), self._create_rng(_AUGMENTATION_KEY, step)
        )

    def sample_labeled_batch(self, step: int, labels: Tensor) -> LabeledBatch:
        indices = self.sample_indices(step)
        rng = self._create_rng(_AUGMENTATION_KEY, step)
        return LabeledBatch(
            self._images, indices, rng, labels[copy_to_device(indices, labels.device)]
        )

    def _create_rng(self, purpose_key: int, counter: int) -> Generator:
        return np.random.default_rng([*self._seed_prefix, purpose_key, counter])


def split_batches(images: ImageSet, max_images: int | None = None) -> list[Indices]:
    """Return sequential index batches for all `images`, or for the first `max_images`."""
    indices = np.arange(len(images))[:max_images]
    return np.split(indices, range(0, len(indices), images.inference_batch_size))[1:]
