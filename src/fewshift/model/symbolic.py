"""Trace NumPy operations into ONNX operators, so that the head needs only one implementation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fewshift.features.onnx_graph import GraphWriter, Value

_ONNX_OPERATOR_BY_UFUNC = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow"},
    **{"matmul": "MatMul", "maximum": "Max", "sqrt": "Sqrt", "exp": "Exp", "log": "Log"},
    **{"less": "Less", "greater": "Greater", "bitwise_or": "Or", "minimum": "Min"},
}


class SymbolicTensor(NDArrayOperatorsMixin):
    """A float32 or boolean tensor in an ONNX graph, with the batch as axis 0."""

    def __init__(self, graph: GraphWriter, value: Value) -> None:
        self.graph, self.value = graph, value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> "SymbolicTensor":
        return self._apply_operator(
            _ONNX_OPERATOR_BY_UFUNC[ufunc.__name__], *map(_to_operand, inputs)
        )

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any], kwargs: object
    ) -> "SymbolicTensor":
        assert function is np.hstack
        return self._apply_operator("Concat", *map(_to_operand, args[0]), axis=1)

    def __getitem__(self, index: tuple[slice, slice | None]) -> "SymbolicTensor":
        if (columns := index[1]) is None:
            return self._apply_operator("Unsqueeze", self.value, [1])
        return self._apply_operator(
            "Slice", self.value, [columns.start or 0], [columns.stop or 2**31], [1]
        )

    def sum(self, axis: int, keepdims: bool = False) -> "SymbolicTensor":
        return self._apply_operator("ReduceSum", self.value, [axis], keepdims=keepdims)

    def mean(self, axis: int, keepdims: bool = False) -> "SymbolicTensor":
        return self._apply_operator("ReduceMean", self.value, [axis], keepdims=keepdims)

    def max(self, axis: int, keepdims: bool = False) -> "SymbolicTensor":
        return self._apply_operator("ReduceMax", self.value, [axis], keepdims=keepdims)

    def clip(self, minimum: float, maximum: None) -> "SymbolicTensor":
        return self._apply_operator("Max", self.value, _to_operand(minimum))

    def astype(self, dtype: type[np.float32]) -> "SymbolicTensor":
        return self

    def _apply_operator(self, operator: str, *inputs: Any, **attributes: Any) -> "SymbolicTensor":
        return SymbolicTensor(self.graph, getattr(self.graph, operator)(*inputs, **attributes))


def _to_operand(value: Any) -> Any:
    return value.value if isinstance(value, SymbolicTensor) else np.asarray(value, np.float32)
