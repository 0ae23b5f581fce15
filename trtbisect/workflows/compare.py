"""`trtbisect compare`: the per-layer table and a pass/fail gate, with no search for pins."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtbisect.core.errors import InputError
from trtbisect.core.files import existing_file, write_text
from trtbisect.core.findings import Cause, Finding
from trtbisect.core.options import Options, StrPath
from trtbisect.core.plan import Pins, Plan
from trtbisect.core.progress import Progress
from trtbisect.core.results import Binding, CompareResult, Layer
from trtbisect.core.score import Score
from trtbisect.diagnose.explain import diagnose
from trtbisect.diagnose.instrument import VANISHES, Instrument
from trtbisect.diagnose.layers import emulated_readings, layer_table
from trtbisect.diagnose.lockstep import Reading
from trtbisect.graph.places import pins_of
from trtbisect.reference.evidence import blame, one_per_origin
from trtbisect.report.tables import csv_text
from trtbisect.report.text import error_text, plural
from trtbisect.search.bisection import Outcome
from trtbisect.search.on_engine import EngineSearch
from trtbisect.verify.builds import Builds
from trtbisect.verify.engine import EngineOracle
from trtbisect.workflows.bench import Bench
from trtbisect.workflows.out_folder import REPORTS, OutFolder
from trtbisect.workflows.provenance import invocation
from trtbisect.workflows.publish import publish, publish_report
from trtbisect.workflows.session import BrokenSource, Session, open_session

_NOT_PRECISION = "The model is wrong in fp32 too, so its precision is not the cause."


@dataclass
class _Comparison:
    ok: bool
    summary: str
    findings: list[Finding]
    score: Score | None = None
    readings: Mapping[str, Reading] = field(default_factory=dict)
    fp32_readings: Mapping[str, Reading] = field(default_factory=dict)
    bindings: list[Binding] = field(default_factory=list)


def compare(
    model: object,
    options: Options | None = None,
    *,
    plan: Plan | StrPath | None = None,
    load_engine: StrPath | None = None,
    csv: StrPath | None = None,
    out: StrPath | None = None,
    progress: Progress | None = None,
) -> CompareResult:
    """Compare `model` with its reference: plain, under `plan`, or as the engine `load_engine`."""
    options, progress = options or Options(), progress or Progress()
    flags = {"plan": plan, "loadEngine": load_engine, "csv": csv, "out": out}
    plan, plan_files = Plan.given(plan or Plan(options.precision))
    options, notes = options.for_plan(plan.precision)
    engine = existing_file(Path(load_engine).expanduser(), "engine") if load_engine else None
    named = [*plan_files, *filter(None, [engine])]
    try:
        with open_session(model, options, progress) as session:
            session.protected += named
            session.notes += notes
            folder = OutFolder.for_model(session.source.stem, out, session.protected, REPORTS)
            folder.check_beside(csv)
            command = invocation("compare", session.source.label, options, **flags)
            result = _compare(
                session, pins_of(plan, session.prepared.flow), engine, folder, command
            )
    except BrokenSource as broken:
        result = CompareResult(score=None, summary=_NOT_PRECISION, **broken.results())
        source = broken.source.protecting(named)
        result = publish_report(result, source, out, progress, beside=[csv])
    if csv:
        write_text(Path(csv).expanduser(), csv_text(Layer, result.layers))
    return result


def _compare(
    session: Session, pins: Pins, engine: Path | None, folder: OutFolder, command: str
) -> CompareResult:
    prepared, tolerance = session.prepared, session.options.tolerance
    bench = Bench(session)
    if engine and (bench.backend is None or session.options.check):
        raise InputError("--loadEngine needs TensorRT and a GPU, here or by --ssh, and no --check.")
    session.start()
    with bench.working(folder, "compare", session.reference.cases):
        if faults := session.fp32_faults():
            seen = _Comparison(False, _NOT_PRECISION, faults)
        elif bench.builds is None:
            seen = _emulated(session, pins)
        elif engine:
            seen = _loaded(session, bench, bench.builds, pins, engine)
        else:
            seen = _built(session, bench, bench.builds, pins)
        extents = session.reference.survey.extents
        layers = layer_table(prepared, extents, seen.findings, pins, tolerance, seen.readings, {})
        result = CompareResult(
            ok=seen.ok,
            summary=seen.summary,
            findings=session.located(seen.findings),
            score=seen.score,
            bindings=seen.bindings,
            pinned=prepared.flow.in_order(pins),
            input_scale=session.input_scale(pins) if seen.ok else None,
            layers=[
                replace(layer, fp32_error=seen.fp32_readings[layer.node].error)
                if layer.node in seen.fp32_readings
                else layer
                for layer in layers
            ],
            invocation=command,
            **bench.results(),
        )
        return publish(result, folder, prepared.flow)


def _summary(session: Session, pins: Pins, score: Score | None, what: str = "") -> str:
    precision, tolerance = session.prepared.precision, session.options.tolerance
    what = what or (
        f"{precision} with {plural(len(pins), 'pin')}" if pins else f"plain {precision}"
    )
    return f"Error in {what}: {error_text(score)} (tolerance {tolerance:g})."


def _emulated(session: Session, pins: Pins) -> _Comparison:
    cases = session.reference.cases
    score = session.trials.score(pins, cases)
    each = session.progress.each("Comparing layers", cases)
    return _Comparison(
        score.passes(session.options.tolerance),
        _summary(session, pins, score),
        diagnose(session.planner, pins),
        score,
        emulated_readings(session.prepared, each, [pins], session.planner.absorbed)[pins],
    )


def _loaded(session: Session, bench: Bench, builds: Builds, pins: Pins, path: Path) -> _Comparison:
    oracle, unit = builds.oracle, bench.whole_unit()
    assert isinstance(oracle, EngineOracle)
    with oracle.backend.load(path) as engine:
        tested = oracle.examine(engine, unit)
        bindings = engine.bindings(unit.timed[0].job)
    builds.results[str(path)] = tested
    session.notes.append("An engine file shows no layers, so the table and findings are emulated.")
    return replace(
        _emulated(session, pins),
        ok=tested.outcome is Outcome.GOOD,
        summary=_summary(session, pins, tested.score, path.name),
        score=tested.score,
        bindings=bindings,
    )


def _built(session: Session, bench: Bench, builds: Builds, pins: Pins) -> _Comparison:
    prepared, unit, tolerance = session.prepared, bench.whole_unit(), session.options.tolerance
    search = EngineSearch(session.planner, builds, [unit])
    if faults := search.fp32_faults():
        return _Comparison(False, _NOT_PRECISION, faults)
    tested = builds.baseline(pins, unit)
    ok = tested.outcome is Outcome.GOOD
    if not isinstance(builds.oracle, EngineOracle):
        session.notes.append("The verdict is your check's. The table and findings are emulated.")
        summary = f"{tested.message[:1].upper()}{tested.message[1:]}."
        return replace(_emulated(session, pins), ok=ok, summary=summary, score=None)
    case = search.worst_case(pins, unit)
    instrument = Instrument(prepared, builds, unit, case, session.planner.absorbed)
    fp32, narrow = instrument.measure(None, tolerance), instrument.measure(pins, tolerance)
    findings = diagnose(session.planner, pins)
    if not narrow.complete:
        session.notes.append(
            "Some builds with layers marked as outputs failed; their rows are empty."
        )
    elif not ok and not narrow.still_fails:
        session.notes.append(f"{VANISHES}; `trtbisect run` finds it by bisection.")
    if not ok and narrow.origins:
        explained = prepared.flow.downstream(
            name
            for item in findings
            if item.node
            for name in prepared.flow.nodes[item.node].writes()
        )
        for node in (prepared.flow.nodes[name] for name in narrow.origins):
            if explained.isdisjoint(node.outputs):
                text = f"In the engine this {node.op} turns good inputs into a wrong result"
                findings.append(blame(node, Cause.ENGINE_ONLY, text))
    return _Comparison(
        ok,
        _summary(session, pins, tested.score),
        one_per_origin(findings, prepared.flow),
        tested.score,
        narrow.readings,
        fp32.readings,
        tested.bindings,
    )
