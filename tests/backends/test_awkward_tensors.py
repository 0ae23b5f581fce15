"""Tensors that trtexec cannot simply read or write, and networks that need a flag of their own."""

import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from models.zoo.builder import Net
from tests import standins
from tests.standins.driving import converter_for, job, opened, outputs_of, pinning, reference
from trtbisect.backends.commands import delivery
from trtbisect.backends.protocol import Build
from trtbisect.core.candidate import FP32, PLAIN
from trtbisect.core.errors import BackendError
from trtbisect.core.options import Options
from trtbisect.samples.profiles import Profile


@pytest.fixture
def install(monkeypatch, tmp_path):
    return lambda version, **settings: standins.install(monkeypatch, tmp_path, version, **settings)


def assert_equal(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array, strict=True)


def detector():
    net = Net("detector")
    scores = net.input("scores", ["batch", 1, 3])
    boxes = net.input("boxes", ["batch", 3, 4])
    kept = net.op("NonMaxSuppression", "nms", boxes, scores, [3], [0.5], [0.25])
    net.output("kept", kept, ["count", 3], TensorProto.INT64)
    net.output("best", net.op("ReduceMax", "best", scores, axes=[2]), ["batch", 1, 1])
    return net.model()


def detections(batch, score):
    boxes = np.float32([[[0, 0, 4, 4], [0, 0, 4, 5], [8, 8, 9, 9]]] * batch)
    return {"boxes": boxes, "scores": np.float32([[[score, score / 2, score]]] * batch)}


def profile(low, high):
    points = [{key: a.shape for key, a in detections(size, 0).items()} for size in (low, high)]
    return Profile(points[0], *points)


@pytest.mark.parametrize(
    ("name", "version"),
    [("trtexec", "8.5"), ("trtexec", "10.3"), ("trtexec", "10.4"), ("tensorrt", "10.3")],
)
def test_an_output_whose_shape_depends_on_the_data(install, name, version):
    install(version, python=version != "10.4")
    samples = [detections(1, 0.75), detections(1, 0.125), detections(3, 1)]
    with (
        opened(detector(), backend=name) as backend,
        backend.build(Build(PLAIN, [profile(1, 2), profile(3, 4)])) as engine,
    ):
        results = list(engine.run([job(**feeds) for feeds in samples]))
    assert [len(outputs["kept"]) for outputs in results] == [2, 0, 6]
    for outputs, feeds in zip(results, samples, strict=True):
        assert_equal(outputs, reference(detector(), **feeds))


def pairs():
    net = Net("pairs")
    found = net.op("NonZero", "find", net.input("x", [2, 4]))
    first, second = (net.op("Unsqueeze", f"axis{axis}", found, [axis]) for axis in (1, 2))
    net.output("y", net.op("Sub", "gaps", first, second), [2, "n", "n"], TensorProto.INT64)
    return net.model()


def test_two_such_axes_abort_trtexec_and_are_read_all_the_same(install):
    install("8.6")
    with opened(pairs(), backend="trtexec") as backend:
        assert_equal(outputs_of(backend, FP32, ()), reference(pairs()))


def test_such_an_output_is_never_read_as_empty(install):
    install("10.3", python=False)
    with (
        opened(detector(), backend="trtexec") as backend,
        pytest.raises(BackendError, match=r"depends on the data.*python3-libnvinfer"),
    ):
        outputs_of(backend, FP32, [profile(1, 2)], **detections(1, 0.75))


@pytest.mark.parametrize(
    ("name", "version"), [("trtexec", "8.5"), ("trtexec", "10.3"), ("tensorrt", "10.3")]
)
def test_an_empty_cache(install, name, version):
    install(version)
    net = Net("cache")
    past, x = net.input("past", ["length", 4]), net.input("x", [1, 4])
    net.output("present", net.op("Concat", "append", past, x, axis=0), ["longer", 4])
    net.output("old", net.op("Neg", "negate", past), ["length", 4])
    feeds = {"past": np.zeros((0, 4), np.float32), "x": np.float32([[1, 2, 3, 4]])}
    lengths = Profile(*({"past": (length, 4)} for length in (0, 1, 8)))
    with opened(net.model(), backend=name) as backend:
        outputs = outputs_of(backend, FP32, [lengths], **feeds)
    assert_equal(outputs, reference(net.model(), **feeds))


def test_every_byte_of_a_uint8_output_on_jetpack_5(install):
    install("8.5")
    net = Net("pixels")
    x = net.input("x", [256])
    net.output(
        "image", net.op("Cast", "to_bytes", x, to=TensorProto.UINT8), [256], TensorProto.UINT8
    )
    net.output("y", net.op("Neg", "negate", x), [256])
    feeds = {"x": np.arange(256, dtype=np.float32)}
    with opened(net.model(), backend="trtexec") as backend:
        assert_equal(outputs_of(backend, FP32, (), **feeds), reference(net.model(), **feeds))


def quantized():
    net = Net("quantized")
    steps = net.op("QuantizeLinear", "quantize", net.input("x", [2, 4]), 4.0, np.int8(0))
    coarse = net.op("DequantizeLinear", "dequantize", steps, 4.0, np.int8(0))
    net.output("y", net.op("Neg", "negate", net.op("Relu", "relu", coarse)), [2, 4])
    return net.model()


@pytest.mark.parametrize(
    ("name", "version"), [("trtexec", "8.2"), ("trtexec", "10.3"), ("tensorrt", "8.6")]
)
def test_a_weakly_typed_build_of_a_quantized_model_may_use_int8(install, name, version):
    standin = install(version)
    with opened(quantized(), backend=name) as backend:
        for candidate in (FP32, PLAIN, pinning("negate")):
            assert_equal(outputs_of(backend, candidate, ()), reference(quantized()))
    here, converter = Path(), converter_for(quantized())
    how = delivery(backend.info, None, Options(), converter, PLAIN, (), here, here, Path("engine"))
    subprocess.run(shlex.split(how.command), check=True, capture_output=True)
    assert standin.builds == 4
    assert all(("INT8" in record["flags"]) != record["strong"] for record in standin.records)
