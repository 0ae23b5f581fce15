"""TensorRT's Python package. Arguments: the module's name, and `start` to make a builder."""

import importlib.metadata
import importlib.util
import re
import sys

from trtbisect.backends.cuda_runtime import load_cuda_runtime
from trtbisect.checkup.probes.reporting import report, run_probe
from trtbisect.platforms.tables import find_version


def probe() -> None:
    module = sys.argv[1]
    if importlib.util.find_spec(module) is None:
        return
    tensorrt = importlib.import_module(module)
    release = (find_version(tensorrt.__version__) or ())[:3]
    builds = {
        found[1]
        for item in importlib.metadata.distributions()
        if (found := re.match(rf"{module}_cu([0-9]+)", (item.name or "").replace("-", "_")))
        and (find_version(item.version) or ())[:3] == release
    }
    report(version=tensorrt.__version__, cuda=builds.pop() if len(builds) == 1 else None)
    if hasattr(tensorrt, "IOutputAllocator"):  # Older releases run their engines with trtexec.
        report(cuda_runtime=load_cuda_runtime())
    if "start" in sys.argv[2:]:
        logger = tensorrt.Logger(tensorrt.Logger.ERROR)
        try:
            tensorrt.Builder(logger)
        except TypeError:  # How the bindings say that the library returned no builder.
            report(error="it cannot create a builder")


if __name__ == "__main__":
    run_probe(probe)
