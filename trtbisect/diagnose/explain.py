"""Say why each pin is there, and name the origins."""

from trtbisect.core.findings import Cause, Finding
from trtbisect.core.plan import Pins
from trtbisect.graph.flow import Flow
from trtbisect.reference.evidence import Evidence, all_pins, blame, one_per_origin
from trtbisect.search.planner import Planner

_FEW = 3


def explain(planner: Planner, pins: Pins) -> tuple[list[Finding], dict[str, str]]:
    """The findings behind a repair, and the cause of each pin."""
    flow = planner.prepared.flow
    traced = [item for item in planner.evidence_for(pins) if item.finding]
    evidence = [*planner.overflows, *traced]
    explained = all_pins(evidence) | planner.precautions
    causes = dict.fromkeys(pins, Cause.ACCUMULATED_ROUNDING.value)
    causes.update(dict.fromkeys(planner.precautions, Cause.LOW_HEADROOM.value))
    rest = pins - explained
    # Pins that only widen the margin are no sign of another fault.
    if rest and planner.trials.missing(explained, planner.reference.cases, planner.tolerance):
        evidence.append(Evidence(rest, _found_by_bisection(flow, rest)))
    for item in sorted(evidence, key=lambda item: item.finding is not None):
        cause = item.finding.cause if item.finding else Cause.OVERFLOW
        causes.update(dict.fromkeys(item.pins, cause.value))
    return one_per_origin((item.finding for item in evidence if item.finding), flow), causes


def diagnose(planner: Planner, pins: Pins) -> list[Finding]:
    """The findings that `pins` leave open, without a search for more pins."""
    needed = planner.diagnose(pins)
    evidence = [*planner.overflows, *planner.evidence_for(needed)]
    open_nodes = all_pins(evidence) - pins
    findings = [e.finding for e in evidence if e.finding and not open_nodes.isdisjoint(e.pins)]
    if planner.trials.missing(needed, planner.reference.cases, planner.tolerance):
        message = "Rounding errors add up along the graph, with no single node at fault."
        findings.append(Finding(Cause.ACCUMULATED_ROUNDING, message))
    elif open_nodes and not findings:
        node = planner.prepared.flow.nodes[planner.prepared.flow.in_order(open_nodes)[0]]
        text = f"{node.op} is not pinned, yet reads a value that needs fp32"
        findings.append(blame(node, Cause.OVERFLOW, text))
    return one_per_origin(findings, planner.prepared.flow)


def _found_by_bisection(flow: Flow, pins: Pins) -> Finding:
    names = flow.in_order(pins)
    if len(names) <= _FEW:
        node = min((flow.nodes[name] for name in names), key=lambda node: bool(node.bodies))
        text = f"Bisection shows that the result needs more digits from {node.op} than 16 bits hold"
        return blame(node, Cause.LOST_DIGITS, text)
    return Finding(
        Cause.ACCUMULATED_ROUNDING,
        f"Rounding errors add up, with no single node at fault. {len(names)} nodes from "
        f"{names[0]!r} to {names[-1]!r} need fp32 to bring the total down.",
    )
