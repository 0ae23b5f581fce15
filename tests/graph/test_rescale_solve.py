"""The solver mends faults of range, as another implementation of fp16 confirms, and no more."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtbisect
from models.zoo import ZOO, streams
from tests.graphs import error, in_onnxruntime, noise, save
from trtbisect import Options
from trtbisect.core.candidate import PLAIN
from trtbisect.core.precision import Precision
from trtbisect.core.rounding import narrow_constant
from trtbisect.graph.passes.rescale import Changes, Ranges, rescaled, solve
from trtbisect.graph.write import write_model
from trtbisect.reference.prepared import PreparedModel
from trtbisect.reference.ranges import measure_ranges
from trtbisect.runtime.walk import Executor

FP16 = Precision.FP16
OF_RANGE = [
    *("example", "layer_norm_overflow", "rms_norm_overflow", "group_norm_overflow", "long_sum"),
    *("l2_norm_overflow", "residual_stream", "attention_overflow", "low_headroom", "one_row"),
    *("cumsum_overflow", "vanishing_squares", "large_constant", "batch_norm_statistics"),
    *("one_batch_size", "scores_beside_boxes", "inside_if", "inside_loop", "inside_scan"),
    *("vae_decoder", "llama_decoder"),
]
BEYOND_ANY_SCALE = [
    *("softplus_overflow", "box_decoding", "raised_epsilon", "log_of_zero", "tiny_output"),
    *("masked_row", "masked_first_token", "large_positions"),
]


class HarshHalf(Executor):
    """Every tensor is fp16, and subnormals are flushed to zero."""

    def wrap(self, name, array):
        constant = name in self.model.constants and array.dtype == np.float32
        return flushed(narrow_constant(array, FP16).astype(np.float32)) if constant else array

    def apply(self, node, inputs):
        return list(map(flushed, super().apply(node, inputs)))


def flushed(array):
    if array.dtype != np.float32:
        return array
    half = array.astype(np.float16).astype(np.float32)
    return np.where(np.abs(half) < FP16.smallest_normal, np.float32(0), half)


@dataclass
class Subject:
    prepared: PreparedModel
    samples: list
    ranges: Ranges

    @classmethod
    def of(cls, samples):
        prepared = PreparedModel.load(Path("model.onnx"), FP16)
        return cls(prepared, samples, measure_ranges(prepared.analysed, ((s, 0) for s in samples)))

    def solve(self, faulty, headroom=2.0, untouchable=(), precision=FP16):
        return solve(self.prepared.flow, self.ranges, faulty, precision, headroom, untouchable)

    def changes(self, rescaling):
        return Changes(self.prepared.flow, rescaling)

    def worst_error(self, rescaling, samples=None):
        model = rescaled(self.prepared.model, rescaling)
        return max(
            error(got, expected)
            for feeds in samples or self.samples
            for got, expected in zip(
                HarshHalf(model).walk(feeds).values(),
                in_onnxruntime("model.onnx", feeds),
                strict=True,
            )
        )


def from_zoo(name):
    case = ZOO[name]()
    onnx.save(case.model, "model.onnx")
    random = np.random.default_rng(1)
    return case, Subject.of([case.sample(random, batch) for batch in case.batches])


def from_text(text, x=None, **more):
    save(text, **more)
    return Subject.of([{"x": noise(8, 16) if x is None else x}])


def pins_for(path, samples):
    return trtbisect.run(path, Options(backend="emulate", inputs=samples), out="out").pinned


@pytest.mark.parametrize("name", OF_RANGE)
def test_a_fault_of_range_is_mended_from_its_origin(name):
    case, subject = from_zoo(name)
    rescaling = subject.solve(case.origins)
    assert rescaling == subject.solve(list(case.origins)[::-1])
    changes, model = subject.changes(rescaling), subject.prepared.model
    assert changes.exact
    assert len(changes.multipliers) <= 1
    assert changes.least_headroom(subject.ranges, FP16)[0] >= 8
    assert all(changes.constants_of(origin) for origin in case.origins)

    random = np.random.default_rng(2)
    unseen = [case.sample(random, batch) for batch in case.batches]
    assert subject.worst_error(rescaling, unseen) < 0.01
    before, after = (Executor(m).walk(unseen[0]) for m in (model, rescaled(model, rescaling)))
    np.testing.assert_equal(after, before)


@pytest.mark.parametrize("name", BEYOND_ANY_SCALE)
def test_what_no_scale_can_mend_is_left_alone(name):
    case, subject = from_zoo(name)
    assert not subject.solve([*case.origins, *case.victims])


@pytest.mark.parametrize("name", [name for name in ZOO if name.startswith("healthy")])
def test_a_healthy_model_stays_untouched_even_if_every_node_is_suspected(name):
    _, subject = from_zoo(name)
    assert not subject.solve(())
    assert not subject.solve(subject.prepared.flow.nodes)


def test_one_fault_is_mended_and_the_other_left_for_pins():
    _, subject = from_zoo("two_faults")
    pins = pins_for("model.onnx", subject.samples)
    write_model(rescaled(subject.prepared.model, subject.solve(pins)), Path("rescaled.onnx"))
    left = pins_for("rescaled.onnx", subject.samples)
    assert left == [name for name in pins if name.startswith("softplus/")] != pins


def test_only_the_named_fault_is_mended():
    subject = from_text(
        """g (float[8, 16] x) => (float[8, 16] y) {
        [gain] a = Mul(x, large) [first] b = Mul(a, a) c = Mul(b, small) d = Tanh(c)
        e = Mul(d, large) [second] f = Mul(e, e) y = Mul(f, small) }""",
        large=np.float32(1000),
        small=np.float32(1e-4),
    )
    scaled = subject.changes(subject.solve(["first"])).exponents
    assert "b" in scaled
    assert "f" not in scaled
    assert not subject.solve(["gain"])
    assert not subject.solve(["first"], precision=Precision.BF16)


NORM = """g (float[8, 16] x) => (float[8, 16] y) {
    [project] a = MatMul(x, weights)
    [square] b = Mul(a, a)
    [mean] c = ReduceMean<axes = [-1]>(b)
    [root] d = Sqrt(c)
    [divide] y = Div(a, d) }"""
LOUD = 200 * noise(16, 16, seed=1)


def test_it_folds_into_a_weight_unless_that_is_untouchable():
    subject = from_text(NORM, weights=LOUD)
    folded = subject.changes(subject.solve(["square"]))
    assert ([c.name for c in folded.constants], folded.multipliers) == (["weights"], [])
    assert not subject.solve(["square"], untouchable=["project"])
    assert not subject.solve(["square"], untouchable=["square"])


def test_a_mul_is_added_where_there_is_no_weight():
    subject = from_text(NORM.replace("MatMul(x, weights)", "Relu(x)"), 900 * noise(8, 16))
    rescaling = subject.solve(["square"])
    assert len(subject.changes(rescaling).multipliers) == 1
    assert subject.worst_error(rescaling) < 0.005


def test_the_headroom_that_is_asked_for_is_the_least():
    subject = from_text(NORM, weights=LOUD)
    rescaling = subject.solve(["square"], headroom=100)
    assert subject.changes(rescaling).least_headroom(subject.ranges, FP16)[0] >= 100


@pytest.mark.parametrize(("quiet", "mended"), [(1e-3, True), (1e-5, False)])
def test_a_quiet_row_is_not_given_up_for_a_loud_one(quiet, mended):
    x = noise(8, 16)
    x[0] *= quiet
    subject = from_text(NORM, x, weights=LOUD)
    rescaling = subject.solve(["square"])
    assert bool(rescaling) == mended
    assert not mended or subject.worst_error(rescaling) < 0.005


def test_a_log_is_shifted_if_nothing_else_will_do():
    text = "g (float[8, 16] x) => (float[8, 16] y) { a = Mul(x, large) [square] b = Mul(a, a)"
    text += " c = Add(b, large) y = Log(c) }"
    subject = from_text(text, large=np.float32(1000))
    rescaling = subject.solve(["square"])
    assert not subject.changes(rescaling).exact
    assert subject.worst_error(rescaling) < 0.002


def test_a_large_tied_weight_is_not_copied():
    subject = from_text(
        NORM.replace("y = Div(a, d)", "e = Div(a, d) y = Gemm<transB = 1>(e, weights)"),
        weights=80 * noise(16, 512),
    )
    rescaling = subject.solve(["square"])
    model = rescaled(subject.prepared.model, rescaling)
    assert [array.size for array in model.constants.values() if array.size > 1] == [16 * 512]
    assert subject.worst_error(rescaling) < 0.005


def test_quantized_neighbours_are_left_alone():
    text = NORM.replace(
        "[project] a = MatMul(x, weights)",
        """q = QuantizeLinear(x, step, zero) r = DequantizeLinear(q, step, zero)
        [project] p = MatMul(r, weights) [relu] a = LeakyRelu(p)""",
    )
    subject = from_text(text, weights=LOUD, step=np.float32(0.05), zero=np.int8(0))
    changes = subject.changes(subject.solve(["square"]))
    assert not changes.constants
    assert "b" in changes.exponents
    assert changes.exponents.keys().isdisjoint({"r", "p"})
    assert "p" not in {multiplier.value for multiplier in changes.multipliers}


def test_a_branch_that_no_sample_took_keeps_its_scale():
    text = NORM.replace(
        "[divide] y = Div(a, d)",
        """y = If(taken) <then_branch = t () => (float[8, 16] u) { u = Div(a, d) },
        else_branch = e () => (float[8, 16] v) { [unseen] v = Add(a, d) }>""",
    )
    subject = from_text(text, weights=LOUD, taken=np.bool_(True))
    rescaling = subject.solve(["square"])
    assert rescaling
    assert "unseen" not in {entry.node for entry in rescaling.nodes}


def test_a_mask_keeps_its_scale():
    case, subject = from_zoo("llama_decoder")
    scaled = subject.changes(subject.solve(case.origins)).exponents
    assert not [name for name in scaled if re.search("mask|softmax", name)]


@pytest.mark.parametrize("generator", streams.GENERATORS)
def test_run_finds_the_origin_in_a_grown_stream(generator):
    case, subject = from_zoo(generator.__name__)
    result = trtbisect.run("model.onnx", Options(backend="emulate", inputs=subject.samples))
    assert result.verdict == case.verdict
    assert {finding.node: finding.cause for finding in result.findings} == case.origins


BLOCK = """g (float[1, 64, 64] x) => (float[1, 64, 64] y) {
    q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
    q1 = Reshape(q, heads) k1 = Reshape(k, heads) v1 = Reshape(v, heads)
    q2 = Transpose<perm = [0, 2, 1, 3]>(q1) k2 = Transpose<perm = [0, 2, 3, 1]>(k1)
    v2 = Transpose<perm = [0, 2, 1, 3]>(v1)
    s = MatMul(q2, k2) s1 = Mul(s, scale) p = Softmax(s1) m = MatMul(p, v2)
    m1 = Transpose<perm = [0, 2, 1, 3]>(m) m2 = Reshape(m1, tokens) attended = MatMul(m2, wo)
    u = MatMul(x, up) u1 = Div(u, root) u2 = Erf(u1) u3 = Add(u2, one) u4 = Mul(u, u3)
    [half] gelu = Mul(u4, point_five) update = MatMul(gelu, down)
    a = Add(attended, update) [square] b = Mul(a, a) c = ReduceMean<axes = [-1]>(b) d = Sqrt(c)
    y = Div(a, d) }"""


def loud_block():
    """Its last weights are too small to take the whole scale with their margin intact."""
    gains = {"wq": 0.1, "wk": 0.1, "wv": 90, "wo": 0.1, "up": 240, "down": 0.1}
    weights = {name: g * noise(64, 64, seed=i + 1) for i, (name, g) in enumerate(gains.items())}
    scalars = {"scale": 0.17, "root": 2**0.5, "one": 1, "point_five": 0.5}
    weights |= {name: np.float32(value) for name, value in scalars.items()}
    shapes = {"heads": [1, 64, 2, 32], "tokens": [1, 64, 64]}
    return from_text(BLOCK, noise(1, 64, 64), **weights, **shapes)


def rtx_layers(path):
    trt = pytest.importorskip("tensorrt_rtx")
    layers = []

    class Log(trt.ILogger):
        def log(self, severity, message):
            if message.startswith("Layers:"):
                layers.extend(re.findall(r"(?m)^Name: ([^,]+)", message))

    write_model(PreparedModel.load(path, FP16).converter.convert(PLAIN), Path("half.onnx"))
    logger = Log()
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file("half.onnx")
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    assert builder.build_serialized_network(network, config) is not None
    return layers


def test_attention_and_gelu_stay_fused_in_rtx():
    subject = loud_block()
    rescaling = subject.solve(["square"])
    changes = subject.changes(rescaling)
    assert "v2" in changes.exponents
    assert changes.exponents.keys().isdisjoint({"s", "s1", "p", "point_five", "root"})
    write_model(rescaled(subject.prepared.model, rescaling), Path("rescaled.onnx"))
    before, after = rtx_layers(Path("model.onnx")), rtx_layers(Path("rescaled.onnx"))
    assert len(after) == len(before)
    assert any("mha" in name for name in after)


def test_the_solver_is_not_imported_until_it_is_needed():
    code = "import sys, trtbisect.reference.ranges; sys.exit('highspy' in sys.modules)"
    assert not subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2]
    ).returncode
