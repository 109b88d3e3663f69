"""Peak memory of `fit --normal-class` on generated frames, with noise for the backbone's outputs.

python defects_memory.py [FRAME_COUNT]

The tokens pass through a temporary cache, which takes 197 kB of disk for each frame.
"""

import os
import resource
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

import fewshift
from fewshift.features.onnx_engine import OnnxEngine
from fewshift.features.tiles import PatchEncoder
from fewshift.utils.progress import suppress_progress

LABELED_COUNTS = {"source": 100, "labeled": 10}  # of each class
PATCH_COUNT, WIDTH = 256, 384


def measure_memory(directory, frame_count=10_000):
    rng = np.random.default_rng(0)
    counts = {f"{role}/{c}": n for role, n in LABELED_COUNTS.items() for c in ("good", "crack")}
    for name, count in (counts | {"unlabeled": frame_count}).items():
        (directory / name).mkdir(parents=True)
        for index in range(count):
            frame = Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8))
            frame.save(directory / name / f"{index}.png")
    noise = rng.standard_normal((100 * PATCH_COUNT, WIDTH), np.float32)

    def generate_tokens(encoder, frame):
        return noise[rng.integers(len(noise), size=PATCH_COUNT)]

    def generate_features(engine, pixels):
        return rng.standard_normal((len(pixels), engine._description.total_width), np.float32)

    os.environ["FEWSHIFT_CACHE"] = str(directory / "cache")
    inputs = {role: directory / role for role in (*LABELED_COUNTS, "unlabeled")}
    options = {"normal_class": "good", "device": "cpu", "precision": "float32"}
    with (
        patch.object(PatchEncoder, "run", generate_tokens),
        patch.object(OnnxEngine, "run", generate_features),
    ):
        fewshift.fit(**inputs, **options, out=directory / "run")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    with suppress_progress(), tempfile.TemporaryDirectory() as temporary:
        print(f"{measure_memory(Path(temporary), *map(int, sys.argv[1:])):.2f} GB")
