"""The reference, and the mixed model, must compute what the user's own file does."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.graphs import error, in_onnxruntime, in_true_fp16, noise, save
from trtbisect.graph.passes import upgrade

X = noise(2, 4, 4, 4)
HEAD = "g (float[2, 4, 4, 4] x) => (float[2, 4, ?, ?] y)"
SCALES = np.float32([1, 1, 2, 2])
CHANNEL = np.float32([0.1, 0.5, 1, 2])


def in_fp32(emulated, *flags):
    """What the delivered graph computes, with every node pinned by a tolerance that none meets."""
    np.save("x.npy", X)
    emulated("--inputs=x.npy", "--tolerance=1e-5", *flags)
    return in_true_fp16(onnx.load("model.trtbisect/mixed.onnx"), {"x": X})[0]


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, 'y = Upsample<mode = "linear">(x, scales)'),
        (9, "y = Upsample(x, scales)"),
        (10, 'y = Resize<mode = "linear">(x, scales)'),
        (11, "y = Softmax<axis = 1>(x)"),
        (11, "h = Hardmax<axis = 2>(x) y = Mul(h, x)"),
        (18, "y = GroupNormalization<num_groups = 2>(x, pair, pair)"),
    ],
)
def test_bf16_keeps_the_meaning_of_old_operators(opset, body, emulated):
    model = save(f"{HEAD} {{ {body} }}", opset=opset, scales=SCALES, pair=CHANNEL[2:])
    assert error(in_fp32(emulated, "--bf16"), in_onnxruntime(model, {"x": X})[0]) < 1e-5


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y = Add<broadcast = 1, axis = 1>(x, c)", X + CHANNEL[:, None, None]),
        ("y = Mul<broadcast = 1>(x, c)", X * CHANNEL),
        ("y = PRelu(x, c)", np.where(X > 0, X, X * CHANNEL[:, None, None])),
    ],
)
def test_opset_6_broadcasts_along_its_own_axis(body, wanted, emulated):
    save(f"{HEAD} {{ {body} }}", opset=6, c=CHANNEL)
    assert error(in_fp32(emulated), wanted) < 1e-5


def test_an_upgrade_that_changes_the_result_is_refused(cli, monkeypatch):
    def centred(node):
        yield (
            upgrade._with(node, coordinate_transformation_mode="half_pixel")
            if node.op == "Resize"
            else node
        )

    monkeypatch.setattr(upgrade, "_with_old_sampling", centred)
    save(f'{HEAD} {{ y = Resize<mode = "linear">(x, scales) }}', opset=10, scales=SCALES)
    cli("run", "model.onnx", "--bf16", "--backend=emulate").refused("changes 'y'", "opset 22")


def test_an_input_with_a_default_stays_an_input(emulated):
    text = """g (float[N, 8] x, float gain) => (float[N, 8] y) {
        a = MatMul(x, w) loud = Mul(a, gain) [square] y = Mul(loud, loud) }"""
    model = save(text, w=noise(8, 8), gain=np.float32(2))
    x = noise(4, 8, seed=1)
    np.save("x.npy", x)
    np.savez("loud.npz", x=x, gain=500.0)
    assert emulated()["verdict"] == emulated("--inputs=x.npy")["verdict"] == "clean"
    assert "square" in emulated("--inputs=loud.npz")["pinned"]
    mixed = onnx.load("model.trtbisect/mixed.onnx")
    assert {t.name: numpy_helper.to_array(t) for t in mixed.graph.initializer}["gain"] == 2
    for feeds in ({"x": x}, {"x": x, "gain": np.array(500, np.float32)}):
        assert error(in_onnxruntime(mixed, feeds)[0], in_onnxruntime(model, feeds)[0]) < 0.01


def test_a_scan_of_opset_8_is_not_upgraded(cli):
    text = """g (float[1, 2] start, float[1, 3, 2] x) => (float[1, 2] y) {
        y = Scan<num_scan_inputs = 1, body = step (float[2] sum, float[2] next) => (float[2] more) {
            more = Add(sum, next) }>("", start, x) }"""
    save(text, opset=8)
    cli("run", "model.onnx", "--bf16", "--backend=emulate").refused("Scan", "later opset")
