"""A reason to pin some nodes."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from trtbisect.core.findings import Cause, Finding
from trtbisect.core.label import Label
from trtbisect.core.plan import Pins
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Node
from trtbisect.graph.passes.convert import Converter


@dataclass(frozen=True, eq=False)
class Evidence:
    pins: Pins
    finding: Finding | None = None
    effect: float = 1.0
    """The error, up to 1, that comes of leaving these nodes in 16 bits."""
    cause: Cause = Cause.OVERFLOW
    """Of pins that have no finding, since they only pass the damage on."""


def all_pins(evidence: Iterable[Evidence]) -> Pins:
    return frozenset().union(*(item.pins for item in evidence))


def connected(
    evidence: Iterable[Evidence],
    links: Callable[[Evidence], frozenset[Hashable]] = lambda item: item.pins,
) -> list[list[Evidence]]:
    """In groups that share links, directly or through each other."""
    groups: dict[frozenset[Hashable], list[Evidence]] = {}
    for item in evidence:
        own = links(item)
        touched = [others for others in groups if others & own]
        members = [member for others in touched for member in groups.pop(others)]
        groups[own.union(*touched)] = [*members, item]
    return list(groups.values())


def pins_around(tensor: str, readers: Iterable[str], flow: Flow, converter: Converter) -> Pins:
    """The pins that let a tensor reach these readers in fp32."""
    producer = flow.producer.get(tensor)
    nodes = [*readers, *([producer.name] if producer else [])]
    return frozenset(node for node in nodes if tensor in converter.lowering.get(node, ()))


def blame(
    node: Node, cause: Cause, text: str, victim: str | None = None, **details: float | str
) -> Finding:
    victim = None if victim == node.name else victim
    return Finding(cause, f"{text}.", node.name, node.op, victim, details)


def one_per_origin(findings: Iterable[Finding], flow: Flow) -> list[Finding]:
    """The gravest finding of each node, in graph order, then those that mean no one node."""
    gravity: list[Label] = sorted(Cause, key=lambda cause: cause is Cause.LOW_HEADROOM)
    kept: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: gravity.index(finding.cause)):
        kept.setdefault(finding.node or finding.message, finding)
    return sorted(kept.values(), key=lambda f: flow.position.get(f.node or "", len(flow.position)))
