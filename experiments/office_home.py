"""The paper's Office-Home runs in priority order, until a time limit.

    python experiments/office_home.py IMAGES LISTS OUT --minutes 30 [--jobs 2] [--compile]

Repeat the command to continue: finished runs are skipped, and interrupted ones resume.
"""

import argparse
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from itertools import product

from fewshift import benchmark
from fewshift.benchmark.datasets import DATASETS
from fewshift.utils.parallel import get_thread_count

FIRST_CELL = {"tasks": "Art:Clipart", "shots": 3, "seeds": 0}
MAIN_METHODS = ["mme", "cdac", "st"]
OTHER_METHODS = ["ent", "dann", "mcl", "ape", "decota"]


def list_runs():
    """Return the options of each run, in priority order."""

    def combine(methods, variants, **options):
        pairs = product(methods, variants)
        return [FIRST_CELL | options | {"methods": m, "variants": v} for m, v in pairs]

    runs = combine(["mme", "cdac"], ["sla", "plain"]) + combine(["st"], ["plain", "sla"])
    runs += combine(["cdac"], ["sla"], warm_start=True)
    runs += combine(MAIN_METHODS, ["control"])
    runs += combine(OTHER_METHODS, ["plain", "sla"])
    runs += combine(["st"], ["sla"], corrector="ideal-model")
    for seed, shots, task in product(range(3), (3, 1), DATASETS["office-home"].tasks):
        runs += combine(MAIN_METHODS, ["sla", "plain"], tasks=str(task), shots=shots, seeds=seed)
    return runs


def run_one(options):
    return options, benchmark.run("office-home", **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("root", "lists", "out"):
        parser.add_argument(name)
    parser.add_argument("--minutes", type=float, required=True, help="the time limit")
    parser.add_argument("--jobs", type=int, default=1, help="runs that share the device")
    parser.add_argument("--compile", action="store_true")
    shared = vars(parser.parse_args()) | {"quiet": True}
    deadline, job_count = time.monotonic() + 60 * shared.pop("minutes"), shared.pop("jobs")
    runs = [shared | options for options in list_runs()]

    os.environ["OMP_NUM_THREADS"] = str(max(1, get_thread_count() // job_count))
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    failures = []
    with context.Pool(job_count) as pool, suppress(multiprocessing.TimeoutError):
        results = pool.imap_unordered(run_one, runs)
        for _ in runs:
            options, progress = results.next(timeout=max(0, deadline - time.monotonic()))
            failures += progress.failed
            described = ", ".join(f"{k}={v}" for k, v in options.items() if k not in shared)
            print(f"{described}: {'; '.join(progress.failed) or 'done'}", flush=True)
    print(benchmark.table(shared["out"]), end="")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
