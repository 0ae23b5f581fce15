"""Trace NaN and infinity in the fp32 reference back to where they start."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trtbisect.core.arrays import Extent
from trtbisect.core.findings import Cause, Finding, figure
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Node
from trtbisect.reference.evidence import blame
from trtbisect.reference.headroom import Watched

# These are routinely given infinity, or NaN as a filler, on purpose.
_TAKES_SENTINELS = ops.COPYING | ops.COMPARISONS | {"Clip", "IsNaN", "IsInf", "Shape", "Size"}
_PLACES_FILLERS = _TAKES_SENTINELS - {"Gather", "Transpose"}


class NonFiniteWatch:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._origins: dict[str, Finding] = {}
        self._tainted: dict[str, set[str]] = {}
        self._harmful: set[str] = set()
        self._fillers: set[str] = set()
        """Origins that look deliberate, as long as no matrix product takes them in."""
        self.sample = ""

    @property
    def findings(self) -> list[Finding]:
        return [finding for node, finding in self._origins.items() if node in self._harmful]

    def step(self, node: Node, inputs: Sequence[Watched | None], outputs: list[Watched]) -> None:
        bad_inputs = [
            (name, value)
            for name, value in zip(node.inputs, inputs, strict=True)
            if value and _is_bad(value.extent)
        ]
        origins: set[str] = set()
        for name, value in bad_inputs:
            if name in self._flow.producer:
                origins |= self._tainted.get(name, set())
            elif self._blame_source(node, name, value):
                origins.add(node.name)
        if node.op in ops.MATRIX:
            self._fillers -= origins
        elif any(_has_nan(output) for output in outputs) and not any(map(_has_nan, inputs)):
            self._fillers -= origins  # As inf - inf does.
        for name, output in zip(node.outputs, outputs, strict=True):
            self._tainted.pop(name, None)
            if (extent := output.extent) and _is_bad(extent):
                fresh = extent.has_nan or not bad_inputs
                if not origins and fresh and node.op != "ConstantOfShape":
                    self._blame_node(node, extent, inputs)
                    origins = {node.name}
                self._tainted[name] = origins

    def reaches_result(self, name: str, value: Watched, delivered: bool) -> None:
        """A decision takes an infinity as well as any other value."""
        if delivered or _has_nan(value):
            self._harmful |= self._tainted.get(name, set()) - self._fillers

    def _blame_source(self, node: Node, name: str, value: Watched) -> bool:
        """False for an infinity that is there by design."""
        array, has_nan = value.array, _has_nan(value)
        additive_mask = node.op in ("Add", "Sub") and not np.isposinf(array).any()
        if not has_nan and (additive_mask or node.op in _TAKES_SENTINELS):
            return False
        count = np.count_nonzero(~np.isfinite(array))
        what = f"{'NaN' if has_nan else 'infinity'} in {count} of its {array.size} values"
        if name in self._flow.model.constants:
            cause, fix = Cause.NAN_WEIGHT, "Check the checkpoint that the model was exported from"
            text = f"{node.op} reads the weight {name!r}, which has {what}"
            rest = array[np.isfinite(array)]
            is_mask = np.isin(rest, (0, 1)).all() and node.op not in ops.MATRIX
            deliberate = is_mask or node.op in _PLACES_FILLERS or not has_nan
            self._fillers.update([node.name] * bool(deliberate))
        else:
            cause, fix = Cause.NAN_INPUT, "Check the preprocessing"
            text = f"{node.op} reads the input {name!r}, which has {what} in {self.sample}"
            deliberate = any(other.op == "IsNaN" for other in self._flow.nodes.values())
        self._origins.setdefault(node.name, blame(node, cause, f"{text}. {fix}", tensor=name))
        if has_nan and not deliberate:
            # Even where these samples do not carry it to an output, others will.
            self._harmful.add(node.name)
        return True

    def _blame_node(self, node: Node, extent: Extent, inputs: Sequence[Watched | None]) -> None:
        ranges = " and ".join(
            f"{figure(value.extent.low)}..{figure(value.extent.high)}"
            for value in inputs[:2]
            if value and value.extent and value.extent.low <= value.extent.high
        )
        in_body = not self._flow.learned_layers or node.outputs[0] in self._body
        place = (
            "in the network's body"
            if in_body
            else "in the post-processing, after the last learned layer"
        )
        text = (
            f"{node.op} makes {'NaN' if extent.has_nan else 'infinity'} in fp32 too"
            f"{f', from values in {ranges}' if ranges else ''}, on {self.sample}. It starts {place}"
        )
        stage = "body" if in_body else "post_processing"
        self._origins.setdefault(node.name, blame(node, Cause.NAN_IN_FP32, text, stage=stage))

    @cached_property
    def _body(self) -> set[str]:
        return self._flow.upstream(n for layer in self._flow.learned_layers for n in layer.outputs)


def _has_nan(value: Watched | None) -> bool:
    return bool(value and value.extent and value.extent.has_nan)


def _is_bad(extent: Extent | None) -> bool:
    return extent is not None and (extent.has_nan or extent.has_inf)
