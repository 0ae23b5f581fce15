"""The statistics of a tensor's slices, and the scale that each is judged on.

Arrays here have their batch rows along axis 0. A NaN in the reference is a hole: it is not judged.
"""

import math
from dataclasses import dataclass, fields

import numpy as np

from trtbisect.core.arrays import Array

ENOUGH_VALUES = 8
"""Fewer can lie close together by chance, so their spread says nothing."""

# Slices this many times apart in size hold different things, such as scores and coordinates,
# unless so few values lie below the gap that they may be near zero by chance.
_GAP, _CHANCE_VALUES = 8, 3
# Every slice gets its neighbours' rounding noise, so none is judged on less of their spread.
_LEAST_SPREAD = 1 / 4
# Similar samples leave each of many columns nearly constant, and the signal lies across them.
# An error of 2% of their size, which sound models reach, then stays within a slice's limit.
_LEAST_SIZE = 1 / 16
# A twentieth of an fp16 step. What varies less than this is a constant.
_FLAT = 5e-5


def along(array: Array, axis: int) -> Array:
    """As rows, what comes before the axis, the axis, and the rest. Axis 0 gives whole rows."""
    before, size = math.prod(array.shape[1:axis]), array.shape[axis] if axis else 1
    return array.reshape(len(array), before, size, -1)


def sums_of_squares(array: Array) -> Array:
    """For each slice of an array that `along` has shaped."""
    return np.einsum("rasb,rasb->rs", array, array).astype(np.float64)


def _counts(flags: Array) -> Array:
    return flags.view(np.uint8).sum((1, 3), np.uint32).astype(np.int64)


@dataclass(frozen=True)
class Slices:
    """Each field is rows by slices."""

    count: Array
    filled: Array
    """How many of the values are not zero."""
    mean: Array
    variance: Array

    @classmethod
    def of(cls, values: Array, valid: Array | None, axis: int) -> "Slices":
        """`values` are zero where they are not `valid`."""
        values = along(values, axis)
        total = values.sum((1, 3), np.float64)
        count = np.full(total.shape, values.shape[1] * values.shape[3])
        if valid is not None:
            count = _counts(valid := along(valid, axis))
        mean = total / np.maximum(count, 1)
        centred = values - mean.astype(values.dtype)[:, None, :, None]
        if valid is not None:
            centred *= valid
        flags = values != 0
        filled = count if np.count_nonzero(flags) == count.sum() else _counts(flags)
        return cls(count, filled, mean, sums_of_squares(centred) / np.maximum(count, 1))

    @classmethod
    def stacked(cls, parts: "list[Slices]") -> "Slices":
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def pooled(self) -> "Slices":
        """All rows as one."""
        count = self.count.sum(0, keepdims=True)
        weights = self.count / np.maximum(count, 1)
        mean = np.sum(weights * self.mean, 0, keepdims=True)
        variance = np.sum(weights * (self.variance + (self.mean - mean) ** 2), 0, keepdims=True)
        return Slices(count, self.filled.sum(0, keepdims=True), mean, variance)

    @property
    def size(self) -> Array:
        return np.sqrt(self.mean**2 + self.variance)

    @property
    def spread(self) -> Array:
        return np.sqrt(self.variance)


class Peers:
    """Slices in groups of like size. A slice borrows scale from its own group alone."""

    def __init__(self, slices: Slices, same_row: bool = True) -> None:
        """Only slices of the `same_row` carry a signal across them."""
        size, spread = slices.size.ravel(), slices.spread.ravel()
        order = np.argsort(size)[np.count_nonzero(size == 0) :]
        ranked, filled = size[order], np.cumsum(slices.filled.ravel()[order])
        starts = [0]
        for gap in np.flatnonzero(ranked[1:] > _GAP * ranked[:-1]):
            if filled[gap] - (filled[starts[-1] - 1] if starts[-1] else 0) > _CHANCE_VALUES:
                starts.append(int(gap) + 1)
        self._bounds = ranked[starts[1:]] / 2
        sizes, floors = [], []
        for members in np.split(order, starts[1:]) if order.size else ():
            sizes.append(size[members[len(members) // 2]])
            floor = _LEAST_SPREAD * np.median(spread[members])
            if same_row and len(members) >= ENOUGH_VALUES * len(slices.mean):
                across = _LEAST_SPREAD * np.std(slices.mean.ravel()[members])
                floor = max(floor, min(across, _LEAST_SIZE * sizes[-1]))
            floors.append(floor)
        # Where the reference is all zeros, errors are absolute.
        self.sizes, self._floors = np.array(sizes or [1.0]), np.array(floors or [1.0])

    def group_of(self, size: Array) -> Array:
        """A slice of zeros belongs with the largest, since it may be one of them that is dead."""
        return np.where(size > 0, np.searchsorted(self._bounds, size), len(self._bounds))

    def scale(self, slices: Slices) -> Array:
        size, spread = slices.size, slices.spread
        group = self.group_of(size)
        varies = (slices.filled >= ENOUGH_VALUES) & (spread > _FLAT * size)
        own = np.maximum(spread, self._floors[group])
        return np.where(varies, own, np.maximum(size, self.sizes[group]))
