"""Tell a result that is mathematically zero from one that is small by nature."""

from collections.abc import Mapping

from trtbisect.core.arrays import Extent
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Node

# A few steps of fp32, below which the reference has no digit of its own left.
_FP32_NOISE = 1e-6
# The root of such a residue is larger, but no more than this.
_SMALL = 1e-2
_SUMS = frozenset({"Add", "Sub", "Sum", "Mean"})
_REDUCING_SUMS = frozenset({"ReduceSum", "ReduceMean", "GlobalAveragePool"})
_REDUCTIONS = _REDUCING_SUMS | {"ReduceMax", "ReduceL1", "ReduceL2"}
_KEEPS_ZERO = ops.LAYOUT | _REDUCTIONS | {"Abs", "Neg", "Relu", "Sqrt", "Mul", "Div", "Pow"}


def is_residue(name: str, flow: Flow, extents: Mapping[str, Extent]) -> bool:
    """Whether it holds only the rounding left by terms that cancel, as a centred mean does."""
    if name not in extents or extents[name].peak > _SMALL:
        return False
    while node := flow.producer.get(name):
        if _cancels(node, extents):
            return True
        data = [value for value in node.inputs if value in flow.varying and value in extents]
        if len(set(data)) != 1 or node.op not in _KEEPS_ZERO:
            break
        name = data[0]
    return False


def _cancels(node: Node, extents: Mapping[str, Extent]) -> bool:
    terms = [extents[name] for name in node.inputs if name in extents]
    if node.op in _SUMS:
        size = max((term.peak for term in terms), default=0)
    elif node.op in _REDUCING_SUMS and terms:
        size = min(-terms[0].low, terms[0].high)
    else:
        return False
    return extents[node.outputs[0]].peak <= _FP32_NOISE * size
