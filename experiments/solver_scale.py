"""Time and memory of the default and of its accuracy estimate, on generated features.

Usage: python experiments/solver_scale.py [IMAGES_PER_DOMAIN] [CLASSES] [WIDTH]
"""

import resource
import sys
import time

import numpy as np

from fewshift.options.loading import load_settings
from fewshift.utils.progress import suppress_progress
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import create_learner


def main(images=100_000, classes=126, width=384):
    rng, labels, shots = np.random.default_rng(0), np.arange(images) % classes, 3 * classes
    centres = rng.standard_normal((classes, width), np.float32)
    shifted = centres + rng.standard_normal(width, np.float32) + rng.permuted(centres, axis=1)
    source, target = (
        means[labels] + 4 * rng.standard_normal((images, width), np.float32)
        for means in (centres, shifted)
    )
    sets = {"source": (source, labels), "labeled": (target[:shots], labels[:shots])}
    sets["unlabeled"] = target[shots:], None
    data = EncodedDataset.from_arrays(list(map(str, range(classes))), sets)
    learner = create_learner(load_settings({"source": "."}).learner)

    def time_fit(assess):
        started = time.perf_counter()
        with suppress_progress():
            learner.fit(data, assess=assess)
        return time.perf_counter() - started

    first, again, assessed = time_fit(False), time_fit(False), time_fit(True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print("| Images | Classes | Width | Solving | Solving again | The estimate | Memory |")
    print(
        f"| {images:,} | {classes} | {width:,} | {first:.1f} s | {again:.1f} s | "
        f"{assessed - again:.1f} s | {peak:.1f} GB |"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
