"""CUDA's runtime library, through which Polygraphy runs engines. A driver does not bring it."""

import os
import sys
from pathlib import Path

INSTALL = "pip install nvidia-cuda-runtime"
_SEARCH_PATH, _FOLDER = (
    ("PATH", "bin/x86_64") if sys.platform == "win32" else ("LD_LIBRARY_PATH", "lib")
)


def load_cuda_runtime() -> bool:
    """Whether Polygraphy now has one. For a child process, since it changes the environment."""
    from polygraphy import cuda
    from polygraphy.exception import PolygraphyException

    # Polygraphy does not know the folder of CUDA 13's wheel. It comes last, since a toolkit or an
    # older wheel is more likely to suit the driver.
    wheels = [str(Path(entry, "nvidia", "cu13", _FOLDER)) for entry in sys.path if entry]
    for folders in ([], wheels):
        known = os.environ.get(_SEARCH_PATH, "")
        os.environ[_SEARCH_PATH] = os.pathsep.join(filter(None, [known, *folders]))
        try:
            cuda.wrapper()
        except (OSError, PolygraphyException):
            continue
        return True
    return False
