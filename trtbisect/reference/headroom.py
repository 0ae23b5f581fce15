"""Find tensors that overflow, or nearly do, in a way that changes the result.

A tensor is *hot* when it comes within the headroom of the 16-bit limit. Beside each hot tensor
travels a *shadow*: what it becomes once it overflows. If the shadow rejoins the reference, as a
mask's does in a Softmax, the graph absorbs the overflow by design. If it turns into NaN or wrong
numbers, every hot tensor on its trail must stay in fp32. All of this happens on the reference's
own values, so one fault cannot hide another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtbisect.core.arrays import Array, Extent, is_fp32
from trtbisect.core.rounding import narrow_constant, widen
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Node
from trtbisect.graph.passes.convert import Converter
from trtbisect.runtime.kernels import KernelError, Kernels

NEAR, BEYOND = 1, 2

# A wrong value this large, with the right sign, may still be absorbed further on: a Softmax, a
# Sigmoid or a Tanh is saturated well before it.
_SATURATED_FROM = 256
# Differences below this share of a tensor's peak are under an fp16 step, and are absorbed unless
# they grow within the few nodes that a spelled-out norm has.
_NEGLIGIBLE = 1e-4
_GRACE_NODES = 6


@dataclass(eq=False, slots=True)
class _Trail:
    """The hot edges, as (tensor, reader), that a shadow came through."""

    edges: list[tuple[str, str | None]]
    earlier: list["_Trail"]
    condemned: bool = False


@dataclass(frozen=True, slots=True)
class Shadow:
    array: Array | None
    """None while it equals the reference."""
    hot: bool
    from_constant: bool
    drifts: bool
    """Other samples could make it larger."""
    masked: bool = False
    """A mask was added on the way, which accounts for any large negative values."""
    trail: _Trail | None = None
    quiet_for: int = 0
    """For how many nodes it has differed only negligibly."""


@dataclass(slots=True)
class Watched:
    array: Any
    extent: Extent | None = None
    shadow: Shadow | None = None
    losses: Mapping[str, Any] = field(default_factory=dict)
    """What it becomes if an earlier tensor vanishes, by that tensor's name."""


@dataclass
class Hazard:
    """A hot tensor that does harm."""

    victim: str | None
    effect: str
    from_constant: bool
    readers: set[str] = field(default_factory=set)


class HeadroomWatch:
    def __init__(self, flow: Flow, converter: Converter, kernels: Kernels, headroom: float) -> None:
        self._flow = flow
        self._converter = converter
        self._kernels = kernels
        self._limit = converter.precision.limit
        self._hot = self._limit / headroom
        self.hazards: dict[str, Hazard] = {}
        self.rises: dict[str, int] = {}
        """Tensors that got NEAR or BEYOND the limit when their node's inputs had not."""
        self.shadowed: set[str] = set()
        self.harmful: set[str] = set()
        """The hazards of the current run."""
        self._discardable = _discardable(flow)

    def level(self, extent: Extent | None) -> int:
        peak = extent.peak if extent else 0
        return BEYOND if peak > self._limit else NEAR if peak > self._hot else 0

    def seed(self, name: str, array: Array, extent: Extent | None, constant: bool) -> Shadow | None:
        if not (level := self.level(extent)):
            return None
        self.shadowed.add(name)
        if constant:
            clamped = narrow_constant(array, self._converter.precision) if level == BEYOND else None
            return Shadow(widen(clamped), hot=True, from_constant=True, drifts=False)
        overflowed = _infinite_past(array, self._limit) if level == BEYOND else None
        return Shadow(overflowed, True, from_constant=False, drifts=name in self._flow.varying)

    def step(self, node: Node, inputs: Sequence[Watched | None], outputs: list[Watched]) -> None:
        """Sets the shadows of the outputs."""
        shadows = self._shadows(node, inputs)
        followed = bool(shadows) and self._follow(node, inputs, shadows, outputs)
        for name, output in zip(node.outputs, outputs, strict=True):
            if level := self.level(output.extent):
                if level > max((self._incoming(value) for value in inputs if value), default=0):
                    self.rises[name] = max(level, self.rises.get(name, 0))
                if not followed:
                    fill = node.op == "ConstantOfShape"
                    output.shadow = self.seed(name, output.array, output.extent, fill)

    def deliver(self, name: str, value: Watched, fills: Array | None) -> None:
        """The value leaves the graph, so only a mask's `fills` are left to absorb its shadow."""
        shadow = value.shadow
        only_fills = fills is not None and not self.level(Extent.of(value.array[~fills]))
        if shadow and shadow.from_constant and only_fills:
            return
        if shadow and not shadow.quiet_for and (shadow.array is not None or shadow.drifts):
            trail = _Trail([(name, None)] * shadow.hot, [shadow.trail] if shadow.trail else [])
            self._condemn(trail, None, "", shadow.from_constant)

    def _incoming(self, value: Watched) -> int:
        if isinstance(value.array, list):
            return max((self.level(Extent.of(a)) for a in value.array if is_fp32(a)), default=0)
        shadow, level = value.shadow, self.level(value.extent)
        harmless_constant = shadow and shadow.from_constant and not shadow.trail and level == NEAR
        return 0 if harmless_constant else level

    def _shadows(self, node: Node, inputs: Sequence[Watched | None]) -> dict[int, Shadow]:
        if node.op in ops.SHAPE_READERS:
            return {}
        lowered = self._converter.lowering.get(node.name, ())
        return {
            index: value.shadow
            for index, (name, value) in enumerate(zip(node.inputs, inputs, strict=True))
            if value and value.shadow and (name in lowered or name in self._flow.producer)
        }

    def _follow(
        self, node: Node, inputs: Sequence[Any], shadows: dict[int, Shadow], outputs: list[Watched]
    ) -> bool:
        """False if the shadows did harm here."""
        masked = any(shadow.masked for shadow in shadows.values())
        from_constant = all(shadow.from_constant for shadow in shadows.values())
        if not from_constant:
            # Where a mask meets an overflow, follow only the overflow, or both would be blamed.
            masks = [index for index, shadow in shadows.items() if shadow.from_constant]
            masked |= any(inputs[index].extent.high <= self._hot for index in masks)
            shadows = {index: shadow for index, shadow in shadows.items() if index not in masks}
        trail = _Trail(
            [(node.inputs[index], node.name) for index, shadow in shadows.items() if shadow.hot],
            [shadow.trail for shadow in shadows.values() if shadow.trail],
        )
        hot = [self._is_hot(output.extent, masked) for output in outputs]
        # Where the values come back into range, see what would happen had they overflowed.
        worst_case = not any(hot) and (not from_constant or is_fp32(outputs[0].array))
        try:
            results = self._run(node, inputs, shadows, worst_case)
            differences = [
                self._difference(output, result, node.outputs[0] in self._discardable)
                for output, result in zip(outputs, results or [None] * len(outputs), strict=True)
            ]
        except (_Harm, KernelError) as harm:
            effect = str(harm) if isinstance(harm, _Harm) else "an error"
            self._condemn(trail, node.name, effect, from_constant)
            return False
        drifts = any(shadow.drifts for shadow in shadows.values()) or (
            node.op not in ops.COPYING and node.outputs[0] in self._flow.varying
        )
        quiet_for = min(shadow.quiet_for for shadow in shadows.values()) + 1
        watching = quiet_for < _GRACE_NODES and node.op not in ops.MATRIX
        for index, (array, negligible) in enumerate(differences):
            array = array if watching or not negligible else None
            if hot[index] or array is not None:
                quiet = quiet_for * (negligible and not hot[index])
                shadow = Shadow(array, hot[index], from_constant, drifts, masked, trail, quiet)
                outputs[index].shadow = shadow
                self.shadowed.update([] if quiet else [node.outputs[index]])
        return True

    def _is_hot(self, extent: Extent | None, masked: bool) -> bool:
        return extent is not None and (extent.high if masked else extent.peak) > self._hot

    def _run(
        self, node: Node, inputs: Sequence[Any], shadows: dict[int, Shadow], worst_case: bool
    ) -> list[Any] | None:
        arrays: list[Any] = [value.array if value else None for value in inputs]
        changed = False
        for index, shadow in shadows.items():
            if shadow.array is not None:
                arrays[index], changed = shadow.array, True
            if worst_case and shadow.hot and shadow.drifts:
                arrays[index], changed = _infinite_past(arrays[index], self._hot), True
        return self._kernels.run(node, arrays) if changed and not node.is_random else None

    def _difference(
        self, output: Watched, result: Any, discardable: bool
    ) -> tuple[Array | None, bool]:
        """The output's shadow, or None if it agrees; and whether any difference is negligible."""
        reference = output.array
        if output.extent is None:
            if isinstance(result, np.ndarray) and not np.array_equal(result, reference):
                raise _Harm("another result")
            # No shadow goes through a sequence, so an overflow must not enter one.
            if isinstance(result, list) and _infinities(result) > _infinities(reference):
                raise _Harm("infinity")
            return None, True
        if self.level(output.extent) == BEYOND:
            result = _infinite_past(reference if result is None else result, self._limit)
        if result is None:
            return None, True
        if result.shape != reference.shape:
            raise _Harm("another shape")
        differs = (result != reference) & ~np.isnan(reference)
        got, wanted = result[differs], reference[differs]
        excess = np.abs(got - wanted) - 1e-3 * np.abs(wanted)
        wrong = ~(excess <= _NEGLIGIBLE * min(output.extent.peak, self._hot))
        if not wrong.any():
            return (result if (excess > 0).any() else None), True
        got, wanted = got[wrong], wanted[wrong]
        harmful = got[~(got * np.sign(wanted) >= _SATURATED_FROM)]
        if harmful.size and not discardable:
            nan, zeros = np.isnan(harmful).any(), not harmful.any()
            raise _Harm("NaN" if nan else "zeros" if zeros else "wrong values")
        return result, False

    def _condemn(self, trail: _Trail, victim: str | None, effect: str, from_constant: bool) -> None:
        pending = [trail]
        while pending:
            trail = pending.pop()
            if not trail.condemned:
                trail.condemned = True
                pending += trail.earlier
                for name, reader in trail.edges:
                    hazard = self.hazards.setdefault(name, Hazard(victim, effect, from_constant))
                    self.harmful.add(name)
                    hazard.readers.update([reader] if reader else [])


class _Harm(Exception):
    """Its text says what the node returns."""


def _discardable(flow: Flow) -> set[str]:
    """Values that lead only to a branch of a Where, which may drop whatever is wrong in them."""
    found: set[str] = set()
    for node in reversed(flow.nodes.values()):
        users = flow.consumers(name := node.outputs[0])
        passed_on = (
            user.op == "Where" or (user.op not in ops.MATRIX and user.outputs[0] in found)
            for user in users
        )
        if (
            users
            and flow.model.is_float(name)
            and name not in flow.model.graph.outputs
            and all(passed_on)
        ):
            found.add(name)
    return found


def _infinite_past(array: Array, bound: float) -> Array:
    return np.where(np.abs(array) > bound, array * np.float32(np.inf), array)


def _infinities(sequence: list[Any]) -> int:
    return sum(int(np.isinf(array).sum()) for array in sequence if is_fp32(array))
