"""Reach every branch that an input can select, and name those that stay unreached."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from trtbisect.core.arrays import Arrays
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Graph, Model, Node
from trtbisect.samples.maker import Maker, Tried
from trtbisect.samples.profiles import Point
from trtbisect.samples.roles import DATA

# A branch on the data mostly asks whether it is silent, negative, or in some other unit.
_GAINS = (0, -1, 16, 1 / 16, 256, 1 / 256, 4096)
_MOST_RUNS = 48


@dataclass(frozen=True)
class Branch:
    node: Node
    body: str
    """The attribute that holds it."""
    nodes: Sequence[Node]
    """Those in it that compute floats."""


def unreached(model: Model, ran: Callable[[Node], bool]) -> list[Branch]:
    """The outermost ones. A body that only moves values cannot go wrong in 16 bits."""

    def search(graph: Graph) -> Iterator[Branch]:
        for node in graph.nodes:
            for key, body in node.bodies.items():
                computing = [inner for inner in body.walk() if _computes(inner, model)]
                if any(map(ran, computing)):
                    yield from search(body)
                elif computing:
                    yield Branch(node, key, computing)

    return list(search(model.graph))


def _computes(node: Node, model: Model) -> bool:
    idle = ops.COPYING | ops.CONTROL | {"Cast", "ConstantOfShape"}
    return node.op not in idle and model.is_float(node.outputs[0])


def selectors(branch: Branch, flow: Flow) -> list[str]:
    """The inputs on whose values, or else on whose shapes, it depends whether the branch runs."""
    conditions = [name for name in branch.node.inputs[:2] if name]
    for sources in (flow.upstream(conditions), flow.upstream(conditions, lambda node: True)):
        if found := [name for name in flow.model.graph.inputs if name in sources]:
            return found
    return []


def reach(
    maker: Maker, start: Tried, reached: Container[str], sizes: Iterable[Point]
) -> Iterator[Tried]:
    """Samples that run what no other has: with the data on other scales, or at other `sizes`."""
    more: set[str] = set()

    def open_branches() -> list[Branch]:
        return unreached(maker.probe.model, lambda n: n.name in reached or n.name in more)

    deciding = {name for branch in open_branches() for name in selectors(branch, maker.flow)}
    free = [
        name
        for name in maker.named(*DATA)
        if name in deciding and maker.roles[name].scale_told_by not in ("flag", "type")
    ]

    def candidates() -> Iterator[Arrays]:
        for gain, name in itertools.product(_GAINS, free):
            yield start.feeds | {name: (start.feeds[name] * gain).astype(start.feeds[name].dtype)}
        yield from map(maker.feeds, sizes if deciding else ())

    for feeds, settings in itertools.islice(
        ((feeds, settings) for feeds in candidates() for settings in maker.combinations), _MOST_RUNS
    ):
        wanted = {node.name for branch in open_branches() for node in branch.nodes}
        if not wanted:
            return
        if (tried := maker.attempt(feeds, [settings])) and wanted & tried.trace.nodes:
            more |= tried.trace.nodes
            yield tried
