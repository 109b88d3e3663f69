"""`--normal-class` end to end, on generated frames in which a defect is one dark spot."""

import io
import json
import pickle
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw

import fewshift
from fewshift.app.server import Routes
from fewshift.app.session import Answer
from fewshift.data.checks import suggest_normal_class
from fewshift.data.rows import HELD_OUT
from fewshift.model.head import combine_logits
from tests.helpers import EXAMPLES, TINY, list_images, read_csv
from tests.ui.sessions import reopen_run

OPTIONS = {"image_size": 56, "device": "cpu", "precision": "float32", "normal_class": "Good"}
WIDTH, HEIGHT = 56, 112


def draw_frame(rng, brightness, spot=None):
    """`spot` is the (x, y) of the defect's centre."""
    pixels = rng.normal(brightness, 12, (HEIGHT // 2, WIDTH // 2)).astype(np.uint8)
    frame = Image.fromarray(pixels).resize((WIDTH, HEIGHT))
    if spot is not None:
        ImageDraw.Draw(frame).circle(spot, 5, fill=0)
    return frame


def write_frames(directory, count, seed, brightness=170):
    rng = np.random.default_rng(seed)
    for name in ("good", "spot"):
        (directory / name).mkdir(parents=True)
        for index in range(count):
            spot = rng.integers(7, (WIDTH - 7, HEIGHT - 7)).tolist() if name == "spot" else None
            draw_frame(rng, brightness, spot).save(directory / name / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inspection")
    sets = {
        "source": write_frames(directory / "source", 4, 0, brightness=110),
        "labeled": write_frames(directory / "labeled", 3, 1),
        "unlabeled": write_frames(directory / "unlabeled", 8, 2),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEWSHIFT_CACHE", str(directory / "cache"))
        out = directory / "run"
        model = fewshift.fit(**sets, **OPTIONS, min_recall={"spot": 0.3}, out=out)
    return SimpleNamespace(**sets, model=model, out=out, cache=directory / "cache")


@pytest.fixture(autouse=True)
def private_cache(run, monkeypatch):
    monkeypatch.setenv("FEWSHIFT_CACHE", str(run.cache))


def test_fit_separates_the_classes_and_estimates_its_accuracy(run):
    rows = read_csv(run.out / "predictions.csv")
    assert [row["label"] for row in rows] == ["good"] * 8 + ["spot"] * 8
    assert run.model.metrics["estimated_accuracy"]["value"] > 0.8
    assert run.model.metrics["recall"]["spot"]["more_labels_needed"] == 0
    description = json.loads((run.out / "model.json").read_text())
    assert description["tiling"] == {"rows": 2, "columns": 1, "block": 9, "smoothing": 0.5}


def test_loaded_stripped_and_pickled_models_predict_alike(run, tmp_path):
    expected = [float(row["confidence"]) for row in read_csv(run.out / "predictions.csv")]
    fewshift.strip_model(fewshift.load(run.out, "cpu"), tmp_path / "stripped")
    stripped = fewshift.load(tmp_path / "stripped", "cpu")
    assert stripped.compute_id() == run.model.id
    for model in (stripped, pickle.loads(pickle.dumps(run.model))):
        actual = model.predict_proba(run.unlabeled).max(axis=1)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert fewshift.evaluate(stripped, run.unlabeled)["accuracy"] == 1
    assert len(fewshift.suggest(run.model, 2)) == 2


def test_heatmap_peaks_at_the_spot_and_unreadable_image_is_marked(run):
    frame = draw_frame(np.random.default_rng(9), 170, (21, 91))
    heatmap = run.model.compute_heatmap(frame)
    assert heatmap.shape == (HEIGHT, WIDTH)
    assert np.abs(np.subtract(divmod(heatmap.argmax(), WIDTH), (91, 21))).max() <= 14
    labels = [each.label for each in run.model.predictions([b"text", frame])]
    assert labels == [None, "spot"]


def test_exported_file_equals_predict(run, tmp_path):
    fewshift.export(run.model, file := tmp_path / "model.onnx")
    paths = list_images(run.unlabeled)[6:10]
    _, outputs = runpy.run_path(EXAMPLES / "predict_onnx.py")["run_inference"](file, paths)
    np.testing.assert_allclose(outputs["probabilities"], run.model.predict_proba(paths), atol=2e-3)
    assert outputs["review"].tolist() == run.model.predict_table(paths)["review"]


def test_normal_images_alone_give_an_anomaly_detector(run, tmp_path):
    for role in ("labeled", "unlabeled"):
        (tmp_path / "images/good").mkdir(parents=True, exist_ok=True)
        for file in (getattr(run, role) / "good").iterdir():
            shutil.copy(file, tmp_path / "images/good" / f"{role}-{file.name}")
    test = write_frames(tmp_path / "test", 3, 3)
    model = fewshift.fit(labeled=tmp_path / "images", test=test, **OPTIONS)
    assert fewshift.evaluate(model, test)["confusion"] == model.metrics["test"]["confusion"]
    assert model.classes == ["anomaly", "good"]
    assert model.metrics["test"]["per_class"]["anomaly"]["recall"] == 1
    assert model.metrics["test"]["per_class"]["good"]["correct"] >= 2
    (finding,) = (f for f in model.metrics["findings"] if f["kind"] == "anomaly_detector")
    assert "from 11 images of --labeled. It predicts 'anomaly' for about 8%" in finding["message"]


def test_app_turns_an_anomaly_detector_into_a_supervised_one(run, tmp_path):
    shutil.copytree(run.labeled / "good", tmp_path / "normal/good")
    out = tmp_path / "run"
    fewshift.fit(tmp_path / "normal", unlabeled=run.unlabeled, out=out, **OPTIONS)
    app = reopen_run(out)
    digests = {Path(image.name).parts[-2:]: key for key, image in app.session.images.items()}
    app.session.save_answers([Answer(digests["good", "7.png"], "good", "informative")])
    assert app.session.snapshot.names == ["anomaly", "good", "(none)"]
    spots = [digests["spot", f"{index}.png"] for index in range(8)]
    app.session.save_answers([Answer(key, "spot", "informative") for key in spots[:3]])
    app.session.save_answers([Answer(spots[3], "spot", HELD_OUT)])
    app.wait_for_state()
    assert {app.session.get_prediction(key)[0] for key in spots[4:]} == {"spot"}
    model = app.finish()
    assert model.predict(run.unlabeled) == ["good"] * 8 + ["spot"] * 8

    routes = Routes(app.session, model, app.finish)
    shown, hidden = (routes.get_heatmap(SimpleNamespace(path_params={"id": k})) for k in spots[2:4])
    assert Image.open(io.BytesIO(shown.body)).size == (WIDTH, HEIGHT)
    assert hidden.status_code == 400


def test_report_has_a_heatmap_for_each_mistake(run, tmp_path):
    shutil.copytree(run.unlabeled / "spot", tmp_path / "mislabelled/good")
    fewshift.evaluate(run.model, tmp_path / "mislabelled", report=(page := tmp_path / "page.html"))
    assert page.read_text().count('<img class="heatmap"') == 8


def test_only_labelled_defect_gives_no_estimate_and_marks_defects_for_review(run, tmp_path):
    labeled = shutil.copytree(run.labeled, tmp_path / "labels")
    for name in ("1.png", "2.png"):
        (labeled / "spot" / name).unlink()
    model = fewshift.fit(labeled=labeled, unlabeled=run.unlabeled, **OPTIONS)
    metrics, review = model.metrics, model.predict_table(run.unlabeled)["review"]
    assert all(review[8:])
    assert not all(review[:8])
    assert metrics["predicted_counts"] == {"good": 8, "spot": 8}
    assert "few_defect_labels" in [finding["kind"] for finding in metrics["findings"]]
    assert metrics["labels_lacking"] == {"second_of_classes": ["spot"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normal_class": "god"}, "--normal-class should be one of good, spot; got 'god'"),
        ({"normal_class": "(none)"}, "--normal-class should be one of good, spot"),
        ({"tune": True}, "--normal-class needs --method spread without --tune; got --tune"),
        ({"method": "mme"}, "got --method mme"),
    ],
)
def test_invalid_options_are_refused(run, options, message):
    with pytest.raises(fewshift.InputError, match=message):
        fewshift.fit(run.source, unlabeled=run.unlabeled, **OPTIONS | options)


def test_other_backbone_is_refused(run, tiny_run, monkeypatch):
    monkeypatch.setenv("FEWSHIFT_CACHE", str(tiny_run.out.with_name("cache")))
    with pytest.raises(fewshift.InputError, match="--normal-class needs a single DINOv2"):
        fewshift.fit(run.source, unlabeled=run.unlabeled, normal_class="good", **TINY)


def test_update_needs_pixels(run, tiny_run):
    with pytest.raises(fewshift.InputError, match=r"needs the images' pixels.*--normal-class"):
        fewshift.update_model(run.out)
    with pytest.raises(fewshift.InputError, match="--normal-class needs the pixels"):
        fewshift.update_model(tiny_run.out, normal_class="red")


def test_tiling_that_does_not_match_the_detector_is_refused(run, tmp_path):
    file = shutil.copytree(run.out, tmp_path / "run") / "model.json"
    document = json.loads(file.read_text())
    for tiling in (document["tiling"] | {"rows": 3}, None):
        file.write_text(json.dumps(document | {"tiling": tiling}))
        with pytest.raises(fewshift.InputError, match="does not describe a model that can be run"):
            fewshift.load(file.parent, "cpu")


def test_none_label_keeps_its_margin():
    actual = combine_logits(np.float32([[1, 2, 5]]), np.float32([[9, 0]]), 1, 2, 3)
    assert actual.tolist() == [[10, 2, 13]]


def test_check_advises_the_option_only_for_inspection_classes(run):
    findings = fewshift.check(run.source, **TINY)["findings"]
    assert any("--normal-class good is likely" in each["message"] for each in findings)
    assert "--normal-class 'part A'" in next(suggest_normal_class(["NG", "part A"])).message
    assert not list(suggest_normal_class(["cat", "dog"]))
