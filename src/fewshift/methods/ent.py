"""ENT: Grandvalet & Bengio, "Semi-supervised Learning by Entropy Minimization", NeurIPS 2004,
as Saito et al. (2019) run it.

All layers minimise the entropy of the predictions on unlabelled target images.
"""

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from fewshift.methods.base import Iteration
from fewshift.methods.supervised import Supervised, SupervisedOptions


def compute_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the softmax of each row of `logits`."""
    p = logits.softmax(dim=1)
    return -(p * (p + 1e-10).log()).sum(dim=1)


class EntropyOptions(SupervisedOptions):
    entropy_weight: NonNegativeFloat = 0.1


class ENTOptions(EntropyOptions):
    # The number of initial steps without the entropy loss, which would otherwise reinforce the
    # predictions of the randomly initialised head. The reference implementation uses 0.
    entropy_after: NonNegativeInt = 0


class EntropyMinimisation(Supervised):
    title = "ENT"
    Options = ENTOptions
    options: ENTOptions

    def iterate(self, iteration: Iteration) -> None:
        iteration.step(self.optimizer, **self.supervised(iteration).terms)
        if iteration.number <= self.options.entropy_after:
            return

        logits = self.network(iteration.unlabeled.weak()).logits
        weight = self.options.entropy_weight
        iteration.step(self.optimizer, entropy=(weight, compute_entropy(logits).mean()))
