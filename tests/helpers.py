"""Synthetic datasets and CLI helpers shared by all tests."""

import csv
import io
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"
# Pretrained on ImageNet, with BatchNorm, and only 0.4 million parameters.
TINY_BACKBONE = "test_resnet.r160_in1k"
TINY = {"backbone": TINY_BACKBONE, "image_size": 48, "precision": "float32"}
QUICK_LOOP = TINY | {"method": "mme", "steps": 60}
COLOURS = {"blue": (40, 60, 210), "green": (40, 190, 60), "red": (210, 50, 40)}


def make_colour_image(colour, rng, tint=0):
    """Return a noisy single-colour image. `tint` is the brightness offset (domain shift)."""
    pixels = rng.normal(np.add(COLOURS[colour], tint), 20, (10, 14, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize((56, 40))


def encode_png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_class_directories(directory, files_by_class):
    for name, files in files_by_class:
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index, content in enumerate(files):
            (directory / name / f"{index}.png").write_bytes(content)
    return directory


@cache
def generate_colour_files(colours, per_class, seed, tint):
    rng = np.random.default_rng(seed)
    return [
        [encode_png(make_colour_image(colour, rng, tint)) for _ in range(per_class)]
        for colour in colours
    ]


def write_set(directory, per_class, seed, tint=0, names=None):
    """Write one directory of images per class. `names` maps directory names to colours."""
    names = names or {colour: colour for colour in COLOURS}
    files = generate_colour_files(tuple(names.values()), per_class, seed, tint)
    return write_class_directories(directory, zip(names, files, strict=True))


def write_task(directory, write=write_set):
    return {
        "source": write(directory / "source", 10, seed=1),
        "labeled": write(directory / "labeled", 2, seed=2, tint=35),
        "unlabeled": write(directory / "unlabeled", 10, seed=3, tint=35),
    }


@cache
def generate_pattern_files(per_class, seed, tint):
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:48, :48]
    files_by_class = {colour: [] for colour in COLOURS}
    for colour, axes in {"blue": [y], "green": [x], "red": [x, y]}.items():
        for _ in range(per_class):
            period = rng.uniform(10, 14)
            mask = np.all([(axis / period + rng.random()) % 1 < 0.6 for axis in axes], axis=0)
            pixels = rng.normal(mask[..., None] * COLOURS[colour] + tint, 8).clip(0, 255)
            files_by_class[colour].append(encode_png(Image.fromarray(pixels.astype(np.uint8))))
    return files_by_class


def write_patterns(directory, per_class, seed, tint=0):
    """Write classes that differ in pattern and colour, so they stay separable when augmented."""
    return write_class_directories(directory, generate_pattern_files(per_class, seed, tint).items())


def write_csv(file, rows, header=("path", "label")):
    with file.open("w", newline="", encoding="utf-8") as text:
        csv.writer(text).writerows([header, *rows])
    return file


def read_csv(file, delimiter=","):
    with file.open(newline="", encoding="utf-8-sig") as text:
        return list(csv.DictReader(text, delimiter=delimiter))


def list_images(directory):
    return sorted(directory.rglob("*.png"))


def to_flags(**options):
    arguments = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        else:
            for item in value if isinstance(value, list) else [value]:
                arguments += [f"--{name}", str(item)]
    return arguments


def build_command(*arguments):
    return [sys.executable, "-m", "fewshift", *map(str, arguments)]


def run_process(*arguments, **options):
    return subprocess.run(
        build_command(*arguments), capture_output=True, text=True, timeout=600, **options
    )


def get_weights(model):
    return {f"head.{name}": v for name, v in model.head.tensors.items()} | model.encoder.weights


def have_same_weights(first, second):
    first, second = get_weights(first), get_weights(second)
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)
