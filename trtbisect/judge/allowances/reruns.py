"""What near ties and random operators could have made of an engine's outputs.

An engine cannot follow the reference's choices or its noise. So the reference is run again with
its near ties tipped and with other noise. What stays the same in those reruns must be right.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trtbisect.core.arrays import Array, Arrays
from trtbisect.graph.model import Model, Node
from trtbisect.judge.allowances.near_ties import NearTies
from trtbisect.judge.tensors import JudgedTensor
from trtbisect.runtime.kernels import KernelError
from trtbisect.runtime.walk import Executor

RANDOM = "random_operators"

RERUNS = 14
"""In opposite pairs. Each pair tips a given tie with a chance of about nine in ten."""

# An engine's noise may be several times the emulator's, and has a few 16-bit steps at the least.
_NOISE_MARGIN, _LEAST_NUDGE = 6, 1 / 24
# Another draw may land this many times further out than the furthest of a few.
_NOISE_REACH = 4
_MOST_COMPARISONS = 1e8


def reruns(
    model: Model, ties: NearTies, feeds: Arrays, seed: int, noise: Mapping[str, float]
) -> Iterator[Arrays]:
    """`noise` is what the emulator saw at each decision, as a share of the bound on a near tie."""
    for number in range(RERUNS):
        try:
            yield _Nudged(model, ties, noise, number).walk(feeds, seed + 1 + number, 1e6)
        except KernelError:
            continue


class _Nudged(Executor):
    def __init__(self, model: Model, ties: NearTies, noise: Mapping[str, float], turn: int) -> None:
        super().__init__(model)
        self._ties, self._noise, self._turn = ties, noise, turn
        self._random = np.random.default_rng(turn // 2)

    def apply(self, node: Node, inputs: list[Any]) -> list[Any]:
        outputs = super().apply(node, inputs)
        if node.name not in self._ties.nodes:
            return outputs
        share = np.clip(_NOISE_MARGIN * self._noise.get(node.name, 0), _LEAST_NUDGE, 0.99)
        # The first pair moves all values together, which tips every tie with a threshold.
        size = max(np.size(value) for value in inputs[:2])
        pattern = self._random.uniform(-1, 1, size) if self._turn > 1 else np.ones(1)
        by = ((-1) ** self._turn * share * pattern).astype(np.float32)
        return super().apply(node, self._ties.nudged(node, inputs, outputs, by))


def explained(
    tensor: JudgedTensor, got: Array, wanted: Array, others: Sequence[Array], tolerance: float
) -> Array:
    """`got`, with the reference's values wherever the reruns account for the difference."""
    if any(other.shape != wanted.shape for other in others):
        return _as_a_set(got, wanted, others, tolerance, tensor.noisy)
    if got.shape != wanted.shape or not wanted.size or wanted.dtype.kind not in "biuf":
        return got
    stack, ours = np.array([wanted, *others], np.float64), got.astype(np.float64)
    low, high = stack.min(0), stack.max(0)
    if tensor.noisy and (wanted.dtype.kind != "f" or wanted.size < RERUNS):
        return wanted  # Too few values to tell what the noise can do.
    if tensor.noisy:
        reach = _NOISE_REACH * np.nanmax(high - low)
        low, high = low - reach, high + reach
    nearest = np.clip(ours, low, high)
    if tensor.selected and not tensor.noisy:
        close = tolerance * np.abs(stack).max(0) * (wanted.dtype.kind == "f")
        ends = np.where(ours - low < high - ours, low, high)
        # Where many ties meet, the reruns cannot list all that may come out.
        crowded = ((stack - low > close) & (high - stack > close)).any(0)
        nearest = np.where(crowded, ours, np.where(high - low > 2 * close, ends, nearest))
    return np.where(np.isfinite(wanted), wanted + (ours - nearest), ours).astype(got.dtype)


def _as_a_set(
    got: Array, wanted: Array, others: Sequence[Array], tolerance: float, noisy: bool
) -> Array:
    """The count varies, as that of detections does. Items that every rerun has must be there."""
    shapes = [array.shape for array in (wanted, *others)]
    if len({len(shape) for shape in (got.shape, *shapes)}) > 1:
        return got
    least, most = np.min(shapes, 0), np.max(shapes, 0)
    if np.any((got.shape < 2 * least - most) | (got.shape > 2 * most - least)):
        return got
    axis, *further = np.flatnonzero(least != most)
    if further or noisy or not wanted.size or most[axis] * math.prod(most) > _MOST_COMPARISONS:
        return wanted
    width = wanted.size // wanted.shape[axis]
    items, ours, *theirs = (
        np.moveaxis(array, axis, 0).reshape(-1, width).astype(np.float64)
        for array in (wanted, got, *others)
    )
    reach = tolerance * np.sqrt(np.mean(items**2, 0)) + 1e-30 if wanted.dtype.kind == "f" else 0.5
    for item in items:
        distances = [np.abs((side - item) / reach).max(1) for side in (ours, *theirs)]
        if all(distance.min(initial=np.inf) <= 1 for distance in distances[1:]):
            if not len(ours):
                return got
            item[:] = ours[distances[0].argmin()]
    shape = np.moveaxis(wanted, axis, 0).shape
    return np.moveaxis(items.reshape(shape), 0, axis).astype(got.dtype)
