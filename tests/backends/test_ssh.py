"""trtexec on another machine, through a real sshd."""

import shutil
import subprocess
import sys
import time

import pytest

from tests import standins
from tests.standins.driving import PINS, PROFILES, ends, is_right, job, opened, outputs_of
from tests.standins.sshd import HOST, Sshd
from trtbisect.backends.protocol import Build
from trtbisect.core.candidate import PLAIN
from trtbisect.core.errors import BackendError, InputError
from trtbisect.system import machines
from trtbisect.system.machines import open_machine

SLEEPER = ["sh", "-c", 'echo $$ > "$HOME/pid.new"; mv "$HOME/pid.new" "$HOME/pid"; exec sleep 600']


@pytest.fixture
def board(monkeypatch, tmp_path):
    """JetPack 4.6.1."""
    standin = standins.install(monkeypatch, tmp_path, "8.2")
    with Sshd(monkeypatch, tmp_path, standin) as sshd:
        sshd.standin = standin
        yield sshd


def eventually(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False


def test_a_jetson_is_debugged_with_the_model_sent_once(board):
    (board.home / "tools").mkdir()
    board.standin.trtexec.rename(board.home / "tools" / "trtexec")
    shutil.copy(board.standin.plugin, ".")
    with opened(ssh=HOST, trtexec="~/tools", plugins=[board.standin.plugin.name]) as backend:
        assert not is_right(outputs_of(backend, PLAIN))
        with backend.build(Build(PINS, PROFILES)) as engine:
            assert is_right(next(engine.run([job()])))
            assert engine.file.read_bytes().startswith(b"ftrt")
        [scratch] = board.tmp.iterdir()
        assert not list(scratch.glob("*.engine"))
    calls = board.calls.read_text()
    assert calls.count("cat > named.onnx") == calls.count(".input'") == 1
    assert not list(board.tmp.iterdir())


def test_words_bytes_and_exit_codes_arrive_unchanged(board, tmp_path):
    word, data = 'it\'s $HOME; `x` "*"', bytes(range(256)) * 100
    with open_machine(HOST) as machine:
        finished = machine.run(["sh", "-c", 'printf %s "$0"; exit 255', word], 60)
        assert (finished.code, finished.stdout.endswith(word)) == (254, True)
        machine.write(data, "-odd name.raw", 60)
        assert machine.take("*.raw", 60) == {"-odd name.raw": data}
        assert machine.take("*.raw", 60) == {}
        assert machine.locate("no-such-program", "trtexec") == str(board.standin.trtexec)


def test_a_command_that_runs_out_of_time_dies_over_there(board):
    with open_machine(HOST) as machine:
        assert machine.run(SLEEPER, 1.5).code is None
    pid = board.home / "pid"
    assert not pid.exists() or ends(int(pid.read_text()))


def test_nothing_is_left_over_there_when_we_are_killed(board, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = (
        "from trtbisect.system.machines import open_machine\n"
        f"with open_machine({HOST!r}) as machine: machine.run({SLEEPER!r}, 600)"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        started = eventually((board.home / "pid").exists)
        parent.kill()
    assert started
    assert ends(int((board.home / "pid").read_text()))
    assert eventually(lambda: not list(board.tmp.iterdir()))


def test_a_link_that_stays_down_is_the_machines_fault(board, monkeypatch):
    monkeypatch.setattr(machines, "_RETRY_PAUSES", (0, 0))
    with opened(ssh=HOST) as backend:
        board.stop()
        with pytest.raises(BackendError, match=r"ssh cannot reach board: .*refused"):
            outputs_of(backend, PINS)


def test_a_refused_key_is_not_retried(board):
    board.authorized.write_text("")
    with pytest.raises(BackendError, match=r"Permission denied.*ssh-copy-id"), open_machine(HOST):
        pass
    assert len(board.calls.read_text().splitlines()) == 1


@pytest.mark.parametrize("destination", ["", "-v", "board two", "board;"])
def test_what_is_not_a_host_never_reaches_ssh(destination):
    with pytest.raises(InputError, match="user@host"), open_machine(destination):
        pass
