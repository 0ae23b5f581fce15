"""What the graph does with an input, which tells what the input is."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from onnx import TensorProto

from trtbisect.core.arrays import Array
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow, reads_values, sequence_lengths
from trtbisect.graph.model import Node

MOVES = ops.LAYOUT | {"Cast", "Expand", "Concat", "Tile", "Pad"}
_KEEPS_VALUES = (MOVES | {"Where", "Clip"}) - {"Gather"}
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})


class Clues:
    def __init__(self, name: str, flow: Flow) -> None:
        self._name = name
        self._flow = flow
        self._constants = flow.model.constants
        self._same = flow.downstream([name], lambda node: node.op in _KEEPS_VALUES)
        self._readers = [node for value in sorted(self._same) for node in flow.consumers(value)]

    def _with_constant(self, *kinds: str) -> Iterator[tuple[Node, Array]]:
        for node in self._readers:
            others = [self._constants[name] for name in node.inputs if name in self._constants]
            if node.op in kinds and others and others[0].dtype.kind in "iuf":
                yield node, others[0]

    def _reached(self, through: frozenset[str]) -> list[Node]:
        values = self._flow.downstream([self._name], lambda node: node.op in through)
        return [node for value in values for node in self._flow.consumers(value)]

    @cached_property
    def lookups(self) -> list[Node]:
        return [n for n in self._readers if n.op == "Gather" and n.inputs[1] in self._same]

    @cached_property
    def choices(self) -> int | None:
        """How many values the graph can look up or tell apart."""
        counts = [int(depth.item(0)) for _, depth in self._with_constant("OneHot")]
        for node in self.lookups:
            shape = self._flow.model.type_of(node.inputs[0]).shape
            if shape and isinstance(rows := shape[node.attribute("axis", 0)], int):
                counts.append(rows)
        for _, labels in self._with_constant("Equal"):
            if labels.size > 2 and labels.min() == 0:
                counts.append(int(labels.max()) + 1)
        return min(counts, default=None)

    def thresholds(self, *comparisons: str) -> list[float]:
        """The single numbers that it is compared with, the largest first."""
        found = {other.item() for _, other in self._with_constant(*comparisons) if other.size == 1}
        return sorted(found, reverse=True)

    @property
    def made_boolean(self) -> bool:
        casts = (node for node in self._readers if node.op == "Cast")
        return any(node.attribute("to") == TensorProto.BOOL for node in casts)

    @property
    def masks(self) -> bool:
        """It is read as yes or no, or taken from one as on the way to an additive mask."""
        inverted = any(
            node.inputs[1] in self._same and (one == 1).all()
            for node, one in self._with_constant("Sub")
        )
        return inverted or self.made_boolean or self.thresholds("Equal") in ([0], [1])

    @property
    def counts(self) -> bool:
        """A recurrent layer takes it as lengths, or it is compared with 0, 1, 2 and so on."""
        flow = self._flow
        compared = [
            name
            for node in self._readers
            if node.op in ops.COMPARISONS - {"Equal"}
            for name in node.inputs
            if name not in self._same
        ]
        return any(sequence_lengths(node) in self._same for node in self._readers) or any(
            flow.producer[name].op == "Range"
            if name in flow.producer
            else _is_a_count(self._constants.get(name))
            for name in flow.upstream(compared, lambda node: node.op in MOVES)
        )

    @property
    def sets_an_angle(self) -> bool:
        """As a position or a time step does, in a rotary or sinusoidal embedding."""
        linear = MOVES | _ARITHMETIC | {"MatMul", "Einsum"}
        return any(node.op in ("Sin", "Cos") for node in self._reached(linear))

    @property
    def sets_a_pace(self) -> bool:
        """It scales a length, as a voice's speed does. Near zero, that length has no end."""
        flow = self._flow
        scaled = flow.downstream([self._name], lambda n: reads_values(n) and n.op not in ops.MATRIX)
        return any(flow.nodes[name].inputs[0] in scaled for name in flow.length_roundings)

    @property
    def filtered_as_a_wave(self) -> bool:
        """It meets a Fourier transform, or filters that run along one channel."""
        for node in self._reached(MOVES | _ARITHMETIC):
            shape = self._flow.model.type_of(node.inputs[1]).shape if node.op == "Conv" else None
            one_way = shape and shape[1] == 1 and sum(size != 1 for size in shape[2:]) == 1
            if node.op in ("STFT", "DFT") or (one_way and node.attribute("group", 1) == 1):
                return True
        return False

    def read_whole(self, width: int) -> bool:
        """A dense layer has a weight for each of its `width` values, as for an embedding."""
        return any(
            node.op in ("MatMul", "Gemm", "LayerNormalization")
            and width in (self._flow.model.type_of(node.inputs[1]).shape or ())
            for node in self._reached(MOVES | _ARITHMETIC)
        )


def _is_a_count(array: Array | None) -> bool:
    if array is None or array.size < 3:
        return False
    return np.array_equal(array.reshape(-1), np.arange(array.size))
