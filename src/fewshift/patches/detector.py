"""A fitted patch detector: from a frame's patch tokens to evidence and logits.

`export` runs this code on symbolic tensors, so it uses only the operations that they have.
"""

from typing import NamedTuple

import numpy as np

from fewshift.utils.arrays import Floats

_POOLING_POWER = 16  # of the norm that pools a frame's patches, in which the top few dominate
_EPSILON = 1e-2  # its `_POOLING_POWER`-th power is not denormal


class PatchDetector(NamedTuple):
    """The fields are stored tensor names."""

    mean: Floats  # (patches, width), of the target
    projection: Floats  # (width, width), the whitening matrix
    directions: Floats  # (width, scores), one for each defect class. An anomaly detector's is 0
    norm_weight: Floats  # a scalar, which is 1 for an anomaly detector
    weight: Floats  # (scores, classes)
    bias: Floats  # (classes,)

    def compute_evidence(self, tokens: Floats) -> Floats:
        """Map (frames, patches, width) `tokens` to (frames, patches, scores)."""
        patches = (tokens - self.mean) @ self.projection
        norms = np.sqrt((patches * patches).sum(2, keepdims=True))
        return combine_evidence(norms, patches @ self.directions, self.norm_weight)

    def compute_logits(self, tokens: Floats) -> Floats:
        """Return one column per class. That of the normal class is 0."""
        return pool_evidence(self.compute_evidence(tokens)) @ self.weight + self.bias

    def compute_map(self, tokens: Floats, label: int) -> Floats:
        """Return each patch's evidence for class `label`, from one frame's `tokens`.

        A patch with the value 1 reaches the threshold by itself. For a class with no score, such as
        the normal one, this is the evidence for any defect: what came closest to being rejected.
        """
        thresholds = -self.bias[self.weight.argmax(axis=1)] / self.weight.max(axis=1)
        evidence = self.compute_evidence(tokens[None])[0] / thresholds**2
        is_used = self.weight[:, label] > 0
        return np.asarray((evidence[:, is_used] if is_used.any() else evidence).max(axis=1))


def combine_evidence(norms: Floats, components: Floats, norm_weight: Floats) -> Floats:
    """Mix whitened patches' `norms` with their `components` along the defects' directions.

    The second term is the norm times the squared cosine, so it ignores other kinds of anomaly.
    """
    positive = components.clip(0, None)
    aligned = positive * positive / norms.clip(_EPSILON, None)
    evidence: Floats = norm_weight * (norms - np.float32(1)) + (1 - norm_weight) * aligned
    return evidence


def raise_evidence(evidence: Floats) -> tuple[Floats, Floats]:
    """Return each frame's maximum, and the powers relative to it, which cannot overflow."""
    maxima = evidence.max(1).clip(_EPSILON, None)
    return maxima, (evidence / maxima[:, None]).clip(_EPSILON, None) ** np.float32(_POOLING_POWER)


def pool_evidence(evidence: Floats) -> Floats:
    """Map (frames, patches, scores) to (frames, scores).

    The square root makes each class's scores nearly Gaussian.
    """
    maxima, powers = raise_evidence(evidence)
    scores: Floats = np.sqrt(maxima * powers.sum(1) ** np.float32(1 / _POOLING_POWER))
    return scores
