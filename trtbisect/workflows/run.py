"""`trtbisect run`: diagnose, repair, verify and deliver."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtbisect.core.candidate import FP32, PLAIN, Candidate
from trtbisect.core.errors import StaleEngine
from trtbisect.core.files import copy_file
from trtbisect.core.findings import Cause, Finding
from trtbisect.core.options import Options, StrPath
from trtbisect.core.plan import NO_PINS, Pins
from trtbisect.core.progress import Progress
from trtbisect.core.results import Layer, RunResult, Verdict
from trtbisect.core.rounding import PRECISIONS
from trtbisect.diagnose.layers import emulated_readings, layer_table
from trtbisect.diagnose.on_engine import fp32_faults
from trtbisect.report.text import error_text, place_text
from trtbisect.search.confirm import Confirmation, Repair, propose
from trtbisect.verify.verifier import Verifier, Workload
from trtbisect.workflows.caveats import caveats
from trtbisect.workflows.delivery import Delivered, Destination, deliver
from trtbisect.workflows.out_folder import DELIVERY, ENGINE, OutFolder, delivered_names
from trtbisect.workflows.provenance import invocation
from trtbisect.workflows.publish import publish, publish_report
from trtbisect.workflows.session import BrokenSource, Session, open_session
from trtbisect.workflows.study import Study, measure
from trtbisect.workflows.verifiers import find_builders, verifying


def run(
    model: object,
    options: Options | None = None,
    *,
    out: StrPath | None = None,
    save_engine: StrPath | None = None,
    progress: Progress | None = None,
) -> RunResult:
    """Find what breaks `model` in 16 bits, and write a verified mixed model into `out`.

    `model` is the path of an ONNX file, or any PyTorch source that `export` takes.
    """
    options, progress = options or Options(), progress or Progress()
    engine = Path(save_engine).expanduser() if save_engine else None
    try:
        with open_session(model, options, progress) as session:
            command = invocation("run", session.source.label, options, out=out, saveEngine=engine)
            result = _run(session, out, engine, command)
    except BrokenSource as broken:
        result = RunResult(verdict=Verdict.NOT_PRECISION, **broken.results())
        result = publish_report(result, broken.source, out, progress, superseded=DELIVERY)
    if engine and "engine" in result.files:
        copy_file(result.files["engine"], engine)
    elif engine and os.path.lexists(engine):
        raise StaleEngine(engine, result)
    return result


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    repair: Repair
    delivered: Delivered = field(default_factory=Delivered)

    @property
    def ok(self) -> bool:
        return self.repair.candidate is not None


def conclude(
    study: Study, verifier: Verifier, workloads: Sequence[Workload], destination: Destination
) -> Conclusion:
    """The six steps of a repair, on any verifier."""
    # 1. The reference, which has been run before any file was touched.
    session, reference = study.session, study.reference
    # 2. The baselines. If fp32 is wrong already, precision is not the cause.
    if faults := fp32_faults(reference, verifier, *workloads):
        return Conclusion(Verdict.NOT_PRECISION, Repair(None, faults))
    plain = [verifier.baseline(PLAIN, workload) for workload in workloads]
    # 3. The evidence.
    cases = [case for w in workloads for case in w.cases if case not in study.wider]
    planner = study.planner if cases == reference.cases else replace(study.planner, cases=cases)
    # 4. The repair that it demands, and what else the emulator needs.
    proposal = propose(planner, verifier, all(trial.passed for trial in plain))
    proposal = study.drift.steadied(proposal) if study.drift else proposal
    if proposal.candidate is None:
        return Conclusion(Verdict.UNRESOLVED, proposal)
    # 5. Its confirmation. A fault that remains is the verifier's own, and is bisected there.
    repair = Confirmation(planner, verifier, workloads, session.options.repeat).of(proposal)
    if repair.candidate is None:
        findings = [*planner.findings(NO_PINS), _unexplained(verifier, workloads)]
        return Conclusion(Verdict.UNRESOLVED, replace(repair, findings=findings))
    # 6. The delivery.
    delivered = deliver(session, repair.candidate, repair.causes, verifier, workloads, destination)
    return Conclusion(
        Verdict.CLEAN if repair.candidate == PLAIN else Verdict.FIXED, repair, delivered
    )


def _unexplained(verifier: Verifier, workloads: Sequence[Workload]) -> Finding:
    converter = verifier.prepared.converter
    score = verifier.score(Candidate.pinning(converter.in_fp32(FP32)), workloads)
    what = f"the error is {error_text(score)} {place_text(score)}" if score else "it fails"
    message = f"Even with every node pinned, {what}."
    if PRECISIONS.keys() & converter.io_types.values():
        message += " The model's own inputs or outputs are 16-bit; export them as fp32."
    return Finding(Cause.UNEXPLAINED, message)


def _run(session: Session, out: StrPath | None, engine: Path | None, command: str) -> RunResult:
    builders = find_builders(session)
    names = delivered_names(bool(builders.backend or session.target), session.source.exported)
    folder = OutFolder.for_model(session.source.stem, out, session.protected, names)
    if engine and engine.resolve() != (folder.path / ENGINE).resolve():
        folder.check_beside(engine)
    study = measure(session).widened()
    with verifying(session, builders, folder, "run") as verifier:
        workload, destination = study.workload, Destination(folder, builders, engine)
        conclusion = conclude(study, verifier, [workload], destination)
        repair, delivered, pins = (
            conclusion.repair,
            conclusion.delivered,
            frozenset(conclusion.repair.causes),
        )
        built = (
            {"fp32": FP32, "plain": PLAIN}
            if conclusion.verdict is not Verdict.NOT_PRECISION
            else {}
        )
        built |= (
            {"mixed": repair.candidate} if repair.candidate and repair.candidate != PLAIN else {}
        )
        trials = {name: verifier.check(candidate, workload) for name, candidate in built.items()}
        after = verifier.score(repair.candidate, [workload]) if repair.candidate else None
        notes = [*builders.notes, *repair.notes, *delivered.notes]
        if engine and "engine" not in delivered.files:
            notes.append(f"No engine was built, so nothing was written to {engine}.")
        limits = caveats(study, pins if conclusion.ok else None, vary=True)
        result = RunResult(
            ok=conclusion.ok,
            verdict=conclusion.verdict,
            findings=session.located([*repair.findings, *limits.findings]),
            pinned=session.prepared.flow.in_order(pins),
            before=trials["plain"].score if trials else None,
            after=after,
            latency_ms={name: ms for name, trial in trials.items() for ms in trial.latencies if ms},
            bindings=trials["plain"].bindings if conclusion.verdict is Verdict.CLEAN else [],
            files=delivered.files,
            instruction=delivered.instruction,
            next_command=delivered.next_command,
            layers=_layers(study, repair.findings, pins, emulate=bool(trials)),
            input_scale=limits.input_scale,
            trials=[r for v in dict.fromkeys([session.emulator, verifier]) for r in v.records],
            invocation=command,
            **session.results(study.samples, verifier, after, notes),
        )
        session.prepared.converter.forget_weights()  # Windows cannot move a file that is mapped.
        return publish(result, folder, session.prepared.flow, DELIVERY)


def _layers(study: Study, findings: list[Finding], pins: Pins, emulate: bool) -> list[Layer]:
    """Ranges over all samples, and emulated errors on the one that shows the fault best."""
    prepared, reference = study.session.prepared, study.reference
    plain = mixed = {}
    if emulate:
        with study.session.progress.step("Comparing layers"):
            readings = emulated_readings(
                prepared, reference, [study.telling_case()], (NO_PINS, pins)
            )
            plain, mixed = readings[NO_PINS], readings[pins]
    extents, tolerance = reference.survey.extents, reference.judge.tolerance
    return layer_table(prepared, extents, findings, pins, tolerance, plain, mixed)
