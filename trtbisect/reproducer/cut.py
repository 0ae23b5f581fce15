"""Cut nodes out of a model, with the inputs that the reference run gave them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtbisect.core.arrays import Arrays
from trtbisect.graph.model import Graph, Model, Node, ValueType
from trtbisect.reference.cases import Case
from trtbisect.reference.prepared import PreparedModel
from trtbisect.runtime.kernels import KernelError
from trtbisect.runtime.walk import Executor


@dataclass(frozen=True)
class Piece:
    """A stand-alone fp32 model with fixed shapes, and one sample for it."""

    model: Model
    feeds: Arrays

    @classmethod
    def of(cls, model: Model, constants: Arrays, feeds: Arrays) -> "Piece | None":
        """The model with these arrays. None if it cannot run them."""
        types = {name: replace(kind, shape=None) for name, kind in model.types.items()}
        types |= {name: ValueType.of(array) for name, array in (constants | feeds).items()}
        model = replace(model, constants=constants, types=types)
        try:
            results = Executor(model).walk(feeds, max_iterations=1e6)
        except KernelError:
            return None
        if not all(isinstance(result, np.ndarray) for result in results.values()):
            return None
        types |= {name: ValueType.of(array) for name, array in results.items()}
        return cls(model, feeds)

    @property
    def arrays(self) -> Arrays:
        return {**self.model.constants, **self.feeds}

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def with_arrays(self, arrays: Arrays) -> "Piece | None":
        constants = {name: arrays[name] for name in self.model.constants}
        return Piece.of(self.model, constants, {name: arrays[name] for name in self.feeds})


def cut(prepared: PreparedModel, nodes: Sequence[Node], case: Case) -> list[Piece]:
    """`nodes` are in order and in one graph. A loop body gives its first and its last turn."""
    model = prepared.model
    used = {name for node in nodes for name in node.needs()}
    results = tuple(name for node in nodes for name in node.outputs if name and name not in used)
    needed = Graph("", (), results, tuple(nodes)).captures
    capture = _Capture(prepared.analysed, set(needed) - model.constants.keys(), nodes[-1])
    capture.walk(case.sample.load(), case.job.seed)
    pieces = []
    for held in capture.snapshots or [capture.held]:
        arrays = {name: model.constants.get(name, held.get(name)) for name in needed}
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            # Shapes and axes that were computed become constants, as TensorRT needs them to be.
            inputs = tuple(name for name in needed if name in prepared.flow.varying)
            inputs = inputs or tuple(filter(model.is_float, needed))[:1]
            graph = Graph("repro", inputs, results, tuple(nodes))
            feeds: dict[str, Any] = {name: arrays.pop(name) for name in inputs}
            pieces.append(Piece.of(_restricted(model, graph), dict[str, Any](arrays), feeds))
    return list(filter(None, pieces))


def _restricted(model: Model, graph: Graph) -> Model:
    names = {name for node in graph.walk() for name in (*node.reads(), *node.writes())}
    domains = {"", *(node.domain for node in graph.walk())}
    opsets = {domain: opset for domain, opset in model.opsets.items() if domain in domains}
    types = {name: model.types[name] for name in names & model.types.keys()}
    return Model(graph, {}, types, opsets, type(model.header)())


class _Capture(Executor):
    def __init__(self, model: Model, wanted: set[str], last: Node) -> None:
        super().__init__(model)
        self._wanted = wanted
        self._last = last
        self.held: dict[str, Any] = {}
        self.snapshots: list[dict[str, Any]] = []

    def apply(self, node: Node, inputs: list[Any]) -> list[Any]:
        outputs = super().apply(node, inputs)
        values = zip((*node.inputs, *node.outputs), (*inputs, *outputs), strict=True)
        self.held.update((name, value) for name, value in values if name in self._wanted)
        if node is self._last:
            self.snapshots[1:] = [dict(self.held)]
        return outputs
