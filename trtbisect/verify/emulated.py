"""A trial: a backend builds the pins, and the judge scores what it returns."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from trtbisect.backends.protocol import Backend, Build, Engine, RunFailure
from trtbisect.core.candidate import FP32, Candidate
from trtbisect.core.plan import Pins
from trtbisect.core.results import TrialRecord
from trtbisect.core.score import Score
from trtbisect.judge.judge import Judge
from trtbisect.reference.cases import Case
from trtbisect.runtime.ties import whole_results
from trtbisect.search.bisection import Outcome
from trtbisect.system.store import Stored


def score_case(
    engine: Engine, case: Case, judge: Judge, good_enough: float, guided: Score | None = None
) -> Score:
    """The engine first takes its own decisions. If that scores badly, near-ties are ruled out.

    `guided` is the result of `score_guided`, if that is already known.
    """
    score = _attempt(engine, case, judge, None)
    if case.job.choices and score.error > good_enough and not score.has_nan:
        guided = guided or score_guided(engine, case, judge)
        return min(score, guided, key=lambda candidate: candidate.error)
    return score


def score_guided(engine: Engine, case: Case, judge: Judge) -> Score:
    """With the reference's choice in place of each near miss."""
    score = _attempt(engine, case, judge, choices := case.job.choices)
    if choices and score.problem:
        # A branch that was forced on it may lead where the engine itself never goes.
        return _attempt(engine, case, judge, lambda: whole_results(choices()))
    return score


def _attempt(engine: Engine, case: Case, judge: Judge, choices: Stored | None) -> Score:
    try:
        got = next(engine.run([replace(case.job, choices=choices)]))
        score = judge.score(got, case.expected(), case.sample.batch, case.masks)
    except RunFailure as failure:
        score = Score(math.inf, problem=str(failure))
    return replace(score, sample=case.sample.label)


class Trials:
    """Scores sets of pins on a quick backend, running no case twice."""

    def __init__(self, backend: Backend, judge: Judge, tolerance: float, aim: float) -> None:
        self._backend = backend
        self._judge = judge
        self._tolerance = tolerance
        self._aim = aim
        self.scores: dict[Pins, dict[Case, Score]] = {}
        self._only_guided: set[tuple[Pins, Case]] = set()
        self._flattered: set[Case] = set()
        """Cases on which guidance has hidden a NaN."""

    def each(
        self, pins: Pins, cases: Sequence[Case], quick: bool = False
    ) -> Iterator[tuple[Case, Score]]:
        """A `quick` score may come from the guided run alone, which halves the cost of a search."""
        known = self.scores.setdefault(pins, {})
        missing = [
            case
            for case in cases
            if case not in known
            or ((pins, case) in self._only_guided and not self._may_guide(case, quick))
        ]
        pending = set(missing)
        yield from [(case, known[case]) for case in cases if case not in pending]
        if missing:
            with self._backend.build(
                Build(FP32 if pins is None else Candidate.pinning(pins))
            ) as engine:
                for case in missing:
                    known[case] = self._run(engine, pins, case, quick)
                    yield case, known[case]

    def _may_guide(self, case: Case, quick: bool) -> bool:
        return quick and case.job.choices is not None and case not in self._flattered

    def _run(self, engine: Engine, pins: Pins, case: Case, quick: bool) -> Score:
        guided = self.scores[pins][case] if (pins, case) in self._only_guided else None
        if self._may_guide(case, quick):
            guided = score_guided(engine, case, self._judge)
            if not guided.problem:
                self._only_guided.add((pins, case))
                return guided
        return self._in_full(engine, pins, case, guided)

    def _in_full(self, engine: Engine, pins: Pins, case: Case, guided: Score | None) -> Score:
        score = score_case(engine, case, self._judge, self._aim, guided)
        if (pins, case) in self._only_guided and score.has_nan:
            self._flattered.add(case)
        self._only_guided.discard((pins, case))
        return score

    def rescore(self, pins: Pins, engine: Engine, cases: Iterable[Case]) -> None:
        """On an engine that the caller made for these pins."""
        known = self.scores.setdefault(pins, {})
        for case in cases:
            known[case] = self._in_full(engine, pins, case, None)

    def records(self) -> list[TrialRecord]:
        """A trial that stopped at its first miss shows the error up to there."""
        scores = {pins: Score.worst(known.values()) for pins, known in self.scores.items()}
        return [
            TrialRecord(
                self._backend.info.name,
                len(pins),
                Outcome.GOOD if score.passes(self._tolerance) else Outcome.BAD,
                score.error,
            )
            for pins, score in scores.items()
        ]

    def score(self, pins: Pins, cases: Sequence[Case]) -> Score:
        return Score.worst(score for _, score in self.each(pins, cases))

    def missing(self, pins: Pins, cases: Sequence[Case], goal: float) -> list[Case]:
        """The cases that miss the goal, worst first."""
        scored = sorted(self.each(pins, cases), key=lambda pair: -pair[1].error)
        return [case for case, score in scored if not score.meets(goal, self._tolerance)]

    def meets(self, pins: Pins, cases: list[Case], goal: float) -> bool:
        """Stops at the first miss, and moves that case to the front for the next trial."""
        for case, score in self.each(pins, cases, quick=True):
            if not score.meets(goal, self._tolerance):
                cases.insert(0, cases.pop(cases.index(case)))
                return False
        return True
