"""Refitting a run from its directory alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fewshift
from fewshift import InputError
from fewshift.data.digests import format_digest_cell
from tests.helpers import TINY, list_images, read_csv, write_csv, write_set, write_task


@pytest.fixture
def parent(tmp_path, monkeypatch):
    """A run in `run`, fitted on `source`, `labeled` and `unlabeled`."""
    monkeypatch.chdir(tmp_path)
    return fewshift.fit(**write_task(Path()), **TINY, alpha=0.4, out="run")


def delete_images():
    for name in ("source", "labeled", "unlabeled", "cache"):
        shutil.rmtree(name)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*")}


def list_labels(model, role="labeled"):
    return {(i.path, i.label) for i in model.record.images if i.role == role}


def test_update_equals_full_fit_without_the_old_images(parent, cli):
    new_labels, new_images = write_set(Path("more"), 1, 5, 35), write_set(Path("new"), 3, 6, 35)
    inputs = {"labeled": ["labeled", new_labels], "unlabeled": ["unlabeled", new_images]}
    expected = fewshift.fit("source", **inputs, **TINY, alpha=0.4)
    delete_images()
    before = read_files("run")
    result = cli("update", "run", "--labeled", "more", "--unlabeled", "new", "--out", "next")
    actual = fewshift.load("next")
    assert (result.status, read_files("run")) == (0, before)
    assert actual.metrics["images"] == expected.metrics["images"]
    np.testing.assert_allclose(
        actual.predict_proba("new"), expected.predict_proba("new"), atol=1e-3
    )
    assert actual.info["parent"] == parent.id != actual.id
    comparison = actual.metrics["parent_comparison"]
    assert (comparison["images"], comparison["estimated_by"]) == (9, "cross-validation")
    assert f"with its parent, {parent.id}" in result.out


def test_copies_of_deleted_test_images_are_never_trained_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs, rng = write_task(Path()), np.random.default_rng(0)
    for directory in ("test/red", "new"):
        Path(directory).mkdir(parents=True)
    for index, copy in enumerate(["labeled/red/copy.jpg", "new/copy.jpg"]):
        blobs = Image.fromarray(rng.integers(0, 256, (12, 12), np.uint8)).resize((128, 128))
        blobs.save(f"test/red/{index}.png")
        blobs.save(copy, quality=95)
    expected = fewshift.fit(**inputs, **TINY, test="test", out="run").metrics["images"]
    assert expected["labeled"] == 6
    delete_images()
    shutil.rmtree("test")
    assert fewshift.update_model("run", unlabeled="new").metrics["images"] == expected


def test_image_of_a_test_group_stays_excluded_when_a_directory_lists_it_again(tmp_path):
    inputs, header = write_task(tmp_path), ("path", "label", "group")
    rows = [(path, path.parent.name, str(path)) for path in list_images(inputs["labeled"])]
    test_row = list_images(write_set(tmp_path / "test", 1, seed=7))[0], "blue", rows[0][2]
    tables = {"labeled": rows, "test": [test_row]}
    tables = {name: write_csv(tmp_path / f"{name}.csv", r, header) for name, r in tables.items()}
    parent = fewshift.fit(**inputs | tables, **TINY, out=tmp_path / "run")
    updated = fewshift.update_model(parent, unlabeled=inputs["labeled"])
    assert parent.metrics["images"]["labeled"] == 5
    assert updated.metrics["images"] == parent.metrics["images"]


def test_suggest_passes_over_the_deleted_images_of_the_parent(parent):
    new_images = write_set(Path("new"), 2, 6, 35)
    delete_images()
    updated = fewshift.update_model("run", unlabeled=new_images, quiet=True)
    assert {Path(path).parts[-3] for path in fewshift.suggest(updated, 3)} == {"new"}


def test_only_changed_and_checked_predictions_become_labels(parent, caplog):
    rows = read_csv(Path("run/predictions.csv"))
    rows[0]["label"], rows[1]["checked"], rows[2]["checked"] = "red", "yes", "no"
    assert rows[0]["predicted"] != "red"
    write_csv(Path("edited.csv"), [row.values() for row in rows], rows[0].keys())
    delete_images()
    write_set(Path("unlabeled"), 1, seed=8)  # another image now has the path of rows[0]
    updated = fewshift.update_model("run", labeled="edited.csv", unlabeled="unlabeled")
    expected = {(row["path"], row["label"]) for row in rows[:2]}
    assert list_labels(updated) - list_labels(parent) == expected
    assert rows[0]["digest"][7:] in updated.fingerprints["with_labels"].digests
    assert updated.metrics["parent_comparison"]["images"] == 6
    assert "ignored 28 predictions" in caplog.text
    with pytest.raises(InputError, match="ignored 30 predictions"):
        fewshift.update_model("run", test="run/predictions.csv")

    header = ("path", "label", "confidence", "problem")
    write_csv(Path("old.csv"), [[row[name] for name in header] for row in rows], header)
    with pytest.raises(InputError, match="own predictions would count as labels"):
        fewshift.update_model("run", labeled="old.csv")


def test_new_label_replaces_stored_label_of_deleted_image(parent):
    path = list_images(Path("labeled"))[0].absolute()
    delete_images()
    updated = fewshift.update_model(parent, labeled={"path": [path], "label": ["red"]})
    assert list_labels(updated) ^ list_labels(parent) == {(str(path), "red"), (str(path), "blue")}
    assert "changed_labels" in [finding["kind"] for finding in updated.metrics["findings"]]


def test_reviewed_cannot_tell_withdraws_stored_label(parent):
    image = next(image for image in parent.record.images if image.role == "labeled")
    row = {"path": image.path, "label": "", "note": "cannot tell", "picked": "reviewed"}
    row["digest"] = format_digest_cell(image.digest)
    write_csv(Path("review.csv"), [row.values()], row.keys())
    updated = fewshift.update_model(parent, labeled="review.csv")
    assert list_labels(parent) - list_labels(updated) == {(image.path, image.label)}


def test_new_class_is_learned_and_the_verdict_is_to_switch(tmp_path):
    known = {"blue": "blue", "verde": "green"}
    sets = {
        name: write_set(tmp_path / name, 6, seed, names=known)
        for seed, name in enumerate(("source", "unlabeled"))
    }
    unsaved = fewshift.fit(**sets, **TINY, rename={"verde": "green"}, always_answer=True)
    labeled = write_set(tmp_path / "labeled", 3, 3, names=known | {"red": "red"})
    test = write_set(tmp_path / "test", 8, 4)
    updated = fewshift.update_model(unsaved, labeled=labeled, new_class="red", test=test)
    assert updated.classes == ["blue", "green", "red"]
    comparison = updated.metrics["parent_comparison"]
    assert updated.metrics["test"]["per_class"]["red"]["correct"] == 8
    assert comparison["other_accuracy"] <= 2 / 3 < comparison["accuracy"]
    assert (comparison["estimated_by"], comparison["verdict"]) == ("test", "switch")
    assert fewshift.update_model(updated).metrics["test"]["images"] == 24


def test_source_run_adds_its_source_and_its_labels_as_two_domains(parent):
    third = write_set(Path("third"), 4, seed=7, tint=-20)
    child = fewshift.update_model("run", out="child")
    extra = write_set(Path("extra"), 1, seed=9)
    expected = fewshift.fit([extra, "source", "labeled"], unlabeled=third, **TINY)
    delete_images()
    model = fewshift.fit(["run", "child", extra], unlabeled=third)
    domains = [image.domain for image in model.record.images if image.role == "source"]
    assert sorted(np.bincount(domains)) == [3, 6, 30]
    assert (model.info["parent"], model.info["source_runs"]) == (None, [parent.id, child.id])
    np.testing.assert_allclose(model.predict_proba(third), expected.predict_proba(third), atol=1e-3)
    assert fewshift.check("run", unlabeled=third)["images"]["source"] == 36


def test_stored_unlabeled_images_are_bounded_and_labels_are_not(parent):
    sizes, run = [], "run"
    for month in range(2):
        images = write_set(Path(f"images-{month}"), 2, 10 + month)
        fewshift.update_model(
            run, unlabeled=images, max_stored=None if month else 4, out=(run := f"run-{month}")
        )
        sizes.append(Path(run, "features.safetensors").stat().st_size)
    assert sizes[0] == sizes[1]
    fewshift.load(run).save("copy")
    counts = fewshift.update_model("copy").metrics["images"]
    assert [counts[role] for role in ("source", "labeled", "unlabeled")] == [30, 6, 4]


def test_impossible_update_is_refused_with_its_cause(parent):
    for options in (
        {"tune": True},
        {"backbone": "resnet18"},
        {"image_size": 64},
        {"method": "mme"},
    ):
        with pytest.raises(InputError, match="needs the pixels of the images of run"):
            fewshift.update_model("run", **options)
    for out in ("run", "run/next"):
        with pytest.raises(InputError, match="would change the input run"):
            fewshift.update_model("run", out=out, overwrite=True)
    with pytest.raises(InputError, match="has no stored features"):
        fewshift.update_model(fewshift.strip_model(parent, "shared"))
    file = Path("run/features.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"features\.safetensors is truncated"):
        fewshift.update_model("run")


def test_labels_left_in_the_parent_are_reported(parent, caplog):
    write_csv(Path("run/labels.csv"), [("../unlabeled/red/0.png", "red")])
    fewshift.update_model("run")
    assert "leaves out 1 label" in caplog.text


def test_earlier_format_does_not_own_a_file_named_like_a_new_result(parent):
    document = json.loads(Path("run/model.json").read_text())
    Path("run/model.json").write_text(json.dumps(document | {"format_version": 4}))
    with pytest.raises(InputError, match=r"held_out\.csv is not part of a run"):
        parent.save("run", overwrite=True)
