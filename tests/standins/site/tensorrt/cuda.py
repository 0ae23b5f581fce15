"""Stands in for the shared libraries: CUDA's runtime over host memory, its driver, and a plugin."""

import ctypes
import glob
import os

from . import world

_INVALID_VALUE, _NO_DRIVER = 1, 35


class _Cuda:
    def __init__(self):
        self._blocks = {}

    def cudaMalloc(self, pointer, size):
        block = ctypes.create_string_buffer(size.value + 1)
        pointer._obj.value = ctypes.addressof(block)
        self._blocks[pointer._obj.value] = block
        return 0

    def cudaFree(self, pointer):
        self._blocks.pop(pointer.value, None)
        return 0

    def cudaMemcpy(self, destination, source, size, kind, stream=None):
        ctypes.memmove(destination, source, size.value)
        return 0

    def cudaStreamCreate(self, pointer):
        pointer._obj.value = 1
        return self.cuInit(0)

    def cuInit(self, *_):
        return 0 if world.SETTINGS["gpu"] else _NO_DRIVER

    def cuDeviceGetName(self, name, size, device):
        name.value = b"Stand-in GPU"
        return 0

    def cuMemAlloc_v2(self, pointer, size):
        return self.cudaMalloc(pointer, size) if size.value else _INVALID_VALUE

    def cuMemcpyHtoD_v2(self, destination, source, size):
        return self.cudaMemcpy(destination.value, source, size, None)

    def cuMemcpyDtoH_v2(self, destination, source, size):
        return self.cudaMemcpy(destination, source.value, size, None)

    cudaMemcpyAsync = cudaMemcpy
    cuDevicePrimaryCtxRetain = cuCtxSetCurrent = cuCtxSynchronize = cuInit
    cudaStreamSynchronize = cudaStreamDestroy = cuDeviceGet = cuInit


def stand_in_for_libraries():
    real, real_glob = ctypes.CDLL, glob.glob

    def is_hidden(path):
        """With no toolkit, whatever libcudart this machine really has is out of sight."""
        elsewhere = not str(path).startswith(world.SETTINGS["home"])
        return "libcudart" in str(path) and elsewhere and not world.SETTINGS["toolkit"]

    def load(path, *arguments, **settings):
        name = os.path.basename(str(path))
        if is_hidden(path):
            raise OSError(f"{path}: cannot open shared object file: No such file or directory")
        if name.startswith(("libcudart.so", "libcuda.so")):
            return _Cuda()
        if "libstandin_plugin" in name and os.path.dirname(path) and os.path.isfile(path):
            return world.plugins.append(path)
        return real(path, *arguments, **settings)

    ctypes.CDLL = load
    glob.glob = lambda *a, **k: [path for path in real_glob(*a, **k) if not is_hidden(path)]
