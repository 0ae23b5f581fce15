"""Spend builds carefully: count them, journal them, and never make one twice."""

import functools
import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trtbisect.backends.protocol import EngineFailure
from trtbisect.core.plan import Pins
from trtbisect.core.progress import Progress
from trtbisect.core.results import Binding, TrialRecord
from trtbisect.core.score import Score
from trtbisect.core.version import VERSION
from trtbisect.reference.cases import Case
from trtbisect.search.bisection import Outcome, StopSearch
from trtbisect.verify.engine import EngineOracle, Oracle, Tested, Unit
from trtbisect.verify.journal import Journal, digest

_SHOWN_LINES = 20
_LOG_CHARACTERS = 1 << 16


class Builds:
    def __init__(
        self,
        oracle: Oracle,
        journal: Journal,
        model_key: str,
        limit: int | None,
        progress: Progress,
    ) -> None:
        self.oracle = oracle
        self.journal = journal
        self.count = 0
        self.resumed = 0
        self.unfinished = False
        """The search was cut short, so the journal is still needed."""
        self.expected: int | None = None
        """How many builds the whole run is likely to take."""
        self.records: list[TrialRecord] = []
        self.results: dict[str, Tested] = {}
        self._model_key = model_key
        self._limit = limit
        self._progress = progress
        self._seconds = 0.0
        self._case_key = functools.cache(_case_key)

    def key(self, pins: Pins | None, unit: Unit, *more: object) -> str:
        cases = [self._case_key(case) for case in unit.cases]
        what = (pins if pins is None else sorted(pins), unit.profiles, cases, more)
        return digest(VERSION, self._model_key, self.oracle.identity, what)

    def spend(self, key: str, title: str, work: Callable[[], Any]) -> Any:
        """The JSON that `work` returns, from the journal if it is there."""
        if (entry := self.journal.read(key)) is not None:
            self.resumed += 1
            return entry
        if self._limit is not None and self.count >= self._limit:
            raise StopSearch
        self.count += 1
        started = time.monotonic()
        with self._progress.step(f"Build {self.count}: {title}{self._outlook()}"):
            entry = work()
        self._seconds += time.monotonic() - started
        self.journal.write(key, entry)
        return entry

    def test(self, pins: Pins | None, unit: Unit, attempt: int = 0) -> Tested:
        key = self.key(pins, unit, attempt)
        if key not in self.results:
            title = "fp32" if pins is None else f"{len(pins)} pins"
            work = functools.partial(self._attempt, pins, unit, self.journal.path(key, ".engine"))
            tested = self.results[key] = _from_entry(self.spend(key, title, work))
            self._record(pins, tested, title)
        return self.results[key]

    def baseline(self, pins: Pins | None, unit: Unit) -> Tested:
        """A trial that must be able to tell. Raises EngineFailure otherwise."""
        tested, key = self.test(pins, unit), self.key(pins, unit, 0)
        if tested.outcome is Outcome.UNKNOWN:
            self.journal.path(key, ".json").unlink(
                missing_ok=True
            )  # The user will mend the cause and retry.
            which = "fp32" if pins is None else "pinned" if pins else "plain"
            raise EngineFailure(f"The {which} baseline failed: {tested.message}", tested.log)
        if pins is None and isinstance(self.oracle, EngineOracle):
            self.oracle.adopt_baseline(unit, self.journal.path(key, ".engine"))
        return tested

    def outcome(self, pins: Pins, units: Sequence[Unit], attempt: int = 0) -> Outcome:
        """Good only if it is on every unit."""
        outcomes = (self.test(pins, unit, attempt).outcome for unit in units)
        return next((outcome for outcome in outcomes if outcome is not Outcome.GOOD), Outcome.GOOD)

    def score(self, pins: Pins | None, units: Sequence[Unit]) -> Score | None:
        scores = [score for unit in units for score in self.test(pins, unit).scores]
        return Score.worst(scores) if scores else None

    def engine(self, pins: Pins | None, unit: Unit) -> Path | None:
        path = self.journal.path(self.key(pins, unit, 0), ".engine")
        return path if path.exists() else None

    def _attempt(self, pins: Pins | None, unit: Unit, keep: Path) -> dict[str, Any]:
        started = time.monotonic()
        try:
            tested = self.oracle.test(pins, unit, keep)
        except EngineFailure as failure:
            tested = Tested(Outcome.UNKNOWN, message=str(failure), log=failure.log)
        tested.seconds, tested.log = time.monotonic() - started, tested.log[-_LOG_CHARACTERS:]
        return asdict(tested)

    def _record(self, pins: Pins | None, tested: Tested, title: str) -> None:
        error = tested.score.error if tested.score else None
        count = None if pins is None else len(pins)
        name = self.oracle.info.name
        self.records.append(TrialRecord(name, count, tested.outcome, error, tested.seconds))
        unknown = tested.outcome is Outcome.UNKNOWN
        verdict = f"cannot tell, {tested.message}" if unknown else tested.outcome
        line = f"Trial {len(self.records)}, {title}: {verdict} ({tested.seconds:.0f} s)"
        self._progress.status(line + self._outlook())
        for logged in tested.log.splitlines()[-_SHOWN_LINES:]:
            self._progress.detail(f"  {logged}")

    def _outlook(self) -> str:
        if not self.expected or not self._seconds:
            return ""
        left = max(self.expected - self.count - self.resumed, 1)
        return f"; about {left} more, {left * self._seconds / self.count / 60:.1f} min left"


def _case_key(case: Case) -> str:
    state = hashlib.sha256(ascii(case.sample.shapes).encode())
    for array in case.sample.load().values():
        state.update(array.tobytes())
    return state.hexdigest()


def _from_entry(entry: dict[str, Any]) -> Tested:
    return replace(
        Tested(**entry),
        outcome=Outcome(entry["outcome"]),
        scores=[Score(**item) for item in entry["scores"]],
        bindings=[Binding(**item | {"shape": tuple(item["shape"])}) for item in entry["bindings"]],
    )
