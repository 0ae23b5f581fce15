"""Try candidate inputs in fp32, and note what the choice of samples depends on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtbisect.core.arrays import Arrays, Extent, is_fp32
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Model, Node
from trtbisect.runtime.kernels import KernelError
from trtbisect.runtime.walk import Executor
from trtbisect.runtime.work import Work

# Past this, a Sigmoid or a Tanh is within fp16's last digit of its end.
_SQUASHED_FROM = 8
_CERTAIN = 0.999


@dataclass
class Trace:
    """One run."""

    results: Arrays = field(default_factory=dict)
    finite: bool = True
    """No NaN came out, and no infinity that the graph does not hold as a constant."""
    peaks: dict[str, float] = field(default_factory=dict)
    """The largest magnitude of each tensor that follows from the inputs."""
    nodes: set[str] = field(default_factory=set)
    work: Work = field(default_factory=Work)
    largest: int = 0
    """The bytes of the largest tensor."""
    squashed: list[float] = field(default_factory=list)
    """For each Sigmoid, Tanh and Softmax, the share of its results that is saturated."""
    spread: float | None = None
    """The deviation of the first BatchNorm's input, over the one that it recorded in training."""
    first_non_finite: str | None = None

    @property
    def saturation(self) -> float:
        return sum(self.squashed) / max(len(self.squashed), 1)


class Probe(Executor):
    def __init__(self, model: Model, flow: Flow, timeout: float) -> None:
        super().__init__(model, timeout)
        self._varying = flow.varying
        self._trace = Trace()
        self._fills = [a for a in model.constants.values() if is_fp32(a) and a.size <= 1 << 16]

    def run(self, feeds: Mapping[str, Any]) -> Trace | None:
        """None if the graph cannot take them."""
        trace = self._trace = Trace()
        try:
            trace.results = self.walk(feeds)
        except KernelError:
            return None
        extents = [Extent.of(array) for array in trace.results.values() if is_fp32(array)]
        if any(extent.has_nan for extent in extents):
            trace.finite = any(np.isnan(array).any() for array in self._fills)
        elif any(extent.has_inf for extent in extents):
            trace.finite = any(np.isinf(array).any() for array in self._fills)
        return trace

    def accepted(self, feeds: Mapping[str, Any]) -> Trace | None:
        trace = self.run(feeds)
        return trace if trace and trace.finite else None

    def apply(self, node: Node, inputs: list[Any]) -> list[Any]:
        results = super().apply(node, inputs)
        trace = self._trace
        trace.nodes.add(node.name)
        trace.work.add(node, inputs, results)
        trace.largest = max(trace.largest, getattr(results[0], "nbytes", 0))
        for name, array in zip(node.outputs, results, strict=True):
            if name in self._varying and is_fp32(array):
                extent = Extent.of(array)
                trace.peaks[name] = max(trace.peaks.get(name, 0), extent.peak)
                if extent.has_nan or extent.has_inf:
                    trace.first_non_finite = trace.first_non_finite or node.name
        if node.outputs[0] in self._varying and is_fp32(results[0]) and results[0].size:
            self._look_inside(node, inputs, results[0])
        return results

    def _look_inside(self, node: Node, inputs: Sequence[Any], result: Any) -> None:
        trace = self._trace
        if node.op in ("Sigmoid", "Tanh"):
            trace.squashed.append(float(np.mean(np.abs(inputs[0]) > _SQUASHED_FROM)))
        elif node.op == "Softmax":
            trace.squashed.append(float(result[result > _CERTAIN].sum() / (result.sum() or 1)))
        elif node.op == "BatchNormalization" and trace.spread is None and result.ndim > 2:
            variance = inputs[0].var((0, *range(2, result.ndim)))
            recorded = inputs[4] + node.attribute("epsilon", 1e-5)
            trace.spread = math.sqrt(abs(np.median(variance / recorded)))
