"""Inference: from images to features, decisions, predictions and heat maps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from fewshift.data.images import InputImage
from fewshift.data.levels import LevelOverrides, Levels
from fewshift.data.names import LabelSpace
from fewshift.data.preprocessing import Preprocessing
from fewshift.features.encoder import Encoder
from fewshift.model.decision_rule import DecisionRule, Decisions
from fewshift.model.drift import DriftMonitor, DriftWindow
from fewshift.model.format import DESCRIPTION_FILE
from fewshift.model.head import Head
from fewshift.model.image_inputs import Images, scan_with_levels
from fewshift.model.predictions import Prediction
from fewshift.utils.arrays import Floats, find_top_indices
from fewshift.utils.errors import FewshiftError, InputError
from fewshift.utils.progress import suppress_progress

if TYPE_CHECKING:  # these import `onnx`, which is slow
    from fewshift.model.heatmaps import HeatmapGenerator
    from fewshift.patches.scorer import PatchScorer


@dataclass(eq=False, repr=False)
class Classifier:
    """The parts of a `Model` that determine its predictions."""

    classes: list[str]
    encoder: Encoder
    head: Head
    rule: DecisionRule
    levels: Levels
    patches: "PatchScorer | None" = field(default=None, kw_only=True)  # with --normal-class
    directory: Path | None = field(default=None, kw_only=True)  # from which it was loaded
    _drift_window: DriftWindow = field(default_factory=DriftWindow, init=False)

    def __getstate__(self) -> dict[str, object]:
        """The generator holds a native session that cannot be pickled, and is rebuilt on demand."""
        return {name: value for name, value in vars(self).items() if name != "heatmap_generator"}

    @cached_property
    def label_space(self) -> LabelSpace:
        """The classes, followed by `(none)`."""
        return LabelSpace(self.classes)

    @property
    def preprocessing(self) -> Preprocessing:
        """That of the input which decides between the classes."""
        return (self.patches.encoder if self.patches else self.encoder.description).preprocessing

    @cached_property
    def heatmap_generator(self) -> "HeatmapGenerator":
        """Raises `InputError` if the backbone has no faithful heat map."""
        from fewshift.model.heatmaps import HeatmapGenerator

        with translate_model_errors(self.directory):
            return HeatmapGenerator(self.encoder, self.head, len(self.classes), self.patches)

    def scan_images(self, images: Images, given: LevelOverrides | None = None) -> list[InputImage]:
        """List and hash `images`, and give this model's levels to those of more than 8 bits."""
        return scan_with_levels(images, self.levels, given or LevelOverrides())

    def predict_scanned(
        self,
        images: Sequence[InputImage],
        always_answer: bool = False,
        top: int = 1,
        monitor: DriftMonitor | None = None,
    ) -> Iterator[Prediction]:
        """Yield a prediction with the `top` classes for each result of `scan_images`."""
        for batch, decisions in self.classify_images(images, always_answer, monitor):
            yield from self.make_predictions(batch, decisions, top)

    def classify_images(
        self,
        images: Sequence[InputImage],
        always_answer: bool = False,
        monitor: DriftMonitor | None = None,
    ) -> Iterator[tuple[Sequence[InputImage], Decisions]]:
        """Yield batches with their decisions, add them to `monitor`, and warn of any drift."""
        monitor = monitor or DriftMonitor(self.rule.drift)
        for batch, features in self.encode_images(images):
            decisions = self.decide(features, always_answer)
            readable = [not image.error for image in batch]
            self._drift_window.add(
                monitor.add(features[readable], decisions.probabilities[readable])
            )
            yield batch, decisions
        if self.rule.drift and (drift := monitor.measure_drift()):
            self._drift_window.warn_if_drifted(self.rule.drift, drift)

    def encode_images(
        self, images: Sequence[InputImage]
    ) -> Iterator[tuple[Sequence[InputImage], Floats]]:
        """Yield batches of images with their features. The cache is read but not written."""
        with translate_model_errors(self.directory):
            for batch, features in self.encoder.iterate_features(images, store=False):
                if self.patches:
                    with suppress_progress():
                        features = self.patches.append_logits(features, batch, store=False)
                yield batch, features

    def decide(self, features: Floats, always_answer: bool = False) -> Decisions:
        """Apply the head and the decision rule to rows of `features`."""
        logits = self.head.compute_logits(features)
        return self.rule.decide(features, logits, len(self.classes), always_answer)

    def make_predictions(
        self, images: Sequence[InputImage], decisions: Decisions, top: int = 1
    ) -> Iterator[Prediction]:
        """Pair each of `images` with its row of `decisions`, keeping the `top` classes."""
        indices, labels = find_top_indices(decisions.probabilities, top), decisions.get_labels()
        probabilities = np.take_along_axis(decisions.probabilities, indices, axis=1).tolist()
        confidence, names = decisions.get_confidence().tolist(), self.label_space.labels
        for row, image in enumerate(images):
            if image.error:
                yield Prediction(image.name, None, None, image.error)
                continue
            ranking = [(names[k], p) for k, p in zip(indices[row], probabilities[row], strict=True)]
            if labels[row] == self.label_space.none_index:
                ranking.insert(0, (names[labels[row]], confidence[row]))
            prediction = Prediction(image.name, *ranking[0])
            prediction.digest, prediction.runners_up = image.digest, ranking[1:top]
            if decisions.review is not None:
                prediction.review = bool(decisions.review[row])
            yield prediction

    def predict_class(self, image: InputImage) -> int:
        """Return the index of the most probable class, without monitoring drift."""
        with suppress_progress():
            ((_, features),) = self.encode_images([image])
        image.require_readable()
        return int(self.decide(features).probabilities.argmax())

    def draw_heatmap(
        self, image: InputImage, label: str | None = None, max_side: int | None = None
    ) -> Image.Image:
        """Draw the evidence for `label`, or for the most probable class if that is not one."""
        generator = self.heatmap_generator
        index = self.classes.index(label) if label in self.classes else self.predict_class(image)
        return generator.draw_heatmap(image, index, max_side)

    def _decide_readable(
        self, images: Sequence[InputImage], always_answer: bool
    ) -> Iterator[Decisions]:
        for batch, decisions in self.classify_images(images, always_answer):
            for image in batch:
                image.require_readable()
            yield decisions


@contextmanager
def translate_model_errors(directory: Path | None) -> Iterator[None]:
    """A stored model is untrusted, so any exception that it causes is an input error."""
    try:
        yield
    except Exception as error:
        if directory is None or isinstance(error, FewshiftError):
            raise
        file, reason = directory / DESCRIPTION_FILE, str(error).partition("\n")[0]
        raise InputError(f"{file} does not describe a model that can be run: {reason}") from error
