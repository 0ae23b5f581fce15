"""What `precheck` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from trtbisect.core.label import Label
from trtbisect.core.precision import Precision
from trtbisect.core.results import BackendInfo, Result, SamplesInfo
from trtbisect.core.score import Score


class Obstacle(Label):
    UNSUPPORTED_OPERATOR = "unsupported_operator"
    UNSUPPORTED_ATTRIBUTE = "unsupported_attribute"
    UNSUPPORTED_TYPE = "unsupported_type"
    NARROWED_TYPE = "narrowed_type"
    OPSET = "opset"
    PROFILE = "profile"
    MEMORY = "memory"
    BOARD = "board"
    CLAMPED_WEIGHT = "clamped_weight"
    UNKNOWN = "unknown"


class Status(Label):
    """From best to worst. Only `fail` changes the exit code."""

    OK = "ok"
    WARNING = "warning"
    UNKNOWN = "unknown"
    FAIL = "fail"


@dataclass(frozen=True)
class Check:
    name: str
    """board, operators, profile, memory or precision."""
    status: Status
    summary: str


@dataclass(frozen=True)
class TargetInfo:
    """None stands for unknown."""

    description: str
    jetpack: str | None = None
    tensorrt: str | None = None
    board: str | None = None
    detected: bool = False


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes. The board's memory is shared with the CPU."""

    weights: int
    activations: int
    workspace: int
    total: int
    board: int | None
    shapes: str
    complete: bool
    """False if some sizes are open, which makes the total a lower bound."""
    estimate: bool = True


@dataclass(frozen=True)
class ClampedWeight:
    name: str
    node: str
    op: str
    peak: float
    count: int
    """How many of its values lie beyond the 16-bit range."""


@dataclass(frozen=True)
class JetPackRow:
    """One line of `--jetpack all`: the JetPacks that share a TensorRT and a set of boards."""

    jetpack: str
    tensorrt: str | None
    status: Status
    board: Status
    operators: Status
    precision: Status
    blockers: list[str]


@dataclass(frozen=True, kw_only=True)
class PrecheckResult(Result):
    command = "precheck"
    model: Path
    precision: Precision
    target: TargetInfo
    summary: str
    checks: list[Check]
    tolerance: float
    memory: MemoryEstimate | None = None
    backend: BackendInfo | None = None
    """This, `samples` and `score` are None if the emulator could not run the model."""
    samples: SamplesInfo | None = None
    score: Score | None = None
    clamped_weights: list[ClampedWeight] = field(default_factory=list)
    pinning: str | None = None
    """How pins are applied on this TensorRT."""
    jetpacks: list[JetPackRow] = field(default_factory=list)
    next_command: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    invocation: str = ""
    files: dict[str, Path] = field(default_factory=dict)
