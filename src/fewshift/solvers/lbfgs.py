"""L-BFGS (Nocedal, 1980) in float32. SciPy's converts to float64, and is slow to import."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewshift.utils.arrays import Floats

_HISTORY = 10
_SUFFICIENT_DECREASE = 1e-4
_MAX_BACKTRACKS = 12


def minimize(
    compute_loss: Callable[[Floats], tuple[float, Floats]],
    point: NDArray[Any],
    iteration_count: int,
    tolerance: float = 1e-7,
) -> Floats:
    """Stop once a step's linear gain is under `tolerance`. The first is the negative gradient."""
    history: deque[tuple[Floats, Floats, float]] = deque(maxlen=_HISTORY)
    loss, gradient = compute_loss(point)
    for _ in range(iteration_count):
        step = -_apply_inverse_hessian(gradient, history)
        for _ in range(_MAX_BACKTRACKS):
            new_loss, new_gradient = compute_loss(point + step)
            if new_loss <= loss + _SUFFICIENT_DECREASE * np.vdot(gradient, step):
                break
            step *= 0.3
        else:
            break
        change = new_gradient - gradient
        if (curvature := float(np.vdot(step, change))) > 1e-12:
            history.append((step, change, curvature))
        # The actual gain is also small when a step overshoots to the minimum's other side.
        gain = -float(np.vdot(gradient, step))
        point, loss, gradient = point + step, new_loss, new_gradient
        if gain < tolerance:
            break
    return point


def _apply_inverse_hessian(
    gradient: Floats, history: deque[tuple[Floats, Floats, float]]
) -> Floats:
    """The gradient times the inverse Hessian, as the last few steps have measured it."""
    result, factors = gradient.copy(), []
    for step, change, curvature in reversed(history):
        factors.append(float(np.vdot(step, result)) / curvature)
        result -= factors[-1] * change
    if history:
        _, change, curvature = history[-1]
        result *= curvature / float(np.vdot(change, change))
    for (step, change, curvature), factor in zip(history, reversed(factors), strict=True):
        result += (factor - float(np.vdot(change, result)) / curvature) * step
    return result
