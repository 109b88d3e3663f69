import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import fewshift
from fewshift.model import export
from tests.helpers import EXAMPLES

example = runpy.run_path(EXAMPLES / "predict_onnx.py")


@pytest.fixture
def edge_case_images(tmp_path):
    rng = np.random.default_rng(0)
    blobs = Image.fromarray(rng.integers(0, 256, (5, 7, 4), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    blobs.convert("RGB").resize((1600, 900)).save(tmp_path / "large.jpg", exif=exif)
    blobs.resize((30, 170)).save(tmp_path / "transparent.png")
    blobs.convert("L").resize((90, 20)).save(tmp_path / "grey.bmp")
    return [tmp_path / name for name in ("large.jpg", "transparent.png", "grey.bmp")]


@pytest.mark.parametrize(
    "options",
    [
        # test_several_backbones.py exports the default method on timm backbones.
        {"method": "decota", "mode": "finetune", "steps": 3, "image_size": "32x64"},
        {"method": "mme", "steps": 20, "classifier": "ppc", "backbone": "a module"},
    ],
    ids=["committee", "centres on a graph"],
)
def test_onnx_example_matches_predict_proba(task, tmp_path, cli, edge_case_images, options):
    if "backbone" in options:
        layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        options = options | {"backbone": nn.Sequential(*layers)}
    model = fewshift.fit(**task | options, out=tmp_path / "run")
    result = cli("export", tmp_path / "run", "--out", file := tmp_path / "shipped" / "model.onnx")
    assert (result.status, result.err, list(file.parent.iterdir())) == (0, "", [file])
    assert b"site-packages" not in file.read_bytes()
    classes, probabilities = example["predict"](file, edge_case_images)
    assert classes == model.classes
    np.testing.assert_allclose(probabilities, model.predict_proba(edge_case_images), atol=1e-3)


@pytest.mark.parametrize(
    ("precision", "min_megabytes", "max_megabytes"), [("float32", 50, 90), ("int8", 0, 30)]
)
def test_default_backbone_exports_in_model_precision(
    default_run, tmp_path, edge_case_images, precision, min_megabytes, max_megabytes
):
    model = fewshift.load(default_run.out, "cpu", precision)
    fewshift.export(model, file := tmp_path / "model.onnx")
    assert min_megabytes < file.stat().st_size / 10**6 < max_megabytes
    probabilities = example["predict"](file, edge_case_images)[1]
    np.testing.assert_allclose(probabilities, model.predict_proba(edge_case_images), atol=1e-3)


def test_export_precision_overrides_model_precision(default_run, tmp_path):
    model = fewshift.load(default_run.out, "cpu", "int8")
    fewshift.export(model, file := tmp_path / "model.onnx", precision="float32")
    assert file.stat().st_size > 50 * 10**6


def test_int8_export_requires_dinov2(tiny_run, tmp_path, cli):
    result = cli("export", tiny_run.out, "--out", tmp_path / "model.onnx", "--precision", "int8")
    assert (result.status, "int8 is for a frozen DINOv2" in result.err) == (2, True)


def test_exported_none_and_review_outputs_match_predict(tmp_path, monkeypatch, capsys):
    directory = Path(__file__).with_name("formats") / "3-rule"
    expected = json.loads((directory / "decisions.json").read_text())
    for colour in expected:
        Image.new("RGB", (40, 30), colour).save(tmp_path / colour, "PNG")
    fewshift.export(fewshift.load(directory), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "model.onnx", *expected])
    runpy.run_path(EXAMPLES / "predict_onnx.py", run_name="__main__")
    lines = map(str.split, capsys.readouterr().out.splitlines())
    assert {
        arguments[0]: [arguments[1], arguments[-1] == "(review)"] for arguments in lines
    } == expected


IMPORT_HOOK_SCRIPT = """
import os, runpy, sys

def report_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)  # exit before the import, so that a failing test sends no telemetry

sys.addaudithook(report_import)
"""
PREDICT = "import fewshift; fewshift.load(sys.argv[1], 'cpu').predict(sys.argv[2])"
EXPORT = "import fewshift; fewshift.export(fewshift.load(sys.argv[1], 'cpu'), 'model.onnx')"
EXAMPLE = f"runpy.run_path({str(EXAMPLES / 'predict_onnx.py')!r})"


@pytest.mark.parametrize(
    ("code", "user_value"),
    [(PREDICT, None), (PREDICT, "0"), (EXPORT, None), (EXAMPLE, None), (EXAMPLE, "0")],
    ids=["predict", "predict, enabled", "export", "example", "example, enabled"],
)
def test_onnx_runtime_telemetry_is_disabled_before_import_by_default(
    default_run, tmp_path, monkeypatch, code, user_value
):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if user_value:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", user_value)
    program = [
        sys.executable,
        "-c",
        IMPORT_HOOK_SCRIPT + code,
        default_run.out,
        default_run.labeled,
    ]
    assert subprocess.check_output(program, cwd=tmp_path, text=True).strip() == (user_value or "1")


def test_export_rejects_mismatched_outputs_and_existing_file(default_run, tmp_path, monkeypatch):
    model, file, measure_difference = (
        fewshift.load(default_run.out),
        tmp_path / "model.onnx",
        export._compute_max_difference,
    )

    def compare_with_negated_head(data, model):
        model.head.tensors["classifier.weight"] *= -1
        return measure_difference(data, model)

    monkeypatch.setattr(export, "_compute_max_difference", compare_with_negated_head)
    with pytest.raises(fewshift.FewshiftError, match="Nothing was written"):
        fewshift.export(model, file)
    assert not file.exists()
    file.write_text("in production")
    with pytest.raises(fewshift.InputError, match="--overwrite"):
        fewshift.export(model, file)
