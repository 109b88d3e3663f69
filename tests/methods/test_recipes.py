"""Tests for `--recipe original` and for logged loss values."""

import math

import numpy as np
import pytest
from PIL import Image

import fewshift
from fewshift.data.images import scan_images
from fewshift.data.preprocessing import Preprocessing
from fewshift.options.loading import load_settings
from fewshift.options.presets import METHODS
from fewshift.workflow.learner import create_learner

pytestmark = pytest.mark.usefixtures("shared_cache")


def resolve_options(method, **options):
    settings = load_settings({"source": "s", "method": method, **options})
    return settings.to_dict() | create_learner(settings.learner).method_options.model_dump()


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("ent", {"joint_pass": True, "unlabeled_batch_size": 48}),
        ("ape", {"steps": 50_000, "compare": "features"}),
        ("decota", {}),
        (
            "mcl",
            {"joint_pass": True, "unlabeled_batch_size": 48, "unlabeled_padding": 0.125}
            | {"one_step": True, "averaged": True, "steps": 50_000},
        ),
    ],
)
def test_original_recipe_changes_only_expected_options(method, expected):
    sla_options, original_options = (
        resolve_options(method, preset="office-home", recipe=recipe)
        for recipe in ("sla", "original")
    )
    changes = {
        name: value for name, value in original_options.items() if sla_options[name] != value
    }
    assert changes == expected | {"recipe": "original", "centre_crop": True}


def test_explicit_options_and_preset_steps_override_recipe():
    assert resolve_options("ape", preset="domainnet", recipe="original")["steps"] == 70_000
    options = resolve_options(
        "mcl", mode="finetune", recipe="original", method_options=["averaged=false"]
    )
    assert (options["averaged"], options["one_step"]) == (False, True)
    with pytest.raises(fewshift.InputError, match="--recipe original needs --mode finetune"):
        resolve_options("mcl", recipe="original")


@pytest.mark.parametrize("method", METHODS)
def test_original_recipe_trains_and_saves_centre_crop(method, task, tmp_path):
    overrides = {"steps": 3, "batch_size": 4, "bottleneck": False, "out": tmp_path / "run"}
    model = fewshift.fit(**task | overrides, mode="finetune", method=method, recipe="original")
    loaded = fewshift.load(tmp_path / "run")
    assert loaded.encoder.description.preprocessing.centre_crop
    recomputed = [prediction.confidence for prediction in loaded.predictions(task["unlabeled"])]
    assert recomputed == pytest.approx(
        [prediction.confidence for prediction in model.unlabeled_predictions], abs=1e-4
    )


def test_centre_crop_extracts_224_of_256_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    preprocessing = Preprocessing((224, 224), (0, 0, 0), (1, 1, 1), "bilinear", centre_crop=True)
    evaluation_pixels, training_pixels = preprocessing.resize_and_crop(
        scan_images([Image.fromarray(pixels)])[0], preprocessing.training_size
    )
    np.testing.assert_array_equal(evaluation_pixels, pixels[16:240, 16:240])
    np.testing.assert_array_equal(training_pixels, pixels)


@pytest.mark.parametrize("method", ["ent", "mme"])
def test_logged_entropy_is_unweighted(method, task):
    untrained = fewshift.fit(**task, method=method, steps=2, head_rate=1e-9)
    assert untrained.metrics["losses"][0]["entropy"] == pytest.approx(math.log(3), abs=0.35)
