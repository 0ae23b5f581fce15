"""Find plugin libraries on the machine that builds."""

import os
from dataclasses import dataclass
from pathlib import Path

from trtbisect.core.errors import InputError
from trtbisect.core.options import Options
from trtbisect.system.machines import Machine


@dataclass(frozen=True)
class Plugins:
    paths: list[str]
    identity: str


def find_plugins(machine: Machine, options: Options) -> Plugins:
    paths, sums = [], []
    for given in options.plugins:
        here = Path(given).expanduser()
        path = machine.locate(given if "/" in given else f"./{given}")
        if path is None and here.is_file():
            path = f"./{machine.fresh_name()}-{here.name}"
            machine.put(here, path, options.timeout)
        if path is None and os.path.dirname(given):
            raise InputError(
                f"There is no plugin library {given} on {machine.name}. Check the path."
            )
        # A bare name is left to the system's loader.
        paths.append(path or given)
        sums.append(machine.checksum(path) if path else given)
    return Plugins(paths, " ".join(sums))
