"""S+T: the supervised baseline, with cross-entropy on source and labelled target images only."""

from fewshift.methods.base import Iteration
from fewshift.methods.supervised import Supervised


class SourcePlusTarget(Supervised):
    title = "S+T"
    needs_unlabeled = False

    def iterate(self, iteration: Iteration) -> None:
        iteration.step(self.optimizer, **self.supervised(iteration).terms)
