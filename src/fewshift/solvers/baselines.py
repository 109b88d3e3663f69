"""The baselines: logistic regression on the backbone's L2-normalised output."""

import numpy as np

from fewshift.solvers.linear import Linear, SoftmaxRegression, WeightedRows
from fewshift.solvers.problem import Labels, Problem
from fewshift.utils.arrays import Floats, Integers, normalize_rows, one_hot, subsample

_C = 10
_ITERATION_COUNT = 30
_APPROXIMATE_ROW_COUNT, _APPROXIMATE_ROWS_PER_CLASS = 1000, 10


class Baselines:
    """The probe is scikit-learn's `LogisticRegression(C=10)`, with both domains equal in weight."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._output_count = problem.class_count + 1  # `(none)` is an ordinary class here
        source, count = self._normalize(problem.source), len(problem.source)
        targets = one_hot(problem.source_labels, self._output_count)
        self._source = WeightedRows(source, targets, np.ones(count, np.float32))
        target = self._normalize(subsample(problem.target, max(count, 500)))
        self._regression = SoftmaxRegression(subsample(np.vstack([subsample(source), target])))
        self._source_only = None
        if count:
            penalty = 1 / (_C * count)
            self._source_only = self._regression.fit([self._source], penalty, _ITERATION_COUNT)

    def fit_probe(self, labels: Labels, approximate: bool = False) -> Linear | None:
        """With `approximate`, use a sample of the source and a third of the iterations."""
        if not len(labels.rows):
            return self._source_only
        source, count = self._source, len(self._problem.source)
        weights = np.full(len(labels.rows), count / len(labels.rows) or 1, np.float32)
        points = self._normalize(self._problem.target[labels.rows])
        labeled = WeightedRows(points, one_hot(labels.values, self._output_count), weights)
        penalty = 1 / (_C * (count + float(weights.sum())))
        if approximate:
            per_class = _APPROXIMATE_ROWS_PER_CLASS * self._output_count
            source = source.sample(max(_APPROXIMATE_ROW_COUNT, per_class))
        iteration_count = _ITERATION_COUNT // 3 if approximate else _ITERATION_COUNT
        return self._regression.fit([labeled, source], penalty, iteration_count, self._source_only)

    def predict(self, head: Linear, features: Floats) -> Integers:
        return np.asarray(head.compute_logits(self._normalize(features)).argmax(axis=1))

    def predict_all(self, labels: Labels, features: Floats) -> dict[str, Integers]:
        """Return the predictions of each baseline that has training data."""
        heads = {"probe": self.fit_probe(labels), "source_only": self._source_only}
        return {name: self.predict(head, features) for name, head in heads.items() if head}

    def _normalize(self, features: Floats) -> Floats:
        return normalize_rows(features[:, : self._problem.width])
