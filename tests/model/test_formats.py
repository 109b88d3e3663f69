"""Models saved by earlier releases must reproduce their recorded predictions."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fewshift
from fewshift.model.format import FORMAT_VERSION

FORMATS = Path(__file__).with_name("formats")
NAMES = sorted(directory.name for directory in FORMATS.iterdir())


def make_solid_images(colours):
    return [Image.new("RGB", (40, 30), colour) for colour in colours]


def test_every_format_version_has_fixture():
    assert {int(name.split("-")[0]) for name in NAMES} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", NAMES)
def test_stored_format_predicts_same_before_and_after_resave(name, tmp_path):
    expected = json.loads((FORMATS / name / "expected.json").read_text())
    fewshift.load(FORMATS / name, "cpu", "float32").save(tmp_path / "again")
    for directory in (FORMATS / name, tmp_path / "again"):
        model = fewshift.load(directory, "cpu", "float32")
        assert model.classes == ["blue", "green", "red"]
        probabilities = model.predict_proba(make_solid_images(expected))
        np.testing.assert_allclose(probabilities, list(expected.values()), atol=1e-3)


def test_stored_decision_rule_gives_same_decisions(caplog):
    model = fewshift.load(FORMATS / "3-rule", "cpu")
    expected = json.loads((FORMATS / "3-rule" / "decisions.json").read_text())
    assert [[row.label, row.review] for row in model.predictions(make_solid_images(expected))] == [
        *expected.values()
    ]
    assert "drift" not in caplog.text
    model.predict(make_solid_images(["#806080"] * 40))
    assert "drift" in caplog.text
