"""APE: Kim & Kim, "Attract, Perturb, and Explore: Learning a Feature Alignment Network for
Semi-supervised Domain Adaptation", ECCV 2020.

Aligns unlabelled with labelled features by MMD (attraction), self-trains on low-entropy predictions
(exploration), and enforces consistency under an entropy-maximising input perturbation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from fewshift.methods.base import BatchShares, Iteration, Method, Setup, scale_weight_by_class_count
from fewshift.methods.ent import compute_entropy
from fewshift.options.learner import MethodOptions
from fewshift.utils.errors import InputError

_KERNEL_BANDWIDTHS = (1, 2, 5, 10)


def compute_squared_mmd(x: Tensor, y: Tensor) -> Tensor:
    """Return the squared maximum mean discrepancy between two sets of unit vectors.

    This is the biased estimator: the diagonals of the kernel matrices are included.
    """

    def compute_mean_kernel(a: Tensor, b: Tensor) -> Tensor:
        squared_distances = 2 - 2 * a @ b.T
        kernels = [
            (squared_distances / (-2 * bandwidth**2)).exp() for bandwidth in _KERNEL_BANDWIDTHS
        ]
        return torch.stack(kernels).sum(dim=0).mean()

    return compute_mean_kernel(x, x) + compute_mean_kernel(y, y) - 2 * compute_mean_kernel(x, y)


def compute_exploration_loss(logits: Tensor, threshold: float) -> Tensor:
    """Return L_exp, the mean self-training loss over images with entropy below `threshold`."""
    confident_mask = compute_entropy(logits.detach()) < threshold
    losses = F.cross_entropy(logits, logits.argmax(dim=1), reduction="none")
    return (confident_mask * losses).sum() / (confident_mask.sum() + 1e-5)


def compute_elementwise_kl(clean: Tensor, perturbed: Tensor) -> Tensor:
    """Return KL(softmax(clean) ‖ softmax(perturbed)), averaged over both rows and columns."""
    log_p, log_q = clean.log_softmax(dim=1), perturbed.log_softmax(dim=1)
    return (log_p.exp() * (log_p - log_q)).mean()


def normalize_samples(batch: Tensor) -> Tensor:
    """Scale each sample in `batch` to unit L2 norm."""
    sample_dims = tuple(range(1, batch.ndim))
    norms: Tensor = torch.linalg.vector_norm(batch, dim=sample_dims, keepdim=True)
    return batch / (norms + 1e-8)


@contextmanager
def freeze_running_statistics(network: nn.Module) -> Iterator[None]:
    """Disable updates to BatchNorm's running statistics. It still uses batch statistics."""
    layers = [layer for layer in network.modules() if getattr(layer, "track_running_stats", False)]
    for layer in layers:
        vars(layer)["track_running_stats"] = False
    try:
        yield
    finally:
        for layer in layers:
            vars(layer)["track_running_stats"] = True


class APEOptions(MethodOptions):
    attraction_weight: NonNegativeFloat = 10
    entropy_threshold: NonNegativeFloat = 0.5
    perturbation_weight: NonNegativeFloat | None = None  # None: 10, reduced below 65 classes
    radius: NonNegativeFloat = 25
    # The paper compares class probabilities, whereas its released code compares features.
    compare: Literal["probabilities", "features"] = "probabilities"


class AttractPerturbExplore(Method):
    title = "APE"
    batch_shares = BatchShares(2 / 3, 2 / 3, 4 / 3)
    Options = APEOptions
    options: APEOptions

    def __init__(self, setup: Setup, options: APEOptions) -> None:
        super().__init__(setup, options)
        head, configured_weight = self.network.head, options.perturbation_weight
        column_count = head.width if options.compare == "features" else head.classes
        self._perturbation_weight = (
            scale_weight_by_class_count(10, column_count)
            if configured_weight is None
            else configured_weight
        )
        if options.compare == "features" and head.features != head.width:
            raise InputError(
                f"--method-options compare=features requires the backbone's output width "
                f"({head.features}) to equal the bottleneck width ({head.width}). "
                "Add --no-bottleneck."
            )

    def iterate(self, iteration: Iteration) -> None:
        options, source, labeled = self.options, iteration.source, iteration.labeled
        source_x = source.weak()
        labeled_x = labeled.weak() if labeled else source_x[:0]
        unlabeled_x = iteration.unlabeled.weak()

        joint = self.network(torch.cat([source_x, labeled_x]))
        unlabeled = self.network(unlabeled_x)
        source_outputs, labeled_outputs = joint.split([len(source_x), len(labeled_x)])
        targets = iteration.source_targets(source_outputs.z, source.labels)
        loss_sum = F.cross_entropy(source_outputs.logits, targets, reduction="sum")
        if labeled:
            loss_sum = loss_sum + F.cross_entropy(
                labeled_outputs.logits, labeled.labels, reduction="sum"
            )
        iteration.step(
            self.optimizer,
            supervised=loss_sum / len(joint.z),
            attraction=(options.attraction_weight, compute_squared_mmd(joint.u, unlabeled.u)),
            exploration=compute_exploration_loss(unlabeled.logits, options.entropy_threshold),
        )

        divergence = self._compute_perturbation_divergence(torch.cat([labeled_x, unlabeled_x]))
        iteration.step(self.optimizer, perturbation=(self._perturbation_weight, divergence))

    def _compute_perturbation_divergence(self, x: Tensor) -> Tensor:
        compare_features = self.options.compare == "features"
        with freeze_running_statistics(self.network):
            with torch.set_grad_enabled(compare_features):
                clean = self.network(x)
            noisy_x = (x + normalize_samples(torch.randn_like(x))).requires_grad_()
            (entropy_gradient,) = torch.autograd.grad(
                compute_entropy(self.network(noisy_x).logits).mean(), noisy_x
            )
        perturbed = self.network(x + self.options.radius * normalize_samples(entropy_gradient))
        if compare_features:
            return compute_elementwise_kl(clean.h, perturbed.u)
        return compute_elementwise_kl(clean.logits, perturbed.logits)
