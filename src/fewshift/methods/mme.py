"""MME: Saito et al., "Semi-supervised Domain Adaptation via Minimax Entropy", ICCV 2019.

The classifier maximises the prediction entropy on unlabelled target images, which moves its class
prototypes towards them. The preceding layers minimise that entropy, which clusters the features.
"""

from fewshift.methods.base import Iteration
from fewshift.methods.ent import EntropyOptions, compute_entropy
from fewshift.methods.supervised import Supervised


class MinimaxEntropy(Supervised):
    title = "MME"
    Options = EntropyOptions
    options: EntropyOptions

    def iterate(self, iteration: Iteration) -> None:
        iteration.step(self.optimizer, **self.supervised(iteration).terms)

        logits = self.network(iteration.unlabeled.weak(), reverse=True).logits
        weight = self.options.entropy_weight
        iteration.step(self.optimizer, entropy=(-weight, compute_entropy(logits).mean()))
