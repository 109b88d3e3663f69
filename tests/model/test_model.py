import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import fewshift
from fewshift import InputError
from fewshift.data.images import scan_images
from fewshift.training import assembly
from tests.helpers import have_same_weights, list_images, read_csv, run_process


def test_moved_run_predicts_same_offline_in_new_process(task, tmp_path):
    fewshift.fit(**task, steps=8, mode="finetune", out=tmp_path / "run")
    moved = (tmp_path / "run").rename(tmp_path / "elsewhere")
    shutil.rmtree(task["source"])
    empty = str(tmp_path / "empty")
    offline_environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": empty,
        "FEWSHIFT_CACHE": empty,
    }
    out = tmp_path / "again.csv"
    result = run_process(
        "predict",
        moved,
        task["unlabeled"],
        "--out",
        out,
        "--precision",
        "float32",
        env=offline_environment,
    )
    # stderr may contain progress output on a slow machine.
    assert (result.returncode, "Warning" in result.stderr) == (0, False)
    before, after = read_csv(moved / "predictions.csv"), read_csv(out)
    assert [(r["path"], r["label"]) for r in before] == [(r["path"], r["label"]) for r in after]
    confidences = ([float(row["confidence"]) for row in rows] for rows in (before, after))
    np.testing.assert_allclose(*confidences, atol=1e-4)


def test_paths_directories_and_pil_images_predict_same(tiny_run):
    model, paths = fewshift.load(tiny_run.out, precision="float32"), list_images(tiny_run.labeled)
    expected = model.predict_proba(paths)
    assert expected.shape == (6, 3)
    np.testing.assert_allclose(expected.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_array_equal(model.predict_proba(tiny_run.labeled), expected)
    np.testing.assert_array_equal(model.predict_proba(map(Image.open, paths)), expected)
    assert model.predict(str(paths[0])) == model.predict(Image.open(paths[0])) == ["blue"]
    assert [row.label for row in model.predictions(paths)] == [p.parent.name for p in paths]
    assert model.predict([]) == []


def iter_frames_in_shared_buffer(paths):
    """Yield every image in the same array, as a camera driver does."""
    frame = np.array(Image.open(paths[0]))
    for path in paths:
        frame[:] = Image.open(path)
        yield frame


INPUT_TYPES = {
    "bytes": lambda paths: [path.read_bytes() for path in paths],
    "bytearrays": lambda paths: [bytearray(path.read_bytes()) for path in paths],
    "file objects": lambda paths: [io.BytesIO(path.read_bytes()) for path in paths],
    "frames": lambda paths: [np.asarray(Image.open(path)) for path in paths],
    "a batch of frames": lambda paths: np.stack([Image.open(path) for path in paths]),
    "float frames": lambda paths: [np.asarray(Image.open(path)) / 255 for path in paths],
    "an array of paths": lambda paths: np.array(list(map(str, paths))),
}


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_in_memory_images_match_files_singly_and_batched(tiny_run, input_type):
    model, paths = fewshift.load(tiny_run.out), list_images(tiny_run.labeled)
    expected = model.predict_proba(paths)
    np.testing.assert_array_equal(model.predict_proba(INPUT_TYPES[input_type](paths)), expected)
    np.testing.assert_allclose(
        model.predict_proba(INPUT_TYPES[input_type](paths)[0]), expected[:1], atol=1e-5
    )


def test_predict_accepts_frames_in_reused_buffer(tiny_run):
    model, paths = fewshift.load(tiny_run.out), list_images(tiny_run.labeled)
    assert model.predict(iter_frames_in_shared_buffer(paths)) == [
        path.parent.name for path in paths
    ]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (7, "must be paths, PIL images.*not int"),
        (io.StringIO("text"), "binary files, not StringIO"),
        (b"<html>", "<6 bytes>: it is not an image"),
        (np.zeros((3, 20, 20), np.uint8), r"its shape is \(3, 20, 20\)"),
    ],
)
def test_invalid_image_error_describes_input(tiny_run, image, message):
    with pytest.raises(InputError, match=message):
        fewshift.load(tiny_run.out).predict(image)


def test_save_and_load_round_trip(tiny_run, tmp_path):
    model = fewshift.load(tiny_run.out)
    model.save(tmp_path / "copy")
    model.save(tmp_path / "copy")
    for name in ("model.json", "model.safetensors", "metrics.json"):
        assert (tmp_path / "copy" / name).read_bytes() == (tiny_run.out / name).read_bytes()
    assert have_same_weights(model, fewshift.load(tmp_path / "copy"))


def test_saving_loaded_model_in_place_preserves_predictions(tiny_run, tmp_path):
    directory = shutil.copytree(tiny_run.out, tmp_path / "run")
    (directory / "metrics.json").write_text("{")
    fewshift.load(directory).save(directory, overwrite=True)
    assert read_csv(directory / "predictions.csv") == read_csv(tiny_run.out / "predictions.csv")


def test_float32_model_stays_float32_on_bfloat16_hardware(tiny_run, monkeypatch):
    monkeypatch.setattr("fewshift.networks.hardware._has_native_bfloat16", lambda device: True)
    assert fewshift.load(tiny_run.out).encoder.engine.backbone.hardware.precision == "float32"


def make_json_editor(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.safetensors", lambda data: data[:-10], "is truncated"),
        ("model.safetensors", lambda data: data[:-1] + b"?", "is truncated, damaged"),
        ("model.json", lambda data: data[:100], "is truncated"),
        ("model.json", make_json_editor(format_version=99), "has format version 99"),
        ("model.json", make_json_editor(classes=None), "is damaged: classes"),
        ("model.json", make_json_editor(classes=["one", "two"]), "does not describe"),
    ],
)
def test_corrupt_or_newer_model_error_names_file(tiny_run, tmp_path, name, corrupt, message):
    directory = shutil.copytree(tiny_run.out, tmp_path / "run")
    (directory / name).write_bytes(corrupt((directory / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name} {message}"):
        fewshift.load(directory)


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
@pytest.mark.parametrize(
    "options", [{"method": "decota"}, {"classifier": "ppc"}, {"bottleneck": False}], ids=str
)
def test_saved_model_matches_trained_method_predictions(
    loop_task, tmp_path, monkeypatch, mode, options
):
    expected, load_selected_networks = [], assembly.load_selected_networks

    def record_probabilities(plan, trainer):
        snapshot = trainer.snapshot
        z, logits = snapshot.unlabeled
        ppc_probabilities = snapshot.pseudo_centres.predict_probabilities(z, 0.6)
        expected.append(ppc_probabilities if "classifier" in options else logits.softmax(dim=1))
        return load_selected_networks(plan, trainer)

    monkeypatch.setattr(assembly, "load_selected_networks", record_probabilities)
    fewshift.fit(
        **loop_task | options | {"mode": mode, "steps": 5, "batch_size": 4}, out=tmp_path / "r"
    )
    images = sorted(
        scan_images(list(map(str, list_images(loop_task["unlabeled"])))), key=lambda p: p.digest
    )
    loaded = fewshift.load(tmp_path / "r").predict_proba([image.name for image in images])
    np.testing.assert_allclose(loaded, expected[0], atol=2e-3)
