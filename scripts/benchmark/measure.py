"""The cost of a command, child processes included."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trtbisect.system.process import run_child

ROOT = Path(__file__).resolve().parents[2]
_GRACE_SECONDS = 60


@dataclass(frozen=True)
class Cost:
    code: int | None
    """None if the time ran out, and negative after a signal."""
    seconds: float
    peak_bytes: int


def measure(command: Sequence[object], limit: float) -> tuple[Cost, str]:
    """Also returns what the command printed. It runs in the repository root, with empty caches."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        result = Path(scratch, "cost.json")
        meter = [sys.executable, "-m", "scripts.benchmark.meter", result, limit, *command]
        # Unbuffered, so that a tool that is stopped still shows how far it got.
        env = {"TMPDIR": scratch, "XDG_CACHE_HOME": scratch, "PYTHONUNBUFFERED": "1"}
        finished = run_child(list(map(str, meter)), limit + _GRACE_SECONDS, cwd=ROOT, env=env)
        if finished.code != os.EX_OK:
            raise RuntimeError(f"Measuring {command[0]} {finished.ending}: {finished.stderr}")
        return Cost(**json.loads(result.read_bytes())), finished.stdout
