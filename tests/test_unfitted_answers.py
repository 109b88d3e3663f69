"""Commands warn when the saved model lacks an answer of `labels.csv`."""

import os
from pathlib import Path

import pytest

import fewshift
from fewshift.data.digests import format_digest_cell, hash_image_file
from tests.helpers import TINY, list_images, write_csv, write_set


@pytest.fixture
def corrected_run(tmp_path, monkeypatch):
    """A run whose labels.csv has one label changed since the fit."""
    monkeypatch.chdir(tmp_path)
    paths = list_images(write_set(Path("field"), 4, seed=2))[::2]
    rows = [[f"../{p}", p.parent.name, format_digest_cell(hash_image_file(str(p)))] for p in paths]
    Path("run").mkdir()
    labels = write_csv(Path("run/labels.csv"), rows, header := ("path", "label", "digest"))
    fewshift.fit(**TINY, labeled=labels, unlabeled="field", rename={"red": "warm"}, out="run")
    rows[0][1] = "green"
    os.utime(write_csv(labels, rows, header), (0, 0))  # as after copying the directory


def test_changed_label_is_reported_after_copy_and_move(corrected_run, cli):
    Path("field").rename("moved")
    for arguments in (("predict", "run", "moved"), ("strip", "run", "--out", "stripped")):
        assert "lacks 1 answer of" in cli(*arguments).err


def test_update_reports_a_changed_label_unless_it_is_given(corrected_run, caplog):
    fewshift.update_model("run", labeled="run/labels.csv")
    assert "leaves out" not in caplog.text
    fewshift.update_model("run")
    assert "leaves out 1 label" in caplog.text
