"""Give a converted model's nodes their original names.

Noise, near-ties and FLOPs are all looked up by node name, and a peer may have renamed nodes.
"""

from collections import defaultdict
from dataclasses import replace

from trtbisect.graph import ops
from trtbisect.graph.model import Graph, Model, Node
from trtbisect.judge.decisions import DECIDING

_LOOKED_UP = ops.MATRIX | ops.RANDOM | DECIDING | {"CumSum"}


def with_original_names(converted: Model, original: Model) -> Model:
    """Nodes of one operator are paired by name, then by output, then in graph order."""
    ours, theirs = _by_operator(original), _by_operator(converted)
    names: dict[Node, str] = {}
    for op, nodes in theirs.items():
        left = ours[op]
        for key in (lambda node: node.name, lambda node: node.outputs[0]):
            by_key = {key(node): node for node in left}
            names |= {node: by_key.pop(key(node)).name for node in nodes if key(node) in by_key}
            nodes, left = [node for node in nodes if node not in names], list(by_key.values())
        # Every converter adds Casts of its own, so their order says nothing.
        if op != "Cast" and len(nodes) == len(left):
            names |= {node: match.name for node, match in zip(nodes, left, strict=True)}
    return replace(converted, graph=_renamed(converted.graph, names))


def _by_operator(model: Model) -> dict[str, list[Node]]:
    groups = defaultdict(list)
    for node in model.graph.walk():
        if node.op in _LOOKED_UP:
            groups[node.op].append(node)
    return groups


def _renamed(graph: Graph, names: dict[Node, str]) -> Graph:
    nodes = tuple(
        replace(
            node,
            name=names.get(node, node.name),
            bodies={key: _renamed(body, names) for key, body in node.bodies.items()},
        )
        for node in graph.nodes
    )
    return replace(graph, nodes=nodes)
