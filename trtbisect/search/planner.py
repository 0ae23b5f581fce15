"""From evidence to pins, on the emulator."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from trtbisect.core.plan import NO_PINS, Pins
from trtbisect.core.progress import Progress
from trtbisect.diagnose.sensitivity import Suspect, faults_among, find_suspects, origin_among
from trtbisect.graph import ops
from trtbisect.graph.places import kinds
from trtbisect.reference.cases import Case, Reference
from trtbisect.reference.evidence import Evidence, all_pins, connected, pins_around
from trtbisect.reference.prepared import PreparedModel
from trtbisect.search.bisection import Outcome, find_culprits
from trtbisect.search.repair import AIM, FEWEST_TRIALS, Candidates, Repair, repair
from trtbisect.verify.emulated import Trials

_FOCUS_CASES = 3
_TRACED_CASES = 4
_SLOW_SECONDS = 0.3
_SEARCH_SECONDS = 30
_MOST_TRIALS = 1000
_TWIN_HEADROOM = 16
_LIGHT_SHARE = 0.001


@dataclass
class Planner:
    prepared: PreparedModel
    reference: Reference
    trials: Trials
    tolerance: float
    progress: Progress
    generated: bool

    def __post_init__(self) -> None:
        self.overflows = self.reference.overflows()
        self.suspects: list[Suspect] = []
        self._growth: dict[str, float] = defaultdict(float)

    @property
    def absorbed(self) -> set[str]:
        """Tensors whose overflow does no harm, as a mask's."""
        watch = self.reference.survey.headroom
        harmful = self.prepared.flow.downstream(
            watch.hazards, lambda node: not watch.shadowed.isdisjoint(node.outputs)
        )
        return watch.shadowed - harmful

    @cached_property
    def precautions(self) -> Pins:
        """Generated data can fall far short of real data, so one block warns its twins."""
        survey, flow, limit = (
            self.reference.survey,
            self.prepared.flow,
            self.prepared.precision.limit,
        )
        overflowing = {
            flow.producer[name].name
            for name, hazard in survey.headroom.hazards.items()
            if name in flow.producer and not hazard.from_constant
            if self.generated and survey.extents[name].peak > limit
        }
        pins: set[str] = set()
        for twin in {twin for name in overflowing for twin in self.twins_of(name)} - overflowing:
            for tensor in survey.extents.keys() & flow.nodes[twin].outputs:
                if survey.extents[tensor].peak > limit / _TWIN_HEADROOM:
                    readers = (node.name for node in flow.consumers(tensor))
                    pins |= pins_around(tensor, readers, flow, self.prepared.converter)
        return frozenset(pins)

    @property
    def _overflowing(self) -> bool:
        return any(item.effect for item in self.overflows)

    @property
    def required(self) -> Pins:
        """What overflow and headroom demand, whether or not the samples pass."""
        return all_pins(self.overflows) | self.precautions

    def plan(self, verify: Callable[[Pins], object] = lambda pins: None) -> Repair | None:
        """None if no pins help. `verify` is given each new answer, to score it in `trials`."""
        cases, required = self.reference.cases, self.required
        # Pins that are there for headroom alone need not improve on a result that passes.
        passing = self.trials.score(NO_PINS, cases).passes(self.tolerance)
        result = Repair(required, 1.0 if passing else AIM, minimal=True)
        focus: list[Case] = []
        if required and not passing and not self._overflowing:
            # Low headroom breaks nothing, so its pins must not hide what does.
            self._trace(NO_PINS, cases, self.tolerance)
        with self.progress.step("Searching for pins") as advance:

            def meets(pins: Pins, share: float) -> bool:
                if pins not in self.trials.scores:
                    advance()
                met = self.trials.meets(pins, focus, share * self.tolerance)
                verb = "meet" if met else "miss"
                self.progress.detail(
                    f"{len(pins)} pins {verb} an error of {share * self.tolerance:g}"
                )
                return met

            # The search runs on the few worst samples; the rest then check its result.
            while missed := self.trials.missing(result.pins, cases, result.share * self.tolerance):
                focus[:0] = missed[: max(self._focus_size, len(focus))]
                self._trace(result.pins, focus, AIM * self.tolerance)
                found = repair(required, self._candidates(), meets, self._affordable_trials)
                if found is None:
                    return None
                if found.pins != result.pins:
                    verify(found.pins)
                result = found
        return result

    def diagnose(self, pins: Pins) -> Pins:
        """Without a search for pins: the suspects' pins that matter to the result."""
        required = pins | all_pins(self.overflows if self._overflowing else ())
        focus = self.trials.missing(required, self.reference.cases, self.tolerance)[:_FOCUS_CASES]
        if not focus:
            return required
        self._trace(required, focus, self.tolerance / 2)
        groups = list(dict.fromkeys(map(all_pins, self.suspects)))
        best = self.trials.score(required.union(*groups), focus).error
        goal = max(self.tolerance / 2, 1.25 * best)
        if self.trials.score(required, focus).error <= goal:
            return required

        def trial(chosen: frozenset[Pins]) -> Outcome:
            score = self.trials.score(required.union(*chosen), focus)
            return Outcome.GOOD if score.error <= goal else Outcome.BAD

        found = find_culprits(
            groups, trial, dict.fromkeys(groups, 0.5), max_trials=self._max_trials
        )
        return required.union(*(groups if found.items is None else found.items))

    def evidence_for(self, pins: Pins) -> list[Evidence]:
        """One item for each fault that the pins address. A slight one has no finding."""
        groups = faults_among(self.suspects, pins)
        effects = [max(item.effect for item in group) for group in groups]
        least = (
            self.tolerance if self._overflowing else min(self.tolerance, max(effects, default=0))
        )
        return [
            Evidence(
                all_pins(group),
                origin_among(group, self.prepared.flow) if effect >= least else None,
            )
            for group, effect in zip(groups, effects, strict=True)
        ]

    def _trace(self, pins: Pins, cases: Sequence[Case], goal: float) -> None:
        with self.progress.step("Tracing the error to its origins"):
            # Tracing a case costs about ten trials.
            for _ in range(min(self._max_trials // 25, _TRACED_CASES)):
                missed = self.trials.missing(pins, cases, goal)
                if not missed:
                    return
                suspects, lockstep = find_suspects(
                    self.prepared,
                    missed[0],
                    pins,
                    self.absorbed,
                    AIM * self.tolerance,
                    self._max_trials,
                )
                self.suspects += suspects
                for name, reading in lockstep.readings.items():
                    self._growth[name] = max(self._growth[name], reading.growth)
                if not suspects:
                    return
                pins = pins.union(*map(all_pins, suspects))

    def _candidates(self) -> Candidates:
        flow = self.prepared.flow
        evidence = [item for suspect in self.suspects for item in suspect]
        by_effect = sorted(evidence, key=lambda item: item.effect)
        effects = {pin: item.effect for item in by_effect for pin in item.pins}
        ranked = sorted(
            self.prepared.converter.lowering,
            key=lambda name: (-effects.get(name, 0), -self._growth[name]),
        )
        # Of two matrix nodes that would serve, the search keeps the earlier in this list.
        flops = self.reference.survey.flops
        costly = sorted((name for name in ranked if name in flops), key=flops.__getitem__)
        cheap = [name for name in ranked if flow.nodes[name].op not in ops.MATRIX]
        suspects = all_pins(evidence)
        most_work = _LIGHT_SHARE * sum(flops.values())
        hinted = [name for name in costly if name in suspects]
        totals = itertools.accumulate(flops[name] for name in hinted)
        light = frozenset(
            name for name, total in zip(hinted, totals, strict=True) if total <= most_work
        )
        faults = list(map(all_pins, connected(evidence)))
        return Candidates(
            flow.in_order(cheap), cheap, costly, suspects, self.twins_of, light, faults
        )

    @cached_property
    def twins_of(self) -> Callable[[str], Sequence[str]]:
        """The nodes at the same place in a repeated block."""
        labels = kinds(self.prepared.flow)
        members = defaultdict(list)
        for name, label in labels.items():
            members[label].append(name)
        return lambda name: members[labels[name]]

    @property
    def _focus_size(self) -> int:
        return 1 if self.reference.seconds_per_case > _SLOW_SECONDS else _FOCUS_CASES

    @property
    def _max_trials(self) -> int:
        return max(self._affordable_trials, FEWEST_TRIALS)

    @property
    def _affordable_trials(self) -> int:
        seconds = 2 * self.reference.seconds_per_case + 2e-5 * len(self.prepared.flow.nodes)
        return min(int(_SEARCH_SECONDS / seconds), _MOST_TRIALS)
