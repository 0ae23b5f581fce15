"""Per-layer values from a real engine, through separate builds with tensors marked as outputs."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trtbisect.backends.protocol import Build, EngineFailure
from trtbisect.core.arrays import is_fp32, smallest_magnitude
from trtbisect.core.candidate import FP32, Candidate
from trtbisect.core.plan import Pins
from trtbisect.diagnose.lockstep import JUMP, Reading, discrepancy
from trtbisect.graph.model import Node
from trtbisect.graph.passes.normalize import computing_only
from trtbisect.judge.tensors import selected_values
from trtbisect.reference.cases import Case
from trtbisect.reference.prepared import PreparedModel
from trtbisect.runtime.walk import Executor
from trtbisect.system.memory import available_bytes
from trtbisect.verify.builds import Builds
from trtbisect.verify.engine import EngineOracle, Unit

CHUNK_BYTES = 512 << 20
VANISHES = "The fault vanishes when layers are marked as outputs, which changes fusion"


@dataclass(frozen=True)
class Instrumented:
    readings: Mapping[str, Reading]
    origins: list[str]
    """Nodes with good inputs and a bad output, in graph order."""
    still_fails: bool
    complete: bool


class Instrument:
    def __init__(
        self,
        prepared: PreparedModel,
        builds: Builds,
        unit: Unit,
        case: Case,
        absorbed: Collection[str],
    ) -> None:
        assert isinstance(builds.oracle, EngineOracle)
        self._prepared = prepared
        self._builds = builds
        self._oracle = builds.oracle
        self._unit = replace(unit, cases=[case])
        self._case = case
        self.chunks = self._plan_chunks(absorbed)

    def measure(self, pins: Pins | None, tolerance: float) -> Instrumented:
        tensors: dict[str, list[float]] = {}
        still_fails, complete = False, True
        for number, chunk in enumerate(self.chunks, 1):
            entry = self._builds.spend(
                self._builds.key(pins, self._unit, chunk),
                f"{'fp32 ' if pins is None else ''}layers, part {number} of {len(self.chunks)}",
                functools.partial(self._compare, pins, chunk, tolerance),
            )
            tensors |= entry["tensors"]
            still_fails |= entry["fails"]
            complete &= bool(entry["tensors"])
        return Instrumented(*self._attribute(tensors, tolerance), still_fails, complete)

    def _plan_chunks(self, absorbed: Collection[str]) -> list[list[str]]:
        """Tensors inside loops cannot be outputs, and those past a selection need not line up."""
        prepared = self._prepared
        sizes = _Sizes(prepared.analysed)
        sizes.walk(self._case.sample.load())
        unfit = {*absorbed, *selected_values(prepared.flow)}
        budget = min(CHUNK_BYTES, available_bytes() // 8)
        chunks: list[list[str]] = []
        room = 0
        for name in (name for node in prepared.analysed.graph.nodes for name in node.outputs):
            if name in sizes.bytes and name in prepared.flow.varying and name not in unfit:
                if sizes.bytes[name] > room:
                    chunks.append([])
                    room = budget
                chunks[-1].append(name)
                room -= sizes.bytes[name]
        return chunks

    def _compare(self, pins: Pins | None, chunk: list[str], tolerance: float) -> dict[str, Any]:
        model, case = self._prepared.analysed, self._case
        marked = [name for name in chunk if name not in self._prepared.model.graph.outputs]
        try:
            with self._oracle.backend.build(
                Build(
                    (FP32 if pins is None else Candidate.pinning(pins)), self._unit.profiles, marked
                )
            ) as engine:
                got = next(engine.run([case.job]))
        except EngineFailure:
            return {"tensors": {}, "fails": False}
        expected = Executor(computing_only(model, chunk)).walk(case.sample.load(), case.job.seed)
        tensors = {
            name: [discrepancy(got[name].reshape(wanted.shape), wanted), smallest_magnitude(wanted)]
            for name, wanted in expected.items()
            if name in got and got[name].size == wanted.size
        }
        fails = not self._oracle.judge.score(got, case, tolerance).passes(tolerance)
        return {"tensors": tensors, "fails": fails}

    def _attribute(
        self, tensors: Mapping[str, list[float]], tolerance: float
    ) -> tuple[dict[str, Reading], list[str]]:
        readings, origins = {}, []
        errors: dict[str, float] = {}
        for node in self._prepared.analysed.graph.nodes:
            incoming = max((errors.get(name, 0.0) for name in node.needs()), default=0.0)
            measured = [tensors[name] for name in node.outputs if name in tensors]
            error = max((pair[0] for pair in measured), default=incoming)
            errors.update(dict.fromkeys(node.outputs, error if node.op != "Shape" else 0.0))
            if measured:
                readings[node.name] = Reading(error, smallest=min(pair[1] for pair in measured))
                if error > tolerance / 2 and error > JUMP * incoming:
                    origins.append(node.name)
        return readings, origins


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
