"""Open a backend on a model and run it, for the backends' own tests."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import psutil

from models.zoo.builder import Net
from trtbisect.backends.protocol import Build, Job
from trtbisect.backends.select import open_backend
from trtbisect.core.candidate import Candidate
from trtbisect.core.options import Options
from trtbisect.core.precision import Precision
from trtbisect.graph.flow import Flow
from trtbisect.graph.infer import with_inferred_types
from trtbisect.graph.lowering import find_lowering
from trtbisect.graph.passes.convert import Converter
from trtbisect.graph.passes.normalize import normalized
from trtbisect.graph.read import read_model
from trtbisect.samples.profiles import Profile


def pinning(*nodes):
    return Candidate.pinning(frozenset(nodes))


PINS = pinning("square", "mean", "scale")
X = np.random.default_rng(0).uniform(300, 400, (2, 4)).astype(np.float32)


def batches(low, high):
    return Profile({"x": (low, 4)}, {"x": (low, 4)}, {"x": (high, 4)})


PROFILES = (batches(1, 4),)


def overflowing():
    """For X, `square` overflows fp16 and so does the constant of `scale`, unless PINS hold."""
    net = Net("overflowing")
    square = net.op("Mul", "square", net.input("x", ["batch", 4]), "x")
    mean = net.op("ReduceMean", "mean", square, axes=[1])
    scaled = net.op("Div", "scale", mean, 1e5)
    net.output("y", net.op("Tanh", "squash", scaled), ["batch", 1])
    return net.model()


def converter_for(model, precision=Precision.FP16):
    onnx.save(model, "model.onnx")
    original = with_inferred_types(read_model(Path("model.onnx"))[0])
    wide = normalized(original)
    edges = filter(wide.is_float, (*wide.graph.inputs, *wide.graph.outputs))
    io_types = {name: original.types[name].dtype for name in edges}
    return Converter(wide, precision, find_lowering(Flow(wide), precision), io_types)


@contextmanager
def opened(model=None, **settings):
    options = Options(**settings)
    converter = converter_for(model or overflowing(), options.precision)
    with open_backend(converter, options, lambda: True) as selection:
        yield selection.backend


def job(**feeds):
    return Job(lambda: feeds or {"x": X})


def outputs_of(backend, candidate, profiles=PROFILES, marked=(), **feeds):
    with backend.build(Build(candidate, profiles, marked)) as engine:
        [outputs] = engine.run([job(**feeds)])
    return outputs


def reference(model=None, **feeds):
    data = (model or overflowing()).SerializeToString()
    session = ort.InferenceSession(data, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds or {"x": X}), strict=True))


def is_right(outputs, **feeds):
    return np.allclose(outputs["y"], reference(**feeds)["y"], rtol=2e-3, atol=0)


def ends(pid):
    """Whether the process goes away. Where nothing reaps orphans, a zombie counts as gone."""
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            psutil.Process(pid).wait(0.1)
        except psutil.NoSuchProcess:
            return True
        except psutil.TimeoutExpired:
            continue
    return False
