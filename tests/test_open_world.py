"""End-to-end tests of outliers, new classes, review thresholds and drift detection."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

import fewshift
from fewshift.features.onnx_session import open_session
from tests.helpers import (
    TINY,
    list_images,
    read_csv,
    to_flags,
    write_csv,
    write_patterns,
    write_task,
)

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture
def separable_task(tmp_path):
    return write_task(tmp_path, write_patterns) | TINY


def test_outliers_review_and_drift_on_real_images(real_data, tmp_path, cli):
    def write_label_csv(name, paths):
        return write_csv(tmp_path / f"{name}.csv", [(path, path.parent.name) for path in paths])

    def list_shuffled_images(directory):
        paths = sorted((real_data / "sites" / directory).rglob("*.jpg"))
        return np.random.default_rng(0).permutation(paths).tolist()

    waste, leaves, run = (
        list_shuffled_images("waste/target"),
        list_shuffled_images("corn/target"),
        tmp_path / "run",
    )
    sets = {"source": list_shuffled_images("waste/source")[:80], "labeled": waste[:60]}
    sets["unlabeled"] = waste[60:150] + leaves[:25]
    options = {name: write_label_csv(name, paths) for name, paths in sets.items()}
    assert cli("fit", *to_flags(**options, image_size=112, min_precision=0.7, out=run)).status == 0

    held_out = write_label_csv("held-out", waste[150:200] + leaves[25:35])
    result = cli("predict", run, held_out, "--out", tmp_path / "p.csv")
    rows = read_csv(tmp_path / "p.csv")
    is_outlier = [row["label"] == "(none)" for row in rows]
    assert (result.err, sum(is_outlier[:50]) <= 1, sum(is_outlier[50:]) >= 9) == ("", True, True)
    auto_accepted_correct = [
        f"/{row['label']}/" in row["path"] for row in rows if row["review"] == "no"
    ]
    assert len(auto_accepted_correct) > 20
    assert np.mean(auto_accepted_correct) >= 0.7
    assert "(none)" not in cli("predict", run, held_out, "--always-answer").out

    model = fewshift.load(run)
    assert "(none)" not in model.classes
    fewshift.export(model, tmp_path / "m.onnx", precision="int8")
    preprocessing, session = (
        model.encoder.description.preprocessing,
        open_session((tmp_path / "m.onnx").read_bytes()),
    )
    pixels = np.stack(
        [preprocessing.resize_and_crop(image)[0] for image in model.scan_images(held_out)]
    )
    none, review = session.run(["none", "review"], {"images": preprocessing.normalize(pixels)})
    assert (none.tolist(), review.tolist()) == (is_outlier, [r["review"] == "yes" for r in rows])

    (degraded := tmp_path / "degraded").mkdir()
    for index, path in enumerate(waste[150:200]):
        blurred = Image.open(path).filter(ImageFilter.GaussianBlur(8))
        ImageEnhance.Brightness(blurred).enhance(0.4).save(degraded / f"{index}.png")
    assert "drift" in cli("predict", run, degraded).err


def test_none_label_is_learned_and_scored(separable_task, tmp_path, cli):
    shutil.rmtree(separable_task["source"] / "red")
    test = write_patterns(tmp_path / "test", 4, seed=7, tint=35)
    for directory in (separable_task["labeled"], test):
        (directory / "red").rename(directory / "(None)")
    model = fewshift.fit(**separable_task, out=tmp_path / "run")
    assert model.classes == ["blue", "green"]
    assert model.predict_proba(test).shape == (12, 2)
    scores = json.loads(cli("evaluate", tmp_path / "run", test, "--json").out)
    assert (scores["accuracy"], scores["per_class"]["(none)"]["recall"]) == (1, 1)

    fewshift.strip_model(model, tmp_path / "stripped", always_answer=True)
    assert fewshift.load(tmp_path / "stripped").predict(test) == model.predict(test, True)


def test_class_missing_from_source_requires_new_class(separable_task):
    shutil.rmtree(separable_task["source"] / "red")
    with pytest.raises(fewshift.InputError, match="--new-class"):
        fewshift.fit(**separable_task)
    model = fewshift.fit(**separable_task, new_class="red")
    assert fewshift.evaluate(model, separable_task["unlabeled"])["accuracy"] == 1


def test_rename_merges_classes_in_fit_and_evaluate(separable_task):
    model = fewshift.fit(**separable_task, rename=["blue=cool", "GREEN=cool"])
    assert model.classes == ["cool", "red"]
    assert fewshift.evaluate(model, separable_task["unlabeled"])["confusion"]["cool"] == {
        "cool": 20
    }


@pytest.mark.parametrize("supervision", ["labeled", "old_predictions", "everything labelled"])
def test_fit_works_without_source(separable_task, tmp_path, supervision):
    # With 25 images per class, the target's clusters outweigh one wrong old prediction.
    separable_task["unlabeled"] = write_patterns(tmp_path / "more", 25, seed=3, tint=35)
    images, options = list_images(separable_task["unlabeled"]), separable_task | {"source": None}
    if supervision == "old_predictions":
        rows = [(path, "red" if path.stem == "0" else path.parent.name) for path in images]
        options |= {"labeled": None, "old_predictions": write_csv(tmp_path / "old.csv", rows)}
    elif supervision == "everything labelled":
        options["labeled"] = separable_task["unlabeled"]
    assert fewshift.fit(**options).predict(images) == [path.parent.name for path in images]


def test_suspected_label_error_is_reported_by_path(separable_task, tmp_path, cli):
    mislabeled = shutil.move(
        separable_task["unlabeled"] / "red/0.png", separable_task["labeled"] / "blue/mislabeled.png"
    )
    assert "mislabeled.png" in cli("fit", *to_flags(**separable_task, out=tmp_path / "run")).out
    assert fewshift.load(tmp_path / "run").metrics["doubtful_labels"][0]["path"] == str(mislabeled)
