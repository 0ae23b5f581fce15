"""`trtbisect repro`: a small model for each distinct fault, ready for a bug tracker."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trtbisect.backends.protocol import EngineFailure
from trtbisect.core.errors import BackendError, InputError
from trtbisect.core.files import write_text
from trtbisect.core.findings import Cause, Finding
from trtbisect.core.options import Options, StrPath
from trtbisect.core.plan import NO_PINS
from trtbisect.core.progress import Progress
from trtbisect.core.results import Reproducer, ReproResult
from trtbisect.diagnose.explain import diagnose
from trtbisect.report.text import error_text, repeats
from trtbisect.reproducer import files
from trtbisect.reproducer.anonymize import anonymized, structural_constants
from trtbisect.reproducer.cut import Piece
from trtbisect.reproducer.shrink import shrink
from trtbisect.search.bisection import Outcome, StopSearch
from trtbisect.search.on_engine import EngineSearch
from trtbisect.workflows.bench import Bench
from trtbisect.workflows.out_folder import OutFolder
from trtbisect.workflows.provenance import versions
from trtbisect.workflows.reducing import Reducer, Shown
from trtbisect.workflows.session import Session, open_session

_CLEAR_FAILURE = 6
_ENGINE_ONLY = Finding(Cause.ENGINE_ONLY, "The emulator sees no fault here; only the engine does.")
_FIXED_SHAPES = "Pieces have fixed shapes, so a fault that needs a dynamic profile does not show."
_REAL_DATA = (
    "These files hold real weights and activations of your model. "
    "Use --anonymize before you share them."
)


@dataclass(frozen=True)
class _Reduced:
    fault: Finding
    piece: Piece
    shown: Shown
    survivors: list[str] | None


def repro(
    model: object,
    output: StrPath,
    options: Options | None = None,
    *,
    anonymize: bool = False,
    progress: Progress | None = None,
) -> ReproResult:
    """Write the first reproducer into `output`, and others into `fault-2` and so on inside it."""
    with open_session(model, options or Options(), progress or Progress()) as session:
        root = Path(output).expanduser()
        _folder(root, session)
        job = _Repro(session, anonymize)
        try:
            reduced = job.reduce_all()
        except EngineFailure as failure:
            raise BackendError(
                f"{str(failure).rstrip('.')}. `trtbisect run` keeps the log."
            ) from failure
        except StopSearch:
            raise InputError(
                "--max-builds ran out before a reproducer was verified. Raise it."
            ) from None
        reproducers = _write_all(root, reduced, session) if reduced else []
        if not reduced and (root / files.MODEL).exists():
            session.notes.append(
                f"{root} still holds an earlier reproducer, which may have real data."
            )
        if reduced and not anonymize:
            session.notes.append(_REAL_DATA)
        results = job.bench.results()
        results["builds"] = max(job.reducer.builds, results.get("builds", 0))
        return ReproResult(
            ok=bool(reduced),
            summary=job.summary,
            anonymized=anonymize,
            reproducers=reproducers,
            findings=session.located(job.faults),
            **results,
        )


class _Repro:
    def __init__(self, session: Session, anonymize: bool) -> None:
        self._session = session
        self._anonymize = anonymize
        self.bench = Bench(session)
        self.reducer = Reducer(session, builds=0)
        self.faults: list[Finding] = []
        self.summary = ""

    def reduce_all(self) -> list[_Reduced]:
        session = self._session
        session.start()
        self.faults = session.fp32_faults() or self._fp32_faults_on_bench()
        if self.faults:
            self.summary = "The model is wrong in fp32 too, so there is no 16-bit fault to cut out."
            return []
        if self._passes():
            self.summary = (
                f"The model passes in {session.prepared.precision}: nothing to reproduce."
            )
            return []
        found = [f for f in diagnose(session.planner, NO_PINS) if f.cause is not Cause.LOW_HEADROOM]
        self.faults = [
            group[0] for group in repeats(session.located(found)) if not group[0].warning
        ]
        each = session.progress.each("Reducing the faults", self.faults)
        reduced = list(filter(None, map(self._reduce, each)))
        if not reduced and self.bench.builds and not self.summary:
            case = self._search.worst_case(NO_PINS, self._unit)
            pieces = self.reducer.isolate_on_bench(case, _ENGINE_ONLY)
            reduced = list(filter(None, map(self._confirm_on_bench, pieces)))
            self.faults += [item.fault for item in reduced] or [_ENGINE_ONLY]
            session.notes.append(_FIXED_SHAPES)
        if reduced:
            if len(reduced) < len(self.faults):
                session.notes.append(
                    self.summary or "Some faults did not show in any cut-out piece."
                )
            self.summary = "Each reproducer passes in fp32 and fails for the same cause."
        self.summary = self.summary or "The fault did not show in any cut-out piece."
        return reduced

    def _fp32_faults_on_bench(self) -> list[Finding]:
        session = self._session
        if not self.bench.real:
            return []
        journal = session.store.folder / "journal"
        builds = self.bench.open_builds(
            journal, session.reference.cases, session.options.max_builds
        )
        self._unit = replace(self.bench.whole_unit(), timed=())
        self._search = EngineSearch(session.planner, builds, [self._unit])
        return self._search.fp32_faults()

    def _passes(self) -> bool:
        session, builds = self._session, self.bench.builds
        if builds is None:
            score = session.trials.score(NO_PINS, session.reference.cases)
            return score.passes(session.options.tolerance)
        outcome = builds.baseline(NO_PINS, self._unit).outcome
        self.reducer.builds = builds.count
        return outcome is Outcome.GOOD

    def _reduce(self, fault: Finding) -> _Reduced | None:
        piece = self.reducer.isolate(fault)
        if piece is None:
            return None
        shows = functools.partial(self.reducer.on_emulator, cause=fault.cause)
        # Shrinking must not wear the fault down to the edge of the tolerance.
        clear = min(_error(shows(piece)) / 2, _CLEAR_FAILURE * self._session.options.tolerance)

        def shows_clearly(candidate: Piece) -> bool:
            return _error(shows(candidate)) >= clear

        small = shrink(piece, shows_clearly)
        for candidate, survivors in self._versions(piece, small, shows_clearly):
            shown = shows(candidate)
            if shown and self.bench.builds:
                confirmed = self.reducer.on_bench(candidate, shown.finding)
                shown = confirmed if isinstance(confirmed, Shown) else None
            if shown:
                return _Reduced(fault, candidate, shown, survivors)
        return None

    def _confirm_on_bench(self, piece: Piece) -> _Reduced | None:
        first = piece.model.graph.nodes[0]
        fault = replace(_ENGINE_ONLY, node=first.name, op=first.op)
        # Tactics depend on shapes, so those stay; and each try at new values costs a build.
        for candidate, survivors in self._versions(piece, piece, lambda _: True):
            if isinstance(shown := self.reducer.on_bench(candidate, _ENGINE_ONLY), Shown):
                return _Reduced(fault, candidate, shown, survivors)
        return None

    def _versions(
        self, piece: Piece, small: Piece, shows_fault: Callable[[Piece], bool]
    ) -> Iterator[tuple[Piece, list[str] | None]]:
        """What may be written, the smallest first."""
        structural = structural_constants(piece)
        for version in [small] if small is piece else [small, piece]:
            if not self._anonymize:
                yield version, None
            elif found := anonymized(version, structural, self._session.options.seed, shows_fault):
                yield found
        if self._anonymize:
            self.summary = "A fault could not be kept without real values, so it was not written."


def _error(shown: Shown | None) -> float:
    return shown.score.error if shown and shown.score else -1.0


def _folder(path: Path, session: Session) -> tuple[OutFolder, list[str]]:
    names = [files.MODEL, files.INPUTS, files.POLYGRAPHY_INPUTS, files.TEXT]
    names += [file.name for file in path.glob(files.RAW_INPUTS)]
    return OutFolder(path, session.protected, names), names


def _write_all(root: Path, reduced: list[_Reduced], session: Session) -> list[Reproducer]:
    paths = [root, *(root / f"fault-{number}" for number in range(2, len(reduced) + 1))]
    # An earlier run's extra reproducers may hold real data, so they must not stay behind.
    earlier = (path for path in root.glob("fault-*") if re.fullmatch(r"fault-\d+", path.name))
    paths += sorted(set(earlier) - set(paths))
    folders = [_folder(path, session) for path in paths if not path.is_file()]
    written = []
    for (folder, names), item in itertools.zip_longest(folders, reduced):
        with folder.claim(session.progress):
            if item:
                written.append(_write(item, folder, session))
            folder.publish(names)
    return written


def _write(item: _Reduced, folder: OutFolder, session: Session) -> Reproducer:
    piece, shown, precision = item.piece, item.shown, session.prepared.precision
    backend = shown.backend
    where = "emulated on the CPU" if backend.emulated else f"on {backend.name}"
    seen = f"error {error_text(shown.score)}" if shown.score else "the check fails"
    comparison = {
        "Expected": f"the fp32 result, within a relative error of {session.options.tolerance:g}",
        "Seen": f"{seen} in {precision}, {where}; fp32 passes",
        "Cause": f"{shown.finding.cause}. {shown.finding.message}",
    }
    tools = versions() | {
        name: value
        for name, value in ((backend.name, backend.version), ("GPU", backend.device))
        if value
    }
    title = f"Wrong result in {precision}: {str(shown.finding.cause).replace('_', ' ')}"
    files.write_piece(piece, folder.staging)
    text = files.issue_text(piece, precision, title, comparison, tools, item.survivors)
    write_text(folder.staging / files.TEXT, text)
    size = sum((folder.staging / name).stat().st_size for name in (files.MODEL, files.INPUTS))
    nodes = sum(1 for _ in piece.model.graph.walk())
    cause, origin = str(item.fault.cause), item.fault.node
    return Reproducer(folder.path, cause, origin, nodes, size, item.survivors or [])
