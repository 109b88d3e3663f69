"""Test conditions. Each takes a case and a random generator, and returns a harder case."""

from dataclasses import replace

import numpy as np
import suites
from measures import predict_with_probe

from fewshift.utils.arrays import normalize_rows

RARE_PROPORTION = 0.01
DEFECT_CLASS = 0


def keep_unchanged(case, rng):
    return case


def _replace_target(case, images):
    return replace(case, unlabeled=images, scored=images)


def make_long_tailed(case, rng):
    """In a random class order, keep a proportion that falls geometrically from 100% to 2%."""
    return _subsample_classes(case, rng.permutation(np.geomspace(1, 0.02, case.classes)))


def make_defects_rare(case, rng):
    """For `solar`: keeping 14.5% of its defects makes them 6% of the images."""
    return _subsample_classes(case, np.where(np.arange(case.classes) == DEFECT_CLASS, 0.145, 1))


def _subsample_classes(case, proportions):
    def subsample(images):
        limits = np.maximum(
            1, (np.bincount(images.labels, minlength=case.classes) * proportions).round()
        )
        return images[images.rank_in_class() < limits[images.labels]]

    return replace(case, unlabeled=subsample(case.unlabeled), scored=subsample(case.scored))


def drop_half_of_classes(case, rng):
    present = rng.permutation(case.classes)[::2]
    return _replace_target(case, case.unlabeled[np.isin(case.unlabeled.labels, present)])


def randomize_features(case, rng):
    """The features carry no information, so accuracy is chance."""
    sets = {name: getattr(case, name) for name in ("source", "labeled", "unlabeled", "scored")}
    noise = {k: rng.standard_normal((len(v), suites.WIDTH), np.float32) for k, v in sets.items()}
    return replace(case, **{k: replace(v, features=noise[k]) for k, v in sets.items()})


def keep_30_unlabeled(case, rng):
    return replace(case, unlabeled=case.unlabeled[:30])


def corrupt_source_labels(case, rng):
    return replace(case, source=case.source.relabel(_corrupt_labels(case, case.source, 0.3, rng)))


def _corrupt_labels(case, images, proportion, rng):
    moves = (rng.random(len(images)) < proportion) * rng.integers(1, case.classes, len(images))
    return (images.labels + moves) % case.classes


def shrink_target(case, rng):
    """The source is ten times the unlabelled target, and all that was scored still is."""
    return replace(case, unlabeled=case.unlabeled[: len(case.source) // 10])


def merge_classes(case, rng):
    """The classes are merged into three, so that each has up to eleven modes."""
    merged = rng.permutation(case.classes) % 3
    sets = {name: getattr(case, name) for name in ("source", "labeled", "unlabeled", "scored")}
    sets = {name: images.relabel(merged[images.labels]) for name, images in sets.items()}
    return shrink_target(replace(case, classes=3, **sets), rng)


def add_outliers(case, rng, proportion=1 / 7):
    """That proportion of the unlabelled and of the scored images comes from another site."""
    other = rng.choice([site for site in suites.SITES if site != case.task])
    outliers = suites.load_domain(f"{other}/target").shuffle(rng).relabel(case.classes)
    return _mix_outliers(case, outliers, proportion)


def _mix_outliers(case, outliers, proportion):
    seen, fresh = outliers[: len(outliers) * 2 // 3], outliers[len(outliers) * 2 // 3 :]
    unlabeled, scored = (
        (inliers + extra[: round(len(inliers) * proportion / (1 - proportion))])
        for inliers, extra in [(case.unlabeled, seen), (case.scored, fresh)]
    )
    return replace(case, unlabeled=unlabeled, scored=scored)


def _permute_classes(case, rng):
    renamed = rng.permutation(case.classes)
    sets = {name: getattr(case, name) for name in ("source", "labeled", "unlabeled", "scored")}
    return replace(case, **{k: each.relabel(renamed[each.labels]) for k, each in sets.items()})


def drop_source_class(case, rng):
    """The last class has no source image."""
    case = _permute_classes(case, rng)
    return replace(case, source=case.source[case.source.labels < case.classes - 1])


def label_only_new_class(case, rng):
    case = drop_source_class(case, rng)
    return replace(case, labeled=case.labeled[case.labeled.labels == case.classes - 1])


def make_class_outliers(case, rng):
    """One of the task's own classes is no class, and its labels are `(none)`."""
    return replace(drop_source_class(case, rng), classes=case.classes - 1)


def make_class_rare(case, rng):
    """The last class is 1% of the unlabelled images."""
    case = _permute_classes(case, rng)
    pool = case.unlabeled
    rare = pool.labels == case.classes - 1
    kept = ~rare | (pool.rank_in_class() < max(1, round(RARE_PROPORTION * (~rare).sum())))
    return replace(case, unlabeled=pool[kept])


def drop_source(case, rng):
    return replace(case, source=case.source[:0])


def use_old_predictions(case, rng):
    """In place of a source, an earlier model's labels, of which three in ten are wrong."""
    return replace(
        drop_source(case, rng), old_labels=_corrupt_labels(case, case.unlabeled, 0.3, rng)
    )


def add_many_outliers(case, rng):
    """Half of the target is of no class, and no label shows that."""
    return add_outliers(case, rng, proportion=0.5)


def _interpolate(first, second, proportion):
    features, reference = (
        (1 - proportion) * getattr(first, name) + proportion * getattr(second, name)
        for name in ("features", "reference")
    )
    nearer = first if proportion < 0.5 else second
    return replace(nearer, features=features, reference=normalize_rows(reference))


def make_slow_video(case, rng, scenes=60, frames=12):
    """Interpolate features linearly between scenes. Labels are on random frames."""
    keyframes = case.unlabeled[: scenes + 1]
    keyframes = keyframes[np.argsort(keyframes.labels, kind="stable")]
    steps = [_interpolate(keyframes[:-1], keyframes[1:], step / frames) for step in range(frames)]
    video, count = sum(steps[1:], steps[0]).shuffle(rng), len(case.labeled)
    return replace(case, labeled=video[:count], unlabeled=video[count:], scored=video[count:])


def repeat_one_scene(case, rng):
    """Half of the target is one scene, which the source's probe gets wrong if it gets any wrong."""
    pool = case.unlabeled
    scene = pool[np.full(len(pool), np.argmax(predict_with_probe(case, pool) != pool.labels))]
    near_duplicates = _interpolate(scene, pool.shuffle(rng), 0.03)
    return _replace_target(case, (pool + near_duplicates).shuffle(rng))


def add_permuted_source(case, rng):
    """Add a second source: the first one's images, each labelled as the next class."""
    permuted = case.source.relabel((case.source.labels + 1) % case.classes)
    return replace(case, second_source=permuted)


def add_unrelated_source(case, rng):
    """Add another site's source, under this task's class names."""
    other = rng.choice([site for site in suites.SITES if site != case.task])
    images = suites.load_domain(f"{other}/source").shuffle(rng)
    return replace(case, second_source=images.relabel(images.labels % case.classes))


def label_one_class(case, rng):
    return replace(case, labeled=case.labeled[case.labeled.labels == rng.integers(case.classes)])
