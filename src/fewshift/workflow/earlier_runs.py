"""Earlier runs as inputs: the `--parent` of an update, and each run in `--source`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fewshift.data.dataset import Dataset
from fewshift.data.earlier import EarlierInputs, convert_to_source
from fewshift.data.findings import Finding
from fewshift.data.images import InputImage
from fewshift.data.listing import Lister, to_absolute_path
from fewshift.model.format import DESCRIPTION_FILE, Description, read_document
from fewshift.model.label_file import check_unused_labels
from fewshift.model.model import Model
from fewshift.model.record import ImageRecord, RunRecord
from fewshift.model.run_directory import RunDirectory
from fewshift.model.stored_features import read_stored_dataset
from fewshift.options.encoder import EncoderOptions
from fewshift.options.fields import format_flag
from fewshift.options.inputs import ROLES, InputOptions
from fewshift.options.learner import LearnerOptions
from fewshift.options.loading import validate_options
from fewshift.options.presets import SOLVER
from fewshift.options.settings import Settings
from fewshift.utils.errors import InputError
from fewshift.workflow.learner import Learner

_FEATURE_OPTIONS = ("backbone", "architecture", "image_size", "centre_crop", "mean", "std")
_USE_FIT = "Run `fewshift fit` on the image files instead."


@dataclass(frozen=True)
class EarlierRun:
    directory: Path
    description: Description
    record: RunRecord

    @classmethod
    def read(cls, directory: Path) -> "EarlierRun":
        """Read a run that has stored features, without its weights."""
        document, record = read_document(directory), RunDirectory(directory).read_record()
        if not (record and record.features_sha256):
            raise InputError(
                f"{directory} has no stored features, so refitting it needs the images' pixels. "
                f"Only a run of --method {SOLVER} without --tune or --normal-class stores them, "
                f"unless it was stripped or fitted by fewshift 0.5 or earlier. {_USE_FIT}"
            )
        try:
            description = Description.model_validate(document)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(f"{directory / DESCRIPTION_FILE} is damaged: {reason}.") from None
        return cls(directory, description, record.relocate_images(to_absolute_path(directory)))

    def read_dataset(self) -> Dataset:
        return read_stored_dataset(self.directory, self.description, self.record)

    def check_unused_labels(self, dataset: Dataset) -> Iterator[Finding]:
        """Report the answers in this run's labels.csv that `dataset` lacks."""
        images = [
            ImageRecord(
                example.image.name,
                role,
                "used",
                example.image.digest,
                None if example.label is None else dataset.label_space.labels[example.label],
            )
            for role in ROLES
            for example in dataset.sets[role]
        ]
        lister = Lister(stored_paths={image.digest: image.path for image in images})
        record = RunRecord(images=images, results=None)
        return check_unused_labels(self.directory, lister, record, dataset.label_space)

    def describe_features(self) -> list[Any]:
        """Return what determines the features, apart from rounding."""
        encoders = [self.description.encoder, *self.description.extra_encoders]
        return [(each.weights_digest, each.preprocessing, each.pooled_blocks) for each in encoders]


@dataclass(frozen=True)
class EarlierRuns:
    parent: EarlierRun | None
    sources: list[EarlierRun]

    @classmethod
    def read(cls, options: InputOptions, learner: LearnerOptions) -> "EarlierRuns":
        """Raise `InputError` unless `learner` can be fitted on the runs' features together."""
        sources = [EarlierRun.read(directory) for directory in list_source_runs(options)]
        earlier = cls(EarlierRun.read(options.parent) if options.parent else None, sources)
        for run in earlier.runs:
            if not can_refit_from_features(learner):
                option = "--tune" if learner.tune else f"--method {learner.method_name}"
                raise _make_pixels_error("--normal-class" if learner.normal_class else option, run)
            if run.describe_features() != (first := earlier.runs[0]).describe_features():
                raise _make_pixels_error(f"The backbone or image size of {first.directory}", run)
        return earlier

    @property
    def runs(self) -> list[EarlierRun]:
        return [*filter(None, [self.parent]), *self.sources]

    def read_inputs(self) -> EarlierInputs:
        datasets = [self.parent.read_dataset()] if self.parent else []
        datasets += [convert_to_source(run.read_dataset()) for run in self.sources]
        return EarlierInputs(datasets, self.parent.description.settings if self.parent else {})

    def inherit_encoder_options(self, settings: Settings) -> Settings:
        """Return `settings` with the runs' backbone. Requesting another is an error."""
        if not self.runs:
            return settings
        run, requested = self.runs[0], settings.to_dict()
        stored = {name: run.description.settings.get(name) for name in _FEATURE_OPTIONS}
        for name, value in stored.items():
            if name in settings.given_names and requested[name] != value:
                raise _make_pixels_error(f"{format_flag(name)} {requested[name]}", run)
        stored |= settings.encoder.model_dump(include={"device", "precision"})
        origins = {name: f"{run.directory / DESCRIPTION_FILE}: {name}" for name in _FEATURE_OPTIONS}
        return replace(settings, encoder=validate_options(EncoderOptions, stored, origins))

    def load_model(self, options: EncoderOptions) -> Model | None:
        """Load the parent, or else the first source run. All have the same encoder."""
        if not self.runs:
            return None
        return Model.load(self.runs[0].directory, options.device, options.precision)


def list_source_runs(options: InputOptions) -> list[Path]:
    return [s for s in options.source if isinstance(s, Path) and _is_run_directory(s)]


def can_refit_from_features(options: LearnerOptions) -> bool:
    return options.method == SOLVER and not (options.tune or options.normal_class)


def select_stored_images(
    listed: Dataset, validated: Dataset, options: InputOptions, learner: Learner
) -> dict[int, InputImage]:
    """Return the images whose features a run keeps, by index in its record.

    The unlabelled images with the lowest digests are a uniform sample of all that any ancestor
    had, whichever update added them. A copy that validation excluded is not stored, since it
    cannot be confirmed again once the files are deleted.
    """
    stored = validated.replace_sets(
        {"unlabeled": validated.sets["unlabeled"][: options.max_stored]}
    )
    target_count = len(stored.get_examples("labeled", "unlabeled"))
    limit = options.source_per_class or learner.get_source_limit(len(listed.classes), target_count)
    stored = stored.subsample_source(limit) if limit else stored
    by_role = {role: set(stored.get_images(role)) for role in ROLES}
    # These stay excluded, and keep their group in case a directory lists them again.
    test_groups = {example.group for example in validated.sets["test"] if example.group}
    entries = ((role, example) for role in ROLES for example in listed.sets[role])
    return {
        index: example.image
        for index, (role, example) in enumerate(entries)
        if example.image in by_role[role]
        or (example.group in test_groups and not example.image.error)
    }


def _is_run_directory(path: Path) -> bool:
    try:
        return bool(read_document(path))
    except (InputError, OSError):
        return False


def _make_pixels_error(cause: str, run: EarlierRun) -> InputError:
    return InputError(
        f"{cause} needs the pixels of the images of {run.directory}, which stores only their "
        f"features from its own backbone. {_USE_FIT}"
    )
