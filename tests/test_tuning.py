"""`--tune`: the default, with the backbone's last blocks trained too."""

import shlex

import numpy as np
import pytest
from PIL import Image
from torch import nn

import fewshift
from fewshift.training.tuning import Tuner
from fewshift.ui.commands import list_next_steps
from fewshift.utils.errors import InputError
from tests.helpers import (
    TINY,
    have_same_weights,
    list_images,
    write_patterns,
    write_set,
    write_task,
)

pytestmark = pytest.mark.usefixtures("shared_cache")

QUICK = {"image_size": 56, "device": "cpu", "tune": True, "steps": 6}


@pytest.fixture
def options(tmp_path):
    return write_task(tmp_path, write_patterns) | QUICK


@pytest.fixture
def small_options(tmp_path):
    """Few images, and no labelled target images, whose cross-validation would tune again."""
    source = write_patterns(tmp_path / "source", 3, seed=1)
    unlabeled = write_patterns(tmp_path / "unlabeled", 3, seed=3, tint=35)
    return {"source": source, "unlabeled": unlabeled} | QUICK


def list_changed_layers(options):
    frozen = fewshift.fit(**options | {"tune": False, "steps": None, "last_blocks": None})
    before, after = frozen.encoder.weights, fewshift.fit(**options).encoder.weights
    return {".".join(k.split(".")[:2]) for k in after if (after[k] != before[k]).any()}


def test_only_last_blocks_are_trained(small_options):
    assert list_changed_layers(small_options | {"last_blocks": 3}) == {
        "blocks.9",
        "blocks.10",
        "blocks.11",
    }
    assert list_changed_layers(small_options | TINY | {"last_blocks": 1}) == {"layer4.0"}


def test_tuned_model_supports_rejection_estimate_review_and_export(options, tmp_path, cli):
    outliers = options["labeled"] / "(none)"
    write_set(outliers.parent, 4, seed=9, names={outliers.name: "red"})
    model = fewshift.fit(**options, min_precision=0.6, out=tmp_path / "run")
    assert model.metrics["estimated_accuracy"]["value"] > 0.7
    assert model.metrics["review"]["more_labels_needed"] == 0

    loaded, new = fewshift.load(tmp_path / "run"), write_patterns(tmp_path / "new", 3, 7, 35)
    assert loaded.predict(new) == [image.parent.name for image in list_images(new)]
    new_outliers = write_set(tmp_path / "outliers", 3, 8, names={"a": "red"})
    assert set(loaded.predict(new_outliers)) == {"(none)"}
    assert [(p.label, p.confidence) for p in loaded.predictions(options["unlabeled"])] == [
        (p.label, pytest.approx(p.confidence, abs=1e-5)) for p in model.unlabeled_predictions
    ]
    assert cli("export", tmp_path / "run", "--out", tmp_path / "model.onnx").status == 0
    assert "--tune" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("blocks", [1, 4])
def test_head_is_fitted_on_saved_encoder_features(blocks, small_options, monkeypatch):
    results, tune = [], Tuner.tune
    monkeypatch.setattr(Tuner, "tune", lambda *a: results.append(tune(*a)) or results[-1])
    model = fewshift.fit(**small_options, precision="float32", last_blocks=blocks)
    recomputed = model.encoder.get_features(model.scan_images(small_options["source"]), store=False)
    distances = np.abs(recomputed[:, None] - results[0].features).max(axis=2).min(axis=1)
    assert distances.max() < 0.02


def test_memorised_random_labels_do_not_inflate_estimate(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(60):
        directory = tmp_path / "labeled" / "ab"[number % 2]
        directory.mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize((56, 56))
        blobs.save(directory / f"{number}.png")
    model = fewshift.fit(labeled=tmp_path / "labeled", **QUICK | {"steps": 60, "last_blocks": 1})
    images = list_images(tmp_path / "labeled")
    assert model.predict(images) == [image.parent.name for image in images]
    assert model.metrics["estimates"]["model"]["balanced_accuracy"] < 0.65


def test_seed_determines_tuned_model(small_options):
    options = small_options | TINY
    first, repeated, other = (fewshift.fit(**options, seed=seed) for seed in (0, 0, 1))
    assert have_same_weights(first, repeated)
    assert not have_same_weights(first, other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "mme"}, "--tune is for the default method"),
        ({"tune": False, "last_blocks": 2}, "--last-blocks needs --tune"),
        ({"last_blocks": 12}, "more than the 12 blocks"),
        ({"backbone": nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())}, "needs a timm ResNet"),
    ],
)
def test_unsupported_options_raise_input_error(changes, message, options):
    with pytest.raises(InputError, match=message):
        fewshift.fit(**options | changes)


def test_low_estimate_suggests_tune_command(default_run, tmp_path, cli):
    def list_tune_commands(model, accuracy):
        results = model.record.results
        estimate = results.estimate.model_copy(update={"value": accuracy})
        results = results.model_copy(update={"estimates": {"model": estimate}})
        steps = list_next_steps(model, results, tmp_path / "run")
        return [shlex.split(step.command) for step in steps if "--tune" in step.command]

    assert list_tune_commands(fewshift.load(default_run.out), 0.95) == []
    (arguments,) = list_tune_commands(fewshift.load(default_run.out), 0.7)
    assert "--steps" not in arguments
    assert cli(*arguments[1:], "--steps", 2).status == 0
    assert list_tune_commands(fewshift.load(tmp_path / "run-tuned"), 0.7) == []
