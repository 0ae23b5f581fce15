"""Identify a node by its place in the graph, so that a plan outlives a change of weights."""

import hashlib
from collections import Counter
from collections.abc import Mapping

from trtbisect.core.errors import InputError
from trtbisect.core.plan import Pin, Pins, Plan
from trtbisect.core.precision import Precision
from trtbisect.core.rescaling import Rescaling
from trtbisect.graph.flow import Flow


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def fingerprints(flow: Flow) -> dict[str, str]:
    """A hash of the operators that lead to each node, and of those that read it."""
    inputs = flow.model.graph.inputs
    history = {name: f"input {index}" for index, name in enumerate(inputs)}
    twins: Counter[str] = Counter()
    result = {}
    for node in flow.nodes.values():
        # Shape arithmetic differs between static and dynamic exports of one network.
        sources = [history.get(name, "") if name in flow.varying else "" for name in node.inputs]
        lineage = _digest(node.op, sources)
        history.update((name, f"{lineage} {index}") for index, name in enumerate(node.writes()))
        readers = {user.op for name in node.outputs for user in flow.consumers(name)} - {"Shape"}
        place = _digest(lineage, sorted(readers))
        result[node.name] = _digest(place, twins[place])
        twins[place] += 1
    return result


def kinds(flow: Flow) -> dict[str, object]:
    """A label for each node's near surroundings: equal for the same place in a repeated block."""
    before = after = {name: node.op for name, node in flow.nodes.items()}
    for _ in range(2):
        before = {
            name: _digest(
                node.op, [v in flow.producer and before[flow.producer[v].name] for v in node.inputs]
            )
            for name, node in flow.nodes.items()
        }
        after = {
            name: _digest(
                node.op, sorted({after[n.name] for v in node.outputs for n in flow.consumers(v)})
            )
            for name, node in flow.nodes.items()
        }
    labels = {name: (before[name], after[name]) for name in flow.nodes}
    sizes = Counter(labels.values())
    # In the first and the last block, a node matches its twins on one side only.
    largest = {
        side: label for label, _ in reversed(sizes.most_common()) for side in enumerate(label)
    }
    return {
        name: label
        if sizes[label] > 1
        else max((largest[s] for s in enumerate(label)), key=sizes.__getitem__)
        for name, label in labels.items()
    }


def make_plan(
    flow: Flow, precision: Precision, causes: Mapping[str, str], rescaling: Rescaling
) -> Plan:
    places = fingerprints(flow) if causes else {}
    pins = (
        Pin(name, flow.nodes[name].op, places[name], causes[name]) for name in flow.in_order(causes)
    )
    return Plan(precision, tuple(pins), rescaling)


def pins_of(plan: Plan, flow: Flow) -> Pins:
    """The plan's nodes, once it is certain that they are the ones it was made for."""
    places = fingerprints(flow)
    for pin in plan.pins:
        node = flow.nodes.get(pin.node)
        if node is None:
            problem = "this model has no such node"
        elif node.op != pin.op:
            problem = f"in this model that node is a {node.op}"
        elif places[pin.node] != pin.fingerprint:
            problem = "in this model that node has another place in the graph"
        else:
            continue
        raise InputError(
            f"The plan does not match the model: it pins the {pin.op} {pin.node!r}, but {problem}. "
            "Use `trtbisect run` to make a plan for this model."
        )
    return frozenset(pin.node for pin in plan.pins)
