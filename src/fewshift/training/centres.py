"""Class centres and the prototypical classifier: equations 6 to 8 of Yu & Lin (2023)."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewshift.sla.equations import compute_protonet_logits


class Centres(NamedTuple):
    points: Tensor  # (class_count, width); class means, not renormalised
    present: Tensor  # (class_count,); False for a class with no images, and therefore no centre

    def fill_missing(self, fallback: "Centres") -> "Centres":
        """Return a copy in which missing centres are taken from `fallback`."""
        points = torch.where(self.present[:, None], self.points, fallback.points)
        return Centres(points, self.present | fallback.present)

    def to(self, device: torch.device) -> "Centres":
        return Centres(self.points.to(device), self.present.to(device))

    def predict_probabilities(self, z: Tensor, temperature: float) -> Tensor:
        """Return the class probabilities of Eq. 7, of shape (n, class_count)."""
        return compute_protonet_logits(z, self.points, self.present, temperature).softmax(dim=1)


def compute_class_centres(z: Tensor, labels: Tensor, class_count: int) -> Centres:
    """Return the mean feature vector of each class (Eq. 6)."""
    counts = torch.bincount(labels, minlength=class_count)
    sums = z.new_zeros(class_count, z.shape[1]).index_add_(0, labels, z)
    return Centres(sums / counts.clamp(min=1)[:, None], counts > 0)
