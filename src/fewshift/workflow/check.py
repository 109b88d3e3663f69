"""The `check` command: validate the input images and estimate the duration of `fit`."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from fewshift.data.findings import Finding
from fewshift.data.images import InputImage
from fewshift.data.preprocessing import Preprocessing
from fewshift.data.validation import validate_dataset
from fewshift.features.encoder import Encoder
from fewshift.features.store import FeatureStore
from fewshift.options.inputs import ROLES
from fewshift.options.settings import Settings
from fewshift.utils.errors import InputError
from fewshift.utils.parallel import get_thread_count, map_in_threads, split_chunks
from fewshift.utils.progress import track_progress
from fewshift.utils.timing import time_call
from fewshift.workflow.earlier_runs import EarlierRuns
from fewshift.workflow.fit import list_inputs, require_images
from fewshift.workflow.learner import create_learner


def run_check(settings: Settings) -> dict[str, Any]:
    learner = create_learner(settings.learner)
    earlier = EarlierRuns.read(settings.inputs, settings.learner)
    inputs = list_inputs(settings.inputs, learner, None, earlier)
    model = earlier.load_model(earlier.inherit_encoder_options(settings).encoder)
    store = (
        FeatureStore(model.encoder)
        if model
        else learner.open_store(settings.encoder, with_weights=False)
    )
    start_time = time.perf_counter()
    inputs.decode_images(
        lambda images: _decode_images(images, store.encoder.description.preprocessing)
    )
    estimated_seconds = time.perf_counter() - start_time  # `fit` also decodes each image once
    dataset, can_train = validate_dataset(inputs), True
    ok = not any(finding.fatal for finding in dataset.findings)
    try:
        require_images(dataset, learner, "there are none")
    except InputError as error:
        # A source-only dataset is valid for `check`. Any other missing set is fatal.
        can_train, is_source_only = False, not dataset.get_images("unlabeled", "labeled")
        kind = "no_unlabeled" if is_source_only else "method_needs"
        dataset.findings.append(Finding(kind, str(error).rstrip("."), fatal=not is_source_only))
        ok = ok and is_source_only
    if ok:
        seconds_per_image = sum(map(time_encoder, store.encoder.components))
        unique_image_count = len(
            {image.key for image in dataset.get_images(*ROLES) if image.features is None}
        )
        estimated_seconds += seconds_per_image * unique_image_count * store.runs_backbone
        estimated_seconds += (
            learner.estimate_training_seconds(dataset, store, seconds_per_image) if can_train else 0
        )
    label_counts = {role: Counter(dataset.get_labels(role)) for role in ROLES}
    return {
        "ok": ok,
        "classes": dataset.classes,
        "images": {role: len(dataset.sets[role]) for role in ROLES},
        "per_class": {
            role: {name: label_counts[role][index] for index, name in enumerate(dataset.classes)}
            for role in ROLES
            if label_counts[role]
        },
        "findings": [asdict(finding) for finding in dataset.findings],
        "device": store.device,
        "first_fit_seconds": round(estimated_seconds, 1) if ok else None,
    }


def time_encoder(encoder: Encoder) -> float:
    """Return one backbone's encoding time per image in seconds, measured on blank images."""
    image_count = max(8, 2 * get_thread_count()) if encoder.device == "cpu" else 128
    blank_pixels = np.zeros((*encoder.description.preprocessing.size, 3), np.uint8)
    images = [InputImage(blank_pixels) for _ in range(image_count)]
    return time_call(lambda: encoder.engine.encode(images, for_cache=False)) / image_count


def _decode_images(images: Sequence[InputImage], preprocessing: Preprocessing) -> None:
    images = [image for image in images if image.features is None]
    with track_progress("Decoding images", len(images)) as advance:
        for chunk in split_chunks(images, 64):
            map_in_threads(preprocessing.resize_and_crop, chunk)
            advance(len(chunk))
