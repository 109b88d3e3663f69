"""The cached ONNX graph, which lets `predict` start quickly."""

import os
import subprocess
import sys

import numpy as np
from PIL import Image

import fewshift
from fewshift.features.onnx_engine import OnnxEngine, generate_probe_images


def test_predict_with_cached_graph_imports_neither_onnx_nor_scipy(default_run, tmp_path):
    Image.new("RGB", (20, 20), "teal").save(tmp_path / "new.png")
    program = """
import sys
from fewshift.cli.main import app
app(sys.argv[1:], standalone_mode=False)
print({"onnx", "onnxruntime", "scipy", "sklearn", "matplotlib"} & set(sys.modules))
"""
    arguments = "predict", default_run.out, tmp_path / "new.png", "--device=cpu"
    environment = os.environ | {"FEWSHIFT_CACHE": str(default_run.out.with_name("cache"))}
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], env=environment)
    assert output.splitlines()[-1] == b"{'onnxruntime'}"


def test_weights_with_false_digest_do_not_fill_the_cache(default_run, private_cache):
    encoder = fewshift.load(default_run.out, "cpu").encoder
    forged_weights = encoder.weights | {"norm.bias": encoder.weights["norm.bias"] + 1}
    pixels = generate_probe_images(encoder.description.preprocessing.size, 1)
    forged = OnnxEngine.open(encoder.description, forged_weights).run(pixels)
    assert not list(private_cache.rglob("graph-*"))
    difference = forged - encoder.engine.run(pixels)
    np.testing.assert_allclose(difference[:, : encoder.description.width], 1, atol=1e-4)
    assert len(list(private_cache.rglob("graph-*"))) == 1
