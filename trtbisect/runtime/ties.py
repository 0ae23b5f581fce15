"""Near-ties: decisions that a healthy model may take either way in 16 bits.

A TopK that swaps two equal scores changes its output wholly, yet nothing is wrong. So the
reference's choices are recorded, and a candidate can be made to follow them, but only where its
own choice was a near miss. A vocoder's phase is such a choice too, if its pitch is nearly right.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbisect.core.arrays import Array, Arrays, is_fp32
from trtbisect.core.rounding import widen
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Node

_STEPS = ops.ROUNDINGS | {"Cast"}
_GATES = frozenset({"ThresholdedRelu", "Shrink"})
_OTHER_DECISIONS = frozenset({"Sign", "Bernoulli", "MaxPool", "CumSum"})
DECISIONS = ops.RANKINGS | ops.COMPARISONS | _STEPS | _GATES | _OTHER_DECISIONS

_BAND = 0.02
_WIDEST_STEP_BAND = 0.1
_NEAR_MISS = 0.05
_MOST_FLIPS = 0.03
# Past this, rounding to a whole number runs short of digits, and a flip is a real fault.
_ROUNDING_LIMIT = 256
# Five cents, the least change of pitch that a listener notices.
_SAME_PITCH = 0.003
_PARTS = ("result", "scores", "boxes", "places", "lengths", "pitch", "phase")


def choice(node: Node, inputs: Sequence[Any], outputs: Sequence[Any], flow: Flow) -> Arrays:
    """The reference's `result`, with what is needed to tell a near miss. Empty for other nodes."""
    if node.op not in DECISIONS or node.domain or flow.driven.isdisjoint(node.inputs):
        return {}
    data, result = inputs[0], outputs[-1]
    if not is_fp32(data) or result is None or not result.size:
        return {}
    if node.op == "CumSum":
        oscillates = node.name in flow.oscillators and not _whole(data).all()
        return {"phase": result, "pitch": data} if oscillates else {}
    if node.op in ops.BY_SCORE:
        return {"result": result, "scores": data}
    if node.op == "NonMaxSuppression":
        return {"result": result, "boxes": data[result[:, 0], result[:, 2]]}
    if node.name in flow.length_roundings:
        return {"lengths": result}
    if node.op in ops.COMPARISONS:
        near = _near_comparison(*inputs)
    elif node.op == "ThresholdedRelu":
        near = _near_comparison(data, np.array(node.attribute("alpha", 1.0), data.dtype))
    elif node.op == "Shrink":
        near = _near_comparison(np.abs(data), np.array(node.attribute("lambd", 0.5), data.dtype))
    elif node.op in ops.ROUNDINGS or (node.op == "Cast" and result.dtype.kind in "iu"):
        near = _near_step(node, data)
    else:
        decides = result.dtype.kind != "f" or node.op not in ("Cast", "MaxPool")
        return {"result": result} if decides else {}
    places = np.flatnonzero(near)
    return {"result": result.reshape(-1)[places], "places": places} if places.size else {}


def _whole(array: Array) -> Array:
    return array == np.rint(array)


def _typical(array: Array) -> float:
    return float(np.median(np.abs(array.reshape(-1)[:: array.size // 1024 + 1])))


def _near_comparison(left: Array, right: Array) -> Array:
    gap = np.asarray(np.abs(left - right))
    scale = np.maximum(np.abs(left), np.abs(right))
    if gap.size > 2:
        # An offset that both sides share makes no tie, and a threshold of zero has ties too.
        spread = float(np.mean(gap, where=np.isfinite(gap)))
        scale = np.minimum(np.maximum(scale, _typical(gap)), max(spread, 1.0))
    # Whole numbers are counts or positions, whose comparisons must come out exactly.
    return (gap <= _BAND * scale) & ~(_whole(left) & _whole(right))


def _near_step(node: Node, array: Array) -> Array:
    shifted = array + 0.5 if node.op == "Round" else array
    band = np.clip(_BAND * np.abs(array), _BAND, _WIDEST_STEP_BAND)
    near = np.abs(shifted - np.rint(shifted)) <= band
    return near & (np.abs(array) < _ROUNDING_LIMIT) & ~_whole(array)


def following(chosen: Arrays, node: Node, inputs: Sequence[Any], outputs: list[Any]) -> list[Any]:
    """A candidate's outputs, with the reference's choice in place of a near miss of its own."""
    if not chosen:
        return outputs
    if "pitch" in chosen:
        return [chosen["phase"]] if _same_pitch(widen(inputs[0]), chosen["pitch"]) else outputs
    own, result = widen(outputs[-1]), chosen.get("result", chosen.get("lengths"))
    assert result is not None
    if "scores" in chosen:
        if regret(node, chosen["scores"], own, result) > _NEAR_MISS:
            return outputs
        values = [_picked(node, widen(inputs[0]), result)] if node.op == "TopK" else []
        return [*values, result]
    if "boxes" in chosen:
        boxes = widen(inputs[0])[result[:, 0], result[:, 2]]
        return [result] if _box_error(node, boxes, chosen["boxes"]) <= _NEAR_MISS else outputs
    if "lengths" in chosen:
        near = own.shape == result.shape and np.abs(own - result).max() <= 1
        return [result] if near and np.abs(result).max() < _ROUNDING_LIMIT else outputs
    if "places" in chosen:
        settled = np.array(own)
        settled.reshape(-1)[chosen["places"]] = result
        result = settled
    if own.shape != result.shape:
        return outputs
    flips = (own == 0) != (result == 0) if node.op in _GATES else own != result
    if np.sum(flips) > max(2, _MOST_FLIPS * own.size):
        return outputs
    return [*outputs[:-1], np.where(flips, result, own)]


def _same_pitch(got: Array, wanted: Array) -> bool:
    if got.shape != wanted.shape:
        return False
    error = got - wanted
    if np.abs(wanted).max() <= 1:
        # In turns per step, a pitch just below zero wraps round to a whole turn.
        error, wanted = error - np.rint(error), wanted - np.rint(wanted)
    return bool(np.linalg.norm(error) <= _SAME_PITCH * np.linalg.norm(wanted))


def _picked(node: Node, scores: Array, indices: Array) -> Array:
    axis = ranking_axis(node)
    kept = indices if indices.ndim == scores.ndim else np.expand_dims(indices, axis)
    return np.take_along_axis(scores, kept.astype(np.int64), axis)


def ranking_axis(node: Node) -> int:
    return int(node.attribute("axis", -1 if node.op == "TopK" else 0))


def regret(node: Node, scores: Array, got: Array, wanted: Array) -> float:
    """How much worse the reference's scores are at the indices `got`, relative to their lead."""
    if got.shape != wanted.shape or got.min() < 0 or got.max() >= scores.shape[ranking_axis(node)]:
        return np.inf
    best, taken = (_picked(node, scores, side).astype(np.float64) for side in (wanted, got))
    lost = np.where(best == taken, 0, best - taken)
    if not lost.any():
        return 0.0
    # Masked scores would make any lead look huge.
    middle = np.median(scores, ranking_axis(node), keepdims=True)
    lead = np.maximum(np.minimum(np.abs(best - middle), np.abs(best)), np.minimum(np.abs(best), 1))
    return float(np.linalg.norm(lost) / (np.linalg.norm(lead[np.isfinite(lead)]) or 1))


def _box_error(node: Node, got: Array, wanted: Array) -> float:
    """Against the boxes' sizes, which is what their overlaps depend on."""
    sizes = wanted[:, 2:] if node.attribute("center_point_box") else wanted[:, 2:] - wanted[:, :2]
    return float(np.linalg.norm(got - wanted) / (np.sqrt(2) * np.linalg.norm(sizes) or 1))


def whole_results(choices: Arrays) -> Arrays:
    """Without the near-ties of single elements."""
    return {
        key: array
        for key, array in choices.items()
        if "places " + key.partition(" ")[2] not in choices
    }


def phases(choices: Arrays) -> Arrays:
    """The choices of oscillators."""
    return {key: array for key, array in choices.items() if key.startswith(("pitch ", "phase "))}


class Choices:
    """The choices of one run, as named arrays so that they can be stored."""

    def __init__(self, arrays: Arrays | None = None) -> None:
        self.arrays = arrays or {}
        self._visits: Counter[str] = Counter()

    def _keys(self, node: Node) -> dict[str, str]:
        self._visits[node.name] += 1
        return {part: f"{part} {self._visits[node.name]} {node.name}" for part in _PARTS}

    def record(self, node: Node, inputs: Sequence[Any], outputs: Sequence[Any], flow: Flow) -> None:
        keys = self._keys(node)
        self.arrays |= {keys[part]: a for part, a in choice(node, inputs, outputs, flow).items()}

    def follow(self, node: Node, inputs: Sequence[Any], outputs: list[Any]) -> list[Any]:
        keys = self._keys(node).items()
        chosen = {part: self.arrays[key] for part, key in keys if key in self.arrays}
        return following(chosen, node, inputs, outputs)
