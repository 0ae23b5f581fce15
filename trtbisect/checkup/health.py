"""The quick checks before a first real build, so that a broken machine is not blamed on a layer."""

import os
import shutil
from collections.abc import Iterator

from trtbisect.checkup import ailments
from trtbisect.checkup.facts import Facts
from trtbisect.checkup.gather import LIBRARY_SECONDS, gather, gpu_hidden
from trtbisect.checkup.system import PROBE_SECONDS, Shell
from trtbisect.core.errors import BackendError
from trtbisect.core.findings import Finding
from trtbisect.system.machines import open_machine

_JETSON_DEVICES = ("/dev/nvhost-gpu", "/dev/nvgpu")
_PROBES = {
    "tensorrt": ("cuda", "tensorrt", "tensorrt_rtx"),
    "trtexec": ("cuda", "trtexec"),
    "cuda": ("cuda",),
}


def has_gpu(timeout: float = PROBE_SECONDS) -> bool:
    """Whether there is an NVIDIA GPU to use, even if its driver is broken."""
    if gpu_hidden():
        return False
    if any(map(os.path.exists, _JETSON_DEVICES)):
        return True
    if shutil.which("nvidia-smi") is None:
        return os.path.exists("/dev/nvidia0")
    with open_machine(None) as machine:
        system = Shell(machine, None, min(timeout, PROBE_SECONDS)).driver()
    return bool(system.gpus) or any(not f.warning for f in ailments.driver_faults(Facts(system)))


def require_sound_stack(
    backend_name: str, ssh: str | None, trtexec: str | None = None, timeout: float = LIBRARY_SECONDS
) -> None:
    """Raises BackendError for a fault that this backend would meet. Unknown facts pass."""
    if backend_name not in _PROBES:
        return
    facts = gather(
        ssh, _PROBES[backend_name], trtexec=trtexec, seconds=min(timeout, LIBRARY_SECONDS)
    )
    for fault in backend_faults(facts, backend_name):
        # The backend starts its own library, and tells best why that fails.
        if not fault.warning and fault.cause is not ailments.Ailment.LIBRARY_BROKEN:
            doctor = "trtbisect doctor" + (f" --ssh {ssh}" if ssh else "")
            raise BackendError(f"{fault.message} {fault.remedy} `{doctor}` tells more.")


def backend_faults(facts: Facts, backend_name: str) -> Iterator[Finding]:
    """Only what this backend depends on: an unsuitable torch, say, does not stop a build."""
    yield from ailments.driver_faults(facts)
    if backend_name == "cuda":
        return
    build = facts.tensorrt if backend_name == "tensorrt" else facts.trtexec
    if build is None and backend_name == "tensorrt":
        yield from ailments.rtx_faults(facts, warning=False)
    elif build is None or ailments.relies_on_toolkit(build):
        yield from ailments.toolkit_faults(facts)
    yield from ailments.tensorrt_faults(facts, build, "TensorRT")
