"""Finding cuBLAS. Generated code calls it by address."""

from __future__ import annotations

import ctypes
import functools
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

from opscript.cuda.driver import CudaError, Gpu

# Where the loader finds it, or where NVIDIA's wheels put it. It must be no newer than the driver.
_PLACES = {13: "nvidia/cu13/lib", 12: "nvidia/cublas/lib"}


class Blas(NamedTuple):
    handle: int
    set_stream: int
    multiply: int


def _libraries() -> list[str]:
    names = {version: f"libcublas.so.{version}" for version in _PLACES}
    installed = [Path(root, _PLACES[version], name) for version, name in names.items() for root in sys.path if root]
    return [*names.values(), *(str(path) for path in installed if path.is_file())]


@functools.cache
def blas_for(gpu: Gpu) -> Blas | None:
    for name in _libraries():
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        with gpu.current():
            if library.cublasCreate_v2(ctypes.byref(handle := ctypes.c_uint64())):
                continue
        functions = library.cublasSetStream_v2, library.cublasGemmStridedBatchedEx
        return Blas(handle.value, *(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))
    warnings.warn("large matrix products are slow without cuBLAS: pip install 'opscript[cuda]'", stacklevel=2)
    return None


def check(status: int) -> None:
    if status:
        raise CudaError(f"cuBLAS has refused a matrix product, with status {status}")
