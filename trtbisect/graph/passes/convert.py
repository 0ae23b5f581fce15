"""Model and pins in, strongly typed mixed model out."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace

from trtbisect.core.arrays import Array
from trtbisect.core.candidate import FP32, Candidate
from trtbisect.core.plan import Pins
from trtbisect.core.precision import Precision
from trtbisect.core.rounding import ONNX_TYPES, PRECISIONS, narrow_constant
from trtbisect.core.version import TOOL, VERSION
from trtbisect.graph import ops
from trtbisect.graph.lowering import TYPE_BLIND, Lowering, refused_by_tensorrt
from trtbisect.graph.model import FLOAT, Graph, Model, Names, Node, ValueType
from trtbisect.graph.retype import cast_node, retyped

_NOTHING: frozenset[str] = frozenset()


class Converter:
    """Converts one normalized model under many sets of pins, rounding each weight only once."""

    def __init__(
        self, model: Model, precision: Precision, lowering: Lowering, io_types: Mapping[str, int]
    ) -> None:
        self.model = model
        self.precision = precision
        self.lowering = lowering
        self.io_types = io_types
        """The user's own types of the graph's inputs and outputs."""
        self._narrowed: dict[str, Array] = {}
        self._last_names: dict[str, str] = {}

    def narrow_weight(self, name: str) -> Array:
        if name not in self._narrowed:
            self._narrowed[name] = narrow_constant(self.model.constants[name], self.precision)
        return self._narrowed[name]

    def forget_weights(self) -> None:
        self._narrowed = {}

    def share_weights(self, mixed: Model) -> None:
        """Use the weights of the last conversion as read back from its file, to save memory."""
        self._narrowed = {name: mixed.constants[form] for name, form in self._last_names.items()}

    def lowered(self, node: Node, pins: Pins) -> frozenset[str]:
        if node.name in pins or refused_by_tensorrt(node, self.precision):
            return _NOTHING
        return self.lowering.get(node.name, _NOTHING)

    def in_fp32(self, candidate: Candidate) -> Pins:
        return frozenset(self.lowering) if candidate == FP32 else candidate.pins

    def convert(self, candidate: Candidate, causes: Mapping[str, str] | None = None) -> Model:
        """Nodes in `causes` get a description, which viewers such as Netron show."""
        rewrite = _Rewrite(self, self.in_fp32(candidate), causes or {})
        graph = rewrite.graph(self.model.graph, lambda name: self.io_types.get(name, FLOAT))
        self._last_names = rewrite.narrow_names
        header = copy.deepcopy(self.model.header)
        header.producer_name, header.producer_version = TOOL, VERSION
        # A model of custom operators alone may not import the standard domain that Cast is in.
        opsets = {"": 13, **self.model.opsets}
        return Model(graph, rewrite.constants, rewrite.types, opsets, header, self.model.defaults)


class _Rewrite:
    """One conversion. A float value has a form per type, made when it is first asked for."""

    def __init__(self, converter: Converter, pins: Pins, causes: Mapping[str, str]) -> None:
        self._converter = converter
        self._causes = causes
        self._model = model = converter.model
        self._pins = pins
        self._low = ONNX_TYPES[converter.precision]
        self._value_names = Names(set(model.types))
        self._node_names = Names({node.name for node in model.graph.walk()})
        self._forms: dict[str, dict[int, str]] = {}
        self._homes: dict[str, list[Node]] = {}
        self._casts_to_float: dict[str, Node] = {}
        self._widened: set[str] = set()
        """Forms that were cast up from 16 bits, and since then only moved."""
        self.constants: dict[str, Array] = {}
        self.narrow_names: dict[str, str] = {}
        self.types = dict(model.types)

    def graph(self, graph: Graph, boundary_type: Callable[[str], int]) -> Graph:
        nodes: list[Node] = []
        inputs = tuple(self._define(name, boundary_type(name), nodes) for name in graph.inputs)
        for node in graph.nodes:
            self._node(node, nodes)
        outputs = tuple(self._form(name, boundary_type(name)) for name in graph.outputs)
        return Graph(graph.name, inputs, outputs, tuple(nodes))

    def _node(self, node: Node, nodes: list[Node]) -> None:
        if node.op == "Cast" and self._model.is_float(node.outputs[0]):
            # Casting straight to each type that is wanted saves a second Cast and loses nothing.
            source = (self._any_form(node.inputs[0]),)
            self._casts_to_float[node.outputs[0]] = replace(node, inputs=source)
            self._homes[node.outputs[0]] = nodes
            return
        lowered = self._converter.lowered(node, self._pins)

        def wanted(name: str) -> int:
            return self._low if name in lowered else FLOAT

        inputs = tuple(
            self._any_form(name) if node.op in TYPE_BLIND else self._form(name, wanted(name))
            for name in node.inputs
        )
        bodies = {key: self.graph(body, wanted) for key, body in node.bodies.items()}
        outputs = tuple(self._define(name, wanted(name), nodes) for name in node.outputs)
        if inputs and inputs[0] in self._widened:
            if node.op in ops.LAYOUT:
                self._widened.update(outputs)
            elif node.op in ops.RECURRENT:
                inputs = (self._copy(inputs[0], nodes), *inputs[1:])
        if bodies or inputs != node.inputs or outputs != node.outputs:
            node = replace(node, inputs=inputs, outputs=outputs, bodies=bodies)
        if outputs and self.types.get(outputs[0]) and self.types[outputs[0]].dtype == self._low:
            node = retyped(node, self._low)
        if node.name in self._causes:
            mark = f"Pinned to fp32 by {TOOL}: {self._causes[node.name] or 'no cause given'}"
            node = replace(node, doc=f"{mark}\n{node.doc}".rstrip())
        nodes.append(node)

    def _copy(self, form: str, nodes: list[Node]) -> str:
        """TensorRT fails to build a fixed-length recurrent layer that reads a widening Cast.

        Its optimiser would remove an Identity between them, but leaves max(x, x).
        """
        result = self._value_names.fresh(f"{form}_copy")
        self.types[result] = self.types[form]
        nodes.append(Node(self._node_names.fresh(result), "Max", (form, form), (result,)))
        return result

    def _define(self, name: str, dtype: int, nodes: list[Node]) -> str:
        if not self._model.is_float(name):
            return name
        self._homes[name] = nodes
        return self._new_form(name, dtype)

    def _new_form(self, name: str, dtype: int) -> str:
        """The first form keeps the value's name, unless that belongs to a graph input or output."""
        forms = self._forms.setdefault(name, {})
        if dtype == self._converter.io_types.get(name, None if forms else dtype):
            forms[dtype] = name
        else:
            forms[dtype] = self._value_names.fresh(f"{name}_{PRECISIONS.get(dtype, 'fp32')}")
        if dtype != FLOAT or forms[dtype] != name:
            original = self._model.types[name]
            self.types[forms[dtype]] = ValueType(dtype, original.shape)
        return forms[dtype]

    def _any_form(self, name: str) -> str:
        forms = self._forms.get(name)
        if forms and name not in self._model.constants and name not in self._casts_to_float:
            return next(iter(forms.values()))
        return self._form(name, FLOAT)

    def _form(self, name: str, dtype: int) -> str:
        constant = self._model.constants.get(name)
        if not self._model.is_float(name):
            if constant is not None:
                self.constants[name] = constant
            return name
        forms = self._forms.get(name, {})
        if dtype in forms:
            return forms[dtype]
        first = next(iter(forms.values()), None)
        result = self._new_form(name, dtype)
        if constant is not None:
            self.constants[result] = self._constant(name, dtype)
            if dtype == self._low:
                self.narrow_names[name] = result
        elif (cast := self._casts_to_float.get(name)) is not None:
            node_name = self._node_names.fresh(cast.name) if first else cast.name
            cast = replace(cast, name=node_name, outputs=(result,))
            self._homes[name].append(retyped(cast, dtype))
        else:
            node_name = self._node_names.fresh(f"{name}_to_{PRECISIONS.get(dtype, 'fp32')}")
            self._homes[name].append(cast_node(node_name, first or name, result, dtype))
            if dtype == FLOAT:
                self._widened.add(result)
        return result

    def _constant(self, name: str, dtype: int) -> Array:
        if dtype == self._low:
            return self._converter.narrow_weight(name)
        array = self._model.constants[name]
        return array if dtype == FLOAT else narrow_constant(array, PRECISIONS[dtype])
