"""A seeded part of `python -m tests.oracle`, and proof that the comparison can fail."""

import ast
import random
from pathlib import Path

import numpy as np
import onnx
import pytest

from models.zoo import ZOO
from models.zoo.builder import Net

pytest.importorskip("tensorrt_rtx")
pytest.importorskip("torch")

from scripts import verify_kernels
from tests.oracle import comparison
from tests.oracle.comparison import CLOSE, DISAGREE, LACKING, OUTCOMES, PINNED, SAME, Trial
from trtbisect import Precision

TESTS = Path(__file__).parents[1]
AGREE = (SAME, CLOSE, PINNED)
# On each of these the two once differed.
FOUND = [
    ("test_mean_example", Precision.FP16),
    ("test_mod_mixed_sign_float32", Precision.FP16),
    ("test_reduce_log_sum_exp_float16_large_sum", Precision.FP16),
    ("test_logsoftmax_axis_0", Precision.FP16),
    ("test_clip_default_max", Precision.BF16),
]


def test_the_zoo(tmp_path):
    kinds = {
        name: comparison.compare(comparison.zoo_trial(name, repair=False), tmp_path).kind
        for name in ZOO
    }
    assert {name: kind for name, kind in kinds.items() if kind not in AGREE} == {
        "healthy_noise": LACKING
    }


@pytest.mark.parametrize("name", ["example", "inside_loop"])
def test_a_repaired_model(tmp_path, name):
    assert comparison.compare(comparison.zoo_trial(name, repair=True), tmp_path).kind in AGREE


def test_operator_cases(tmp_path):
    """In one test, since onnx takes seconds to make its cases."""
    trials = dict(comparison.operator_trials())
    drawn = random.Random(0).sample(sorted(trials), 80)
    outcomes = {name: comparison.compare(trials[name], tmp_path) for name in drawn}
    compared = {name: outcome for name, outcome in outcomes.items() if outcome.kind in OUTCOMES}
    assert len(compared) >= 30
    for name, precision in FOUND:
        compared[name] = comparison.compare(trials[name], tmp_path, precision)
    assert not {name: outcome for name, outcome in compared.items() if outcome.kind not in AGREE}


def test_an_unmended_fp16_mean_is_caught(tmp_path, monkeypatch):
    net = Net("mean")
    x = net.input("x", [4], onnx.TensorProto.FLOAT16)
    net.output("y", net.op("Mean", "mean", x, x), [4], onnx.TensorProto.FLOAT16)
    onnx.save(net.model(), "as_it_is.onnx")
    samples = [{"x": np.float16([1, 2, 3, 4])}]
    if comparison.executed("as_it_is.onnx", samples)[0]["y"].any():
        pytest.skip("this release of the parser has mended Mean")
    monkeypatch.setattr(comparison, "deliver", lambda *_: [Path("as_it_is.onnx")] * 2)
    assert comparison.compare(Trial(net.model(), samples), tmp_path).kind == DISAGREE


@pytest.mark.parametrize("other", [[1, 2, np.inf], [1, 2, np.nan], [1, 2.1, 3], [1, 2]])
def test_no_fault_passes_for_rounding(other):
    assert comparison.difference({"y": [1, 2, 3]}, {"y": other}, comparison.STEPS * 2**-10)


@pytest.mark.parametrize(
    "file",
    [
        "oracle/network",
        "oracle/layers",
        "standins/arithmetic",
        "standins/parsing",
        "standins/reading",
    ],
)
def test_it_shares_no_code_with_the_product(file):
    for node in ast.walk(ast.parse((TESTS / f"{file}.py").read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "trtbisect" not in ast.unparse(node)


def test_the_kernel_script_on_the_cpu(tmp_path, capsys):
    names = ["layer_norm_overflow", "healthy_cnn"]
    assert verify_kernels.main([*names, "--device=cpu", f"--fixtures={tmp_path}"]) == 0
    printed = capsys.readouterr().out
    assert "| layer_norm_overflow | fails | fails | passes |" in printed
    assert "foresaw 1 of 1 failures, and failed 0 of 1 models that passed. 1 of 1" in printed
    [fixture] = tmp_path.glob("recorded_*.json")
    assert '"onnxruntime"' in fixture.read_text()
