"""What every backend offers: a build request in, something that runs samples out."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from trtbisect.core.arrays import Arrays
from trtbisect.core.candidate import Candidate
from trtbisect.core.results import BackendInfo, Binding
from trtbisect.samples.profiles import Profile
from trtbisect.system.store import Stored


class EngineFailure(Exception):
    """A build or a run failed, crashed or ran out of time. That says nothing about the pins."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class RunFailure(Exception):
    """The candidate itself broke on a sample, as when a NaN is used as an index."""


@dataclass(frozen=True)
class Build:
    candidate: Candidate
    profiles: Sequence[Profile] = ()
    """These name the dynamic inputs only."""
    marked: Sequence[str] = ()
    """Top-level float tensors to return as well. That changes fusion, so never for a verdict."""


@dataclass(frozen=True)
class Job:
    """One run. Only the emulator can repeat the reference's noise, so others use just `feeds`."""

    feeds: Stored
    seed: int = 0
    iterations: int = 0


class Engine(Protocol):
    @property
    def file(self) -> Path | None:
        """The serialised engine, on this machine until the engine is closed."""

    def run(self, jobs: Sequence[Job]) -> Iterator[Arrays]:
        """One result per job, by the model's own tensor names, with floats as fp32."""

    def latency(self, job: Job) -> float | None:
        """The median time of a run in milliseconds, if this is real hardware."""

    def bindings(self, job: Job) -> list[Binding]:
        """The engine's inputs and outputs at this job's shapes, if it has buffers."""


class Backend(Protocol):
    @property
    def info(self) -> BackendInfo: ...

    @property
    def identity(self) -> str:
        """Everything about the backend that could change a result: versions, GPU, settings."""

    def build(self, build: Build) -> AbstractContextManager[Engine]: ...

    def load(self, engine: Path) -> AbstractContextManager[Engine]:
        """An engine that the user built."""
