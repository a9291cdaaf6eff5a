"""From LLVM text to kernels that the driver can launch."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence

from opscript.codegen.native.cpu import target
from opscript.codegen.native.hosts.cpython.cuda import emit_destructor
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.runtime import engine, objects, processor
from opscript.codegen.native.runtime.lifetime import immortal
from opscript.cuda import driver
from opscript.cuda.driver import Gpu
from opscript.types import Array

_ARCHITECTURES = (75, 80, 90)  # the driver compiles PTX for one of these for any later GPU too
_VERSION = "+ptx80"  # of CUDA 12.0
_ERROR_LOG, _ERROR_LOG_SIZE = 5, 6


def to_ptx(text: str, architecture: int) -> bytes:
    name = f"sm_{max(each for each in _ARCHITECTURES if each <= architecture)}"
    return objects.object_code(text, target.Target(name, _VERSION, cores=1, triple=objects.PTX))


def load(module: Module, names: Sequence[str], functions: Array, gpu: Gpu) -> None:
    """Fill `functions` with the handles of the kernels, which stay loaded for as long as it lives."""
    code, log, loaded = to_ptx(str(module), gpu.architecture), ctypes.create_string_buffer(4096), ctypes.c_uint64()
    options, values = (
        (ctypes.c_int * 2)(_ERROR_LOG, _ERROR_LOG_SIZE),
        (ctypes.c_uint64 * 2)(ctypes.addressof(log), len(log)),
    )
    with gpu.current():
        status = driver.status_of("cuModuleLoadDataEx", ctypes.byref(loaded), code, len(options), options, values)
        if status and log.value:
            raise RuntimeError(f"the driver has refused a kernel: {log.value.decode(errors='replace')}")
        driver.check(status)
        weakref.finalize(functions, _unload, loaded.value, gpu).atexit = False
        functions[:] = [driver.get("cuModuleGetFunction", loaded.value, name.encode()) for name in names]


def _unload(module: int, gpu: Gpu) -> None:
    gpu.release("cuCtxSynchronize")  # its kernels may not have run yet
    gpu.release("cuModuleUnload", module)


@functools.cache
def destructor() -> int:
    """The address of the code that frees a result. It outlives the function that made the result."""
    return immortal(engine.Code.of(emit_destructor(), processor.host())).address
