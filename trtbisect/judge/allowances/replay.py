"""Record the reference's choices, and let an emulated run follow those that are excused."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from trtbisect.core.arrays import Arrays
from trtbisect.core.rounding import widen
from trtbisect.graph.model import Node
from trtbisect.runtime.kernels import KernelError


class Followable(Protocol):
    """An allowance that acts inside the graph."""

    name: str
    nodes: Mapping[str, Node]

    def choice(self, node: Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> Arrays: ...

    def follow(
        self, chosen: Arrays, node: Node, inputs: Sequence[Any], outputs: list[Any]
    ) -> tuple[list[Any], float]: ...


class Replay:
    """One run. Choices are named arrays, so that they can be stored."""

    def __init__(self, allowances: Sequence[Followable], choices: Arrays | None = None) -> None:
        self._allowance_at = {name: item for item in allowances for name in item.nodes}
        self._visits: Counter[str] = Counter()
        self.choices = choices or {}
        self._parts: dict[str, Arrays] = defaultdict(dict)
        for key, array in self.choices.items():
            part, _, visit = key.partition(" ")
            self._parts[visit][part] = array
        self.used: set[str] = set()
        self.noise: dict[str, float] = defaultdict(float)

    def forget_choices(self) -> None:
        self.choices, self._parts = {}, {}

    def _visit(self, node: Node) -> str:
        self._visits[node.name] += 1
        return f"{self._visits[node.name]} {node.name}"

    def record(self, node: Node, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if allowance := self._allowance_at.get(node.name):
            visit, chosen = self._visit(node), allowance.choice(node, inputs, outputs)
            self.choices |= {f"{part} {visit}": array for part, array in chosen.items()}

    def follow(self, node: Node, inputs: Sequence[Any], outputs: list[Any]) -> list[Any]:
        if node.name not in self._allowance_at:
            return outputs
        return self._follow(self._parts[self._visit(node)], node, inputs, outputs)

    def beside(
        self, node: Node, exact: tuple[list[Any], list[Any]], inputs: list[Any], outputs: list[Any]
    ) -> list[Any]:
        """For a run in step with the reference, whose inputs and outputs are `exact`."""
        if (allowance := self._allowance_at.get(node.name)) is None:
            return outputs
        try:
            return self._follow(allowance.choice(node, *exact), node, inputs, outputs)
        except KernelError:
            return outputs

    def _follow(
        self, chosen: Arrays, node: Node, inputs: Sequence[Any], outputs: list[Any]
    ) -> list[Any]:
        if not chosen:
            return outputs
        allowance = self._allowance_at[node.name]
        try:
            followed, noise = allowance.follow(chosen, node, list(map(widen, inputs)), outputs)
        except IndexError:
            return outputs  # An earlier fault has changed the shapes.
        except FloatingPointError as error:
            raise KernelError(node, error) from error
        self.noise[node.name] = max(self.noise[node.name], noise)
        self.used.update([allowance.name] * (followed is not outputs))
        return followed
