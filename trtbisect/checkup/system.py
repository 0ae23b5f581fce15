"""Probes that need only a shell, and so work on a board that has nothing of ours installed."""

import platform
import re
import shutil
from dataclasses import replace

from trtbisect.checkup.facts import Gpu, Jetson, System, TensorRt
from trtbisect.checkup.privacy import anonymous, local_names
from trtbisect.platforms.boards import board_of_model
from trtbisect.platforms.tables import dotted, find_version
from trtbisect.platforms.targets import jetpack_of_l4t
from trtbisect.system.machines import Machine
from trtbisect.system.process import CANNOT_START, Finished
from trtbisect.system.trtexec import find_trtexec, trtexec_version

PROBE_SECONDS = 30.0

_NVCCS = ("nvcc", "/usr/local/cuda/bin/nvcc")
_PCI_CARD = (
    'for d in /sys/bus/pci/devices/*; do read -r v < "$d/vendor"; read -r c < "$d/class"; '
    'case "$v $c" in "0x10de 0x03"*) exit 0;; esac; done; exit 1'
)


class Shell:
    """Runs each probe as a child with a time limit, and keeps names out of what it reports."""

    def __init__(self, machine: Machine, ssh: str | None, seconds: float = PROBE_SECONDS) -> None:
        self._machine = machine
        self._ssh = ssh
        self._seconds = seconds

    def system(self) -> System:
        packages = parse_packages(self._text("dpkg-query", "-W", "libnvinfer*", "nvidia-l4t-core"))
        tensorrt, cuda = packaged_tensorrt(packages)
        nvcc = self._machine.locate(*_NVCCS)
        toolkit = re.search(
            r"release ([0-9]+\.[0-9]+)", self._text(nvcc, "--version") if nvcc else ""
        )
        system = replace(
            self.driver(),
            os=self._os(),
            toolkit=toolkit[1] if toolkit else None,
            tensorrt=tensorrt,
            tensorrt_cuda=cuda,
            jetson=parse_jetson(
                self._text("cat", "/etc/nv_tegra_release"),
                self._text("cat", "/proc/device-tree/model"),
                self._text("cat", "/proc/meminfo"),
                packages,
            ),
        )
        if system.jetson is None:
            return system
        # Before JetPack 6 there is no nvidia-smi, and after it a Jetson does not depend on one.
        board = board_of_model(system.jetson.model or "", None)
        gpu = Gpu(board.title, dotted(board.sm)) if board else Gpu("Jetson")
        return replace(system, gpus=system.gpus or [gpu], driver_error=None, card=True)

    def driver(self) -> System:
        """The part that nvidia-smi tells."""
        # Drivers before 510 refuse to be asked for compute_cap.
        for columns in (",compute_cap", ""):
            query = f"--query-gpu=name,driver_version,memory.total{columns}"
            finished = self._run("nvidia-smi", query, "--format=csv,noheader,nounits")
            if finished.code in (0, None, *CANNOT_START):
                break
        gpus, driver = parse_gpus(finished.stdout)
        if gpus or finished.code in (0, *CANNOT_START):
            return System(gpus=gpus, driver=driver, card=bool(gpus))
        card = finished.code is None or self._run("sh", "-c", _PCI_CARD).code == 0
        return System(driver_error=self._complaint(finished), card=card)

    def trtexec(self, system: System, path: str | None = None) -> TensorRt | None:
        program = find_trtexec(self._machine, path)
        if program is None:
            return None
        finished = self._run(program, "--help")
        if found := trtexec_version(finished.log):
            packaged = find_version(system.tensorrt) or ()
            return TensorRt(
                dotted(found), cuda=system.tensorrt_cuda if packaged[:2] == found[:2] else None
            )
        return TensorRt(error=self._complaint(finished) if finished.code != 0 else None)

    def _os(self) -> str | None:
        if self._ssh is None:
            return f"{platform.system()} {platform.machine()}"
        return (self._text("uname", "-sm").splitlines() or [""])[-1] or None

    def _run(self, *command: str) -> Finished:
        if self._ssh is None and shutil.which(command[0]) is None:
            return Finished(CANNOT_START[1], "", "")
        return self._machine.run(command, self._seconds)

    def _text(self, *command: str) -> str:
        return self._run(*command).stdout

    def _complaint(self, finished: Finished) -> str:
        if finished.code is None or not finished.log.strip():
            return f"it {finished.ending}"
        names = local_names()
        if self._ssh is not None:
            names += [*self._ssh.split("@"), *self._text("sh", "-c", "id -un; uname -n").split()]
        return anonymous(finished.log, names)


def parse_gpus(listing: str) -> tuple[list[Gpu], str | None]:
    """The GPUs and the driver's version. A Jetson writes "[N/A]" for what it lacks."""
    gpus, driver = [], None
    for line in listing.splitlines():
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) in (3, 4) and re.fullmatch(r"[0-9.]+|\[?N/A\]?", cells[1]):
            memory, sm = (find_version(cell) for cell in (*cells, "")[2:4])
            gpus.append(Gpu(cells[0], dotted(sm) if sm else None, memory[0] if memory else None))
            driver = cells[1] if find_version(cells[1]) else None
    return gpus, driver


def parse_packages(listing: str) -> dict[str, str]:
    """From `dpkg-query -W`, which leaves the version out where a package is not installed."""
    return dict(re.findall(r"(?m)^([\w.+-]+)(?::\w+)?\t(\S+)", listing))


def packaged_tensorrt(packages: dict[str, str]) -> tuple[str | None, str | None]:
    """The newest libnvinfer's version, and the CUDA that it was built for."""
    installed = [
        (number, text)
        for name, text in packages.items()
        if re.fullmatch(r"libnvinfer[0-9]+", name) and (number := find_version(text))
    ]
    if not installed:
        return None, None
    number, text = max(installed)
    cuda = find_version(text.partition("+cuda")[2])
    return dotted(number[:3]), dotted(cuda) if cuda else None


def parse_jetson(release: str, model: str, meminfo: str, packages: dict[str, str]) -> Jetson | None:
    """None on any other machine."""
    written = re.search(r"R([0-9]{1,4}) \(release\), REVISION: ([0-9.]+)", release)
    l4t = find_version(".".join(written.groups()) if written else packages.get("nvidia-l4t-core"))
    name = (model.replace("\0", "").strip().splitlines() or [""])[-1]  # After any login greeting.
    if l4t is None and "jetson" not in name.lower():
        return None
    jetpack = jetpack_of_l4t(l4t) if l4t else None
    kib = re.search(r"MemTotal:\s*([0-9]{1,15}) kB", meminfo)
    return Jetson(
        name if re.search(r"(?i)jetson|nvidia|quill", name) or board_of_model(name, None) else None,
        dotted(l4t) if l4t else None,
        str(jetpack) if jetpack else None,
        int(kib[1]) << 10 if kib else None,
    )
