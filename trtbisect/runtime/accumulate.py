"""Sums that keep their running total in 16 bits, as some GPU kernels do."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trtbisect.core.arrays import Array
from trtbisect.core.precision import Precision
from trtbisect.core.rounding import widen
from trtbisect.graph.model import Node
from trtbisect.runtime.kernels import Kernels
from trtbisect.runtime.steps import Axes, Rounding, Store, reduced_axes, run_steps

# A tensor core adds 16 products to the total at a time.
_BLOCK = 16
_MOST_BLOCKS = 64
_MEANS = frozenset({"ReduceMean", "GlobalAveragePool"})
_SUMS = _MEANS | {"ReduceSum", "ReduceL1", "AveragePool"}
_SUMMING_STEPS = frozenset(
    {"ReduceSumSquare", "ReduceL2", "ReduceLogSum", "LpNormalization", "GlobalLpPool", "CumSum"}
)
PRODUCTS = frozenset({"MatMul", "Gemm", "Conv"})
ACCUMULATING = _SUMS | _SUMMING_STEPS | PRODUCTS


class _Accumulating(Rounding):
    def total(self, what: str, terms: Array, axes: Axes) -> Array:
        moved = np.moveaxis(terms, axes, range(-len(axes), 0))
        rows = moved.reshape(*moved.shape[: terms.ndim - len(axes)], -1)
        return np.expand_dims(self.running(what, rows, -1)[..., -1], axes)


def run_accumulating(
    kernels: Kernels, node: Node, inputs: Sequence[Any], precision: Precision
) -> list[Any]:
    """As `kernels.run`. Operators that do not sum, and grouped convolutions, are unaffected."""
    store = _Accumulating(precision)
    if node.op in _SUMMING_STEPS:
        return run_steps(kernels, node, inputs, store)
    if node.op in PRODUCTS:
        return run_in_blocks(kernels, node, inputs, store)
    exact = kernels.run(node, inputs)
    if node.op not in _SUMS or not exact[0].size or not inputs[0].size:
        return exact
    data = widen(inputs[0])
    if node.op == "AveragePool":
        return [_pool(kernels, node, data, exact[0].shape, store)]
    terms = np.abs(data) if node.op == "ReduceL1" else data
    total = store.total("total", terms, reduced_axes(node, inputs)).reshape(exact[0].shape)
    return [np.asarray(total / np.float32(data.size // total.size if node.op in _MEANS else 1))]


def run_in_blocks(kernels: Kernels, node: Node, inputs: Sequence[Any], store: Store) -> list[Any]:
    """A matrix product, a few terms at a time."""
    exact = kernels.run(node, inputs)
    if node.attribute("group", 1) != 1:
        return exact
    total = np.zeros_like(exact[0])
    for block in _blocks(node, list(map(widen, inputs))):
        total = store.keep("running total", np.asarray(total + kernels.run(node, block)[0]))
    return [total]


def _blocks(node: Node, inputs: list[Any]) -> Iterator[list[Any]]:
    left, right, *bias = inputs
    if node.op == "Conv":
        axes = (1, 1)
    elif node.op == "Gemm":
        axes = (0 if node.attribute("transA") else 1, 1 if node.attribute("transB") else 0)
    else:
        axes = (-1, max(right.ndim - 2, 0))
    depth = left.shape[axes[0]]
    count = min(max(depth // _BLOCK, 1), _MOST_BLOCKS)
    for part in np.array_split(np.arange(depth), count):
        yield [left.take(part, axes[0]), right.take(part, axes[1]), *bias]
        bias = [None if term is None else np.zeros_like(term) for term in bias]


def _pool(kernels: Kernels, node: Node, data: Array, shape: Sequence[int], store: Store) -> Array:
    ones = np.ones((1, 1, *data.shape[2:]), np.float32)
    axes = tuple(range(data.ndim, 2 * data.ndim - 2))
    # Pooling ones shows each window's divisor, however the padding is counted.
    share = kernels.run(node, [ones])[0] / np.maximum(_windows(node, ones, shape).sum(axes), 1)
    return store.total("total", _windows(node, data, shape), axes).reshape(shape) * share


def _windows(node: Node, data: Array, shape: Sequence[int]) -> Array:
    """A view with the axes of the output, and then those of the kernel."""
    kernel = node.attribute("kernel_shape")
    strides, dilations = (node.attribute(n, [1] * len(kernel)) for n in ("strides", "dilations"))
    starts = node.attribute("pads", [0] * len(kernel))
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    pads, mode = [(0, 0), (0, 0)], node.attribute("auto_pad")
    for axis, stride in enumerate(strides):
        lacking = max((shape[2 + axis] - 1) * stride + reach[axis] - data.shape[2 + axis], 0)
        halves = {b"SAME_UPPER": lacking // 2, b"SAME_LOWER": math.ceil(lacking / 2)}
        pads.append((halves.get(mode, starts[axis]), lacking))
    view = sliding_window_view(np.pad(data, pads), reach, tuple(range(2, data.ndim)))
    places = (slice(0, size * step, step) for size, step in zip(shape[2:], strides, strict=True))
    index: Any = (..., *places, *(slice(None, None, gap) for gap in dilations))
    return view[index]
