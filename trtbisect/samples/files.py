"""Read the user's inputs from files, folders or Python objects."""

import base64
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtbisect.core.arrays import Arrays
from trtbisect.core.errors import InputError, first_line
from trtbisect.core.files import existing_file
from trtbisect.core.options import InputSource
from trtbisect.samples.inputs import Inputs
from trtbisect.system.memory import require_memory

Given = tuple[str, Any]
"""A label, with a mapping of names to arrays or one bare array."""

_SUFFIXES = (".npz", ".npy", ".json")
_DAMAGE = (ValueError, OSError, EOFError, KeyError, TypeError, AttributeError, RecursionError)


def read_source(source: InputSource, inputs: Inputs, label: str = "inputs") -> Iterator[Given]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        yield from _folder(path, inputs) if os.path.isdir(path) else _file(path)
    elif isinstance(source, Mapping) or hasattr(source, "__array__"):
        yield label, source
    elif isinstance(source, Iterable):
        for index, item in enumerate(source):
            if isinstance(item, str | os.PathLike):
                yield from read_source(item, inputs)
            else:
                yield f"{label}[{index}]", item
    else:
        raise InputError(f"{label} must give dicts of arrays, not {type(source).__name__}.")


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _folder(folder: Path, inputs: Inputs) -> Iterator[Given]:
    files = [
        path
        for path in sorted(folder.iterdir(), key=_natural_order)
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")
    ]
    if not files:
        raise InputError(f"{folder} holds no .npz, .npy or .json file. Check the path.")
    if len(inputs) > 1 and {path.name for path in files} == {f"{name}.npy" for name in inputs}:
        yield folder.name, {path.stem: next(_file(path))[1] for path in files}
        return
    for path in files:
        yield from _file(path)


def _file(path: Path) -> Iterator[Given]:
    existing_file(path, "input")
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(
            f"{path} is not a .npz, .npy or Polygraphy .json file. Save the inputs with "
            "numpy.savez, or load them in a --data-loader-script."
        )
    try:
        samples = _polygraphy(path) if path.suffix.lower() == ".json" else [_numpy(path)]
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        pickled = re.search("pickle|Python objects", str(error))
        reason = "it is not plain array data" if pickled else first_line(error)
        raise InputError(
            f"Cannot read inputs from {path}: {reason}. "
            "Save them with numpy.savez(path, input_name=array), or Polygraphy's --save-inputs."
        ) from error
    for index, sample in enumerate(samples):
        yield path.name + (f"[{index}]" if len(samples) > 1 else ""), sample


def _numpy(path: Path) -> Any:
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        size = sum(member.file_size for member in loaded.zip.infolist())
        require_memory(2 * size, f"Reading {path}", "Split it into a folder of smaller files.")
        return dict(loaded)


def _polygraphy(path: Path) -> list[Any]:
    require_memory(4 * path.stat().st_size, f"Reading {path}", "Split it into smaller files.")
    document = json.loads(path.read_bytes())
    iterations = document if isinstance(document, list) else [document]
    return [{name: _polygraphy_array(entry) for name, entry in it.items()} for it in iterations]


def _polygraphy_array(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return np.asarray(entry)
    if "array" not in entry:
        raise ValueError("it holds something other than numpy arrays")
    loaded = np.load(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]]


def polygraphy_json(feeds: Arrays) -> str:
    """Polygraphy's own writer would take seconds to import torch."""
    entries = {}
    for name, array in feeds.items():
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        encoded = base64.b64encode(buffer.getvalue()).decode()
        entries[name] = {"array": encoded, "polygraphy_class": "ndarray"}
    return json.dumps([entries])
