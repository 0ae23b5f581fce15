"""Guess plausible sizes for the dynamic axes that no flag has set."""

import re
from collections.abc import Iterator, Mapping

from trtbisect.core.errors import InputError
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Dimension
from trtbisect.samples.inputs import Inputs, InputSpec, batch_size, named_sizes
from trtbisect.samples.profiles import Point
from trtbisect.samples.roles import AUDIO_NAME, Kind, Role

_TOKEN_COUNTS = (64, 32, 16, 8, 128, 77, 4, 1)
_SPOKEN_TOKENS = 16
_AUDIO_LENGTHS = (16000, 512, 576, 256, 64, 3000, 16, 1)
_SIGNAL_LENGTHS = (512, 576, 256, 16000, 64, 3000, 16, 1)
_IMAGE_SIDES = (224, 256, 512, 640, 48, 32, 384, 64)
_VOLUME_SIDES = (32, 64, 16, 96, 128, 8, 48, 1)


def guesses(given: Point, inputs: Inputs, roles: Mapping[str, Role], flow: Flow) -> list[Point]:
    """Complete points that agree with `given`, the likeliest first."""
    known = named_sizes(inputs, given)
    batch = batch_size(inputs, given) or 1
    points: list[Point] = []
    attempts = list(range(len(_TOKEN_COUNTS)))
    if flow.length_roundings and any(role.kind is Kind.IDS for role in roles.values()):
        # A voice turns each token into thousands of samples.
        attempts.insert(0, _TOKEN_COUNTS.index(_SPOKEN_TOKENS))
    for attempt in attempts:
        symbols = dict(known)
        point = {
            name: given[name]
            if name in given
            else tuple(_sizes(spec, roles[name], flow, symbols, batch, attempt))
            for name, spec in inputs.items()
        }
        if point not in points:
            points.append(point)
    return points


def _sizes(
    spec: InputSpec, role: Role, flow: Flow, symbols: dict[Dimension, int], batch: int, attempt: int
) -> Iterator[int]:
    if spec.default is not None:
        yield from spec.default.shape
        return
    if spec.shape is None:
        raise InputError(
            f"The model does not say what shape {spec.name!r} has. Give --shapes or --inputs."
        )
    for axis, symbol in enumerate(spec.shape):
        if isinstance(symbol, int):
            yield symbol
        elif axis == spec.batch_axis:
            yield symbols.get(symbol, batch)
        else:
            size = _required_size(spec, axis, flow) or _usual_size(spec, role, symbol, attempt)
            yield size if symbol is None else symbols.setdefault(symbol, size)


def _required_size(spec: InputSpec, axis: int, flow: Flow) -> int | None:
    """A channel or feature count that the first layer's weights dictate."""
    for node in flow.consumers(spec.name):
        weights = flow.model.constants.get(node.inputs[1]) if len(node.inputs) > 1 else None
        if weights is None or weights.ndim < 2:
            continue
        if node.op == "Conv" and axis == 1:
            return int(weights.shape[1] * node.attribute("group", 1))
        if node.op in ("MatMul", "Gemm") and axis == len(spec.shape or ()) - 1:
            return int(weights.shape[-1 if node.attribute("transB") else -2])
    return None


def _usual_size(spec: InputSpec, role: Role, symbol: Dimension, attempt: int) -> int:
    name, rank = str(symbol).lower(), len(spec.shape or ())
    if "channel" in name:
        return 3 if rank > 3 else 1
    if "past" in name and not re.search(r"\+|total", name):
        return 0  # An empty cache agrees with any length of mask.
    if role.kind is Kind.AUDIO and AUDIO_NAME.search(spec.name) and rank <= 3:
        return _AUDIO_LENGTHS[attempt]
    if role.kind is Kind.AUDIO or (role.kind is Kind.DATA and rank <= 2):
        return _SIGNAL_LENGTHS[attempt]
    if role.kind is Kind.DATA and rank > 3 and "seq" not in name:
        return (_IMAGE_SIDES if rank == 4 else _VOLUME_SIDES)[attempt]
    return _TOKEN_COUNTS[attempt]
