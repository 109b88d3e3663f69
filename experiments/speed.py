"""Time frozen `fit`, `predict` and `--help` against a timm, Pillow and scikit-learn baseline.

    python experiments/speed.py [FRACTION]

The tasks are from Office-31, 3-shot. FRACTION subsamples the images of the first task. Run it on
an otherwise idle machine.
"""

import compileall
import csv
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import suites
from baselines import probe
from machine import describe_hardware, measure_process, measure_seconds
from PIL import Image

import fewshift
from fewshift.networks.hardware import Hardware
from fewshift.utils import cache

FEWSHIFT = Path(sys.executable).with_name("fewshift")
BASELINE_COMMAND = sys.executable, probe.__file__
CPU = Hardware.select("cpu").device


def link_domain(name, directory, fraction):
    """Symlink `fraction` of the domain's images into `directory`. Return the links by class."""
    (paths, labels), links_by_class = suites.list_domain(name), []
    for label in np.unique(labels):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(labels == label))
        links_by_class.append([])
        for path in (Path(paths[row]) for row in rows[: max(7, round(fraction * len(rows)))]):
            (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
            (link := directory / path.parent.name / path.name).symlink_to(path)
            links_by_class[-1].append(link)
    return links_by_class


def write_labels(file, paths_by_class, start_index):
    rows = [
        (path, path.parent.name)
        for paths in paths_by_class
        for path in paths[start_index : start_index + 3]
    ]
    with file.open("w") as stream:
        csv.writer(stream).writerows([("path", "label"), *rows])


def write_photos(directory, count, size):
    """Write `count` photos resized to `size`, with noise for a realistic JPEG file size."""
    directory.mkdir()
    noise = np.random.default_rng(0).integers(0, 8, (*size[::-1], 3), np.uint8)
    for index, path in enumerate(suites.list_domain("dslr")[0][:count]):
        pixels = np.minimum(np.asarray(Image.open(path).resize(size)), 247) + noise
        Image.fromarray(pixels).save(directory / f"{index}.jpg", quality=90)


def print_row(job, baseline_seconds, fewshift_seconds):
    """Both `*_seconds` arguments are pairs: (as a subprocess, as an in-process call)."""
    cells = [
        f"{a:.2f} s | {b:.2f} s | {a / b:.1f}"
        for a, b in zip(baseline_seconds, fewshift_seconds, strict=True)
    ]
    print(f"| {job} | {' | '.join(cells)} |", flush=True)


def clear_feature_cache():
    for file in cache.get_entry_directory().glob("features-*"):
        file.unlink()


def time_fit(work_directory, source, target, fractions, import_seconds):
    """`import_seconds` is subtracted from the baseline's time to estimate an in-process call."""
    options = {name: work_directory / name for name in ("source", "unlabeled", "out")}
    options |= {"labeled": work_directory / "labels.csv", "device": "cpu"}
    arguments = [f"--{name}={value}" for name, value in options.items()]
    sizes = [sum(map(len, link_domain(source, options["source"], fractions[0])))]
    sizes += [
        sum(map(len, paths_by_class := link_domain(target, options["unlabeled"], fractions[1])))
    ]

    def time_fewshift(setup):
        setup()
        command_seconds = measure_process(FEWSHIFT, "fit", *arguments, "--overwrite", "--quiet")[0]
        setup()
        return command_seconds, measure_seconds(
            lambda: fewshift.fit(**options, overwrite=True, quiet=True), CPU
        )

    write_labels(options["labeled"], paths_by_class, 0)
    files = (options[name] for name in ("source", "labeled", "unlabeled"))
    process_seconds = measure_process(
        *BASELINE_COMMAND, "fit", *files, work_directory / "probe.npz"
    )[0]
    baseline_seconds = process_seconds, process_seconds - import_seconds
    print_row(
        "first `fit`, {:,} source and {:,} target images".format(*sizes),
        baseline_seconds,
        time_fewshift(clear_feature_cache),
    )
    write_labels(options["labeled"], paths_by_class, 3)  # the baseline has no cache: reuse its time
    print_row(
        "the same `fit` after the labels change", baseline_seconds, time_fewshift(lambda: None)
    )


def time_predict(work_directory, name, count, size):
    write_photos(directory := work_directory / name, count, size)
    model, backbone = fewshift.load(work_directory / "out", "cpu"), probe.load_backbone()
    commands = (
        (*BASELINE_COMMAND, "predict", work_directory / "probe.npz"),
        (FEWSHIFT, "predict", work_directory / "out"),
    )
    calls = (
        lambda: probe.predict(work_directory / "probe.npz", directory, backbone),
        lambda: model.predict(directory),
    )
    durations = [
        (
            median(measure_process(*command, directory)[0] for _ in range(1 if count > 1 else 3)),
            median(measure_seconds(call, CPU) for _ in range(3)),
        )
        for command, call in zip(commands, calls, strict=True)
    ]
    print_row(f"`predict`, {name}", *durations)


def main(work_directory, fraction):
    describe_hardware(Hardware.select("cpu", "float32"))
    import_seconds = measure_process(sys.executable, "-c", "import timm, sklearn.linear_model")[0]
    setup_code = "from fewshift.features.loading import *; from fewshift.options.loading import *;"
    setup_code += "open_encoder(load_settings({'source': '.', 'device': 'cpu'}).encoder)"
    print("| Job | Script | Command | Ratio | Script's call | Call | Ratio |\n|---|" + "--:|" * 6)
    setup_seconds = measure_process(sys.executable, "-c", setup_code)[0]
    print(f"| once on a machine | | {setup_seconds:.2f} s | | | | |")
    time_fit(work_directory / "default", "webcam", "amazon", (fraction, fraction), import_seconds)
    time_predict(work_directory / "default", "160 images of 64 px", 160, (64, 64))
    time_predict(work_directory / "default", "64 photos of 12 megapixels", 64, (4000, 3000))
    time_predict(work_directory / "default", "one image", 1, (640, 480))
    time_fit(work_directory / "large source", "amazon", "webcam", (1, 0.35), import_seconds)
    for arguments in (["fit", "--help"], ["fit", "--source=.", "--alpha=7"]):
        call = partial(subprocess.run, [FEWSHIFT, *arguments], capture_output=True)
        duration = median(measure_seconds(call, CPU) for _ in range(9))
        print(f"| `fewshift {' '.join(arguments)}` | | {duration:.2f} s | | | | |")


if __name__ == "__main__":
    compileall.compile_dir(fewshift.__path__[0], quiet=1)  # as installing a wheel does
    with tempfile.TemporaryDirectory() as temporary_path:
        os.environ["FEWSHIFT_CACHE"] = temporary_path
        main(Path(temporary_path), float(sys.argv[1]) if sys.argv[1:] else 1)
