"""A repeated `--backbone`, from the options to the exported file."""

import json
import pickle
import runpy
import shlex

import numpy as np
import pytest

import fewshift
from fewshift.app.reopening import ReopenedRun
from fewshift.model.run_directory import RunDirectory
from fewshift.options.loading import load_settings
from fewshift.options.settings import format_fit_command
from fewshift.utils.errors import InputError
from tests.conftest import create_run
from tests.helpers import (
    EXAMPLES,
    TINY,
    TINY_BACKBONE,
    have_same_weights,
    list_images,
    to_flags,
    write_set,
)

pytestmark = pytest.mark.usefixtures("shared_cache", "memoized_export")

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
BACKBONES = [TINY_BACKBONE, f"{TINY_BACKBONE}@32x64"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return create_run(tmp_path_factory.mktemp("backbones"), **TINY | {"backbone": BACKBONES})


def compute_features(model, directory):
    return model.encoder.get_features(model.scan_images(directory), store=False)


def assert_export_matches(model, images, file, precision="auto"):
    fewshift.export(model, file, precision=precision)
    _, probabilities = runpy.run_path(str(EXAMPLES / "predict_onnx.py"))["predict"](file, images)
    np.testing.assert_allclose(probabilities, model.predict_proba(images), atol=1e-3)


@pytest.mark.parametrize("backbone", ["resnet34.tv_in1k@48", ["resnet34.tv_in1k@48"]])
def test_one_backbone_is_stored_as_a_name_and_an_image_size(backbone):
    options = {"source": ".", "mode": "finetune"}
    expected = load_settings(options | {"image_size": 48}).to_dict()
    assert load_settings(options | {"backbone": backbone}).to_dict() == expected


def test_config_options_apply_to_the_first_backbone(tmp_path):
    (config := tmp_path / "config.toml").write_text(
        'backbone = ["mine.pth@64", "b", "c@32"]\narchitecture = "resnet18"\nmean = "0,0,0"'
    )
    split = load_settings({"source": ".", "config": config}).encoder.split_backbones()
    assert [(each.backbone, each.architecture, each.image_size, each.mean) for each in split] == [
        (str(tmp_path / "mine.pth"), "resnet18", (64, 64), (0, 0, 0)),
        ("b", None, None, None),
        ("c", None, (32, 32), None),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mme"}, "--method mme takes one --backbone; got 2"),
        ({"mode": "finetune"}, "--method mme takes one --backbone; got 2"),
        ({"tune": True}, "--tune takes one --backbone; got 2"),
        ({"backbone": []}, "--backbone should have 1 to 8 values"),
        ({"backbone": ["a"] * 9}, "--backbone should have 1 to 8 values"),
        ({"backbone": ["a", "b@4"]}, "--backbone should have image sides of 8 to"),
        ({"backbone": ["a", "b.pth"]}, "weights file only as its first value"),
    ],
)
def test_invalid_options_are_rejected_before_reading_images(options, message):
    with pytest.raises(InputError, match=message):
        fewshift.fit("missing", **{"backbone": BACKBONES} | options)


def test_features_are_concatenated_and_cached_per_backbone(task, backbone_passes):
    singles = [fewshift.fit(**task | {"backbone": backbone}) for backbone in BACKBONES]
    backbone_passes.clear()
    model = fewshift.fit(**task | {"backbone": BACKBONES})
    assert not backbone_passes
    expected = np.hstack([compute_features(single, task["unlabeled"]) for single in singles])
    np.testing.assert_array_equal(compute_features(model, task["unlabeled"]), expected)
    assert model.rule.known.proper.shape[1] == singles[0].encoder.total_width
    assert model.metrics["patch_statistics_share"] == 0


@pytest.mark.parametrize(
    ("patch_statistics", "expected_proportions"), [(True, [0.25, 0.25, 0.5]), (False, [0.5, 0.5])]
)
def test_backbones_have_equal_weight(task, patch_statistics, expected_proportions):
    model = fewshift.fit(
        **task | {"backbone": [f"{DINOV2}@28", BACKBONES[1]]},
        method_options={"patch_statistics": patch_statistics},
    )
    tensors, total_width = model.head.tensors, model.encoder.total_width
    proportions = [
        tensors[f"blocks.{index}.weight"] ** 2 for index in range(len(expected_proportions))
    ]
    assert proportions == pytest.approx(expected_proportions)
    assert tensors[f"blocks.{len(proportions) - 1}.columns"].tolist() == [5 * 384, total_width]


def test_loaded_model_predicts_as_the_fitted_one(task, tmp_path):
    model = fewshift.fit(**task | {"backbone": BACKBONES}, out=tmp_path / "run")
    expected = model.predict_proba(task["unlabeled"])
    for copy in (fewshift.load(tmp_path / "run"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_proba(task["unlabeled"]), expected)


def test_model_with_one_backbone_stores_no_extra_encoders(tiny_run):
    assert "extra_encoders" not in json.loads((tiny_run.out / "model.json").read_text())


def test_unreadable_image_is_reported(run):
    predictions = fewshift.load(run.out).predictions([b"text", list_images(run.unlabeled)[0]])
    assert [prediction.label for prediction in predictions] == [None, "blue"]


def test_commands_accept_several_backbones(cli, task, tmp_path):
    flags, out = to_flags(**task | {"backbone": BACKBONES}), tmp_path / "run"
    assert cli("check", *flags).status == 0
    assert " and ".join(BACKBONES) in cli("fit", *flags, "--out", out).out
    assert json.loads(cli("evaluate", out, task["unlabeled"], "--json").out)["accuracy"] > 0.9
    assert cli("suggest", out, "--count", 3, "--out", tmp_path / "sheet.csv").status == 0
    command = format_fit_command(fewshift.load(out).settings, str(tmp_path / "again"))
    assert cli(*shlex.split(command)[1:]).status == 0
    assert have_same_weights(fewshift.load(out), fewshift.load(tmp_path / "again"))


def test_resume_rejects_another_image_size(task, tmp_path):
    task |= {"backbone": BACKBONES, "out": tmp_path / "run", "resume": True}
    assert have_same_weights(fewshift.fit(**task), fewshift.fit(**task))
    with pytest.raises(InputError, match=r"--backbone was .*@32x64"):
        fewshift.fit(**task | {"backbone": [TINY_BACKBONE, f"{TINY_BACKBONE}@32"]})


def test_app_refits_with_all_backbones(task, tmp_path):
    model = fewshift.fit(**task | {"backbone": BACKBONES}, out=(out := tmp_path / "run"))
    with RunDirectory.lock(out) as directory:
        reopened = ReopenedRun(directory, fewshift.load(out))
        assert reopened.load_state().data.problem.extra_widths == model.encoder.extra_widths
        assert have_same_weights(reopened.finish(), model)
    assert fewshift.load(out).settings == model.settings


def test_export_has_an_input_for_each_backbone(run, tmp_path):
    images = list_images(run.unlabeled)
    assert_export_matches(fewshift.load(run.out), images, tmp_path / "model.onnx")


def test_int8_applies_only_to_dinov2(task, tmp_path):
    task |= {"source": None, "unlabeled": write_set(tmp_path / "few", 2, seed=3, tint=35)}
    backbones = [f"{DINOV2}@28", BACKBONES[1], f"{DINOV2}@42"]
    options = {"backbone": backbones, "precision": "int8", "device": "cpu", "out": tmp_path / "run"}
    fitted, loaded = fewshift.fit(**task | options), fewshift.load(options["out"], "cpu", "int8")
    for model in (fitted, loaded):
        precisions = [encoder.description.precision for encoder in model.encoder.components]
        assert precisions == ["int8", "float32", "int8"]
    assert_export_matches(loaded, list_images(task["labeled"]), tmp_path / "model.onnx")
