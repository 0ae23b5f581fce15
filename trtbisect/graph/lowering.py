"""Which values of which nodes take the 16-bit type unless the node is pinned."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx

from trtbisect.core.precision import Precision
from trtbisect.graph import ops
from trtbisect.graph.batch_norm import needs_wide_folding
from trtbisect.graph.flow import Flow, size_inputs
from trtbisect.graph.model import Model, Node
from trtbisect.graph.retype import TYPE_ATTRIBUTES

Lowering = Mapping[str, frozenset[str]]
"""Node name to the values that it reads or writes in 16 bits. Other nodes are left as they are."""

# These work on whichever form of their input exists.
TYPE_BLIND = ops.SHAPE_READERS | {"Cast"}

# TensorRT has no 16-bit Range. The others tie an input's type to an output's in their own way.
_ALWAYS_FP32 = frozenset({"Range", "BitCast", "OptionalGetElement"})
_TYPE_NAMES = {Precision.FP16: "tensor(float16)", Precision.BF16: "tensor(bfloat16)"}


def allowed_by_onnx(node: Node, model: Model, precision: Precision) -> bool:
    """False where only a later opset has the operator in 16 bits, as CumSum's 14 does."""
    return bool(_flexible_parameters(node.op, node.domain, model.opsets[node.domain], precision))


def with_wide_statistics(lowering: Lowering, model: Model, precision: Precision) -> Lowering:
    """Under weak typing the parser folds a BatchNormalization's statistics while they are fp32."""
    return {
        **lowering,
        **{
            node.name: lowering[node.name] - set(node.inputs[1:])
            for node in model.graph.walk()
            if node.name in lowering and needs_wide_folding(node, model, precision)
        },
    }


def find_lowering(flow: Flow, precision: Precision, untouched: Collection[str] = ()) -> Lowering:
    excluded = {*untouched, *_size_arithmetic(flow), *quantized_nodes(flow)}
    return {
        name: values
        for name, node in flow.nodes.items()
        if name not in excluded and node.op not in TYPE_BLIND
        if (values := frozenset(_lowered_values(flow.model, node, precision)))
    }


def quantized_nodes(flow: Flow) -> set[str]:
    """Q/DQ nodes and their neighbours: a Cast between those would stop them fusing into int8."""
    nodes: list[Node | None] = []
    for node in flow.nodes.values():
        if node.op in ops.QUANTIZERS:
            nodes += [node, flow.producer.get(node.inputs[0]), *flow.consumers(node.outputs[0])]
    return {node.name for node in nodes if node}


def _size_arithmetic(flow: Flow) -> set[str]:
    """Nodes that compute sizes from sizes. TensorRT has no 16-bit shape tensors."""
    values = flow.upstream(
        flow.sizes,
        lambda node: node.op not in ops.SHAPE_READERS and flow.varying.isdisjoint(node.outputs),
    )
    return {flow.producer[name].name for name in values - flow.varying if name in flow.producer}


def _lowered_values(model: Model, node: Node, precision: Precision) -> list[str]:
    opset = model.opsets[node.domain]
    schema = ops.schema(node.op, node.domain, opset)
    values = [*node.reads(), *node.writes()]
    if schema is None or node.domain or node.op in _ALWAYS_FP32:
        return []
    if not all(model.type_of(v).known for v in values):
        return []
    flexible = _flexible_parameters(node.op, node.domain, opset, precision)
    if not flexible and precision is Precision.FP16:
        # A weakly typed builder lowers a layer whatever the opset allows.
        flexible = _flexible_parameters(node.op, "", onnx.defs.onnx_opset_version(), precision)
    if node.op in ops.CONTROL:
        return [name for name in values if flexible and model.is_float(name)]
    if node.bodies or any(model.type_of(name).container for name in values):
        return []
    inputs = list(_float_parameters(model, node.inputs, schema.inputs))
    outputs = list(_float_parameters(model, node.outputs, schema.outputs))
    inputs = [pair for pair in inputs if pair[0] not in size_inputs(node)]
    deciding = inputs + outputs if node.op in TYPE_ATTRIBUTES else inputs
    if not deciding or not {deciding[0][1], *(pair[1] for pair in outputs[:1])} <= flexible:
        return []
    lowered = flexible & {parameter for _, parameter in deciding}
    return [name for name, parameter in inputs + outputs if parameter in lowered]


@functools.cache
def _flexible_parameters(op: str, domain: str, opset: int, precision: Precision) -> set[str]:
    schema = ops.schema(op, domain, opset)
    return {
        constraint.type_param_str
        for constraint in (schema.type_constraints if schema else ())
        if _TYPE_NAMES[precision] in constraint.allowed_type_strs
    }


def _float_parameters(
    model: Model, names: Sequence[str], formals: Sequence[onnx.defs.OpSchema.FormalParameter]
) -> Iterator[tuple[str, str]]:
    """Each float value with its type parameter. The last formal may be variadic."""
    for index, name in enumerate(names):
        if model.is_float(name):
            yield name, formals[min(index, len(formals) - 1)].type_str
