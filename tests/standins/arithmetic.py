"""The stand-in engines' own arithmetic, with weak typing and planted faults.

The whole graph is rewritten in fp32, with a Cast down and up again wherever the engine would round,
and runs in one onnxruntime session with no optimiser.
"""

import functools
import itertools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from tests.standins.reading import NARROW, SHAPE_READERS, Refusal, bodies, read

MAX_ITERATIONS = 10_000
DTYPES = {
    **{"FLOAT": np.float32, "HALF": np.float16, "BF16": ml_dtypes.bfloat16, "BOOL": np.bool_},
    **{"INT64": np.int64, "INT32": np.int32, "INT8": np.int8, "UINT8": np.uint8},
}
_LOW = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16, None: None}
_NEVER_LOWERED = {
    *("Range", "NonMaxSuppression", "QuantizeLinear", "DequantizeLinear"),
    *SHAPE_READERS,
}
_RANDOM = ("Random", "Bernoulli", "Multinomial")
# The parser makes these of a step before a sum, and a step after it.
_SUMS = {
    "ReduceL2": ("Mul", "Sqrt"),
    "ReduceSumSquare": ("Mul", "Identity"),
    "ReduceLogSumExp": ("Exp", "Log"),
}


def compute(engine, feeds, broken):
    """Arrays travel as (shape, bytes). `broken` maps a node to whether it gives NaN."""
    model = read(engine["data"])
    types = {name: DTYPES[kind] for name, (kind, _) in engine["tensors"].items()}
    inputs = {
        name: np.frombuffer(data, types[name]).reshape(shape).astype(_wide(model.dtype(name)))
        for name, (shape, data) in feeds.items()
    }
    # A session's generators move on, so only a new one draws the same numbers again.
    draws = any(node.op_type.startswith(_RANDOM) for node in model.nodes)
    loose = frozenset(map(tuple, engine["loose"]))
    settings = engine["strong"], engine["precision"], loose, tuple(broken.items())
    session = (_session.__wrapped__ if draws else _session)(model, *settings)
    try:
        outputs = session.run(model.outputs, inputs)
    except Exception as error:  # onnxruntime's errors share no other base.
        raise Refusal(f"Error Code 1: Myelin ({' '.join(str(error).split())})") from error
    with np.errstate(all="ignore"):
        return {
            name: (array.shape, array.astype(types[name]).tobytes())
            for name, array in zip(model.outputs, outputs, strict=True)
        }


def _wide(dtype):
    return np.float32 if dtype in NARROW else helper.tensor_dtype_to_np_dtype(dtype)


@functools.lru_cache(maxsize=4)
def _session(model, strong, precision, loose, broken):
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    _Rewrite(model, strong, _LOW[precision], loose, dict(broken)).graph(proto.graph)
    for entry in proto.opset_import:
        # Opset 22 only added bf16, and onnxruntime lacks some of its operators.
        entry.version -= (entry.domain, entry.version) == ("", 22)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


class _Rewrite:
    def __init__(self, model, strong, low, loose, broken):
        self._model, self._strong, self._low = model, strong, low
        self._loose, self._broken = loose, broken
        self._opset = next(entry.version for entry in model.proto.opset_import if not entry.domain)
        self._names = (f"stand-in {number}" for number in itertools.count())
        self._nodes = []

    def graph(self, graph, is_loop=False):
        outer, self._nodes = self._nodes, []
        del graph.value_info[:]
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type in NARROW:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for tensor in graph.initializer:
            _widen(tensor)
        if is_loop:  # An index out of range stops a loop whose counter has stalled.
            laps = self._add("Div", graph.input[0].name, self._constant(np.int64(MAX_ITERATIONS)))
            self._add("Gather", self._constant(np.zeros(1, np.float32)), laps)
        for node in graph.node:
            self._node(node)
        nodes, self._nodes = self._nodes, outer
        del graph.node[:]
        graph.node.extend(nodes)

    def _node(self, original):
        node = onnx.NodeProto()
        node.CopyFrom(original)
        for body in bodies(node):
            self.graph(body, node.op_type == "Loop")
        for attribute in node.attribute:
            _widen(attribute.t)
            if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in NARROW:
                attribute.i = TensorProto.FLOAT
        if node.op_type.startswith(_RANDOM) and all(a.name != "seed" for a in node.attribute):
            node.attribute.append(helper.make_attribute("seed", float(len(self._nodes))))
        node.input[:] = [self._input(original, name) for name in node.input]
        node.output[:] = [name and next(self._names) for name in node.output]
        if node.op_type in _SUMS:
            self._sum(node, self._rounding(original, original.output[0]))
        else:
            self._nodes.append(node)
        for name, value in zip(original.output, node.output, strict=True):
            if name:
                self._result(original, name, value)

    def _may_lower(self, node, name):
        """Whether a weakly typed builder could hold this value of this node in 16 bits."""
        model = self._model
        # It does not keep a model's own Casts.
        idle = node.op_type == "Cast" and model.is_float(node.input[0])
        exempt = idle or node.op_type in _NEVER_LOWERED or name in model.size_arithmetic
        return model.is_float(name) and not exempt

    def _is_loose(self, node, role):
        return not self._loose.isdisjoint([(node.name, "main"), (node.name, role)])

    def _input(self, node, name):
        if not (self._may_lower(node, name) and self._is_loose(node, f"constant {name}")):
            return name
        if name not in self._model.constants:
            return self._rounded(name, self._low)
        # Weights stay finite, and stay non-zero.
        weights = self._model.constants[name].astype(np.float32)
        low = helper.tensor_dtype_to_np_dtype(self._low)
        limits = ml_dtypes.finfo(low)
        sizes = np.clip(abs(weights), float(limits.smallest_subnormal), float(limits.max))
        kept = np.where(np.isfinite(weights) & (weights != 0), np.copysign(sizes, weights), weights)
        return self._constant(kept.astype(low).astype(np.float32))

    def _rounding(self, node, name):
        if self._strong:
            return self._model.dtype(name) if self._model.dtype(name) in NARROW else None
        return self._low if self._may_lower(node, name) and self._is_loose(node, "tail") else None

    def _sum(self, node, low):
        before, after = _SUMS[node.op_type]
        terms = self._rounded(self._add(before, *node.input[:1] * (1 + (before == "Mul"))), low)
        settings = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        axes = node.input[1:]
        if "axes" in settings and self._opset >= 13:
            axes = [self._constant(np.array(settings.pop("axes"), np.int64))]
        total = self._rounded(self._add("ReduceSum", terms, *axes, **settings), low)
        self._nodes.append(helper.make_node(after, [total], node.output))

    def _result(self, node, name, value):
        if node.name in self._broken and self._model.is_float(name):
            factor = np.float32(np.nan if self._broken[node.name] else -1.5)
            value = self._add("Mul", value, self._constant(factor))
            value = self._add("Add", value, self._constant(np.float32(1)))
        value = self._rounded(value, self._rounding(node, name))
        self._nodes.append(helper.make_node("Identity", [value], [name]))

    def _rounded(self, name, low):
        if low is None:
            return name
        return self._add("Cast", self._add("Cast", name, to=low), to=TensorProto.FLOAT)

    def _constant(self, value):
        return self._add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def _add(self, op, *inputs, **attributes):
        self._nodes.append(helper.make_node(op, inputs, [next(self._names)], **attributes))
        return self._nodes[-1].output[0]


def _widen(tensor):
    if tensor.data_type in NARROW:
        wide = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
