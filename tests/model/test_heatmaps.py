"""`compute_heatmap` and `predict --heatmaps`, for a model of whole frames."""

import pickle

import numpy as np
import pytest
from PIL import Image

import fewshift
from tests.helpers import COLOURS, write_set


@pytest.fixture(scope="module")
def model(default_run):
    return fewshift.load(default_run.out, "cpu")


def test_heatmap_is_highest_on_the_half_of_its_class(model):
    pixels = np.repeat(np.uint8([[COLOURS["red"], COLOURS["blue"]]]), 45, axis=1).repeat(60, axis=0)
    maps = {label: model.compute_heatmap(pixels, label) for label in ("red", "blue")}
    assert (maps["red"].shape, maps["red"].dtype) == ((60, 90), np.float32)
    difference = maps["red"] - maps["blue"]
    assert difference[:, :45].mean() > difference[:, 45:].mean()
    expected = model.compute_heatmap(pixels, model.predict(pixels, always_answer=True)[0])
    np.testing.assert_array_equal(model.compute_heatmap(pixels), expected)
    assert pickle.loads(pickle.dumps(model)).classes == model.classes


def test_heatmap_has_the_full_size_of_a_rotated_jpeg(model, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (900, 600), "red").save(file := tmp_path / "rotated.jpg", exif=exif)
    assert model.compute_heatmap(file, "red").shape == (900, 600)


def test_invalid_label_or_image_is_an_input_error(model):
    for label in ("purple", "(none)"):
        with pytest.raises(fewshift.InputError, match="label should be one of blue, green"):
            model.compute_heatmap(np.zeros((9, 9, 3), np.uint8), label)
    for label in (None, "red"):
        with pytest.raises(fewshift.InputError, match="Cannot read <4 bytes>"):
            model.compute_heatmap(b"text", label)


def test_predict_writes_an_overlay_for_each_readable_image(default_run, tmp_path, cli):
    images = write_set(tmp_path / "images", 1, seed=5, tint=35)
    (images / "broken.png").write_bytes(b"text")
    result = cli("predict", default_run.out, images, "--heatmaps", tmp_path / "maps")
    assert result.status == 0, result.err
    files = list(tmp_path.glob("maps/*/*"))
    assert len(files) == 3
    for file in files:
        overlay, original = map(Image.open, (file, images / file.parent.name / "0.png"))
        assert overlay.size == original.size
        assert overlay.tobytes() != original.tobytes()
    repeated = cli("predict", default_run.out, images, "--heatmaps", tmp_path / "maps")
    assert f"--heatmaps {tmp_path / 'maps'} exists and is not empty" in repeated.err


def test_report_has_heatmaps_only_on_request(model, tmp_path):
    images, page = write_set(tmp_path / "set", 1, 5, names={"red": "blue"}), tmp_path / "page.html"
    for heatmaps in (False, True):
        fewshift.evaluate(model, images, report=page, heatmaps=heatmaps)
        assert page.read_text().count('<img class="heatmap"') == heatmaps


def test_other_backbone_is_refused_before_any_output(tiny_run, tmp_path, cli):
    outputs = "--heatmaps", tmp_path / "maps", "--out", tmp_path / "out.csv"
    result = cli("predict", tiny_run.out, tiny_run.labeled, *outputs)
    assert result.status == 2
    assert "A faithful heat map needs a single DINOv2" in result.err
    assert not (tmp_path / "maps").exists()
    assert not (tmp_path / "out.csv").exists()
    with pytest.raises(fewshift.InputError, match="A faithful heat map needs"):
        fewshift.fit(**vars(tiny_run) | {"out": None}, heatmaps=True)
