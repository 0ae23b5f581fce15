"""The tools that are compared, and how each is started."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trtbisect.core.options import Options
from trtbisect.workflows.out_folder import MIXED

OURS, RESCALING, AUTOCAST = "trtbisect", "rescale", "autocast"

_REQUIREMENTS = Path(__file__).with_name("peer-requirements.txt")


@dataclass(frozen=True)
class Task:
    model: Path
    inputs: Path
    folder: Path

    @property
    def output(self) -> Path:
        return self.folder / MIXED


@dataclass(frozen=True)
class Tool:
    title: str
    arguments: Callable[[Task], list[object]]
    """For `python -m`."""
    count_trials: Callable[[Task, str], int]
    """Given what the tool printed."""
    limit: float
    """The default time limit for one model, in seconds."""
    in_peer_environment: bool = False


def trtbisect_arguments(task: Task) -> list[object]:
    options = ["--backend=emulate", "--inputs", task.inputs, "--out", task.folder]
    return ["trtbisect", "run", task.model, *options]


def _trtbisect_trials(task: Task, log: str) -> int:
    report = task.folder / "report.json"
    return len(json.loads(report.read_bytes())["trials"]) if report.exists() else 0


def _autocast_arguments(task: Task) -> list[object]:
    files = ["--onnx_path", task.model, "--output_path", task.output]
    return ["modelopt.onnx.autocast", *files, "--calibration_data", task.inputs, "--keep_io_types"]


def _script(name: str, *extra: object) -> Callable[[Task], list[object]]:
    return lambda task: [f"scripts.benchmark.{name}", task.model, task.inputs, task.output, *extra]


TOOLS = {
    OURS: Tool("trtbisect", trtbisect_arguments, _trtbisect_trials, 600),
    RESCALING: Tool(
        "trtbisect --repair rescale",
        lambda task: [*trtbisect_arguments(task), "--repair=rescale"],
        _trtbisect_trials,
        600,
    ),
    AUTOCAST: Tool("ModelOpt AutoCast", _autocast_arguments, lambda task, log: 0, 600, True),
    "onnxconverter": Tool(
        "onnxconverter-common",
        _script("onnxconverter", Options().tolerance),
        lambda task, log: log.count("Running attempt"),
        120,
        True,
    ),
    "prefix": Tool(
        "Prefix bisection (Polygraphy's method)",
        _script("prefix"),
        lambda task, log: log.count("Trial with"),
        120,
    ),
}


def peer_python(work_dir: Path) -> Path:
    """The peers pin older releases of onnx and onnxruntime, so they get an environment."""
    folder = work_dir / "venv"
    python, installed = folder / "bin" / "python", folder / _REQUIREMENTS.name
    wanted = _REQUIREMENTS.read_text()
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing the peers into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--requirement", _REQUIREMENTS]
        subprocess.run(install, check=True)
        installed.write_text(wanted)
    return python
