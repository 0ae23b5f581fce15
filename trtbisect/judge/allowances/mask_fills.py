"""Mask fills: a score that is banned with -1e9 is as banned at -65504."""

import functools

import numpy as np
from onnx import numpy_helper

from trtbisect.core.arrays import Array, Extent
from trtbisect.core.precision import Precision
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.judge.tensors import JudgedTensor

NAME = "mask_fills"

# Half of -1e4, the mildest fill in common use.
_MASKED_FROM = -5000
# As when padding meets a causal mask.
_MOST_MASKS = 4
# Real values that come nearer to the fill than this could overtake it once it is clamped.
_CLEARANCE = 8


class MaskFills:
    def __init__(self, flow: Flow, precision: Precision) -> None:
        self._flow = flow
        self._limit = precision.limit
        self._fills = functools.cache(self._find_fills)

    def places(self, tensor: JudgedTensor, wanted: Array) -> Array | None:
        """Where the reference holds a fill. What only feeds a decision may saturate either way."""
        extent = Extent.of(wanted)
        masked = np.zeros((), bool)
        if not tensor.delivered and extent.peak > self._limit:
            masked = np.abs(wanted) > self._limit
        for fill in self._fills(tensor.name) if extent.low <= _MASKED_FROM else ():
            times = wanted / np.float64(fill)
            filled = np.abs(times - np.clip(np.rint(times), 1, _MOST_MASKS)) < 0.01
            if Extent.of(wanted[~filled]).peak * _CLEARANCE < min(-fill, self._limit):
                masked = masked | filled
        return masked if masked.any() else None

    def still_masked(self, got: Array, wanted: Array) -> Array:
        return got * np.sign(wanted) >= np.minimum(np.abs(wanted), self._limit) / 2

    def _find_fills(self, name: str) -> set[float]:
        flow, lows = self._flow, set()
        sources = flow.upstream([name], lambda node: node.op not in ops.MATRIX)
        for source in filter(flow.model.is_float, sources):
            node, array = flow.producer.get(source), flow.model.constants.get(source)
            if node and node.op == "ConstantOfShape" and "value" in node.attributes:
                array = numpy_helper.to_array(node.attribute("value"))
            lows.add(0.0 if array is None else Extent.of(array).low)
        return {low for low in lows if low <= _MASKED_FROM}
