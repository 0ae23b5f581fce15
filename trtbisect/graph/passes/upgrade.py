"""Raise a model's opset. onnx's converter changes what some operators mean; that is mended."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx.version_converter
from onnx import helper, numpy_helper

from trtbisect.core.errors import InputError, first_line
from trtbisect.graph.decode import decode
from trtbisect.graph.encode import skeleton
from trtbisect.graph.infer import ONNX_ERRORS
from trtbisect.graph.model import Graph, Model, Names, Node, ValueType


def upgraded(model: Model, opset: int, reason: str) -> Model:
    # A later opset infers more, and would object to an output whose declared shape is stale.
    declared = {name: model.type_of(name) for name in model.graph.outputs}
    prepared = _Mender(model).before_conversion()
    source = skeleton(prepared)
    for output in source.graph.output:
        if output.type.HasField("tensor_type") and output.name not in model.graph.inputs:
            output.type.tensor_type.ClearField("shape")
    try:
        proto = onnx.version_converter.convert_version(source, opset)
    except ONNX_ERRORS as error:
        raise InputError(
            f"{reason}, and the model could not be upgraded from opset {model.opsets['']} "
            f"({first_line(error)}). Export it with opset {opset}."
        ) from error
    result = decode(proto, numpy_helper.to_array)
    graph = replace(result.graph, inputs=model.graph.inputs)
    return replace(
        result,
        graph=_mapped(graph, _with_old_sampling) if model.opsets[""] < 11 else graph,
        constants={**prepared.constants, **result.constants},
        types={**result.types, **declared},
        defaults=model.defaults,
    )


def _mapped(graph: Graph, rewrite: Callable[[Node], Iterator[Node]]) -> Graph:
    nodes = (
        replace(node, bodies={key: _mapped(body, rewrite) for key, body in node.bodies.items()})
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(new for node in nodes for new in rewrite(node)))


def _with(node: Node, **settings: object) -> Node:
    made = {key: helper.make_attribute(key, value) for key, value in settings.items()}
    return replace(node, attributes={**node.attributes, **made})


def _with_old_sampling(node: Node) -> Iterator[Node]:
    """Before opset 11, resizing aligned the first pixels' corners rather than their centres."""
    if node.op == "Resize" and not node.domain:
        node = _with(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    yield node


class _Mender:
    """Rewrites operators, within their own opset, in a form that the converter gets right."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._opset = model.opsets[""]
        self._constants, self._types = dict(model.constants), dict(model.types)
        self._names = Names({*model.types, *(node.name for node in model.graph.walk())})

    def before_conversion(self) -> Model:
        graph = _mapped(self._model.graph, self._rewritten)
        return replace(self._model, graph=graph, constants=self._constants, types=self._types)

    def _rewritten(self, node: Node) -> Iterator[Node]:
        if node.domain:
            yield node
        elif self._opset < 9 and node.op == "Scan":
            raise InputError(
                f"The Scan {node.name!r} has the batch axis of opset 8, which an upgrade would "
                "lose. Export the model with a later opset."
            )
        elif self._opset < 7 and node.attribute("broadcast") and "axis" in node.attributes:
            plain = {key: value for key, value in node.attributes.items() if key != "axis"}
            yield from self._aligned(replace(node, attributes=plain), node.attribute("axis"))
        elif self._opset < 7 and node.op == "PRelu":
            yield from self._aligned(node, 1)
        elif self._opset < 21 and node.op == "GroupNormalization":
            # Its scale and bias were one for each group, as they are for an instance.
            groups = self._constant([0, node.attribute("num_groups"), -1])
            epsilon = {key: value for key, value in node.attributes.items() if key == "epsilon"}
            yield (split := self._node("Reshape", node, node.inputs[0], groups))
            norm = replace(node, op="InstanceNormalization", attributes=epsilon)
            yield from self._reshaped_back(norm, split)
        elif self._opset < 13 and node.op == "Hardmax":
            yield (
                flat := _with(
                    self._node("Flatten", node, *node.inputs), axis=node.attribute("axis", 1)
                )
            )
            yield from self._reshaped_back(_with(node, axis=1), flat)
        else:
            yield node

    def _aligned(self, node: Node, axis: int) -> Iterator[Node]:
        """The second input began at this axis of the first, where now their ends meet."""
        first, second = (self._model.type_of(name).shape for name in node.inputs)
        if first is None or second is None:
            raise InputError(
                f"The {node.op} {node.name!r} broadcasts in the manner of opset {self._opset}, "
                "over a shape that is not known. Export the model with a later opset."
            )
        axes = list(range(len(second), len(first) - axis % max(len(first), 1)))
        if axes and second:
            yield (padded := _with(self._node("Unsqueeze", node, node.inputs[1]), axes=axes))
            node = replace(node, inputs=(node.inputs[0], *padded.outputs))
        yield node

    def _reshaped_back(self, node: Node, reshaping: Node) -> Iterator[Node]:
        """The node works on what `reshaping` makes, and its result gets the first shape again."""
        inner = self._names.fresh(f"{node.name}_flat")
        yield replace(node, inputs=(*reshaping.outputs, *node.inputs[1:]), outputs=(inner,))
        yield (shape := self._node("Shape", node, node.inputs[0]))
        yield replace(self._node("Reshape", node, inner, *shape.outputs), outputs=node.outputs)

    def _node(self, op: str, beside: Node, *inputs: str) -> Node:
        name = self._names.fresh(f"{beside.name}/{op}")
        return Node(name, op, inputs, (self._names.fresh(f"{name}_output"),))

    def _constant(self, values: list[int]) -> str:
        name = self._names.fresh("groups")
        self._constants[name] = np.array(values, np.int64)
        self._types[name] = ValueType.of(self._constants[name])
        return name
