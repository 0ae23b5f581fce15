"""The cost of a run, from counts, so that a budget buys the same on any machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtbisect.graph import ops
from trtbisect.graph.model import Node


@dataclass
class Work:
    steps: int = 0
    elements: int = 0
    flops: int = 0

    def add(self, node: Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.steps += 1
        self.elements += sum(getattr(output, "size", 0) for output in outputs)
        self.flops += flops(node, inputs, outputs) if node.op in ops.MATRIX else 0

    @property
    def arithmetic_seconds(self) -> float:
        """The part that grows with the inputs."""
        return 4e-9 * self.elements + 3e-11 * self.flops

    @property
    def seconds(self) -> float:
        return 5e-5 * self.steps + self.arithmetic_seconds


def flops(node: Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """Exact for MatMul, Gemm and Conv; the right order of magnitude for the rest."""
    data, result = inputs[0], next(output for output in outputs if output is not None)
    if not data.size or not result.size or not data.ndim:
        return 0
    if node.op == "Conv":
        depth = inputs[1][0].size
    elif node.op == "ConvTranspose":
        return int(2 * data.size * inputs[1][0].size)
    else:
        depth = data.shape[0 if node.attribute("transA") else -1]
    return int(2 * result.size * depth)
