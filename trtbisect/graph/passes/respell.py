"""Replace the nodes that some TensorRT misreads or refuses by equal ones that all of them take.

The new forms cost nothing, so they are written for every target. A node's name and outputs go to
the last node that stands for it.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import AttributeProto, TensorProto, helper

from trtbisect.core.rounding import PRECISIONS, narrow_constant
from trtbisect.graph import ops
from trtbisect.graph.batch_norm import folded
from trtbisect.graph.model import Graph, Model, Names, Node, ValueType
from trtbisect.graph.quirks import (
    FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS,
    missing_states,
    quirk,
    softmax_axes,
)
from trtbisect.platforms.tensorrt import ANY_TENSORRT, Effect

EXPONENTIATING = frozenset({"ReduceLogSumExp", "LogSoftmax"})


def respelled(model: Model, stabilised: Collection[str] = ()) -> Model:
    """`stabilised` names EXPONENTIATING nodes in fp32, whose range must not limit them either."""
    speller = _Speller(model, stabilised)
    graph = speller.graph(model.graph)
    if graph is model.graph:
        return model
    constants = {name: speller.constants[name] for name in graph.captures}
    return replace(model, graph=graph, constants=constants, types=speller.types)


class _Speller:
    def __init__(self, model: Model, stabilised: Collection[str]) -> None:
        self._model = model
        self._stabilised = stabilised
        self._names: Names | None = None
        self._added: list[Node] = []
        self.constants = dict(model.constants)
        self.types = dict(model.types)

    def graph(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        for node in graph.nodes:
            bodies = {key: self.graph(body) for key, body in node.bodies.items()}
            self._added = nodes
            nodes.append(
                self._node(node if bodies == node.bodies else replace(node, bodies=bodies))
            )
        return graph if tuple(nodes) == graph.nodes else replace(graph, nodes=tuple(nodes))

    def _node(self, node: Node) -> Node:
        model = self._model
        if row := quirk(ANY_TENSORRT, Effect.ATTRIBUTE, node, model):
            return _with(node, **{row["name"]: row["write"]})
        if node.name in self._stabilised:
            return (self._log_softmax if node.op == "LogSoftmax" else self._log_sum_exp)(node)
        is_norm = node.op == "BatchNormalization" and not node.domain
        if not is_norm and not quirk(ANY_TENSORRT, Effect.FORM, node, model):
            return node
        if model.type_of(node.inputs[0]).dtype not in PRECISIONS:
            return node
        if is_norm:
            return self._batch_norm(node) if model.is_float(node.inputs[1]) else node
        forms = {"Mean": self._mean, "Gemm": self._gemm, "LogSoftmax": self._log_softmax}
        return forms.get(node.op, self._recurrent)(node)

    def _mean(self, node: Node) -> Node:
        total = self._add(node, "Sum", *node.inputs)
        return _becomes(node, "Mul", total, self._floats(node, 1 / len(node.inputs)))

    def _gemm(self, node: Node) -> Node:
        alpha, beta = node.attribute("alpha", 1), node.attribute("beta", 1)
        bias = [name for name in node.inputs[2:] if name]
        if bias and beta != 1:
            bias = [self._add(node, "Mul", *bias, self._floats(node, beta))]
        if alpha == 1:
            return _with(replace(node, inputs=(*node.inputs[:2], *bias)), beta=None)
        factors = (
            self._add(node, "Transpose", name) if node.attribute(flag) else name
            for name, flag in zip(node.inputs, ("transA", "transB"), strict=False)
        )
        scaling = (self._add(node, "MatMul", *factors), self._floats(node, alpha))
        if not bias:
            return _becomes(node, "Mul", *scaling)
        return _becomes(node, "Add", self._add(node, "Mul", *scaling), *bias)

    def _recurrent(self, node: Node) -> Node:
        """With its zero state written out, once for each row of the batch."""
        weights = self._model.type_of(node.inputs[2]).shape
        hidden = node.attribute("hidden_size") or (weights[-1] if weights else None)
        if not isinstance(hidden, int):
            return node  # The parser refuses it in any precision.
        directions = 1 + (node.attribute("direction") == b"bidirectional")
        axis = 0 if node.attribute("layout") else 1
        zeros = self._floats(node, np.expand_dims(np.zeros((directions, hidden)), axis))
        one, sizes = self._integers(node, [1]), {"dtype": TensorProto.INT64}
        shape = self._add(node, "Shape", node.inputs[0], **sizes)
        repeats = [one, one]
        repeats.insert(
            axis, self._add(node, "Gather", shape, self._integers(node, [axis]), **sizes)
        )
        state = self._add(node, "Tile", zeros, self._add(node, "Concat", *repeats, axis=0, **sizes))
        missing = missing_states(node)
        inputs = [*node.inputs, *[""] * (missing[-1] + 1 - len(node.inputs))]
        for index in missing:
            inputs[index] = state
        return replace(node, inputs=tuple(inputs))

    def _batch_norm(self, node: Node) -> Node:
        factor, shift = folded(node, [self.constants[name] for name in node.inputs[1:]])
        # onnx's own evaluator reads an epsilon of 0 as none, so the two add up to 1 another way.
        parameters = (factor, shift, np.zeros_like(shift), np.full_like(shift, 0.5))
        inputs = (node.inputs[0], *(self._floats(node, array) for array in parameters))
        return _with(replace(node, inputs=inputs), epsilon=0.5)

    def _log_sum_exp(self, node: Node) -> Node:
        """Each row's maximum is taken out first, held finite so that a row of -inf stays so."""
        data, *axes = node.inputs
        largest = float(np.finfo(np.float32).max)
        reduce = {name: node.attribute(name) for name in node.attributes}
        peak = self._add(node, "ReduceMax", data, *axes, **reduce | {"keepdims": 1})
        peak = self._add(node, "Max", peak, self._floats(node, -largest))
        peak = self._add(node, "Min", peak, self._floats(node, largest))
        rest = self._add(node, node.op, self._add(node, "Sub", data, peak), *axes, **reduce)
        return _becomes(node, "Add", rest, self._add(node, "ReduceMax", peak, *axes, **reduce))

    def _log_softmax(self, node: Node) -> Node:
        """The logarithm is taken of the total alone, which is at least 1."""
        data, opset = node.inputs[0], self._model.opsets[""]
        shape = self.types[data].shape
        if shape is None and opset < FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS:
            return node
        axes = list(softmax_axes(node, opset, len(shape or ())))

        def reduced(op: str, source: str) -> str:
            schema = ops.schema(op, "", opset)
            if schema and "axes" in schema.attributes:
                return self._add(node, op, source, axes=axes)
            return self._add(node, op, source, self._integers(node, axes))

        shifted = self._add(node, "Sub", data, reduced("ReduceMax", data))
        total = reduced("ReduceSum", self._add(node, "Exp", shifted))
        return _becomes(node, "Sub", shifted, self._add(node, "Log", total))

    def _fresh(self, wanted: str) -> str:
        if self._names is None:
            self._names = Names({*self.types, *(node.name for node in self._model.graph.walk())})
        return self._names.fresh(wanted)

    def _add(self, node: Node, op: str, *inputs: str, dtype: int = 0, **attributes: Any) -> str:
        """Adds a node ahead of `node`. Its result has the type of `node`'s data, or `dtype`."""
        name = self._fresh(f"{node.name}_{op}")
        self.types[name] = ValueType(dtype or self.types[node.inputs[0]].dtype)
        self._added.append(_with(Node(name, op, inputs, (name,)), **attributes))
        return name

    def _floats(self, node: Node, values: ArrayLike) -> str:
        array = np.array(values, np.float32)
        precision = PRECISIONS.get(self.types[node.inputs[0]].dtype)
        return self._constant(node, narrow_constant(array, precision) if precision else array)

    def _integers(self, node: Node, values: list[int]) -> str:
        return self._constant(node, np.array(values, np.int64))

    def _constant(self, node: Node, array: Any) -> str:
        name = self._fresh(f"{node.name}_constant")
        self.constants[name], self.types[name] = array, ValueType.of(array)
        return name


def _becomes(node: Node, op: str, *inputs: str) -> Node:
    return replace(node, op=op, inputs=inputs, attributes={})


def _with(node: Node, **changes: Any) -> Node:
    """None removes an attribute."""
    attributes = {name: value for name, value in node.attributes.items() if name not in changes}
    for name, value in changes.items():
        if value is not None:
            kind = AttributeProto.INTS if value == [] else None
            attributes[name] = helper.make_attribute(name, value, attr_type=kind)
    return replace(node, attributes=attributes)
