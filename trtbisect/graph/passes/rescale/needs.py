"""The measured range of each tensor, and the least magnitude in it that matters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from trtbisect.core.precision import Precision
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Node
from trtbisect.graph.passes.rescale.rules import operands, power_of

# Values below this share of the median, or of a mean that they go into, make up a thirtieth of a
# bell-shaped tensor or its mean square. So losing all of them would stay within the tolerance.
_MINOR = 1 / 4

# An error in these operands counts only against the size of the result.
_ADDENDS = {
    **dict.fromkeys(("Add", "Sub", "Sum", "Mean", "Max", "Min", "Clip"), slice(0, None)),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), slice(2, 3)),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization"), slice(2, 3)),
    **dict.fromkeys(("GroupNormalization", "BatchNormalization"), slice(2, 3)),
}
_MEANS = ("ReduceMean", "GlobalAveragePool")
_SUMS = ("ReduceSum", "ReduceSumSquare")
_DIVISORS = {"Div": 1, "Log": 0, "BatchNormalization": 4}
_MOVES = ops.LAYOUT | {"Expand", "Tile", "Abs", "Neg"}


@dataclass(frozen=True, slots=True)
class Range:
    """Magnitudes of a tensor's finite values. The lesser two are infinite if all are zero."""

    peak: float
    typical: float
    """The median of those that are not zero, in the quietest run."""
    smallest: float
    size: int
    """The most elements that it had."""

    def __or__(self, other: "Range") -> "Range":
        # A run in which fp16 holds nothing of a tensor anyway, as when a flat frame is centred,
        # says nothing about the scale that the other runs need.
        vanished = Precision.FP16.smallest_subnormal
        typical = min(self.typical, other.typical, key=lambda t: (t == math.inf, t < vanished, t))
        smallest = min(self.smallest, other.smallest)
        return Range(max(self.peak, other.peak), typical, smallest, max(self.size, other.size))

    @property
    def bulk(self) -> float:
        """The magnitude above which nearly all of its weight lies."""
        return max(self.smallest, _MINOR * self.typical)


Ranges = Mapping[str, Range]


class Needs:
    """The least magnitude that matters in a value depends on what reads it.

    It is the smallest value of a divisor and the bulk of most tensors. For an addend, such as an
    epsilon or a square in a sum, it is whatever matters in the result.
    """

    def __init__(self, flow: Flow, ranges: Ranges) -> None:
        self._flow = flow
        self._ranges = ranges
        self._divisors: set[str] = set()
        self._values = {name: self.of_output(name) for name in flow.model.graph.outputs}
        self._operands: dict[tuple[str, int], float] = {}
        # Control nodes go first, since their bodies' nodes depend on what they need.
        for node in sorted(reversed(flow.nodes.values()), key=lambda node: not node.bodies):
            for index, name in enumerate(operands(node)):
                if name in ranges and node.op not in ops.SHAPE_READERS:
                    need = self._operands[node.name, index] = self._need(node, index, name)
                    self._values[name] = min(self.of_value(name), need)

    def of_output(self, name: str) -> float:
        return self._ranges[name].bulk if name in self._ranges else math.inf

    def of_value(self, name: str) -> float:
        return self._values.get(name, math.inf)

    def of_operand(self, node: Node, index: int) -> float:
        return self._operands.get((node.name, index), math.inf)

    def _need(self, node: Node, index: int, name: str) -> float:
        own, result = self._ranges[name], next(iter(node.outputs), "")
        if node.domain or result not in self._ranges:
            return own.bulk
        power = power_of(node, self._flow.model) or 0
        factor = power or node.op in ("Mul", "Div") or node.op in _MOVES
        if _DIVISORS.get(node.op) == index or power < 0 or (factor and result in self._divisors):
            self._divisors.add(name)
            return own.smallest
        if self._is_inverse(name):
            return own.smallest
        onward = min(self.of_value(n) for n in node.outputs)
        if node.op in _MOVES or index in range(len(node.inputs))[_ADDENDS.get(node.op, slice(0))]:
            return onward
        if node.op in _SUMS:
            onward *= _MINOR * max(self._ranges[result].size, 1) / max(own.size, 1)
        elif node.op in _MEANS:
            onward *= _MINOR
        elif power < 0.5:
            return min(own.bulk, onward) if node.op in ops.COPYING else own.bulk
        return max(own.smallest, onward ** (1 / (power or 1)))

    def _is_inverse(self, name: str) -> bool:
        """One over a norm is least for the loudest row, which it scales as a whole."""
        node, model = self._flow.producer.get(name), self._flow.model
        if node is None or node.domain:
            return False
        if node.op == "Div":
            return node.inputs[0] in model.constants
        return (power_of(node, model) or 0) < 0
