"""Run a mixed model on the CPU with true 16-bit tensors.

Each kernel computes in fp32, but between nodes a 16-bit tensor is a 16-bit array. No optimiser
ever sees two nodes together, so none can fold the rounding away.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from trtbisect.backends.protocol import Build, Job, RunFailure
from trtbisect.core.arrays import Arrays
from trtbisect.core.errors import InputError
from trtbisect.core.plan import NO_PINS, Pins
from trtbisect.core.results import BackendInfo, Binding
from trtbisect.core.rounding import PRECISIONS, narrow, widen
from trtbisect.core.version import VERSION
from trtbisect.graph.model import FLOAT, Model, Node
from trtbisect.graph.passes.convert import Converter
from trtbisect.graph.passes.normalize import computing_only
from trtbisect.platforms.tensorrt import ANY_TENSORRT, Behaviour
from trtbisect.runtime.arithmetic import Arithmetic
from trtbisect.runtime.kernels import KernelError
from trtbisect.runtime.ties import DECISIONS, Choices
from trtbisect.runtime.walk import Executor


class Emulation(Executor):
    """An engine for any typed model, cut down to what `results` need."""

    file = None

    def __init__(
        self,
        model: Model,
        results: Sequence[str],
        timeout: float,
        accumulate: bool = False,
        behaviour: Behaviour = ANY_TENSORRT,
        loose: Pins = NO_PINS,
    ) -> None:
        """The `loose` nodes are fp32 in the model, but run in fp16 as under weak typing."""
        super().__init__(computing_only(model, results), timeout)
        self._arithmetic = Arithmetic(model, self.kernels, behaviour, accumulate)
        self._loose = loose
        self._choices: Choices | None = None

    def run(self, jobs: Sequence[Job]) -> Iterator[Arrays]:
        return map(self._run, jobs)

    def latency(self, job: Job) -> None:
        return None

    def bindings(self, job: Job) -> list[Binding]:
        return []

    def _run(self, job: Job) -> Arrays:
        self._choices = Choices(job.choices()) if job.choices else None
        typed = {name: self._typed(name, array) for name, array in job.feeds().items()}
        try:
            # A counter that stalls at 2048 would never end its loop.
            results = self.walk(typed, job.seed, max_iterations=4 * job.iterations + 100)
        except KernelError as error:
            raise RunFailure(f"{error.node.name!r} fails: {error}") from error
        return {name: widen(array) for name, array in results.items()}

    def apply(self, node: Node, inputs: list[Any]) -> list[Any]:
        is_cast = node.op == "Cast" and not node.domain
        if is_cast and all(map(self._is_float, (node.inputs[0], node.outputs[0]))):
            return [self._typed(node.outputs[0], inputs[0])]
        if node.name in self._loose:
            outputs = self._arithmetic.run_lowered(node, inputs)
        else:
            precision = PRECISIONS.get(self.model.type_of(node.outputs[0]).dtype)
            outputs = self._arithmetic.run(node, inputs, precision)
        if self._choices is not None and node.op in DECISIONS:
            try:
                outputs = self._choices.follow(node, inputs, outputs)
            except (IndexError, ValueError) as error:
                raise KernelError(node, error) from error
        return list(map(self._typed, node.outputs, outputs))

    def _is_float(self, name: str) -> bool:
        return (dtype := self.model.type_of(name).dtype) == FLOAT or dtype in PRECISIONS

    def _typed(self, name: str, value: Any) -> Any:
        precision = PRECISIONS.get(self.model.type_of(name).dtype)
        return widen(value) if precision is None else narrow(value, precision)


class Emulator:
    info = BackendInfo("emulate", emulated=True)
    identity = f"emulate {VERSION}"

    def __init__(
        self, converter: Converter, results: Sequence[str], timeout: float, accumulate: bool
    ) -> None:
        self._accumulate = accumulate
        self._converter = converter
        self._results = results
        self._timeout = timeout

    def build(self, build: Build) -> nullcontext[Emulation]:
        return nullcontext(
            self.emulation(
                self._converter.convert(build.candidate),
                self._converter.in_fp32(build.candidate),
                build.marked,
            )
        )

    def load(self, engine: Path) -> nullcontext[Emulation]:
        raise InputError("The emulator cannot run an engine file. Use a machine with TensorRT.")

    def emulation(self, mixed: Model, pins: Pins, marked: Sequence[str] = ()) -> Emulation:
        return Emulation(
            mixed,
            list(dict.fromkeys([*self._results, *marked])),
            self._timeout,
            self._accumulate,
            self._converter.behaviour,
            self._converter.loose(pins),
        )
