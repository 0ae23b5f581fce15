"""Find trtexec and read its version. `doctor` needs this even where onnxruntime is broken."""

import re

from trtbisect.platforms.tables import Version, packed_version
from trtbisect.system.machines import Machine

_USUAL_PLACES = ("trtexec", "/usr/src/tensorrt/bin/trtexec")


def find_trtexec(machine: Machine, given: str | None) -> str | None:
    if given:
        return machine.locate(given, f"./{given}", f"{given}/trtexec", f"{given}/bin/trtexec")
    return machine.locate(*_USUAL_PLACES)


def trtexec_version(log: str) -> Version | None:
    found = re.search(r"\[TensorRT v([0-9]{4,6})\]", log)
    return packed_version(found[1]) if found else None
