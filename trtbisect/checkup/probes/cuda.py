"""The CUDA driver, through ctypes. It needs no toolkit: the driver compiles the kernels."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from trtbisect.checkup.probes.data_checks import check_device
from trtbisect.checkup.probes.reporting import report, run_probe
from trtbisect.core.arrays import Array

_SM_MAJOR, _SM_MINOR = 75, 76
_BLOCK = 256

_KERNEL = """
.visible .entry square_plus_self_{bits}(.param .u64 data)
{{
    .reg .b32 %block, %width, %index;
    .reg .b64 %place;
    .reg .b{bits} %value;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %block, %width, %index;
    ld.param.u64 %place, [data];
    cvta.to.global.u64 %place, %place;
    mad.wide.u32 %place, %index, {size}, %place;
    ld.global.b{bits} %value, [%place];
    fma.rn.f{bits} %value, %value, %value, %value;
    st.global.b{bits} [%place], %value;
    ret;
}}
"""
PTX = ".version 6.3\n.target sm_53\n.address_size 64\n" + "".join(
    _KERNEL.format(bits=bits, size=bits // 8) for bits in (32, 16)
)


class _Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(code, byref(name))
            raise OSError(f"{function} failed with {(name.value or b'').decode()} ({code})")

    def number(self, function: str, *arguments: object) -> int:
        value = c_int()
        self.call(function, byref(value), *arguments)
        return value.value

    def handle(self, function: str, *arguments: object) -> c_void_p:
        value = c_void_p()
        self.call(function, byref(value), *arguments)
        return value

    def through_device(self, array: Array, kernel: c_void_p | None = None) -> Array:
        memory, size = c_uint64(), c_size_t(array.nbytes)
        self.call("cuMemAlloc_v2", byref(memory), size)
        self.call("cuMemcpyHtoD_v2", memory, c_void_p(array.ctypes.data), size)
        if kernel is not None:
            parameters = (c_void_p * 1)(ctypes.addressof(memory))
            grid, block = (array.size // _BLOCK, 1, 1), (_BLOCK, 1, 1)
            self.call("cuLaunchKernel", kernel, *grid, *block, 0, None, parameters, None)
            self.call("cuCtxSynchronize")
        result = array * 0
        self.call("cuMemcpyDtoH_v2", c_void_p(result.ctypes.data), memory, size)
        return result

    def square_plus_self(self, array: Array) -> Array:
        module = self.handle("cuModuleLoadData", PTX.encode())
        name = f"square_plus_self_{8 * array.itemsize}".encode()
        return self.through_device(array, self.handle("cuModuleGetFunction", module, name))


def probe() -> None:
    try:
        driver = _Driver(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    except OSError:
        return
    supported = driver.number("cuDriverGetVersion")
    report(version=f"{supported // 1000}.{supported % 1000 // 10}")
    driver.call("cuInit", 0)
    device, name = driver.number("cuDeviceGet", 0), ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), device)
    sm = (driver.number("cuDeviceGetAttribute", key, device) for key in (_SM_MAJOR, _SM_MINOR))
    report(device=name.value.decode(errors="replace"), sm=".".join(map(str, sm)))
    driver.call("cuCtxSetCurrent", driver.handle("cuDevicePrimaryCtxRetain", device))
    check_device(driver.through_device, driver.square_plus_self)


if __name__ == "__main__":
    run_probe(probe)
