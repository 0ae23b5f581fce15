"""The stand-in engines compute for themselves, so they can be held against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, version_converter

from models.zoo import ZOO
from models.zoo.builder import Net
from tests.standins import arithmetic
from tests.standins.driving import reference
from tests.standins.reading import Refusal, read


def computed(model, feeds, precision=None):
    """As a weakly typed engine with no pins."""
    data = model.SerializeToString()
    kinds = {TensorProto.FLOAT: "FLOAT", TensorProto.INT64: "INT64", TensorProto.BOOL: "BOOL"}
    model = read(data)
    tensors = {name: (kinds[model.dtype(name)], ()) for name in model.inputs + model.outputs}
    loose = [(node.name, "main") for node in model.nodes if precision]
    engine = {"data": data, "tensors": tensors, "strong": False, "precision": precision}
    sent = {name: (array.shape, array.tobytes()) for name, array in feeds.items()}
    return {
        name: np.frombuffer(data, arithmetic.DTYPES[tensors[name][0]]).reshape(shape)
        for name, (shape, data) in arithmetic.compute(engine | {"loose": loose}, sent, {}).items()
    }


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_runs_and_is_right_in_fp32(name):
    case = ZOO[name]()
    feeds = case.sample(np.random.default_rng(0), case.batches[-1])
    outputs, low = computed(case.model, feeds), computed(case.model, feeds, "fp16")
    assert outputs.keys() == low.keys()
    draws = any(node.op_type.startswith("Random") for node in case.model.graph.node)
    expected = computed(case.model, feeds) if draws else reference(case.model, **feeds)
    for key, array in expected.items():
        scale = np.nan_to_num(np.abs(array.astype(float))).max(initial=0)
        np.testing.assert_allclose(outputs[key], array, atol=1e-3 * scale)


def test_random_operators_run_in_the_opset_of_a_bf16_model():
    case = ZOO["healthy_noise"]()
    feeds = case.sample(np.random.default_rng(0), 1)
    upgraded = version_converter.convert_version(case.model, 22)
    assert all(np.isfinite(array).all() for array in computed(upgraded, feeds, "bf16").values())


def test_a_norm_overflows_inside_the_operator():
    net = Net("norm")
    net.output("y", net.op("ReduceL2", "norm", net.input("x", [2]), axes=[0]), [1])
    feeds = {"x": np.float32([300, 400])}
    assert [computed(net.model(), feeds, low)["y"][0] for low in (None, "fp16")] == [500, np.inf]


def test_a_loop_whose_counter_stalls_is_stopped():
    net = Net("counter")
    body = Net("body", net)
    body.input("step", [], TensorProto.INT64)
    body.input("go", [], TensorProto.BOOL)
    count = body.op("Add", "count", body.input("total", []), 1.0)
    body.output("more", body.op("Less", "test", count, 3000.0), [], TensorProto.BOOL)
    body.output("next", count, [])
    net.output("y", net.op("Loop", "loop", "", True, net.input("x", []), body=body.graph), [])
    feeds = {"x": np.zeros((), np.float32)}
    assert computed(net.model(), feeds)["y"] == 3000
    with pytest.raises(Refusal):
        computed(net.model(), feeds, "fp16")
