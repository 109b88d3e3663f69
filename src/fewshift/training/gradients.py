"""Synchronise gradients and buffers across the processes of a data-parallel run."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.utils import parameters_to_vector


def average_gradients(parameters: Iterable[Tensor], process_count: int) -> None:
    """Average gradients across processes.

    A parameter with no gradient in any process keeps `grad=None`, so the optimizer skips it.
    """
    if process_count == 1:
        return
    parameters = list(parameters)
    # Use the parameters' device: a user's process group may have no CPU backend.
    has_gradient = [int(parameter.grad is not None) for parameter in parameters]
    dist.all_reduce(gradient_counts := torch.tensor(has_gradient, device=parameters[0].device))
    gradients = []
    for parameter, gradient_count in zip(parameters, gradient_counts.tolist(), strict=True):
        if gradient_count and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if parameter.grad is not None:
            gradients.append(parameter.grad)
    _run_coalesced(gradients, lambda flat: dist.all_reduce(flat.div_(process_count)))


def broadcast_buffers(module: nn.Module, process_count: int) -> None:
    """Broadcast the buffers of `module`, such as BatchNorm's running statistics, from rank 0."""
    if process_count > 1:
        buffers = list(module.buffers())
        for dtype in dict.fromkeys(buffer.dtype for buffer in buffers):
            same_dtype_buffers = [buffer for buffer in buffers if buffer.dtype == dtype]
            _run_coalesced(same_dtype_buffers, lambda flat: dist.broadcast(flat, 0))


@torch.no_grad()
def _run_coalesced(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Flatten `tensors` into one vector, apply `collective` in place, and copy the result back."""
    flat = parameters_to_vector(tensor.contiguous() for tensor in tensors)
    collective(flat)
    sizes = [tensor.numel() for tensor in tensors]
    for tensor, chunk in zip(tensors, flat.split(sizes), strict=True):
        tensor.copy_(chunk.view(tensor.shape))
