"""The object suite and the sites suite, as features. `docs/results.md` describes both."""

import csv
import functools
import math
import os
import tempfile
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from fewshift.benchmark.datasets import SITES
from fewshift.data.images import scan_images
from fewshift.data.listing import Lister
from fewshift.features.loading import open_encoder
from fewshift.options.loading import load_settings
from fewshift.utils.arrays import normalize_rows

DATA = Path(os.environ.get("FEWSHIFT_DATA", Path(__file__).parents[2] / "shared" / "data"))
OBJECTS = ["webcam:amazon", "dslr:amazon", "amazon:webcam"]
OBJECTS += ["photo:cartoon", "photo:sketch", "sketch:cartoon"]
# No constant was selected on these pairs.
LEFT_OUT = ["amazon:dslr", "webcam:dslr", "cartoon:photo", "sketch:photo", "cartoon:sketch"]
DIRECTORIES = {name: f"office31/{name}/images" for name in ("amazon", "dslr", "webcam")}
DIRECTORIES |= {name: f"pacs/{name}" for name in ("photo", "cartoon", "sketch")}
DIRECTORIES |= {f"{s}/{side}": f"sites/{s}/{side}" for s in SITES for side in ("source", "target")}
WIDTH = 384  # of DINOv2's class token
FRESH_PROPORTION = 0.3
SUBSAMPLE_SIZE = 500


@dataclass(frozen=True)
class Images:
    features: np.ndarray  # from the default encoder
    reference: np.ndarray  # for the baselines: the class token at L2 norm 1
    labels: np.ndarray
    rows: np.ndarray  # in their domain's listing
    files: np.ndarray  # of `InputImage`

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, rows):
        return Images(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other):
        names = [field.name for field in fields(self)]
        return Images(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    def relabel(self, labels):
        return replace(self, labels=np.broadcast_to(labels, len(self)))

    def rank_in_class(self):
        """0 for each class's first image, 1 for its second, and so on."""
        rank = np.zeros(len(self), int)
        for label in np.unique(self.labels):
            rank[self.labels == label] = np.arange((self.labels == label).sum())
        return rank

    def shuffle(self, rng):
        return self[rng.permutation(len(self))]


@dataclass(frozen=True)
class Case:
    """The labels of `unlabeled` and `scored` never reach training. `(none)` is `classes`."""

    task: str
    classes: int
    source: Images
    labeled: Images
    unlabeled: Images
    scored: Images
    old_labels: np.ndarray | None = None  # of the unlabelled images
    second_source: Images | None = None

    def reveal_labels(self, rows):
        rest = np.setdiff1d(np.arange(len(self.unlabeled)), rows)
        labeled = self.labeled + self.unlabeled[np.asarray(rows, int)]
        return replace(self, labeled=labeled, unlabeled=self.unlabeled[rest])


def make_case(task, shots, rng, precision=None):
    """With `shots` random labels of each class, and at most half of one in the object suite."""
    source, target = (load_domain(name, precision).shuffle(rng) for name in get_domain_names(task))
    max_count, fresh = np.bincount(target.labels)[target.labels] // 2, None
    if task in SITES:
        groups = read_groups(task)[target.rows]
        order = rng.permutation(groups.max() + 1)
        needed = np.searchsorted(
            np.bincount(groups)[order].cumsum(), FRESH_PROPORTION * len(target)
        )
        is_fresh = np.isin(groups, order[: needed + 1])
        target, fresh, max_count = target[~is_fresh], target[is_fresh], shots
    chosen = target.rank_in_class() < np.minimum(shots, max_count)
    classes, rest = int(source.labels.max()) + 1, target[~chosen]
    return Case(task, classes, source, target[chosen], rest, fresh or rest)


def get_domain_names(task):
    return [f"{task}/source", f"{task}/target"] if task in SITES else task.split(":")


@functools.cache
def list_domain(name):
    rows = Lister().read(DATA / DIRECTORIES[name], labeled=True).rows
    return [r.path for r in rows], np.unique([r.label for r in rows], return_inverse=True)[1]


@functools.cache
def read_groups(site):
    """Return the target's group indices, which only the split uses."""
    with (DATA / "sites" / site / "target.csv").open() as file:
        groups = {row["path"]: row["group"] or row["path"] for row in csv.DictReader(file)}
    names = [groups["/".join(Path(path).parts[-3:])] for path in list_domain(f"{site}/target")[0]]
    return np.unique(names, return_inverse=True)[1]


@functools.cache
def get_encoder(precision):
    return open_encoder(load_settings({"source": DATA, "precision": precision}).encoder)


def encode_images(paths, labels, precision="int8"):
    scanned = scan_images(paths)
    features = get_encoder(precision).get_features(scanned, store=True)
    reference, files = normalize_rows(features[:, :WIDTH]), np.array(scanned, object)
    return Images(features, reference, labels, np.arange(len(paths)), files)


@functools.cache
def load_domain(name, precision=None):
    """An explicit `precision` subsamples the object suite, which bounds the encoding time."""
    (paths, labels), is_site = list_domain(name), "/" in name
    step = math.ceil(len(paths) / SUBSAMPLE_SIZE) if precision and not is_site else 1
    return encode_images(paths[::step], labels[::step], precision or "int8")


def encode_edited(name, rows, edit):
    paths, labels = list_domain(name)
    with tempfile.TemporaryDirectory() as directory:
        copies = [f"{directory}/{index}.bmp" for index in range(len(rows))]
        for row, copy in zip(rows, copies, strict=True):
            edit(Image.open(paths[row]).convert("RGB")).save(copy)
        return encode_images(copies, labels[rows])


def encode_degraded(name, rows):
    """Encode these images blurred and darkened, which simulates a camera fault."""

    def degrade(image):
        blurred = image.filter(ImageFilter.GaussianBlur(max(image.size) / 50))
        return ImageEnhance.Brightness(blurred).enhance(0.4)

    return encode_edited(name, rows, degrade)
