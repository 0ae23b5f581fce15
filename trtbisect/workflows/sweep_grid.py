"""The cells of a sweep: their samples, their engines and their verdicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from trtbisect.backends.protocol import Build
from trtbisect.core.candidate import FP32, Candidate
from trtbisect.core.errors import InputError
from trtbisect.core.findings import Cause, Finding
from trtbisect.core.plan import Pins
from trtbisect.core.results import Cell
from trtbisect.core.score import Score
from trtbisect.diagnose.explain import diagnose
from trtbisect.diagnose.pattern import Observation
from trtbisect.judge.engine_judge import EngineJudge
from trtbisect.reference.cases import Case
from trtbisect.reference.shape_faults import BakedBatch
from trtbisect.samples import grid
from trtbisect.samples.flags import trtexec_shapes
from trtbisect.samples.profiles import Point, Profile
from trtbisect.samples.regroup import Row, alike_rows, batch_of, batches
from trtbisect.samples.sample import SampleSet
from trtbisect.search.bisection import Outcome
from trtbisect.search.repair import AIM
from trtbisect.verify.builds import Builds
from trtbisect.verify.engine import Unit
from trtbisect.workflows.session import Session


@dataclass(eq=False)
class Spot:
    """One batch size at one shape, with the same rows as at every other batch size."""

    batch: int
    shapes: Point
    session: Session
    cases: list[Case] = field(default_factory=list)
    probes: list[tuple[Case, Case]] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    """Why it fails even in fp32."""


@dataclass(frozen=True, eq=False)
class Engine:
    profile: str
    spots: list[Spot]
    unit: Unit


@dataclass(frozen=True)
class Measured:
    scores: Sequence[Score]
    moved: Sequence[Score] = ()
    latency: float | None = None


class Grid:
    def __init__(
        self, session: Session, sizes: Sequence[int], profiles: Sequence[str], axes: Sequence[str]
    ) -> None:
        self._session = session
        self._inputs = inputs = session.prepared.inputs
        ranges = grid.parse_profiles(profiles, sizes)
        _require_batch_axis(session, sizes)
        self.pool, groups = self._rows(sizes[0], [grid.parse_axis(text, inputs) for text in axes])
        self.spots = [self._spot(rows, size) for rows in groups for size in sizes]
        self.engines = [engine for span in ranges for engine in self._engines(span)]

    @property
    def samples(self) -> SampleSet:
        samples = [case.sample for spot in self.spots for case in spot.cases]
        return replace(self.pool, samples=samples)

    @property
    def cases(self) -> list[Case]:
        return [case for spot in self.spots for case in spot.cases]

    def _rows(
        self, least: int, axes: Sequence[tuple[list[grid.Axis], list[int]]]
    ) -> tuple[SampleSet, list[list[Row]]]:
        """Rows of every shape that the flags name, so that no corner of a profile is left out."""
        session = self._session
        resized = (
            grid.with_batch(point, least, self._inputs) for point in session.collector.points
        )
        points = list({trtexec_shapes(point): point for point in resized}.values())
        if session.options.has_samples:
            if axes:
                raise InputError(
                    "--axis is for generated inputs. Supply samples of each size instead."
                )
            pool = session.fork(points).collector.supplied(session.collector.given())
        else:
            pools = [self._generate(point) for point in points or [{}]]
            if axes:
                shapes = (grid.axis_points(pool.samples[0].shapes, axes) for pool in pools)
                swept = {trtexec_shapes(point): point for some in shapes for point in some}
                pools = list(map(self._generate, swept.values()))
            samples = [sample for pool in pools for sample in pool.samples]
            pool = replace(pools[0], samples=samples, count=len(samples))
        groups = alike_rows(pool.samples, self._inputs)
        if not groups:
            raise InputError(
                "The inputs disagree on the batch size. Give them the same number of rows."
            )
        return pool, groups

    def _generate(self, point: Point) -> SampleSet:
        fork = self._session.fork([point])
        fork.start()
        return fork.samples

    def _spot(self, rows: list[Row], size: int) -> Spot:
        session = self._session.fork()
        shapes = batch_of(rows[:1], self._inputs).shapes
        spot = Spot(size, grid.with_batch(shapes, size, self._inputs), session)
        session.collector.require_room(spot.shapes)
        try:
            session.use(replace(self.pool, samples=list(batches(rows, size, self._inputs))))
        except BakedBatch as baked:
            spot.faults = [Finding(Cause.BAKED_BATCH, str(baked), baked.node, "Reshape")]
            return spot
        spot.cases, spot.faults = list(session.reference.cases), session.fp32_faults()
        if size > 1 and not spot.faults:
            neighbours = [rows[-1 - index % max(len(rows) - 1, 1)] for index in range(size - 1)]
            moved = session.reference.run(batch_of([*neighbours, rows[0]], self._inputs))
            spot.probes = [(spot.cases[0], moved)]
        return spot

    def _engines(self, span: grid.BatchRange | None) -> Iterator[Engine]:
        if span is None:
            for spot in self.spots:
                static = Profile({}, {}, {}).completed(self._inputs, [spot.shapes])
                yield Engine(grid.STATIC, [spot], _unit(static, [spot]))
        else:
            spots = [spot for spot in self.spots if span.holds(spot.batch)]
            profile = span.profile([spot.shapes for spot in spots], self._inputs)
            yield Engine(str(span), spots, _unit(profile, spots))

    def observe(self, pins: Pins, builds: Builds | None) -> tuple[list[Observation], list[Finding]]:
        tolerance = self._session.options.tolerance
        emulated = {} if builds else {spot: self._emulate(spot, pins) for spot in self.spots}
        findings = {
            spot: spot.faults or diagnose(spot.session.planner, pins) for spot in self.spots
        }
        observations = []
        for engine in self.engines:
            measured = _on_engine(engine, pins, builds) if builds else emulated
            for spot in engine.spots:
                seen = measured.get(spot, Measured([]))
                score = Score.worst([*seen.scores, *seen.moved])
                ok = not spot.faults and score.passes(tolerance)
                origins = (f.node for f in findings[spot] if f.cause is not Cause.LOW_HEADROOM)
                cell = Cell(
                    spot.batch,
                    engine.profile,
                    ok,
                    trtexec_shapes(spot.shapes),
                    None if spot.faults else score.error,
                    str(spot.faults[0].cause) if spot.faults else score.problem,
                    None if ok else next(origins, None),
                    seen.latency,
                )
                row_shapes = trtexec_shapes(grid.with_batch(spot.shapes, 1, self._inputs))
                passing = any(item.passes(tolerance) for item in seen.scores)
                moved = any(item.problem for item in seen.moved)
                observations.append(Observation(cell, row_shapes, passing, moved))
        found = [finding for some in findings.values() for finding in some]
        if builds and any(not item.cell.ok and not item.cell.origin for item in observations):
            message = (
                "Some cells fail although the emulator sees no fault there. `trtbisect run` at "
                "their shapes, or --fix, tells whether fp32 fails too and finds the guilty nodes."
            )
            found.append(Finding(Cause.ENGINE_ONLY, message))
        return observations, found

    def _emulate(self, spot: Spot, pins: Pins) -> Measured:
        if spot.faults:
            return Measured([])
        session = spot.session
        scores = [score for _, score in session.trials.each(pins, spot.cases)]
        if not spot.probes or not Score.worst(scores).passes(session.options.tolerance):
            return Measured(scores)
        judge, threshold = (
            EngineJudge(session.prepared, spot.cases),
            AIM * session.options.tolerance,
        )
        with session.emulator.build(
            Build(FP32 if pins is None else Candidate.pinning(pins))
        ) as engine:
            moved = [
                judge.position_score(list(engine.run([c.job for c in pair])), pair, threshold)
                for pair in spot.probes
            ]
        return Measured(scores, moved)


def _require_batch_axis(session: Session, sizes: Sequence[int]) -> None:
    specs = session.prepared.inputs.values()
    if all(spec.batch_axis is None for spec in specs):
        raise InputError("The model has no batch axis to sweep. Export it with a dynamic one.")
    for spec in specs:
        if spec.fixed_batch is not None and list(sizes) != [spec.fixed_batch]:
            raise InputError(
                f"The batch size of {spec.name!r} is fixed at {spec.fixed_batch}, so other sizes "
                "cannot be swept. Export the model with a dynamic batch axis."
            )


def _unit(profile: Profile, spots: Sequence[Spot]) -> Unit:
    sound = [spot for spot in spots if not spot.faults]
    return Unit(
        [profile],
        [case for spot in sound for case in spot.cases],
        [spot.cases[0] for spot in sound],
        [probe for spot in sound for probe in spot.probes],
    )


def _on_engine(engine: Engine, pins: Pins, builds: Builds) -> dict[Spot, Measured]:
    unit, sound = engine.unit, [spot for spot in engine.spots if not spot.faults]
    if not sound:
        return {}
    tested = builds.test(pins, unit)
    if tested.outcome is Outcome.UNKNOWN and len(sound) == len(engine.spots):
        builds.baseline(pins, unit)
    if not tested.scores:
        # A check, or a build that a baked batch size broke, has one answer for the whole engine.
        failed = Score(float("inf"), problem=tested.message)
        return dict.fromkeys(sound, Measured([] if tested.outcome is Outcome.GOOD else [failed]))
    scores = dict(zip([*unit.cases, *unit.probes], tested.scores, strict=True))
    latencies = dict(zip(sound, tested.latencies, strict=False))
    return {
        spot: Measured(
            [scores[case] for case in spot.cases],
            [scores[probe] for probe in spot.probes],
            latencies.get(spot),
        )
        for spot in sound
    }
