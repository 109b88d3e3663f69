"""Measure the CLI's duration and peak memory as a function of the image count.

The images and the backbone are tiny, so that fewshift's overhead dominates the measurement.
Usage: python experiments/growth.py [COUNT ...]
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from machine import measure_process
from PIL import Image

CLASS_COUNT = 20


def write_images(directory, image_count, rng):
    patterns = (
        np.random.default_rng(0).uniform(0, 255, (CLASS_COUNT, 4, 4, 3)).repeat(4, 1).repeat(4, 2)
    )
    for label in range(CLASS_COUNT):
        (directory / str(label)).mkdir(parents=True)
    for index in range(image_count):
        pixels = rng.normal(patterns[index % CLASS_COUNT], 40).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / str(index % CLASS_COUNT) / f"{index}.bmp")


def measure_command(cache_directory, *arguments):
    os.environ["FEWSHIFT_CACHE"] = str(cache_directory)
    return "{:.1f} s, {:,.0f} MB".format(
        *measure_process(sys.executable, "-m", "fewshift", *arguments)
    )


def main(image_counts):
    print("| Images | first `fit` | `predict` |\n|--:|--:|--:|")
    rng = np.random.default_rng(1)
    for image_count in image_counts:
        with tempfile.TemporaryDirectory() as temporary_path:
            work_directory = Path(temporary_path)
            write_images(work_directory / "images/source", image_count // 2, rng)
            write_images(work_directory / "images/target", image_count // 2, rng)
            options = [
                "--source",
                work_directory / "images/source",
                "--unlabeled",
                work_directory / "images/target",
            ]
            options += ["--backbone=test_resnet.r160_in1k", "--image-size=16"]
            cells = [
                measure_command(
                    work_directory / "fit-cache", "fit", *options, "--out", work_directory / "run"
                ),
                measure_command(
                    work_directory / "predict-cache",
                    "predict",
                    work_directory / "run",
                    work_directory / "images",
                    "--out",
                    work_directory / "p.csv",
                ),
            ]
            print(f"| {image_count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [1000, 10_000, 100_000])
