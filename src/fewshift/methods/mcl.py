"""MCL: Yan et al., "Multi-level Consistency Learning for Semi-supervised Domain Adaptation",
IJCAI 2022, in the form that Yu & Lin (2023) run it.

Enforces consistency between weak and strong augmentations of unlabelled images at three levels:
per image, per class, and per source prototype, as assigned by optimal transport.
"""

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from fewshift.methods.base import Iteration, Setup, Term
from fewshift.methods.cdac import compute_pseudo_label_loss
from fewshift.methods.supervised import Supervised, SupervisedOptions
from fewshift.networks.network import Network

# Each iteration reduces the error at least fourfold, so 14 reach the authors' tolerance of 1e-6.
# The count is fixed because a convergence check per iteration would force a GPU synchronisation.
_SINKHORN_ITERATIONS = 14
_STEPS_WITHOUT_MOMENTUM = 20
_PROTOTYPE_MOMENTUM = 0.9
_EMA_DECAY = 0.99


def compute_class_consistency_loss(p_weak: Tensor, p_strong: Tensor) -> Tensor:
    """Return L_cls for two probability matrices of shape (n, class_count)."""
    correlation = p_weak.T @ p_strong
    row_normalized = F.normalize(correlation, p=1, dim=1)
    column_normalized = F.normalize(correlation, p=1, dim=0)
    trace_sum = row_normalized.diagonal().sum() + column_normalized.diagonal().sum()
    return 1 - trace_sum / (2 * len(correlation))


@torch.no_grad()
def assign_prototypes(prototypes: Tensor, u: Tensor) -> Tensor:
    """Return k(j), the prototype index for each row of `u`.

    Uses unbalanced Sinkhorn with uniform marginals and both regularisation coefficients set to 1.
    """
    cost = 1 - prototypes @ u.T
    kernel = (-cost if cost.is_mps else -cost.double()).exp()  # MPS has no float64
    class_count, image_count = kernel.shape
    v = kernel.new_full((image_count,), 1 / image_count)
    for _ in range(_SINKHORN_ITERATIONS):
        a = (class_count * (kernel @ v)).rsqrt()
        v = (image_count * (a @ kernel)).rsqrt()
    return (a[:, None] * kernel).argmax(dim=0)


def compute_transport_loss(prototypes: Tensor, u_weak: Tensor, u_strong: Tensor) -> Tensor:
    """Return L_ot. Each prototype has norm 1, or 0 until its class occurs in a source batch."""
    return 1 - (prototypes[assign_prototypes(prototypes, u_weak)] * u_strong).sum(dim=1).mean()


@torch.no_grad()
def update_prototypes(prototypes: Tensor, u: Tensor, labels: Tensor, momentum: float) -> Tensor:
    """Return the prototypes after a momentum update of the classes that occur in `labels`."""
    membership = F.one_hot(labels, len(prototypes)).T.float()
    counts = membership.sum(dim=1, keepdim=True)
    updated = momentum * prototypes + (1 - momentum) * membership @ u / counts.clamp(min=1)
    return torch.where(counts > 0, F.normalize(updated), prototypes)


class MCLOptions(SupervisedOptions):
    threshold: float = Field(0.95, ge=0, le=1)
    sharpening: PositiveFloat = 1.25  # T₂, which multiplies the logits
    class_weight: NonNegativeFloat = 0.2
    transport_weight: NonNegativeFloat = 1
    transport_after: NonNegativeInt | None = None  # None: max(20, steps // 40)
    # MCL's official code takes one step on the summed losses, and predicts with EMA weights.
    one_step: bool = False
    averaged: bool = False


class MultilevelConsistency(Supervised):
    title = "MCL"
    Options = MCLOptions
    options: MCLOptions
    prototypes: Tensor

    def __init__(self, setup: Setup, options: MCLOptions) -> None:
        super().__init__(setup, options)
        head = self.network.head
        self.register_buffer("prototypes", torch.zeros(head.classes, head.width))
        if options.averaged:
            self.average = setup.new_network().requires_grad_(False)
            self.average.load_state_dict(self.network.state_dict())

    @property
    def predictors(self) -> list[Network]:
        return [self.average if self.options.averaged else self.network]

    def iterate(self, iteration: Iteration) -> None:
        options = self.options
        supervised, source = self.supervised(iteration)
        terms: dict[str, Term] = dict(supervised)
        if not options.one_step:
            iteration.step(self.optimizer, **terms)
            terms = {}

        views = [iteration.unlabeled.weak(), iteration.unlabeled.strong()]
        weak, strong = self.network(torch.cat(views)).split([len(view) for view in views])
        terms["pseudo_label"] = compute_pseudo_label_loss(
            options.sharpening * weak.logits, strong.logits, options.threshold
        )
        terms["class_consistency"] = (
            options.class_weight,
            compute_class_consistency_loss(
                weak.logits.softmax(dim=1), strong.logits.softmax(dim=1)
            ),
        )
        if (transport_after := options.transport_after) is None:
            transport_after = max(_STEPS_WITHOUT_MOMENTUM, self.setup.steps // 40)
        if iteration.number > transport_after:
            transport = compute_transport_loss(self.prototypes, weak.u, strong.u)
            terms["transport"] = options.transport_weight, transport
        iteration.step(self.optimizer, **terms)

        momentum = _PROTOTYPE_MOMENTUM if iteration.number > _STEPS_WITHOUT_MOMENTUM else 0
        labels = iteration.source.labels
        self.prototypes = update_prototypes(self.prototypes, source.u, labels, momentum)
        if options.averaged:
            self._update_ema()

    @torch.no_grad()
    def _update_ema(self) -> None:
        for ema_parameter, parameter in zip(
            self.average.parameters(), self.network.parameters(), strict=True
        ):
            ema_parameter.lerp_(parameter, 1 - _EMA_DECAY)
        for ema_buffer, buffer in zip(self.average.buffers(), self.network.buffers(), strict=True):
            ema_buffer.copy_(buffer)
