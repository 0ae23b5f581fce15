"""Choose where the verdicts come from: the emulator, an engine or the user's command."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from trtbisect.backends.protocol import Backend, EngineFailure
from trtbisect.backends.release import Release
from trtbisect.backends.select import Selection, open_backend
from trtbisect.checkup.health import has_gpu, require_sound_stack
from trtbisect.core.errors import BackendError, InputError, StopSearch
from trtbisect.core.files import write_text
from trtbisect.core.options import Options
from trtbisect.core.results import BackendInfo
from trtbisect.core.version import TOOL, VERSION
from trtbisect.graph.passes.convert import Converter
from trtbisect.verify.command import CommandVerifier
from trtbisect.verify.engine import EngineVerifier
from trtbisect.verify.journal import Journal
from trtbisect.verify.verifier import Verifier
from trtbisect.workflows.out_folder import LOG, OutFolder
from trtbisect.workflows.session import Session


@dataclass(frozen=True)
class Builders:
    backend: Backend | None = None
    prover: Backend | None = None
    """Can build an engine, but not run it."""
    notes: list[str] = field(default_factory=list)


def find_builders(session: Session) -> Builders:
    """Call it first, so that a broken machine is found before any work is done."""
    options, builders = session.options, Builders()
    wants_engine = options.check is None or "{engine}" in options.check
    names_backend = options.backend not in ("auto", "emulate") or options.ssh or options.trtexec
    if names_backend and not wants_engine:
        raise InputError("This --check is the judge, so no backend is used. Add {engine} to it.")
    if wants_engine and (options.backend != "emulate" or names_backend):
        builders = _for_target(session)
    if builders.backend:
        name = builders.backend.info.name
        require_sound_stack(name, options.ssh, options.trtexec, options.timeout)
        _aim_at(builders.backend.info, session.prepared.converter)
        return builders
    if options.check and wants_engine:
        raise InputError("--check names {engine}, but no engine can be built here. Use {model}.")
    unused = ["No engine was built, so --plugins was not used."] * bool(options.plugins)
    return replace(builders, notes=builders.notes + unused)


def _aim_at(info: BackendInfo, converter: Converter) -> None:
    """What is built must work on the TensorRT that builds it, as well as on a named target."""
    if info.name in ("tensorrt", "trtexec") and info.version and info.typing:
        release = Release.parse(info.version).version
        converter.aim(converter.behaviour.including(release, info.typing))


def _for_target(session: Session) -> Builders:
    """What is verified must be pinned in the way that the target needs."""

    def select(options: Options) -> Selection:
        opening = open_backend(
            session.prepared.converter, options, lambda: has_gpu(options.timeout)
        )
        return session.resources.enter_context(opening)

    options, target = session.options, session.target
    typing = Release(target.tensorrt).typing(options) if target and target.tensorrt else None
    selection, notes = select(options), []
    if selection.backend and typing and typing != selection.backend.info.typing:
        with suppress(InputError):
            other = select(replace(options, typing=typing))
            if other.backend and other.backend.info.typing == typing:
                return Builders(other.backend, notes=[other.reason])
        notes.append(
            f"The target needs {typing} typing, which this backend lacks, so the pins were "
            "verified under the other. To verify them on the target itself, use --ssh."
        )
    return Builders(selection.backend, selection.prover, [*notes, selection.reason])


def open_verifier(session: Session, builders: Builders, journal: Journal) -> Verifier:
    shared = (session.options, journal, session.progress)
    if session.options.check:
        return CommandVerifier(builders.backend, session.emulator, *shared, session.store.folder)
    if builders.backend:
        return EngineVerifier(builders.backend, session.emulator, *shared)
    return session.emulator


@contextmanager
def verifying(
    session: Session, builders: Builders, folder: OutFolder, command: str
) -> Iterator[Verifier]:
    """Claims the folder, in which the verifier keeps its journal until the command has finished."""
    with folder.claim(session.progress):
        journal = Journal(folder.private / f"{command}-journal")
        verifier = open_verifier(session, builders, journal)
        try:
            yield verifier
        except EngineFailure as failure:
            folder.discard()
            write_text(folder.staging / LOG, f"{TOOL} {VERSION}: {failure}\n\n{failure.log}")
            folder.publish()
            message = f"{str(failure).rstrip('.')}. The log is in {folder.path / LOG}."
            raise BackendError(message) from failure
        except StopSearch:
            raise InputError(
                f"--max-builds {session.options.max_builds} ran out before there was a result. "
                "Raise it and run again; finished builds are not repeated."
            ) from None
        if not journal.unfinished:
            journal.clear()
