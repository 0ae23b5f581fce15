"""The real thing that a session's verdicts come from, if there is one: an engine or a command."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtbisect.backends.protocol import Backend, Build, EngineFailure
from trtbisect.backends.release import Release
from trtbisect.backends.select import Selection, open_backend
from trtbisect.checkup.health import has_gpu, require_sound_stack
from trtbisect.core.candidate import FP32, Candidate
from trtbisect.core.errors import BackendError, InputError
from trtbisect.core.files import write_text
from trtbisect.core.options import Options
from trtbisect.core.plan import Pins
from trtbisect.core.results import BackendInfo
from trtbisect.core.version import TOOL, VERSION
from trtbisect.graph.passes.convert import Converter
from trtbisect.judge.engine_judge import EngineJudge
from trtbisect.reference.cases import Case
from trtbisect.samples.profiles import Profile
from trtbisect.search.bisection import StopSearch
from trtbisect.verify.builds import Builds
from trtbisect.verify.command import CheckOracle
from trtbisect.verify.engine import EngineOracle, Oracle, Unit
from trtbisect.verify.journal import Journal, digest, file_digest
from trtbisect.workflows.out_folder import LOG, OutFolder
from trtbisect.workflows.session import Session


class Bench:
    def __init__(self, session: Session) -> None:
        """Chooses the backend, so that a broken machine is found before any work is done."""
        self._session = session
        self.backend: Backend | None = None
        self.builds: Builds | None = None
        self._prover: Backend | None = None
        options, target = session.options, session.target
        # What is verified must be pinned in the way that the target needs.
        typing = Release(target.tensorrt).typing(options) if target and target.tensorrt else None
        wants_engine = options.check is None or "{engine}" in options.check
        names_backend = options.backend not in ("auto", "emulate") or options.ssh or options.trtexec
        if names_backend and not wants_engine:
            raise InputError(
                "This --check is the judge, so no backend is used. Add {engine} to it."
            )
        if wants_engine and (options.backend != "emulate" or names_backend):
            selection = self._select(options)
            if selection.backend and typing not in (None, selection.backend.info.typing):
                selection = self._select_for_target(selection, replace(options, typing=str(typing)))
            self.backend, self._prover = selection.backend, selection.prover
            session.notes.append(selection.reason)
        if self.backend:
            _aim_at(self.backend.info, session.prepared.converter)
            require_sound_stack(self.backend.info.name, options.ssh, options.trtexec)
        elif options.plugins:
            session.notes.append("No engine was built, so --plugins was not used.")
        if self.backend is None and options.check and wants_engine:
            raise InputError(
                "--check names {engine}, but no engine can be built here. Use {model}."
            )

    def _select(self, options: Options) -> Selection:
        opening = open_backend(self._session.prepared.converter, options, has_gpu)
        return self._session.resources.enter_context(opening)

    def _select_for_target(self, fallback: Selection, options: Options) -> Selection:
        with suppress(InputError):
            selection = self._select(options)
            if selection.backend and selection.backend.info.typing == options.typing:
                return selection
        self._session.notes.append(
            f"The target needs {options.typing} typing, which this backend lacks, so the pins were "
            "verified under the other. To verify them on the target itself, use --ssh."
        )
        return fallback

    @property
    def real(self) -> bool:
        return self.backend is not None or self._session.options.check is not None

    def _oracle(self, cases: Sequence[Case]) -> Oracle:
        session, options = self._session, self._session.options
        if options.check:
            scratch = session.store.folder
            return CheckOracle(
                options.check, session.prepared, self.backend, scratch, options.timeout
            )
        assert self.backend is not None
        return EngineOracle(self.backend, EngineJudge(session.prepared, cases), options.tolerance)

    def open_builds(self, journal: Path, cases: Sequence[Case], limit: int | None) -> Builds:
        prepared, progress = self._session.prepared, self._session.progress
        model_key = digest(file_digest(prepared.files), prepared.precision)
        self.builds = Builds(self._oracle(cases), Journal(journal), model_key, limit, progress)
        return self.builds

    @contextmanager
    def working(self, folder: OutFolder, command: str, cases: Sequence[Case]) -> Iterator[None]:
        """Claims the folder and, on a real bench, opens the journal of `builds` in it."""
        session = self._session
        with folder.claim(session.progress):
            if self.real:
                journal = folder.private / f"{command}-journal"
                self.open_builds(journal, cases, session.options.max_builds)
            try:
                yield
            except EngineFailure as failure:
                raise _with_log(failure, folder) from failure
            except StopSearch:
                raise InputError(
                    f"--max-builds {session.options.max_builds} ran out before there was a result. "
                    "Raise it and run again; finished builds are not repeated."
                ) from None
            if self.builds and not self.builds.unfinished:
                self.builds.journal.clear()

    def whole_unit(self) -> Unit:
        """All of the session's cases on one engine, timed at the profile's usual shapes."""
        profiles, cases = self._session.profiles, self._session.reference.cases
        usual = (case for case in cases if profiles[0].opt.items() <= case.sample.shapes.items())
        return Unit(profiles, cases, timed=[next(usual, cases[-1])])

    def prove(self, pins: Pins, profiles: Sequence[Profile]) -> None:
        """With a builder but no GPU, show at least that the mixed model builds."""
        if self._prover is None:
            return
        builder = f"TensorRT-RTX {self._prover.info.version or ''}".strip()
        try:
            with (
                self._session.progress.step(f"Building with {builder}"),
                self._prover.build(
                    Build((FP32 if pins is None else Candidate.pinning(pins)), profiles)
                ),
            ):
                note = f"{builder} parsed and built the mixed model; it cannot run it here."
        except EngineFailure as failure:
            note = (
                f"{builder} could not build the mixed model: {str(failure).rstrip('.')}. "
                "Classic TensorRT has operators that it lacks; `trtbisect precheck` lists them."
            )
        self._session.notes.append(note)

    def results(self) -> dict[str, Any]:
        """The session's common results, with the backend and its builds."""
        results = self._session.common_results()
        if builds := self.builds:
            results |= {"backend": builds.oracle.info, "builds": builds.count}
            if builds.resumed:
                results["notes"].append(f"Resumed: {builds.resumed} earlier builds were reused.")
            if any(tested.varies for tested in builds.results.values()):
                results["notes"].append("Results vary between equal runs; the worst was judged.")
        return results


def _aim_at(info: BackendInfo, converter: Converter) -> None:
    """What is built must work on the TensorRT that builds it, as well as on a named target."""
    if info.name in ("tensorrt", "trtexec") and info.version and info.typing:
        release = Release.parse(info.version).version
        converter.aim(converter.behaviour.including(release, info.typing))


def _with_log(failure: EngineFailure, folder: OutFolder) -> BackendError:
    folder.discard()
    write_text(folder.staging / LOG, f"{TOOL} {VERSION}: {failure}\n\n{failure.log}")
    folder.publish()
    return BackendError(f"{str(failure).rstrip('.')}. The log is in {folder.path / LOG}.")
