"""Sums, products and extremes along dimensions."""

from collections.abc import Callable

import numpy as np

from opscript.ops.core.accumulation import (
    Dims,
    cast,
    reduced,
    require_elements,
    require_ordered,
    total_dtype,
)
from opscript.ops.core.declare import OUT, primitive
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.shapes import wrap_dim, wrap_dims
from opscript.ops.core.staged import require, tensor_type
from opscript.ops.primitives.summation import add_up, reduce
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import BOOL, INT64, DType


def total_shape(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> TensorType:
    given = tensor_type(x).dtype
    return reduced(x, dims, keepdim, dtype if given is None else total_dtype(given, dtype))


@primitive(
    "aten::sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
    shape=total_shape,
    variants=OUT,
)
def sum_(x: Array, dims: Dims, keepdim: bool, dtype: DType | None) -> Array:
    x, dtype = cast(x, dtype), total_dtype(x.dtype, dtype)
    return add_up(x, wrap_dims(dims, x.ndim), keepdim, dtype).astype(dtype, copy=False)


@primitive(
    "aten::prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
    shape=lambda x, dim, keepdim, dtype: total_shape(x, [dim], keepdim, dtype),
    variants=OUT,
    traits=Trait.MULTI_PASS,
)
def prod(x: Array, dim: int, keepdim: bool, dtype: DType | None) -> Array:
    x, dtype = cast(x, dtype), total_dtype(x.dtype, dtype)
    wide = x.astype(dtypes.for_arithmetic(dtype), copy=False)
    return reduce(np.multiply, wide, wrap_dims([dim], x.ndim), keepdim).astype(dtype, copy=False)


def _declare_extremes(name: str, pick: np.ufunc, locate: Callable[..., object]) -> None:
    """`max`, `amax` and `argmax`, or their opposites. A NaN wins, and of equal values the first."""

    def check(x: Tensor, dims: Dims) -> None:
        require_ordered(tensor_type(x).dtype, name)
        if tensor_type(x).shape is not None:
            require_elements(x, dims, name)

    def values_shape(x: Tensor, dims: Dims, keepdim: bool) -> TensorType:
        check(x, dims)
        return reduced(x, dims, keepdim, tensor_type(x).dtype)

    @primitive(
        f"aten::a{name}(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
        shape=values_shape,
        variants=OUT,
        traits=Trait.SAME_BITS,
    )
    def values(x: Array, dims: Dims, keepdim: bool) -> Array:
        if not x.size or x.dtype.kind == "c":
            check(x, dims)
        return reduce(pick, x, wrap_dims(dims, x.ndim), keepdim)

    def indices_shape(x: Tensor, dim: int | None, keepdim: bool) -> TensorType:
        require(tensor_type(x).dtype != BOOL, "arg{} does not support tensors of dtype bool", name)
        if dim is None and tensor_type(x).shape is not None:
            require(x.size > 0, "arg{} needs a dim for a tensor with no elements", name, error=IndexError)
        return TensorType(INT64, values_shape(x, None if dim is None else [dim], keepdim).shape)

    def positions(x: Array, dim: int | None, keepdim: bool) -> Array:
        axis = None if dim is None else wrap_dim(dim, x.ndim)
        return np.asarray(locate(x, axis if x.ndim else None, keepdims=keepdim))

    @primitive(
        f"aten::arg{name}(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
        shape=indices_shape,
        variants=OUT,
        traits=Trait.SAME_BITS,
    )
    def indices(x: Array, dim: int | None, keepdim: bool) -> Array:
        if not x.size or x.dtype.kind in "bc":
            indices_shape(x, dim, keepdim)
        return positions(x, dim, keepdim)

    def pair_shape(x: Tensor, dim: int, keepdim: bool) -> tuple[TensorType, TensorType]:
        found = values_shape(x, [dim], keepdim)
        return found, TensorType(INT64, found.shape)

    @primitive(
        f"aten::{name}.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
        shape=pair_shape,
        variants=OUT,
        traits=Trait.SAME_BITS,
    )
    def pair(x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        return values(x, [dim], keepdim), positions(x, dim, keepdim)


_declare_extremes("max", np.maximum, np.ndarray.argmax)
_declare_extremes("min", np.minimum, np.ndarray.argmin)
