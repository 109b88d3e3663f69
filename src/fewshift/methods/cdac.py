"""CDAC: Li et al., "Cross-Domain Adaptive Clustering for Semi-Supervised Domain Adaptation",
CVPR 2021, in the form that Yu & Lin (2023) run it.

The unsupervised losses are adversarial clustering by pairwise similarity, cross-entropy on
confident pseudo labels, and consistency between two strong augmentations.
"""

import math
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fewshift.methods.base import PAPER_CLASS_COUNT, Iteration, scale_weight_by_class_count
from fewshift.methods.supervised import Supervised, SupervisedOptions


def compute_pairwise_similarity(h: Tensor, k: int) -> Tensor:
    """Return s, of shape (n, n): 1 where two rows of `h` have the same top-`k` indices, else 0."""
    indices = h.detach().topk(min(k, h.shape[1]), dim=1).indices.sort(dim=1).values
    return (indices[:, None] == indices[None]).all(dim=2).float()


def compute_pairwise_loss(similarity: Tensor, p_weak: Tensor, p_strong: Tensor) -> Tensor:
    """Return B, the binary cross-entropy against `similarity` over all (i, j), including i = j."""
    q = (p_weak @ p_strong.T).clamp(max=1)  # rounding can give q > 1, making the log NaN
    return -(similarity * (q + 1e-7).log() + (1 - similarity) * (1 - q + 1e-7).log()).mean()


def compute_pseudo_label_loss(
    logits_weak: Tensor, logits_strong: Tensor, threshold: float
) -> Tensor:
    """Return L_pl. Images with confidence below `threshold` contribute zero to the mean."""
    confidence, labels = logits_weak.detach().softmax(dim=1).max(dim=1)
    losses = F.cross_entropy(logits_strong, labels, reduction="none")
    return torch.mean(losses * (confidence >= threshold))


def compute_ramp_up(step: int, ramp_steps: int) -> float:
    """Return a weight that increases from exp(-5) to 1 over `ramp_steps` steps."""
    return math.exp(-5 * (1 - min(step, ramp_steps) / ramp_steps) ** 2)


class CDACOptions(SupervisedOptions):
    # The criterion for positive pairs. With "features" almost no pair is positive, which fragments
    # classes unless there are dozens. None selects "guesses" (equal predicted classes) below
    # PAPER_CLASS_COUNT classes, and "features" otherwise.
    pairs_by: Literal["features", "guesses"] | None = None
    top_features: PositiveInt = 5
    threshold: float = Field(0.95, ge=0, le=1)
    consistency_weight: NonNegativeFloat | None = None  # None: 30, reduced below 65 classes
    ramp_steps: PositiveInt | None = None  # None: 20% of --steps


class AdaptiveClustering(Supervised):
    title = "CDAC"
    Options = CDACOptions
    options: CDACOptions

    def iterate(self, iteration: Iteration) -> None:
        iteration.step(self.optimizer, **self.supervised(iteration).terms)

        options, batch = self.options, iteration.unlabeled
        weak = self.network(batch.weak())
        strong = self.network(batch.strong())
        second_strong = self.network(batch.strong())
        p_weak, p_strong = (
            self.network.head(outputs.h, reverse=True).logits.softmax(dim=1)
            for outputs in (weak, strong)
        )
        class_count = self.network.head.classes
        if options.pairs_by == "guesses" or (
            not options.pairs_by and class_count < PAPER_CLASS_COUNT
        ):
            similarity = compute_pairwise_similarity(weak.logits, 1)
        else:
            similarity = compute_pairwise_similarity(weak.h, options.top_features)
        consistency_loss = F.mse_loss(
            strong.logits.softmax(dim=1), second_strong.logits.softmax(dim=1)
        )
        ramp_steps = options.ramp_steps or math.ceil(self.setup.steps / 5)
        if (weight := options.consistency_weight) is None:
            weight = scale_weight_by_class_count(30, class_count)
        iteration.step(
            self.optimizer,
            clustering=(-1, compute_pairwise_loss(similarity, p_weak, p_strong)),
            pseudo_label=compute_pseudo_label_loss(
                weak.logits, second_strong.logits, options.threshold
            ),
            consistency=(weight * compute_ramp_up(iteration.number, ramp_steps), consistency_loss),
        )
