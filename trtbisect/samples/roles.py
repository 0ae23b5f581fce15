"""Work out from the graph what an input is: data, token ids, a mask, lengths or a setting."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from trtbisect.graph import ops
from trtbisect.graph.flow import Flow, reads_values, sequence_lengths
from trtbisect.samples.inputs import InputSpec


class Kind(Enum):
    DATA = auto()
    AUDIO = auto()
    IDS = auto()
    MASK = auto()
    POSITIONS = auto()
    LENGTHS = auto()
    SETTING = auto()


@dataclass(frozen=True)
class Role:
    kind: Kind
    low: float = 0
    high: float = 1


AUDIO_NAME = re.compile("(?i)audio|wav|pcm|speech|input_values")

_SAMPLE_RATE = re.compile(r"sr|sampl\w*rate")
_LONGEST = 1 << 30
_AUDIO_FROM = 4096
_MOST_SETTINGS = 4
_KEEPS_VALUES = ops.LAYOUT | {"Cast", "Expand", "Concat", "Tile", "Where", "Pad", "Clip"}


def holds_flags(spec: InputSpec) -> bool:
    """A mask or a switch, which its type and name tell without a look at the graph."""
    may_be_mask = spec.dtype.kind != "f" or len(spec.shape or ()) <= 2
    return spec.dtype.kind == "b" or ("mask" in spec.name.lower() and may_be_mask)


def role_of(spec: InputSpec, flow: Flow) -> Role:
    name, rank = spec.name.lower(), len(spec.shape or (None, None))
    if holds_flags(spec):
        return Role(Kind.MASK if rank > 1 else Kind.SETTING, 0 if rank > 1 else 1, 1)
    choices = _choices(spec, flow)
    if choices is not None and (spec.dtype.kind != "f" or choices.kind is Kind.IDS):
        return Role(Kind.POSITIONS, 0, choices.high) if "position" in name else choices
    if spec.dtype.kind == "f" and _sets_a_pace(spec, flow):
        return Role(Kind.SETTING, 1, 1)
    if spec.dtype.kind == "f":
        return Role(Kind.AUDIO, -1, 1) if _sounds_like_audio(spec, flow) else Role(Kind.DATA)
    if "position" in name:
        return Role(Kind.POSITIONS, 0, _LONGEST)
    if _SAMPLE_RATE.fullmatch(name):
        return Role(Kind.SETTING, 16000, 16000)
    if "len" in name and rank <= 2:
        return Role(Kind.LENGTHS, 1, _LONGEST)
    if re.search("size|shape", name):
        return Role(Kind.SETTING, 64, 64)
    if spec.dtype.itemsize == 1 or rank > 2:
        return Role(Kind.DATA, 0, 127 if spec.dtype == "int8" else 255)
    return Role(Kind.IDS) if rank > 1 else Role(Kind.SETTING, 1, 1)


def _sets_a_pace(spec: InputSpec, flow: Flow) -> bool:
    """A few factors that scale a length, as a voice's speed does. Near zero, it has no end."""
    sizes = spec.shape if spec.shape is not None else [None]
    if not all(isinstance(size, int) and size <= _MOST_SETTINGS for size in sizes):
        return False
    scaled = flow.downstream([spec.name], lambda n: reads_values(n) and n.op not in ops.MATRIX)
    return any(flow.nodes[name].inputs[0] in scaled for name in flow.length_roundings)


def _sounds_like_audio(spec: InputSpec, flow: Flow) -> bool:
    has_rate = any(map(_SAMPLE_RATE.fullmatch, flow.model.graph.inputs))
    if AUDIO_NAME.search(spec.name) or (has_rate and len(spec.shape or ()) == 2):
        return True
    sizes = sorted(size for size in spec.shape or () if isinstance(size, int))
    return bool(sizes) and sizes[-1] >= _AUDIO_FROM and sum(sizes[:-1]) <= 2


def _choices(spec: InputSpec, flow: Flow) -> Role | None:
    """The values that the graph can look up or tell apart."""
    constants = flow.model.constants
    same = flow.downstream(
        [spec.name], lambda node: node.op in _KEEPS_VALUES and node.op != "Gather"
    )
    tables, settings = [], []
    for node in (node for name in sorted(same) for node in flow.consumers(name)):
        others = [constants[name] for name in node.inputs if name in constants]
        if sequence_lengths(node) in same:
            return Role(Kind.LENGTHS, 1, _LONGEST)
        if node.op == "Gather" and node.inputs[1] in same:
            shape = flow.model.type_of(node.inputs[0]).shape
            if shape and isinstance(rows := shape[node.attribute("axis", 0)], int):
                tables.append(rows)
        elif node.op == "OneHot" and node.inputs[1] in constants:
            tables.append(int(constants[node.inputs[1]].item()))
        elif node.op == "Equal" and others and others[0].dtype.kind in "iuf":
            if others[0].size > 2 and others[0].min() == 0:
                tables.append(int(others[0].max()) + 1)
            elif others[0].size == 1 and not spec.shape:
                settings.append(others[0].item())
    if tables:
        return Role(Kind.IDS, 0, min(tables) - 1)
    return Role(Kind.SETTING, max(settings), max(settings)) if settings else None
