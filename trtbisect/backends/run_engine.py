"""Run an engine once and write its outputs as raw files, with the flags and log lines of trtexec.

Before 10.4, trtexec never learns the shape of an output that depends on the data, as NMS's does.
Stands alone: it needs the `tensorrt` module of 8.5 or later and the driver, as on any JetPack 5.
"""

import argparse
import ctypes
import importlib
import os
import sys
from typing import Any

_ITEM_SIZES = {"FLOAT": 4, "INT32": 4, "INT64": 8, "HALF": 2, "BF16": 2}


class RunError(Exception):
    pass


class Gpu:
    """The driver, in the context that TensorRT uses. Its memory is freed when the process ends."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)

    def call(self, function: str, *arguments: object) -> None:
        code = getattr(self._driver, function)(*arguments)
        if code:
            raise RunError(f"{function} failed with CUDA error {code}")

    def allocate(self, size: int) -> int:
        """TensorRT wants an address even for an empty tensor."""
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(max(size, 1)))
        return address.value

    def upload(self, data: bytes) -> int:
        address = self.allocate(len(data))
        self.call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), data, ctypes.c_size_t(len(data)))
        return address

    def download(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        if size:
            self.call("cuMemcpyDtoH_v2", data, ctypes.c_uint64(address), ctypes.c_size_t(size))
        return data.raw


def _allocator(trt: Any, gpu: Gpu) -> Any:
    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.addresses: dict[str, int] = {}
            self.shapes: dict[str, tuple[int, ...]] = {}

        def reallocate_output(self, name: str, memory: int, size: int, *_: object) -> int:
            self.addresses[name] = gpu.allocate(size)
            return self.addresses[name]

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()


def run(trt: Any, logger: Any, args: argparse.Namespace) -> None:
    gpu, runtime = Gpu(), trt.Runtime(logger)
    with open(args.loadEngine, "rb") as file:
        engine = runtime.deserialize_cuda_engine(file.read())
    context = engine and engine.create_execution_context()
    if context is None:
        raise RunError("Engine set up failed")
    if args.useProfile >= engine.num_optimization_profiles:
        raise RunError("The profile index exceeds the number of profiles")
    if args.useProfile and not context.set_optimization_profile_async(args.useProfile, 0):
        raise RunError("Inference set up failed")
    for name, sizes in args.shapes.items():
        if not context.set_input_shape(name, tuple(map(int, sizes.split("x")))):
            raise RunError("Inference set up failed")
    for name, path in args.loadInputs.items():
        sizes = "x".join(map(str, context.get_tensor_shape(name)))
        print(f"Input binding for {name} with dimensions {sizes} is created.")
        with open(path, "rb") as file:
            context.set_tensor_address(name, gpu.upload(file.read()))

    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    outputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    allocator = _allocator(trt, gpu)
    for name in outputs:
        context.set_output_allocator(name, allocator)
    if not context.execute_async_v3(0):
        raise RunError("Error occurred during inference")
    gpu.call("cuCtxSynchronize")

    for index, name in enumerate(outputs):
        dtype, shape = engine.get_tensor_dtype(name).name, allocator.shapes[name]
        size = _ITEM_SIZES.get(dtype, 1)
        for length in shape:
            size *= length
        path, sizes = f"{index}.output.{dtype}.raw", ".".join(map(str, shape))
        with open(path, "wb") as written:
            written.write(gpu.download(allocator.addresses[name], size))
        details = f"with datatype {dtype} and dimensions {sizes}"
        print(f"Writing file for output binding {name} ({details}) to {path}")


def _named(text: str) -> "dict[str, str]":
    return dict(entry.rsplit(":", 1) for entry in text.split(","))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loadEngine", required=True)
    parser.add_argument("--shapes", type=_named, default={})
    parser.add_argument("--loadInputs", type=_named, default={})
    parser.add_argument("--useProfile", type=int, default=0)
    parser.add_argument("--plugins", "--staticPlugins", action="append", default=[])
    args = parser.parse_args()
    try:
        trt = importlib.import_module("tensorrt")
        logger = trt.Logger(trt.Logger.WARNING)
        for path in args.plugins:
            ctypes.CDLL(os.path.abspath(path) if os.path.exists(path) else path)
        trt.init_libnvinfer_plugins(logger, "")
        run(trt, logger, args)
    except (RunError, ImportError, OSError) as error:
        sys.exit(f"[E] {error}")


if __name__ == "__main__":
    main()
