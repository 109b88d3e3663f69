import runpy
from pathlib import Path

import numpy as np
from PIL import Image

import fewshift
from tests.helpers import EXAMPLES


def test_onnx_example_applies_the_centre_crop(tmp_path):
    model = fewshift.load(Path(__file__).parent / "formats/4-crop")
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    Image.fromarray(pixels).resize((90, 60)).save(path := tmp_path / "image.png")
    fewshift.export(model, file := tmp_path / "model.onnx")
    _, probabilities = runpy.run_path(EXAMPLES / "predict_onnx.py")["predict"](file, [path])
    np.testing.assert_allclose(probabilities, model.predict_proba(path), atol=1e-5)
