"""Estimate the memory that a run needs, without running it."""

import math

from onnx import helper

from trtbisect.graph.model import Model, ValueType


def peak_activation_bytes(model: Model) -> int:
    """The most that is alive at once. Axes whose size is open count as 1."""
    sizes = {
        name: _bytes(kind) for name, kind in model.types.items() if name not in model.constants
    }
    alive = peak = sum(sizes.get(name, 0) for name in model.graph.inputs)
    for node, dead in zip(model.graph.nodes, model.graph.last_uses, strict=True):
        alive += sum(sizes.get(name, 0) for name in node.outputs)
        peak = max(peak, alive)
        alive -= sum(sizes.get(name, 0) for name in dead)
    return peak


def _bytes(kind: ValueType) -> int:
    if not kind.dtype or kind.shape is None:
        return 0
    count = math.prod(size for size in kind.shape if isinstance(size, int))
    return count * helper.tensor_dtype_to_np_dtype(kind.dtype).itemsize
