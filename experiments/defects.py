"""The defects suite: the patch detector's tables, and the faithfulness of heat maps.

python defects.py [TABLE ...] [--tasks commutator rail solar] [--seeds 3]
"""

import argparse
import csv
import functools
import tempfile
import time
from pathlib import Path

import measures
import numpy as np
import suites
from baselines.patchcore import PatchCore
from PIL import Image
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

from fewshift.data.dataset import Dataset, Example, make_sets
from fewshift.data.images import scan_images
from fewshift.data.names import LabelSpace
from fewshift.features.occlusion import OcclusionMapper
from fewshift.features.store import FeatureStore
from fewshift.features.tiles import PatchEncoder
from fewshift.features.vit_graph import PATCH_SIZE
from fewshift.options.loading import load_settings
from fewshift.utils.progress import suppress_progress
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import create_learner

DIRECTORIES = {"commutator": "defects/commutator", "rail": "defects/rail", "solar": "sites/solar"}
SHOTS = (0, 3, 10)
RARE_PROPORTIONS = (0.01, 0.06)
DETECTION_SCORES = ("recall", "false alarms", "AUROC")
MIN_RECALLS = {0.8: 15, 0.9: 30}  # with the labels per class that each needs
MAX_SHIFT = 0.1  # of each side of a frame
MASKED_PROPORTION = 0.1
MASKS = ("top", "random", "top, displaced")
TIMED_FRAME_COUNT = 10


class Task:
    """Label 0 is the normal class, and 1 is defective. `step` subsamples both domains."""

    def __init__(self, name, step):
        self.name, self.directory = name, suites.DATA / DIRECTORIES[name]
        source_paths, self.paths = (
            sorted(self.directory.glob(f"{domain}/*/*"))[::step] for domain in ("source", "target")
        )
        self.labels = np.array([path.parent.name == "defective" for path in self.paths], np.int64)
        groups = {row["path"]: row["group"] or row["path"] for row in self.read_rows("target.csv")}
        self.groups = np.unique([groups[path] for path in self.paths], return_inverse=True)[1]
        self.source = [
            Example(image, int(path.parent.name == "defective"))
            for image, path in zip(scan_paths(source_paths), source_paths, strict=True)
        ]
        self.set_target(self.paths)

    def set_target(self, paths):
        self.images, self.store = scan_paths(paths), FeatureStore(suites.get_encoder("int8"))
        self.store.add_images([*self.images, *(example.image for example in self.source)])
        self.get_dataset = functools.lru_cache(maxsize=12)(self._create_dataset)

    def read_rows(self, name):
        with (self.directory / name).open() as file:
            return [row | {"path": self.directory / row["path"]} for row in csv.DictReader(file)]

    def split_rows(self, seed):
        """Return the shuffled pool, and the fresh rows."""
        rng = np.random.default_rng(seed)
        order = rng.permutation(self.groups.max() + 1)
        sizes = np.bincount(self.groups)[order].cumsum()
        last = np.searchsorted(sizes, suites.FRESH_PROPORTION * len(self.paths))
        is_fresh = np.isin(self.groups, order[: last + 1])
        return rng.permutation(np.flatnonzero(~is_fresh)), np.flatnonzero(is_fresh)

    def fit_model(self, pool, shots, with_source=True, assess=False, **settings):
        """Fit the learner of `fit`, with the first `shots` labels of each class in `pool`."""
        rows = np.concatenate([pool[self.labels[pool] == label][:shots] for label in (0, 1)])
        labels = {self.images[row].digest: (int(self.labels[row]), "") for row in rows}
        data = self.get_dataset(tuple(pool), with_source).set_labels(labels)
        options = load_settings({"source": ".", "normal_class": "good"} | settings).learner
        return create_learner(options).fit(data, assess=assess)

    def _create_dataset(self, pool, with_source):
        """As in the sites suite, no fit is told the groups."""
        unlabeled = [Example(self.images[row], None) for row in pool]
        sets = make_sets({"source": self.source * with_source, "unlabeled": unlabeled})
        return EncodedDataset(Dataset(LabelSpace(["good", "defective"]), sets), self.store)

    def score_model(self, fitted, rows):
        """An answer of `(none)` is wrong, and counts as an alarm."""
        features = fitted.store.get_features([self.images[row] for row in rows])
        logits, labels = fitted.head.compute_logits(features), self.labels[rows]
        decisions = fitted.rule.decide(features, logits, 2, False)
        predictions = decisions.get_labels()
        is_reviewed = np.zeros(len(rows), bool) if decisions.review is None else decisions.review
        return {
            "accuracy": np.mean(predictions == labels),
            "recall": np.mean(predictions[labels == 1] > 0),
            "false alarms": np.mean(predictions[labels == 0] > 0),
            "AUROC": roc_auc_score(labels, logits[:, 1] - logits[:, 0]),
            "reviewed": np.mean(is_reviewed),
            "good reviewed": np.mean(is_reviewed[labels == 0]),
            "recall with review": np.mean(((predictions > 0) | is_reviewed)[labels == 1]),
        }

    def read_tokens(self, encoder, rows):
        images = [self.images[row] for row in rows]
        return np.concatenate(list(encoder.iterate_tokens(images, store=True)))


def scan_paths(paths):
    return scan_images(list(map(str, paths)))


def measure_accuracy(task, pool, fresh, normal_class="good"):
    for shots in SHOTS:
        fitted = task.fit_model(pool, shots, assess=shots == SHOTS[-1], normal_class=normal_class)
        yield f"{shots} labels", (scores := task.score_model(fitted, fresh))["accuracy"]
    yield "AUROC", scores["AUROC"]
    yield "estimate", fitted.results.estimate.value


def measure_rare_defects(task, pool, fresh):
    """Only the pool is subsampled, to at least one defect. Labels need defects in the pool."""
    good, defective = (pool[task.labels[pool] == label] for label in (0, 1))
    for proportion in RARE_PROPORTIONS:
        count = max(1, round(len(good) * proportion / (1 - proportion)))
        for shots in SHOTS[:2]:
            fitted = task.fit_model(np.r_[good, defective[:count]], shots, assess=True)
            scores, condition = (
                task.score_model(fitted, fresh),
                f"at {proportion:.0%}, {shots} labels",
            )
            for name in (*DETECTION_SCORES, "recall with review", "good reviewed"):
                yield f"{name} {condition}", scores[name]


def measure_min_recall(task, pool, fresh):
    for recall, shots in MIN_RECALLS.items():
        fitted = task.fit_model(pool, shots, assess=True, min_recall={"defective": recall})
        scores = task.score_model(fitted, fresh)
        yield f"{recall} holds", scores["recall with review"] >= recall
        yield from ((f"{recall} {key}", scores[key]) for key in ("recall with review", "reviewed"))


def measure_localisation(task, pool, fresh):
    """How often a defective image's peak is within one patch of a box."""
    if not (task.directory / "boxes.csv").exists():
        return
    boxes = task.read_rows("boxes.csv")
    for shots in SHOTS:
        scorer, hits = task.fit_model(pool, shots).patches, []
        for row in fresh[task.labels[fresh] == 1]:
            patch_map = scorer.compute_map(task.images[row], 1)
            peak = np.array(np.unravel_index(patch_map.argmax(), patch_map.shape))
            own = [box for box in boxes if box["path"] == task.paths[row]]
            corners = [[[b["top"], b["left"]], [b["bottom"], b["right"]]] for b in own]
            first, last = np.floor(np.array(corners, float) * patch_map.shape).swapaxes(0, 1)
            hits.append(((first - 1 <= peak) & (peak <= last + 1)).all(axis=1).any())
        yield f"{shots} labels", np.mean(hits)


def fit_on_good_frames(task, pool):
    """Return the anomaly detector, PatchCore, and the encoder of PatchCore's unsmoothed tokens."""
    good = pool[task.labels[pool] == 0]
    fitted = task.fit_model(good, len(good), with_source=False)
    tiling = fitted.patches.encoder.tiling.model_copy(update={"smoothing": 0})
    encoder = PatchEncoder(task.store.encoder, tiling)
    return (
        fitted,
        PatchCore(task.read_tokens(encoder, good), encoder.grid, ARGUMENTS.coreset),
        encoder,
    )


def measure_anomaly_detection(task, pool, fresh):
    fitted, baseline, encoder = fit_on_good_frames(task, pool)
    scores = task.score_model(fitted, fresh)
    yield from ((name, scores[name]) for name in DETECTION_SCORES)
    distances = baseline.compute_scores(task.read_tokens(encoder, fresh))
    yield "PatchCore AUROC", roc_auc_score(task.labels[fresh], distances)


def measure_speed(task, pool, fresh):
    """Each stage's time, as a proportion of PatchCore's total. PatchCore needs no whole frames."""
    fitted, baseline, encoder = fit_on_good_frames(task, pool)
    tokens = task.read_tokens(encoder, fresh[:TIMED_FRAME_COUNT])
    frames = np.zeros((len(tokens), *encoder.preprocessing.size, 3), np.uint8)
    height, width = encoder.encoder.description.preprocessing.size
    stages = {
        "tiles": lambda count: list(map(encoder.run, frames[:count])),
        "whole frames": lambda count: encoder.encoder.engine.run(frames[:count, :height, :width]),
        "detector": lambda count: fitted.patches.detector.compute_logits(tokens[:count]),
        "PatchCore": lambda count: baseline.compute_scores(tokens[:count]),
    }
    seconds = {}
    for name, run_stage in stages.items():
        run_stage(1)
        start = time.perf_counter()
        run_stage(len(tokens))
        seconds[name] = time.perf_counter() - start
    total = seconds["tiles"] + seconds["PatchCore"]
    yield from ((name, value / total) for name, value in seconds.items())


def shift_frames(task, directory):
    """Translate each target frame at random, and mirror its edges into the gap."""
    rng = np.random.default_rng(0)
    copies = [Path(directory, f"{index}.bmp") for index in range(len(task.paths))]
    for path, copy in zip(task.paths, copies, strict=True):
        pixels = np.asarray(Image.open(path).convert("RGB"))
        margins = [round(MAX_SHIFT * side) for side in pixels.shape[:2]]
        padded = np.pad(pixels, [*((margin, margin) for margin in margins), (0, 0)], "reflect")
        top, left = (rng.integers(2 * margin + 1) for margin in margins)
        Image.fromarray(padded[top:, left:][: len(pixels), : pixels.shape[1]]).save(copy)
    task.set_target(copies)


def measure_faithfulness(site, image_count):
    """Return the mean drop in the predicted class's log odds, by which patches are masked."""
    rng, encoder = np.random.default_rng(0), suites.get_encoder("int8")
    case, mapper = suites.make_case(site, 3, rng), create_mapper()
    head, drops = measures.Fit(case, assess=True).fitted.head, []
    preprocessing = encoder.description.preprocessing
    for image, features in zip(case.scored.files[:image_count], case.scored.features, strict=False):
        label = head.compute_logits(features[None]).argmax()

        def score(rows, label=label):
            logits = head.compute_logits(rows)
            return logits[:, label] - logsumexp(np.delete(logits, label, axis=1), axis=1)

        pixels = preprocessing.resize_and_crop(image)[0]
        patch_map = mapper.compute_map(pixels, score)
        masked = mask_patches(pixels, patch_map, rng)
        drops.append(score(features[None]) - score(encoder.engine.run(masked)))
    return dict(zip(MASKS, np.mean(drops, axis=0), strict=True))


def measure_detector_faithfulness(task, pool, fresh):
    """Return the mean drop in the detector's log odds on defective frames."""
    rng, (encoder, detector) = np.random.default_rng(0), task.fit_model(pool, SHOTS[1]).patches
    drops = []
    for row in fresh[task.labels[fresh] == 1][: ARGUMENTS.images]:
        pixels = encoder.preprocessing.resize_and_crop(task.images[row])[0]
        tokens = task.read_tokens(encoder, [row])[0]
        masked = mask_patches(pixels, detector.compute_map(tokens, 1).reshape(encoder.grid), rng)
        logits = detector.compute_logits(np.stack([tokens, *map(encoder.run, masked)]))[:, 1]
        drops.append(logits[0] - logits[1:])
    return zip(MASKS, np.mean(drops, axis=0), strict=True)


def mask_patches(pixels, patch_map, rng):
    """Return a copy of `pixels` for each of `MASKS`, filled with the mean colour."""
    top = patch_map > np.quantile(patch_map, 1 - MASKED_PROPORTION)
    # A compact mask may do more harm than a scattered one, wherever it lies.
    masks = top, rng.permuted(top.ravel()), np.roll(top, rng.integers(4, 13, 2), (0, 1))
    masks = [np.kron(m.reshape(top.shape), np.ones((PATCH_SIZE, PATCH_SIZE))) for m in masks]
    fill = pixels.mean(axis=(0, 1)).astype(np.uint8)
    return np.stack([np.where(mask[..., None], fill, pixels) for mask in masks])


@functools.cache
def create_mapper():
    return OcclusionMapper(suites.get_encoder("int8"))


def print_row(table, name, values, template):
    cells = [f"{column}: {template.format(value)}" for column, value in values.items()]
    print(" | ".join([table, name, *cells]), flush=True)


TABLES = {
    "accuracy": measure_accuracy,
    "whole-frames": functools.partial(measure_accuracy, normal_class=None),
    "rare": measure_rare_defects,
    "min-recall": measure_min_recall,
    "localisation": measure_localisation,
    "masking": measure_detector_faithfulness,
    "anomaly": measure_anomaly_detection,
    "speed": measure_speed,
    "shifted": measure_accuracy,  # last, because it replaces the task's images
}


def print_tables(tables, directory):
    task_tables = [table for table in TABLES if table in tables]
    for name in ARGUMENTS.tasks if task_tables else ():
        task = Task(name, ARGUMENTS.step)
        for table in task_tables:
            if table == "shifted":
                shift_frames(task, directory)
            splits = map(task.split_rows, range(1 if table == "speed" else ARGUMENTS.seeds))
            runs = [dict(TABLES[table](task, *split)) for split in splits]
            means = {key: np.mean([run[key] for run in runs]) for key in runs[0]}
            print_row(table, name, means, "{:.2f}" if table == "masking" else "{:.1%}")
    for site in ARGUMENTS.sites if "faithfulness" in tables else ():
        print_row("faithfulness", site, measure_faithfulness(site, ARGUMENTS.images), "{:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)} and faithfulness")
    parser.add_argument("--tasks", nargs="+", default=list(DIRECTORIES), choices=DIRECTORIES)
    parser.add_argument("--sites", nargs="+", default=suites.SITES, help="for faithfulness")
    parser.add_argument("--images", type=int, default=3, help="to mask, of each site or seed")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--step", type=int, default=1, help="use one image in this many")
    parser.add_argument("--coreset", type=float, default=0.1, help="PatchCore's proportion")
    ARGUMENTS = parser.parse_args()
    with suppress_progress(), tempfile.TemporaryDirectory() as temporary:
        print_tables(ARGUMENTS.tables or [*TABLES, "faithfulness"], temporary)
