"""Find the pins, on the emulator or on a real bench, and stage the files that deliver them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trtbisect.backends.commands import delivery
from trtbisect.core.candidate import Candidate
from trtbisect.core.errors import BackendError
from trtbisect.core.files import copy_file
from trtbisect.core.findings import Cause, Finding, figure
from trtbisect.core.plan import NO_PINS, Pins
from trtbisect.core.results import Binding, Verdict
from trtbisect.core.rounding import PRECISIONS
from trtbisect.core.score import Score
from trtbisect.diagnose.explain import diagnose, explain
from trtbisect.graph.infer import checker_complaint
from trtbisect.graph.model import Model
from trtbisect.graph.places import make_plan
from trtbisect.graph.read import read_model
from trtbisect.graph.write import write_model
from trtbisect.reference.prepared import typed
from trtbisect.report.text import error_text, place_text
from trtbisect.search.on_engine import EngineSearch
from trtbisect.search.repair import AIM
from trtbisect.verify.builds import Builds
from trtbisect.verify.engine import Unit
from trtbisect.workflows.bench import Bench
from trtbisect.workflows.out_folder import ENGINE, EXPORTED, MIXED, PLAN, OutFolder
from trtbisect.workflows.session import Session


@dataclass
class Repaired:
    verdict: Verdict
    findings: list[Finding]
    before: Score | None = None
    after: Score | None = None
    pins: Pins = NO_PINS
    causes: Mapping[str, str] = field(default_factory=dict)
    latency_ms: dict[str, float] = field(default_factory=dict)
    bindings: list[Binding] = field(default_factory=list)
    files: dict[str, Path] = field(default_factory=dict)
    instruction: str | None = None
    next_command: str | None = None

    @property
    def ok(self) -> bool:
        return self.verdict in (Verdict.CLEAN, Verdict.FIXED)


class Repairer:
    def __init__(
        self, session: Session, bench: Bench, folder: OutFolder, units: Sequence[Unit]
    ) -> None:
        self._session = session
        self._prepared = session.prepared
        self._tolerance = session.options.tolerance
        self._bench = bench
        self._folder = folder
        self._units = units

    def repair(self, engine: Path | None = None) -> Repaired:
        """`engine` is where the delivered command is to save its engine."""
        if faults := self._session.fp32_faults():
            return Repaired(Verdict.NOT_PRECISION, faults)
        builds = self._bench.builds
        result = self._on_bench(builds) if builds else self._on_emulator()
        if result.ok:
            self._deliver(result, engine or self._folder.path / "rebuilt.engine")
        else:
            self._folder.discard()
        return result

    def _on_emulator(self) -> Repaired:
        session, cases = self._session, self._session.reference.cases
        planner, trials = session.planner, session.trials
        if planner.required:
            title = f"Emulating plain {self._prepared.precision}"
            with session.progress.step(title, len(cases)) as advance:
                for _ in trials.each(NO_PINS, cases):
                    advance()
        # An answer usually holds, so its trial on all samples is run on the written file at once.
        self._write_and_verify(planner.required)
        before = trials.score(NO_PINS, cases)
        repair = planner.plan(self._write_and_verify)
        if repair is None:
            best = trials.score(frozenset(self._prepared.converter.lowering), cases)
            return self._unresolved("Even with every node pinned", best, before)
        findings, causes = explain(planner, repair.pins)
        after = trials.score(repair.pins, cases)
        aim = AIM * self._tolerance
        if not after.passes(self._tolerance):
            return self._unresolved("When the written file is run", after, before)
        if not before.passes(self._tolerance) and after.row_error > aim:
            session.notes.append(
                f"The error is within the tolerance, but above the aim of {figure(aim)}, "
                "which only costly pins would reach."
            )
        if not repair.minimal:
            session.notes.append("The search stopped at a good set of pins; some may be spare.")
        verdict = Verdict.FIXED if repair.pins else Verdict.CLEAN
        return Repaired(verdict, findings, before, after, repair.pins, causes)

    def _on_bench(self, builds: Builds) -> Repaired:
        search = EngineSearch(
            self._session.planner, builds, self._units, self._session.options.repeat
        )
        if faults := search.fp32_faults():
            return Repaired(Verdict.NOT_PRECISION, faults)
        solution = search.solve()
        self._session.notes += solution.notes
        before = builds.score(NO_PINS, self._units)
        if solution.pins is None:
            message = "Even with every node pinned it fails, although the fp32 baseline passes."
            findings = [*solution.findings, Finding(Cause.UNEXPLAINED, message)]
            return Repaired(Verdict.UNRESOLVED, findings, before)
        pins, verified = solution.pins, solution.verified_as
        self._write(pins, solution.causes)
        self._warn_of_luck(pins, builds)
        unit = self._units[-1]
        if len(self._units) == 1 and (engine := builds.engine(verified, unit)):
            copy_file(engine, self._folder.staging / ENGINE)
        tested = {"fp32": None, "plain": NO_PINS} | ({"mixed": verified} if pins else {})
        latencies = {name: builds.test(key, unit).latencies for name, key in tested.items()}
        return Repaired(
            Verdict.FIXED if pins else Verdict.CLEAN,
            solution.findings,
            before,
            builds.score(verified, self._units),
            pins,
            solution.causes,
            {name: last for name, times in latencies.items() if times and (last := times[-1])},
            [] if pins else builds.test(NO_PINS, unit).bindings,
        )

    def _warn_of_luck(self, pins: Pins, builds: Builds) -> None:
        session = self._session
        if builds.oracle.info.name == "check":
            return
        if session.trials.missing(pins, session.reference.cases, self._tolerance):
            session.notes.append(
                "This engine passes, but in strict emulation the mixed model does not, so another "
                "GPU or TensorRT may fail. `--backend emulate` gives pins that hold there too."
            )

    def _write_and_verify(self, pins: Pins) -> None:
        session = self._session
        _, causes = explain(session.planner, pins)
        engine = session.emulator.emulation(self._write(pins, causes), pins)
        cases = session.progress.each("Verifying the written file", session.reference.cases)
        session.trials.rescore(pins, engine, cases)

    def _write(self, pins: Pins, causes: Mapping[str, str]) -> Model:
        """Returns the model as read back from the file."""
        converter, path = self._prepared.converter, self._folder.staging / MIXED
        with self._session.progress.step("Writing the mixed model"):
            write_model(converter.convert(Candidate.pinning(pins), causes), path)
            converter.forget_weights()
            delivered = typed(read_model(path)[0])
            converter.share_weights(delivered)
            if complaint := checker_complaint(delivered):
                if not checker_complaint(self._prepared.model):
                    raise BackendError(
                        f"The mixed model is invalid ({complaint}). Report this bug."
                    )
                self._session.notes.append(f"onnx's checker objects to both models: {complaint}")
        return delivered

    def _deliver(self, result: Repaired, engine: Path) -> None:
        session, converter, folder = self._session, self._prepared.converter, self._folder
        make_plan(self._prepared.flow, converter.precision, result.causes).save(
            folder.staging / PLAN
        )
        if session.source.exported:
            write_model(
                converter.convert(Candidate.pinning(frozenset(converter.lowering))),
                folder.staging / EXPORTED,
            )
        profiles = self._units[-1].profiles
        self._bench.prove(result.pins, profiles)
        backend, target = self._bench.backend, session.target
        how = delivery(
            backend.info if backend else None,
            target.tensorrt if target else None,
            session.options,
            converter,
            Candidate.pinning(result.pins),
            profiles,
            folder.staging,
            folder.path,
            engine,
        )
        names = {"model": MIXED, "plan": PLAN, "engine": ENGINE, "exported": EXPORTED} | how.files
        result.files = {
            role: folder.path / name
            for role, name in names.items()
            if (folder.staging / name).exists()
        }
        result.instruction, result.next_command = how.instruction, how.command

    def _unresolved(self, when: str, score: Score, before: Score) -> Repaired:
        message = f"{when}, the error is {error_text(score)} {place_text(score)}."
        if PRECISIONS.keys() & self._prepared.converter.io_types.values():
            message += " The model's own inputs or outputs are 16-bit; export them as fp32."
        findings = [*diagnose(self._session.planner, NO_PINS), Finding(Cause.UNEXPLAINED, message)]
        return Repaired(Verdict.UNRESOLVED, findings, before)
