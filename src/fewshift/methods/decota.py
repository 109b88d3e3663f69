"""DECOTA: Yang et al., "Deep Co-Training with Task Decomposition for Semi-Supervised Domain
Adaptation", ICCV 2021.

Network F is trained on the labelled target set and network G on the source set. Each also trains
on a mixup of its labelled batch with the images that the other pseudo-labels with high confidence.
The authors publish no pretraining procedure. Here F is pretrained on the source set, and G is a
copy of F finetuned on the labelled target set.
"""

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from fewshift.methods.base import Iteration, Method, Setup, paper_sgd
from fewshift.networks.network import Network
from fewshift.options.learner import MethodOptions


@torch.no_grad()
def select_pseudo_labels(
    teacher: Network, images: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """Return the images with `teacher` confidence ≥ `threshold`, and their predicted labels."""
    confidence, labels = teacher(images).logits.softmax(dim=1).max(dim=1)
    indices = (confidence >= threshold).nonzero()[:, 0]
    return images[indices], labels[indices]


def compute_mixup_loss(
    student: Network,
    labeled: tuple[Tensor, Tensor],
    pseudo_labeled: tuple[Tensor, Tensor],
    labeled_weight: float,
) -> Tensor:
    """Return the mixup loss from pairing each pseudo-labelled image with a random labelled one.

    `labeled` and `pseudo_labeled` are (images, targets). `labeled_weight` is the mixup coefficient.
    """
    (images, targets), (unlabeled, pseudo_labels) = labeled, pseudo_labeled
    if not len(pseudo_labels):
        return images.new_zeros(())
    pair_indices = torch.randperm(len(images))[torch.arange(len(pseudo_labels)) % len(images)]
    mixed = labeled_weight * images[pair_indices] + (1 - labeled_weight) * unlabeled
    # BatchNorm can reject a batch of size 1. Duplicating the image keeps the same statistics.
    logits = student(mixed if len(mixed) > 1 else torch.cat([mixed, mixed])).logits[: len(mixed)]
    labeled_loss = F.cross_entropy(logits, targets[pair_indices])
    pseudo_label_loss = F.cross_entropy(logits, pseudo_labels)
    return labeled_weight * labeled_loss + (1 - labeled_weight) * pseudo_label_loss


class DECOTAOptions(MethodOptions):
    threshold: float = Field(0.5, ge=0, le=1)
    head_rate_share: PositiveFloat = 0.1  # multiplies --head-rate after pretraining
    # Additional pretraining steps, as proportions of --steps.
    source_pretraining: float = Field(1 / 5, ge=0)
    target_pretraining: float = Field(1 / 50, ge=0)


class DeepCoTraining(Method):
    title = "DECOTA"
    needs_labeled = True
    Options = DECOTAOptions
    options: DECOTAOptions

    def __init__(self, setup: Setup, options: DECOTAOptions) -> None:
        super().__init__(setup, options)
        self.target_network = setup.new_network()  # F; `network` is G
        f, g = self.target_network, self.network
        backbone_rate, head_rate = setup.backbone_rate, setup.head_rate
        self.f_pretraining_optimizer = paper_sgd((f.backbone, backbone_rate), (f.head, head_rate))
        self.g_pretraining_optimizer = self.optimizer
        head_rate *= options.head_rate_share
        self.f_optimizer = paper_sgd((f.backbone, backbone_rate), (f.head, head_rate))
        self.optimizer = paper_sgd((g.backbone, backbone_rate), (g.head, head_rate))
        self._source_steps = round(options.source_pretraining * setup.steps)
        target_steps = round(options.target_pretraining * setup.steps)
        self.pretraining_steps = self._source_steps + target_steps

    @property
    def predictors(self) -> list[Network]:
        return [self.network, self.target_network]

    def pretrain(self, iteration: Iteration) -> None:
        if iteration.number <= self._source_steps:
            network = self.target_network
            optimizer = self.f_pretraining_optimizer
            batch = iteration.source
        else:
            assert iteration.labeled
            network = self.network
            optimizer = self.g_pretraining_optimizer
            batch = iteration.labeled
        loss = F.cross_entropy(network(batch.weak()).logits, batch.labels)
        iteration.step(optimizer, pretraining=loss)
        if iteration.number == self._source_steps:
            self.network.load_state_dict(self.target_network.state_dict())

    def iterate(self, iteration: Iteration) -> None:
        f, g = self.target_network, self.network
        source, labeled = iteration.source, iteration.labeled
        assert labeled
        source_x, labeled_x, unlabeled_x = source.weak(), labeled.weak(), iteration.unlabeled.weak()
        labeled_outputs, source_outputs = f(labeled_x), g(source_x)
        f_pseudo_labeled = select_pseudo_labels(g, unlabeled_x, self.options.threshold)
        g_pseudo_labeled = select_pseudo_labels(f, unlabeled_x, self.options.threshold)
        mixup_weight = float(torch.rand(()))  # λ; Beta(1, 1) is uniform

        iteration.step(
            self.f_optimizer,
            labeled=F.cross_entropy(labeled_outputs.logits, labeled.labels),
            labeled_mixed=compute_mixup_loss(
                f, (labeled_x, labeled.labels), f_pseudo_labeled, mixup_weight
            ),
        )
        targets = iteration.source_targets(source_outputs.z, source.labels)
        iteration.step(
            self.optimizer,
            source=F.cross_entropy(source_outputs.logits, targets),
            source_mixed=compute_mixup_loss(
                g, (source_x, targets), g_pseudo_labeled, 1 - mixup_weight
            ),
        )
