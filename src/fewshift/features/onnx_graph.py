"""Building ONNX graphs with Python calls."""

from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

OPSET = 20
_IR_VERSION = 9

Value = str  # the name of a tensor in the graph
Shape = list[int | str | None]


class GraphWriter:
    """Builds a graph with one method per operator, such as `graph.Add(x, bias)`.

    Array and scalar arguments become initializers.
    """

    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._name_generator = (f"{prefix}v{index}" for index in count())

    def __getattr__(self, operator: str) -> Any:
        def add_node(*inputs: Any, output_count: int = 1, **attributes: Any) -> Any:
            output_names = [next(self._name_generator) for _ in range(output_count)]
            input_names = [
                value if isinstance(value, str) else self._add_constant(value) for value in inputs
            ]
            self.nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
            return output_names[0] if output_count == 1 else output_names

        return add_node

    def _add_constant(self, value: Any) -> Value:
        array: NDArray[Any] = np.asarray(value)
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, name := next(self._name_generator)))
        return name

    def name_output(self, value: Value, name: str) -> Value:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        return name

    def build_graph(
        self, inputs: dict[Value, Shape], outputs: dict[Value, Shape]
    ) -> onnx.GraphProto:
        value_infos = (
            [make_tensor_info(*item) for item in shapes.items()] for shapes in (inputs, outputs)
        )
        return helper.make_graph(self.nodes, "fewshift", *value_infos, self.constants)  # type: ignore[call-arg,arg-type]


def make_tensor_info(
    name: str, shape: Shape, element_type: int = onnx.TensorProto.FLOAT
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, shape)


def make_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
