import csv
import shutil
import subprocess
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tests import standins
from tests.graphs import LOUD_NORM, noise, save
from tests.standins.sshd import HOST, Sshd

SCRIPTS = Path(__file__).parents[2] / "scripts"
TOTAL = """g (float[N, T] x) => (float[N, T] y) {
    loud = Mul(x, gain)
    [total] total = ReduceSum(loud, axes)
    y = Div(loud, total) }"""


def save_total(axis):
    save(TOTAL, gain=np.float32(20000 if axis == 0 else 1000), axes=np.int64([axis]))


@pytest.fixture
def sweep(emulated):
    return partial(emulated, command="sweep")


def verdicts(report, profile="static"):
    return [(cell["batch"], cell["ok"]) for cell in report["cells"] if cell["profile"] == profile]


def test_the_first_failing_batch_and_all_formats(sweep):
    save_total(axis=0)
    flags = ("--batches=1-4,8", "--val-range=[0.9,1]", "--shapes=x:1x4")
    report = sweep(*flags, "--csv=cells.csv", "--junit=cells.xml", code=1)
    expected = [(1, True), (2, True), (3, True), (4, False), (8, False)]
    assert verdicts(report) == verdicts(report, "1:3:8") == expected
    assert (report["first_failing_batch"], report["follows"]) == (4, "batch")
    assert {cell["origin"] for cell in report["cells"] if not cell["ok"]} == {"total"}
    with open("cells.csv", newline="") as file:
        assert [row["ok"] for row in csv.DictReader(file)][:5] == ["true"] * 3 + ["false"] * 2
    suite = ElementTree.parse("cells.xml").find("testsuite")
    assert (suite.get("tests"), len(suite.findall("testcase/failure"))) == ("10", 4)

    fixed = sweep(*flags, "--fix")
    assert (fixed["first_failing_batch"], fixed["pinned"]) == (None, ["total", "Div_y"])
    assert sweep(*flags, "--plan=model.trtbisect/plan.json")["follows"] is None


def test_low_headroom_is_reported_but_passes(sweep):
    save_total(axis=0)
    report = sweep("--batches=2", "--val-range=[0.9,1]", "--shapes=x:1x4")
    assert [finding["cause"] for finding in report["findings"]] == ["low_headroom"]


def test_a_failure_that_follows_the_samples_or_nothing(sweep):
    save(f"g (float[N, 8] x) => (float[N, 8] normed) {{ {LOUD_NORM} }}")
    np.save("x.npy", np.float32([[0.01], [1], [0.02]]) * np.ones(8))
    assert sweep("--inputs=x.npy", code=1)["follows"] == "samples"
    assert sweep("--val-range=[1,2]", code=1)["follows"] == "everything"


def test_another_axis(sweep):
    save_total(axis=1)
    report = sweep(
        "--batches=1,2", "--axis=T=8,100", "--val-range=[0.9,1]", "--profile=static", code=1
    )
    cells = [(cell["shapes"], cell["ok"]) for cell in report["cells"]]
    assert cells == [("x:1x8", True), ("x:2x8", True), ("x:1x100", False), ("x:2x100", False)]
    assert report["follows"] == "shape"


def test_a_row_that_depends_on_its_neighbours_only_in_fp16(sweep):
    text = """g (float[N, 64] x) => (float[N, 64] y) {
        top = ReduceMax<axes = [0]>(x)
        lift = Mul(top, gain)
        up = Add(x, lift)
        y = Sub(up, lift) }"""
    save(text, gain=np.float32(70))
    np.save("x.npy", np.random.default_rng(0).random((4, 64)))
    assert sweep("--inputs=x.npy", "--batches=2", code=1)["follows"] == "position"


def test_a_row_may_depend_on_its_neighbours_if_the_reference_does(sweep):
    save("g (float[N, 8] x) => (float[N, 8] y) { y = Softmax<axis = 0>(x) }")
    assert sweep()["first_failing_batch"] is None


def test_a_baked_batch_size_fails_its_cells(sweep):
    text = "g (float[N, 2, 4] x) => (float[N, 8] y) { [view] y = Reshape(x, s) }"
    save(text, s=np.int64([1, 8]))
    report = sweep(code=1)
    assert (report["first_failing_batch"], report["cells"][1]["origin"]) == (2, "view")


def test_the_shape_flags_give_the_default_batches_and_profile(sweep):
    save("g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=noise(8, 8))
    report = sweep("--minShapes=x:1x8", "--optShapes=x:3x8", "--maxShapes=x:6x8")
    assert verdicts(report, "1:3:6") == [(1, True), (3, True), (6, True)]


@pytest.mark.parametrize(
    ("flag", "phrase"),
    [
        ("--batches=0", "sizes from 1 up"),
        ("--batches=8-1", "sizes from 1 up"),
        ("--batches=1-99999999", "more than"),
        ("--profile=4:2", "rising"),
        ("--profile=16:32 --batches=1", "none of the batch sizes"),
        ("--profile=1:4 --batches=1,8", "holds batch 8"),
        ("--csv=model.trtbisect/plan.json", "another output"),
        ("--csv=same --junit=same", "another output"),
        ("--axis=width=4", "'T'"),
    ],
)
def test_bad_flags(flag, phrase, cli):
    save_total(axis=1)
    cli("sweep", "model.onnx", "--backend=emulate", *flag.split()).refused(phrase)


def script(name, *arguments, needs=()):
    for program in needs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    return subprocess.run([SCRIPTS / name, *arguments], capture_output=True, text=True)


def test_the_batch_sweep_script():
    save_total(axis=0)
    flags = ("--backend=emulate", "--val-range=[0.9,1]")
    ran = script("batch_sweep.sh", "model.onnx", "1-5", *flags, needs=["jq"])
    assert (ran.returncode, ran.stdout) == (1, "First failing batch size: 4\n")


def test_the_ci_gate_script(sweep):
    save_total(axis=0)
    sweep("--fix")
    ran = script("ci_gate.sh", "model.onnx", "model.trtbisect/plan.json", "--backend=emulate")
    assert ran.returncode == 0
    assert Path("mixed.onnx").read_bytes() == Path("model.trtbisect/mixed.onnx").read_bytes()


def test_the_board_sweep_script(monkeypatch, tmp_path):
    save_total(axis=0)
    Path("boards.txt").write_text(f"# The lab\r\n{HOST}\r\n\r\n")
    monkeypatch.setenv("PARALLEL_HOME", str(tmp_path))
    standin = standins.install(monkeypatch, tmp_path, "10.3", python=False)
    with Sshd(monkeypatch, tmp_path, standin):
        flags = ("--batches=8", "--val-range", "[0.9, 1]")
        ran = script("board_sweep.sh", "model.onnx", "boards.txt", *flags, needs=["parallel"])
    assert ran.returncode == 1, ran.stderr
    assert Path(f"boards/{HOST}/report.json").exists()


def test_the_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    ran = subprocess.run(["shellcheck", *SCRIPTS.glob("*.sh")], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout


@pytest.mark.parametrize("inputs", [["--val-range=[0.9,1]"], ["--inputs=x.npy"]])
def test_every_corner_of_the_profile_is_swept(inputs, sweep):
    save_total(axis=1)
    np.save("x.npy", np.ones((2, 8)))
    report = sweep("--minShapes=x:1x4", "--optShapes=x:2x8", "--maxShapes=x:2x100", *inputs, code=1)
    assert {cell["shapes"] for cell in report["cells"] if not cell["ok"]} == {"x:1x100", "x:2x100"}


def test_a_profile_gives_the_default_batches(sweep):
    save_total(axis=1)
    report = sweep("--profile=1:8:16", "--shapes=x:1x4", "--val-range=[0,1]")
    assert [cell["batch"] for cell in report["cells"]] == [1, 8, 16]
