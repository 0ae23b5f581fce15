"""Types, shapes and validity, through onnx's own tools."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx
import onnx.version_converter

from trtbisect.core.arrays import Shape
from trtbisect.core.errors import InputError, first_line
from trtbisect.graph import ops
from trtbisect.graph.encode import skeleton
from trtbisect.graph.model import Model, ValueType
from trtbisect.graph.wire import nested_graphs

ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
    RuntimeError,
    ValueError,
)


def with_inferred_types(model: Model) -> Model:
    """Every value that can be typed is. Graph outputs keep their shapes unless these are stale."""
    types = dict(model.types)
    declared_by_bodies = {
        name
        for node in model.graph.walk()
        for body in node.bodies.values()
        for name in (*body.inputs, *body.outputs)
    }
    for name, inferred in _inferred(model, {}):
        declared = model.type_of(name)
        if name in declared_by_bodies and declared.known:
            continue
        if name in model.graph.outputs and _agree(declared, inferred):
            inferred = replace(inferred, shape=declared.shape)
        elif name in declared_by_bodies:
            inferred = replace(inferred, shape=None)
        types[name] = inferred
    return replace(model, types=types)


def types_at(model: Model, shapes: Mapping[str, Shape]) -> dict[str, ValueType]:
    """The types of values, as far as they follow from these input shapes."""
    return dict(_inferred(model, shapes))


def _agree(declared: ValueType, inferred: ValueType) -> bool:
    if declared.shape is None or inferred.shape is None:
        return declared.shape is not None
    return len(declared.shape) == len(inferred.shape) and all(
        left == right
        for left, right in zip(declared.shape, inferred.shape, strict=True)
        if isinstance(left, int) and isinstance(right, int)
    )


def _inferred(model: Model, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, ValueType]]:
    types = dict(model.types)
    for node in model.graph.nodes:
        if ops.schema(node.op, node.domain, model.opsets[node.domain]):
            for name in set(node.outputs).intersection(model.graph.outputs):
                types[name] = replace(model.type_of(name), shape=None)
    types.update((name, replace(types[name], shape=shape)) for name, shape in shapes.items())
    try:
        proto = onnx.shape_inference.infer_shapes(skeleton(replace(model, types=types)))
    except ONNX_ERRORS as error:
        raise InputError(
            f"The model is not valid ONNX: {first_line(error)}. Export it again."
        ) from error
    for graph in nested_graphs(proto.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if (inferred := ValueType.from_proto(value.type)).known:
                yield value.name, inferred


def checker_complaint(model: Model) -> str | None:
    """What onnx's full checker has against the model, if anything."""
    try:
        onnx.checker.check_model(skeleton(model), full_check=True)
    except ONNX_ERRORS as error:
        return first_line(error)
    return None
