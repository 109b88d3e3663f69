"""`features.safetensors`: with the record, it lets a run be refitted without its images."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fewshift.data.dataset import Dataset, Example, make_sets
from fewshift.data.images import InputImage
from fewshift.data.levels import Level
from fewshift.data.names import LabelSpace
from fewshift.data.perceptual_hash import SIGNATURE_BYTES
from fewshift.features.store import FeatureSource
from fewshift.model.format import Description, read_bytes
from fewshift.model.record import RunRecord
from fewshift.model.run_directory import FEATURES_FILE
from fewshift.utils.errors import InputError


def serialize_features(images: Mapping[int, InputImage], store: FeatureSource) -> bytes:
    """The keys of `images` are indices of `RunRecord.images`."""
    signatures = b"".join(image.signature for image in images.values())
    return save(
        {
            "indices": np.array(list(images), np.int64),
            "features": store.get_features(list(images.values())),
            "signatures": np.frombuffer(signatures, np.uint8).reshape(-1, SIGNATURE_BYTES),
            "levels": np.array([i.level or (np.nan, np.nan) for i in images.values()], float),
        }
    )


def read_features_file(directory: Path, record: RunRecord) -> bytes:
    """Return the content of the file, or raise `InputError` if it is not that of `record`."""
    data = read_bytes(file := directory / FEATURES_FILE)
    if hashlib.sha256(data).hexdigest() != record.features_sha256:
        raise InputError(f"{file} is truncated, damaged or from another run.")
    return data


def read_stored_dataset(directory: Path, description: Description, record: RunRecord) -> Dataset:
    """Return the run's stored examples. Each image has its `features`."""
    data = read_features_file(directory, record)
    try:
        return _parse_dataset(data, description, record)
    except (LookupError, SafetensorError, TypeError, ValueError) as error:
        raise InputError(f"{directory / FEATURES_FILE} is damaged: {error}") from error


def _parse_dataset(data: bytes, description: Description, record: RunRecord) -> Dataset:
    tensors, label_space = load(data), LabelSpace(description.classes)
    width = description.encoder.total_width + sum(e.width for e in description.extra_encoders)
    features = tensors["features"].astype(np.float32, copy=False)
    if features.shape[1:] != (width,) or not np.isfinite(features).all():
        raise ValueError(f"each row should have {width} finite features; got {features.shape}")
    signatures = tensors["signatures"].view(np.uint8).reshape(-1, SIGNATURE_BYTES)
    columns = tensors["indices"].tolist(), features, signatures, tensors["levels"].tolist()
    sets, old_labels = make_sets({}), {}
    for index, row, signature, (black, white) in zip(*columns, strict=True):
        entry, level = record.images[index], None if np.isnan(black) else Level(black, white)
        image = InputImage(entry.path, entry.digest, None, level, signature.tobytes(), features=row)
        label = None if entry.label is None else label_space.get_index(entry.label, entry.path)
        sets[entry.role].append(Example(image, label, entry.group, entry.picked, entry.domain))
        if entry.old_label is not None:
            old_labels[entry.digest] = label_space.get_index(entry.old_label, entry.path)
    return Dataset(
        label_space,
        sets,
        levels=description.levels,
        old_labels=old_labels,
        skipped=frozenset(record.list_paths("labeled", status=["skipped"])),
        skipped_in_test=frozenset(record.list_paths("test", status=["skipped"])),
    )
