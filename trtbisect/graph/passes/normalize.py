"""Bring a typed model to the form that the analysis starts from: all fp32, with nothing idle."""

from collections.abc import Iterable
from dataclasses import replace

from trtbisect.core.rounding import PRECISIONS, widen
from trtbisect.graph.model import FLOAT, Graph, Model, Node
from trtbisect.graph.retype import cast_node, retyped


def normalized(model: Model) -> Model:
    """Widen 16-bit tensors, then drop dead nodes, idle Casts and aliases of constants."""
    types = {
        name: replace(kind, dtype=FLOAT) if kind.dtype in PRECISIONS else kind
        for name, kind in model.types.items()
    }
    graph = _Simplifier(model, replace(model, types=types)).graph(model.graph)
    constants = {name: widen(model.constants[name]) for name in graph.captures}
    return replace(model, graph=graph, constants=constants, types=types)


def without_dead_nodes(graph: Graph) -> Graph:
    needed = set(graph.outputs)
    alive = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.needs())
            alive.append(node)
    return replace(graph, nodes=tuple(reversed(alive)))


def computing_only(model: Model, results: Iterable[str]) -> Model:
    """With these values as its outputs, and just the nodes that they need."""
    return replace(model, graph=without_dead_nodes(replace(model.graph, outputs=tuple(results))))


class _Simplifier:
    def __init__(self, original: Model, wide: Model) -> None:
        self._original = original
        self._wide = wide
        self._aliases: dict[str, str] = {}

    def graph(self, graph: Graph) -> Graph:
        nodes = tuple(filter(None, map(self._node, graph.nodes)))
        return without_dead_nodes(replace(graph, nodes=nodes, outputs=self._real(graph.outputs)))

    def _real(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self._aliases.get(name, name) for name in names)

    def _node(self, node: Node) -> Node | None:
        bodies = {key: self.graph(body) for key, body in node.bodies.items()}
        node = replace(node, inputs=self._real(node.inputs), bodies=bodies)
        if node.domain or not node.outputs:
            return node
        result = node.outputs[0]
        dtype = self._wide.type_of(result).dtype
        if node.op == "Dropout" and not self._wide.constants.get("".join(node.inputs[2:]), True):
            node = replace(node, inputs=node.inputs[:2])
        if node.op == "CastLike" and dtype:
            node = cast_node(node.name, node.inputs[0], result, dtype)
        idle_cast = node.op == "Cast" and self._wide.type_of(node.inputs[0]).dtype == dtype != 0
        if idle_cast or (node.op == "Identity" and node.inputs[0] in self._wide.constants):
            if result in self._wide.graph.outputs:
                return replace(node, op="Identity", attributes={})
            self._aliases[result] = node.inputs[0]
            return None
        return retyped(node, FLOAT) if self._original.type_of(result).dtype in PRECISIONS else node
