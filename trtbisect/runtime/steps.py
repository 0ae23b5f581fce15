"""Operators that TensorRT's parser splits into layers, computed layer by layer."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from trtbisect.core.arrays import Array
from trtbisect.core.precision import Precision
from trtbisect.core.rounding import DTYPES, is_narrow, narrow, widen
from trtbisect.graph.batch_norm import folded, is_inference
from trtbisect.graph.model import Node
from trtbisect.runtime.kernels import KernelError, Kernels

Axes = tuple[int, ...]


class Store:
    """What becomes of a value between two layers. This one keeps it in fp32."""

    def keep(self, what: str, array: Array) -> Array:
        return array

    def total(self, what: str, terms: Array, axes: Axes) -> Array:
        """The sum, with the axes kept."""
        return self.keep(what, np.asarray(terms.sum(axes, keepdims=True)))

    def running(self, what: str, terms: Array, axis: int) -> Array:
        return self.keep(what, terms.cumsum(axis))


class Rounding(Store):
    def __init__(self, precision: Precision) -> None:
        self.precision = precision

    def keep(self, what: str, array: Array) -> Array:
        return widen(narrow(np.asarray(array), self.precision))

    def running(self, what: str, terms: Array, axis: int) -> Array:
        dtype = DTYPES[self.precision]
        return widen(np.add.accumulate(terms.astype(dtype), axis, dtype))


def run_steps(kernels: Kernels, node: Node, inputs: Sequence[Any], store: Store) -> list[Any]:
    """As `kernels.run`, for an operator in STEPPED."""
    # onnxruntime is left to object to a wrong number of channels.
    if is_inference(node) and inputs[0].shape[1:2] == inputs[1].shape:
        return [_batch_norm(node, inputs, store)]
    exact = kernels.run(node, inputs)
    if node.op not in _STEPS or not exact[0].size or not inputs[0].size:
        return exact
    try:
        result = _STEPS[node.op](kernels, node, [widen(value) for value in inputs], store)
    except ValueError as error:
        raise KernelError(node, error) from error
    return [np.asarray(result, np.float32).reshape(exact[0].shape)]


def reduced_axes(node: Node, inputs: Sequence[Any]) -> Axes:
    rank = inputs[0].ndim
    if node.op.startswith("Global"):
        return tuple(range(2, rank))
    given = inputs[1] if len(inputs) > 1 and inputs[1] is not None else node.attribute("axes", [])
    if len(given) or node.attribute("noop_with_empty_axes"):
        return tuple(map(int, given))
    return tuple(range(rank))


def _reduce(kernels: Kernels, node: Node, inputs: list[Any], store: Store) -> Array:
    data, axes = inputs[0], reduced_axes(node, inputs)
    if node.op == "ReduceLogSum":
        return np.log(store.total("sum", data, axes))
    if node.op == "ReduceLogSumExp":
        return np.log(store.total("sum of exponentials", store.keep("Exp", np.exp(data)), axes))
    if node.op == "ReduceSumSquare":
        return store.total("sum of squares", store.keep("square", np.square(data)), axes)
    return _norm(data, axes, node.attribute("p", 2), store)


def _norm(data: Array, axes: Axes, power: int, store: Store) -> Array:
    what = {1: "magnitude", 2: "square"}.get(power, "power")
    total = store.total(f"sum of {what}s", store.keep(what, np.abs(data) ** power), axes)
    return total ** np.float32(1 / power)


def _normalize(kernels: Kernels, node: Node, inputs: list[Any], store: Store) -> Array:
    axes, power = (node.attribute("axis", -1),), node.attribute("p", 2)
    norm = store.keep("norm", _norm(inputs[0], axes, power, store))
    return inputs[0] / (norm + (norm == 0))


def _lp_pool(kernels: Kernels, node: Node, inputs: list[Any], store: Store) -> Array:
    power = node.attribute("p", 2)
    powers = store.keep("power", np.abs(inputs[0]) ** power)
    (total,) = kernels.run(_summing(node), [powers])
    return store.keep("sum of powers", total) ** np.float32(1 / power)


def _standardize(kernels: Kernels, node: Node, inputs: list[Any], store: Store) -> Array:
    data, axes = inputs[0], tuple(node.attribute("axes", (0, 2, 3)))
    centred = store.keep("deviation", data - store.keep("mean", data.mean(axes, keepdims=True)))
    variance = store.keep("square", np.square(centred)).mean(axes, keepdims=True)
    return centred / (store.keep("root", np.sqrt(store.keep("variance", variance))) + 1e-9)


def _cumulate(kernels: Kernels, node: Node, inputs: list[Any], store: Store) -> Array:
    axis = int(inputs[1].item())
    order = -1 if node.attribute("reverse") else 1
    terms = np.moveaxis(inputs[0], axis, 0)[::order]
    if node.attribute("exclusive"):
        terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
    return np.moveaxis(store.running("running total", terms, 0)[::order], 0, axis)


def _add_up(kernels: Kernels, node: Node, inputs: list[Any], store: Store) -> Array:
    total = functools.reduce(lambda left, right: store.keep("partial sum", left + right), inputs)
    if node.op == "Sum":
        return total
    return total * store.keep("factor", np.array(1 / len(inputs), np.float32))


def _gemm(kernels: Kernels, node: Node, inputs: list[Any], store: Store) -> Array:
    left, right, *bias = inputs
    left, right = (
        a.T if node.attribute(t) else a for a, t in ((left, "transA"), (right, "transB"))
    )
    alpha, beta = (
        store.keep(name, np.array(node.attribute(name, 1), np.float32))
        for name in ("alpha", "beta")
    )
    result = left @ right
    if alpha != 1:
        result = store.keep("scaled product", store.keep("product", result) * alpha)
    return result + sum(store.keep("scaled bias", c * beta) for c in bias if c is not None)


def _remainder(kernels: Kernels, node: Node, inputs: list[Any], store: Store) -> Array:
    dividend, divisor = inputs
    whole = np.trunc(store.keep("quotient", dividend / divisor))
    return dividend - store.keep("multiple", whole * divisor)


def _batch_norm(node: Node, inputs: Sequence[Any], store: Store) -> Array:
    data, *parameters = inputs
    keep = functools.partial(store.keep, "folded statistic")
    terms = folded(node, parameters, keep if is_narrow(parameters[0]) else np.asarray)
    factor, shift = (
        keep(term).reshape(term.shape + (1,) * (data.ndim - 1 - term.ndim)) for term in terms
    )
    result = widen(data) * factor
    result += shift
    return result


@functools.lru_cache(maxsize=1024)
def _summing(pool: Node) -> Node:
    return replace(pool, attributes={**pool.attributes, "p": helper.make_attribute("p", 1)})


_STEPS: dict[str, Callable[[Kernels, Node, list[Any], Store], Array]] = {
    **dict.fromkeys(("ReduceL2", "ReduceSumSquare", "GlobalLpPool"), _reduce),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp"), _reduce),
    **dict.fromkeys(("Sum", "Mean"), _add_up),
    "CumSum": _cumulate,
    "Gemm": _gemm,
    "LpNormalization": _normalize,
    "LpPool": _lp_pool,
    "MeanVarianceNormalization": _standardize,
    "Mod": _remainder,
}
STEPPED = frozenset({*_STEPS, "BatchNormalization"})
