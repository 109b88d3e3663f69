"""Reading a model from a directory, and validating its tensors."""

from pathlib import Path

import numpy as np

from fewshift.features.description import Tiling, Weights
from fewshift.features.loading import open_saved_encoder
from fewshift.model.classifier import translate_model_errors
from fewshift.model.decision_rule import DecisionRule
from fewshift.model.drift import DriftMonitor
from fewshift.model.fingerprints import USES, Fingerprints
from fewshift.model.head import Head, select_prefix
from fewshift.model.model import Model
from fewshift.model.run_directory import RunDirectory
from fewshift.patches.detector import PatchDetector


def load_model(directory: Path, device: str, precision: str) -> Model:
    (description, tensors, *_), stored_record = RunDirectory(directory).read_model()
    weights = select_prefix("backbone.", tensors)
    extras = [
        (extra, select_prefix(f"extra_backbones.{index}.", tensors))
        for index, extra in enumerate(description.extra_encoders)
    ]
    encoder = open_saved_encoder(description.encoder, weights, device, precision, extras)
    with translate_model_errors(directory):
        model = Model(
            description.classes,
            encoder,
            Head(select_prefix("head.", tensors), description.encoder.width),
            DecisionRule.from_tensors(select_prefix("rule.", tensors)),
            description.levels,
            {use: Fingerprints.from_tensors(f"seen.{use}", tensors) for use in USES},
            description.settings,
            description.identity,
            description.provenance,
            stored_record,
            directory=directory,
        )
        if description.tiling:
            _add_patch_scorer(model, description.tiling, select_prefix("patches.", tensors))
        _check_tensors(model)
    return model


def _add_patch_scorer(model: Model, tiling: Tiling, tensors: Weights) -> None:
    from fewshift.features.tiles import PatchEncoder
    from fewshift.patches.scorer import PatchScorer

    encoder, detector = PatchEncoder(model.encoder, tiling), PatchDetector(**tensors)
    width, score_count = model.encoder.description.width, len(detector.weight)
    if (
        detector.mean.shape != (np.prod(encoder.grid), width)
        or detector.projection.shape != (width, width)
        or detector.directions.shape != (width, score_count)
        or detector.weight.shape[1:] != detector.bias.shape
        or detector.bias.shape != (len(model.classes),)
        or not np.isfinite(detector.compute_logits(np.ones_like(detector.mean)[None])).all()
    ):
        raise ValueError("its patch detector does not match its tiling, backbone and classes")
    model.patches = PatchScorer(encoder, detector)


def _check_tensors(model: Model) -> None:
    if bool(model.patches) != ("patch_scale" in model.head.tensors):
        raise ValueError("it has only one of `tiling` and `head.patch_scale`")
    width = model.encoder.total_width + (len(model.classes) if model.patches else 0)
    features = np.ones((2, width), np.float32)
    output_count = len(model.classes) + model.rule.learnt_none
    if model.head.compute_logits(features).shape[1:] != (output_count,):
        raise ValueError("its classes are not as many as its outputs")
    decisions = model.decide(features)
    (monitor := DriftMonitor(model.rule.drift)).add(features, decisions.probabilities)
    monitor.measure_drift()
    if not np.isfinite(decisions.probabilities).all():
        raise ValueError("its head holds numbers that are not finite")
    for encoder in model.encoder.components:
        if "graph" in (description := encoder.description).architecture:
            encoder.engine.run(np.zeros((1, *description.preprocessing.size, 3), np.uint8))
