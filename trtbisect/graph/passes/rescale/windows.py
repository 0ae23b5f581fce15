"""From the measured range of a tensor to the exponents at which fp16 holds it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from trtbisect.core.precision import Precision
from trtbisect.core.rescaling import MAX_EXPONENT
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Node
from trtbisect.graph.passes.rescale.rules import operands, power_of

# A pinned tensor survives any input, and a rescaled one only those within its headroom.
AIMED_HEADROOM = 8
# With its typical value this far above the subnormals, a bell-shaped tensor loses a thousandth of
# its size if they are flushed to zero, which is about what rounding costs anyway.
_AIMED_FOOTROOM = 64

# An error in these operands counts only against the size of the result.
_ADDENDS = {
    **dict.fromkeys(("Add", "Sub", "Sum", "Mean", "Max", "Min", "Clip"), slice(0, None)),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "GlobalAveragePool"), slice(0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), slice(2, 3)),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization"), slice(2, 3)),
    **dict.fromkeys(("GroupNormalization", "BatchNormalization"), slice(2, 3)),
}
_DIVISORS = {"Div": 1, "Log": 0, "BatchNormalization": 4}
_MOVES = ops.LAYOUT | {"Expand", "Tile", "Abs", "Neg"}


@dataclass(frozen=True, slots=True)
class Range:
    """Magnitudes of a tensor's finite values. The least are infinite if all are zero."""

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


Ranges = Mapping[str, Range]


@dataclass(frozen=True, slots=True)
class Window:
    """Exponents from `low` to `high` will do, and those within the aims leave a margin."""

    low: int
    high: int
    low_aim: int
    high_aim: int

    @classmethod
    def of(cls, peak: float, least: float, precision: Precision, headroom: float) -> "Window":
        """For a tensor in which values from `least` to `peak` matter."""
        below = least / precision.smallest_normal
        above = precision.limit / peak if peak else math.inf
        return cls(
            -_doublings(below),
            _doublings(above / headroom),
            -_doublings(below / _AIMED_FOOTROOM),
            _doublings(above / max(headroom, AIMED_HEADROOM)),
        )

    def holds(self, exponent: int) -> bool:
        return self.low <= exponent <= self.high

    def or_as_it_is(self) -> "Window":
        """For a tensor that does no harm, and so must only not get worse."""
        return Window(
            min(self.low, 0), max(self.high, 0), min(self.low_aim, 0), max(self.high_aim, 0)
        )

    def __and__(self, other: "Window") -> "Window":
        return Window(
            max(self.low, other.low),
            min(self.high, other.high),
            max(self.low_aim, other.low_aim),
            min(self.high_aim, other.high_aim),
        )


def _doublings(ratio: float) -> int:
    bound = 2.0**MAX_EXPONENT
    return math.floor(math.log2(min(max(ratio, 1 / bound), bound)))


class Needs:
    """The least magnitude that matters in each value, which depends on what reads it.

    That is the smallest value of a divisor, the typical one of most tensors, and for an addend,
    such as an epsilon or a square in a sum, whatever matters in the result.
    """

    def __init__(self, flow: Flow, ranges: Ranges) -> None:
        self._model = flow.model
        self._producers = flow.producer
        self._ranges = ranges
        self._divisors: set[str] = set()
        self.of_value: dict[str, float] = defaultdict(lambda: math.inf)
        self.of_operand: dict[tuple[str, int], float] = {}
        for name in ranges.keys() & flow.model.graph.outputs:
            self.of_value[name] = ranges[name].typical
        # Control nodes go first, since their bodies' nodes depend on what they need.
        for node in sorted(reversed(flow.nodes.values()), key=lambda node: not node.bodies):
            for index, name in enumerate(operands(node)):
                if name in ranges and node.op not in ops.SHAPE_READERS:
                    need = self.of_operand[node.name, index] = self._need(node, index, name)
                    self.of_value[name] = min(self.of_value[name], need)

    def _need(self, node: Node, index: int, name: str) -> float:
        own, result = self._ranges[name], next(iter(node.outputs), "")
        if node.domain or result not in self._ranges:
            return own.typical
        power = power_of(node, self._model)
        factor = bool(power) or node.op in ("Mul", "Div") or node.op in _MOVES
        if (
            _DIVISORS.get(node.op) == index
            or (power or 0) < 0
            or (factor and result in self._divisors)
        ):
            self._divisors.add(name)
            return own.smallest
        if self._is_inverse(name):
            return own.smallest
        onward = self.of_value[result]
        if node.op in ("ReduceSum", "ReduceSumSquare") and own.size:
            onward *= max(self._ranges[result].size, 1) / own.size
        if node.op in _MOVES or index in range(len(node.inputs))[_ADDENDS.get(node.op, slice(0))]:
            return onward
        if power and power > 1:
            return onward ** (1 / power)
        return min(own.typical, onward) if node.op in ops.COPYING else own.typical

    def _is_inverse(self, name: str) -> bool:
        """One over a norm is least for the loudest row, which it scales as a whole."""
        node = self._producers.get(name)
        if node is None or node.domain:
            return False
        if node.op == "Div":
            return node.inputs[0] in self._model.constants
        return (power_of(node, self._model) or 0) < 0
