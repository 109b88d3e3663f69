"""CUDA graph capture and replay of forward and backward passes.

At the paper's batch size, ResNet training is bound by kernel launch overhead, which a CUDA graph
avoids. A graph uses static buffers, so it cannot be reused until its previous output is released.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fewshift.utils.errors import FewshiftError
from fewshift.utils.progress import log

# Each graph retains its activation memory. Passes beyond this limit run in eager mode.
_MAX_GRAPHS = 5


class _BackwardGuard:
    """A gradient hook that rejects a second backward pass.

    It lives as long as the output's autograd graph, so a weak reference to it shows whether the
    CUDA graph is still in use.
    """

    backward_done = False

    def __call__(self, gradient: Tensor) -> None:
        if self.backward_done:
            raise FewshiftError(
                "This method backpropagates twice through one forward pass, which CUDA graphs "
                "do not support. Use --no-cuda-graphs."
            )
        self.backward_done = True


@dataclass
class _CapturedGraph:
    run: Callable[..., Tensor]
    guard: Callable[[], _BackwardGuard | None] = lambda: None


class Replayer:
    def __init__(
        self, module: nn.Module, autocast: Callable[[], torch.autocast], compile: bool = False
    ) -> None:
        """Wrap `module`. If `compile`, apply `torch.compile` before graph capture."""
        self._call_module = torch.compile(_call_module, dynamic=False) if compile else _call_module
        self._module = module
        self._autocast = autocast
        self._capturable = True
        self._layers = list(module.modules())
        self._parameters = dict(module.named_parameters())
        self._graphs: dict[Hashable, list[_CapturedGraph]] = defaultdict(list)

    def __call__(self, images: Tensor) -> Tensor | None:
        """Return the module's float32 output, or None if the pass must run in eager mode."""
        if not self._capturable or (key := self._get_graph_key(images)) is None:
            return None
        graph = next(
            (candidate for candidate in self._graphs[key] if candidate.guard() is None), None
        )
        if graph is None:
            if sum(map(len, self._graphs.values())) == _MAX_GRAPHS:
                return None
            if (graph := self._try_capture_graph(images)) is None:
                return None
            self._graphs[key].append(graph)
        output = graph.run(images, *self._parameters.values()).to(torch.float32, copy=True)
        output.register_hook(guard := _BackwardGuard())
        graph.guard = weakref.ref(guard)
        return output

    def _get_graph_key(self, images: Tensor) -> Hashable | None:
        """Return the state that a captured graph fixes, or None if replay is unsupported."""
        requires_grad_flags = tuple(
            parameter.requires_grad for parameter in self._parameters.values()
        )
        has_hooks = any(layer._forward_hooks or layer._forward_pre_hooks for layer in self._layers)
        if (
            images.requires_grad
            or has_hooks
            or not (torch.is_grad_enabled() and any(requires_grad_flags))
        ):
            return None
        layer_states = [
            (layer.training, vars(layer).get("track_running_stats")) for layer in self._layers
        ]
        return images.shape, requires_grad_flags, *layer_states

    def _try_capture_graph(self, images: Tensor) -> _CapturedGraph | None:
        """Capture a graph, or return None on failure (e.g. DINOv3's host-to-device copies)."""
        # Save the buffers: the warm-up passes of capture must not update BatchNorm statistics.
        buffers = [(buffer, buffer.clone()) for buffer in self._module.buffers()]
        try:
            return self._capture_graph(images)
        except RuntimeError as error:
            self._capturable = False
            log.warning("Training without CUDA graphs: %s", str(error).splitlines()[0])
            return None
        finally:
            for buffer, saved_value in buffers:
                # `.data` bypasses the version counter, which earlier passes check in backward.
                buffer.data.copy_(saved_value)

    def _capture_graph(self, images: Tensor) -> _CapturedGraph:
        def run_forward(images: Tensor, *weights: Tensor) -> Tensor:
            named_weights = dict(zip(self._parameters, weights, strict=True))
            with self._autocast():
                return self._call_module(self._module, named_weights, images)

        # Share storage but not autograd nodes: an earlier forward pass in this step binds those
        # nodes to the default CUDA stream, which cannot be used during capture.
        detached_parameters = [
            p.detach().requires_grad_(p.requires_grad) for p in self._parameters.values()
        ]
        with (
            torch.random.fork_rng([images.device]),
            torch.cuda.device(images.device),
            warnings.catch_warnings(),
        ):
            # PyTorch warms up and captures on different streams, which triggers this warning.
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
            graphed_callable: Any = torch.cuda.make_graphed_callables(
                run_forward, (images.clone(), *detached_parameters), allow_unused_input=True
            )
        return _CapturedGraph(graphed_callable)


def _call_module(module: nn.Module, weights: dict[str, Tensor], images: Tensor) -> Tensor:
    output: Tensor = functional_call(module, weights, images)
    return output
