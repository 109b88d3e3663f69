"""The schedule and loss of SLA: equations 9, 10 and 12 of Yu & Lin (2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fewshift.sla.equations import adapt_labels
from fewshift.training.correctors import Corrector, SourceOutputs


@dataclass(frozen=True)
class SourceLabelAdaptation:
    """Adapts source labels with `corrector` after `warmup` steps. Step numbers are 1-based."""

    corrector: Corrector
    alpha: float
    warmup: int
    interval: int
    ramp_steps: int = 1  # steps over which alpha increases linearly; 1 is the paper's setting

    def get_alpha(self, step: int) -> float:
        return self.alpha * min(1, max(0, step - self.warmup) / self.ramp_steps)

    @torch.no_grad()
    def adapt_targets(
        self, step: int, source: SourceOutputs, labels: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the adapted labels (Eq. 9) and the metrics to log, for `step` > `warmup`."""
        corrections = self.corrector(source)
        one_hot = F.one_hot(labels, corrections.shape[1])
        targets = adapt_labels(one_hot, corrections, self.get_alpha(step))
        loss = F.cross_entropy(source.logits, targets)  # Eq. 10
        entropy = torch.special.entr(targets).sum() / len(labels)
        return targets, {
            "sla_loss": loss,
            "sla_entropy": entropy,
            "sla_divergence": loss - entropy,
            "sla_label_loss": F.cross_entropy(source.logits, labels),
            "sla_agreement": (corrections.argmax(dim=1) == labels).float().mean(),
        }

    def is_refresh_due(self, completed_step: int) -> bool:
        is_periodic_refresh = completed_step > self.warmup and completed_step % self.interval == 0
        return self.alpha > 0 and (completed_step == self.warmup or is_periodic_refresh)

    def get_schedule_step(self, step: int) -> int:
        """Return the 0-based step of the learning-rate schedule, which restarts after `warmup`."""
        return step - 1 - (self.warmup if step > self.warmup else 0)
