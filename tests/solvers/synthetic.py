"""Generated features whose classes move between the domains, and the default fitted to them."""

from dataclasses import replace

import numpy as np

from fewshift.options.loading import load_settings
from fewshift.utils.progress import suppress_progress
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import create_learner

WIDTH = 60


class SyntheticDomains:
    def __init__(self, classes=4, seed=0, drift=1.0, noise=1.3):
        self.classes, self.rng, self._noise = classes, np.random.default_rng(seed), noise
        self._means = self._sample_normal(classes)
        self._drifted = self._means + drift * (
            self._sample_normal(1) + self._sample_normal(classes)
        )
        self.source = self._sample(self._means, 50)

    def sample_target(self, counts):
        """Features and their true labels, with this many of each class."""
        return self._sample(self._drifted, counts)

    def move_near(self, label, other):
        """Make one of the target's classes resemble another."""
        self._drifted[label] = self._drifted[other] + 0.8 * self._sample_normal(1)

    def sample_outliers(self, count):
        centre = np.random.default_rng(99).normal(size=WIDTH)
        return 2 * centre + self._sample_normal(count), np.full(count, self.classes)

    def make_dataset(self, labeled, unlabeled, **changes):
        sets = {"source": self.source, "labeled": labeled, "unlabeled": (unlabeled[0], None)}
        encoded = EncodedDataset.from_arrays(
            list("abcdefghijklmnopqrstuvwxyz"[: self.classes]), sets
        )
        return replace(encoded, dataset=replace(encoded.dataset, **changes))

    def _sample(self, means, counts):
        labels = self.rng.permutation(np.repeat(np.arange(self.classes), counts))
        return means[labels] + self._noise * self._sample_normal(len(labels)), labels

    def _sample_normal(self, count):
        return self.rng.standard_normal((count, WIDTH), np.float32)


def concatenate_sets(*sets):
    return tuple(map(np.concatenate, zip(*sets, strict=True)))


def fit(data, assess=False, **options):
    with suppress_progress():
        return create_learner(load_settings({"source": ".", **options}).learner).fit(
            data, assess=assess
        )


def decide(fitted, features):
    logits = fitted.head.compute_logits(features)
    return fitted.rule.decide(features, logits, logits.shape[1] - fitted.rule.learnt_none, False)


def compute_accuracy(fitted, images):
    return np.mean(decide(fitted, images[0]).get_labels() == images[1])
