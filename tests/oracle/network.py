"""Parse a model with TensorRT-RTX and walk its network, each tensor in its own type."""

import functools
import itertools

import tensorrt_rtx as trt
import torch

from tests.oracle.layers import DTYPES, LAYERS, NotExecuted

MAX_ITERATIONS = 20_000
_LOGGER = trt.Logger(trt.Logger.INTERNAL_ERROR)
_CLASSES = {
    name.lower(): kind
    for name, kind in vars(trt).items()
    if isinstance(kind, type) and issubclass(kind, trt.ILayer)
}


class Refused(Exception):
    """By the parser."""


class Fails(Exception):
    """As an engine would, at run time."""


@functools.cache
def _builder():
    return trt.Builder(_LOGGER)


class Network:
    """A layer computes in fp32 and rounds once, or with `native` uses torch's own 16-bit kernel."""

    def __init__(self, path, device="cpu", native=False):
        self._device, self._native = device, native
        self._network = network = _builder().create_network(0)
        self._parser = parser = trt.OnnxParser(network, _LOGGER)  # It owns the weights.
        if not parser.parse_from_file(str(path)):
            error = parser.get_error(0)
            raise Refused(f"{error.node_operator()}: {' '.join(error.desc().split())[:200]}")
        self.inputs = [network.get_input(index) for index in range(network.num_inputs)]
        self.outputs = [network.get_output(index) for index in range(network.num_outputs)]
        self._layers = [_specific(network.get_layer(index)) for index in range(network.num_layers)]
        self._makers = {tensor: layer for layer in self._layers for tensor in _outputs(layer)}
        self._loops = self._enclosing_loops()

    def run(self, feeds):
        """Arrays in and out, by name. 16-bit outputs come back as fp32."""
        values = {
            tensor: _tensor(feeds[tensor.name]).to(self._device, DTYPES[tensor.dtype.name])
            for tensor in self.inputs
        }
        frames = [(None, values)]
        return {out.name: _wide(self._value(out, frames)).cpu().numpy() for out in self.outputs}

    def _enclosing_loops(self):
        """For each tensor, the loops whose iterations it changes with."""
        loops = {}
        while True:
            before = dict(loops)
            for layer in self._layers:
                inside = frozenset().union(*(loops.get(tensor, ()) for tensor in _inputs(layer)))
                if _kind(layer) in ("RECURRENCE", "ITERATOR"):
                    inside |= {layer.loop}
                elif _kind(layer) == "LOOP_OUTPUT":
                    parts = (t for part in self._parts(layer.loop) for t in _inputs(part))
                    inside = inside.union(*(loops.get(t, ()) for t in parts)) - {layer.loop}
                loops.update(dict.fromkeys(_outputs(layer), inside))
            if loops == before:
                return loops

    def _parts(self, loop, kind=trt.ILoopBoundaryLayer):
        return [layer for layer in self._layers if isinstance(layer, kind) and layer.loop is loop]

    def _value(self, tensor, frames):
        """`frames` holds the values of the network, then of each running loop's iteration."""
        if tensor is None:
            return None
        while frames[-1][0] is not None and frames[-1][0] not in self._loops.get(tensor, ()):
            frames = frames[:-1]
        values = frames[-1][1]
        if tensor not in values:
            layer = self._makers[tensor]
            if _kind(layer) == "LOOP_OUTPUT":
                values.update(self._loop(layer.loop, frames))
            elif _kind(layer) == "CONDITIONAL_OUTPUT":
                values[tensor] = self._branch(layer, frames)
            else:
                inputs = [self._value(source, frames) for source in _inputs(layer)]
                values.update(zip(_outputs(layer), self._apply(layer, inputs), strict=True))
        return values[tensor]

    def _apply(self, layer, inputs):
        if _kind(layer) not in LAYERS:
            raise NotExecuted(f"the layer {_kind(layer)}")
        with torch.device(self._device):
            made = LAYERS[_kind(layer)](layer, *(inputs if self._native else map(_wide, inputs)))
        results = made if isinstance(made, tuple) else (made,)
        for tensor in _outputs(layer):
            if tensor.dtype.name not in DTYPES:
                raise NotExecuted(f"the type {tensor.dtype.name}")
        types = (DTYPES[tensor.dtype.name] for tensor in _outputs(layer))
        return [result.to(self._device, next(types)) for result in results]

    def _branch(self, layer, frames):
        [condition] = (
            other.get_input(0)
            for other in self._layers
            if isinstance(other, trt.IConditionLayer) and other.conditional is layer.conditional
        )
        return self._value(layer.get_input(0 if self._value(condition, frames) else 1), frames)

    def _loop(self, loop, frames):
        limits = {
            part.kind.name: part.get_input(0) for part in self._parts(loop, trt.ITripLimitLayer)
        }
        count = self._value(limits.get("COUNT"), frames)
        recurrences = self._parts(loop, trt.IRecurrenceLayer)
        state = {part.get_output(0): self._value(part.get_input(0), frames) for part in recurrences}
        outputs = self._parts(loop, trt.ILoopOutputLayer)
        rows = {part: [] for part in outputs if part.kind != trt.LoopOutput.LAST_VALUE}
        for step in itertools.count():
            if count is not None and step >= count:
                break
            if step > MAX_ITERATIONS:
                raise Fails("a loop does not end")
            inner = [*frames, (loop, dict(state))]
            for part in self._parts(loop, trt.IIteratorLayer):
                whole = self._value(part.get_input(0), frames)
                index = -1 - step if part.reverse else step
                inner[-1][1][part.get_output(0)] = whole.select(part.axis, index)
            if "WHILE" in limits and not self._value(limits["WHILE"], inner):
                break
            for part, made in rows.items():
                made.append(self._value(part.get_input(0), inner))
            state = {
                part.get_output(0): self._value(part.get_input(1), inner) for part in recurrences
            }
        return {
            part.get_output(0): self._stacked(part, rows[part], frames)
            if part in rows
            else state[part.get_input(0)]
            for part in outputs
        }

    def _stacked(self, part, rows, frames):
        """A scan output has the length that the network states, however often the loop ran."""
        if not rows:
            raise NotExecuted("a scan output of no iterations")
        length = int(self._value(part.get_input(1), frames))
        rows = (rows + [torch.zeros_like(rows[0])] * (length - len(rows)))[:length]
        return torch.stack(rows[::-1] if part.kind == trt.LoopOutput.REVERSE else rows, part.axis)


def _specific(layer):
    """The bindings hand out every layer as its base class."""
    name = _kind(layer).replace("_", "").lower().replace("conditional", "ifconditional")
    layer.__class__ = _CLASSES.get(f"i{name}layer", trt.ILayer)
    return layer


def _kind(layer):
    """Activations and pools have a `type` of their own, which hides the layer's."""
    return trt.ILayer.type.fget(layer).name


def _inputs(layer):
    if _kind(layer) == "ATTENTION_OUTPUT":
        return [*(layer.attention.get_input(index) for index in range(3)), layer.attention.mask]
    return [layer.get_input(index) for index in range(layer.num_inputs)]


def _outputs(layer):
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def _tensor(array):
    """torch takes none of the types that ml_dtypes adds to numpy."""
    return torch.tensor(array if array.dtype.isbuiltin == 1 else array.astype("float32"))


def _wide(value):
    return value.float() if value is not None and value.is_floating_point() else value
