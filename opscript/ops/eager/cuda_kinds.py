"""Giving results on a GPU back as CuPy's or JAX's arrays. Neither library is imported: it made the arguments."""

from __future__ import annotations

import sys
from collections.abc import Callable

from opscript.cuda.arrays import CudaArray
from opscript.ops.eager.tensor import wrap
from opscript.types import Array


def _for_cupy(array: CudaArray) -> object:
    return sys.modules["cupy"].from_dlpack(wrap(array))


def _for_jax(array: CudaArray) -> object:
    """JAX takes only memory that has no gaps."""
    return sys.modules["jax.numpy"].from_dlpack(wrap(array) if array.layout.flags.forc else wrap(array).clone())


_BY_PACKAGE = {"cupy": _for_cupy, "jax": _for_jax, "jaxlib": _for_jax}


def wrapper_like(given: object) -> Callable[[Array | CudaArray], object]:
    """What makes results of the kind that this array on a GPU is. Any unknown kind gets Tensors."""
    packages = (str(base.__module__).partition(".")[0] for base in type(given).__mro__)
    if (convert := next(filter(None, map(_BY_PACKAGE.get, packages)), None)) is None:
        return wrap
    return lambda array: convert(array) if isinstance(array, CudaArray) else array
