"""Time `info`, `update` and `predict_table` on small and large inputs, and one-image `predict`.

    python experiments/speed_service.py [BATCH_SIZE]

The images are from Office-31. The runs are fitted on the default cache, and no timed call finds its
images in a cache. Run it on an otherwise idle machine.
"""

import compileall
import os
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import suites
from baselines import probe
from machine import measure_process

import fewshift
from fewshift.utils import cache

FEWSHIFT = Path(sys.executable).with_name("fewshift")
RUN_SIZES = 100, 2500  # unlabelled images
LABEL_COUNT = 200


def print_row(job, seconds):
    print(f"| {job} | {seconds:.2f} s |", flush=True)


def time_command(*command, repeat_count=1):
    return median(measure_process(*command)[0] for _ in range(repeat_count))


def fit_run(directory, size):
    paths = np.random.default_rng(0).permutation(suites.list_domain("amazon")[0]).tolist()
    labeled = paths[:LABEL_COUNT]
    fewshift.fit(
        suites.DATA / suites.DIRECTORIES["webcam"],
        labeled={"path": labeled, "label": [Path(path).parent.name for path in labeled]},
        unlabeled={"path": paths[LABEL_COUNT:][:size]},
        out=directory,
        device="cpu",
        quiet=True,
    )
    return directory


def link_images(directory, count):
    directory.mkdir()
    for index, path in enumerate(suites.list_domain("dslr")[0][:count]):
        (directory / f"{index}.jpg").symlink_to(path)
    return directory


def main(directory, batch_size):
    runs = {size: fit_run(directory / f"run-{size}", size) for size in RUN_SIZES}
    batches = {size: link_images(directory / f"new-{size}", size) for size in (1, batch_size)}
    os.environ["FEWSHIFT_CACHE"] = str(directory / "cache")
    model = fewshift.load(largest := runs[max(RUN_SIZES)], "cpu")
    model.predict(batches[1])  # builds the engine and caches its graph

    print("| Job | Time |\n|---|--:|")
    weights = {"weight": np.ones((2, suites.WIDTH)), "bias": np.ones(2), "classes": np.arange(2)}
    np.savez(directory / "probe.npz", **weights)
    for name, command in {
        "the script, one image": (
            sys.executable,
            probe.__file__,
            "predict",
            directory / "probe.npz",
        ),
        "`predict`, one image": (FEWSHIFT, "predict", largest),
    }.items():
        print_row(name, time_command(*command, batches[1], repeat_count=3))
    for size, images in batches.items():
        seconds = timeit.timeit(partial(model.predict_table, images), number=1)
        print_row(f"`predict_table` of {size:,}", seconds)
    for run_size, run in runs.items():
        print_row(f"`info`, run of {run_size:,}", time_command(FEWSHIFT, "info", run))
        for size, images in batches.items():
            for file in cache.get_entry_directory().glob("features-*"):
                file.unlink()
            options = "--unlabeled", images, "--out", directory / "next", "--overwrite", "--quiet"
            seconds = time_command(FEWSHIFT, "update", run, *options)
            print_row(f"`update` with {size:,}, run of {run_size:,}", seconds)


if __name__ == "__main__":
    compileall.compile_dir(fewshift.__path__[0], quiet=1)  # as installing a wheel does
    with tempfile.TemporaryDirectory() as temporary_path:
        main(Path(temporary_path), int(sys.argv[1]) if sys.argv[1:] else 200)
