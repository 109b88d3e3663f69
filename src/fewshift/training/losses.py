"""Log loss terms and detect non-finite values, without a device synchronisation per step."""

import math
from typing import Any

import torch
from torch import Tensor

from fewshift.utils.errors import FewshiftError


def create_divergence_error(description: str, step: int) -> FewshiftError:
    return FewshiftError(
        f"Training stopped: {description} is not finite at step {step:,}. "
        "Lower --head-rate or --backbone-rate, or set --precision float32."
    )


class LossLog:
    """Accumulates loss terms. `history` has one row of per-term means per window of steps."""

    def __init__(self) -> None:
        self.history: list[dict[str, float]] = []
        self._totals: dict[str, tuple[float, int]] = {}
        self._pending: list[tuple[int, str, Tensor]] = []

    def add(self, step: int, terms: dict[str, Tensor]) -> None:
        self._pending += [(step, name, value.detach()) for name, value in terms.items()]

    def flush(self) -> None:
        """Accumulate the pending terms, with one device transfer. Raise if any is not finite."""
        pending, self._pending = self._pending, []
        values = torch.stack([value for _, _, value in pending]).tolist() if pending else []
        for (step, name, _), value in zip(pending, values, strict=True):
            if not math.isfinite(value):
                raise create_divergence_error(f"the loss term {name!r}", step)
            total, count = self._totals.get(name, (0.0, 0))
            self._totals[name] = total + value, count + 1

    def close_window(self, step: int) -> dict[str, float]:
        self.flush()
        means = {name: total / count for name, (total, count) in self._totals.items()}
        self.history.append({"step": step, **means})
        self._totals = {}
        return means

    def get_state(self) -> dict[str, Any]:
        self.flush()
        return {"history": self.history, "totals": self._totals}

    def restore_state(self, saved_state: dict[str, Any]) -> None:
        self.history, self._totals = saved_state["history"], saved_state["totals"]
