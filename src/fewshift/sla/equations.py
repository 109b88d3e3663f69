"""Equations 5 and 7 of Yu & Lin (2023), for both NumPy arrays and PyTorch tensors."""

from typing import Any, TypeVar

Array = TypeVar("Array", bound=Any)

# The L2 norm to which the paper scales the features z.
FEATURE_LENGTH = 20


def adapt_labels(labels: Array, corrections: Array, alpha: Any) -> Array:
    """Interpolate linearly from one-hot `labels` to `corrections` with weight `alpha` (Eq. 5)."""
    adapted: Array = (1 - alpha) * labels + alpha * corrections
    return adapted


def compute_protonet_logits(z: Array, centres: Array, present: Array, temperature: Any) -> Array:
    """Return the logits of Eq. 7: -`temperature` times the unsquared Euclidean distance.

    A class for which `present` is False has no centre, so 1e30 is subtracted from its logit.
    """
    squared_distances = (z * z).sum(1)[:, None] + (centres * centres).sum(1) - z @ (2 * centres.T)
    logits: Array = -temperature * squared_distances.clip(0, None) ** 0.5 - 1e30 * ~present
    return logits
