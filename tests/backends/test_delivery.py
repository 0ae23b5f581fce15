"""The delivered command is run as a user would, and so is build_engine.py."""

import ast
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import standins
from tests.standins.driving import (
    PINS,
    PROFILES,
    batches,
    converter_for,
    opened,
    overflowing,
)
from trtbisect.backends.commands import SCRIPT, TrtexecInfo, delivery
from trtbisect.backends.protocol import Build
from trtbisect.core.candidate import PLAIN
from trtbisect.core.options import Options
from trtbisect.core.plan import Pin, Plan
from trtbisect.core.results import BackendInfo
from trtbisect.graph.write import write_model

OUT = Path("my model's.trtbisect")


def deliver(info, target, candidate, profiles=PROFILES, **settings):
    converter = converter_for(overflowing())
    write_model(converter.convert(candidate), OUT / "mixed.onnx")
    plan = Plan(converter.precision, tuple(Pin(name, "", "") for name in candidate.pins))
    (OUT / "plan.json").write_text(json.dumps(plan.to_dict()))
    options = Options(**settings)
    return delivery(
        info, target, options, converter, candidate, profiles, OUT, OUT, OUT / "a.engine"
    )


def shell(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("version", "python", "candidate", "count", "program"),
    [
        ("8.2", True, PINS, 1, "python3"),
        ("8.2", True, PLAIN, 1, "trtexec"),
        ("8.6", True, PLAIN, 2, "python3"),
        ("8.6", False, PINS, 1, "trtexec"),
        ("10.3", True, PINS, 2, "trtexec"),
        ("10.3", True, PLAIN, 1, "trtexec"),
        ("11", True, PLAIN, 1, "trtexec"),
    ],
)
def test_the_command_rebuilds_the_verified_engine(
    monkeypatch, tmp_path, version, python, candidate, count, program
):
    standin = standins.install(monkeypatch, tmp_path, version, python=python)
    profiles = [batches(1, 2), batches(3, 4)][:count]
    settings = {"backend": "trtexec", "plugins": [str(standin.plugin)], "workspace": 100}
    with opened(**settings) as backend, backend.build(Build(candidate, profiles)) as engine:
        verified = engine.file.read_bytes()
    delivered = deliver(backend.info, None, candidate, profiles, **settings)
    assert delivered.command.startswith(program)
    ran = shell(delivered.command)
    assert ran.returncode == 0, ran.stderr
    assert (OUT / "a.engine").read_bytes() == verified
    first, again = standin.records
    assert (first["flags"], first["workspace"]) == (again["flags"], again["workspace"])
    written = {file.name for file in OUT.iterdir()} - {"mixed.onnx", "plan.json", "a.engine"}
    assert written == set(delivered.files.values())


@pytest.mark.parametrize("info", [None, BackendInfo("cuda", False, "1.20.0")])
def test_with_no_tensorrt_the_command_is_for_a_current_one(info):
    delivered = deliver(info, None, PINS)
    assert shlex.split(delivered.command)[:3] == [
        "trtexec",
        f"--onnx={OUT}/mixed.onnx",
        "--stronglyTyped",
    ]
    assert "REPLACE --fp16 WITH --stronglyTyped" in delivered.instruction
    assert not delivered.files


def test_the_target_wins_over_the_backend():
    delivered = deliver(BackendInfo("tensorrt", False, "10.3.0"), (8, 2, 1), PINS)
    assert set(delivered.files.values()) == {"build_engine.py", "named.onnx"}
    assert "--workspace=1024" in delivered.command
    assert b"trtbisect" in (OUT / "build_engine.py").read_bytes()[:200]


def test_the_command_names_trtexec_as_it_can_be_started(monkeypatch, tmp_path):
    standin = standins.install(monkeypatch, tmp_path, "10.3")
    aside = standin.trtexec.rename(tmp_path / "trtexec")
    monkeypatch.setattr("trtbisect.system.trtexec._USUAL_PLACES", ("trtexec", str(aside)))
    with opened(backend="trtexec") as backend:
        for info in (backend.info, BackendInfo("tensorrt", False, "10.3.0")):
            command = deliver(info, None, PINS).command
            assert (shlex.split(command)[0], shell(command).returncode) == (str(aside), 0)


@pytest.mark.parametrize(
    ("settings", "target", "program"),
    [
        ({"jetpack": "6.2"}, (10, 3, 0), "/usr/src/tensorrt/bin/trtexec"),
        ({"jetpack": "7.2"}, (10, 16, 2), "trtexec"),
        ({"tensorrt": "10.3"}, (10, 3), "trtexec"),
    ],
)
def test_the_command_for_another_machine_names_trtexec_as_it_is_there(settings, target, program):
    here = TrtexecInfo("trtexec", False, "11.1.0", program="/opt/trtexec")
    assert shlex.split(deliver(here, target, PINS, **settings).command)[0] == program


def python36():
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = [*pyenv.glob("versions/3.6*/bin/python"), shutil.which("python3.6")]
    for python in filter(None, found):
        if subprocess.run([python, "-c", ""], capture_output=True).returncode == 0:
            return python
    pytest.skip("needs Python 3.6")


@pytest.mark.parametrize(
    ("version", "flag"), [("8.0", "STRICT_TYPES"), ("8.2", "OBEY_PRECISION_CONSTRAINTS")]
)
def test_the_script_runs_on_jetpack_4s_python(monkeypatch, tmp_path, version, flag):
    standin = standins.install(monkeypatch, tmp_path, version)
    standin.python_program("python3", python36())
    ran = shell("LC_ALL=C " + deliver(None, (8, int(version[-1])), PINS).command)
    assert ran.returncode == 0, ran.stderr
    [record] = standin.records
    assert (record["pinned"], record["flags"]) == (sorted(PINS.pins), ["FP16", flag])


def test_the_script_is_python_3_6_and_needs_only_tensorrt():
    nodes = list(ast.walk(ast.parse(SCRIPT.read_text(), feature_version=(3, 6))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert modules <= sys.stdlib_module_names - {"__future__", "dataclasses"}


@pytest.mark.parametrize(
    ("version", "plan", "words"),
    [
        ("8.2", "{", "is not a plan"),
        ("8.2", '{"schema": 1, "precision": "fp16", "pins": [{"node": "z"}]}', "has no node 'z'"),
        ("11", None, "with --tensorrt 11"),
    ],
)
def test_the_script_refuses_in_one_line(monkeypatch, tmp_path, version, plan, words):
    standins.install(monkeypatch, tmp_path, version)
    command = deliver(None, (8, 2), PINS).command
    if plan:
        (OUT / "plan.json").write_text(plan)
    ran = shell(command)
    [line] = ran.stderr.splitlines()
    assert (ran.returncode, words in line) == (1, True)
    assert not (OUT / "a.engine").exists()
