"""Find arithmetic on lengths and ids that passes the whole numbers which 16 bits can hold.

One sample often comes out right by luck, so a search would pin too little of it.
"""

from collections.abc import Collection, Iterator, Mapping

from onnx import TensorProto

from trtbisect.core.arrays import Extent
from trtbisect.core.findings import Cause, figure
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow, reads_values
from trtbisect.graph.model import Node
from trtbisect.graph.passes.convert import Converter
from trtbisect.reference.evidence import Evidence, blame

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)


def counting_evidence(
    measured: Collection[str], extents: Mapping[str, Extent], flow: Flow, converter: Converter
) -> Iterator[Evidence]:
    precision, blamed = converter.precision, set()

    def is_exact(name: str) -> bool:
        return name in extents and name not in measured

    def origin(name: str) -> Node:
        return flow.producer.get(name) or flow.consumers(name)[0]

    for node in flow.nodes.values():
        to_integer = node.op == "Cast" and flow.model.type_of(node.outputs[0]).dtype in _INTEGERS
        if not ((to_integer or node.op in ops.ROUNDINGS) and is_exact(node.inputs[0])):
            continue
        behind = flow.upstream(node.inputs, lambda n: reads_values(n) and is_exact(n.outputs[0]))
        chain = [name for name in behind if is_exact(name) and name not in flow.model.constants]
        # From half of the last whole number on, halves are lost, and a rounding can tip.
        large = [name for name in chain if extents[name].peak > precision.last_exact_integer / 2]
        nodes = [node.name, *(origin(name).name for name in chain)] if large else []
        if pins := frozenset(nodes).intersection(converter.lowering):
            first = min(
                large, key=lambda name: (flow.position[origin(name).name], name in flow.producer)
            )
            text = (
                f"{origin(first).op} counts up to {figure(extents[first].peak)}, where {precision} "
                f"has too few digits for the {node.op} after it"
            )
            finding = blame(origin(first), Cause.LOST_DIGITS, text, node.name, tensor=first)
            yield Evidence(pins, None if first in blamed else finding, cause=Cause.LOST_DIGITS)
            blamed.add(first)
