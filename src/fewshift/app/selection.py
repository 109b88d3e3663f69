"""Selecting the images to show next, from a refit after each label."""

import os
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fewshift.app.snapshot import LabelSnapshot
from fewshift.model.decision_rule import Decisions
from fewshift.utils.arrays import Integers, Mask, find_top_indices
from fewshift.workflow.encoded_dataset import EncodedDataset
from fewshift.workflow.solver_learner import SolverLearner

_QUEUE_LENGTH = 16  # enough to keep labelling during a slow refit
_SAMPLE_SEED, _GRID_SEED = 0, 1
# The held-out sample comes from one group in this many, which leaves the rest for training.
_SAMPLE_STRIDE = 3


@dataclass(frozen=True)
class Selection:
    """Rows of the target. The user may have answered some since they were selected."""

    names: list[str]
    decisions: Decisions
    predictions: Integers
    informative: list[int]
    sample: Integers
    to_confirm: Integers  # in a random order

    def list_top_labels(self, row: int, count: int) -> list[str]:
        probabilities = self.decisions.probabilities[[row]]
        top = find_top_indices(probabilities, min(count, probabilities.shape[1]))[0]
        return [self.names[k] for k in dict.fromkeys([self.predictions[row], *top])][:count]


class ImageSelector:
    def __init__(self, data: EncodedDataset, learner: SolverLearner) -> None:
        self._learner = learner
        self.row_by_digest = {example.image.digest: row for row, example in enumerate(data.target)}
        self._groups = np.unique(data.problem.groups, return_inverse=True)[1]
        self._informative: list[int] = []
        # An image from an earlier run has features, but its file may be deleted.
        images = (example.image for example in data.target)
        self._deleted = self.make_mask(
            [i.digest for i in images if i.features is not None and not os.path.isfile(i.name)]
        )

    def select_images(self, snapshot: LabelSnapshot) -> Selection:
        decisions, pool = self._learner.preview(snapshot.data)

        labeled, held_out = self.make_mask(()), self.make_mask(snapshot.held_out)
        labeled[snapshot.data.labels.rows] = True
        answered = labeled | self.make_mask({*snapshot.answers, *snapshot.skipped_elsewhere})
        answered |= self._deleted
        excluded = (answered & ~labeled) | self._expand_to_groups(held_out)
        # The page already shows the head of the previous queue, so treat it as labelled.
        shown = [row for row in self._informative if not (labeled[row] or excluded[row])][:1]
        covered = labeled.copy()
        covered[shown] = True
        self._informative = shown + pool.select_informative(
            _QUEUE_LENGTH, decisions, covered, excluded
        )

        # A near-duplicate would narrow the sample's interval without adding information.
        sample = pool.sample_distinct(_SAMPLE_SEED, labeled)
        groups = np.where(
            np.bincount(self._groups)[self._groups] > 1, self._groups, pool.duplicates
        )
        eligible = (groups % _SAMPLE_STRIDE == 1) & ~self._expand_to_groups(covered) & ~answered
        to_confirm = np.array(pool.sample_uniformly(len(labeled), _GRID_SEED, excluded), np.int64)
        return Selection(
            snapshot.names,
            decisions,
            decisions.get_labels(),
            self._informative,
            sample[eligible[sample]],
            to_confirm[~labeled[to_confirm]],
        )

    def make_mask(self, digests: Collection[str]) -> Mask:
        mask = np.zeros(len(self.row_by_digest), bool)
        mask[[self.row_by_digest[digest] for digest in digests]] = True
        return mask

    def _expand_to_groups(self, mask: Mask) -> Mask:
        """A group is used for training or for testing, never for both."""
        return np.isin(self._groups, self._groups[mask])
