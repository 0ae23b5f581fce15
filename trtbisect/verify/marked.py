"""Which tensors to mark as an engine's outputs, and how far they then are from the reference."""

from collections.abc import Collection
from typing import Any

from trtbisect.core.arrays import Arrays, is_fp32, relative_error, smallest_magnitude
from trtbisect.graph.model import Node
from trtbisect.graph.passes.normalize import computing_only
from trtbisect.judge.tensors import selected_values
from trtbisect.reference.cases import Case
from trtbisect.reference.prepared import PreparedModel
from trtbisect.runtime.walk import Executor
from trtbisect.system.memory import available_bytes

CHUNK_BYTES = 512 << 20


def chunks(prepared: PreparedModel, case: Case, skipped: Collection[str]) -> list[list[str]]:
    """Tensors inside loops cannot be outputs, and those past a selection need not line up."""
    sizes = _Sizes(prepared.analysed)
    sizes.walk(case.sample.load())
    unfit = {*skipped, *selected_values(prepared.flow, case.judge.near_ties.nodes.values())}
    budget = min(CHUNK_BYTES, available_bytes() // 8)
    found: list[list[str]] = []
    room = 0
    for name in (name for node in prepared.analysed.graph.nodes for name in node.outputs):
        if name in sizes.bytes and name in prepared.flow.varying and name not in unfit:
            if sizes.bytes[name] > room:
                found.append([])
                room = budget
            found[-1].append(name)
            room -= sizes.bytes[name]
    return found


def errors(
    prepared: PreparedModel, case: Case, chunk: list[str], got: Arrays
) -> dict[str, list[float]]:
    model = computing_only(prepared.analysed, chunk)
    return {
        name: [relative_error(got[name].reshape(wanted.shape), wanted), smallest_magnitude(wanted)]
        for name, wanted in Executor(model).walk(case.sample.load(), case.job.seed).items()
        if name in got and got[name].size == wanted.size
    }


class _Sizes(Executor):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.bytes: dict[str, int] = {}

    def apply(self, node: Node, inputs: list[Any]) -> list[Any]:
        outputs = super().apply(node, inputs)
        for name, array in zip(node.outputs, outputs, strict=True):
            if is_fp32(array) and array.size:
                self.bytes[name] = array.nbytes
        return outputs
