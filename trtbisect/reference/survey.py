"""The fp32 reference run, which takes the statistics of each tensor as it is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trtbisect.core.arrays import Array, Arrays, Extent, is_fp32
from trtbisect.graph import ops
from trtbisect.graph.model import Node
from trtbisect.reference.headroom import HeadroomWatch, Watched
from trtbisect.reference.nonfinite import NonFiniteWatch
from trtbisect.reference.prepared import PreparedModel
from trtbisect.runtime.ties import DECISIONS, Choices
from trtbisect.runtime.walk import Walker


@dataclass(frozen=True)
class Surveyed:
    results: Arrays
    choices: Arrays
    iterations: int


class Survey(Walker[Watched]):
    """What it learns adds up over all the samples that it runs."""

    def __init__(self, prepared: PreparedModel, headroom: float, timeout: float) -> None:
        super().__init__(prepared.analysed, timeout)
        self._prepared = prepared
        self._choices = Choices()
        self.extents: dict[str, Extent] = {}
        self.headroom = HeadroomWatch(
            prepared.flow, prepared.converter, self.kernels, headroom, prepared.accumulate
        )
        self.non_finite = NonFiniteWatch(prepared.flow)
        self.steps = 0
        self.elements = 0
        self.flops: dict[str, int] = {}
        """For each matrix node, summed over the samples."""

    def run(self, feeds: Arrays, label: str, seed: int) -> Surveyed:
        self._choices = Choices()
        self.non_finite.sample = label
        values = self.walk(feeds, seed)
        for target in self._prepared.targets:
            self.non_finite.reaches_result(target.name)
            if target.delivered:
                self.headroom.deliver(target.name, values[target.name])
        results = {name: value.array for name, value in values.items()}
        return Surveyed(results, self._choices.arrays, self.iterations)

    def wrap(self, name: str, array: Array) -> Watched:
        if not is_fp32(array):
            return Watched(array)
        constant = name in self.model.constants
        if constant:
            extent = self.extents[name] = self._prepared.constant_extent(name)
        else:
            extent = self._measure(name, array)
        return Watched(array, extent, self.headroom.seed(name, array, extent, constant))

    def unwrap(self, value: Watched) -> Any:
        return value.array

    def apply(self, node: Node, inputs: list[Any]) -> list[Any]:
        arrays = [value.array if value else None for value in inputs]
        results = self.kernels.run(node, arrays)
        outputs = [
            Watched(result, self._measure(name, result) if is_fp32(result) else None)
            for name, result in zip(node.outputs, results, strict=True)
        ]
        self.headroom.step(node, inputs, outputs)
        self.non_finite.step(node, inputs, outputs)
        if node.op in DECISIONS:
            self._choices.record(node, arrays, results, self._prepared.flow)
        self.steps += 1
        if node.op in ops.MATRIX:
            self.flops[node.name] = self.flops.get(node.name, 0) + _flops(node, arrays, results)
        return outputs

    def _measure(self, name: str, array: Array) -> Extent:
        extent = Extent.of(array)
        self.extents[name] = self.extents[name] | extent if name in self.extents else extent
        self.elements += array.size
        return extent


def _flops(node: Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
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
