"""Run the probes, and put their answers together."""

import os
import platform
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from trtbisect.checkup.facts import CudaDriver, Facts, OnnxRuntime, Probe, TensorRt, Torch
from trtbisect.checkup.privacy import anonymous, local_names
from trtbisect.checkup.probes.reporting import reported
from trtbisect.checkup.system import PROBE_SECONDS, Shell
from trtbisect.system.machines import open_machine
from trtbisect.system.process import python_module, run_child

# Importing torch from a Jetson's SD card takes most of a minute.
LIBRARY_SECONDS = 120.0

# For each field of Facts: its type, and its probe's module and arguments.
_LIBRARIES: dict[str, tuple[type[Probe], list[str]]] = {
    "torch": (Torch, ["torch"]),
    "onnxruntime": (OnnxRuntime, ["onnxruntime"]),
    "cuda": (CudaDriver, ["cuda"]),
    "tensorrt": (TensorRt, ["tensorrt", "tensorrt"]),
    "tensorrt_rtx": (TensorRt, ["tensorrt", "tensorrt_rtx"]),
}
EVERYTHING = (*_LIBRARIES, "trtexec", "builder")


def gpu_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().split(",")[0] in ("", "-1")


def gather(
    ssh: str | None = None,
    wanted: Collection[str] = EVERYTHING,
    *,
    trtexec: str | None = None,
    seconds: float = LIBRARY_SECONDS,
) -> Facts:
    """`wanted` names fields of `Facts`. With "builder" among them, TensorRT is started too."""
    with open_machine(ssh) as machine:
        shell = Shell(machine, ssh, min(seconds, PROBE_SECONDS))
        system = shell.system()
        program = shell.trtexec(system, trtexec) if "trtexec" in wanted else None
    facts = Facts(system, remote=ssh is not None, trtexec=program)
    if facts.remote:
        return facts
    facts = replace(facts, python=platform.python_version(), gpu_hidden=gpu_hidden())
    start = ["start"] if "builder" in wanted and facts.gpus else []

    def probe(name: str) -> Any:
        kind, (module, *arguments) = _LIBRARIES[name]
        return _probe(kind, module, [*arguments, *start], seconds)

    names = [name for name in _LIBRARIES if name in wanted]
    with ThreadPoolExecutor(2) as pool:  # More at once could exhaust a small board's memory.
        return replace(facts, **dict(zip(names, pool.map(probe, names), strict=True)))


def _probe(kind: type[Probe], module: str, arguments: list[str], seconds: float) -> Probe | None:
    """None if the library is not installed."""
    finished = run_child(python_module(f"{__package__}.probes.{module}", *arguments), seconds)
    found = reported(finished.stdout)
    if "error" in found:
        found["error"] = anonymous(found["error"], local_names())
    if finished.code != 0:
        found["stopped"] = finished.ending
    return kind(**found) if found else None
