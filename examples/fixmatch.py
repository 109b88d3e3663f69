"""Example of a custom method: FixMatch (Sohn et al., 2020).

fewshift fit --method examples/fixmatch.py:FixMatch ...
"""

import torch
from torch.nn import functional as F

from fewshift.methods import Iteration, Supervised, SupervisedOptions


class Options(SupervisedOptions):
    threshold: float = 0.95  # --method-options threshold=0.9


class FixMatch(Supervised):
    Options = Options

    def iterate(self, iteration: Iteration) -> None:
        terms = self.supervised(iteration).terms  # uses SLA's targets if SLA is enabled

        with torch.no_grad():
            weak = self.network(iteration.unlabeled.weak())
            confidence, pseudo_labels = weak.logits.softmax(dim=1).max(dim=1)
        strong = self.network(iteration.unlabeled.strong())
        losses = F.cross_entropy(strong.logits, pseudo_labels, reduction="none")
        consistency = (losses * (confidence >= self.options.threshold)).mean()

        iteration.step(self.optimizer, **terms, consistency=consistency)
