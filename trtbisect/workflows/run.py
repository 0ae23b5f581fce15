"""`trtbisect run`: diagnose, repair, verify and deliver."""

import os
from pathlib import Path

from trtbisect.core.errors import StaleEngine
from trtbisect.core.files import copy_file
from trtbisect.core.options import Options, StrPath
from trtbisect.core.plan import NO_PINS
from trtbisect.core.progress import Progress
from trtbisect.core.results import Layer, RunResult, Verdict
from trtbisect.diagnose.layers import emulated_readings, layer_table
from trtbisect.workflows.bench import Bench
from trtbisect.workflows.out_folder import DELIVERY, ENGINE, OutFolder, delivered_names
from trtbisect.workflows.provenance import invocation
from trtbisect.workflows.publish import publish, publish_report
from trtbisect.workflows.repairing import Repaired, Repairer
from trtbisect.workflows.session import BrokenSource, Session, open_session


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


def _run(session: Session, out: StrPath | None, engine: Path | None, command: str) -> RunResult:
    bench = Bench(session)
    names = delivered_names(bench.real or bool(session.target), session.source.exported)
    folder = OutFolder.for_model(session.source.stem, out, session.protected, names)
    if engine and engine.resolve() != (folder.path / ENGINE).resolve():
        folder.check_beside(engine)
    session.start()
    with bench.working(folder, "run", session.reference.cases):
        repaired = Repairer(session, bench, folder, [bench.whole_unit()]).repair(engine)
        if engine and "engine" not in repaired.files:
            session.notes.append(f"No engine was built, so nothing was written to {engine}.")
        result = RunResult(
            ok=repaired.ok,
            verdict=repaired.verdict,
            findings=session.located(repaired.findings),
            pinned=session.prepared.flow.in_order(repaired.causes),
            before=repaired.before,
            after=repaired.after,
            latency_ms=repaired.latency_ms,
            bindings=repaired.bindings,
            files=repaired.files,
            instruction=repaired.instruction,
            next_command=repaired.next_command,
            layers=_layers(session, repaired),
            input_scale=session.input_scale(repaired.pins) if repaired.ok else None,
            trials=[*session.trials.records(), *(bench.builds.records if bench.builds else ())],
            invocation=command,
            **bench.results(),
        )
        session.prepared.converter.forget_weights()  # Windows cannot move a file that is mapped.
        return publish(result, folder, session.prepared.flow, DELIVERY)


def _layers(session: Session, repaired: Repaired) -> list[Layer]:
    """Ranges over all samples, and emulated errors on the one that shows the fault best."""
    prepared, pins = session.prepared, repaired.pins
    plain = mixed = {}
    if repaired.verdict is not Verdict.NOT_PRECISION:
        with session.progress.step("Comparing layers"):
            cases, absorbed = [session.telling_case()], session.planner.absorbed
            readings = emulated_readings(prepared, cases, (NO_PINS, pins), absorbed)
            plain, mixed = readings[NO_PINS], readings[pins]
    extents, tolerance = session.reference.survey.extents, session.options.tolerance
    return layer_table(prepared, extents, repaired.findings, pins, tolerance, plain, mixed)
