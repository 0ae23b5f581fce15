"""Keep arrays for later without memory growing with their number."""

import itertools
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trtbisect.core.arrays import Array, Arrays
from trtbisect.core.files import atomic_file, writing

Stored = Callable[[], Arrays]

_MEMORY_BUDGET = 32 << 20


class ArrayStore:
    """The first few megabytes stay in memory; the rest goes to files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._room = _MEMORY_BUDGET
        self._numbers = itertools.count()

    def keep(self, arrays: Arrays) -> Stored:
        held = {name: self._hold(array) for name, array in arrays.items()}
        return lambda: {
            name: np.asarray(np.load(item, mmap_mode="r")) if isinstance(item, Path) else item
            for name, item in held.items()
        }

    def _hold(self, array: Array) -> Array | Path:
        if array.nbytes <= self._room or array.dtype.hasobject:
            self._room -= array.nbytes
            return array.copy()  # A loader script may fill the same buffer again.
        path = self.folder / f"{next(self._numbers)}.npy"
        with writing(path):
            np.save(path, array)
        return path


def save_npz(path: Path, arrays: Arrays) -> None:
    # numpy.savez would take an array named "file" for its own argument.
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
