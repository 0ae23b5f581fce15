"""The steps that the commands share: load the model, gather samples, run the reference."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trtbisect.backends.emulate import Emulator
from trtbisect.core.errors import InputError, TrtbisectError
from trtbisect.core.files import scratch_folder
from trtbisect.core.findings import Cause, Finding
from trtbisect.core.options import Options
from trtbisect.core.plan import NO_PINS, Pins
from trtbisect.core.progress import Progress
from trtbisect.core.results import BackendInfo, InputScale, SamplesInfo
from trtbisect.diagnose.input_scale import probe_input_scale
from trtbisect.diagnose.source_map import with_sources
from trtbisect.graph.read import Reader, read_model
from trtbisect.platforms.targets import resolve_target
from trtbisect.reference.cases import Case, Reference
from trtbisect.reference.evidence import one_per_origin
from trtbisect.reference.prepared import PreparedModel
from trtbisect.samples.collect import Collector
from trtbisect.samples.flags import trtexec_shapes
from trtbisect.samples.profiles import Point, Profile, resolve_profiles
from trtbisect.samples.regroup import batch_of
from trtbisect.samples.sample import SampleSet
from trtbisect.search.planner import Planner
from trtbisect.search.repair import AIM
from trtbisect.system.store import ArrayStore
from trtbisect.verify.emulated import Trials
from trtbisect.workflows.provenance import versions
from trtbisect.workflows.sources import Source, resolve_source

_SLOW_SECONDS = 0.5


class BrokenSource(TrtbisectError):
    """A PyTorch module has a bug that makes any verdict on its precision meaningless."""

    exit_code = 1

    def __init__(self, source: Source) -> None:
        super().__init__(next(item.message for item in source.findings if not item.warning))
        self.source = source

    def results(self) -> dict[str, Any]:
        """The fields of an `Analysis` that never got under way."""
        source = self.source
        return _settings(source) | {
            "ok": False,
            "findings": source.findings,
            "notes": source.notes,
            "backend": BackendInfo("torch", emulated=False),
            "samples": SamplesInfo(0, False, 0, []),
            "unchecked": [],
        }


def _settings(source: Source) -> dict[str, Any]:
    options = source.options
    return {
        "model": Path(source.label),
        "precision": options.precision,
        "tolerance": options.tolerance,
        "headroom": options.headroom,
        "versions": versions(),
    }


@contextmanager
def open_session(
    model: object, options: Options, progress: Progress, read: Reader = read_model
) -> Iterator["Session"]:
    with ExitStack() as resources:
        scratch = resources.enter_context(scratch_folder())
        source = resolve_source(model, options, scratch, progress)
        if source.onnx is None or source.broken:
            raise BrokenSource(source)
        try:
            with progress.step("Loading the model"):
                prepared = PreparedModel.load(
                    source.onnx, options.precision, options.accumulate, read
                )
            yield Session(source, prepared, progress, ArrayStore(scratch), resources)
        except MemoryError as error:
            raise InputError("Memory ran out. Use a smaller profile or sample.") from error


class Session:
    """Nothing runs until `start` or `use`, so a command can first check the rest of its input."""

    samples: SampleSet
    reference: Reference

    def __init__(
        self,
        source: Source,
        prepared: PreparedModel,
        progress: Progress,
        store: ArrayStore,
        resources: ExitStack,
    ) -> None:
        self.source = source
        self.prepared = prepared
        self.options = options = source.options
        self.progress = progress
        self.store = store
        self.resources = resources
        self.target = resolve_target(options.jetpack, options.tensorrt)
        self.notes = [*source.notes, *prepared.notes]
        self.protected = [*source.files, *prepared.files]
        """The user's files, which no output may replace."""
        profiles, points = resolve_profiles(prepared.inputs, options.shape_bounds, options.shapes)
        self.collector = Collector(
            prepared.flow,
            prepared.analysed,
            prepared.inputs,
            prepared.half_inputs,
            profiles,
            points,
            store,
            options,
        )
        results = [target.name for target in prepared.targets]
        self.emulator = Emulator(prepared.converter, results, options.timeout, options.accumulate)

    def fork(self, points: Sequence[Point] = ()) -> "Session":
        """A fresh session on the same model, for other shapes or samples."""
        fork = Session(self.source, self.prepared, self.progress, self.store, self.resources)
        fork.collector = replace(fork.collector, profiles=(), points=points)
        return fork

    def start(self) -> None:
        if self.options.has_samples:
            self.use(self.collector.supplied(self.collector.given()))
            return
        self.use(self._generate(plain=False))
        faults = self.fp32_faults()
        if faults and all(fault.cause is Cause.NAN_IN_FP32 for fault in faults):
            # Silence and negative values were our idea. The model may never meet them.
            note = (
                f"On generated silence or negative values {faults[0].node!r} gives NaN or infinity "
                "even in fp32, so only plain noise was used. Guard it if real inputs can be so."
            )
            self.use(self._generate(plain=True))
            if not self.fp32_faults():
                self.samples = replace(self.samples, notes=(note,))

    def use(self, samples: SampleSet) -> None:
        options = self.options
        self.samples = samples
        self.reference = Reference(self.prepared, self.store, options.headroom, options.timeout)
        self.reference.add(sorted(samples.samples, key=lambda sample: sample.size), self.progress)

    def _generate(self, plain: bool) -> SampleSet:
        return self.collector.generated(plain)

    def fp32_faults(self) -> list[Finding]:
        return one_per_origin(self.reference.survey.non_finite.findings, self.prepared.flow)

    @cached_property
    def trials(self) -> Trials:
        tolerance = self.options.tolerance
        return Trials(self.emulator, self.reference.judge, tolerance, AIM * tolerance)

    @cached_property
    def planner(self) -> Planner:
        tolerance, generated = self.options.tolerance, self.samples.generated
        return Planner(
            self.prepared, self.reference, self.trials, tolerance, self.progress, generated
        )

    @cached_property
    def profiles(self) -> list[Profile]:
        """What an engine needs: the user's profiles, completed from the samples."""
        seen = [sample.shapes for sample in self.samples.samples]
        given = self.collector.profiles or [self.samples.profile or Profile({}, {}, {})]
        return [profile.completed(self.prepared.inputs, seen) for profile in given]

    def telling_case(self) -> Case:
        """The smallest case that fails with no pins, or else the smallest of all."""
        cases, tolerance = self.reference.cases, self.options.tolerance
        failing = self.trials.missing(NO_PINS, cases, tolerance)
        case = min(failing or cases, key=lambda case: case.sample.size)
        if row := self._one_row(case, self.trials.score(NO_PINS, [case]).row or 0):
            (smaller,) = row.reference.cases
            if not failing or row.trials.missing(NO_PINS, [smaller], tolerance):
                return smaller
        return case

    def input_scale(self, pins: Pins) -> InputScale | None:
        if not (ranges := self.samples.ranges):
            return None
        with self.progress.step("Probing larger inputs"):
            case = (self._one_row(self.reference.cases[0], 0) or self).reference.cases[0]
            return probe_input_scale(self.prepared, case, ranges, pins, self.options.timeout)

    def _one_row(self, case: Case, row: int) -> "Session | None":
        """A session on one row of a case, if the case is slow to run and the model allows it."""
        if (case.sample.batch or 1) == 1 or self.reference.seconds_per_case < _SLOW_SECONDS:
            return None
        fork = self.fork()
        fork.progress = Progress()
        try:
            fork.use(
                replace(
                    self.samples, samples=[batch_of([(case.sample, row)], self.prepared.inputs)]
                )
            )
        except InputError:
            return None
        return fork

    def located(self, findings: list[Finding]) -> list[Finding]:
        """With their places in the PyTorch source, and followed by its warnings."""
        return [*with_sources(findings, self.prepared.flow), *self.source.findings]

    def common_results(self) -> dict[str, Any]:
        """The fields of `Analysis` that every command fills in alike."""
        samples = self.samples
        shapes = list(dict.fromkeys(trtexec_shapes(sample.shapes) for sample in samples.samples))
        return _settings(self.source) | {
            "backend": self.emulator.info,
            "samples": SamplesInfo(samples.count, samples.generated, len(samples.samples), shapes),
            "unchecked": self.prepared.unchecked,
            "notes": list(dict.fromkeys([*self.notes, *samples.notes])),
        }
