"""The user's own command as the judge of a set of pins."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from trtbisect.backends.protocol import Backend, Build, EngineFailure
from trtbisect.core.candidate import FP32, Candidate
from trtbisect.core.errors import BackendError
from trtbisect.core.files import copy_file
from trtbisect.core.plan import Pins
from trtbisect.core.results import BackendInfo
from trtbisect.graph.places import make_plan
from trtbisect.graph.write import write_model
from trtbisect.reference.prepared import PreparedModel
from trtbisect.samples.flags import trtexec_shapes
from trtbisect.search.bisection import Outcome
from trtbisect.system.process import CANNOT_START, run_child
from trtbisect.system.store import save_npz
from trtbisect.verify.engine import Tested, Unit
from trtbisect.verify.journal import digest, file_digest

_CANNOT_TELL = 125


class CheckOracle:
    """Exit codes mean what they do to `git bisect run`."""

    def __init__(
        self,
        command: str,
        prepared: PreparedModel,
        backend: Backend | None,
        scratch: Path,
        timeout: float,
    ) -> None:
        self._command = command
        self._prepared = prepared
        self._backend = backend
        self._folder = scratch / "candidate"
        self._timeout = timeout
        self.info = backend.info if backend else BackendInfo("check", emulated=False)
        scripts = [
            Path(word) for word in re.findall(r"[^\s'\"=]+", command) if os.path.isfile(word)
        ]
        self.identity = digest(
            command, os.getcwd(), file_digest(scripts), backend and backend.identity
        )

    def test(self, pins: Pins | None, unit: Unit, keep: Path) -> Tested:
        prepared = self._prepared
        chosen = frozenset(prepared.converter.lowering) if pins is None else pins
        shutil.rmtree(self._folder, ignore_errors=True)
        sample = unit.cases[-1].sample
        values = {
            "model": self._folder / "mixed.onnx",
            "plan": self._folder / "plan.json",
            "inputs": self._folder / "inputs.npz",
            "batch": sample.batch or 1,
            "shapes": trtexec_shapes(sample.shapes),
        }
        write_model(
            prepared.converter.convert(Candidate.pinning(chosen)), self._folder / "mixed.onnx"
        )
        if "{inputs}" in self._command:
            save_npz(self._folder / "inputs.npz", sample.load())
        plan = make_plan(prepared.flow, prepared.precision, dict.fromkeys(chosen, ""))
        plan.save(self._folder / "plan.json")
        with contextlib.ExitStack() as stack:
            file = None
            if self._backend:
                file = stack.enter_context(
                    self._backend.build(
                        Build((FP32 if pins is None else Candidate.pinning(pins)), unit.profiles)
                    )
                ).file
            tested = self._call(values | {"engine": file})
            if file and tested.outcome is Outcome.GOOD:
                copy_file(file, keep)
        return tested

    def _call(self, values: dict[str, object]) -> Tested:
        def quoted(match: re.Match[str]) -> str:
            value = str(values[match[2]])
            if shlex.quote(value) == value:
                return f"{match[1]}{value}{match[1]}"
            return shlex.quote(value) if os.name == "posix" else subprocess.list2cmdline([value])

        # Quotes that the user put around a placeholder give way to ours, if any are needed.
        line = re.sub(rf"""(['"]?)\{{({"|".join(values)})\}}\1""", quoted, self._command)
        shell = ["/bin/sh", "-c"] if os.name == "posix" else ["cmd", "/c"]
        finished = run_child([*shell, line], self._timeout)
        if finished.code in CANNOT_START:
            reason = finished.last_words(finished.ending)
            raise BackendError(f"The --check command could not start ({reason}). Check its path.")
        if finished.code is None or finished.code >= _CANNOT_TELL:
            raise EngineFailure(f"the --check command {finished.ending}", finished.log)
        outcome = Outcome.BAD if finished.code else Outcome.GOOD
        said = "".join(f" ({line[:200]})" for line in finished.log.strip().splitlines()[-1:])
        message = f"the --check command {finished.ending}{said}"
        return Tested(outcome, message=message, log=finished.log)
