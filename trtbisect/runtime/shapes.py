"""The graph at one set of input shapes, worked out without running it."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trtbisect.core.arrays import Array, Shape
from trtbisect.graph import ops
from trtbisect.graph.infer import types_at
from trtbisect.graph.model import UNKNOWN, Graph, Model, Node, ValueType
from trtbisect.runtime.kernels import KernelError, Kernels

# Arithmetic on shapes never needs more elements than this.
_SMALL = 64


def known_shape(kind: ValueType) -> Shape | None:
    sizes = tuple(size for size in kind.shape or () if isinstance(size, int) and size >= 0)
    return sizes if sizes == kind.shape else None


def fixed_at(model: Model, shapes: Mapping[str, Shape]) -> Model:
    """With all arithmetic on shapes folded into constants.

    onnx's inference alone loses track at the first Reshape whose target is computed.
    """
    types, constants = {**model.types, **types_at(model, shapes)}, dict(model.constants)
    kernels, remaining = Kernels(model), []
    for node in model.graph.nodes:
        types.update(_inferred(node, model, types, constants))
        values = _folded(node, kernels, types, constants)
        if values is None or set(node.outputs) & set(model.graph.outputs):
            remaining.append(node)
            continue
        for name, value in zip(node.writes(), values, strict=True):
            constants[name], types[name] = value, ValueType.of(value)
    graph = replace(model.graph, nodes=tuple(remaining))
    return replace(model, graph=graph, constants=constants, types=types)


def _inferred(
    node: Node, model: Model, types: Mapping[str, ValueType], constants: Mapping[str, Array]
) -> dict[str, ValueType]:
    """What follows for this node's outputs from all that is known of its inputs by now."""
    outputs = tuple(filter(None, node.outputs))
    if all(known_shape(types.get(name, UNKNOWN)) is not None for name in outputs):
        return {}
    needed = dict.fromkeys(node.needs())
    graph = Graph("node", tuple(name for name in needed if name not in constants), outputs, (node,))
    used = {*needed, *(name for inner in graph.walk() for name in inner.writes())}
    alone = replace(
        model,
        graph=graph,
        constants={name: constants[name] for name in needed if name in constants},
        types={name: types[name] for name in used if name in types},
    )
    found = types_at(alone, {})
    return {
        name: found[name] for name in outputs if known_shape(found.get(name, UNKNOWN)) is not None
    }


def _is_small(name: str, constants: Mapping[str, Array]) -> bool:
    return name in constants and constants[name].size <= _SMALL


def _folded(
    node: Node, kernels: Kernels, types: Mapping[str, ValueType], constants: Mapping[str, Array]
) -> list[Array] | None:
    def shape_of(name: str) -> Shape | None:
        return known_shape(types.get(name, UNKNOWN))

    if node.domain or node.bodies or node.op in ops.RANDOM:
        return None
    if node.op in ops.SHAPE_READERS and (shape := shape_of(node.inputs[0])) is not None:
        part = shape[node.attribute("start") : node.attribute("end")]
        return [np.array(part if node.op == "Shape" else min(math.prod(shape), 2**62), np.int64)]
    results = map(shape_of, node.writes())
    if all(_is_small(name, constants) for name in node.reads()) and all(
        shape is not None and math.prod(shape) <= _SMALL for shape in results
    ):
        with contextlib.suppress(KernelError):
            values = kernels.run(node, [constants.get(name) for name in node.inputs])
            return [value for value in values if value is not None]
    return None
