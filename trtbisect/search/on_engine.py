"""Confirm the emulator's pins on the real thing, and bisect there for what they miss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from trtbisect.core.findings import Cause, Finding
from trtbisect.core.plan import NO_PINS, Pins
from trtbisect.diagnose.explain import explain
from trtbisect.diagnose.instrument import VANISHES, Instrument
from trtbisect.diagnose.lockstep import Lockstep
from trtbisect.reference.cases import Case
from trtbisect.reference.evidence import blame, one_per_origin
from trtbisect.search import hints
from trtbisect.search.bisection import Outcome, StopSearch, find_culprits
from trtbisect.search.planner import Planner
from trtbisect.search.repair import AIM
from trtbisect.verify.builds import Builds
from trtbisect.verify.engine import EngineOracle, Unit

# No node has this name. Any pin at all asks for a strongly typed engine instead of the plain one.
_TYPED_ONLY: Pins = frozenset({""})
# More instrumented builds than this cost more than the bisection steps that they save.
_MOST_CHUNKS = 3
_FLAKY_REPEATS = 5
_RECHECK_UP_TO = 4


@dataclass
class Solution:
    pins: Pins | None
    """None if no set passes."""
    findings: list[Finding]
    causes: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    verified_as: Pins | None = None
    """The trial that vouches for the pins. None is the fp32 baseline."""


class EngineSearch:
    def __init__(
        self, planner: Planner, builds: Builds, units: Sequence[Unit], repeats: int = 1
    ) -> None:
        self._planner = planner
        self._prepared = planner.prepared
        self._builds = builds
        self._units = list(units)
        self._repeats = repeats
        self._doubtful: Pins = NO_PINS
        self._accumulating: list[str] = []
        self._notes: list[str] = []
        self._passed: list[Pins] = []
        self.everything = frozenset(self._prepared.converter.lowering)

    def fp32_faults(self) -> list[Finding]:
        """Empty if the fp32 baseline passes."""
        for unit in self._units:
            tested = self._builds.baseline(None, unit)
            if tested.outcome is Outcome.BAD:
                if tested.score is None:
                    message = (
                        f"With every node in fp32, {tested.message}. Try it on the original model."
                    )
                    return [Finding(Cause.WRONG_IN_FP32, message)]
                problem = tested.score.problem or f"an error of {tested.score.error:.2g}"
                text = f"The fp32 engine gives {problem} on {tested.score.sample}"
                if origins := self._instrumented_origins(None, unit, most_chunks=math.inf):
                    node = self._prepared.flow.nodes[origins[0]]
                    text += f". The first wrong layer is this {node.op}"
                    return [blame(node, Cause.WRONG_IN_FP32, text)]
                text += (
                    ", but no layer is wrong once layers are marked as outputs: suspect a fusion."
                )
                return [Finding(Cause.WRONG_IN_FP32, text)]
        return []

    def solve(self) -> Solution:
        planner, oracle = self._planner, self._builds.oracle
        for unit in self._units:
            self._builds.baseline(NO_PINS, unit)
        blind = isinstance(oracle, EngineOracle) and not oracle.judge.sees_everything
        base = planner.required
        if (self._trial(NO_PINS) is Outcome.BAD or blind) and (predicted := planner.plan()):
            base = predicted.pins
        findings, causes = explain(planner, base)
        stopped = False
        try:
            found = NO_PINS if self._trial(base) is Outcome.GOOD else self._bisect(base)
        except StopSearch:
            found, stopped = self._best_so_far(), True
            base &= found
        if found is None:
            return Solution(None, findings, notes=self._notes)
        if stopped:
            self._builds.unfinished = True
            self._notes.append(
                "The search was stopped early, so these pins are verified but not minimal. "
                "After Ctrl-C or --max-builds, the same command goes on from here."
            )
        culprits = (
            [] if stopped else [self._culprit(name) for name in found - base - self._doubtful]
        )
        causes = dict.fromkeys(found - _TYPED_ONLY, Cause.ENGINE_ONLY.value) | {
            name: causes[name] for name in base
        }
        causes |= {finding.node: finding.cause.value for finding in culprits if finding.node}
        findings = one_per_origin([*findings, *culprits], self._prepared.flow)
        pins = base | found
        return Solution(pins, findings, causes, self._notes, pins if pins in self._passed else None)

    def _trial(self, pins: Pins) -> Outcome:
        try:
            for attempt in range(self._repeats):
                outcome = self._builds.outcome(pins, self._units, attempt)
                if outcome is not Outcome.GOOD:
                    return outcome
        except KeyboardInterrupt:
            raise StopSearch from None
        # Engines are large and a Jetson's disk is small.
        for larger in (other for other in self._passed if len(other) > len(pins) > 0):
            for engine in filter(None, (self._builds.engine(larger, unit) for unit in self._units)):
                engine.unlink()
        self._passed.append(pins)
        return Outcome.GOOD

    def _best_so_far(self) -> Pins:
        """The fp32 baseline has passed, if nothing else has."""
        return min(reversed(self._passed), key=len, default=self.everything)

    def _bisect(self, base: Pins) -> Pins | None:
        flow, twins_of = self._prepared.flow, self._planner.twins_of
        # Twins stand together, so that one trial can clear them all.
        names = flow.in_order(self.everything - base)
        items = sorted(names, key=lambda name: flow.position[twins_of(name)[0]])
        self._builds.expected = len(self._builds.records) + len(self._units) * (
            len(items).bit_length() + 2
        )
        chances = self._chances(base, items)
        while True:
            found = find_culprits(
                items,
                lambda chosen: self._trial(base | chosen),
                chances,
                twins_of,
                None,
                _RECHECK_UP_TO,
                slow=True,
            )
            self._doubtful = found.doubtful
            if found.stopped:
                raise StopSearch
            if found.items is None or self._confirmed(base | found.items):
                break
        if found.items is not None and not found.minimal:
            self._notes.append("Not every pin could be tried on its own, so some may be spare.")
        if found.items and not base and self._only_plain_failed():
            return _TYPED_ONLY if self._trial(_TYPED_ONLY) is Outcome.GOOD else found.items
        return found.items

    def _only_plain_failed(self) -> bool:
        """Then the cure may be strong typing itself, which any pin brings with it."""
        oracle = self._builds.oracle
        failed = (r.pins for r in self._builds.records if r.outcome != Outcome.GOOD)
        return (
            isinstance(oracle, EngineOracle) and oracle.info.typing == "strong" and not any(failed)
        )

    def _confirmed(self, pins: Pins) -> bool:
        """An engine is delivered as it was tested, but a command may have passed by luck."""
        if isinstance(self._builds.oracle, EngineOracle) or self._repeats > 1:
            return True
        try:
            if self._builds.outcome(pins, self._units, attempt=1) is not Outcome.BAD:
                return True
        except KeyboardInterrupt:
            raise StopSearch from None
        self._repeats = _FLAKY_REPEATS
        self._passed.clear()
        self._notes.append(f"The check is flaky, so each pass had to repeat {self._repeats} times.")
        return False

    def _chances(self, base: Pins, items: list[str]) -> dict[str, float]:
        planner = self._planner
        unit = next(
            (u for u in self._units if self._builds.test(base, u).outcome is not Outcome.GOOD),
            self._units[0],
        )
        try:
            lockstep = Lockstep(
                self._prepared, base, planner.absorbed, AIM * planner.tolerance, accumulate=True
            )
            lockstep.run(self.worst_case(base, unit))
            self._accumulating = [name for name in lockstep.jumps if name in lockstep.summing]
            origins = self._instrumented_origins(base, unit, _MOST_CHUNKS)
        except KeyboardInterrupt:
            raise StopSearch from None
        flow = self._prepared.flow
        # A fused kernel shows its fault at its last node, so the nodes before count too.
        before = {
            flow.producer[value].name
            for name in origins
            for value in flow.nodes[name].inputs
            if value in flow.producer
        }
        twins = {twin for name in (*base, *origins) for twin in planner.twins_of(name)}
        tiers = [
            (origins, 1.5),
            (before, 0.3),
            (self._accumulating, 0.8),
            (twins, 0.3),
            (hints.risky_nodes(flow, items), 0.8),
        ]
        open_items = set(items)
        return dict(hints.chances((open_items.intersection(n), count) for n, count in tiers))

    def worst_case(self, pins: Pins | None, unit: Unit) -> Case:
        scored = zip(unit.cases, self._builds.test(pins, unit).scores, strict=False)
        failing = (case for case, score in scored if not score.passes(self._planner.tolerance))
        return min(failing, key=lambda case: case.sample.size, default=unit.cases[0])

    def _instrumented_origins(self, pins: Pins | None, unit: Unit, most_chunks: float) -> list[str]:
        if not isinstance(self._builds.oracle, EngineOracle):
            return []
        case, absorbed = self.worst_case(pins, unit), self._planner.absorbed
        instrument = Instrument(self._prepared, self._builds, unit, case, absorbed)
        if len(instrument.chunks) > most_chunks:
            return []
        seen = instrument.measure(pins, self._planner.tolerance)
        if seen.complete and not seen.still_fails:
            self._notes.append(f"{VANISHES}, so it was found by bisection on unmarked engines.")
        return seen.origins if seen.still_fails else []

    def _culprit(self, name: str) -> Finding:
        if name in _TYPED_ONLY:
            message = (
                "The weakly typed engine fails, and the strongly typed one passes with no pin."
            )
            return Finding(Cause.ENGINE_ONLY, message)
        node, precision = self._prepared.flow.nodes[name], self._prepared.precision
        if name in self._accumulating:
            text = f"{node.op} goes wrong when its sum is accumulated in {precision}"
            return blame(node, Cause.ACCUMULATOR, text)
        judge = "the check" if not isinstance(self._builds.oracle, EngineOracle) else "the engine"
        text = (
            f"Bisection shows that {judge} fails while this {node.op} is in {precision}, although "
            "the emulator sees no fault there: suspect a fused kernel or a tactic"
        )
        return blame(node, Cause.ENGINE_ONLY, text)
