"""Child processes that have a time limit and never outlive their parent."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

CANNOT_START = (126, 127)

# Runs "$@", and kills the whole process group if stdin closes first. Only the parent holds the
# other end, so that happens however the parent dies, and it works through ssh too.
LIFELINE = (
    "exec 3<&0; (read -r _ <&3; kill -9 0) >/dev/null 2>&1 & watcher=$!; "
    '"$@" </dev/null 3<&-; code=$?; kill $watcher; exit $code'
)


@dataclass(frozen=True)
class Finished:
    code: int | None
    """None if the time ran out. Death by signal n is 128 + n, as in a shell."""
    stdout: str
    stderr: str

    @property
    def log(self) -> str:
        return self.stdout + self.stderr

    def last_words(self, default: str) -> str:
        """The last line on stderr."""
        return (self.stderr.strip().splitlines() or [default])[-1]

    @property
    def ending(self) -> str:
        """How it ended, to follow the program's name in a message."""
        if self.code is None:
            return "ran out of time"
        if self.code == 137:
            return "was killed, most likely for lack of memory"
        if self.code - 128 in set(signal.Signals):
            return f"crashed with {signal.Signals(self.code - 128).name}"
        return f"exited with code {self.code}"


def run_child(
    command: Sequence[str],
    timeout: float,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
) -> Finished:
    """`env` adds to the environment. A program that cannot start gives 126 or 127.

    A child that is given `stdin` is trusted to end by itself once that does.
    """
    if os.name == "posix" and stdin is None:
        command = ["/bin/sh", "-c", LIFELINE, "sh", *command]
    # Files rather than pipes: a grandchild that keeps a pipe open would make reading hang.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        try:
            child = subprocess.Popen(
                command,
                stdin=stdin or subprocess.PIPE,
                stdout=stdout or out,
                stderr=errors,
                cwd=cwd,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        except OSError as error:
            return Finished(127, "", str(error))
        with child:
            try:
                code = child.wait(min(timeout, 2e6))
            except subprocess.TimeoutExpired:
                return Finished(None, _text(out), _text(errors))
            finally:
                _kill_tree(child)
        return Finished(code if code >= 0 else 128 - code, _text(out), _text(errors))


def python_module(module: str, *arguments: object) -> list[str]:
    """The command that runs one of our modules in this Python, whatever the working folder."""
    package_parent = str(Path(__file__).parents[2])
    start = (
        f"import sys; sys.path[:] = [*filter(None, sys.path), {package_parent!r}]; import runpy; "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-c", start, *map(str, arguments)]


def _kill_tree(child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(child.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        child.kill()
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
