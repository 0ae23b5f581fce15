"""The real TensorRT-RTX, which parses and builds with no GPU."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from models.zoo import ZOO
from models.zoo.builder import Net
from tests.standins.driving import PINS, PROFILES, batches, converter_for, overflowing
from trtbisect.backends.build_engine import layers_of
from trtbisect.backends.commands import delivery
from trtbisect.backends.protocol import Build, EngineFailure
from trtbisect.backends.select import open_backend
from trtbisect.backends.trial_models import trial_model
from trtbisect.core.candidate import FP32, PLAIN
from trtbisect.core.options import Options
from trtbisect.core.results import BackendInfo
from trtbisect.graph.write import write_model
from trtbisect.samples.profiles import Profile

trt = pytest.importorskip("tensorrt_rtx")


def built(model, build, **settings):
    with (
        open_backend(converter_for(model), Options(**settings), lambda: False) as selection,
        selection.prover.build(build) as engine,
    ):
        return engine.file.read_bytes()


def test_builds_with_several_profiles_and_marked_tensors():
    one = built(overflowing(), Build(PINS, PROFILES))
    two = built(overflowing(), Build(PINS, [batches(1, 2), batches(3, 8)], ["mean_output_0"]))
    assert len(two) > len(one) > 0


def one_node(op, shape, *constants):
    net = Net("one")
    net.output("y", net.op(op, "culprit", net.input("x", shape), *constants), None)
    return net.model()


@pytest.mark.parametrize(
    ("model", "profiles", "words"),
    [
        (one_node("Det", [2, 2]), (), "culprit and operator: Det"),
        (one_node("Reshape", ["n", 4], [1, 2, 2]), [batches(2, 4)], "culprit: reshape .*volume"),
        (overflowing(), [Profile(*[{"x": (1, 5)}] * 3)], "Dimension mismatch for tensor x"),
        (overflowing(), (), "No profile gives the shapes of the input 'x'"),
    ],
)
def test_a_refusal_gives_the_first_real_error(model, profiles, words):
    with pytest.raises(EngineFailure, match=words) as failure:
        built(model, Build(PLAIN, profiles))
    assert not re.search(r"cudaError|\.cpp|\n", str(failure.value))
    assert "[E]" in failure.value.log


def test_the_delivered_command_builds():
    converter, here = converter_for(overflowing()), Path()
    write_model(converter.convert(PINS), Path("mixed.onnx"))
    info = BackendInfo("tensorrt", False, trt.__version__)
    profiles = [batches(1, 2), batches(3, 8)]
    options = Options(workspace=256)
    delivered = delivery(info, None, options, converter, PINS, profiles, here, here, Path("engine"))
    subprocess.run([sys.executable, *shlex.split(delivered.command)[1:]], check=True)
    assert Path("engine").stat().st_size


@pytest.mark.parametrize(
    "name", ["healthy_transformer", "healthy_cnn", "healthy_lstm", "inside_if", "inside_loop"]
)
def test_a_node_gets_all_its_layers_and_no_others(name):
    converter = converter_for(ZOO[name]().model)
    write_model(trial_model(converter, FP32), Path("named.onnx"))
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file("named.onnx")
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    # The parser's metadata, which TensorRT 8.2 lacks, is the independent answer.
    owners = {layer.name: re.findall(r"ONNX Layer: ([^\] ]+)", layer.metadata) for layer in layers}
    nodes = [node for node in converter.model.graph.walk() if node.name in converter.lowering]
    allowed = {
        node.name for node in converter.model.graph.walk() if node.bodies or node.op == "Cast"
    }
    for node in (node for node in nodes if not node.bodies):
        found = {layer.name for layer in layers_of(trt, network, "named.onnx", [node.name])}
        assert found >= {layer for layer, names in owners.items() if node.name in names}
        assert {name for layer in found for name in owners[layer]} <= {node.name, *allowed}
    covered = {
        layer.name for layer in layers_of(trt, network, "named.onnx", list(converter.lowering))
    }
    for layer in layers:
        if layer.type == trt.LayerType.CONSTANT and layer.get_output(0).dtype == trt.float32:
            assert layer.name in covered
