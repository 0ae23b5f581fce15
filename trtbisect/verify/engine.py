"""What a slow judge of a set of pins looks like, and the one that builds an engine."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from trtbisect.backends.protocol import Backend, Build, Engine
from trtbisect.core.arrays import Arrays
from trtbisect.core.candidate import FP32, Candidate
from trtbisect.core.files import copy_file
from trtbisect.core.plan import NO_PINS, Pins
from trtbisect.core.results import BackendInfo, Binding
from trtbisect.core.score import Score
from trtbisect.judge.engine_judge import EngineJudge
from trtbisect.reference.cases import Case
from trtbisect.samples.profiles import Profile
from trtbisect.search.bisection import Outcome
from trtbisect.search.repair import AIM
from trtbisect.system.store import save_npz
from trtbisect.verify.journal import digest

_REPEATED_CASES = 4


@dataclass(frozen=True, eq=False)
class Unit:
    """What one build is tested on."""

    profiles: Sequence[Profile]
    cases: Sequence[Case]
    timed: Sequence[Case] = ()
    probes: Sequence[tuple[Case, Case]] = ()
    """Pairs in which one row has changed places."""


@dataclass
class Tested:
    outcome: Outcome
    scores: list[Score] = field(default_factory=list)
    """One for each case of the unit, and then one for each probe."""
    latencies: list[float | None] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    varies: bool = False
    message: str = ""
    log: str = ""
    seconds: float = 0.0

    @property
    def score(self) -> Score | None:
        return Score.worst(self.scores) if self.scores else None


class Oracle(Protocol):
    info: BackendInfo
    identity: str

    def test(self, pins: Pins | None, unit: Unit, keep: Path) -> Tested:
        """An engine that passes is copied to `keep`. Raises EngineFailure if it cannot tell."""


class EngineOracle:
    def __init__(self, backend: Backend, judge: EngineJudge, tolerance: float) -> None:
        self.info = backend.info
        self.identity = digest(backend.identity, tolerance)
        self.backend = backend
        self.judge = judge
        self._tolerance = tolerance

    def test(self, pins: Pins | None, unit: Unit, keep: Path) -> Tested:
        with self.backend.build(
            Build((FP32 if pins is None else Candidate.pinning(pins)), unit.profiles)
        ) as engine:
            tested = self.examine(engine, unit, keep if pins is None else None)
            if tested.outcome is Outcome.GOOD and engine.file:
                copy_file(engine.file, keep)
            if tested.outcome is Outcome.GOOD or not pins:
                tested.latencies = [engine.latency(case.job) for case in unit.timed]
            if pins == NO_PINS and tested.outcome is Outcome.GOOD and unit.timed:
                tested.bindings = engine.bindings(unit.timed[0].job)
        return tested

    def examine(self, engine: Engine, unit: Unit, baseline: Path | None = None) -> Tested:
        """With `baseline`, results past a plugin are saved beside that path as the reference."""
        repeated = unit.cases[-_REPEATED_CASES:]
        pairs = [case for pair in unit.probes for case in pair]
        results = engine.run([case.job for case in (*unit.cases, *repeated, *pairs)])
        scores: dict[Case, Score] = {}
        varies, seen = False, dict[Case, int]()
        for index, case in enumerate((*unit.cases, *repeated)):
            got = next(results)
            if baseline and self.judge.past_plugin and case not in scores:
                save_npz(_saved(baseline, index), {n: got[n] for n in self.judge.past_plugin})
            score = self.judge.score(got, case, self._tolerance)
            scores[case] = Score.worst([scores.get(case, score), score])
            if case in repeated and self.judge.deterministic:
                fingerprint = hash(tuple(array.tobytes() for array in got.values()))
                varies |= seen.setdefault(case, fingerprint) != fingerprint
        moved = [
            self.judge.position_score([next(results), next(results)], pair, AIM * self._tolerance)
            for pair in unit.probes
        ]
        tested = Tested(Outcome.GOOD, [*scores.values(), *moved], varies=varies)
        if not Score.worst(tested.scores).passes(self._tolerance):
            tested.outcome = Outcome.BAD
        return tested

    def adopt_baseline(self, unit: Unit, baseline: Path) -> None:
        """Past a plugin, the fp32 engine is the reference."""

        def load(path: Path) -> Arrays:
            with np.load(path) as saved:
                return dict(saved)

        for index, case in enumerate(unit.cases if self.judge.past_plugin else ()):
            self.judge.adopt(case, functools.partial(load, _saved(baseline, index)))


def _saved(baseline: Path, index: int) -> Path:
    return baseline.with_suffix(f".{index}.npz")
