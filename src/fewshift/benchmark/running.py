"""Plan a benchmark grid, estimate its duration, and execute its pending runs."""

import time
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewshift.benchmark.datasets import Benchmark, find_dataset
from fewshift.benchmark.grid import Grid, GridCell, RunConfig, build_run_config, expand_grid
from fewshift.benchmark.splits import Split, SplitBuilder
from fewshift.benchmark.store import Run, Store
from fewshift.data.images import InputImage
from fewshift.features.store import ImageStore
from fewshift.networks.hardware import Hardware, release_memory
from fewshift.options.loading import validate_options
from fewshift.options.presets import METHODS
from fewshift.training.modes import PixelOptions
from fewshift.utils.errors import FewshiftError, InputError, translate_memory_errors
from fewshift.utils.files import PathLike
from fewshift.utils.processes import get_process_group, run_locally
from fewshift.utils.progress import log, print_status, suppress_progress
from fewshift.workflow.check import time_encoder
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import TRAINING_VERSION, CheckpointFile, Learner, create_learner

# Runs with the same encoder and these options share an image store and its inference pass.
_IMAGE_STORE_OPTIONS = ("mode", "last_blocks", *PixelOptions._fields)


class Progress(NamedTuple):
    finished_count: int
    skipped_count: int  # already finished, or claimed by another process
    failed: list[str]


class Estimate(NamedTuple):
    pending: list[str]
    skipped_count: int
    training_hours: float
    extraction_hours: float  # upper bound: one uncached inference pass per image store


@dataclass(frozen=True)
class _Job:
    cell: GridCell
    split: Split
    learner: Learner
    image_store: ImageStore
    run: Run


def run(dataset: PathLike, out: PathLike, **options: Any) -> Progress:
    """Execute the pending runs of a grid, and store their results.

    Finished runs are skipped, interrupted runs resume from their checkpoint, and failed runs are
    retried. An exception in one run is recorded and does not stop the others.

    Parameters
    ----------
    dataset : str or path-like
        "office-home", "domainnet", "office31", "suite", or a directory of DOMAIN/CLASS/IMAGE.
    out : str or path-like
        The results directory. Several processes can share it.
    **options
        The options of `fewshift benchmark run`: `root`, `lists`, `tasks`, `shots`, `seeds`,
        `methods`, `variants`, `vary`, and options of `fit` that apply to every run.

    Returns
    -------
    Progress
        A named tuple of `finished_count`, `skipped_count`, and `failed`, which has one message
        per failed run.

    Raises
    ------
    InputError
        If an option is invalid, or a directory, split list or image is missing or unreadable.
    """
    store, processes = Store(Path(out).expanduser()), get_process_group()
    with suppress_progress(bool(options.get("quiet"))):
        split_builder, jobs = _plan_jobs(dataset, options)
        processes.run_on_leader(lambda: store.register_runs([job.run for job in jobs]))
        if not store.path.is_dir():
            raise InputError(f"--out {out} must be a directory that all nodes share.")
        finished_flags = processes.run_on_leader(
            lambda: [store.is_finished(job.run) for job in jobs]
        )
        pending = [
            job for job, is_finished in zip(jobs, finished_flags, strict=True) if not is_finished
        ]
        for image_store, images in _group_images_by_store(pending).items():
            image_store.add_images(images)
        split_builder.require_readable()

        outcomes = []
        for run_number, job in enumerate(pending, start=1):
            with store.claim_run(job.run) as is_claimed, run_locally():
                if is_claimed:
                    outcomes.append((str(job.cell), error := _execute_job(job, store)))
                    print_status(
                        f"[{run_number}/{len(pending)}] {job.cell}: {'failed' if error else 'done'}"
                    )
    outcomes = [
        outcome for process_outcomes in processes.gather(outcomes) for outcome in process_outcomes
    ]
    failed = [f"{name}: {error}" for name, error in outcomes if error]
    return Progress(len(outcomes) - len(failed), len(jobs) - len(outcomes), failed)


def dry_run(dataset: PathLike, out: PathLike, **options: Any) -> Estimate:
    """List the pending runs of a grid and estimate their duration, without writing to `out`.

    The estimate is extrapolated from a few timed training steps of each method.

    Parameters
    ----------
    dataset : str or path-like
        "office-home", "domainnet", "office31", "suite", or a directory of DOMAIN/CLASS/IMAGE.
    out : str or path-like
        The results directory. Its finished runs are excluded from the estimate.
    **options
        The same options as for `run`.

    Returns
    -------
    Estimate
        A named tuple of `pending` (one description per run), `skipped_count`, `training_hours`
        and `extraction_hours` (an upper bound that assumes an empty feature cache).

    Raises
    ------
    InputError
        If an option is invalid, or a directory, split list or image is missing or unreadable.
    """
    store = Store(Path(out).expanduser())
    with suppress_progress(bool(options.get("quiet"))):
        jobs = _plan_jobs(dataset, options)[1]
    pending = [job for job in jobs if not store.is_finished(job.run)]
    image_stores = {job.image_store for job in pending}
    seconds_per_image = {
        image_store: time_encoder(image_store.encoder) for image_store in image_stores
    }
    seconds_per_run = {}
    for job in pending:
        if (key := (id(job.cell.config), job.cell.task, job.cell.shots)) not in seconds_per_run:
            task, seconds = job.split.task, seconds_per_image[job.image_store]
            seconds_per_run[key] = job.learner.estimate_training_seconds(
                task, job.image_store, seconds, monitored=True
            )
    training_seconds = sum(
        seconds_per_run[id(job.cell.config), job.cell.task, job.cell.shots] for job in pending
    )
    images_by_store = _group_images_by_store(
        [job for job in pending if job.image_store.runs_backbone]
    )
    extraction_seconds = sum(
        seconds_per_image[image_store] * len(images)
        for image_store, images in images_by_store.items()
    )
    descriptions = [str(job.cell) for job in pending]
    return Estimate(
        descriptions, len(jobs) - len(pending), training_seconds / 3600, extraction_seconds / 3600
    )


def _plan_jobs(name: PathLike, options: dict[str, Any]) -> tuple[SplitBuilder, list[_Job]]:
    """Validate the options and input files, and return the split builder and the unique jobs."""
    options = {key: value for key, value in options.items() if value is not None}
    grid = validate_options(
        Grid, {k: options.pop(k) for k in Grid.model_fields if k in options}, {}
    )
    dataset, root = find_dataset(str(name), grid.root)
    cells = expand_grid(grid, dataset, options)
    dataset.validate_layout(root, grid.lists, [cell.task for cell in cells], grid.shots)
    split_builder, image_stores, jobs = SplitBuilder(dataset, root, grid.lists), {}, {}

    @cache
    def get_cached_split(*split_key: Any) -> tuple[Split, str]:
        split = split_builder.build_split(*split_key)
        return split, split.compute_fingerprint()

    for cell in cells:
        settings = cell.config.settings
        learner = create_learner(settings.learner.model_copy(update={"seed": cell.seed}))
        if (code_digest := learner.hash_code()) is None:
            raise InputError(
                f"--methods: define {learner.title} in a file, so that its source can be hashed."
            )
        split_seed = 0 if dataset.lists_subdirectory else cell.seed
        split_key = cell.task, cell.shots, split_seed, settings.inputs.source_per_class
        split, split_fingerprint = get_cached_split(*split_key)
        key = settings.encoder, *(getattr(settings.learner, name) for name in _IMAGE_STORE_OPTIONS)
        if key not in image_stores:
            image_stores[key] = learner.open_store(settings.encoder)
        encoder = image_stores[key].encoder.description
        versions = {
            f"code of {cell.config.title}": code_digest,
            f"images of {dataset.name} {' '.join(map(str, split_key))}": split_fingerprint,
            f"weights of {settings.encoder.backbone_names[0]} at {encoder.preprocessing.size}": (
                encoder.weights_digest[:16]
            ),
        }
        planned_run = Run(
            dataset=dataset.name,
            task=cell.task,
            shots=cell.shots,
            seed=cell.seed,
            method=cell.config.title,
            variant=cell.config.variant,
            options=cell.config.options | {"precision": encoder.precision},
            versions=versions,
            training_code=str(TRAINING_VERSION),
            classes=split.task.classes,
            departures=_find_paper_overrides(cell.config, dataset) if split.is_published else None,
        )
        jobs[planned_run.id] = _Job(cell, split, learner, image_stores[key], planned_run)
    return split_builder, list(jobs.values())


def _find_paper_overrides(config: RunConfig, dataset: Benchmark) -> dict[str, Any] | None:
    """Return the options that differ from the paper's, or None if the method is not in it."""
    if config.settings.learner.method not in METHODS:
        return None
    learner_options = config.settings.learner
    paper_config = build_run_config(
        learner_options.method,
        config.variant,
        {"preset": dataset.name, "recipe": learner_options.recipe},
    )
    overrides = {k: v for k, v in config.options.items() if paper_config.options.get(k) != v}
    overrides.pop("precision", None)
    return overrides | ({"recipe": "original"} if learner_options.recipe == "original" else {})


def _group_images_by_store(jobs: list[_Job]) -> dict[ImageStore, list[InputImage]]:
    unique_images: dict[ImageStore, dict[str, InputImage]] = {}
    for job in {(job.image_store, id(job.split)): job for job in jobs}.values():
        task = job.split.task
        unique_images.setdefault(job.image_store, {}).update(
            {image.key: image for image in task.get_images(*task.sets)}
        )
    return {store: list(images.values()) for store, images in unique_images.items()}


def run_trial(job: _Job, checkpoint: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Train one run and return its record and arrays. As in the paper, no image is rejected."""
    task, ground_truth = EncodedDataset(job.split.task, job.image_store), job.split.ground_truth
    fitted = job.learner.fit(
        task, CheckpointFile(checkpoint, {}, resume=True), assess=False, ground_truth=ground_truth
    )
    record = {name: v for name, v in fitted.results.to_dict().items() if name in Run.model_fields}
    if fitted.monitoring:
        scores, curve, arrays = fitted.monitoring
        return record | {"scores": scores, "curve": curve}, arrays
    logits = fitted.head.compute_logits(
        fitted.store.get_features(task.dataset.get_images("unlabeled"))
    )
    return record | {"scores": {"test": float(np.mean(logits.argmax(axis=1) == ground_truth))}}, {}


def _execute_job(job: _Job, store: Store) -> str | None:
    """Execute `job` and store its result or error. Return the error's last line, or None."""
    release_memory()
    start_time = time.perf_counter()
    try:
        with translate_memory_errors():
            record, arrays = run_trial(job, store.get_checkpoint_path(job.run))
    except Exception as error:  # a custom method can raise any type; the other runs continue
        message = str(error) if isinstance(error, FewshiftError) else traceback.format_exc()
        log.warning("%s failed. %s", job.cell, message)
        store.save_run(job.run.model_copy(update={"error": message}))
        return message.splitlines()[-1]
    record |= {
        "device": Hardware.select(job.image_store.device).name,
        "seconds": round(time.perf_counter() - start_time, 1),
    }
    store.save_run(job.run.model_copy(update=record), arrays)
    return None
