import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.standins.driving import ends
from trtbisect.system.machines import local_machine
from trtbisect.system.process import CANNOT_START, python_module, run_child

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses a POSIX shell")


@pytest.mark.parametrize(
    ("script", "code", "ending"),
    [
        ("exit 3", 3, "exited with code 3"),
        ("ulimit -c 0; kill -SEGV $$", 139, "crashed with SIGSEGV"),
        ("kill -KILL $$", 137, "was killed, most likely for lack of memory"),
    ],
)
def test_endings(script, code, ending):
    finished = run_child(["sh", "-c", script], 60)
    assert (finished.code, finished.ending) == (code, ending)


def test_output_folder_and_environment(tmp_path):
    script = r'cat; printf "$WORD \377"; pwd >&2'
    finished = run_child(["sh", "-c", script], 60, cwd=tmp_path, env={"WORD": "hello"})
    assert (finished.stdout, finished.stderr.strip()) == ("hello \ufffd", str(tmp_path))


def test_a_missing_program_cannot_start():
    assert run_child(["./absent"], 60).code in CANNOT_START


@pytest.mark.parametrize(("last_step", "limit", "code"), [("wait", 0.5, None), ("true", 60, 0)])
def test_grandchildren_do_not_outlive_the_call(last_step, limit, code):
    finished = run_child(["sh", "-c", f"sleep 600 & echo $!; {last_step}"], limit)
    assert finished.code == code
    assert all(ends(int(pid)) for pid in finished.stdout.split())


def test_a_child_dies_with_a_parent_that_is_killed():
    child = ["sh", "-c", "echo $$ > pid.new; mv pid.new pid; exec sleep 600"]
    code = f"from trtbisect.system.process import run_child; run_child({child!r}, 600)"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        while not Path("pid").exists() and parent.poll() is None:
            time.sleep(0.02)
        parent.kill()
    assert ends(int(Path("pid").read_text()))


def test_our_modules_are_not_shadowed_by_the_working_folder():
    Path("json.py").write_text("raise SystemExit('shadowed')")
    finished = run_child(python_module("trtbisect.backends.build_engine", "--help"), 60)
    assert "--saveEngine" in finished.stdout


def test_the_local_machine_copies_the_users_files_and_cleans_up():
    Path("engine").write_bytes(b"mine")
    with local_machine() as machine:
        machine.put(Path("engine"), "copy", 60)
        machine.run(["sh", "-c", "echo more >> copy"], 60)
        assert machine.take("c*", 60) == {"copy": b"minemore\n"}
        assert machine.locate("./absent", "./engine") == str(Path("engine").absolute())
    assert Path("engine").read_bytes() == b"mine"
    assert not machine.folder.exists()
