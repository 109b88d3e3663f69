"""The figures of docs/service.md, on cached features.

    python experiments/service.py TABLE... [--tasks NAME...] [--seeds N]

The tables are recall, drift, new-classes, year and third-site. A task is a site, commutator or
rail; for new-classes and year, also an object pair such as photo:sketch. The first run of drift
also encodes 30 edited images of each site.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import suites
from measures import Fit, to_percent
from PIL import Image, ImageFilter

import fewshift
from fewshift.evaluation.recall import select_recall_thresholds, to_threshold_vector
from fewshift.model.drift import MIN_IMAGE_COUNT, WINDOW_SIZE, DriftMonitor
from fewshift.utils.progress import suppress_progress

DEFECTS = ("commutator", "rail")
RECALL_SHOTS, NEW_CLASS_SIZE, MIN_LOSS = 40, 30, 15
DOMAIN_SETS = ("amazon", "dslr", "webcam"), ("photo", "cartoon", "sketch")
TRIPLES = [":".join(names) for domains in DOMAIN_SETS for names in permutations(domains)]


def make_case(site, shots, seed):
    """The defects suite has the layout of the sites, so a relative name lets `suites` read it."""
    if site in DEFECTS and (site := f"../defects/{site}") not in suites.SITES:
        suites.SITES.append(site)
        suites.DIRECTORIES |= {f"{site}/{s}": f"sites/{site}/{s}" for s in ("source", "target")}
    return suites.make_case(site, shots, np.random.default_rng(seed))


def measure_recall(site, seed):
    """Each class in turn gets the guarantee. At most 3/4 of a class's images are labelled."""
    case = make_case(site, 0, seed)
    labels, fresh = case.unlabeled.labels, case.scored
    limits = np.minimum(RECALL_SHOTS, np.bincount(labels)[labels] * 3 // 4)
    fit = Fit(case.reveal_labels(np.flatnonzero(case.unlabeled.rank_in_class() < limits)), True)
    fitted, label_space = fit.fitted, fit.data.dataset.label_space
    for index in np.unique(fresh.labels):
        for recall in (0.8, 0.9):
            name, is_member = str(index), fresh.labels == index
            guarantees = select_recall_thresholds(fitted.held_out, {name: recall}, label_space, "")
            if guarantees[name].more_labels_needed:  # the promise then holds trivially
                continue
            thresholds = to_threshold_vector(guarantees, label_space.classes)
            fit.fitted = replace(fitted, rule=replace(fitted.rule, recall_thresholds=thresholds))
            decisions = fit.decide(fresh)
            is_predicted = decisions.get_labels()[is_member] == index
            actual = (is_predicted | decisions.review[is_member]).mean()
            yield f"{recall}: promise kept", 100 * (actual >= recall)
            yield f"{recall}: kept without review", 100 * (is_predicted.mean() >= recall)
            yield f"{recall}: recall", 100 * actual
            yield f"{recall}: reviewed", to_percent(decisions.review)


def blur_image(image):
    return image.filter(ImageFilter.GaussianBlur(max(image.size) / 50))


def add_noise(image):
    pixels = np.asarray(image.resize((96, 96))) + np.random.default_rng(0).normal(
        0, 50, (96, 96, 3)
    )
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def add_dirt(image):
    """Add dark spots, which cover about a third of the frame."""
    cells = (np.random.default_rng(0).random((12, 12)) < 0.35).astype(np.uint8) * 230
    mask = Image.fromarray(cells).resize(image.size, Image.Resampling.BICUBIC)
    return Image.composite(Image.new("RGB", image.size, (50, 40, 30)), image, mask)


def measure_drift(site, seed):
    def detect_drift(fit, images):
        (monitor := DriftMonitor(fit.fitted.rule.drift)).add(
            images.features, fit.decide(images).probabilities
        )
        return 100 * monitor.drifted

    def measure_shift(name, fit, original, shifted):
        loss = to_percent(fit.is_correct(original)) - to_percent(fit.is_correct(shifted))
        kind = "costly" if loss >= MIN_LOSS else "other"
        return f"{name}, {kind}", detect_drift(fit, shifted[:WINDOW_SIZE])

    case = make_case(site, 3, seed)
    fit, fresh = Fit(case), case.scored
    for start in range(0, max(1, len(fresh) - WINDOW_SIZE + 1), WINDOW_SIZE):
        yield "fresh images", detect_drift(fit, fresh[start : start + WINDOW_SIZE])
    classes = np.random.default_rng(seed).permutation(case.classes)[::2]
    yield (
        "half of the classes",
        detect_drift(fit, fresh[np.isin(fresh.labels, classes)][:WINDOW_SIZE]),
    )
    if seed == 0:  # the edited images are of this seed's split
        edit = (blur_image, add_noise, add_dirt)[suites.SITES.index(case.task) % 3]
        batch = fresh[:MIN_IMAGE_COUNT]
        edited = suites.encode_edited(f"{case.task}/target", batch.rows, edit)
        yield measure_shift("edited", fit, batch, edited)
    # Without a source, its images are from a site that the model has never seen.
    single_site = Fit(replace(make_case(site, 10, seed), source=case.source[:0]))
    yield measure_shift("another site", single_site, fresh, case.source)


def measure_new_classes(site, seed):
    """One class is removed from the source and the labels, and keeps 30 unlabelled images."""
    case = make_case(site, 3, seed)
    if case.scored is not case.unlabeled:
        case = replace(case, unlabeled=case.unlabeled + case.scored)
    # The candidates do not depend on self-training.
    options = {"assess": True, "method_options": {"rounds": 0}}
    candidates = Fit(case, **options).fitted.results.new_class_candidates
    yield "no new class: listed", 100 * bool(candidates)
    yield "no new class: flagged", 100 * any(each.likely for each in candidates)
    if (last := case.classes - 1) < 2:
        return
    order = np.random.default_rng(seed).permutation(case.classes)
    source, labeled, unlabeled = (
        s.relabel(order[s.labels]) for s in (case.source, case.labeled, case.unlabeled)
    )
    unlabeled = unlabeled[(unlabeled.labels < last) | (unlabeled.rank_in_class() < NEW_CLASS_SIZE)]
    case = replace(
        case,
        classes=last,
        source=source[source.labels < last],
        labeled=labeled[labeled.labels < last],
        unlabeled=unlabeled,
    )
    fit = Fit(case, **options)
    names = [image.name for image in fit.data.dataset.get_images("unlabeled")]
    new_names = set(np.array(names)[unlabeled.labels == last])
    matches = [
        each
        for each in fit.fitted.results.new_class_candidates
        if len(new_names.intersection(each.paths)) > len(each.paths) / 2
    ]
    yield "withheld class: listed", 100 * bool(matches)
    yield "withheld class: flagged", 100 * any(each.likely for each in matches)


def measure_year(site, seed):
    """Each month adds 1/13 of the target's images, through the public functions."""

    def to_table(images):
        return {"path": [file.name for file in images.files], "label": images.labels.tolist()}

    def get_accuracy(model):
        predicted = model.decide(case.scored.features).get_labels()
        return to_percent(
            np.array(model.label_space.labels)[predicted] == case.scored.labels.astype(str)
        )

    case = make_case(site, 3, seed)
    months = [to_table(case.unlabeled[month::13]) for month in range(13)]
    options = {"source": to_table(case.source), "labeled": to_table(case.labeled)}
    options |= {"precision": "int8", "thumbnails": False}
    yield "full fit", get_accuracy(fewshift.fit(**options, unlabeled=months))
    with tempfile.TemporaryDirectory() as directory:
        model = fewshift.fit(**options, unlabeled=months[0], out=Path(directory, "0"))
        yield "first month", get_accuracy(model)
        for month in range(1, 13):
            # Two directories in turn, since each holds the backbone.
            out = Path(directory, str(month % 2))
            model = fewshift.update_model(model, unlabeled=months[month], out=out, overwrite=True)
        yield "12 updates", get_accuracy(model)


def measure_third_site(triple, seed):
    """`--source RUN` adds the run's labels, here 10 per class, to its source as a second domain."""
    first, second, third = triple.split(":")
    case = make_case(f"{first}:{third}", 3, seed)
    case = replace(case, unlabeled=case.unlabeled[: suites.SUBSAMPLE_SIZE])
    earlier_labels = make_case(f"{first}:{second}", 10, seed).labeled
    for shots, each in [(0, replace(case, labeled=case.labeled[:0])), (3, case)]:
        for name, second_source in [("source", None), ("run", earlier_labels)]:
            fit = Fit(replace(each, second_source=second_source))
            yield f"{shots} labels, {name}", to_percent(fit.is_correct(case.scored))


TABLES = {
    "recall": measure_recall,
    "drift": measure_drift,
    "new-classes": measure_new_classes,
    "year": measure_year,
    "third-site": measure_third_site,
}


def print_table(measure, tasks, seed_count):
    def format_means(figures):
        return "; ".join(f"{k} {np.mean(v):.1f} ({len(v)})" for k, v in sorted(figures.items()))

    totals = defaultdict(list)
    for task in tasks:
        figures = defaultdict(list)
        for seed in range(seed_count):
            for name, value in measure(task, seed):
                figures[name].append(value)
                totals[name].append(value)
        print(f"{task:<22}{format_means(figures)}", flush=True)
    print(f"{'all':<22}{format_means(totals)}\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print percentages, each with its count of runs.")
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--tasks", nargs="+", help="Default: the sites, or all triples of domains.")
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    with suppress_progress():
        for table in arguments.tables:
            default_tasks = TRIPLES if table == "third-site" else list(suites.SITES)
            print_table(TABLES[table], arguments.tasks or default_tasks, arguments.seeds)
