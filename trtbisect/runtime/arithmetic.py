"""Run one node as a given TensorRT would compute it."""

from collections.abc import Sequence
from typing import Any

from trtbisect.core.arrays import is_fp32
from trtbisect.core.precision import Precision
from trtbisect.core.rounding import narrow, narrow_constant
from trtbisect.graph.model import Model, Node
from trtbisect.graph.quirks import quirk
from trtbisect.platforms.tensorrt import Behaviour, Effect
from trtbisect.runtime.accumulate import ACCUMULATING, run_accumulating
from trtbisect.runtime.kernels import Kernels
from trtbisect.runtime.steps import STEPPED, Rounding, Store, run_steps


class Arithmetic:
    def __init__(
        self, model: Model, kernels: Kernels, behaviour: Behaviour, accumulate: bool
    ) -> None:
        self._model = model
        self._kernels = kernels
        self._behaviour = behaviour
        self._accumulate = accumulate

    def _is_split(self, node: Node) -> bool:
        return node.op in STEPPED and bool(quirk(self._behaviour, Effect.STEPS, node, self._model))

    def rounds(self, node: Node) -> bool:
        """Whether the node, in 16 bits, rounds anything but its inputs and results."""
        return self._is_split(node) or (self._accumulate and node.op in ACCUMULATING)

    def run(self, node: Node, inputs: Sequence[Any], precision: Precision | None) -> list[Any]:
        """As `Kernels.run`, for a node in `precision` or else in its own type.

        The caller rounds the inputs and the results. This rounds what lies between them.
        """
        if precision and self._accumulate and node.op in ACCUMULATING:
            return run_accumulating(self._kernels, node, inputs, precision)
        if precision and self._is_split(node):
            return run_steps(self._kernels, node, inputs, Rounding(precision))
        # Its bare Exp overflows fp32 too, from 89 on.
        bare_exp = node.op == "ReduceLogSumExp" and self._model.is_float(node.inputs[0])
        if bare_exp and self._is_split(node):
            return run_steps(self._kernels, node, inputs, Store())
        return self._kernels.run(node, inputs)

    def run_lowered(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        """An fp32 node that a weakly typed builder has moved to fp16, tensors and all."""

        def lowered(name: str, value: Any) -> Any:
            rounding = narrow_constant if name in self._model.constants else narrow
            return rounding(value, Precision.FP16) if is_fp32(value) else value

        results = self.run(node, list(map(lowered, node.inputs, inputs)), Precision.FP16)
        return list(map(lowered, node.outputs, results))
