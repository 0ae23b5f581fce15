"""The real TensorRT-RTX parses and builds what the converter writes."""

import onnx
import pytest

from models.zoo import ZOO
from tests.graphs import assert_well_made, noise, save

trt = pytest.importorskip("tensorrt_rtx")

# RTX cannot build NonMaxSuppression, whatever its types.
BUILDABLE = [name for name in ZOO if not name.startswith("nan_") and name != "healthy_detector"]
IN_BF16 = ["example", "large_positions", "healthy_cnn", "inside_loop"]


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "--fp16") for name in BUILDABLE), *((name, "--bf16") for name in IN_BF16)],
)
def test_rtx_builds_the_mixed_model(name, precision, zoo, emulated):
    zoo(name)
    emulated("--inputs=inputs.npz", precision)
    assert_rtx_builds()


def assert_rtx_builds():
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file("model.trtbisect/mixed.onnx"), parser.get_error(0)
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        shapes = ([batch if size < 0 else size for size in tensor.shape] for batch in (1, 2, 4))
        profile.set_shape(tensor.name, *shapes)
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None


@pytest.mark.parametrize("precision", ["--fp16", "--bf16"])
@pytest.mark.parametrize(
    "node",
    [
        *("Celu(x)", "MeanVarianceNormalization<axes = [2]>(x)", "HardSwish(x)", "Mish(x)"),
        *("LpNormalization(x)", "LpPool<kernel_shape = [1, 2]>(image)", "GlobalLpPool(x)"),
        *("ConvTranspose(image, filters)", "RandomUniformLike(x)", "RandomNormalLike(x)"),
        'LSTM<hidden_size = 4>(x, four, four, "", lengths)',
        'GRU<hidden_size = 4>(x, three, three, "", lengths)',
        "GRU<hidden_size = 4>(x, three, three)",
        'RNN<hidden_size = 4>(x, one, one, "", lengths)',
        *(
            "LSTM<hidden_size = 4>(x, four, four)",
            "RNN<hidden_size = 4>(x, one, one)",
            "Mean(x, x)",
        ),
    ],
)
def test_rtx_builds_operators_that_are_kept_in_fp32_or_rewritten(node, precision, emulated):
    gates = {"one": noise(1, 4, 4), "three": noise(1, 12, 4), "four": noise(1, 16, 4)}
    text = f"""g (float[4, batch, 4] data, int32[batch] lengths) => (float[1, N] y) {{
        x = Abs(data)
        image = Unsqueeze(x, first)
        result = {node}
        y = Flatten<axis = 0>(result) }}"""
    save(text, opset=22, first=[0], filters=noise(4, 2, 2, 2), **gates)
    assert emulated(precision, "--tolerance=0.5", "--val-range=data:[0,1]")["verdict"] == "clean"
    assert_rtx_builds()


def test_rtx_builds_a_pinned_recurrent_layer_of_fixed_length(emulated):
    text = """g (float[batch, 5, 4] data) => (float[5, 1, batch, 4] y) {
        features = Abs(data)
        x = Transpose<perm = [1, 0, 2]>(features)
        [lstm] y = LSTM<hidden_size = 4>(x, large, small) }"""
    model = save(text, large=1e5 * noise(1, 16, 4), small=noise(1, 16, 4))
    assert "lstm" in emulated("--repair=pins")["pinned"]
    assert_well_made(onnx.load("model.trtbisect/mixed.onnx"), model)
    assert_rtx_builds()


def test_auto_without_a_gpu_has_rtx_prove_the_build(zoo, cli, monkeypatch):
    monkeypatch.setattr("trtbisect.workflows.verifiers.has_gpu", lambda timeout: False)
    zoo("example")
    report = cli("run", "model.onnx", "--json").json
    assert report["backend"]["emulated"]
    assert "parsed and built the mixed model" in " ".join(report["notes"])
