"""The default on the object suite and the sites suite: every table of `docs/results.md`.

    python experiments/accuracy.py RESULTS.jsonl [TABLE ...]

Each finished run is appended to RESULTS.jsonl, and a repeated command goes on from there. Delete
the file after changing the solver.
"""

import json
import multiprocessing
import sys
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import conditions
import measures
import numpy as np
import suites
import threadpoolctl
from suites import LEFT_OUT, OBJECTS, SITES

from fewshift.solvers.constants import Constants
from fewshift.utils.parallel import get_thread_count

# The constants were selected on other seeds.
SEEDS = {task: range(5 if task in SITES else 3) for task in SITES + OBJECTS + LEFT_OUT}
BOTH = {"sites": SITES, "objects": OBJECTS}
MULTICLASS_SITES = ["waste", "corn", "hands", "signs", "produce", "ultrasound"]
TUNED_SITES = ["waste", "ultrasound", "solar"]


class Runs(NamedTuple):
    """One measure of one condition, on some tasks and every seed."""

    measure: str
    tasks: list[str]
    shots: int
    condition: str = "keep_unchanged"
    options: dict | None = None
    precision: str | None = None
    max_seed_count: int | None = None  # for slow measures

    def list_jobs(self):
        seeds = {task: SEEDS[task][: self.max_seed_count] for task in self.tasks}
        return [(self.measure, t, *self[2:-1], seed) for t in self.tasks for seed in seeds[t]]


def run_job(job):
    measure, task, shots, condition, options, precision, seed = job
    rng = np.random.default_rng([seed, zlib.crc32(task.encode())])
    case = getattr(conditions, condition)(suites.make_case(task, shots, rng, precision), rng)
    return repr(job), getattr(measures, measure)(case, rng, **options or {})


def _combine_variants(variants, columns):
    """Return rows of accuracies, with a row for each of `variants`."""
    return {
        name: {column: runs._replace(**changes) for column, runs in columns.items()}
        for name, changes in variants.items()
    }


def _set_method_options(**options):
    return {"options": {"method_options": options}}


def _vary_constants(names, runs):
    """Return a row for each constant, with columns for half and for 1.5 times its value."""
    return {
        name: {
            f"{factor} times": runs._replace(
                options={"constants": {name: factor * getattr(Constants(), name)}}
            )
            for factor in (0.5, 1.5)
        }
        for name in names
    }


ABLATION = {
    "sites, 3": Runs("measure_accuracy", SITES, 3, max_seed_count=2),
    "long-tailed, 3": Runs("measure_accuracy", SITES, 3, "make_long_tailed", max_seed_count=2),
}
OBJECT_CONDITIONS = [("keep_unchanged", n) for n in (0, 1, 3, 10)]
OBJECT_CONDITIONS += [(c, n) for c in ("make_long_tailed", "drop_half_of_classes") for n in (1, 3)]
OBJECT_CONDITIONS += [("keep_30_unlabeled", 3), ("corrupt_source_labels", 3)]
LARGE_SOURCES = ["amazon:webcam", "photo:sketch", "sketch:cartoon"]
OUTLIER_CONSTANTS = ["outlier_ratio", "rejection_ratio", "inlier_similarity"]
ESTIMATE_CONSTANTS = ["offset_deviation", "new_group_deviation"]
MODEL_CONSTANTS = [n for n in Constants._fields if n not in OUTLIER_CONSTANTS + ESTIMATE_CONSTANTS]

# A row is either one `Runs`, whose figures are the columns, or a `Runs` for each column.
TABLES = {
    "sites": {str(n): Runs("compare_with_baselines", SITES, n) for n in (0, 1, 3, 10)},
    "by-site": {
        f"{s}, {n}": Runs("compare_with_baselines", [s], n) for s in SITES for n in (0, 1, 3, 10)
    },
    "imbalance": {
        f"long_tailed, {n}": Runs("compare_with_baselines", SITES, n, "make_long_tailed")
        for n in (0, 1, 3, 10)
    }
    | {
        f"rare_defects, {n}": Runs("compare_with_baselines", ["solar"], n, "make_defects_rare")
        for n in (3, 10)
    },
    "objects": {
        f"{c}, {n}": Runs("compare_with_baselines", OBJECTS, n, c) for c, n in OBJECT_CONDITIONS
    },
    "left-out": {
        str(n): Runs("compare_with_baselines", LEFT_OUT, n, max_seed_count=2) for n in (0, 3)
    }
    | {f"{t}, 3": Runs("compare_with_baselines", [t], 3, max_seed_count=2) for t in LEFT_OUT},
    "parts": _combine_variants(
        {
            "the default": {},
            "no SLA": {"options": {"sla": False}},
            "no patch statistics": _set_method_options(patch_statistics=False),
            "no self-training": _set_method_options(rounds=0),
            "no class balancing": _set_method_options(balance=0),
            "no merging of near-duplicates": _set_method_options(merge_copies=False),
        },
        ABLATION,
    ),
    "constants": _vary_constants(
        MODEL_CONSTANTS, Runs("measure_accuracy", SITES, 3, max_seed_count=2)
    )
    | {"default": {"1 times": Runs("measure_accuracy", SITES, 3, max_seed_count=2)}},
    "other-constants": {
        f"{name}, {column}": runs
        for names, base in [
            (
                OUTLIER_CONSTANTS,
                Runs("measure_rejection", SITES, 3, "add_outliers", max_seed_count=2),
            ),
            (ESTIMATE_CONSTANTS, Runs("measure_estimate", SITES, 3, max_seed_count=2)),
        ]
        for name, row in _vary_constants(names, base).items()
        for column, runs in row.items()
    },
    "precision": _combine_variants(
        {p: {"precision": p} for p in ("float32", "bfloat16", "int8")}, ABLATION
    ),
    "large-source": _combine_variants(
        {"the default": {}, "all": {"options": {"source_per_class": 10**6}}},
        {
            f"{condition}, {shots}": Runs("measure_accuracy", LARGE_SOURCES, shots, condition)
            for condition in ("shrink_target", "merge_classes")
            for shots in (0, 3)
        },
    ),
    "without-source": {
        f"sites, {condition}, {shots}": Runs(
            "measure_accuracy", SITES, shots, condition, max_seed_count=2
        )
        for condition, shots in [
            ("drop_source", 3),
            ("use_old_predictions", 0),
            ("use_old_predictions", 3),
        ]
    },
    "second-source": _combine_variants(
        {
            c: {"condition": c}
            for c in ("keep_unchanged", "add_permuted_source", "add_unrelated_source")
        },
        {str(n): Runs("measure_accuracy", SITES, n, max_seed_count=2) for n in (3, 10)},
    ),
    "one-class": {
        "sites, 3": Runs("compare_with_baselines", SITES, 3, "label_one_class", max_seed_count=2)
    },
    "odd-classes": {
        condition: Runs("measure_last_class", SITES, 3, condition, max_seed_count=2)
        for condition in ("make_class_rare", "drop_source_class", "label_only_new_class")
    },
    "outliers": {
        f"{suite}, {condition}, {shots}": Runs(
            "measure_rejection", BOTH[suite], shots, condition, None, None, seed_count
        )
        for suite, seed_count in [("sites", None), ("objects", 1)]
        for condition, shots in [("add_outliers", 0), ("add_outliers", 3)]
    }
    | {
        "sites, near_misses, 3": Runs(
            "measure_rejection", MULTICLASS_SITES, 3, "make_class_outliers"
        )
    },
    "review": {
        f"sites, {shots}, {p}": Runs(
            "measure_review", SITES, shots, options={"precision": p}, max_seed_count=2
        )
        for shots, p in [(10, 0.8), (30, 0.9)]
    },
    "wrong-label": {"sites, 3": Runs("measure_label_error_detection", SITES, 3, max_seed_count=3)},
    "estimate": {
        f"sites, {shots}": Runs("measure_estimate", SITES, shots) for shots in (0, 1, 3, 10)
    }
    | {
        f"objects, {shots}": Runs("measure_estimate", OBJECTS, shots, max_seed_count=1)
        for shots in (0, 3)
    }
    | {
        f"sites, {condition}, 3": Runs("measure_estimate", SITES, 3, condition, max_seed_count=3)
        for condition in ("make_long_tailed", "add_many_outliers", "make_slow_video")
    }
    | {
        "stills, by suggest --random": Runs(
            "measure_random_sheet", SITES, 0, "repeat_one_scene", max_seed_count=2
        )
    },
    "tuning": {
        f"{s}, {n}": Runs("measure_tuning", [s], n, max_seed_count=2)
        for s in TUNED_SITES
        for n in (3, 10)
    },
    "suggestions": {
        "sites": Runs("measure_suggestions", SITES, 0, options={"assess": True}, max_seed_count=3),
        "24 random labels": Runs("measure_baselines", SITES, 24, max_seed_count=3),
    },
}


def list_runs(rows):
    return [r for row in rows.values() for r in (row.values() if isinstance(row, dict) else [row])]


def collect_results(file, all_runs):
    done = dict(map(json.loads, file.read_text().splitlines() if file.exists() else []))
    jobs = {
        repr(job): job for runs in all_runs for job in runs.list_jobs() if repr(job) not in done
    }
    for _, task, *_, precision, _ in jobs.values():  # with all threads, and before the fork
        for name in suites.get_domain_names(task):
            suites.load_domain(name, precision)
    fork = multiprocessing.get_context("fork")
    with (
        fork.Pool(get_thread_count(), threadpoolctl.threadpool_limits, [1]) as pool,
        file.open("a") as out,
    ):
        for key, result in pool.imap_unordered(run_job, jobs.values()):
            done[key] = result
            print(json.dumps([key, result]), file=out, flush=True)
    return done


def compute_means(runs, done):
    results = [done[repr(job)] for job in runs.list_jobs()]
    names = dict.fromkeys(name for result in results for name in result)
    with warnings.catch_warnings(action="ignore"):  # about a figure that no run has
        return {name: np.nanmean([each.get(name, np.nan) for each in results]) for name in names}


def print_table(rows, done):
    def get_row(row):
        if isinstance(row, Runs):
            return compute_means(row, done)
        return {column: compute_means(runs, done)["accuracy"] for column, runs in row.items()}

    table = {name: get_row(row) for name, row in rows.items()}
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, row in table.items():
        cells = [f"{row.get(column, np.nan):.1f}".replace("nan", "") for column in columns]
        print(f"| {name.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or TABLES:
        print(f"\n{name}\n")
        print_table(TABLES[name], collect_results(Path(sys.argv[1]), list_runs(TABLES[name])))
