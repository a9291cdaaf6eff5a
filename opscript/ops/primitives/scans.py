"""Running sums, products and extremes."""

import itertools

import numpy as np

from opscript.ops.core.accumulation import cast, require_ordered, total_dtype
from opscript.ops.core.declare import OUT, UNARY, primitive
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import tensor_type
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType

_WIDE = 256


def scan_shape(x: Tensor, dim: int) -> TensorType:
    if tensor_type(x).shape is not None:
        wrap_dim(dim, x.ndim)
    return tensor_type(x)


def _total_shape(x: Tensor, dim: int, dtype: DType | None) -> TensorType:
    known = scan_shape(x, dim)
    return TensorType(dtype if known.dtype is None else total_dtype(known.dtype, dtype), known.shape)


def accumulate(function: np.ufunc, x: Array, dim: int, dtype: DType) -> Array:
    """As in torch, a running total of float32 is kept in float64."""
    axis, wide = wrap_dim(dim, x.ndim), dtypes.for_arithmetic(dtype)
    if dtype in (dtypes.FLOAT32, dtypes.COMPLEX64):
        wide = dtypes.promote(dtype, dtypes.FLOAT64)
    return _scan(function, cast(x, dtype).astype(wide), axis).astype(dtype, copy=False)


def _scan(function: np.ufunc, x: Array, axis: int) -> Array:
    """`function.accumulate`, in place. NumPy's is never vectorised, so wide slices are better taken one by one."""
    if x.ndim and x.size >= _WIDE * x.shape[axis] > 0 and x.strides[axis] > x.itemsize:
        for before, slice_ in itertools.pairwise(np.moveaxis(x, axis, 0)):
            function(before, slice_, out=slice_)
    elif x.ndim:
        function.accumulate(x, axis, x.dtype, x)
    return x


@primitive(
    "aten::cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
    shape=_total_shape,
    variants=UNARY,
    traits=Trait.MULTI_PASS,
)
def cumsum(x: Array, dim: int, dtype: DType | None) -> Array:
    return accumulate(np.add, x, dim, total_dtype(x.dtype, dtype))


@primitive(
    "aten::cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
    shape=_total_shape,
    variants=UNARY,
    traits=Trait.MULTI_PASS,
)
def cumprod(x: Array, dim: int, dtype: DType | None) -> Array:
    return accumulate(np.multiply, x, dim, total_dtype(x.dtype, dtype))


def _extremes_shape(x: Tensor, dim: int) -> tuple[TensorType, TensorType]:
    known = scan_shape(x, dim)
    return known, TensorType(dtypes.INT64, known.shape)


def _running_extremes(pick: np.ufunc, x: Array, dim: int) -> tuple[Array, Array]:
    """Of equal values the last one counts, and so does each NaN."""
    require_ordered(x.dtype, f"cum{pick.__name__[:3]}")
    axis, line = wrap_dim(dim, x.ndim), np.atleast_1d(x)
    values = _scan(pick, line.copy(), axis)
    steps = np.arange(line.shape[axis]).reshape(-1, *[1] * (line.ndim - axis - 1))
    indices = _scan(np.maximum, ((line == values) | (line != line)) * steps, axis)
    return values.reshape(x.shape), indices.reshape(x.shape)


@primitive(
    "aten::cummax(Tensor self, int dim) -> (Tensor values, Tensor indices)",
    shape=_extremes_shape,
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def cummax(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extremes(np.maximum, x, dim)


@primitive(
    "aten::cummin(Tensor self, int dim) -> (Tensor values, Tensor indices)",
    shape=_extremes_shape,
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def cummin(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extremes(np.minimum, x, dim)
