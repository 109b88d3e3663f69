"""DANN: Ganin et al., "Domain-Adversarial Training of Neural Networks", JMLR 2016.

A domain discriminator classifies features as source or unlabelled target, and the backbone receives
its reversed gradient. Layer sizes follow Saito et al. (2019), who publish no training recipe.
"""

import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from fewshift.methods.base import Iteration, Setup, paper_sgd
from fewshift.methods.supervised import Supervised, SupervisedOptions
from fewshift.networks.network import reverse_gradient

_HIDDEN_WIDTH = 512


def compute_reversal_strength(progress: float) -> float:
    """Return the gradient reversal coefficient c: 0 at `progress` 0, and nearly 1 at 1."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


def compute_domain_loss(source_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return the mean of the two domains' binary cross-entropies (source = 0, target = 1)."""
    source = F.binary_cross_entropy_with_logits(source_logits, torch.zeros_like(source_logits))
    target = F.binary_cross_entropy_with_logits(target_logits, torch.ones_like(target_logits))
    return (source + target) / 2


class DANNOptions(SupervisedOptions):
    reversal_weight: NonNegativeFloat = 1


class DomainAdversarial(Supervised):
    title = "DANN"
    Options = DANNOptions
    options: DANNOptions

    def __init__(self, setup: Setup, options: DANNOptions) -> None:
        super().__init__(setup, options)
        self.discriminator = nn.Sequential(
            *(nn.Linear(self.network.head.features, _HIDDEN_WIDTH), nn.ReLU()),
            *(nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH), nn.ReLU()),
            nn.Linear(_HIDDEN_WIDTH, 1),
        ).to(setup.device)
        self.optimizer = paper_sgd(
            (self.network.backbone, setup.backbone_rate),
            (self.network.head, setup.head_rate),
            (self.discriminator, setup.head_rate),
        )

    def iterate(self, iteration: Iteration) -> None:
        terms, source = self.supervised(iteration)
        target_h = self.network.backbone(iteration.unlabeled.weak())
        progress = iteration.number / self.setup.steps
        strength = self.options.reversal_weight * compute_reversal_strength(progress)
        logits = self.discriminator(reverse_gradient(torch.cat([source.h, target_h]), strength))
        domain = compute_domain_loss(*logits.split([len(source.h), len(target_h)]))
        iteration.step(self.optimizer, **terms, domain=domain)
