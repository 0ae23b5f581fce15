"""The project's targets, against the results of trtbisect and AutoCast."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from scripts.benchmark.records import RIGHT, WRONG, Record
from scripts.benchmark.tools import AUTOCAST, OURS, RESCALING

LARGE_BYTES = 100e6


@dataclass(frozen=True)
class Target:
    measure: str
    goal: str
    result: str = "not measured"
    met: bool | None = None


def peer_targets(records: Sequence[Record]) -> list[Target]:
    """Costs are compared only on models for which both tools wrote a result."""
    ours = {record.model: record for record in records if record.tool == OURS}
    pairs = _beside_autocast(records, OURS)
    large = [model for model in pairs if ours[model].model_bytes > LARGE_BYTES]
    speed = {model: b.cost.seconds / a.cost.seconds for model, (a, b) in pairs.items()}
    memory = {model: a.cost.peak_bytes / b.cost.peak_bytes for model, (a, b) in pairs.items()}
    judged = [(a.judgement, b.judgement) for a, b in pairs.values()]
    counted = [(a, b) for a, b in judged if a.counts and b.counts]
    nodes, rescaled_nodes = (_node_ratios(records, tool) for tool in (OURS, RESCALING))
    return [
        _all_right(ours),
        _mean("Speed against AutoCast", list(speed.values()), 3, at_least=True),
        _each("Speed against AutoCast", {m: speed[m] for m in large}, 2, at_least=True),
        _each("Peak memory against AutoCast", {m: memory[m] for m in large}, 0.5, at_least=False),
        _mean("Nodes in fp32 against AutoCast, where both are right", nodes, 0.4, at_least=False),
        _matrix_total([(a.counts.matrix_nodes, b.counts.matrix_nodes) for a, b in counted]),
        _mean("Nodes in fp32 with --repair rescale", rescaled_nodes, 0.07, at_least=False),
    ]


def _beside_autocast(records: Sequence[Record], tool: str) -> dict[str, tuple[Record, Record]]:
    ours = {record.model: record for record in records if record.tool == tool}
    return {
        record.model: (ours[record.model], record)
        for record in records
        if record.tool == AUTOCAST and record.model in ours
        if {record.judgement.outcome, ours[record.model].judgement.outcome} <= {RIGHT, WRONG}
    }


def _node_ratios(records: Sequence[Record], tool: str) -> list[float]:
    judged = ((a.judgement, b.judgement) for a, b in _beside_autocast(records, tool).values())
    return [
        max(a.counts.nodes, 1) / max(b.counts.nodes, 1)
        for a, b in judged
        if a.counts and b.counts and a.outcome == b.outcome == RIGHT
    ]


def _all_right(ours: Mapping[str, Record]) -> Target:
    measure, goal = "Right on unseen inputs", "every model"
    if not ours:
        return Target(measure, goal)
    missed = [model for model, record in ours.items() if record.judgement.outcome != RIGHT]
    result = f"{len(ours) - len(missed)} of {len(ours)}"
    return Target(measure, goal, result + _missed_on(missed), not missed)


def _mean(measure: str, ratios: Sequence[float], bound: float, at_least: bool) -> Target:
    goal = f"{_bound_text(bound, at_least)} in the geometric mean"
    if not ratios:
        return Target(measure, goal)
    mean = geometric_mean(ratios)
    result = f"{mean:.2f}x over {len(ratios)} models"
    return Target(measure, goal, result, _within(mean, bound, at_least))


def _each(measure: str, ratios: Mapping[str, float], bound: float, at_least: bool) -> Target:
    goal = f"{_bound_text(bound, at_least)} on each model over {LARGE_BYTES / 1e6:g} MB"
    if not ratios:
        return Target(measure, goal)
    missed = [f"{m} ({r:.2f}x)" for m, r in ratios.items() if not _within(r, bound, at_least)]
    result = f"{min(ratios.values()):.2f}x to {max(ratios.values()):.2f}x over {len(ratios)} models"
    return Target(measure, goal, result + _missed_on(missed), not missed)


def _matrix_total(counts: Sequence[tuple[int, int]]) -> Target:
    measure, goal = "Matrix nodes in fp32 against AutoCast", "at most a quarter, in total"
    if not counts:
        return Target(measure, goal)
    ours, theirs = map(sum, zip(*counts, strict=True))
    return Target(measure, goal, f"{ours} against {theirs}", 4 * ours <= theirs)


def _within(ratio: float, bound: float, at_least: bool) -> bool:
    return ratio >= bound if at_least else ratio <= bound


def _bound_text(bound: float, at_least: bool) -> str:
    return f"{'at least' if at_least else 'at most'} {bound:g}x"


def _missed_on(models: Sequence[str]) -> str:
    return f"; missed on {', '.join(models)}" if models else ""
