"""The class proportions of the target: what the labels say of them, and a pull towards a prior."""

import numpy as np

from fewshift.solvers.constants import Constants
from fewshift.solvers.lbfgs import minimize
from fewshift.solvers.problem import Labels
from fewshift.utils.arrays import Floats, Mask, softmax, to_proportions

_ITERATION_COUNT = 12


def fit_bias(logits: Floats, labels: Labels, start: Floats, constants: Constants) -> Floats:
    """Return the most probable bias on `logits`, given `labels`.

    The likelihood of a label is p(image | class), which is p(class | image) / proportion. Each
    class's labels weigh the same in total, or the bias would shrink the class that has the most.
    """
    counts = np.bincount(labels.values, minlength=len(start))
    if not counts.all():
        return np.zeros_like(start)
    class_weight = constants.label_weight / np.mean(1 / counts)  # the harmonic mean of the counts
    weights, precision = class_weight / counts[labels.values], constants.bias_deviation**-2
    unbiased = softmax(logits).astype(float)
    labeled, label_indices = unbiased[labels.rows], np.arange(len(labels.rows))

    def compute_loss(bias: Floats) -> tuple[float, Floats]:
        odds = np.exp(np.maximum(bias - bias.max(), -40))
        normalizers = 1 / (unbiased @ odds)
        proportions = normalizers @ unbiased * odds / len(unbiased)
        posterior = labeled * odds * normalizers[labels.rows, None]
        likelihoods = (posterior / proportions)[label_indices, labels.values]
        by_row = normalizers**2 * (unbiased @ (odds * class_weight / proportions))
        gradient = weights @ posterior - by_row @ unbiased * odds / len(unbiased)
        loss = precision / 2 * bias @ bias - weights @ np.log(likelihoods)
        return float(loss), gradient + precision * bias

    bias = minimize(compute_loss, start.astype(float), _ITERATION_COUNT, tolerance=1e-3)
    return bias.astype(np.float32)


def compute_class_excess(
    sizes: Floats, label_counts: Floats, is_class: Mask, constants: Constants
) -> Floats:
    """Return the smoothed ratio of each class's proportion in `sizes` to its prior proportion.

    It is 1 where `is_class` is False, since `(none)` has no prior proportion.
    """
    # Counts that omit a class show what the user chose to label, and not the proportions.
    prior = 1 + constants.label_weight * label_counts[is_class] * label_counts.all()
    ratios = np.ones_like(sizes)
    ratios[is_class] = to_proportions(sizes[is_class]) / to_proportions(prior)
    return (ratios + constants.excess_smoothing) / (1 + constants.excess_smoothing)
