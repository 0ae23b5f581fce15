"""Find trtexec on a machine, and a Python there that has the same TensorRT."""

import re
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from trtbisect.backends.commands import SCRIPT, plugin_flags, program_name
from trtbisect.backends.isolated import probe_seconds
from trtbisect.backends.logs import reason
from trtbisect.backends.plugins import find_plugins
from trtbisect.backends.release import Release
from trtbisect.backends.trtexec_output import read_device, read_release
from trtbisect.core.errors import BackendError
from trtbisect.core.options import Options
from trtbisect.system.machines import Machine
from trtbisect.system.process import Finished
from trtbisect.system.trtexec import find_trtexec

_RUNNER = SCRIPT.with_name("run_engine.py")
_SYSTEM_PYTHONS = ("python3", "/usr/bin/python3")


class Tools:
    def __init__(self, machine: Machine, options: Options) -> None:
        self.machine = machine
        self.timeout = options.timeout
        self._probe_seconds = probe_seconds(options)
        self._remote = options.ssh is not None
        self._sent: set[Path] = set()
        path = find_trtexec(machine, options.trtexec)
        if path is None:
            where = (
                f"at {options.trtexec}"
                if options.trtexec
                else "on the PATH or in /usr/src/tensorrt/bin"
            )
            raise BackendError(
                f"There is no trtexec {where} on {machine.name}. Name it with --trtexec PATH."
            )
        self._path = path
        self.program = program_name(machine, path)
        self.release, self.device = self._probe()
        self.plugins = find_plugins(machine, options)

    def _ask(self, command: Sequence[str]) -> Finished:
        finished = self.machine.run(command, self._probe_seconds)
        if finished.code is None:
            raise BackendError(
                f"{command[0]} on {self.machine.name} ran out of time while starting "
                f"({self._probe_seconds:g} s). Check the machine with `trtbisect doctor`."
            )
        return finished

    def _probe(self) -> tuple[Release, str]:
        # It prints its version and opens the GPU before it finds that there is no such engine.
        finished = self._ask([self._path, "--loadEngine=absent.engine"])
        release, device = read_release(finished.log), read_device(finished.log)
        what = f"{self._path} on {self.machine.name}"
        if release is None and finished.code not in (0, 1):
            raise BackendError(f"{what} {reason(finished)}. Check that it runs by hand.")
        if release is None or release.is_rtx:
            raise BackendError(
                f"{what} is not the trtexec of TensorRT 8.0 or later. Name that with --trtexec."
            )
        if device is None:
            raise BackendError(
                f"{what} cannot use a GPU: it {reason(finished)}. "
                "Check the driver there with `trtbisect doctor`, or use --backend emulate."
            )
        return release, device

    @cached_property
    def python(self) -> str | None:
        """One that can run our scripts. An engine loads only in the release that built it."""
        code = "import tensorrt; print('tensorrt', tensorrt.__version__)"
        for python in (*[sys.executable] * (not self._remote), *_SYSTEM_PYTHONS):
            printed = self._ask([python, "-c", code]).stdout
            found = re.search(r"(?m)^tensorrt (\S+)", printed)
            if found and Release.parse(found[1]) == self.release:
                return python
        return None

    def require_python(self, lack: str) -> str:
        if self.python is None:
            raise BackendError(
                f"The trtexec of {self.release} {lack}, and python3 on {self.machine.name} has no "
                "tensorrt module of that version. Install it (on a Jetson: python3-libnvinfer)."
            )
        return self.python

    def trtexec(self, flags: Sequence[str]) -> Finished:
        return self.machine.run([self._path, *flags], self.timeout)

    def infer(self, engine: str, flags: Sequence[str]) -> Finished:
        plugins = plugin_flags(self.release, self.plugins.paths)
        return self.trtexec([f"--loadEngine={engine}", *plugins, *flags])

    def infer_by_script(self, engine: str, flags: Sequence[str]) -> Finished:
        python = self.require_python("cannot write an output whose shape depends on the data")
        plugins = plugin_flags(self.release, self.plugins.paths)
        return self.script(python, [f"--loadEngine={engine}", *plugins, *flags], _RUNNER)

    def script(self, python: str, flags: Sequence[str], file: Path = SCRIPT) -> Finished:
        if file not in self._sent:
            self.machine.put(file, file.name, self.timeout)
            self._sent.add(file)
        return self.machine.run([python, file.name, *flags], self.timeout)
