"""`trtbisect sweep`: a verdict for each batch size and profile."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trtbisect.core.arrays import Extent
from trtbisect.core.errors import InputError
from trtbisect.core.files import write_text
from trtbisect.core.findings import Finding
from trtbisect.core.options import Options, StrPath
from trtbisect.core.plan import Pins, Plan
from trtbisect.core.progress import Progress
from trtbisect.core.results import Cell, Layer, SweepResult
from trtbisect.diagnose.layers import layer_table
from trtbisect.diagnose.pattern import Observation, describe
from trtbisect.graph.places import pins_of
from trtbisect.reference.evidence import one_per_origin
from trtbisect.report.tables import csv_text, junit_text
from trtbisect.report.text import plural
from trtbisect.samples.grid import DYNAMIC, STATIC, parse_range, parse_sizes
from trtbisect.samples.inputs import batch_size
from trtbisect.workflows.bench import Bench
from trtbisect.workflows.out_folder import DELIVERY, REPORTS, OutFolder, delivered_names
from trtbisect.workflows.provenance import invocation
from trtbisect.workflows.publish import publish, publish_report
from trtbisect.workflows.repairing import Repairer
from trtbisect.workflows.session import BrokenSource, Session, open_session
from trtbisect.workflows.sweep_grid import Grid

_USUAL_BATCHES = (1, 2, 4, 8)


def sweep(
    model: object,
    options: Options | None = None,
    *,
    batches: str | Iterable[int] | None = None,
    profiles: Sequence[str] = (),
    axes: Sequence[str] = (),
    fix: bool = False,
    plan: Plan | StrPath | None = None,
    csv: StrPath | None = None,
    junit: StrPath | None = None,
    out: StrPath | None = None,
    progress: Progress | None = None,
) -> SweepResult:
    """Test `model` at each of `batches` under each of `profiles`: plain, under `plan`, or fixed."""
    options, progress = options or Options(), progress or Progress()
    if fix and plan:
        raise InputError("--fix makes a plan and --plan checks one. Give one of them.")
    sizes = None if batches is None else parse_sizes(batches, "--batches")
    flags = {"batches": sizes and ",".join(map(str, sizes)), "profile": profiles, "axis": axes}
    more = {"fix": fix, "plan": plan, "csv": csv, "junit": junit, "out": out}
    plan, plan_files = Plan.given(plan or Plan(options.precision))
    options, notes = options.for_plan(plan.precision)
    try:
        with open_session(model, options, progress) as session:
            session.protected += plan_files
            session.notes += notes
            job = _Sweep(session, pins_of(plan, session.prepared.flow), fix, out)
            job.folder.check_beside(csv, junit)
            command = invocation("sweep", session.source.label, options, **flags, **more)
            result = job.run(Grid(session, *_defaults(session, sizes, profiles), axes), command)
    except BrokenSource as broken:
        result = SweepResult(
            cells=[],
            first_failing_batch=None,
            follows=None,
            summary=str(broken),
            **broken.results(),
        )
        source = broken.source.protecting(plan_files)
        result = publish_report(result, source, out, progress, beside=[csv, junit])
    if csv:
        write_text(Path(csv).expanduser(), csv_text(Cell, result.cells))
    if junit:
        write_text(Path(junit).expanduser(), junit_text(result))
    return result


def _defaults(
    session: Session, sizes: list[int] | None, profiles: Sequence[str]
) -> tuple[list[int], Sequence[str]]:
    """What the shape flags say about the batch fills in for `--batches` and `--profile`."""
    given = [
        [batch_size(session.prepared.inputs, point) or 1 for point in profile.points]
        for profile in session.collector.profiles
    ]
    ranges = [span for span in given if span[0] < span[2]]
    named = [span.sizes for text in profiles if (span := parse_range(text))]
    sizes = sizes or sorted({size for span in named or ranges for size in span} or _USUAL_BATCHES)
    if session.options.check and "{engine}" not in session.options.check:
        return sizes, [STATIC]  # A command sees no profile, only {batch} and {shapes}.
    dynamic = [":".join(map(str, span)) for span in ranges] or [DYNAMIC] * (len(sizes) > 1)
    return sizes, profiles or [STATIC, *dynamic]


class _Sweep:
    def __init__(self, session: Session, pins: Pins, fix: bool, out: StrPath | None) -> None:
        self._session = session
        self._pins = pins
        self._fix = fix
        self._bench = Bench(session)
        extras = self._bench.real or bool(session.target)
        names = delivered_names(extras, session.source.exported) if fix else REPORTS
        self.folder = OutFolder.for_model(session.source.stem, out, session.protected, names)

    def run(self, grid: Grid, command: str) -> SweepResult:
        session, bench, pins = self._session, self._bench, self._pins
        session.samples = grid.samples
        with bench.working(self.folder, "sweep", grid.cases):
            if bench.builds:
                bench.builds.expected = len(grid.engines)
            observations, findings = grid.observe(pins, bench.builds)
            follows, summary = describe(observations)
            delivered: dict[str, Any] = {}
            if self._fix and not any(spot.faults for spot in grid.spots):
                session.use(grid.samples)
                units = [engine.unit for engine in grid.engines]
                repaired = Repairer(session, bench, self.folder, units).repair()
                findings = repaired.findings
                if repaired.ok:
                    pins = repaired.pins
                    delivered = {
                        "plain_cells": _cells(observations),
                        "files": repaired.files,
                        "instruction": repaired.instruction,
                        "next_command": repaired.next_command,
                    }
                if repaired.ok and pins:
                    observations, _ = grid.observe(pins, bench.builds)
                    summary += f" With {plural(len(pins), 'pin')}: {describe(observations)[1]}"
            cells = _cells(observations)
            findings = one_per_origin(findings, session.prepared.flow)
            result = SweepResult(
                ok=all(cell.ok for cell in cells) and (bool(delivered) or not self._fix),
                cells=cells,
                first_failing_batch=min(
                    (cell.batch for cell in cells if not cell.ok), default=None
                ),
                follows=follows,
                summary=summary,
                findings=session.located(findings),
                pinned=session.prepared.flow.in_order(pins & session.prepared.flow.nodes.keys()),
                layers=self._layers(grid, findings, pins),
                invocation=command,
                **delivered,
                **bench.results(),
            )
            return publish(
                result, self.folder, session.prepared.flow, DELIVERY if self._fix else ()
            )

    def _layers(self, grid: Grid, findings: list[Finding], pins: Pins) -> list[Layer]:
        extents: dict[str, Extent] = {}
        for spot in grid.spots:
            for name, extent in spot.session.reference.survey.extents.items():
                extents[name] = extents.get(name, extent) | extent
        tolerance = self._session.options.tolerance
        return layer_table(self._session.prepared, extents, findings, pins, tolerance, {}, {})


def _cells(observations: Sequence[Observation]) -> list[Cell]:
    return [observation.cell for observation in observations]
