import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from models.zoo.builder import Net

INT64_MAX = np.iinfo(np.int64).max


def save(net, opset=13, domain=None):
    model = net.model()
    model.opset_import[0].version = opset
    if domain:
        model.opset_import.append(helper.make_opsetid(domain, 1))
    onnx.save(model, "model.onnx")


UNIT_INPUTS = "--val-range=[0,1]"


def single(op, *inputs, shape=(2, 4), opset=13, dtype=TensorProto.FLOAT, out=None, **attributes):
    net = Net("one")
    result = net.op(op, "it", net.input("x", shape, dtype), *inputs, **attributes)
    net.output("y", result, None, out or dtype)
    save(net, opset, attributes.get("domain"))


@pytest.fixture
def check(cli):
    """The findings as {(cause, node)}, with a `?` on the cause of those that do not fail."""

    def run(tensorrt, *flags):
        ran = cli("precheck", "model.onnx", "--tensorrt", tensorrt, "--json", *flags)
        assert ran.code in (0, 1), ran.err
        run.report = report = ran.json
        findings = [finding for finding in report["findings"] if finding["cause"] != "opset"]
        assert all(finding["remedy"] for finding in findings)
        assert ran.code == any(not finding.get("warning") for finding in findings)
        return {(f["cause"] + "?" * f.get("warning", False), f.get("node")) for f in findings}

    return run


def test_layer_normalization_needs_8_6(check):
    single("LayerNormalization", np.ones(4), opset=17)
    assert check("8.5", UNIT_INPUTS) == {("unsupported_operator", "it")}
    remedy = check.report["findings"][0]["remedy"]
    assert "opset 16" in remedy and "JetPack 6.0" in remedy
    assert check("8.6", UNIT_INPUTS) == set()


def test_grid_sample_needs_8_5(check):
    single("GridSample", np.zeros((1, 2, 2, 2)), shape=(1, 1, 4, 4), opset=16)
    assert check("8.4") == {("unsupported_operator", "it")}
    assert check("8.5") == set()


def test_an_operator_past_the_end_of_the_lists_is_unknown(check):
    single("Det", shape=(3, 3))
    assert check("11.1") == {("unsupported_operator", "it")}
    assert check("11.4") == {("unknown?", "it")}
    assert {"name": "operators", "status": "unknown"}.items() <= check.report["checks"][1].items()


def test_a_high_opset_only_warns(check):
    for opset in (17, 40):
        single("Relu", opset=opset)
        assert check("8.2") == set()
        assert [(f["cause"], f["warning"]) for f in check.report["findings"]] == [("opset", True)]


def test_subgraphs_are_searched(check):
    net = Net("outer")
    x = net.input("x", (3, 3))
    bodies = {}
    for key, op in (("then_branch", "Trilu"), ("else_branch", "Relu")):
        body = Net(key, net)
        body.output(key, body.op(op, f"inner_{op}", x), (3, 3))
        bodies[key] = body.graph
    net.output("y", net.op("If", "if", net.input("c", (), TensorProto.BOOL), **bodies), (3, 3))
    save(net, 14)
    assert check("8.2") == {("unsupported_operator", "inner_Trilu")}


def test_a_custom_operator_first_in_the_graph(check):
    single("Mystery", domain="my.ops")
    assert check("10.3") == {("unsupported_operator", "it")}
    assert check.report["checks"][-1]["status"] == "unknown"
    assert check("10.3", "--plugins", "libmine.so") == {("unknown?", "it")}


def test_bundled_plugins_come_and_go(check):
    single("EfficientNMS_TRT", domain="TRT")
    assert check("8.2") == set()
    single("BatchedNMSDynamic_TRT", domain="TRT")
    assert check("10.3") == set()
    assert check("11.0") == {("unsupported_operator", "it")}


def test_a_standard_name_in_another_domain_is_not_called_fine(check):
    single("Gelu", domain="com.microsoft")
    assert check("8.6") == {("unsupported_operator", "it")}
    assert check("10.3") == {("unknown?", "it")}


def test_local_functions_need_tensorrt_9(check):
    single("Block", domain="local")
    model = onnx.load("model.onnx")
    body = [helper.make_node("Relu", ["a"], ["b"])]
    opsets = model.opset_import[:1]
    model.functions.append(helper.make_function("local", "Block", ["a"], ["b"], body, opsets))
    onnx.save(model, "model.onnx")
    assert check("8.6") == {("unsupported_operator", "it")}
    assert check("10.3") == set()


IMAGE = {"shape": (1, 1, 4, 4)}
VOLUME = {"shape": (1, 1, 2, 2, 2), "opset": 20}
SCALES = ("", np.array([1.0, 1, 2, 2]))


@pytest.mark.parametrize(
    ("op", "inputs", "settings", "refuses", "takes"),
    [
        ("Resize", SCALES, {"mode": "cubic", **IMAGE}, "8.4", "8.5"),
        ("Resize", SCALES, {"mode": "linear", "antialias": 1, "opset": 18, **IMAGE}, "10.3", None),
        ("MaxPool", (), {"kernel_shape": [2, 2], "dilations": [2, 2], **IMAGE}, "10.3", None),
        ("Pad", ([0, 1, 0, 1],), {"mode": "reflect"}, "8.0", "8.2"),
        ("Einsum", (), {"equation": "...i->..."}, "8.6", "10.13"),
        ("Einsum", (), {"equation": "ii->i", "shape": (3, 3)}, "8.6", "10.13"),
        ("Gather", ([0],), {"dtype": TensorProto.BOOL}, "8.2", "8.5"),
        ("GridSample", (np.zeros((1, 1, 1, 1, 3)),), VOLUME, "10.3", "11.2"),
    ],
)
def test_restrictions(check, op, inputs, settings, refuses, takes):
    single(op, *inputs, **settings)
    assert check(refuses) == {("unsupported_attribute", "it")}
    assert takes is None or check(takes) == set()


@pytest.mark.parametrize(
    ("k", "expected"), [(10, set()), (4000, {("unsupported_attribute", "top")})]
)
def test_top_k_has_a_limit(check, k, expected):
    net = Net("top")
    values, _ = net.multi_op("TopK", "top", net.input("x", (1, 5000)), [k], outputs=2)
    net.output("y", values, (1, k))
    save(net)
    assert check("10.3", "--role=x:features", "--val-range=[-4,4]") == expected


def test_a_bias_behind_an_identity_must_be_folded_for_8_2(check):
    net = Net("conv")
    bias = net.op("Identity", "shared", np.ones(1))
    x = net.input("x", (1, 1, 4, 4))
    net.output("y", net.op("Conv", "conv", x, np.ones((1, 1, 1, 1)), bias), None)
    save(net)
    assert check("8.2") == {("unsupported_attribute", "conv")}
    assert "fold-constants" in check.report["findings"][0]["remedy"]
    assert check("8.4") == set()


def test_an_open_slice_end_is_no_int64_problem(check):
    net = Net("slice")
    end = net.op("Unsqueeze", "end", np.int64(INT64_MAX), [0])
    net.output("y", net.op("Slice", "slice", net.input("x", (4, 4)), [1], end), None)
    save(net)
    assert check("8.2") == set()


def test_int64_arithmetic_beyond_int32(check):
    single("Add", [2**40], dtype=TensorProto.INT64)
    assert check("8.6") == {("unsupported_type", "it"), ("narrowed_type?", None)}
    assert check("10.3") == set()


def test_int64_samples_beyond_int32(check):
    single("Add", [1], dtype=TensorProto.INT64)
    np.savez("inputs.npz", x=np.full((2, 4), 2**35))
    assert check("8.6") == {("narrowed_type?", None)}
    assert ("unsupported_type", "it") in check("8.6", "--inputs", "inputs.npz")


def test_uint8_is_for_the_edges_from_8_5(check):
    single("Cast", dtype=TensorProto.UINT8, out=TensorProto.FLOAT, to=TensorProto.FLOAT)
    assert check("8.4") == {("unsupported_type", "it")}
    assert check("8.5") == set()
    single("Add", np.uint8([1]), dtype=TensorProto.UINT8, opset=14)
    assert check("10.3") == {("unsupported_type", "it")}


@pytest.mark.parametrize(
    ("to", "tensorrt", "expected"),
    [
        (TensorProto.DOUBLE, "10.3", {("narrowed_type?", "there")}),
        (TensorProto.BFLOAT16, "8.6", {("unsupported_type", "there")}),
        (TensorProto.BFLOAT16, "10.3", set()),
        (TensorProto.INT16, "11.1", {("unsupported_type", "there")}),
        (TensorProto.UINT8, "10.3", {("unsupported_type", "there")}),
    ],
)
def test_a_type_is_reported_where_it_enters(check, to, tensorrt, expected):
    net = Net("types")
    there = net.op("Cast", "there", net.input("x", (2, 4)), to=to)
    moved = net.op("Transpose", "moved", there)
    net.output("y", net.op("Cast", "back", moved, to=TensorProto.FLOAT), (4, 2))
    save(net)
    assert check(tensorrt) == expected


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(TensorProto.FLOAT8E4M3FN, 8), (TensorProto.INT4, 4)], ids=["fp8", "int4"]
)
def test_quantised_weights_are_a_finding_where_tensorrt_lacks_them(
    dtype, bits, external, check, cli
):
    net = Net("quantised")
    stored = bytes(512 * 512 * bits // 8)
    net.graph.initializer.append(
        TensorProto(name="w", data_type=dtype, dims=[512, 512], raw_data=stored)
    )
    weights = net.op("DequantizeLinear", "it", "w", 0.5)
    net.output("y", net.op("MatMul", "dense", net.input("x", [2, 512]), weights), [2, 512])
    model = net.model()
    model.opset_import[0].version, model.ir_version = 21, 10
    onnx.save(model, "model.onnx", save_as_external_data=external)
    assert ("unsupported_type", "it") in check("8.6")
    assert check("10.3") == set()
    assert check.report["memory"]["weights"] == len(stored) + 2
    assert {"name": "precision", "status": "unknown"}.items() <= check.report["checks"][4].items()
    cli("run", "model.onnx", "--backend=emulate").refused("before quantisation")


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "opset", "wrong", "right"),
    [
        ("TopK", [[2]], {"largest": 0}, 13, "8.4", "8.5"),
        ("ReduceMean", [[1]], {}, 18, "8.6", "10.0"),
        ("Pow", [2], {}, 13, "10.7", "10.8"),
        ("Celu", [], {}, 13, "8.2", "8.4"),
        ("Trilu", [], {}, 14, "10.3", None),
        ("Split", [], {"num_outputs": 3, "axis": 1}, 18, "8.6", None),
    ],
)
def test_what_a_parser_misreads_fails(op, inputs, attributes, opset, wrong, right, check):
    net = Net("one")
    outputs = {"TopK": 2, "Split": 3}.get(op, 1)
    results = net.multi_op(op, "it", net.input("x", (2, 5)), *inputs, outputs=outputs, **attributes)
    net.output("y", results[0], None)
    save(net, opset)
    assert check(wrong) == {("unsupported_attribute", "it")}
    assert right is None or check(right) == set()


def test_a_mistake_that_rtx_has_mended_is_unknown_past_the_last_source(check):
    single("GridSample", np.zeros((1, 2, 2, 2)), shape=(1, 1, 4, 4), opset=20, mode="linear")
    assert check("10.3") == {("unsupported_attribute", "it")}
    assert check("10.16") == {("unknown?", "it")}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("Pad", [[0, 0, -1, 0, 0, 2]], {"mode": "wrap"}, "unsupported_attribute"),
        ("Pad", [[0, 0, 1, 0, 0, 2]], {"mode": "wrap"}, None),
        ("Resize", ["", [1.0, 1.0, 0.6]], {"mode": "linear"}, "unknown?"),
        ("Resize", ["", [1.0, 1.0, 0.5]], {"mode": "linear"}, None),
        ("AveragePool", [], {"kernel_shape": [1], "strides": [2], "ceil_mode": 1}, "unknown?"),
        ("AveragePool", [], {"kernel_shape": [3], "strides": [2], "ceil_mode": 1}, None),
        ("GlobalLpPool", [], {"p": 1}, "unsupported_attribute?"),
    ],
)
def test_rules_that_depend_on_the_values(op, inputs, attributes, cause, check):
    single(op, *inputs, shape=(1, 2, 4), opset=19, **attributes)
    assert check("10.3") == ({(cause, "it")} if cause else set())


def test_a_mean_that_is_already_fp16_fails(check):
    single("Mean", "x", dtype=TensorProto.FLOAT16)
    assert check("10.3") == {("unsupported_attribute", "it")}
    assert "the output is zero" in check.report["findings"][0]["message"]
    single("Mean", "x")
    assert check("10.3") == set()


@pytest.mark.parametrize(
    ("scale", "found"), [(0.0, {("unsupported_attribute", "it")}), (0.1, set())]
)
def test_a_quantisation_scale_must_be_positive(scale, found, check):
    net = Net("one")
    weights = net.op("DequantizeLinear", "it", np.ones((2, 4), np.int8), [0.1, scale], axis=0)
    net.output("y", net.op("Add", "add", net.input("x", (2, 4)), weights), None)
    save(net)
    assert check("10.3") == found


def test_batch_norm_statistics_are_not_clamped_under_weak_typing(zoo, cli):
    zoo("batch_norm_statistics")
    for jetpack, code in (("5.1", 0), ("6.2", 1)):
        ran = cli("precheck", "model.onnx", "--inputs=inputs.npz", "--jetpack", jetpack, "--json")
        assert (ran.code, bool(ran.json["clamped_weights"])) == (code, bool(code))
