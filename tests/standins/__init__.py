"""Strict stand-ins for the `tensorrt` module and for trtexec, from 8.0 to 11.

    standin = install(monkeypatch, tmp_path, "10.3", faults=[Wrong("mlp/relu")])
    ...
    assert standin.builds == 3

site/ holds what the product meets. It needs only the standard library of Python 3.6, and so starts
quickly. Parsing and arithmetic are done for it by a thread of the test's process (service.py).
"""

import json
import os
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

from tests.standins import service
from tests.standins.faults import BuildTrouble, Flaky, RunTrouble, Wrong
from tests.standins.reading import PLUGIN_DOMAIN, PLUGIN_OP

__all__ = [
    "PLUGIN_DOMAIN",
    "PLUGIN_OP",
    "VERSIONS",
    "BuildTrouble",
    "Flaky",
    "RunTrouble",
    "StandIn",
    "Wrong",
    "install",
]

VERSIONS = {
    "8.0": "8.0.1.6",
    "8.2": "8.2.1.9",
    "8.5": "8.5.2.2",
    "8.6": "8.6.2",
    "10.3": "10.3.0",
    "10.4": "10.4.0",
    "11": "11.1.0.106",
}
SITE = Path(__file__).with_name("site")

_NVIDIA_SMI = """case "$*" in
  -L|--list-gpus) echo 'GPU 0: Stand-in GPU (UUID: GPU-0)';;
  *--query-gpu=*)
    for word; do case $word in --query-gpu=*) fields=${word#*=};; esac; done
    echo "$fields" | sed -e 's/,/, /g; s/driver_version/580.65.06/; s/compute_cap/8.6/' \\
      -e 's/memory\\.[a-z]*/8192/g; s/index/0/; s/uuid/GPU-0/; s/\\(gpu_\\)*name/Stand-in GPU/';;
  *) echo '| NVIDIA-SMI 580.65.06   Driver Version: 580.65.06   CUDA Version: 13.0 |';;
esac"""


class StandIn:
    def __init__(self, folder, settings):
        self.bin = folder / "bin"
        self.trtexec = self.bin / "trtexec"
        self.plugin = folder / "libstandin_plugin.so"
        """Once this is loaded, PLUGIN_OP in PLUGIN_DOMAIN computes x / (1 + |x|)."""
        self.environment = {"STANDIN_SETTINGS": str(folder / "settings.json")}
        self._settings = settings

    def plant(self, *faults):
        """Replaces the faults, from the next process on."""
        self._settings["faults"] = [{"kind": type(f).__name__, **asdict(f)} for f in faults]
        Path(self.environment["STANDIN_SETTINGS"]).write_text(json.dumps(self._settings))

    def events(self, kind):
        lines = Path(self._settings["log"]).read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    @property
    def records(self):
        """For each build that began: strong, low, pinned, marked, flags, profiles, workspace,
        cached, model and pid. `low` and `pinned` list the nodes in 16 bits and in fp32."""
        return self.events("build")

    @property
    def builds(self):
        return len(self.records)

    @property
    def runs(self):
        return len(self.events("run"))

    def program(self, name, body):
        path = self.bin / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def python_program(self, name, *command):
        """A program that finds the stand-in module whatever its environment."""
        variables = {**self.environment, "PYTHONPATH": str(SITE)}
        words = [*(f"{key}={value}" for key, value in variables.items()), *map(str, command)]
        self.program(name, f'exec env {shlex.join(words)} "$@"')


def install(
    monkeypatch, tmp_path, version, *, python=True, trtexec=True, faults=(), gpu=True, toolkit=True
):
    """With `gpu=False` the libraries are there, but fail as they do with no driver.

    With `toolkit=False` there is only the driver, and libcudart is found only in `tmp_path`.
    """
    folder = tmp_path / f"tensorrt-{version}"
    (folder / "bin").mkdir(parents=True)
    (folder / "log").touch()
    settings = {
        "version": VERSIONS[version],
        "gpu": gpu,
        "toolkit": toolkit,
        "home": str(tmp_path),
        "log": str(folder / "log"),
        "service": service.address(),
    }
    standin = StandIn(folder, settings)
    standin.plant(*faults)
    standin.plugin.write_text("stand-in plugin")
    monkeypatch.setenv("PATH", str(standin.bin), prepend=os.pathsep)
    # Each build and run is a new process, and must not compile its imports again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    if gpu:
        standin.program("nvidia-smi", _NVIDIA_SMI)
    if trtexec:
        standin.python_program("trtexec", sys.executable, "-S", "-m", "standin_trtexec")
    if python:
        standin.python_program("python3", sys.executable)
        monkeypatch.syspath_prepend(SITE)
        monkeypatch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)
        monkeypatch.setenv("STANDIN_SETTINGS", standin.environment["STANDIN_SETTINGS"])
    return standin
