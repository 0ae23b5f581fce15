"""Choose the exponents that bring a model's faulty tensors into range at the least cost."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from trtbisect.core.arrays import Array
from trtbisect.core.precision import Precision
from trtbisect.core.rescaling import MAX_EXPONENT, NO_RESCALING, Rescaling, ScaledNode
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.lowering import quantized_nodes
from trtbisect.graph.model import Node
from trtbisect.graph.passes.rescale.program import Program, Sum
from trtbisect.graph.passes.rescale.rules import Form, operands, results, rule_of
from trtbisect.graph.passes.rescale.windows import Needs, Ranges, Window

# What one doubling costs. Only the order matters: folding into hundreds of weights is better than
# one Mul, a margin is worth a Mul, and a fault that is left is worst.
_KNOB = 0.002
_MUL = 1.0
_FOOTROOM = 1.5
_SECOND_COPY = 4.0
_HEADROOM = 10.0
_LOG_SHIFT = 20.0
_FAULT = 1000.0

# A Mul's own factor has to be a normal fp16 number.
_LONGEST_STEP = 14
_COPY_IS_FREE_UP_TO = 4096
_ANY = Window(-MAX_EXPONENT, MAX_EXPONENT, -MAX_EXPONENT, MAX_EXPONENT)
_UNSCALED = Window(0, 0, 0, 0)
_WITHIN_ATTENTION = ops.LAYOUT | {"Add", "Sub", "Mul", "Div", "Where", "Max", "Tanh", "Dropout"}
# TensorRT spells these out, so their squares are tensors too.
_SQUARING = ("ReduceL2", "LpNormalization")


def solve(
    flow: Flow,
    ranges: Ranges,
    faulty: Collection[str],
    precision: Precision,
    headroom: float,
    untouchable: Collection[str] = (),
) -> Rescaling:
    """Exponents that mend the faults of range at the `faulty` nodes, as far as any can.

    What those nodes read and write is brought into range where it is not, along with its
    neighbours. What no scale can mend is left for pins. No value that an `untouchable` node reads
    or writes is scaled, and Q/DQ nodes, their neighbours and plugins are always among those.
    """
    if precision is Precision.BF16 or not faulty:
        return NO_RESCALING  # bf16 has the range of fp32.
    return _Solver(flow, ranges, precision, headroom, untouchable).solve(faulty)


@dataclass(frozen=True, slots=True)
class _Port:
    """A value as one node reads or writes it."""

    node: Node | None
    """None at the model's own inputs and outputs."""
    value: str
    exponent: Sum
    window: Window


class _Solver:
    def __init__(
        self,
        flow: Flow,
        ranges: Ranges,
        precision: Precision,
        headroom: float,
        untouchable: Collection[str],
    ) -> None:
        self._flow, self._model, self._ranges = flow, flow.model, ranges
        self._precision, self._headroom = precision, headroom
        self._needs = needs = Needs(flow, ranges)
        plugins = (name for name, node in flow.nodes.items() if node.domain)
        self._untouchable = {*untouchable, *quantized_nodes(flow), *plugins}
        self._fused = _inside_attention(flow)
        self._unknowns = 0
        self._exponents: dict[str, tuple[list[Sum], list[Sum]]] = {}
        self._writes: dict[str, _Port] = {}
        self._reads: dict[str, list[_Port]] = defaultdict(list)
        for name in self._model.graph.inputs:
            self._writes[name] = self._port(None, name, {}, needs.of_value[name])
        for name in self._model.graph.outputs:
            need = ranges[name].typical if name in ranges else math.inf
            self._reads[name].append(self._port(None, name, {}, need))
        for node in flow.nodes.values():
            if node.op not in ops.SHAPE_READERS:
                self._add(node)

    def _add(self, node: Node) -> None:
        rule, first = rule_of(node, self._model), self._unknowns
        knobs = [] if node.name in self._untouchable else rule.knobs
        self._unknowns += max(knobs, default=-1) + 1

        def exponent(form: Form) -> Sum:
            return {first + knob: weight for knob, weight in form.items()} if knobs else {}

        inputs, outputs = list(map(exponent, rule.inputs)), list(map(exponent, rule.outputs))
        self._exponents[node.name] = inputs, outputs
        for index, name in enumerate(operands(node)):
            if self._model.is_float(name):
                need = self._needs.of_operand.get((node.name, index), math.inf)
                self._reads[name].append(self._port(node, name, inputs[index], need))
        for name, written in zip(results(node), outputs, strict=True):
            if self._model.is_float(name):
                self._writes[name] = self._port(node, name, written, self._needs.of_value[name])

    def _port(self, node: Node | None, name: str, exponent: Sum, need: float) -> _Port:
        if name not in self._ranges:  # No sample reached it, so no scale is known to be safe.
            return _Port(node, name, exponent, _UNSCALED)
        peak = self._ranges[name].peak
        window = Window.of(peak, need, self._precision, self._headroom)
        if node and node.op in _SQUARING:
            squares = Window.of(peak**2, need**2, self._precision, self._headroom).or_as_it_is()
            # Only the ceiling is firm, since a value that overflows has to come down somehow.
            window &= Window(
                -MAX_EXPONENT,
                squares.high // 2,
                -MAX_EXPONENT if window.high < 0 else -(-squares.low // 2),
                squares.high_aim // 2,
            )
        return _Port(node, name, exponent, window)

    def _ports(self, name: str) -> list[_Port]:
        return [*self._reads.get(name, ()), *([self._writes[name]] if name in self._writes else ())]

    def solve(self, faulty: Collection[str]) -> Rescaling:
        faults = self._faults(faulty)
        wanted = {name for name in faults if all(map(_can_be_mended, self._ports(name)))}
        while wanted:
            program = self._program(wanted, faults - wanted)
            unknowns = program.relaxed()
            if not (missed := self._missed(wanted, unknowns)):
                unknowns = program.rounded(unknowns)
                if not (missed := self._missed(wanted, unknowns)):
                    return self._rescaling(unknowns)
            # Half a mend is worth nothing, so these must not bend the rest.
            wanted -= missed
        return NO_RESCALING

    def _faults(self, faulty: Collection[str]) -> set[str]:
        """Values that are out of range at these nodes, or next to such a value."""
        faults: set[str] = set()
        seen = set(faulty)
        pending = [self._flow.nodes[name] for name in seen]
        while pending:
            node = pending.pop()
            for name in {*operands(node), *results(node)} - faults:
                ports = self._ports(name)
                shared = name in self._model.constants
                ports = [port for port in ports if port.node is node or not shared]
                if not all(port.window.holds(0) for port in ports):
                    faults.add(name)
                    fresh = {p.node.name for p in ports if p.node} - seen
                    seen |= fresh
                    pending += (self._flow.nodes[other] for other in fresh)
        self._at_fault = seen
        return faults

    def _missed(self, wanted: set[str], unknowns: Array) -> set[str]:
        return {
            name
            for name in wanted
            for port in self._ports(name)
            if self._is_due(port)
            if not port.window.low - 1e-6
            <= _value(port.exponent, unknowns)
            <= port.window.high + 1e-6
        }

    def _is_due(self, port: _Port) -> bool:
        """A constant that is out of range for one reader may do no harm at another."""
        return port.node is None or port.node.name in self._at_fault

    def _program(self, wanted: set[str], conceded: set[str]) -> Program:
        program = Program(self._unknowns, _KNOB, MAX_EXPONENT)
        for name in {**self._writes, **self._reads}:
            harmless: dict[tuple[tuple[int, int], ...], Window] = {}
            for port in self._ports(name):
                if name in wanted and self._is_due(port):
                    _keep_within(program, port.exponent, port.window, _FAULT)
                elif port.exponent:
                    key = tuple(port.exponent.items())
                    harmless[key] = harmless.get(key, _ANY) & self._leeway(port, name in conceded)
            for key, window in harmless.items():
                _keep_within(program, dict(key), window)
            self._connect(program, name)
        return program

    def _leeway(self, port: _Port, conceded: bool) -> Window:
        window = port.window.or_as_it_is()
        if port.value in self._ranges and self._ranges[port.value].peak > self._precision.limit:
            # A mask's fill is clamped to the limit, and would not be once it was scaled back.
            window = _UNSCALED
        if conceded:  # It will be pinned, so fp16's floor does not bind it.
            return Window(-MAX_EXPONENT, window.high, -MAX_EXPONENT, window.high)
        return window

    def _connect(self, program: Program, name: str) -> None:
        """Price each reader that takes the value at another exponent than it is made in."""
        reads = self._reads.get(name, [])
        for port in reads:
            if port.node and port.node.op == "Log":
                program.keep(port.exponent, 0, 0, (MAX_EXPONENT, MAX_EXPONENT, _LOG_SHIFT))
        if name in self._model.constants:
            if self._model.constants[name].size > _COPY_IS_FREE_UP_TO:
                apart = (2 * MAX_EXPONENT, 2 * MAX_EXPONENT, _SECOND_COPY)
                for port in reads[1:]:
                    program.keep(_minus(port.exponent, reads[0].exponent), 0, 0, apart)
        elif written := self._writes.get(name):
            near = {port.node.name for port in (written, *reads) if port.node}
            sealed = name in self._fused or not near.isdisjoint(self._untouchable)
            step = 0 if sealed else _LONGEST_STEP
            steps = (_minus(port.exponent, written.exponent) for port in reads)
            for terms in dict.fromkeys(tuple(terms.items()) for terms in steps if terms):
                program.keep(dict(terms), 0, 0, (step, step, _MUL))

    def _rescaling(self, unknowns: Array) -> Rescaling:
        return Rescaling(tuple(self._scaled_nodes(unknowns)))

    def _scaled_nodes(self, unknowns: Array) -> Iterator[ScaledNode]:
        for name, sides in self._exponents.items():
            inputs, outputs = (tuple(int(_value(s, unknowns)) for s in side) for side in sides)
            if any(inputs) or any(outputs):
                yield ScaledNode(name, self._flow.nodes[name].op, inputs, outputs)


def _can_be_mended(port: _Port) -> bool:
    return port.window.low <= port.window.high if port.exponent else port.window.holds(0)


def _keep_within(program: Program, terms: Sum, window: Window, beyond: float = 0) -> None:
    """`beyond` is the price of leaving the window, which is otherwise forbidden."""
    high = min(max(window.high_aim, window.low), window.high)
    low = min(max(window.low_aim, window.low), high)
    margins = [(low - window.low, 0, _FOOTROOM), (0, window.high - high, _HEADROOM)]
    if beyond:
        margins.append((max(window.low, 0), max(-window.high, 0), beyond))
    program.keep(terms, low, high, *margins)


def _minus(left: Sum, right: Sum) -> Sum:
    weights = {key: left.get(key, 0) - right.get(key, 0) for key in (*left, *right)}
    return {key: weight for key, weight in weights.items() if weight}


def _value(terms: Sum, unknowns: Array) -> float:
    return sum(weight * unknowns[unknown] for unknown, weight in terms.items())


def _inside_attention(flow: Flow) -> set[str]:
    """Values between two products with a Softmax between them, which TensorRT fuses into one."""

    def passes(node: Node) -> bool:
        return node.op in _WITHIN_ATTENTION or node.op == "Softmax"

    def outputs(nodes: Iterable[Node]) -> list[str]:
        return [node.outputs[0] for node in nodes]

    products = [
        node
        for node in flow.nodes.values()
        if node.op in ("MatMul", "Einsum") and flow.varying.issuperset(node.inputs)
    ]
    between = flow.downstream(outputs(products), passes) & flow.upstream(
        (name for node in products for name in node.inputs), passes
    )
    shares = between.intersection(outputs(n for n in flow.nodes.values() if n.op == "Softmax"))
    return between & (flow.upstream(shares, passes) | flow.downstream(shares, passes))
