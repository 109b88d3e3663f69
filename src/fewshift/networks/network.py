"""The paper's network: a backbone, a linear bottleneck and a classifier on normalized features.

Notation follows Yu & Lin (2023): `h` is the backbone output, `b` the bottleneck output, and `z` is
`b` scaled to an L2 norm of 20.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewshift.sla.equations import FEATURE_LENGTH

BOTTLENECK_WIDTH = 512
TEMPERATURE = 1 / FEATURE_LENGTH


class Outputs(NamedTuple):
    """The result of a forward pass.

    Attributes
    ----------
    h : Tensor of shape (n_samples, n_features)
        Backbone features.
    z : Tensor of shape (n_samples, bottleneck_width)
        Bottleneck features, scaled to an L2 norm of 20.
    logits : Tensor of shape (n_samples, n_classes)
        Unnormalized class scores.
    """

    h: Tensor
    z: Tensor
    logits: Tensor

    @property
    def u(self) -> Tensor:
        """`z` scaled to unit L2 norm."""
        return self.z * TEMPERATURE

    def split(self, sizes: list[int]) -> list["Outputs"]:
        """Split the outputs of a concatenated batch into batches of `sizes`."""
        return list(map(Outputs, *(tensor.split(sizes) for tensor in self)))

    @staticmethod
    def mean(members: Sequence["Outputs"]) -> "Outputs":
        """Return the log of the members' mean probabilities, with the first member's features."""
        if len(members) == 1:
            return members[0]
        log_probabilities = torch.stack([member.logits.log_softmax(dim=1) for member in members])
        return members[0]._replace(
            logits=log_probabilities.logsumexp(dim=0) - math.log(len(members))
        )


class _GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, strength: float) -> Tensor:
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return -ctx.strength * gradient, None


def reverse_gradient(x: Tensor, strength: float = 1) -> Tensor:
    """Apply a gradient reversal layer: return `x`, and scale its gradient by `-strength`."""
    output: Tensor = _GradientReversal.apply(x, strength)
    return output


class Head(nn.Module):
    """A linear bottleneck and a classifier. If `width` is None, there is no bottleneck."""

    def __init__(
        self, features: int, classes: int, width: int | None = BOTTLENECK_WIDTH, bias: bool = False
    ) -> None:
        super().__init__()
        self.features, self.width, self.classes = features, width or features, classes
        self.bottleneck: nn.Module = nn.Linear(features, width) if width else nn.Identity()
        self.classifier = nn.Linear(self.width, classes, bias)

    def forward(self, h: Tensor, reverse: bool = False) -> Outputs:
        """Classify `h`. If `reverse`, reverse the gradient of all layers before the classifier."""
        b = self.bottleneck(h)
        z = F.normalize(reverse_gradient(b) if reverse else b) / TEMPERATURE
        return Outputs(h, z, self.classifier(z))


class Network(nn.Module):
    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, inputs: Tensor, reverse: bool = False) -> Outputs:
        """Run one forward pass, so all of `inputs` share the same BatchNorm statistics.

        Parameters
        ----------
        inputs : Tensor of shape (n_samples, ...)
            A batch from `Batch.weak` or `Batch.strong`, or a concatenation of such batches.
        reverse : bool, default=False
            Whether to insert a gradient reversal layer after the bottleneck, so that the
            classifier minimizes a loss while the bottleneck and the backbone maximize it.

        Returns
        -------
        Outputs
            The features `h`, `z` and `u`, and the `logits`, with one row per sample.
        """
        outputs: Outputs = self.head(self.backbone(inputs), reverse)
        return outputs


class Adapter(nn.Linear):
    """The trainable backbone of frozen mode: a linear layer initialized to the identity."""

    def __init__(self, feature_count: int) -> None:
        super().__init__(feature_count, feature_count, bias=False)

    def reset_parameters(self) -> None:
        nn.init.eye_(self.weight)

    @torch.no_grad()
    def merge_into(self, head: Head, centre: Tensor) -> None:
        """Fold this layer and the subtraction of `centre` into the bottleneck of `head`.

        Models from every mode can then be saved in the same format.
        """
        if isinstance(head.bottleneck, nn.Linear):
            head.bottleneck.weight.copy_(head.bottleneck.weight @ self.weight)
        else:
            head.bottleneck = nn.Linear(head.features, head.features, device=self.weight.device)
            head.bottleneck.weight.copy_(self.weight)
            head.bottleneck.bias.zero_()
        head.bottleneck.bias.sub_(head.bottleneck.weight @ centre.to(self.weight.device))
        self.reset_parameters()
