"""Find trtexec and read its version. `doctor` needs this even where onnxruntime is broken."""

import re

from trtbisect.system.machines import Machine

_USUAL_PLACES = ("trtexec", "/usr/src/tensorrt/bin/trtexec")


def find_trtexec(machine: Machine, given: str | None) -> str | None:
    if given:
        return machine.locate(given, f"./{given}", f"{given}/trtexec", f"{given}/bin/trtexec")
    return machine.locate(*_USUAL_PLACES)


def trtexec_version(log: str) -> tuple[int, ...] | None:
    """Its banner writes 8.5.2 as v8502, and 10.3.0 as v100300."""
    found = re.search(r"\[TensorRT v([0-9]{4,6})\]", log)
    if found is None:
        return None
    major, rest = divmod(int(found[1]), 1000 if len(found[1]) == 4 else 10000)
    return (major, *divmod(rest, 100))
