"""Read what trtexec prints and exports."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtbisect.backends.buffers import dtype_named
from trtbisect.backends.release import Release
from trtbisect.core.arrays import Arrays, Shape
from trtbisect.system.trtexec import trtexec_version

_DUMP = re.compile(
    r"Writing file for (input|output) binding (.*) "
    r"\(with datatype (\w+) and dimensions ([-\d.]*)\) to (.*\.raw)"
)
# Not JSON: names are not escaped, and NaN and infinity are bare words.
_EXPORT = re.compile(
    rb'\{ "name" : "(.*)"\s*, "dimensions" : "([^"]*)"\s*, "values" : \[ '
    rb"(?:Final shape is ([\dx]*) reported by the output allocator\.\r?\n)?"
)
_SET_BY_DATA = re.compile(r"[Oo]utput binding for .* (?:is dynamic and|with dimensions [\dx]*-1)")
_BINDING = re.compile(r"[Ii]nput binding for (.*) with dimensions ([\dx]*)")


@dataclass(frozen=True)
class Dump:
    name: str
    is_input: bool
    dtype: np.dtype[Any]
    shape: Shape
    file: str


def read_release(log: str) -> Release | None:
    version = trtexec_version(log)
    return Release(version) if version else None


def read_device(log: str) -> str | None:
    found = re.search(r"Selected Device: (.*\S)", log)
    return found[1] if found else None


def read_latency(log: str) -> float | None:
    found = re.search(r"GPU Compute Time: min.*?median = ([\d.e+-]+) ms", log)
    return float(found[1]) if found else None


def read_input_shapes(log: str) -> dict[str, Shape]:
    return {name: _shape(sizes) for name, sizes in _BINDING.findall(log)}


def has_shape_set_by_data(log: str) -> bool:
    return bool(_SET_BY_DATA.search(log))


def read_dumps(log: str) -> list[Dump]:
    return [
        Dump(name, side == "input", dtype_named(dtype), _shape(sizes), file)
        for side, name, dtype, sizes, file in _DUMP.findall(log)
    ]


def raw_outputs(dumps: list[Dump], files: Mapping[str, bytes]) -> Arrays | None:
    """None if names clashed as file names, or a shape that depends on data spoilt a size."""
    outputs = [dump for dump in dumps if not dump.is_input]
    if not outputs or len({dump.file for dump in outputs}) < len(outputs):
        return None
    if any(size < 0 for dump in outputs for size in dump.shape):
        return None
    try:
        return {d.name: np.frombuffer(files[d.file], d.dtype).reshape(d.shape) for d in outputs}
    except (KeyError, ValueError):
        return None


def exported_outputs(data: bytes, types: Mapping[str, np.dtype[Any]], release: Release) -> Arrays:
    """Raises ValueError if the file is cut short.

    It has six digits for each float: enough to restore a 16-bit one exactly.
    """
    outputs, position = {}, 0
    while entry := _EXPORT.search(data, position):
        name, sizes = entry[1].decode(errors="replace"), entry[3] or entry[2]
        dtype, shape = types.get(name, np.dtype(np.float32)), _shape(sizes.decode())
        if -1 in shape:
            raise ValueError(f"the shape of {name!r} is not known")
        if dtype == np.uint8 and not release.has("exports_uint8_as_numbers"):
            # Each value is written as one raw byte, which may itself be a comma or a bracket.
            position = entry.end() + max(3 * math.prod(shape) - 2, 0)
            numbers = np.frombuffer(data[entry.end() : position : 3], dtype)
        else:
            position = data.index(b"]", entry.end())
            words = data[entry.end() : position].decode().replace(",", " ").split()
            numbers = np.array(words, np.int64 if dtype.kind in "iub" else np.float64)
        outputs[name] = numbers.astype(dtype).reshape(shape)
    if not outputs or data[position:].split() != [b"]", b"}", b"]"]:
        raise ValueError("the list does not end")
    return outputs


def _shape(sizes: str) -> Shape:
    return tuple(map(int, re.findall(r"-?\d+", sizes)))
