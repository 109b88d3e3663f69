import random
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

import fewshift
from fewshift import InputError
from fewshift.options.presets import METHODS
from tests.helpers import (
    QUICK_LOOP,
    TINY,
    have_same_weights,
    list_images,
    read_csv,
    write_csv,
    write_patterns,
    write_set,
    write_task,
)

pytestmark = pytest.mark.usefixtures("shared_cache")

# The paper's learning rates are for a network 50 times larger, and are unstable here.
SHORT_TRAINING = TINY | {"steps": 30, "batch_size": 8, "head_rate": 0.002, "backbone_rate": 0.0001}


def measure_target_accuracy(options, method, **overrides):
    if method == "ape":  # the paper's radius is for 224 px
        overrides["method_options"] = {"radius": 3}
    if method == "mcl":  # its losses use batch statistics, which are unstable at a size of 8
        overrides["batch_size"] = 16
    model = fewshift.fit(**options | overrides, method=method)
    return fewshift.evaluate(model, options["unlabeled"])["accuracy"]


@pytest.mark.parametrize(
    ("method", "sla", "mode"),
    # Every method is also finetuned below, where its warm-up steps run without SLA.
    [*product(METHODS, [True, False], ["frozen"]), *product(["st", "mme"], [False], ["finetune"])],
)
def test_method_learns_target(tmp_path, method, sla, mode):
    options = write_task(tmp_path, write_patterns) | SHORT_TRAINING
    assert measure_target_accuracy(options, method, sla=sla, mode=mode) >= 0.9


@pytest.fixture
def permuted_task(tmp_path):
    """A finetuning task whose target has permuted colour channels.

    Frozen features are nearly invariant to this shift; test_estimator.py has their control.
    """
    options = write_task(tmp_path, write_patterns) | SHORT_TRAINING | {"mode": "finetune"}
    for path in list_images(options["labeled"]) + list_images(options["unlabeled"]):
        Image.fromarray(np.roll(np.asarray(Image.open(path)), 1, axis=2)).save(path)
    return options


@pytest.mark.parametrize("method", METHODS)
def test_finetuned_method_with_sla_learns_permuted_target(permuted_task, method):
    assert measure_target_accuracy(permuted_task, method, sla=True) >= 0.9


def test_source_only_control_fails_on_permuted_target(permuted_task):
    source_only = {"labeled": None, "unlabeled": None, "sla": False}
    assert measure_target_accuracy(permuted_task, "st", **source_only) <= 0.75


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_seed_determines_weights_and_global_rng_is_unchanged(loop_task, mode):
    loop_task |= {"mode": mode, "method": "cdac", "steps": 4, "batch_size": 4}
    state = torch.get_rng_state()
    first = fewshift.fit(**loop_task)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert have_same_weights(first, fewshift.fit(**loop_task))
    assert not have_same_weights(first, fewshift.fit(**loop_task, seed=1))


@pytest.mark.parametrize("options", [{}, QUICK_LOOP], ids=["default", "loop"])
def test_directory_and_csv_inputs_give_same_weights(task, tmp_path, monkeypatch, options):
    task |= options
    from_directories = fewshift.fit(**task)
    monkeypatch.setenv("FEWSHIFT_CACHE", str(tmp_path / "another"))
    for role in ("source", "labeled", "unlabeled"):
        rows = [(path.relative_to(tmp_path), path.parent.name) for path in list_images(task[role])]
        random.Random(0).shuffle(rows)
        task[role] = write_csv(tmp_path / f"{role}.csv", rows)
    assert have_same_weights(from_directories, fewshift.fit(**task))


@pytest.mark.parametrize("options", [{}, QUICK_LOOP], ids=["default", "loop"])
def test_test_set_and_unlabeled_directory_names_do_not_affect_weights(task, tmp_path, options):
    task |= options
    baseline = fewshift.fit(**task)
    assert baseline.metrics["test"] is None
    mislabeled = write_set(
        tmp_path / "test", 3, seed=8, tint=35, names={"red": "blue", "green": "green"}
    )
    (task["unlabeled"] / "red").rename(task["unlabeled"] / "anything")
    with_test_set = fewshift.fit(**task, test=mislabeled)
    assert have_same_weights(baseline, with_test_set)
    estimate = with_test_set.metrics["estimated_accuracy"]
    assert estimate["low"] < estimate["value"] == 0.5 < estimate["high"]


@pytest.mark.parametrize(
    ("method", "label_count"), [(m, n) for m in METHODS for n in (0, 1) if (m, n) != ("decota", 0)]
)
def test_fit_accepts_zero_or_one_target_label(loop_task, tmp_path, method, label_count):
    rows = [(loop_task["labeled"] / "red/0.png", "red" if label_count else "")]
    loop_task |= {"labeled": write_csv(tmp_path / "l.csv", rows), "method": method, "steps": 10}
    model = fewshift.fit(**loop_task)
    assert model.metrics["images"]["labeled"] == label_count
    assert ("labeled" in model.metrics["losses"][-1]) == (label_count and method != "ape")


def test_finetune_handles_one_image_with_1x1_batchnorm_input(loop_task, tmp_path):
    loop_task["labeled"] = write_csv(
        tmp_path / "l.csv", [(loop_task["labeled"] / "red/0.png", "red")]
    )
    model = fewshift.fit(**loop_task | {"image_size": 32, "steps": 2}, mode="finetune")
    assert np.isfinite(model.metrics["losses"][-1]["labeled"])


@pytest.mark.parametrize(
    ("method", "method_name"), [(None, "spread"), ("mme", "MME"), ("cdac", "CDAC"), ("st", "SLA")]
)
def test_missing_unlabeled_set_is_reported_before_reading_inputs(method, method_name):
    with pytest.raises(InputError, match=f"{method_name} needs unlabelled target images"):
        fewshift.fit(source="never looked at", method=method)


def test_unknown_class_is_rejected_before_feature_extraction(task, backbone_passes):
    (task["labeled"] / "green").rename(task["labeled"] / "gren")
    with pytest.raises(InputError, match=r"'gren' is not one of.*Did you mean 'green'"):
        fewshift.fit(**task)
    assert backbone_passes == []


@pytest.mark.parametrize(("steps", "warmup", "interval"), [(1, 0, 1), (200, 10, 10)])
def test_warmup_and_interval_scale_with_steps(loop_task, steps, warmup, interval):
    loop_task |= {"steps": steps, "method": "mme"}
    model = fewshift.fit(**loop_task)
    assert (model.settings["warmup"], model.settings["interval"]) == (warmup, interval)
    assert not have_same_weights(model, fewshift.fit(**loop_task, alpha=0))


def test_minimum_interval_scales_with_unlabeled_count(loop_task):
    write_set(loop_task["unlabeled"], 50, seed=6)
    assert fewshift.fit(**loop_task | {"steps": 2}, mode="finetune").settings["interval"] == 4


@pytest.mark.parametrize("options", [{}, {"mode": "finetune", "steps": 2}], ids=str)
def test_corrupt_images_are_logged_skipped_and_flagged(task, tmp_path, caplog, options):
    corrupt_path = task["unlabeled"] / "red/0.png"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:200])  # the header stays valid
    shutil.copy(corrupt_path, task["source"] / "blue/copy.png")
    model = fewshift.fit(**task, **options, out=tmp_path / "run")
    assert (model.metrics["images"]["source"], model.metrics["images"]["unlabeled"]) == (30, 29)
    assert str(corrupt_path) in caplog.text
    rows = read_csv(tmp_path / "run/predictions.csv")
    assert len(rows) == 30
    assert [(row["path"], row["label"]) for row in rows if row["problem"]] == [
        (str(corrupt_path), "")
    ]
    with pytest.raises(InputError, match=r"Cannot read .*0\.png"):
        model.predict([corrupt_path])


def test_target_white_level_is_estimated_saved_and_reused(task, tmp_path):
    for role in ("source", "labeled", "unlabeled"):
        for path in list_images(task[role]):
            grey = np.asarray(Image.open(path).convert("L")).astype(np.uint16)
            Image.fromarray(grey * (257 if role == "source" else 16)).save(path)
    fewshift.fit(**task, out=tmp_path / "run")
    model = fewshift.load(tmp_path / "run")
    assert model.levels == {"integer": (0, 4095)}
    dim = np.random.default_rng(0).integers(40, size=(30, 30), dtype=np.uint8)
    high_depth = np.rint(dim / 255 * 4095).astype(np.uint16)
    probabilities = [model.predict_proba(Image.fromarray(pixels)) for pixels in (dim, high_depth)]
    np.testing.assert_array_equal(*probabilities)


def test_output_directory_inside_input_is_not_listed(task):
    first = fewshift.fit(**task, out=task["source"] / "run")
    assert have_same_weights(
        first, fewshift.fit(**task, out=task["source"] / "run", overwrite=True)
    )
    assert first.classes == ["blue", "green", "red"]


def test_loop_methods_exclude_none_labels(loop_task):
    closed_set_model = fewshift.fit(**loop_task)
    for seed, role in enumerate(["source", "labeled"], start=7):
        write_set(loop_task[role], 2, seed, tint=-40, names={"(none)": "green"})
    model = fewshift.fit(**loop_task)
    assert have_same_weights(model, closed_set_model)
    assert "(none)" not in model.predict(loop_task["labeled"])


def test_none_labels_do_not_satisfy_labeled_requirement(loop_task, tmp_path):
    labeled = write_set(tmp_path / "outliers", 2, seed=5, names={"(none)": "green"})
    with pytest.raises(InputError, match="DECOTA needs labelled target images"):
        fewshift.fit(**loop_task | {"labeled": labeled, "method": "decota"})


@pytest.mark.parametrize(("per_class", "is_calibrated"), [(0, False), (10, True)])
def test_loop_calibrates_review_threshold_on_validation_set(tmp_path, per_class, is_calibrated):
    options = write_task(tmp_path, write_patterns) | QUICK_LOOP | {"min_precision": 0.8}
    if per_class:
        options["validation"] = write_patterns(tmp_path / "validation", per_class, 4, tint=35)
    review = fewshift.fit(**options).metrics["review"]
    assert (review["answered"] > 0.5, review["more_labels_needed"] == 0) == (
        is_calibrated,
        is_calibrated,
    )
