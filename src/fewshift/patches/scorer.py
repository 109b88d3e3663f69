"""A patch detector with its encoder: from images to logits and evidence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fewshift.data.images import InputImage
from fewshift.features.store import FeatureSource, LazyStore
from fewshift.features.tiles import PatchEncoder
from fewshift.patches.detector import PatchDetector
from fewshift.utils.arrays import Floats
from fewshift.utils.progress import suppress_progress


class PatchScorer(NamedTuple):
    encoder: PatchEncoder
    detector: PatchDetector

    def append_logits(self, features: Floats, images: Sequence[InputImage], store: bool) -> Floats:
        """Return the whole-frame `features` of `images`, followed by a column for each class."""
        chunks = map(
            self.detector.compute_logits, self.encoder.iterate_tokens(images, store, False)
        )
        empty = np.zeros((0, len(self.detector.bias)), np.float32)
        return np.hstack([features, np.vstack([empty, *chunks])])

    def compute_map(self, image: InputImage, class_index: int) -> Floats:
        """Return the result of `PatchDetector.compute_map`, in the shape of the patch grid."""
        with suppress_progress():
            (tokens,) = self.encoder.iterate_tokens([image], store=False)
        return self.detector.compute_map(tokens[0], class_index).reshape(self.encoder.grid)


class PatchStore(LazyStore):
    """Provides the features that the head of a model with a patch detector takes."""

    def __init__(self, frames: FeatureSource, scorer: PatchScorer) -> None:
        super().__init__(scorer.encoder.encoder)
        self._frames, self._scorer = frames, scorer

    def get_features(self, images: Sequence[InputImage]) -> Floats:
        return self._scorer.append_logits(self._frames.get_features(images), images, store=True)
