"""Fitting a case through the learner that `fit` uses, and the metrics of the result."""

import warnings
from dataclasses import replace

import numpy as np
import suites
from sklearn.linear_model import LogisticRegression

from fewshift.data.dataset import Dataset, Example
from fewshift.data.names import LabelSpace
from fewshift.evaluation.acquisition import Pool
from fewshift.features.store import FeatureStore
from fewshift.options.inputs import ROLES
from fewshift.options.loading import load_settings
from fewshift.solvers import self_training
from fewshift.solvers.constants import Constants
from fewshift.utils.progress import suppress_progress
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.learner import create_learner

SHOTS_BY_ROUND = (1, 2, 3, 4, 6, 8, 10)  # labels per class by the end of each


def predict_with_probe(case, images):
    """Predict by logistic regression on the source and the target's labels, weighted equally."""
    source, labeled = case.source, case.labeled
    weights = [1] * len(source) + [max(1, len(source) / max(len(labeled), 1))] * len(labeled)
    return _fit_regression(source + labeled, 10, weights).predict(images.reference)


def _fit_regression(images, c, weights=None):
    with warnings.catch_warnings(action="ignore"):  # about classes that have one label
        return LogisticRegression(C=c, max_iter=1000).fit(images.reference, images.labels, weights)


class Fit:
    def __init__(self, case, assess=False, source_per_class=None, constants=(), **options):
        self_training.CONSTANTS = Constants(**dict(constants))
        self.case, self._assess = case, assess
        self._learner = create_learner(load_settings({"source": ".", **options}).learner)
        target_images = len(case.labeled) + len(case.unlabeled)
        cap = source_per_class or self._learner.get_source_limit(case.classes, target_images)
        sources = [case.source, case.second_source or case.source[:0]]
        first, second = (source[source.rank_in_class() < cap] for source in sources)
        self.source = first + second
        sets = {
            "source": (self.source.features, self.source.labels),
            "labeled": (case.labeled.features, case.labeled.labels),
            "unlabeled": (case.unlabeled.features, None),
        }
        encoded = EncodedDataset.from_arrays(
            list(map(str, range(case.classes))), sets, suites.WIDTH
        )
        if "tune" in options:
            encoded = _encode_files(case, self.source)
        self._digests = [image.digest for image in encoded.dataset.get_images("unlabeled")]
        old = () if case.old_labels is None else zip(self._digests, case.old_labels, strict=True)
        examples = enumerate(encoded.dataset.get_examples("source"))
        source = [example._replace(domain=int(row >= len(first))) for row, example in examples]
        dataset = replace(encoded.dataset.replace_sets({"source": source}), old_labels=dict(old))
        self.data = replace(encoded, dataset=dataset)
        self.reveal_labels([])

    def reveal_labels(self, rows):
        """Reveal the labels of these unlabelled `rows`, and refit."""
        labels = {self._digests[row]: int(self.case.unlabeled.labels[row]) for row in rows}
        self.data = self.data.set_labels({k: (v, "") for k, v in labels.items()})
        with suppress_progress():
            self.fitted = self._learner.fit(self.data, assess=self._assess)
        self.record = self.fitted.results.to_dict()

    def decide(self, images):
        features = images.features
        if self.fitted.store is not self.data.store:  # the backbone was tuned
            with suppress_progress():
                features = self.fitted.store.get_features(images.files.tolist())
        logits = self.fitted.head.compute_logits(features)
        return self.fitted.rule.decide(features, logits, self.case.classes, False)

    def is_correct(self, images):
        return self.decide(images).get_labels() == images.labels


def _encode_files(case, source):
    """Return the case as a dataset of image files, which tuning requires."""
    sets = {role: [] for role in ROLES}
    for role, images in [("source", source), ("labeled", case.labeled)]:
        sets[role] = list(map(Example, images.files, images.labels.tolist()))
    sets["unlabeled"] = [Example(file, None) for file in case.unlabeled.files]
    task = Dataset(LabelSpace(list(map(str, range(case.classes)))), sets)
    (store := FeatureStore(suites.get_encoder("int8"))).add_images(task.get_images(*ROLES))
    return EncodedDataset(task, store)


def to_percent(values):
    return 100 * float(np.mean(values)) if np.size(values) else np.nan


def measure_baselines(case, rng):
    scored, target_only = case.scored, np.nan
    if len(set(case.labeled.labels)) > 1:
        target_only = to_percent(
            _fit_regression(case.labeled, 100).predict(scored.reference) == scored.labels
        )
    return {
        "probe": to_percent(predict_with_probe(case, scored) == scored.labels),
        "target only": target_only,
    }


def measure_accuracy(case, rng, **options):
    fit = Fit(case, **options)
    used = 100 * len(fit.source) / max(1, len(case.source))
    rejected = to_percent(fit.decide(case.scored).get_labels() == case.classes)
    return {
        "accuracy": to_percent(fit.is_correct(case.scored)),
        "rejected": rejected,
        "source used": used,
    }


def compare_with_baselines(case, rng, **options):
    return measure_baselines(case, rng) | measure_accuracy(case, rng, **options)


def measure_tuning(case, rng, **options):
    default, tuned = (
        to_percent(Fit(case, **each).is_correct(case.scored))
        for each in ({"tune": False}, {"tune": True, **options})
    )
    return {"the default": default, "accuracy": tuned, "gain": tuned - default}


def measure_last_class(case, rng):
    """Recall and precision of the class that a condition made rare or new."""
    actual, last = case.scored.labels == case.classes - 1, case.classes - 1
    predicted = Fit(case).decide(case.scored).get_labels() == last
    probe_predicted = predict_with_probe(case, case.scored) == last
    return {
        "recall": to_percent(predicted[actual]),
        "false alarms": to_percent(predicted[~actual]),
        "probe's recall": to_percent(probe_predicted[actual]),
        "probe's false alarms": to_percent(probe_predicted[~actual]),
    }


def measure_rejection(case, rng, **options):
    decisions = Fit(case, **options).decide(case.scored)
    is_outlier, labels = case.scored.labels == case.classes, decisions.get_labels()
    is_argmax_correct = decisions.probabilities.argmax(axis=1) == case.scored.labels
    return {
        "outliers caught": to_percent(labels[is_outlier] == case.classes),
        "inliers rejected": to_percent(labels[~is_outlier] == case.classes),
        "accuracy on inliers": to_percent((labels == case.scored.labels)[~is_outlier]),
        "with --always-answer": to_percent(is_argmax_correct[~is_outlier]),
    }


def measure_estimate(case, rng, **options):
    return _score_estimate(Fit(case, assess=True, **options))


def _score_estimate(fit, scored=None):
    scored = scored or fit.case.scored
    actual = to_percent(fit.is_correct(scored))
    gap = abs(to_percent(fit.decide(scored).get_confidence()) - actual)
    metrics = {"accuracy": actual, "confidence gap": gap, "has an estimate": 0}
    if estimate := fit.record.get("estimates", {}).get("model"):
        value, low, high = (100 * estimate[key] for key in ("value", "low", "high"))
        metrics |= {"has an estimate": 100, "bias": value - actual, "width": high - low}
        metrics["coverage"] = 100 * (low <= actual <= high)
    return metrics


def measure_random_sheet(case, rng, count=100):
    """The estimate after `suggest --random`."""
    fit = Fit(case, assess=True)
    pool = Pool.from_points(fit.fitted.head.embed(case.unlabeled.features))
    fit.reveal_labels(pool.sample_uniformly(count, 0, np.zeros(len(case.unlabeled), bool)))
    return _score_estimate(fit)


def measure_suggestions(case, rng, assess=False):
    """Accuracy after rounds of `suggest`, and after as many labels drawn at random.

    Where the unlabelled images are what is scored, those that either has a label for are not.
    """
    fit, metrics, pool_images = Fit(case, assess), {}, case.unlabeled
    pool = Pool.from_points(fit.fitted.head.embed(pool_images.features))
    labeled = np.zeros(len(pool_images), bool)
    for shots in SHOTS_BY_ROUND:
        if (count := shots * case.classes) > len(pool_images) * (0.5 + 0.5 * _is_site(case)):
            break
        rows = pool.select_informative(
            count - labeled.sum(), fit.decide(pool_images), labeled, labeled
        )
        fit.reveal_labels(rows)
        labeled[rows] = True
        if shots in (3, 6, 10):
            drawn = case.reveal_labels(np.arange(count))
            scored = case.scored if _is_site(case) else drawn.unlabeled[~labeled[count:]]
            round_metrics = _score_estimate(fit, scored)
            round_metrics["random"] = to_percent(Fit(drawn).is_correct(scored))
            round_metrics["random, probe"] = to_percent(
                predict_with_probe(drawn, scored) == scored.labels
            )
            round_metrics["labels on outliers"] = to_percent(
                pool_images.labels[labeled] == case.classes
            )
            metrics |= {f"{name} @{shots}": value for name, value in round_metrics.items()}
    return metrics


def _is_site(case):
    return case.task in suites.SITES


def measure_review(case, rng, precision):
    fit = Fit(case, assess=True, min_precision=precision)
    answered = fit.is_correct(case.scored)[~fit.decide(case.scored).review]
    return {
        "guarantee holds": to_percent(not len(answered) or answered.mean() >= precision),
        "answers any": 100 * bool(len(answered)),
        "answered": 100 * len(answered) / len(case.scored),
        "precision": to_percent(answered),
    }


def measure_label_error_detection(case, rng):
    """Corrupt one label and return whether it is listed. Skip cases under 80% accuracy."""
    if to_percent(Fit(case).is_correct(case.scored)) < 80:
        return {}
    labels = case.labeled.labels.copy()
    labels[0] = (labels[0] + rng.integers(1, case.classes)) % case.classes
    fit = Fit(replace(case, labeled=case.labeled.relabel(labels)), assess=True)
    listed = [each["path"] for each in fit.record["doubtful_labels"]]
    corrupted = fit.data.dataset.get_images("labeled")[0].name
    return {"among the first three": 100 * (corrupted in listed[:3]), "listed": len(listed)}
