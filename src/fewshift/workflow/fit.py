"""One run of `fit`: list, validate, encode, learn, evaluate and save."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fewshift.data.checks import suggest_normal_class
from fewshift.data.dataset import Dataset
from fewshift.data.findings import raise_if_fatal, report_findings
from fewshift.data.reading import make_lister, read_dataset
from fewshift.data.rows import Listing
from fewshift.data.validation import validate_dataset
from fewshift.evaluation.comparison import OtherModel
from fewshift.features.store import FeatureStore, ImageStore
from fewshift.model.fingerprints import Fingerprints, FingerprintsByUse, Use
from fewshift.model.model import Model
from fewshift.model.predictions import Prediction
from fewshift.model.provenance import Provenance
from fewshift.model.record import RunRecord
from fewshift.model.run_directory import RunDirectory
from fewshift.model.saving import save_model
from fewshift.model.stored_features import serialize_features
from fewshift.options.fields import format_flag
from fewshift.options.frames import InMemoryTable
from fewshift.options.inputs import IMAGE_OPTIONS, ROLES, InputOptions, Role
from fewshift.options.learner import ORACLES
from fewshift.options.settings import Settings
from fewshift.ui.report import render_fit_report
from fewshift.utils.errors import InputError, format_list, translate_memory_errors
from fewshift.utils.parallel import limit_native_threads
from fewshift.utils.processes import get_process_group
from fewshift.utils.progress import (
    Callback,
    log,
    print_terminal_status,
    register_callbacks,
    suppress_progress,
)
from fewshift.workflow.earlier_runs import (
    EarlierRuns,
    can_refit_from_features,
    list_source_runs,
    select_stored_images,
)
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import CheckpointFile, Fitted, Learner, create_learner
from fewshift.workflow.results import build_provenance, collect_results, list_image_records
from fewshift.workflow.resume import build_identity, is_already_finished
from fewshift.workflow.tensorboard import open_tensorboard_callback


class AppInputs(NamedTuple):
    """What the app passes to `fit_into`, since it has opened them already."""

    store: ImageStore
    answers: Listing | None  # of labels.csv, which is last in --labeled
    added_labels: bool  # see `RunRecord.app_added_labels`


def run_fit(settings: Settings, callback: Callback | None = None) -> Model:
    """Cheap checks come first. Of several processes, only the leader writes."""
    with (
        suppress_progress(settings.run.quiet),
        translate_memory_errors(),
        limit_native_threads(),
        open_tensorboard_callback(settings.run.tensorboard) as log_to_tensorboard,
        register_callbacks(callback, log_to_tensorboard),
        ExitStack() as stack,
    ):
        learner = create_checked_learner(settings)
        directory = get_process_group().run_on_leader(lambda: _lock_output(settings, stack))
        return fit_into(directory, settings, learner)


def fit_into(
    directory: RunDirectory | None,
    settings: Settings,
    learner: Learner,
    app: AppInputs | None = None,
) -> Model:
    """`directory` is already locked."""
    processes, options = get_process_group(), settings.inputs
    earlier = EarlierRuns.read(options, settings.learner)
    settings = earlier.inherit_encoder_options(settings)
    listed = list_inputs(options, learner, app.answers if app else None, earlier)
    print_terminal_status(f"Classes: {format_list(listed.classes, 40)}.")
    other = _read_other_model(options, validate_inputs(listed, learner))

    earlier_model = earlier.load_model(settings.encoder)
    if app:
        store = app.store
    elif earlier_model:
        store = FeatureStore(earlier_model.encoder)
    else:
        store = learner.open_store(settings.encoder)
    if settings.run.heatmaps and not settings.learner.normal_class:
        store.encoder.require_heatmaps()
    identity, checkpoint = build_identity(settings, listed, learner, store), None
    if any(theirs != identity for theirs in processes.gather(identity)):
        raise InputError("The processes differ in their images, options or precision.")
    if directory:
        if processes.run_on_leader(lambda: is_already_finished(directory, identity, settings.run)):
            return Model.load(directory.path, settings.encoder.device, settings.encoder.precision)
        checkpoint = CheckpointFile(directory.checkpoint, identity, settings.run.resume)

    listed.decode_images(store.add_images)
    data = EncodedDataset(validate_inputs(listed, learner), store)  # decoding finds more problems
    report_findings(data.dataset.findings)

    fitted = learner.fit(data, checkpoint)
    report_findings(fitted.findings)

    provenance = build_provenance(data.dataset, earlier)
    model = _build_model(settings, listed, learner, data, fitted, identity, provenance)
    if can_refit_from_features(settings.learner):
        stored_images = select_stored_images(listed, data.dataset, options, learner)
        model.stored_features = serialize_features(stored_images, store)
    parent = earlier_model if earlier.parent else None
    sources = [source for name in IMAGE_OPTIONS for source in options.get_sources(name)]
    model.record = RunRecord(
        images=list_image_records(listed, data.dataset, fitted.held_out),
        results=collect_results(model, data, fitted, learner.title, other, parent),
        tables=[source for source in sources if isinstance(source, InMemoryTable)],
        working_directory=os.getcwd(),
        thumbnails=settings.run.thumbnails,
        heatmaps=settings.run.heatmaps,
        app_added_labels=bool(app and app.added_labels),
    )
    model.render_report = partial(render_fit_report, data.dataset, fitted.corrections())

    if directory:
        processes.run_on_leader(lambda: save_model(model, directory, overwrite=True))
    return model


def create_checked_learner(settings: Settings) -> Learner:
    if (corrector := settings.learner.corrector) in ORACLES:
        raise InputError(
            f"--corrector {corrector} is an oracle: it reads the true labels of the unlabelled "
            "images, which only `fewshift benchmark` has."
        )
    learner = create_learner(settings.learner)
    if warning := learner.get_option_warning():
        log.warning("%s", warning)
    given = {name for name in IMAGE_OPTIONS if settings.inputs.get_sources(name)}
    given |= {*ROLES} if settings.inputs.parent else set()  # they are checked once they are read
    learner.require_inputs(given, "--unlabeled is not given")
    return learner


def list_inputs(
    options: InputOptions,
    learner: Learner,
    answers: Listing | None = None,
    earlier: EarlierRuns | None = None,
) -> Dataset:
    """Read the dataset, with no more of the source than `learner` can use."""
    if answers:
        options = options.model_copy(update={"labeled": options.labeled[:-1]})
    earlier = earlier or EarlierRuns.read(options, learner.options)
    run_directories = [run.directory for run in earlier.sources]
    image_sources = [source for source in options.source if source not in run_directories]
    dataset = read_dataset(
        options.model_copy(update={"source": image_sources}),
        answers,
        earlier.read_inputs(),
        learner.options.normal_class,
    )
    learner.check_classes(dataset.label_space)
    if can_refit_from_features(learner.options) and not earlier.runs:
        dataset.findings.extend(suggest_normal_class(dataset.classes))
    if earlier.parent:
        dataset.findings.extend(earlier.parent.check_unused_labels(dataset))
    target_count = len({image.digest for image in dataset.get_images("labeled", "unlabeled")})
    limit = options.source_per_class or learner.get_source_limit(len(dataset.classes), target_count)
    return dataset.subsample_source(limit) if limit else dataset


def require_images(dataset: Dataset, learner: Learner, no_unlabeled_reason: str) -> None:
    given = {role for role, examples in dataset.sets.items() if examples}
    learner.require_inputs(
        {*given, *["old_predictions"] * bool(dataset.old_labels)}, no_unlabeled_reason
    )


def validate_inputs(listed: Dataset, learner: Learner) -> Dataset:
    raise_if_fatal((dataset := validate_dataset(listed)).findings)
    require_images(dataset, learner, "every image of --unlabeled is also in --labeled")
    return dataset


def _lock_output(settings: Settings, stack: ExitStack) -> RunDirectory | None:
    run = settings.run
    if not run.out:
        return None
    for earlier in filter(None, [settings.inputs.parent, *list_source_runs(settings.inputs)]):
        if run.out.resolve().is_relative_to(earlier.resolve()):
            raise InputError(
                f"--out {run.out} would change the input run {earlier}. Choose another directory."
            )
    directory = stack.enter_context(RunDirectory.lock(run.out))
    for name in IMAGE_OPTIONS:
        for source in settings.inputs.get_sources(name):
            if isinstance(source, Path):
                directory.reject_result_as_input(source, format_flag(name))
    if not (run.resume or run.overwrite):
        directory.require_unused()
    return directory


def _read_other_model(options: InputOptions, dataset: Dataset) -> OtherModel | None:
    if not options.compare:
        return None
    if not (scored := dataset.get_images("test")):
        raise InputError("--compare needs --test, the images on which to compare.")
    return OtherModel(options.compare, make_lister(options), dataset.label_space, scored)


def _build_model(
    settings: Settings,
    listed: Dataset,
    learner: Learner,
    data: EncodedDataset,
    fitted: Fitted,
    identity: dict[str, Any],
    provenance: Provenance,
) -> Model:
    store: ImageStore = fitted.store  # type: ignore[assignment]
    description = store.encoder.description
    preprocessing = description.preprocessing
    resolved = settings.to_dict() | learner.resolve_options(data)
    resolved |= {"mean": list(preprocessing.mean), "std": list(preprocessing.std)}
    resolved |= {"image_size": list(preprocessing.size), "precision": description.precision}
    model = Model(
        listed.classes,
        store.encoder,
        fitted.head,
        fitted.rule,
        listed.levels,
        _collect_fingerprints(listed, data.dataset, learner),
        resolved,
        identity,
        provenance,
        held_out_table=fitted.held_out.to_csv(listed.label_space.labels)
        if fitted.held_out
        else None,
        patches=fitted.patches,
    )
    model.provenance = model.provenance.model_copy(update={"id": model.compute_id()})

    # Every listed image gets a prediction, even if validation excluded it from training.
    images = listed.get_images("unlabeled")
    readable = [image for image in images if not image.error]
    predictions = model.make_predictions(
        readable, model.decide(store.get_features(readable)), top=2
    )
    model.unlabeled_predictions = [
        Prediction(image.name, None, None, image.error) if image.error else next(predictions)
        for image in images
    ]
    return model


def _collect_fingerprints(listed: Dataset, dataset: Dataset, learner: Learner) -> FingerprintsByUse:
    roles: dict[Use, list[Role]] = {
        "with_labels": ["source", "labeled"],
        "for_selection": ["validation"],
        "without_labels": ["unlabeled"] if learner.uses_unlabeled else [],
        "for_testing": ["test"],
    }
    used = {use: dataset.get_examples(*roles[use]) for use in roles}
    digests = {example.image.digest for examples in used.values() for example in examples}
    readable = (example for example in listed.get_examples(*ROLES) if not example.image.error)
    used["listed"] = [example for example in readable if example.image.digest not in digests]
    return {use: Fingerprints.from_examples(examples) for use, examples in used.items()}
