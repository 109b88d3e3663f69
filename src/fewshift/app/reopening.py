"""Rebuilding a run's dataset from its directory, which may have moved or be untrusted."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from fewshift.data.dataset import Dataset, Example
from fewshift.data.findings import Finding, raise_if_fatal, report_findings
from fewshift.data.reading import make_lister
from fewshift.data.rows import HELD_OUT, Listing, Row
from fewshift.data.validation import validate_dataset
from fewshift.features.encoder import Encoder
from fewshift.features.loading import open_encoder
from fewshift.features.store import FeatureStore
from fewshift.model.format import DESCRIPTION_FILE
from fewshift.model.label_file import LABELS_FILE, LabelFile
from fewshift.model.model import Model
from fewshift.model.record import RunRecord
from fewshift.model.run_directory import RunDirectory
from fewshift.options.fields import format_flag, to_list
from fewshift.options.inputs import ROLES, Role
from fewshift.options.loading import load_settings
from fewshift.options.presets import SOLVER
from fewshift.options.settings import FIELDS, PATH_OPTIONS, RUNTIME_OPTIONS, Settings
from fewshift.ui.commands import can_be_tuned, get_given_options
from fewshift.utils.errors import InputError, format_count, format_list
from fewshift.utils.outputs import is_unchanged_output
from fewshift.workflow.earlier_runs import EarlierRun, EarlierRuns
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.fit import AppInputs, create_checked_learner, fit_into, list_inputs
from fewshift.workflow.learner import create_learner
from fewshift.workflow.solver_learner import SolverLearner

_FIT_AGAIN = "Run `fewshift fit` again with --overwrite, which keeps labels.csv."
_UPDATE_INSTEAD = " Or run `fewshift update` on it, which needs no old file, and label the result."


@dataclass(frozen=True)
class InitialState:
    data: EncodedDataset  # as if labels.csv were empty, but with the classes that it declares
    answers: dict[str, Row]  # of labels.csv, by digest, with canonical class names
    skipped_elsewhere: frozenset[str]  # the digests of the images skipped in other sheets
    # For each class that would remain without its training labels, the option that defines it.
    fixed_classes: Mapping[str, str] = field(default_factory=dict)
    source_per_class: int | None = None
    skipped_test_count: int = 0  # in other files
    can_be_tuned: bool = False


class ReopenedRun:
    def __init__(self, directory: RunDirectory, model: Model) -> None:
        self.directory, self._model = directory, model
        settings, record = _restore_settings(model, directory.path)
        inputs, label_path = settings.inputs, directory.path / LABELS_FILE
        others = [source for source in inputs.labeled if not _is_same_file(source, label_path)]
        # A file that the user did not name may be left from a fit to another target.
        self._adds_labels = record.app_added_labels or len(others) == len(inputs.labeled)
        self._settings = replace(settings, inputs=inputs.model_copy(update={"labeled": others}))
        self._final_learner = create_checked_learner(settings)
        # Tuning takes minutes, so only Finish does it. The live model uses the untuned backbone,
        # because the tuned one was trained on labels that cross-validation holds out.
        untuned = settings.learner.model_copy(update={"tune": False})
        self.learner = cast(SolverLearner, create_learner(untuned))
        self._encoder = self._open_untuned_encoder() if settings.learner.tune else model.encoder
        parent = EarlierRun.read(inputs.parent).read_dataset() if inputs.parent else None
        stored_images = parent.get_images("labeled", "unlabeled") if parent else []
        self._stored_paths = {image.digest: image.name for image in stored_images}
        self.file = self._open_label_file()
        self.renamed = inputs.rename

    def load_state(self) -> InitialState:
        """The run's features are normally in the cache."""
        settings, answers = self._read_answers(self.file)
        listed = list_inputs(settings.inputs, self.learner, answers)
        rows = answers.rows if answers else []
        listed = _remove_labels(listed, rows)
        raise_if_fatal(validate_dataset(listed).findings)
        listed.decode_images((store := FeatureStore(self._encoder)).add_images)
        self._reject_unknown_images(listed)
        raise_if_fatal((dataset := validate_dataset(listed)).findings)
        report_findings(answers.findings if answers else [])

        label_space, own_paths = dataset.label_space, {row.path for row in rows}
        digests = {i.name: i.digest for i in dataset.get_images("labeled", "unlabeled")}
        target, rows = set(digests.values()), label_space.clear_unlabeled_marks(rows)
        indices = label_space.get_indices(rows, str(self.file.path))
        return InitialState(
            EncodedDataset(dataset, store),
            {
                row.digest: replace(row, label="" if index is None else label_space.labels[index])
                for row, index in zip(rows, indices, strict=True)
                if (row.answered or row.withdraws_label) and row.digest in target
            },
            frozenset(digests[path] for path in listed.skipped - own_paths if path in digests),
            _find_fixed_classes(listed, settings),
            settings.inputs.source_per_class,
            len(listed.skipped_in_test - own_paths),
            can_be_tuned(self._model),
        )

    def finish(self) -> Model:
        """Run an ordinary `fit` with labels.csv."""
        settings, answers = self._read_answers(self._open_label_file())
        inputs = AppInputs(FeatureStore(self._encoder), answers, self._adds_labels)
        return fit_into(self.directory, settings, self._final_learner, inputs)

    def _open_label_file(self) -> LabelFile:
        lister = replace(make_lister(self._settings.inputs), stored_paths=self._stored_paths)
        return LabelFile(self.directory.path, lister)

    def _read_answers(self, file: LabelFile) -> tuple[Settings, Listing | None]:
        """Return the settings with `file` last in --labeled, and its rows for this run."""
        inputs, listing = self._settings.inputs, file.to_listing()
        if self._adds_labels and (sources := [*inputs.unlabeled, *inputs.labeled]):
            target = make_lister(inputs).index_images(sources)
            paths = {row.path: target.find_content(row.path) for row in listing.rows}
            paths |= {r.path: r.path for r in listing.rows if r.digest in self._stored_paths}
            rows = [replace(row, path=path) for row in listing.rows if (path := paths[row.path])]
            findings = listing.findings
            if foreign := [row.path for row in listing.rows if row.label and not paths[row.path]]:
                count = format_count(len(foreign), "label")
                message = f"{file.path}: left out {count} of images that are not in this target"
                findings = [*findings, Finding("foreign_labels", message, foreign)]
            listing = replace(listing, rows=rows, findings=findings)
        has_other_labels = (
            inputs.labeled or inputs.source or inputs.old_predictions or inputs.parent
        )
        if not (listing.rows or has_other_labels):
            raise InputError(f"{file.path} held this run's only labels, and now has none.")
        if not (listing.rows or listing.findings):
            return self._settings, None
        inputs = inputs.model_copy(update={"labeled": [*inputs.labeled, file.path]})
        return replace(self._settings, inputs=inputs), listing

    @property
    def _is_trusted(self) -> bool:
        """Whether it was fitted at this path on this machine."""
        return is_unchanged_output(self.directory.path / DESCRIPTION_FILE)

    def _open_untuned_encoder(self) -> Encoder:
        """An untrusted directory could name a private weights file, to get it into its model."""
        if (options := self._settings.encoder).architecture and not self._is_trusted:
            raise InputError(
                f"{self.directory.path} was fitted elsewhere, and needs the file "
                f"{options.backbone} to be tuned again. {_FIT_AGAIN}"
            )
        return open_encoder(options)

    def _reject_unknown_images(self, dataset: Dataset) -> None:
        if self._is_trusted:
            return
        if unknown := sorted(
            {i.name for i in self._model.find_unknown_images(dataset.get_images(*ROLES))}
        ):
            raise InputError(
                f"{self.directory.path} was fitted elsewhere, and leads to "
                f"{format_count(len(unknown), 'image')} that it was not fitted on: "
                f"{format_list(unknown, 3)}. {_FIT_AGAIN}"
            )


def _remove_labels(dataset: Dataset, rows: list[Row]) -> Dataset:
    """Move the images that `rows` label back to the unlabelled set."""
    labeled = {row.path for row in rows if row.label and row.picked != HELD_OUT}
    held_out = {row.path for row in rows if row.label and row.picked == HELD_OUT}
    sets = dict(dataset.sets)
    by_role: dict[Role, set[str]] = {"labeled": labeled, "test": held_out}
    for role, paths in by_role.items():
        moved = [Example(e.image, None, e.group) for e in sets[role] if e.image.name in paths]
        sets[role] = [example for example in sets[role] if example.image.name not in paths]
        sets["unlabeled"] = sets["unlabeled"] + moved
    return dataset.replace_sets(sets)


def _find_fixed_classes(dataset: Dataset, settings: Settings) -> dict[str, str]:
    """`dataset` has no label of labels.csv. A class gets the first option that defines it."""
    names, runs = dataset.classes, EarlierRuns.read(settings.inputs, settings.learner).runs
    find_index = dataset.label_space.find_index
    indices: dict[str, Iterable[int | None]] = {
        "--source": dataset.get_labels("source"),
        "an earlier run": [find_index(name) for run in runs for name in run.description.classes],
        "--validation": dataset.get_labels("validation"),
        "--test": dataset.get_labels("test"),
        "--old-predictions": dataset.old_labels.values(),
        "--new-class": map(find_index, settings.inputs.new_class),
        "--min-recall": map(find_index, settings.learner.min_recall),
        "--normal-class": map(find_index, to_list(settings.learner.normal_class)),
    }
    origins = {index: origin for origin in reversed(indices) for index in indices[origin]}
    return {name: origins[index] for index, name in enumerate(names) if index in origins}


def _restore_settings(model: Model, directory: Path) -> tuple[Settings, RunRecord]:
    # Checked first, because loading a method can run a file of code.
    if (method := model.settings.get("method")) != SOLVER:
        raise InputError(
            f"{directory} was fitted with --method {method}, which is too slow to refit after "
            f"each label. Label in a run of the default method, and give its {LABELS_FILE} to "
            "this one as --labeled; or use `fewshift suggest`."
        )
    if not ((record := model.record) and record.working_directory):
        raise InputError(
            f"{directory} does not say where its images are: it was fitted before fewshift 0.4, "
            f"or has lost its record. {_FIT_AGAIN}"
        )
    options = get_given_options(model)
    options = {k: v for k, v in options.items() if k not in RUNTIME_OPTIONS and v not in ([], None)}
    tables = {str(table): table for table in record.tables}
    for name in sorted(PATH_OPTIONS & options.keys()):
        sources = [
            tables.get(str(stored)) or _locate_input(str(stored), name, record, directory)
            for stored in to_list(options[name])
        ]
        options[name] = sources if isinstance(FIELDS[name].default, list) else sources[0]
    run: dict[str, Any] = {
        "out": directory,
        "thumbnails": record.thumbnails,
        "heatmaps": record.heatmaps,
    }
    try:
        return load_settings(options | run | {"device": model.encoder.device}), record
    except InputError as error:
        raise InputError(f"{directory / DESCRIPTION_FILE} has unusable settings: {error}") from None


def _locate_input(stored: str, option: str, record: RunRecord, directory: Path) -> str:
    """Return the path as the user would type it here, since the report shows it in commands."""
    path = os.path.normpath(os.path.join(record.working_directory or "", stored))
    path = record.relocate_path(path, os.path.abspath(directory))
    if _is_same_file(Path(path), directory / LABELS_FILE):
        if option != "labeled":
            raise InputError(
                f"The app keeps its labels in {path}, which this run has as {format_flag(option)}. "
                "Give that file another name, and fit again."
            )
    elif not os.path.exists(path):
        raise InputError(
            f"{directory} was fitted with {format_flag(option)} {path}, which is no longer there. "
            + _FIT_AGAIN
            + (_UPDATE_INSTEAD if record.features_sha256 else "")
        )
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path


def _is_same_file(source: object, path: Path) -> bool:
    return isinstance(source, Path) and source.resolve() == path.resolve()
