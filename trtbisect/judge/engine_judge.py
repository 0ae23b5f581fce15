"""Judge a real engine, which shows only its outputs and follows none of the reference's choices."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trtbisect.core.arrays import Array, Arrays, Extent, relative_error
from trtbisect.core.score import Score
from trtbisect.graph import ops
from trtbisect.judge.judge import Judge, is_vocoded, rows_of
from trtbisect.judge.sound import band_spectra
from trtbisect.judge.tensors import Target
from trtbisect.reference.cases import Case
from trtbisect.reference.prepared import PreparedModel
from trtbisect.runtime.ties import regret
from trtbisect.system.store import Stored

# Near-ties may swap this share of the selected rows for others.
_SWAPPED_SHARE = 0.1
_MOST_MATCHED_ROWS = 4096
# Two frames more or less change a short utterance's total spectrum by up to 5%.
_RETIMING_ALLOWANCE = 3


class EngineJudge:
    def __init__(self, prepared: PreparedModel, cases: Sequence[Case]) -> None:
        flow = self._flow = prepared.flow
        known = {target.name: target for target in prepared.targets}
        outputs = [name for name in flow.model.graph.outputs if name in flow.producer]
        self.past_plugin = [name for name in outputs if name not in known]
        """Outputs for which the fp32 engine is the reference."""
        self._targets = [
            known.get(name) or Target(name, True, True, False, may_be_batched=True)
            for name in outputs
        ]
        self._noisy = flow.noisy
        self._judge = Judge(self._targets, prepared.precision)
        self._from_engine: dict[Case, Stored] = {}
        for case in cases:
            self._judge.learn(case.expected(), case.sample.batch, case.residues)

    @property
    def sees_everything(self) -> bool:
        """False if noise, a selection or a drifting phase could hide a fault from the outputs."""
        return not any(t.selected or t.drifting or t.name in self._noisy for t in self._targets)

    @property
    def deterministic(self) -> bool:
        return not self._noisy

    def adopt(self, case: Case, results: Stored) -> None:
        self._from_engine[case] = results
        self._judge.learn(results(), case.sample.batch, case.residues)

    def score(self, got: Arrays, case: Case, tolerance: float) -> Score:
        expected = self._from_engine.get(case, dict)() | case.expected()
        scores = [self._score(target, got, expected, case, tolerance) for target in self._targets]
        return replace(Score.worst(scores), sample=case.sample.label)

    def _score(
        self, target: Target, results: Arrays, expected: Arrays, case: Case, tolerance: float
    ) -> Score:
        name, batch = target.name, case.sample.batch
        if name not in results:
            return Score(math.inf, tensor=name, problem="a missing output")
        got = results[name]
        if name not in expected or name in self._noisy:
            # With no reference, or with other noise, only finiteness can be told.
            broken = got.dtype.kind == "f" and Extent.of(got).has_nan
            return Score(math.inf, tensor=name, problem="NaN") if broken else Score()
        wanted = expected[name]
        if got.size == wanted.size == 1:
            got = got.reshape(wanted.shape)  # Engines give scalars a shape.
        direct = self._judge.score_target(target, got, wanted, batch, case.masks)
        if direct.error <= tolerance / 5 or direct.has_nan:
            return direct
        if is_vocoded(wanted, target, batch) and (heard := _heard(target, got, wanted, batch)):
            return min(direct, heard, key=lambda score: score.error)
        if not target.selected:
            return direct
        error = self._ranking_error(name, got, wanted, expected)
        if error is None and got.ndim == wanted.ndim > 0:
            sides = rows_of(got, target, batch), rows_of(wanted, target, batch)
            rows = zip(*sides, strict=True) if len(sides[0]) == len(sides[1]) else [(got, wanted)]
            error = max(self._set_error(target, *row, tolerance) for row in rows)
        return direct if error is None or error >= direct.error else Score(error, tensor=name)

    def _ranking_error(self, name: str, got: Array, wanted: Array, known: Arrays) -> float | None:
        """For the indices of a ranking: how much worse are the scores that they point to?"""
        node = self._flow.producer[name]
        while node.op in ("Cast", "Identity") and node.inputs[0] in self._flow.producer:
            name, node = node.inputs[0], self._flow.producer[node.inputs[0]]
        ranking = node.op in ops.BY_SCORE and name == node.outputs[-1]
        if not ranking or node.inputs[0] not in known or got.shape != wanted.shape:
            return None
        return regret(node, known[node.inputs[0]], got, wanted)

    def _set_error(self, target: Target, got: Array, wanted: Array, tolerance: float) -> float:
        """Pairs each expected row with the nearest free one, and judges those pairs."""
        while got.ndim > 1 and len(got) == len(wanted) == 1:
            got, wanted = got[0], wanted[0]
        count = max(len(got), len(wanted))
        if got.shape[1:] != wanted.shape[1:] or count > _MOST_MATCHED_ROWS:
            return math.inf
        width = math.prod(got.shape[1:])
        left, right = (side.reshape(len(side), width).astype(np.float64) for side in (got, wanted))
        reach = 2 * tolerance * np.maximum(np.sqrt(np.mean(right**2, 0)), 1e-6) if len(right) else 0
        free, pairs = np.ones(len(left), bool), []
        for index, row in enumerate(right if len(left) else ()):
            distance = np.abs(left - row) / (reach if got.dtype.kind == "f" else 0.5)
            distance = np.where(free, distance.max(1, initial=0), np.inf)
            if distance[nearest := int(distance.argmin())] <= 1:
                free[nearest] = False
                pairs.append((nearest, index))
        excess = (count - len(pairs) - math.ceil(_SWAPPED_SHARE * count)) / count
        if not pairs:
            return max(excess, 0.0) if len(got) != len(wanted) else math.inf
        ours, theirs = map(list, zip(*pairs, strict=True))
        return max(excess, self._judge.score_target(target, got[ours], wanted[theirs], None).error)

    def position_score(
        self, results: Sequence[Arrays], cases: Sequence[Case], threshold: float
    ) -> Score:
        """The first row of one case is the last row of the other, among other neighbours."""
        first, second = (case.expected() for case in cases)
        for target in self._targets:
            name = target.name
            if (
                target.selected
                or target.drifting
                or name not in first
                or len(rows_of(first[name], target, cases[0].sample.batch)) < 2
            ):
                continue
            in_reference, in_engine = (
                self._judge.score_target(target, b[name][-1:], a[name][:1], None).error
                for a, b in ((first, second), results)
            )
            if in_reference < threshold / 100 and threshold < in_engine < math.inf:
                problem = f"a row changes by {in_engine:.0%} with its place or neighbours"
                return Score(math.inf, tensor=name, sample=cases[1].sample.label, problem=problem)
        return Score()


def _heard(target: Target, got: Array, wanted: Array, batch: int | None) -> Score | None:
    """A vocoder's sound by its critical bands. None if it cannot be compared."""
    sides = rows_of(got, target, batch), rows_of(wanted, target, batch)
    if len(sides[0]) != len(sides[1]) or not np.isfinite(got).all():
        return None
    bands = [
        (band_spectra(ours), band_spectra(theirs)) for ours, theirs in zip(*sides, strict=True)
    ]
    if got.shape == wanted.shape:
        return Score(max(relative_error(*pair) for pair in bands), tensor=target.name)
    if not target.selected or abs(got.size - wanted.size) > _SWAPPED_SHARE * wanted.size:
        return None
    # A duration was rounded the other way and moves all that follows, so only totals compare.
    errors = (relative_error(*(np.linalg.norm(side, axis=0) for side in pair)) for pair in bands)
    return Score(max(errors) / _RETIMING_ALLOWANCE, tensor=target.name)
