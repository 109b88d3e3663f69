import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import fewshift
from fewshift.model.drift import DriftMonitor, DriftReference
from tests.helpers import list_images, read_csv, write_set


def make_noise_images(count):
    return list(np.random.default_rng(0).integers(0, 256, (count, 40, 56, 3), np.uint8))


def test_window_warns_once_when_single_images_drift(tiny_run, tmp_path, caplog):
    model, fresh = fewshift.load(tiny_run.out), write_set(tmp_path / "fresh", 12, seed=8, tint=35)
    assert model.check_drift().images == 0
    for path in list_images(fresh):
        model.predict([path])
    assert model.check_drift() == pytest.approx(model.check_drift(fresh), rel=1e-3)
    assert (model.check_drift().drifted, caplog.text) == (False, "")
    for image in make_noise_images(50):
        model.predict(image)
    assert (model.check_drift().images, model.check_drift().drifted) == (50, True)
    assert caplog.text.count("show drift") == 1


def test_model_without_reference_or_images_is_refused(tiny_run, task):
    with pytest.raises(fewshift.InputError, match="one readable image"):
        fewshift.load(tiny_run.out).check_drift([b"not an image"])
    with pytest.raises(fewshift.InputError, match="at least 30 target images"):
        fewshift.fit(**task | {"unlabeled": None}).check_drift(task["labeled"])


def test_patch_statistics_detect_a_shift_but_not_a_change_of_classes():
    rng = np.random.default_rng(0)
    means = rng.standard_normal((3, 120), np.float32)

    def detect_drift(labels, shift=0):
        features = means[labels] + rng.standard_normal((len(labels), 120), np.float32)
        features[:, 20:] += shift
        (monitor := DriftMonitor(reference)).add(features, np.eye(3)[labels])
        return monitor.drifted

    labels = np.arange(150) % 3
    target = means[labels] + rng.standard_normal((150, 120), np.float32)
    reference = DriftReference.from_features(target, labels, 20, 3)
    assert not any(map(detect_drift, (labels[:50], labels[:1], np.zeros(50, int))))
    assert detect_drift(labels[:50], shift=0.8)


def test_summary_agrees_with_the_predictions(tiny_run, tmp_path, cli):
    images = write_set(tmp_path / "new", 2, seed=6, tint=35)
    (images / "broken.png").write_bytes(b"")
    for index, pixels in enumerate(make_noise_images(30)):
        Image.fromarray(pixels).save(images / f"{index}.png")
    arguments = "predict", tiny_run.out, images, "--summary", (file := tmp_path / "summary.json")
    for _ in range(2):
        assert cli(*arguments, "--out", tmp_path / "p.csv").status == 0
    summary, model = SimpleNamespace(**json.loads(file.read_text())), fewshift.load(tiny_run.out)
    labels = [row["label"] for row in read_csv(tmp_path / "p.csv")]
    assert summary.counts == {name: labels.count(name) for name in [*model.classes, "(none)"]}
    assert (summary.model_id, summary.images, summary.unreadable) == (model.id, 37, 1)
    assert summary.drift == pytest.approx(model.check_drift(images)._asdict())
    assert summary.drift["drifted"]
    file.write_text("mine")
    assert "--summary" in cli(*arguments).err
    assert file.read_text() == "mine"
