"""The tensors that are judged: the outputs, and what feeds a selection or a plugin."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Node
from trtbisect.runtime.ties import ranking_axis

_RESHAPING = ops.LAYOUT - {"Gather", "Slice", "Split"}
_SQUASHING = frozenset({"Sigmoid", "Softmax", "HardSigmoid"})
_KEEPS_PROBABILITIES = ops.COPYING | {
    *("Mul", "Resize", "Upsample", "Clip", "Relu", "Sqrt", "Pow", "Mean"),
    *("ReduceMean", "AveragePool", "GlobalAveragePool"),
}


@dataclass(frozen=True)
class Target:
    name: str
    delivered: bool
    """An output or a plugin's input, whose values themselves leave the analysed graph."""
    selected: bool
    """It follows a selection, so near-ties may reorder it."""
    probability: bool
    may_be_batched: bool
    ranked_along: int | None = None
    """The axis along which a ranking reads it. Only differences along that axis matter."""
    noisy: bool = False
    drifting: bool = False


def find_targets(flow: Flow, runnable: Sequence[Node], dynamic_batch: bool) -> list[Target]:
    model = flow.model
    made = {name for node in runnable for name in node.outputs}
    beyond = [node for node in model.graph.nodes if made.isdisjoint(node.outputs)]
    delivered = [*model.graph.outputs, *(name for node in beyond for name in node.needs())]
    selections = _selections(flow)
    selected = selected_values(flow)
    opaque = selected | {name for name in made if model.type_of(name).container}
    feeding = [
        name
        for node in runnable
        if not opaque.isdisjoint(node.outputs)
        for name in _data_behind(node, flow)
        if model.is_float(name) and name in flow.varying and name not in opaque
    ]
    # A rounding may follow the reference by a whole step, so its input counts wherever it stands.
    feeding += [node.inputs[0] for node in runnable if node.name in flow.length_roundings]
    axes = {node.inputs[0]: ranking_axis(node) for node in selections if node.op in ops.BY_SCORE}
    probabilities = _probabilities(flow)

    def target(name: str) -> Target:
        shape = model.type_of(name).shape
        inferred_fixed = bool(shape and isinstance(shape[0], int) and shape[0] != 1)
        return Target(
            name,
            name in delivered,
            name in selected,
            name in probabilities,
            not (dynamic_batch and inferred_fixed),
            None if name in delivered else axes.get(name),
            name in flow.noisy,
            name in flow.drifting,
        )

    names = dict.fromkeys([*delivered, *feeding])
    return [target(name) for name in names if name in made and not model.type_of(name).container]


def selected_values(flow: Flow) -> set[str]:
    """Values that follow a selection."""
    results = (name for node in _selections(flow) for name in node.outputs)
    return flow.downstream(results, lambda node: True)


def _selections(flow: Flow) -> list[Node]:
    """Rankings and filters that are driven by computed floats, rather than by ids or shapes."""
    return [
        node
        for node in flow.nodes.values()
        if node.op in ops.RANKINGS | ops.FILTERS or node.name in flow.length_roundings
        if not flow.driven.isdisjoint(node.inputs)
    ]


def _data_behind(node: Node, flow: Flow) -> list[str]:
    """What a node reads and, behind a filter's condition, the scores that were compared."""
    if node.op in ops.SHAPE_READERS:
        return []
    if node.op not in ops.FILTERS:
        return node.needs()
    behind = flow.upstream(
        node.inputs,
        lambda n: n.op not in ops.SHAPE_READERS and not flow.model.is_float(n.outputs[0]),
    )
    return sorted(behind)


def _probabilities(flow: Flow) -> set[str]:
    """Values that are squashed to 0..1, and since then only moved, pooled or multiplied."""
    model = flow.model
    found: set[str] = set()

    def visit(nodes: Sequence[Node]) -> None:
        for node in nodes:
            for body in node.bodies.values():
                visit(body.nodes)
            data = [name for name in node.reads() if model.is_float(name)]
            if node.op != "Mul":
                data = [name for name in data if name in flow.varying]
            if node.op in _SQUASHING or (
                node.op in _KEEPS_PROBABILITIES and data and found.issuperset(data)
            ):
                found.update(node.outputs)
            for body in node.bodies.values():
                results = zip(reversed(node.outputs), reversed(body.outputs), strict=False)
                found.update(outer for outer, inner in results if inner in found)

    visit(model.graph.nodes)
    # A whole Softmax sums to one, so however small its values are, it is never near-empty.
    distributions = (node.outputs[0] for node in flow.nodes.values() if node.op == "Softmax")
    return found - flow.downstream(distributions, lambda node: node.op in _RESHAPING)
