"""PatchCore (Roth et al., CVPR 2022) on given patch tokens, without its score reweighting."""

import numpy as np
from scipy.ndimage import uniform_filter

PROJECTION_WIDTH = 64  # for the coreset selection only


class PatchCore:
    def __init__(self, tokens, grid, coreset_proportion):
        """`tokens` are the (frames, patches, width) tokens of good images."""
        self._grid = grid
        patches = np.vstack([self._average_neighbours(frame) for frame in tokens])
        self._bank = patches[select_coreset(patches, round(coreset_proportion * len(patches)))]
        self._squared_norms = np.square(self._bank).sum(axis=1)

    def compute_scores(self, tokens):
        """Return each frame's largest squared distance from a patch to the memory bank."""
        scores = []
        for patches in map(self._average_neighbours, tokens):
            nearest = (self._squared_norms - 2 * (patches @ self._bank.T)).min(axis=1)
            scores.append((nearest + np.square(patches).sum(axis=1)).max())
        return np.array(scores)

    def _average_neighbours(self, frame):
        patches = frame.astype(np.float32).reshape(*self._grid, -1)
        return uniform_filter(patches, (3, 3, 1)).reshape(frame.shape)


def select_coreset(patches, count):
    """Return `count` indices by greedy k-centre selection in a random projection."""
    shape = patches.shape[1], PROJECTION_WIDTH
    points = patches @ np.random.default_rng(0).standard_normal(shape, np.float32)
    squared_norms, distances, indices = np.square(points).sum(axis=1), np.inf, [0]
    for _ in range(count - 1):
        last = indices[-1]
        to_last = squared_norms - 2 * (points @ points[last]) + squared_norms[last]
        distances = np.minimum(distances, to_last)
        indices.append(int(distances.argmax()))
    return indices
