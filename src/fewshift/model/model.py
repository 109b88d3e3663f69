"""The public `Model`: a classifier with its provenance and its run's record."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fewshift.data.images import InputImage
from fewshift.data.listing import to_absolute_path
from fewshift.model.classifier import Classifier
from fewshift.model.drift import Drift, DriftMonitor
from fewshift.model.fingerprints import FingerprintsByUse
from fewshift.model.image_inputs import Images, OneImage
from fewshift.model.predictions import Prediction, PredictionColumns
from fewshift.model.provenance import Provenance, build_info, compute_model_id
from fewshift.model.record import RunRecord
from fewshift.model.run_directory import RunDirectory, StoredRecord
from fewshift.utils.errors import InputError, format_list
from fewshift.utils.files import PathLike


@dataclass(eq=False, repr=False)
class Model(Classifier):
    """An image classifier, as `fewshift.fit` and `fewshift.load` return it.

    It can be pickled and copied. Its methods take `images` as a directory (read in sorted order),
    a table or data frame of paths, one image, or an iterable of images. An image is a path, a PIL
    image, an RGB array of shape (height, width, 3), or a file's bytes or binary file object.

    Attributes
    ----------
    classes : list of str
        The class names, in the order of the columns of `predict_proba`.
    metrics : dict
        The content of `metrics.json`.
    id : str
        A hash of the model, which `predictions.csv` and the exported file also have.
    info : dict
        What `fewshift info --json` prints.
    """

    fingerprints: FingerprintsByUse
    settings: dict[str, Any]
    identity: dict[str, Any]  # of the run, for --resume
    provenance: Provenance
    stored_record: StoredRecord | None = None
    # Only `fit` sets these four.
    stored_features: bytes | None = None  # the content of features.safetensors
    held_out_table: bytes | None = None  # the content of held_out.csv
    unlabeled_predictions: list[Prediction] | None = None
    render_report: Callable[["Model", Path], str] | None = None
    sheets: list[Path] = field(default_factory=list)  # that `suggest` wrote from this object

    def __repr__(self) -> str:
        return f"<fewshift.Model: {len(self.classes)} classes on {self.settings.get('backbone')}>"

    @property
    def id(self) -> str:
        """The id that the model got when it was fitted."""
        return self.provenance.id

    @property
    def info(self) -> dict[str, Any]:
        """The provenance, classes and settings, as JSON values."""
        return build_info(self.provenance, self.classes, self.settings)

    def compute_id(self) -> str:
        """Hash the classes, encoder, levels, patch detector, head and decision rule."""
        encoders = [each.description.model_dump(mode="json") for each in self.encoder.components]
        tensors = self.head.tensors | self.rule.to_tensors()
        if self.patches:
            encoders.append(self.patches.encoder.tiling.model_dump())
            tensors |= self.patches.detector._asdict()
        return compute_model_id([self.classes, encoders, sorted(self.levels.items())], tensors)

    @cached_property
    def record(self) -> RunRecord | None:
        """None if only the model's two files were kept."""
        return self.stored_record.parse() if self.stored_record else None

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`, or an empty dict without a record."""
        return self.record.to_metrics() if self.record else {}

    @property
    def run_directory(self) -> Path | None:
        """The directory from which it was loaded, or else the one in which it was last saved."""
        if self.directory:  # `predict` asks, and must not parse the record
            return self.directory
        return Path(self.record.directory) if self.record and self.record.directory else None

    def get_relocated_record(self) -> RunRecord:
        """Return the record with the images' current paths, or an empty one if there is none."""
        record = self.record or RunRecord(images=[], results=None)
        return (
            record.relocate_images(to_absolute_path(self.directory)) if self.directory else record
        )

    def predict(self, images: Images, always_answer: bool = False) -> list[str]:
        """Predict a label for each image.

        Parameters
        ----------
        images
            See `Model`.
        always_answer
            Return the most probable class even for an outlier.

        Returns
        -------
        list of str
            A class name, or "(none)" for an outlier.

        Raises
        ------
        InputError
            If an image cannot be read.
        """
        batches = self._decide_readable(self.scan_images(images), always_answer)
        return [self.label_space.labels[index] for batch in batches for index in batch.get_labels()]

    def predict_proba(self, images: Images) -> NDArray[np.float32]:
        """Predict the class probabilities of each image, given that it is of some class.

        Parameters
        ----------
        images
            See `Model`.

        Returns
        -------
        ndarray of shape (n_images, n_classes)
            The columns are in the order of `classes`.

        Raises
        ------
        InputError
            If an image cannot be read.
        """
        batches = self._decide_readable(self.scan_images(images), True)
        rows = [decisions.probabilities for decisions in batches]
        return np.concatenate([np.zeros((0, len(self.classes))), *rows], dtype=np.float32)

    def predictions(self, images: Images, always_answer: bool = False) -> Iterator[Prediction]:
        """Yield each image's prediction as it is made. An unreadable image is not an error.

        Parameters
        ----------
        images
            See `Model`.
        always_answer
            Return the most probable class even for an outlier.

        Yields
        ------
        Prediction
            The tuple (path, label, confidence, problem), with the attributes `review` and `digest`.

        Raises
        ------
        InputError
            If `images` cannot be listed.
        """
        yield from self.predict_scanned(self.scan_images(images), always_answer)

    def predict_table(self, images: Images, always_answer: bool = False) -> dict[str, list[Any]]:
        """Return the columns of `predictions.csv`, in a form that `pandas.DataFrame` takes.

        Parameters
        ----------
        images
            See `Model`.
        always_answer
            Return the most probable class even for an outlier.

        Returns
        -------
        dict of str to list
            `path`, `label`, `confidence`, `problem`, `digest`, `model`, `predicted` and `checked`;
            and `review`, as booleans, for a model that marks images for review.
            An empty cell is None.

        Raises
        ------
        InputError
            If `images` cannot be listed. An unreadable image gets a `problem` instead.
        """
        return self.get_columns().to_table(self.predictions(images, always_answer))

    def compute_heatmap(self, image: OneImage, label: str | None = None) -> NDArray[np.float32]:
        """Locate the evidence for a class in one image.

        Parameters
        ----------
        image
            See `Model`.
        label
            A class name. Default: the most probable class.

        Returns
        -------
        ndarray of shape (height, width)
            Highest where the evidence is, in the image after its EXIF rotation.

        Raises
        ------
        InputError
            If the backbone has no faithful map, `label` is not a class, or `image` is unreadable.
        """
        generator, (scanned,) = self.heatmap_generator, self.scan_images([image])
        if label is None:
            index = self.predict_class(scanned)
        elif (found := self.label_space.find_index(str(label))) in range(len(self.classes)):
            index = cast(int, found)
        else:
            raise InputError(
                f"label should be one of {format_list(self.classes, 8)}; got {label!r}."
            )
        return generator.compute_heatmap(scanned, index)

    def check_drift(self, images: Images | None = None) -> Drift:
        """Measure how far images are from the model's target domain, whatever their classes.

        Parameters
        ----------
        images
            See `Model`. Unreadable ones are ignored. Default: the last 50 images that this object
            has predicted, in any number of calls.

        Returns
        -------
        Drift
            A named tuple of `score`, `threshold`, `drifted` and the count of compared `images`.

        Raises
        ------
        InputError
            If the model has no drift reference, or none of `images` can be read.
        """
        if not (reference := self.rule.drift):
            raise InputError(
                "This model cannot check drift. That needs a fit of the default method on at least "
                "30 target images."
            )
        if images is None:
            return self._drift_window.measure_drift(reference)
        monitor, scanned = DriftMonitor(reference), self.scan_images(images)
        for batch, features in self.encode_images(scanned):
            features = features[[not image.error for image in batch]]
            monitor.add(features, self.decide(features).probabilities)
        if all(image.error for image in scanned):
            raise InputError("check_drift needs at least one readable image.")
        return cast(Drift, monitor.measure_drift())

    def save(self, directory: PathLike, overwrite: bool = False) -> None:
        """Write the model, and what it has of its run's record, predictions and report.

        Parameters
        ----------
        directory
            The directory, which is created if necessary.
        overwrite
            Replace a run that is already there.

        Raises
        ------
        InputError
            If the directory holds another run or cannot be written.
        """
        from fewshift.model.saving import save_model

        with RunDirectory.lock(Path(directory).expanduser()) as locked:
            save_model(self, locked, overwrite)

    @classmethod
    def load(cls, directory: Path, device: str, precision: str) -> "Model":
        """Read and validate the model in `directory`. See `fewshift.load`."""
        from fewshift.model.loading import load_model

        return load_model(directory, device, precision)

    def find_unknown_images(self, images: Iterable[InputImage]) -> list[InputImage]:
        """Return the readable `images` that were no input of this model's run.

        An untrusted run directory could list any private file, but cannot know its digest.
        """
        known = set().union(*(each.digests for each in self.fingerprints.values()))
        return [image for image in images if image.digest not in known and not image.error]

    def get_columns(self, top: int = 1) -> PredictionColumns:
        """Return the layout of a table of predictions with the `top` most probable classes."""
        return PredictionColumns(self.id, self.rule.has_review, top)
