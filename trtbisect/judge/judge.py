"""Does a candidate's result pass? The rules are in docs/verdicts.md."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from trtbisect.core.arrays import Array, Arrays, Extent, chunks, shape_text, sum_of_squares
from trtbisect.core.precision import Precision
from trtbisect.core.score import Score
from trtbisect.judge.sound import is_signal, is_waveform, magnitude_spectra
from trtbisect.judge.tensors import Target

_UNIT_SLACK = 1e-6


@dataclass
class _Scale:
    squares: float = 0.0
    rows: int = 0


class Judge:
    def __init__(self, targets: Sequence[Target], precision: Precision) -> None:
        self.targets = targets
        self._precision = precision
        self._scales = {target.name: _Scale() for target in targets}

    def learn(self, reference: Arrays, batch: int | None, residues: Collection[str] = ()) -> None:
        """Take in one sample's reference, to find each target's own scale. A residue has none."""
        for target in self.targets:
            array = None if target.name in residues else reference.get(target.name)
            if array is not None and array.dtype.kind == "f" and array.size:
                for row in rows_of(array, target, batch):
                    self._scales[target.name].squares += _finite_squares(row)
                    self._scales[target.name].rows += 1

    def floor(self, target: Target) -> float:
        """The least norm that an error is measured against."""
        scale = self._scales[target.name]
        if target.probability or not scale.squares:
            return 1.0
        return min(math.sqrt(scale.squares / scale.rows), 1.0)

    def score(
        self, got: Arrays, reference: Arrays, batch: int | None, masks: Sequence[Array] = ()
    ) -> Score:
        """Over the targets that `got` has. `masks` mark the tokens that are not padding."""
        return Score.worst(
            self.score_target(target, got[target.name], reference[target.name], batch, masks)
            for target in self.targets
            if target.name in got
        )

    def score_target(
        self,
        target: Target,
        got: Array,
        expected: Array,
        batch: int | None,
        masks: Sequence[Array] = (),
    ) -> Score:
        if got.shape != expected.shape:
            problem = f"shape {shape_text(got.shape)} instead of {shape_text(expected.shape)}"
            return Score(math.inf, tensor=target.name, problem=problem)
        if not expected.size:
            return Score()
        rows = list(zip(rows_of(got, target, batch), rows_of(expected, target, batch), strict=True))
        if expected.dtype.kind != "f":
            scores = [Score(self._discrete_error(*row)) for row in rows]
        else:
            scores = [self._float_score(target, *row) for row in rows]
            for mask in masks if target.delivered else ():
                if mask.shape == expected.shape[:2] and len(mask) == len(rows):
                    scores = list(map(partial(self._with_tokens, target), scores, rows, mask))
        return Score.worst(
            replace(score, tensor=target.name, row=index if len(rows) > 1 else None)
            for index, score in enumerate(scores)
        )

    def _with_tokens(
        self, target: Target, score: Score, row: tuple[Array, Array], real: Array
    ) -> Score:
        """Much padding would drown an error in the few real tokens, so they are a pool too."""
        if score.problem or real.all() or not real.any():
            return score
        alone = self._float_score(target, *(side[:, real] for side in row))
        return replace(score, pool_error=max(score.pool_error, alone.row_error))

    def _discrete_error(self, got: Array, expected: Array) -> float:
        if expected.dtype.kind not in "iu":
            return float(np.mean(got != expected))
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        # These are positions or ids, for which a near miss is as wrong as any other.
        lost = (got != expected) & (np.abs(expected) > Precision.FP16.last_exact_integer)
        return max(_error(got, expected, 1.0), float(np.mean(lost)))

    def _float_score(self, target: Target, got: Array, expected: Array) -> Score:
        extent, wanted = Extent.of(got), Extent.of(expected)
        masked = not target.delivered and wanted.low < -self._precision.limit / 4
        if masked or wanted.has_nan or wanted.has_inf:
            # Masked scores only have to stay out of the running.
            cutoff = -self._precision.limit / 4 if masked else -math.inf
            agreed = np.isnan(expected) | (got == expected) | (np.maximum(got, expected) < cutoff)
            agreed &= ~(np.abs(expected) < abs(cutoff))
            got, expected = np.where(agreed, 0, got), np.where(agreed, 0, expected)
            extent = Extent.of(got) | Extent.of(expected)
        if extent.has_nan or extent.has_inf:
            return Score(math.inf, problem="NaN" if extent.has_nan else "infinity")
        floor = self.floor(target)
        if target.ranked_along is not None and expected.ndim:
            centre = expected.mean(target.ranked_along, keepdims=True)
            if expected.shape[target.ranked_along] > 1:
                return Score(_error(got - centre, expected - centre, floor))
        if target.noisy and target.delivered and is_waveform(expected):
            spectra = magnitude_spectra(got), magnitude_spectra(expected)
            return Score(min(_error(got, expected, floor), _error(*spectra, floor)))
        pools = _pools(expected) if target.delivered or target.probability else ()
        return Score(
            _error(got, expected, floor),
            max((_error(got[pool], expected[pool], floor) for pool in pools), default=0.0),
        )


def rows_of(array: Array, target: Target, batch: int | None) -> list[Array]:
    """Each row keeps the batch axis, so that axes are numbered as in the graph."""
    if (
        target.may_be_batched
        and array.ndim
        and array.shape[0] == batch
        and target.ranked_along != 0
    ):
        return [array[index : index + 1] for index in range(len(array))]
    return [array]


def is_vocoded(array: Array, target: Target, batch: int | None) -> bool:
    """Sound made from an oscillator, whose phase nobody can hear."""
    return target.drifting and all(map(is_signal, rows_of(array, target, batch)))


def _finite_squares(array: Array) -> float:
    with np.errstate(all="ignore"):
        total = sum(sum_of_squares(part) for (part,) in chunks(array))
        return total if math.isfinite(total) else sum_of_squares(array[np.isfinite(array)])


def _error(got: Array, expected: Array, floor: float) -> float:
    with np.errstate(all="ignore"):
        parts = chunks(got, expected)
        error = sum(sum_of_squares(np.subtract(*pair, dtype=np.float64)) for pair in parts)
    return math.sqrt(error) / max(math.sqrt(_finite_squares(expected)), floor)


def _pools(expected: Array) -> Iterator[tuple[slice | Array, ...]]:
    """For each axis, an index of the slices that lie wholly in 0..1, unless that is all or none."""
    inside = (expected >= -_UNIT_SLACK) & (expected <= 1 + _UNIT_SLACK)
    if inside.all() or not inside.any():
        return
    for axis, size in enumerate(expected.shape):
        others = tuple(other for other in range(expected.ndim) if other != axis)
        if size > 1 and (whole := np.asarray(inside.all(others))).any():
            yield (*[slice(None)] * axis, whole)
