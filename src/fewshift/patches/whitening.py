"""A domain's patch statistics, and each frame's most unusual patches, from streamed tokens."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewshift.utils.arrays import Floats, Integers, find_top_indices, subsample

# Yields the (frames, patches, width) tokens of one domain's given rows, in chunks.
ReadTokens = Callable[[Integers], Iterable[NDArray[Any]]]

_MAX_FRAME_COUNT = 500  # for the mean
_SAMPLE_SIZE = 8000  # patches for the covariance
_SHRINKAGE = 3.0  # added to each variance, as a multiple of their mean
# The patches of the largest norm are left out of the covariance. Otherwise it would include
# frequent defects, and whitening would suppress them.
_TRIMMED_PROPORTION = 0.1
_CANDIDATE_COUNT = 32  # patches per frame that training keeps in memory


class Whitening(NamedTuple):
    """`(tokens - mean) @ matrix` has a mean squared L2 norm of 1, over the untrimmed patches."""

    mean: Floats  # (patches, width)
    matrix: Floats  # symmetric, so that directions are comparable between domains


class Candidates(NamedTuple):
    whitening: Whitening
    patches: Floats  # (frames, candidates, width), whitened


def fit_whitening(read_tokens: ReadTokens, rows: Integers) -> Whitening:
    rows, rng = subsample(rows, _MAX_FRAME_COUNT), np.random.default_rng(0)
    total: Any = 0
    samples, positions = [], []
    for tokens in read_tokens(rows):
        total += tokens.sum(axis=0, dtype=np.float32)
        is_sampled = rng.random(tokens.shape[:2]) < _SAMPLE_SIZE / len(rows) / tokens.shape[1]
        samples.append(tokens[is_sampled])
        positions.append(np.nonzero(is_sampled)[1])
    # The mean over all positions counts as one more frame, so that no frame is its own mean.
    mean = (total + total.mean(axis=0) / len(rows)) / (len(rows) + 1)
    residuals = (np.vstack(samples) - mean[np.concatenate(positions)]) * (1 + 1 / len(rows))
    squared_norms = np.square(residuals @ _fit_matrix(residuals)).sum(axis=1)
    is_typical = squared_norms <= np.quantile(squared_norms, 1 - _TRIMMED_PROPORTION)
    return Whitening(mean, _fit_matrix(residuals[is_typical]))


def _fit_matrix(residuals: Floats) -> Floats:
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    variances = variances.clip(min=1e-12)
    precisions = 1 / (variances + _SHRINKAGE * variances.mean())
    return np.asarray(axes * np.sqrt(precisions / (precisions @ variances)) @ axes.T)


def select_candidates(read_tokens: ReadTokens, frame_count: int) -> Candidates:
    """Return a domain's whitening, and each frame's whitened patches of the largest norm."""
    whitening = fit_whitening(read_tokens, rows := np.arange(frame_count))
    patch_count, width = whitening.mean.shape
    candidates = np.empty((frame_count, min(_CANDIDATE_COUNT, patch_count), width), np.float32)
    for row, tokens in enumerate(frame for chunk in read_tokens(rows) for frame in chunk):
        patches = (tokens - whitening.mean) @ whitening.matrix
        norms = np.einsum("pw,pw->p", patches, patches)
        candidates[row] = patches[find_top_indices(norms[None], candidates.shape[1])[0]]
    # Remove each frame's own share of the mean, which a new frame will not have.
    in_mean = subsample(rows, _MAX_FRAME_COUNT)
    candidates[in_mean] *= 1 + 1 / len(in_mean)
    return Candidates(whitening, candidates)
