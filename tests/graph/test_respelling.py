"""Nodes that some parser gets wrong are delivered in an equal form, or in fp32."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import trtbisect
from tests.graphs import (
    all_graphs,
    assert_well_made,
    error,
    in_onnxruntime,
    in_true_fp16,
    noise,
    save,
)
from trtbisect.core.candidate import FP32, Candidate
from trtbisect.core.precision import Precision
from trtbisect.graph.write import write_model
from trtbisect.platforms.tensorrt import Behaviour
from trtbisect.reference.prepared import PreparedModel

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
FEEDS = {"x": noise(4, 4)}
SEQUENCE = {"x": noise(5, 3, 4)}


def deliver(text, feeds, pins=(), release=None, precision=Precision.FP16, **more):
    shape = ", ".join(map(str, feeds["x"].shape)).replace("3", "batch")
    model = save(f"g (float[{shape}] x) => (float[] y) {{ {text} }}", **more)
    converter = PreparedModel.load(Path("model.onnx"), precision).converter
    converter.aim(Behaviour.of(release, "auto"))
    candidate = pins if pins is FP32 else Candidate.pinning(frozenset(pins))
    write_model(converter.convert(candidate), Path("mixed.onnx"))
    mixed = onnx.load("mixed.onnx")
    if precision is Precision.FP16:
        assert error(in_onnxruntime(mixed, feeds)[0], in_onnxruntime(model, feeds)[0]) < 5e-3
    return mixed


def nodes(model, op):
    return [node for graph in all_graphs(model.graph) for node in graph.node if node.op_type == op]


def attributes(node):
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def type_of(model, op):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    return types[nodes(model, op)[0].input[0]]


def test_no_16_bit_mean_is_delivered_even_in_a_branch():
    text = """y = If(yes) <then_branch = a () => (float[] b) { b = Mean(x, w, x) },
                           else_branch = c () => (float[] d) { d = Mean(x) }>"""
    assert not nodes(deliver(text, FEEDS, w=noise(4), yes=np.array(True)), "Mean")
    assert nodes(deliver("[it] y = Mean(x, x)", FEEDS, ["it"]), "Mean")


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    "given", ["alpha = 0.5", "beta = 3.0", "alpha = 2.0, beta = 0.25, transA = 1, transB = 1"]
)
def test_gemm_is_delivered_without_alpha_or_beta(given, opset):
    mixed = deliver(f"y = Gemm<{given}>(x, w, b)", FEEDS, opset=opset, w=noise(4, 4), b=noise(4))
    assert not any(attributes(node).keys() & {"alpha", "beta"} for node in nodes(mixed, "Gemm"))
    assert {tensor.data_type for tensor in mixed.graph.initializer} == {TensorProto.FLOAT16}


def recurrent(op, direction="forward", **more):
    shape = (1 + (direction == "bidirectional"), 6 * GATES[op])
    text = f'y = {op}<hidden_size = 6, direction = "{direction}">(x, w, r)'
    return deliver(text, SEQUENCE, w=noise(*shape, 4) / 3, r=noise(*shape, 6) / 3, **more)


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_a_recurrent_layer_gets_its_initial_state(op, direction):
    mixed = recurrent(op, direction, release=(10, 4))
    (layer,) = nodes(mixed, op)
    assert all(layer.input[5:]) and len(layer.input) == 6 + (op == "LSTM")
    assert type_of(mixed, op) == TensorProto.FLOAT16


@pytest.mark.parametrize("release", [None, (10, 1), (10, 3, 0)])
def test_gru_stays_in_fp32_wherever_it_may_be_wrong(release):
    assert type_of(recurrent("GRU", release=release), "GRU") == TensorProto.FLOAT


def test_a_bf16_clip_with_no_lower_bound_stays_in_fp32():
    bounds = {"precision": Precision.BF16, "opset": 22, "top": np.float32(1)}
    assert type_of(deliver('y = Clip(x, "", top)', FEEDS, **bounds), "Clip") == TensorProto.FLOAT
    assert type_of(deliver("y = Clip(x, top)", FEEDS, **bounds), "Clip") == TensorProto.BFLOAT16


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("Trilu(x)", {"upper": 1}),
        ("Trilu<upper = 0>(x)", {"upper": 0}),
        ('GridSample<mode = "linear">(x, grid)', {}),
        ('ScatterND<reduction = "none">(x, place, x)', {}),
        ("RoiAlign(x, box, first)", {"sampling_ratio": 0}),
    ],
)
def test_misread_attributes_are_respelled_in_fp32_too(text, written):
    weights = {"grid": noise(1, 2, 2, 2), "place": [[0]], "first": [0]}
    feeds, box = {"x": noise(1, 2, 4, 4)}, np.float32([[0, 0, 3, 3]])
    (node,) = deliver(f"y = {text}", feeds, FP32, opset=20, box=box, **weights).graph.node
    assert attributes(node) == written


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("keep", [0, 1])
def test_a_pinned_log_sum_exp_subtracts_its_maximum(opset, keep):
    axes = (", axes = [1]", "") if opset < 18 else ("", ", one")
    text = f"[it] y = ReduceLogSumExp<keepdims = {keep}{axes[0]}>(x{axes[1]})"
    feeds = {"x": 200 * noise(4, 4)}
    mixed = deliver(text, feeds, ["it"], opset=opset, one=[1])
    (inner,) = nodes(mixed, "ReduceLogSumExp")
    mixed.graph.output.append(onnx.ValueInfoProto(name=inner.input[0]))
    feeds["x"][0] = -np.inf
    result, exponents = in_onnxruntime(mixed, feeds)
    assert exponents.max() == 0 and result.flat[0] == -np.inf


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("pins", [[], ["it"]])
def test_log_softmax_takes_no_log_of_a_probability(opset, pins):
    feeds = {"x": 60 * noise(2, 4, 4)}
    mixed = deliver("[it] y = LogSoftmax<axis = 1>(x)", feeds, pins, opset=opset)
    assert not nodes(mixed, "LogSoftmax") and np.isfinite(in_true_fp16(mixed, feeds)[0]).all()


def test_a_large_variance_is_no_fault_under_weak_typing(zoo, emulated):
    case = zoo("batch_norm_statistics")
    assert emulated("--inputs=inputs.npz", "--jetpack=6.2")["verdict"] == "fixed"
    assert emulated("--inputs=inputs.npz", "--jetpack=5.1")["verdict"] == "clean"
    trtbisect.apply("model.onnx", "model.trtbisect/plan.json", "again.onnx")
    feeds = dict(np.load("inputs.npz"))
    for path in ("model.trtbisect/mixed.onnx", "again.onnx"):
        assert_well_made(mixed := onnx.load(path), case.model)
        assert error(in_true_fp16(mixed, feeds)[0], in_onnxruntime(case.model, feeds)[0]) < 5e-3


def test_folding_does_not_excuse_a_scale_that_is_itself_too_large(emulated):
    text = "g (float[2, 4] x) => (float[2, 4] y) { [it] y = BatchNormalization(x, s, z, z, v) }"
    ones = np.ones(4, np.float32)
    save(text, s=1e5 * ones, z=0 * ones, v=1e-2 * ones)
    np.savez("x.npz", x=noise(2, 4) / 1000)
    assert emulated("--inputs=x.npz", "--jetpack=5.1", "--repair=pins")["pinned"] == ["it"]
