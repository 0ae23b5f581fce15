"""Small graphs for tests, and checks that do not rely on trtbisect's own emulator."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper, parser
from onnx.reference import ReferenceEvaluator

from models.zoo.builder import Net

LOUD_NORM = """
    gain = Constant<value = float {600.0}>()
    loud = Mul(x, gain)
    [square] squares = Mul(loud, loud)
    [mean] power = ReduceMean<axes = [-1]>(squares)
    [root] rms = Sqrt(power)
    [divide] normed = Div(loud, rms)
"""

SELF_ATTENTION = """g (float[N, 4, H, W] x) => (float[N, 4, H, W] y) {
    size = Shape(x)
    leading = Shape<end = 2>(x)
    rest = Constant<value = int64[1] {-1}>()
    flat = Concat<axis = 0>(leading, rest)
    keys = Reshape(x, flat)
    queries = Transpose<perm = [0, 2, 1]>(keys)
    scores = MatMul(queries, keys)
    weights = Softmax<axis = 1>(scores)
    mixed = MatMul(keys, weights)
    y = Reshape(mixed, size)
}"""


def parse(text, opset=17, domains="", **weights):
    ir_version = 8 if opset < 21 else 10
    model = parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["" : {opset}{domains}]> {text}'
    )
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def save(text, path="model.onnx", **more):
    model = parse(text, **more)
    onnx.save(model, path)
    return model


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def in_onnxruntime(model, feeds, fusing=True):
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    if not fusing:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def in_true_fp16(model, feeds):
    """onnx's evaluator computes in numpy, where float16 really is."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(got - expected) / max(np.linalg.norm(expected), 1e-30)


def all_graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def assert_well_made(mixed, original):
    """Valid, with the original's interface, no spare Cast and no unused weight."""
    onnx.checker.check_model(mixed, full_check=True)
    weights = {tensor.name for tensor in original.graph.initializer}

    def interface(graph):
        values = (value for value in (*graph.input, *graph.output) if value.name not in weights)
        return [(value.name, value.type.tensor_type.elem_type) for value in values]

    assert interface(mixed.graph) == interface(original.graph)
    graphs = list(all_graphs(onnx.shape_inference.infer_shapes(mixed).graph))
    nodes = [node for graph in graphs for node in graph.node]
    assert len({node.name for node in nodes} - {""}) == len(nodes)
    used = {name for node in nodes for name in node.input}
    used |= {value.name for graph in graphs for value in graph.output}
    constants = {tensor.name for graph in graphs for tensor in graph.initializer}
    assert constants <= used
    types = {
        value.name: value.type.tensor_type.elem_type
        for graph in graphs
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    casts = [n for n in nodes if n.op_type == "Cast" and n.attribute[0].i in floats]
    results = {cast.output[0] for cast in casts}
    for cast in casts:
        assert cast.output[0] in used
        assert cast.input[0] not in results
        assert types.get(cast.input[0]) != cast.attribute[0].i
    between_floats = [cast for cast in casts if types.get(cast.input[0]) in floats]
    repeats = Counter((cast.input[0], cast.attribute[0].i) for cast in between_floats)
    assert set(repeats.values()) <= {1}


_UNARY = ("Relu", "Neg", "Abs", "Floor", "Identity")
_BINARY = ("Add", "Sub", "Mul", "Max", "Div")


@st.composite
def exact_graphs(draw):
    """Graphs of operators whose fp16 result is defined to the bit, and their node names."""
    net = Net("generated")
    values = [net.input("x", ["batch", 4])]
    for index in range(draw(st.integers(1, 14))):
        kind = draw(st.sampled_from((*_UNARY, *_BINARY, "Where", "Casts", "If")))
        left, right = draw(st.sampled_from(values)), draw(st.sampled_from(values))
        name = f"n{index}"
        if kind in _UNARY:
            value = net.op(kind, name, left)
        elif kind in _BINARY:
            scale = draw(st.sampled_from((0, 0, 1e-9, 1e-3, 1, 300, 1e6)))
            value = net.op(kind, name, left, scale * noise(4, seed=index) if scale else right)
        elif kind == "Where":
            value = net.op("Where", name, net.op("Less", f"{name}c", left, right), left, right)
        elif kind == "Casts":
            flags = net.op("Less", f"{name}c", left, right)
            value = net.op("Add", name, left, net.op("Cast", f"{name}f", flags, to=1))
        else:
            branches = {}
            for key, op in (("then_branch", "Add"), ("else_branch", "Mul")):
                body = Net(f"{name}{key}", net)
                body.output(f"{name}{op}y", body.op(op, f"{name}{op}", left, right), ["batch", 4])
                branches[key] = body.graph
            value = net.op("If", name, np.array(draw(st.booleans())), **branches)
        values.append(value)
    for value in dict.fromkeys([values[-1], draw(st.sampled_from(values[1:]))]):
        net.graph.output.append(onnx.helper.make_tensor_value_info(value, 1, ["batch", 4]))
    model = net.model()
    return model, [node.name for graph in all_graphs(model.graph) for node in graph.node]
