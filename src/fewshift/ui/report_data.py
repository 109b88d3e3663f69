"""Selecting the images and the statistics that the report shows."""

from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from fewshift.data.dataset import Dataset
from fewshift.data.images import InputImage
from fewshift.data.names import NONE
from fewshift.data.rows import CANNOT_TELL
from fewshift.model.predictions import Prediction
from fewshift.model.results import LabelError, Mistake, NewClassCandidate
from fewshift.ui.accuracy import format_percent
from fewshift.utils.arrays import Floats

_MAX_IMAGES, _MAX_CLASSES = 12, 8  # in one section


class CaptionedImage(NamedTuple):
    image: InputImage
    caption: str


class DisputedClass(NamedTuple):
    """A source class of which SLA assigns `proportion` to other classes, most often to `other`."""

    name: str
    proportion: float
    other: str


class SourceDisputes(NamedTuple):
    image_count: int
    proportion: float
    classes: list[DisputedClass]
    images: list[CaptionedImage]


def select_least_confident(dataset: Dataset, predictions: list[Prediction]) -> list[CaptionedImage]:
    def format_caption(prediction: Prediction) -> str:
        ranking = [(prediction.label, prediction.confidence), *prediction.runners_up]
        return " or ".join(
            f"{name} {format_percent(probability or 0)}" for name, probability in ranking
        )

    pairs = [pair for pair in _pair_with_images(dataset, predictions) if pair[1].label != NONE]
    pairs.sort(key=lambda pair: pair[1].confidence or 0)
    return _take_distinct(CaptionedImage(image, format_caption(each)) for image, each in pairs)


def select_outliers(dataset: Dataset, predictions: list[Prediction]) -> list[CaptionedImage]:
    """The sets are sorted by digest, so a prefix is a random sample."""
    pairs = _pair_with_images(dataset, predictions)
    return _take_distinct(CaptionedImage(image, NONE) for image, p in pairs if p.label == NONE)


def select_skipped(dataset: Dataset) -> list[CaptionedImage]:
    images = (image for image in dataset.get_images("unlabeled") if image.name in dataset.skipped)
    return _take_distinct(CaptionedImage(image, CANNOT_TELL) for image in images)


def select_cluster(dataset: Dataset, candidate: NewClassCandidate) -> list[CaptionedImage]:
    images = {image.name: image for image in dataset.get_images("unlabeled")}
    return _take_distinct(CaptionedImage(images[path], "") for path in candidate.paths)


def select_label_errors(dataset: Dataset, errors: list[LabelError]) -> list[CaptionedImage]:
    images = {image.name: image for image in dataset.get_images("labeled")}
    return _take_distinct(
        CaptionedImage(images[error.path], f"labelled {error.label}, looks like {error.looks_like}")
        for error in errors
    )


def find_source_disputes(dataset: Dataset, corrections: Floats) -> SourceDisputes:
    """`corrections` are the probabilities of SLA's corrector for the first source images."""
    names = dataset.label_space.labels
    dataset = dataset if corrections.shape[1] == len(names) else dataset.drop_none_labels()
    labels = np.array(dataset.get_labels("source")[: len(corrections)])
    disputed, classes = (corrected := corrections.argmax(axis=1)) != labels, []
    for label in np.unique(labels[disputed]):
        others = corrected[disputed & (labels == label)]
        if (proportion := len(others) / int((labels == label).sum())) >= 0.01:
            other = names[np.bincount(others).argmax()]
            classes.append(DisputedClass(names[label], proportion, other))
    classes.sort(key=lambda disputed_class: -disputed_class.proportion)
    margins = corrections.max(axis=1) - corrections[np.arange(len(labels)), labels]
    source = dataset.get_images("source")
    images = _take_distinct(
        CaptionedImage(
            source[row], f"labelled {names[labels[row]]}, looks like {names[corrected[row]]}"
        )
        for row in takewhile(lambda row: disputed[row], np.argsort(-margins))
    )
    return SourceDisputes(len(labels), float(disputed.mean()), classes[:_MAX_CLASSES], images)


def sample_mistakes(mistakes: list[Mistake], max_count: int) -> dict[str, str]:
    """Return captions by path, spread evenly over the mistakes, the most frequent kind first."""
    captions = {each.path: f"{each.label}, called {each.predicted}" for each in mistakes}
    counts = Counter(captions.values())
    paths = sorted(captions, key=lambda path: (-counts[captions[path]], captions[path]))
    count = min(max_count, len(paths))
    return {path: captions[path] for path in (paths[i * len(paths) // count] for i in range(count))}


def _pair_with_images(
    dataset: Dataset, predictions: list[Prediction]
) -> list[tuple[InputImage, Prediction]]:
    by_path = {prediction.path: prediction for prediction in predictions}
    return [(image, by_path[image.name]) for image in dataset.get_images("unlabeled")]


def _take_distinct(images: Iterable[CaptionedImage]) -> list[CaptionedImage]:
    distinct: dict[str, CaptionedImage] = {}
    for captioned in images:
        distinct.setdefault(captioned.image.digest, captioned)
        if len(distinct) == _MAX_IMAGES:
            break
    return list(distinct.values())
