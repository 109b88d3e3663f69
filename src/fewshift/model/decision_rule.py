"""A model's decision rule: when it answers `(none)`, and when it asks for review.

`export` runs `decide` on symbolic tensors, so it uses only the operations that they have.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from fewshift.model.drift import DriftReference
from fewshift.model.head import Head, select_prefix
from fewshift.utils.arrays import Floats, Integers, Mask, softmax, standardize_rows

_LOGITS_PER_SIMILARITY = 20
NO_RECALL_THRESHOLD = 2.0  # no probability exceeds it


class Decisions(NamedTuple):
    probabilities: Floats  # of each class, conditional on the image not being `(none)`
    none_margin: Floats | None  # the log odds of `(none)`; None if it is never the answer
    review: Mask | None

    @property
    def none(self) -> Mask | None:
        return None if self.none_margin is None else self.none_margin > 0

    def get_labels(self) -> Integers:
        """Return the class indices. That of `(none)` is the class count."""
        labels: Integers = self.probabilities.argmax(axis=1)
        if self.none is not None:
            labels[self.none] = self.probabilities.shape[1]
        return labels

    def get_confidence(self) -> Floats:
        confidence: Floats = self.probabilities.max(axis=1)
        if self.none_margin is not None:
            confidence[self.none] = 1 / (1 + np.exp(-self.none_margin[self.none]))
        return confidence


class InlierReferences(NamedTuple):
    """Rejects an image that is dissimilar to every inlier. The fields are stored tensor names."""

    proper: Floats  # rows of `standardize_rows`
    junk: Floats  # outliers that reject their neighbours; only formats 3 and 4 have any
    least_likeness: Floats  # the similarity threshold, a scalar

    def compute_none_margin(self, features: Floats) -> Floats:
        points = standardize_rows(features, self.proper.shape[1])
        threshold: Any = self.least_likeness
        if len(self.junk):
            threshold = np.maximum((points @ self.junk.T).max(1), threshold)
        margin: Floats = _LOGITS_PER_SIMILARITY * (threshold - (points @ self.proper.T).max(1))
        return margin


@dataclass(frozen=True)
class DecisionRule:
    """With the default fields, the prediction is always the most probable class."""

    known: InlierReferences | None = None
    learnt_none: bool = False  # whether the head has a last output for `(none)`
    review_below: float | None = None  # a confidence
    drift: DriftReference | None = None
    # For each class, the probability above which an image predicted as another is reviewed.
    recall_thresholds: Floats | None = None

    @property
    def has_review(self) -> bool:
        return self.review_below is not None or self.recall_thresholds is not None

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any]) -> "DecisionRule":
        known, drift = select_prefix("known.", tensors), select_prefix("drift.", tensors)
        return cls(
            InlierReferences(**known) if known else None,
            "learnt_none" in tensors,
            float(tensors["review_below"]) if "review_below" in tensors else None,
            DriftReference(**drift) if drift else None,
            tensors.get("recall_thresholds"),
        )

    def to_tensors(self) -> dict[str, Any]:
        parts = {"known": self.known, "drift": self.drift}
        tensors = {
            f"{n}.{k}": v for n, part in parts.items() if part for k, v in part._asdict().items()
        }
        if self.learnt_none:
            tensors["learnt_none"] = np.array(True)
        if self.review_below is not None:
            tensors["review_below"] = np.array(self.review_below)
        if self.recall_thresholds is not None:
            tensors["recall_thresholds"] = self.recall_thresholds
        return tensors

    def decide(
        self, features: Floats, logits: Floats, class_count: int, always_answer: bool
    ) -> Decisions:
        probabilities = softmax(logits[:, :class_count])
        margin = self.known.compute_none_margin(features) if self.known else None
        if self.learnt_none:
            learnt = logits[:, class_count:].max(1) - logits[:, :class_count].max(1)
            margin = learnt if margin is None else np.maximum(margin, learnt)
        reasons = [] if margin is None else [margin > 0]
        if self.review_below is not None:
            reasons.append(probabilities.max(1) < self.review_below)
        if self.recall_thresholds is not None:
            deficit = probabilities.max(1, keepdims=True) - probabilities  # 0 for the prediction
            reasons.append(np.minimum(probabilities - self.recall_thresholds, deficit).max(1) > 0)
        review = reduce(or_, reasons) if self.has_review else None
        return Decisions(probabilities, None if always_answer else margin, review)


def remove_rejection(head: Head, rule: DecisionRule) -> tuple[Head, DecisionRule]:
    """Return a head and a rule that never answer `(none)`."""
    head = head.drop_none_output() if rule.learnt_none else head
    return head, replace(rule, known=None, learnt_none=False)
