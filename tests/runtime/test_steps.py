"""What happens between the layers that the parser makes of one operator."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.graphs import error, noise, save
from trtbisect.core.precision import Precision
from trtbisect.platforms.tables import table
from trtbisect.reference.prepared import PreparedModel
from trtbisect.runtime.accumulate import run_accumulating
from trtbisect.runtime.kernels import Kernels
from trtbisect.runtime.steps import STEPPED, Store, run_steps

WEIGHTS = {
    "last": [-1],
    "none": np.zeros(0, np.int64),
    "axis": np.array(2),
    "four": np.abs(noise(4)) + 0.5,
    "matrix": noise(6, 6),
    "row": noise(6),
}
NODES = [
    *("ReduceL2(x, last)", "ReduceL2<keepdims = 0>(x)", "ReduceSumSquare(x, last)"),
    *("ReduceLogSum(x, last)", "ReduceLogSumExp<keepdims = 0>(x, last)", "ReduceL2(x, none)"),
    *("LpNormalization<p = 1, axis = 1>(x)", "LpNormalization(x)", "GlobalLpPool<p = 3>(x)"),
    *("LpPool<kernel_shape = [2, 3], pads = [1, 0, 0, 1]>(x)", "MeanVarianceNormalization(x)"),
    *("CumSum(x, axis)", "CumSum<exclusive = 1, reverse = 1>(x, axis)", "Mod<fmod = 1>(x, row)"),
    *("Sum(x, row, x)", "Mean(x, row, x)", "Mean(x)"),
    "BatchNormalization(x, four, four, four, four)",
    "Gemm<alpha = 0.5, beta = 2.0, transB = 1>(matrix, matrix, row)",
]


def one_node(text, x):
    save(f"g (float{list(x.shape)} x) => (float[] y) {{ y = {text} }}", opset=19, **WEIGHTS)
    model = PreparedModel.load(Path("model.onnx"), Precision.FP16).model
    (node,) = model.graph.nodes
    return Kernels(model), node, [model.constants.get(name, x) for name in node.inputs]


@pytest.mark.parametrize("text", NODES)
def test_unrounded_steps_compute_the_operator(text):
    kernels, node, inputs = one_node(text, np.abs(noise(2, 4, 5, 6)))
    (got,), (expected,) = run_steps(kernels, node, inputs, Store()), kernels.run(node, inputs)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert error(got, expected) < 1e-5


def test_every_operator_that_the_table_splits_has_its_steps():
    rows = [row for row in table("tensorrt")["importers"] if row["effect"] == "steps"]
    assert {op for row in rows for op in row["ops"]} == STEPPED


@given(
    st.lists(st.integers(1, 3), min_size=6, max_size=6),
    st.sampled_from(["pads = [0, 0, 0, 0]", "pads = [1, 0, 1, 1]", "SAME_UPPER", "SAME_LOWER"]),
    st.booleans(),
    st.booleans(),
)
def test_an_accumulating_pool_takes_the_right_windows(sizes, padding, ceil, count_pads):
    kernel, strides = [size + 1 for size in sizes[:2]], sizes[2:4]
    if same := padding.startswith("SAME"):
        assume(all(stride <= size for stride, size in zip(strides, kernel, strict=True)))
    placing = f'auto_pad = "{padding}"' if same else f"{padding}, dilations = {sizes[4:]}"
    text = f"""AveragePool<kernel_shape = {kernel}, strides = {strides}, {placing},
        ceil_mode = {int(ceil and not same)}, count_include_pad = {int(count_pads)}>(x)"""
    kernels, node, inputs = one_node(text, noise(1, 2, 11, 12))
    (got,) = run_accumulating(kernels, node, inputs, Precision.FP16)
    assert error(got, kernels.run(node, inputs)[0]) < 3e-3


def run_on(emulated, text, x, *flags, opset=17, **more):
    save(f"g (float{list(x.shape)} x) => (float[] y) {{ {text} }}", opset=opset, **WEIGHTS)
    np.savez("x.npz", x=x.astype(np.float32))
    report = emulated("--inputs=x.npz", *flags, **more)
    return {finding.get("node"): finding["cause"] for finding in report["findings"]}


@pytest.mark.parametrize(
    ("text", "x", "cause"),
    [
        ("LpNormalization(x)", 40 * noise(2, 99), "overflow"),
        ("LpNormalization(x)", 20 * noise(2, 99), "low_headroom"),
        ("LpNormalization(x)", noise(2, 99), None),
        ("GlobalLpPool(x)", 40 * noise(1, 2, 9, 9), "overflow"),
        ("LpPool<kernel_shape = [9, 9]>(x)", 40 * noise(1, 2, 9, 9), "overflow"),
        ("MeanVarianceNormalization(x)", 200 * noise(1, 2, 9, 9), "overflow"),
        ("ReduceLogSum(x)", 500 + noise(2, 99), "overflow"),
        ("ReduceLogSumExp<axes = [1]>(x)", noise(8, 9) - 25, "underflow"),
        ("Mean(x, x, x, x, x, x, x, x)", 9000 + noise(2, 9), "overflow"),
        ("Gemm<alpha = 0.001, transB = 1>(x, x)", 40 * noise(2, 99), "overflow"),
        ("Softplus(x)", 12 + noise(2, 99), "low_headroom"),
        ("Softplus(x)", 6 + noise(2, 99), None),
        ("ReduceMean<axes = [1]>(x)", 90 + noise(2, 999), "low_headroom"),
        ("ReduceMean<axes = [1]>(x)", 50 + noise(2, 999), None),
        ("AveragePool<kernel_shape = [30]>(x)", 3000 * abs(noise(1, 1, 60)), "low_headroom"),
        ("LogSoftmax(x)", 9 * noise(2, 99), "low_headroom"),
        ("LogSoftmax(x)", noise(2, 99), None),
        ("LRN<size = 3>(x)", 300 * noise(1, 4, 2, 2), "low_headroom"),
    ],
)
def test_a_fault_inside_an_operator_is_named(text, x, cause, emulated):
    assert run_on(emulated, f"[it] y = {text}", x) == ({"it": cause} if cause else {})


def test_a_softmax_over_more_terms_than_fp16_can_count(emulated):
    text = "[it] p = Softmax(x) y = ReduceSum(p, last)"
    assert run_on(emulated, text, noise(1, 80_000) / 99)["it"] == "low_headroom"


def test_the_scores_inside_attention(emulated):
    text, x = "[it] y = Attention(x, x, x)", noise(1, 2, 5, 16)
    assert run_on(emulated, text, 200 * x, opset=23) == {"it": "low_headroom"}
    assert run_on(emulated, text, x, opset=23) == {}


def test_the_target_decides_which_steps_there_are(emulated):
    text, x = "[it] y = CumSum(x, axis)", np.full((1, 1, 5000), 0.75)
    assert run_on(emulated, text, x) == {"it": "lost_digits"}
    assert run_on(emulated, text, x, "--tensorrt=10.7") == {"it": "lost_digits"}
    assert run_on(emulated, text, x, "--tensorrt=10.8") == {}


def test_a_doubt_is_given_up_with_the_headroom(emulated):
    assert run_on(emulated, "y = Softplus(x)", 12 + noise(2, 9), "--headroom=1") == {}


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("AveragePool<kernel_shape = [30]>(x)", 3000 + noise(1, 1, 60)),
        ("ReduceMean<axes = [1]>(x)", 3000 + noise(2, 30)),
        ("Gemm<transB = 1>(x, signed)", np.full((2, 64), 64.0)),
    ],
)
def test_accumulate_calls_an_overflow_an_overflow(text, x, emulated, monkeypatch):
    monkeypatch.setitem(WEIGHTS, "signed", np.repeat(np.float32([[64, -63]]), 32, 1))
    assert run_on(emulated, f"[it] y = {text}", x, "--accumulate") == {"it": "overflow"}


def test_an_exp_past_fp32_is_mended_only_where_the_graph_can_be_rewritten(emulated):
    text, x = "[it] y = ReduceLogSumExp<axes = [1]>(x)", 100 + noise(4, 9)
    assert run_on(emulated, text, x, "--jetpack=6.2") == {"it": "overflow"}
    assert run_on(emulated, text, x, "--jetpack=5.1", code=1)[None] == "unexplained"
