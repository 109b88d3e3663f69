"""Serializing a custom `torch.nn.Module` without code, and executing it safely.

The module is traced to Core ATen operators, the set of pure tensor functions that PyTorch keeps
stable between releases. The graph is stored as JSON, and only allowlisted operators are executed.
"""

import copy
import math
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from pydantic import BaseModel, Field
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fewshift.utils.errors import InputError
from fewshift.utils.limits import MAX_OPERATORS, MAX_TRACED_ELEMENTS

_ARITHMETIC_OPERATORS = ("add", "sub", "mul", "floordiv", "truediv")  # on tensor sizes
# Pure operators outside Core ATen, which vision transformers use to resize position embeddings.
_RESAMPLING_OPERATORS = [
    f"aten._upsample_{mode}2d_aa.{overload}"
    for mode in ("bicubic", "bilinear")
    for overload in ("default", "vec")
]
# The output size depends on the input values, and is at most a small multiple of the input size.
_DATA_DEPENDENT_OPERATORS = ("aten.nonzero.default", "aten._local_scalar_dense.default")
_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)


class _Node(BaseModel):
    name: str
    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    last_use_of: list[str]


class _Graph(BaseModel):
    input: str
    output: str
    nodes: list[_Node] = Field(max_length=MAX_OPERATORS)


def trace_module(
    module: nn.Module, size: tuple[int, int]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the module's evaluation-mode graph, with a dynamic batch size, and its tensors."""
    try:
        with warnings.catch_warnings(action="ignore"):  # warnings about PyTorch internals
            program = torch.export.export(
                copy.deepcopy(module).cpu().eval(),
                (torch.zeros(2, 3, *size),),
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                strict=False,
            ).run_decompositions()
        return _encode_program(program)
    except Exception as error:  # tracing runs the user's code, which may raise anything
        raise InputError(
            "--backbone: this module cannot be saved, because torch.export cannot reduce it to "
            f"core operators ({str(error).splitlines()[0]}). If it is a timm architecture, "
            "pass its weights as a file, with --architecture."
        ) from error


class TracedModule(nn.Module):
    """Executes an untrusted graph from `trace_module`. It supports inference only."""

    def __init__(self, graph: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._graph = _Graph.model_validate(graph)
        self._functions = [_resolve_operator(node.op) for node in self._graph.nodes]
        self._validated_batch_sizes: set[int] = set()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, images: Tensor) -> Tensor:
        values: dict[str, Any] = {**dict(self.named_buffers()), self._graph.input: images}
        check_memory = (
            not torch.compiler.is_exporting() and len(images) not in self._validated_batch_sizes
        )
        element_counts: dict[str, int] = {}
        for node, function in zip(self._graph.nodes, self._functions, strict=True):
            args = _decode_argument(node.args, values, images.device)
            kwargs = {
                k: _decode_argument(value, values, images.device)
                for k, value in node.kwargs.items()
            }
            if check_memory and node.op.startswith("aten."):
                element_counts[node.name] = _count_output_elements(node.op, function, args, kwargs)
                if sum(element_counts.values()) > MAX_TRACED_ELEMENTS * max(4, len(images)):
                    raise ValueError(
                        f"operator {node.op} would exceed the limit on memory: "
                        f"{sum(element_counts.values()):,} elements at batch size {len(images)}"
                    )
            values[node.name] = function(*args, **kwargs)
            for name in node.last_use_of:
                del values[name]
                element_counts.pop(name, None)
        if check_memory:
            self._validated_batch_sizes.add(len(images))
        output: Tensor = values[self._graph.output]
        return output


def _count_output_elements(
    operator_name: str, function: Callable[..., Any], args: Any, kwargs: Any
) -> int:
    """Return the output's element count, computed on the meta device, which validates shapes."""
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    is_mask_indexing = operator_name == "aten.index.Tensor" and any(
        tensor.dtype == torch.bool for tensor in tensors
    )
    if operator_name in _DATA_DEPENDENT_OPERATORS or is_mask_indexing:
        return sum(tensor.numel() * (1 + tensor.ndim) for tensor in tensors)
    meta_device = torch.device("meta")
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(meta_device), (args, kwargs))
    args, kwargs = tree_map_only(torch.device, lambda _: meta_device, (args, kwargs))
    schema = getattr(function, "_schema", None)
    if schema and any(argument.name == "device" for argument in schema.arguments):
        kwargs["device"] = meta_device
    results = tree_leaves(function(*args, **kwargs))
    return sum(math.prod(tensor.shape) for tensor in results if isinstance(tensor, Tensor))


def _decode_argument(value: Any, values: dict[str, Any], device: torch.device) -> Any:
    match value:
        case None | int():
            return value
        case str() if re.fullmatch(r"[a-z_]{1,20}", value):  # a mode, such as "tanh"
            return value
        case list():
            return [_decode_argument(item, values, device) for item in value]
        case {"value": str(name)}:
            return values[name]
        case {"float": str(text)}:
            return float(text)
        case {"torch": "device"}:
            return device
        case {"torch": str(name)} if isinstance(vars(torch).get(name), _CONSTANT_TYPES):
            return vars(torch)[name]
    raise ValueError(f"{value!r:.60} is not an argument that a traced graph supports")


def _encode_program(
    program: torch.export.ExportedProgram,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    state = {**program.state_dict, **program.constants}
    signature = program.graph_signature
    tensors = {
        spec.arg.name: state[spec.target].detach() for spec in signature.input_specs if spec.target
    }
    (input_name,), (output_name,) = signature.user_inputs, signature.user_outputs
    # Reverse traversal from the output drops shape assertions and finds each value's last use.
    nodes, live_names = [], {output_name}
    for node in reversed(program.graph.nodes):
        if node.op != "call_function" or node.name not in live_names:
            continue
        name = str(node.target) if str(node.target).startswith("aten.") else node.target.__name__
        _resolve_operator(name)
        input_names = {value.name for value in node.all_input_nodes}
        nodes.append(
            {
                "name": node.name,
                "op": name,
                "args": _encode_argument(node.args),
                "kwargs": {key: _encode_argument(value) for key, value in node.kwargs.items()},
                "last_use_of": sorted(input_names - live_names),
            }
        )
        live_names |= input_names
    return {"input": input_name, "output": output_name, "nodes": nodes[::-1]}, tensors


def _encode_argument(value: Any) -> Any:
    match value:
        case fx.Node():
            return {"value": value.name}
        case list() | tuple():
            return [_encode_argument(item) for item in value]
        case float():
            return {"float": repr(value)}  # JSON has no infinity
        case torch.device():
            return {"torch": "device"}
        case None | int() | str():
            return value
        case _ if isinstance(value, _CONSTANT_TYPES):
            return {"torch": str(value).removeprefix("torch.")}
    raise ValueError(f"unsupported argument type {type(value).__name__}")


def _resolve_operator(name: str) -> Callable[..., Any]:
    """Return the allowlisted operator `name`. Python attributes of operators never resolve."""
    if name == "getitem":
        return lambda results, index: _require_type(results, list | tuple)[
            _require_type(index, int)
        ]
    if name in _ARITHMETIC_OPERATORS:
        return lambda first, second: getattr(operator, name)(
            _require_number(first), _require_number(second)
        )
    if name == "aten.view.default":
        return torch.reshape  # `Tensor.view` depends on strides, which differ between devices
    if (match := re.fullmatch(r"aten\.(\w+)\.(\w+)", name)) and "backward" not in name:
        packet = getattr(torch.ops.aten, match[1], None)
        if isinstance(packet, torch._ops.OpOverloadPacket) and match[2] in packet.overloads():
            overload: Any = getattr(packet, match[2])
            is_allowed = torch.Tag.core in overload.tags or name in _RESAMPLING_OPERATORS
            if is_allowed and not overload._schema.is_mutable:
                return overload  # type: ignore[no-any-return]
    raise ValueError(f"{name} is not a core operator")


def _require_number(value: Any) -> Any:
    if isinstance(_require_type(value, int | float | torch.SymInt), int) and abs(value) >= 2**63:
        raise ValueError(f"a size of {value.bit_length()} bits is outside the int64 range")
    return value


def _require_type(value: Any, expected_type: Any) -> Any:
    if not isinstance(value, expected_type):
        raise ValueError(
            f"an operator was given a {type(value).__name__}; expected {expected_type}"
        )
    return value
