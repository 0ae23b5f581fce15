"""Under stress, earlier results stay whole and the next run works."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

OUT = Path("model.trtbisect")
RUN = ["run", "model.onnx", "--backend=emulate", "--repair=pins"]

# Runs the command in forks, each killed at the next of the moments when a file is renamed.
KILLER = """
import itertools, os, signal, sys
import trtbisect.workflows.run
from trtbisect.cli.main import invoke

def doomed(turn, real=os.replace, count=itertools.count()):
    def replace(*paths, **more):
        if next(count) == turn:
            os.kill(os.getpid(), signal.SIGKILL)
        real(*paths, **more)
    os.replace = replace

for turn in itertools.count():
    if not os.fork():
        doomed(turn)
        sys.stdout = open(os.devnull, "w")
        invoke(sys.argv[1:])
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    if not input():
        break
"""


def assert_whole():
    onnx.checker.check_model(OUT / "mixed.onnx", full_check=True)
    assert json.loads((OUT / "plan.json").read_text())["pins"]
    assert json.loads((OUT / "report.json").read_text())["verdict"] == "fixed"
    assert (OUT / "report.html").read_text().rstrip().endswith("</html>")


def snapshot():
    return {path.name: path.read_bytes() for path in OUT.glob("[!.]*")}


@pytest.fixture(autouse=True)
def earlier_run(zoo, emulated):
    zoo("example")
    emulated()


def test_a_kill_at_every_write():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"TMPDIR": os.getcwd()}
    kills = 0
    with subprocess.Popen([sys.executable, "-c", KILLER, *RUN], env=environment, **pipes) as killer:
        while (code := int(killer.stdout.readline())) == -signal.SIGKILL:
            kills += 1
            assert_whole()
            print("again", file=killer.stdin, flush=True)
        print(file=killer.stdin, flush=True)
    assert (code, kills >= 8) == (0, True)
    assert_whole()
    assert not list(OUT.rglob("*.partial"))


@pytest.mark.parametrize("turn", range(4))
def test_a_full_disk(turn, cli, emulated, monkeypatch):
    before, calls = snapshot(), iter(range(99))

    def fsync(descriptor):
        if next(calls) == turn:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        cli(*RUN, "--seed=2").refused("No space left", code=3)
    assert snapshot() == before
    emulated()


def test_a_read_only_folder(cli, monkeypatch):
    before = snapshot()
    OUT.chmod(0o555)
    if os.geteuid() == 0:  # No permission stops root.
        monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    cli(*RUN).refused("written to")
    OUT.chmod(0o755)
    assert snapshot() == before


def test_two_runs_at_once():
    command = [sys.executable, "-m", "trtbisect", *RUN]
    runs = [
        subprocess.Popen([*command, flag], stdout=subprocess.DEVNULL)
        for flag in ("--headroom=2", "--headroom=3000")
    ]
    assert [run.wait() for run in runs] == [0, 0]
    assert_whole()
    pins = [pin["node"] for pin in json.loads((OUT / "plan.json").read_text())["pins"]]
    assert pins == json.loads((OUT / "report.json").read_text())["pinned"]
    assert set(pins) == {
        node.name for node in onnx.load(OUT / "mixed.onnx").graph.node if node.doc_string
    }


def in_own_mounts(script):
    """Runs a shell script that may mount things, unseen by the rest of the machine."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("This machine allows no private mounts.")
    run = shlex.join([sys.executable, "-m", "trtbisect", *RUN])
    script = f'run() {{ {run} "$@" >/dev/null; echo $?; }}; set -e; {script}'
    done = subprocess.run(["unshare", "-rm", "bash", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def test_a_disk_that_really_fills():
    done = in_own_mounts(f"""
        mkdir disk; mount -t tmpfs -o size=16m none disk; cp -r {OUT} disk/out
        ! head -c 16m /dev/zero > disk/filler 2>/dev/null
        truncate -s -64k disk/filler
        run --out disk/out --seed 2 || true
        diff -r -x '.*' {OUT} disk/out
        rm disk/filler; run --out disk/out""")
    assert done.stdout.split() == ["3", "0"]
    assert "No space left" in done.stderr


def test_a_folder_that_is_really_read_only():
    before = snapshot()
    done = in_own_mounts(f"mount --bind {OUT} {OUT}; mount -o remount,bind,ro {OUT}; run || true")
    assert done.stdout.split() == ["2"]
    assert "written to" in done.stderr
    assert snapshot() == before
