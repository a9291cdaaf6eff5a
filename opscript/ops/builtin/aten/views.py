"""Views: the same memory under another shape."""

from typing import Any

from opscript.ops.declare import composite, kernel
from opscript.ops.registry import aten
from opscript.ops.shapes import slice_bounds, with_size, wrap_dim
from opscript.ops.staged import meta, require
from opscript.types import Array, TensorType


def _check_slice(x: Any, dim: int, step: int) -> int:
    require(x.ndim > 0, "a tensor of rank 0 cannot be sliced", error=IndexError)
    require(step > 0, "a slice's step must be positive")
    return wrap_dim(dim, x.ndim)


def _slice_shape(x: Any, dim: int, start: Any, end: Any, step: Any) -> TensorType:
    dim = _check_slice(x, dim, step)
    return meta(x.dtype, with_size(x.shape, dim, slice_bounds(x.shape[dim], start, end, step)[1]))


@kernel(
    "aten::slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor(a)",
    shape=_slice_shape,
)
def slice_(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return x[(slice(None),) * _check_slice(x, dim, step) + (slice(start, end, step),)]


@composite("aten::narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)")
def narrow(x: Any, dim: int, start: int, length: int) -> Any:
    require(x.ndim > 0, "a tensor of rank 0 cannot be narrowed")
    size = x.shape[wrap_dim(dim, x.ndim)]
    require((start >= -size) & (start <= size), "start {} is out of range for size {}", start, size, error=IndexError)
    start = start + size if start < 0 else start
    require((length >= 0) & (start + length <= size), "{} items from {} do not fit in size {}", length, start, size)
    return aten.slice(x, dim, start, start + length)
