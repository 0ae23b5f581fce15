"""Generate inputs that the graph can accept.

Rows take turns: noise, a tone that ends in silence, noise that ends in silence, and a tone.
Noise alone hides faults that only silence or padding brings out. Audio gets syllables in place of
the last tone, since speech models reach their largest values on a voice.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtbisect.core.arrays import Array, Arrays, Shape, size_of
from trtbisect.core.errors import InputError
from trtbisect.graph.flow import Flow
from trtbisect.samples.inputs import Inputs, InputSpec, batch_size, unknown_input
from trtbisect.samples.profiles import Point
from trtbisect.samples.roles import Kind, Role, role_of

ROW_KINDS = 4

_FILLED = (1.0, 0.5, 0.75, 1.0)
_TOKENS_FILLED = (1.0, 0.5, 0.05, 1.0)
_END_OF_TEXT = (0, 1, 1, 2)
_IS_TONE = (False, True, False, True)
# No recording is purer than this, and a perfect tone would make a fault of every rounding.
_NOISE_FLOOR = 0.03
_SPOKEN_TURN = 3
# In samples, and turns per sample, at 16 kHz.
_SYLLABLE = 3200
_PITCHES, _FORMANTS = (0.007, 0.013), ((0.02, 0.05), (0.06, 0.14))
_HARMONICS = 24
_DATA = (Kind.DATA, Kind.AUDIO)


def choose_roles(
    inputs: Inputs, flow: Flow, ranges: Mapping[str, tuple[float, float]], plain: bool
) -> dict[str, Role]:
    """Each input's role, within the user's ranges. `plain` rules out negative defaults."""
    for name in ranges.keys() - {"", *inputs}:
        raise unknown_input(name, "--val-range", inputs)
    roles = {}
    for name, spec in inputs.items():
        if spec.dtype.kind not in "biuf":
            raise InputError(f"Cannot generate values for the input {name!r}. Give --inputs.")
        role = role_of(spec, flow)
        if plain and role.kind is Kind.AUDIO:
            role = replace(role, low=0)
        if bounds := ranges.get(name, ranges.get("")):
            role = _within(role, bounds, spec, by_name=name in ranges)
        roles[name] = role
    return roles


def _within(role: Role, bounds: tuple[float, float], spec: InputSpec, by_name: bool) -> Role:
    low, high = bounds
    if spec.dtype.kind == "f":
        least, most = float(np.finfo(spec.dtype).min), float(np.finfo(spec.dtype).max)
    else:
        low, high = math.ceil(low), math.floor(high)
        kind = np.iinfo(spec.dtype) if spec.dtype.kind != "b" else None
        least, most = (kind.min, min(kind.max, 2**62)) if kind else (0, 1)
    low, high = max(low, least), min(high, most)
    if low > high:
        raise InputError(
            f"--val-range [{bounds[0]:g},{bounds[1]:g}] holds no {spec.dtype} value, which "
            f"{spec.name!r} takes. Give that input its own range, as {spec.name}:[0,1]."
        )
    overlaps = max(low, role.low) <= min(high, role.high)
    if overlaps and not by_name and role.kind not in _DATA:
        low, high = max(low, role.low), min(high, role.high)
    return replace(role, low=low, high=high)


def data_ranges(roles: Mapping[str, Role], inputs: Inputs) -> dict[str, tuple[float, float]]:
    return {
        name: (role.low, role.high)
        for name, role in roles.items()
        if role.kind in _DATA and inputs[name].dtype.kind == "f" and inputs[name].default is None
    }


def schedule(points: Sequence[Point], inputs: Inputs) -> list[Point]:
    """Each point once, then the smallest again until every kind of row has had its turn."""
    rows = sum(batch_size(inputs, point) or 1 for point in points)
    smallest = min(points, key=size_of)
    repeats = math.ceil((ROW_KINDS - rows) / (batch_size(inputs, smallest) or 1))
    return [*points, *[smallest] * repeats]


class Generator:
    def __init__(self, inputs: Inputs, roles: Mapping[str, Role], seed: int, plain: bool) -> None:
        """A `plain` generator makes noise only."""
        self._inputs = inputs
        self._roles = roles
        self._random = np.random.default_rng(seed)
        self._turns = itertools.repeat(0) if plain else itertools.cycle(range(ROW_KINDS))

    def feeds(self, point: Point) -> Arrays:
        turns = [next(self._turns) for _ in range(batch_size(self._inputs, point) or 1)]
        longest = max((size for shape in point.values() for size in shape[1:]), default=1)
        feeds = {}
        for name, spec in self._inputs.items():
            if spec.default is not None:
                feeds[name] = spec.default
                continue
            array = feeds[name] = np.empty(point[name], spec.dtype)
            unbatched = spec.batch_axis is None or not array.ndim
            rows = array[np.newaxis] if unbatched else np.moveaxis(array, spec.batch_axis or 0, 0)
            for index, turn in zip(range(len(rows) if array.size else 0), itertools.cycle(turns)):
                rows[index] = self._row(self._roles[name], spec, rows.shape[1:], turn, longest)
        return feeds

    def _row(self, role: Role, spec: InputSpec, shape: Shape, turn: int, longest: int) -> Array:
        if role.kind is Kind.LENGTHS:
            row = np.full(shape, math.ceil(longest * _FILLED[turn]))
        elif role.kind is Kind.POSITIONS:
            row = np.broadcast_to(np.arange(shape[-1]) if shape else 0, shape)
        elif role.kind is Kind.MASK:
            row = _with_silence(np.ones(shape), len(shape) - 1, _TOKENS_FILLED[turn])
        elif role.kind is Kind.AUDIO and turn == _SPOKEN_TURN and math.prod(shape) > 1:
            middle, swing = (role.high + role.low) / 2, (role.high - role.low) / 2
            row = middle + swing * _syllables(self._random, math.prod(shape)).reshape(shape)
        elif role.kind in _DATA:
            row = self._signal(role, shape, turn)
            row = row if spec.dtype.kind == "f" else np.rint(row)
        elif role.kind is Kind.IDS and shape and turn:
            row = self._text(role, shape, turn)
        else:
            row = np.asarray(self._random.integers(int(role.low), int(role.high) + 1, shape))
        return np.clip(row, role.low, role.high)

    def _text(self, role: Role, shape: Shape, turn: int) -> Array:
        """Ids spread as in real text, where special and frequent tokens have the lowest numbers.

        Transformers park their largest activations on those tokens, so uniform ids miss them.
        """
        span = role.high - role.low + 2
        row = role.low - 1 + np.floor(span ** self._random.random(shape))
        last = math.ceil(shape[-1] * _TOKENS_FILLED[turn]) - 1
        row[..., last] = role.low + _END_OF_TEXT[turn]
        return _with_silence(row, len(shape) - 1, _TOKENS_FILLED[turn])

    def _signal(self, role: Role, shape: Shape, turn: int) -> Array:
        if not shape or max(shape) < 4:
            return np.asarray(self._random.uniform(role.low, role.high, shape))
        axis = int(np.argmax(shape))
        unit: Array = self._random.random(shape, np.float32)
        if _IS_TONE[turn]:
            cycles = max(2.0, shape[axis] * self._random.uniform(0.01, 0.04))
            time = np.linspace(0, cycles, shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
            phases = self._random.random([1 if a == axis else n for a, n in enumerate(shape)])
            tone = 0.5 + 0.5 * np.sin(2 * np.pi * (time + phases))
            unit = (1 - _NOISE_FLOOR) * tone + _NOISE_FLOOR * unit
        elif len(shape) == 2 and min(shape) >= 4:
            axis = 1 - axis  # Either axis may be time, so each gets a turn.
        return _with_silence(role.low + (role.high - role.low) * unit, axis, _FILLED[turn])


def _syllables(random: np.random.Generator, length: int) -> Array:
    """Vowels in -1..1 with a falling pitch, each third one left out as a pause."""
    size = min(length, _SYLLABLE)
    parts = np.zeros((math.ceil(length / size), size))
    for part in (part for index, part in enumerate(parts) if index % 3 != 2):
        pitch = random.uniform(*_PITCHES) * np.linspace(1.1, 0.9, size)
        orders = np.arange(1, _HARMONICS + 1)[:, None]
        peaks = (random.uniform(*band) for band in _FORMANTS)
        gain = sum(1 / (1 + ((orders * pitch - peak) / _PITCHES[0]) ** 2) for peak in peaks)
        vowel = np.sum(gain / orders * np.sin(2 * np.pi * orders * np.cumsum(pitch)), 0)
        noisy = vowel / np.abs(vowel).max() + _NOISE_FLOOR * random.uniform(-1, 1, size)
        part[:] = noisy * np.hanning(size + 2)[1:-1] ** 0.5
    return parts.reshape(-1)[:length]


def _with_silence(row: Array, axis: int, filled: float) -> Array:
    if row.ndim:
        np.moveaxis(row, axis, 0)[math.ceil(row.shape[axis] * filled) :] = 0
    return row
