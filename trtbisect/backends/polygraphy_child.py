"""Builds and runs engines through Polygraphy. Runs only as a child process."""

import functools
import glob
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from trtbisect.backends.build_engine import pin_nodes
from trtbisect.backends.child import Request, gpu_name, run_jobs, serve
from trtbisect.backends.cuda_runtime import INSTALL, load_cuda_runtime
from trtbisect.core.errors import InputError, listed


def _libraries(request: Request) -> tuple[Any, Any]:
    """TensorRT and Polygraphy's wrappers for it, which read their settings when imported."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(request["library"] == "tensorrt_rtx"))
    os.environ["POLYGRAPHY_AUTOINSTALL_DEPS"] = "0"
    # Polygraphy would import torch just to see that an array is not a tensor, which takes seconds.
    sys.modules["torch"] = None  # type: ignore[assignment]
    trt = importlib.import_module(request["library"])
    from polygraphy.backend import trt as wrappers
    from polygraphy.logger import G_LOGGER

    G_LOGGER.colors = False
    try:
        wrappers.load_plugins(request["plugins"])
    except OSError as error:
        raise InputError(f"A plugin library does not load: {error}. Check --plugins.") from error
    return trt, wrappers


def _require_cuda_runtime() -> None:
    if not load_cuda_runtime():
        sys.exit(f"[E] There is no CUDA runtime (libcudart). `{INSTALL}` brings that of CUDA 13")


def probe(request: Request) -> dict[str, Any]:
    trt, wrappers = _libraries(request)
    # Older releases never meet Polygraphy, and trtexec checks the GPU for them.
    if hasattr(trt, "IOutputAllocator"):
        from polygraphy import cuda

        wrappers.create_network()
        _require_cuda_runtime()
        cuda.Stream().free()
    return {"version": trt.__version__, "device": gpu_name()}


def build(request: Request) -> None:
    trt, wrappers = _libraries(request)
    parsed = wrappers.network_from_onnx_path(request["model"], strongly_typed=request["strong"])
    builder, network, _ = parsed
    settings: dict[str, Any] = {request["flag"]: True} if request["flag"] else {}
    if request["layers"]:
        pin_nodes(trt, network, request["model"], request["layers"])
        settings["precision_constraints"] = "obey"
    if request["workspace"]:
        limit = int(request["workspace"] * 2**20)
        settings["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: limit}
    cache = request["timing_cache"]
    config = wrappers.create_config(
        builder,
        network,
        int8=request["int8"],
        tf32=request["tf32"] and hasattr(trt.BuilderFlag, "TF32"),
        profiles=[_profile(wrappers, network, bounds) for bounds in request["profiles"] or [{}]],
        load_timing_cache=cache if cache and os.path.exists(cache) else None,
        **settings,
    )
    engine = wrappers.engine_bytes_from_network(parsed, config, save_timing_cache=cache)
    Path(request["engine"]).write_bytes(engine)


def _profile(wrappers: Any, network: Any, bounds: dict[str, list[list[int]]]) -> Any:
    profile = wrappers.Profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        # Polygraphy reads names as patterns, and would set a dynamic axis that is left out to 1.
        if tensor.name in bounds:
            profile.add(glob.escape(tensor.name), *map(tuple, bounds[tensor.name]))
        elif -1 in tuple(tensor.shape) or tensor.is_shape_tensor:
            what = "values" if tensor.is_shape_tensor else "shapes"
            sys.exit(f"[E] No profile gives the {what} of the input {tensor.name!r}")
        else:
            profile.add(glob.escape(tensor.name), *[tuple(tensor.shape)] * 3)
    return profile


class _Runner:
    def __init__(self, trt: Any, runner: Any) -> None:
        from trtbisect.backends.buffers import dtype_named

        self._runner = runner
        self._engine = engine = runner.engine
        names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        self._types = {name: dtype_named(engine.get_tensor_dtype(name).name) for name in names}
        self._inputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        if packed := [n for n in names if engine.get_tensor_format(n) != trt.TensorFormat.LINEAR]:
            raise InputError(f"The engine packs {listed(packed)}. Build it with linear I/O (chw).")

    def prepare(self, feeds: dict[str, Any]) -> dict[str, Any]:
        from trtbisect.backends.buffers import as_input

        if unknown := [name for name in self._inputs if name not in feeds]:
            raise InputError(
                f"The engine takes {listed(unknown)}, which the model does not. "
                "Pass the model that it was built from."
            )
        feeds = {name: as_input(name, feeds[name], self._types[name]) for name in self._inputs}
        profiles = range(self._engine.num_optimization_profiles)
        holding = [i for i in profiles if all(self._holds(i, *feed) for feed in feeds.items())]
        if not holding:
            shapes = ", ".join(f"{name!r} {array.shape}" for name, array in feeds.items())
            raise InputError(f"No profile of the engine holds {shapes}. Give --shapes that fit it.")
        if holding[0] != self._runner.context.active_optimization_profile:
            self._runner.set_profile(holding[0])
        return feeds

    def _holds(self, profile: int, name: str, array: Any) -> bool:
        low = high = tuple(self._engine.get_tensor_shape(name))
        if -1 in low:
            low, _, high = map(tuple, self._engine.get_tensor_profile_shape(name, profile))
        sizes = zip(low, array.shape, high, strict=True)
        return len(low) == array.ndim and all(a <= size <= b for a, size, b in sizes)

    def infer(self, feeds: dict[str, Any]) -> dict[str, Any]:
        from polygraphy.common import FormattedArray

        # As bytes both ways, since Polygraphy has no numpy type for bf16.
        raw = {n: FormattedArray(a.reshape(-1).view("uint8"), a.shape) for n, a in feeds.items()}
        outputs = self._runner.infer(raw, check_inputs=False, return_raw_buffers=True)
        return {
            name: output.array.view(self._types[name]).reshape(tuple(output.shape))
            for name, output in outputs.items()
        }


def run(request: Request) -> list[dict[str, Any]]:
    trt, wrappers = _libraries(request)
    _require_cuda_runtime()
    load = functools.partial(wrappers.engine_from_bytes, Path(request["source"]).read_bytes())
    with wrappers.TrtRunner(load) as runner:
        return run_jobs(_Runner(trt, runner), request)


if __name__ == "__main__":
    serve({"probe": probe, "build": build, "run": run})
