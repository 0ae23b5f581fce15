"""An fp32 run that measures, for each tensor, what rescaling has to keep in range."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trtbisect.core.arrays import Array, Extent, is_fp32, smallest_magnitude
from trtbisect.graph.model import Model, Node
from trtbisect.graph.passes.rescale import Range, Ranges
from trtbisect.runtime.walk import Executor

# A median is needed only to within a factor of two.
_VALUES_FOR_A_MEDIAN = 2048
_PLACES = np.sort(np.random.default_rng(0).random(_VALUES_FOR_A_MEDIAN))


def measure_ranges(
    model: Model, samples: Iterable[tuple[Mapping[str, Array], int]], timeout: float = math.inf
) -> Ranges:
    """Of every float value and constant that the samples, as feeds and a seed, reach."""
    meter = _Meter(model, timeout)
    for feeds, seed in samples:
        meter.walk(feeds, seed)
    return meter.ranges


class _Meter(Executor):
    def __init__(self, model: Model, timeout: float) -> None:
        super().__init__(model, timeout)
        self.ranges: dict[str, Range] = {}

    def wrap(self, name: str, array: Array) -> Array:
        if name not in self.ranges or name not in self.model.constants:
            self._measure(name, array)
        return array

    def apply(self, node: Node, inputs: list[Any]) -> list[Any]:
        outputs = super().apply(node, inputs)
        for name, array in zip(node.outputs, outputs, strict=True):
            self._measure(name, array)
        return outputs

    def _measure(self, name: str, array: Any) -> None:
        if is_fp32(array):
            new = Range(
                Extent.of(array).peak, _typical(array), smallest_magnitude(array), array.size
            )
            self.ranges[name] = self.ranges[name] | new if name in self.ranges else new


def _typical(array: Array) -> float:
    flat = array.reshape(-1)
    picked = flat
    if flat.size > _VALUES_FOR_A_MEDIAN:
        # At random, since any stride could meet the same channel every time.
        picked = flat[(_PLACES * flat.size).astype(np.intp)]
    for values in (picked, flat):
        magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
        if magnitudes.size:
            return float(np.partition(magnitudes, magnitudes.size // 2)[magnitudes.size // 2])
    return math.inf
