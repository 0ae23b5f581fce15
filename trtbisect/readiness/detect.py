"""The target that a machine is: this one, or a board over ssh."""

from dataclasses import dataclass

from trtbisect.checkup.system import Shell
from trtbisect.platforms.boards import Board, board_of_model
from trtbisect.platforms.tables import find_version
from trtbisect.platforms.targets import Target, jetpack_of_l4t
from trtbisect.system.machines import open_machine


@dataclass(frozen=True)
class Detected:
    target: Target
    board: Board | None


def detect_target(ssh: str | None, trtexec: str | None) -> Detected | None:
    """None if this machine is meant and is no Jetson."""
    with open_machine(ssh) as machine:
        shell = Shell(machine, ssh)
        system = shell.system()
        if system.jetson is None and ssh is None:
            return None
        program = shell.trtexec(system, trtexec) if trtexec or not system.tensorrt else None
    jetson = system.jetson
    l4t = find_version(jetson.l4t if jetson else None)
    jetpack = jetpack_of_l4t(l4t) if l4t else None
    # TensorRT can be upgraded apart from JetPack, so what is installed beats the table.
    installed = find_version((program and program.version) or system.tensorrt)
    return Detected(
        Target(jetpack, installed or (jetpack.tensorrt if jetpack else None)),
        board_of_model(jetson.model or "", jetson.memory) if jetson else None,
    )
