"""A small builder for ONNX graphs with named nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

OPSET = 17
IR_VERSION = 8

Shape = Sequence[int | str]


class Net:
    """A graph under construction. Values are passed around by name."""

    def __init__(self, name: str, outer: Net | None = None) -> None:
        self.graph = helper.make_graph([], name, [], [])
        self.rng: np.random.Generator = outer.rng if outer else np.random.default_rng(0)

    def input(self, name: str, shape: Shape, dtype: int = TensorProto.FLOAT) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name: str, value: str, shape: Shape, dtype: int = TensorProto.FLOAT) -> None:
        """Renames `value` to `name` and makes it an output."""
        for node in self.graph.node:
            for names in (node.input, node.output):
                names[:] = [name if old == value else old for old in names]
        self.graph.output.append(helper.make_tensor_value_info(name, dtype, shape))

    def constant(self, name: str, value: ArrayLike) -> str:
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def op(self, op_type: str, name: str, *inputs: ArrayLike, **attributes: Any) -> str:
        """Adds a node with one output. Inputs that are not value names become initializers."""
        return self.multi_op(op_type, name, *inputs, outputs=1, **attributes)[0]

    def multi_op(
        self, op_type: str, name: str, *inputs: ArrayLike, outputs: int, **attributes: Any
    ) -> list[str]:
        input_names = [
            value if isinstance(value, str) else self.constant(f"{name}_input_{index}", value)
            for index, value in enumerate(inputs)
        ]
        results = [f"{name}_output_{index}" for index in range(outputs)]
        self.graph.node.append(helper.make_node(op_type, input_names, results, name, **attributes))
        return results

    def model(self, opset: int = OPSET) -> onnx.ModelProto:
        return helper.make_model(
            self.graph,
            opset_imports=[helper.make_opsetid("", opset)],
            ir_version=IR_VERSION,
            producer_name="trtbisect zoo",
        )
