"""What the composites and shape rules of the numerical families share."""

from collections.abc import Sequence
from typing import overload

import numpy as np

from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import reduced_shape, wrap_dim, wrap_dims
from opscript.ops.core.staged import CURRENT, meta, require, tensor_type
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType

Dims = Sequence[int] | None


@overload
def cast(x: Array, dtype: DType | None) -> Array: ...
@overload
def cast(x: Tensor, dtype: DType | None) -> Tensor: ...
def cast(x: Tensor, dtype: DType | None) -> Tensor:
    """`x` in the dtype, if one is given. It is copied only where that changes it."""
    if dtype is None or x.dtype == dtype:
        return x
    if type(x) is np.ndarray and CURRENT.get() is None and x.dtype.kind != "c":
        return x.astype(dtype)
    return aten._to_copy(x, dtype=dtype)


@overload
def widened(x: Array) -> Array: ...
@overload
def widened(x: Tensor) -> Tensor: ...
def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that arithmetic on it is done in."""
    return cast(x, dtypes.for_arithmetic(x.dtype))


def total_dtype(given: DType, requested: DType | None) -> DType:
    """The dtype of a sum or a product."""
    return requested if requested is not None else given if dtypes.is_inexact(given) else dtypes.INT64


def require_inexact(dtype: DType, name: str) -> None:
    if not dtypes.is_inexact(dtype):
        raise RuntimeError(f"{name} needs a floating-point or complex tensor, not {dtype}")


def require_floating(dtype: DType, name: str) -> None:
    if not dtypes.is_floating(dtype):
        raise NotImplementedError(f"{name} needs a floating-point tensor, not {dtype}")


def require_ordered(dtype: DType | None, name: str) -> None:
    if dtype is not None and dtype.kind == "c":
        raise NotImplementedError(f"{name} does not support complex tensors, which have no order")


def size_along(x: Tensor, dim: int) -> int:
    """The size of a dimension. A rank-0 tensor has one element along 0 and -1."""
    return (x.shape or (1,))[wrap_dim(dim, x.ndim)]


def count_along(x: Tensor, dims: Dims) -> int:
    """How many elements go into each result of a reduction."""
    shape, count = x.shape, 1
    for dim in wrap_dims(dims, len(shape)):
        count = count * shape[dim]
    return count


def require_elements(x: Tensor, dims: Dims, name: str) -> None:
    """For the reductions that have no value to give for no elements."""
    shape = x.shape
    for dim in wrap_dims(dims, len(shape)):
        error = IndexError if dims else RuntimeError
        require(shape[dim] > 0, "{} cannot reduce dimension {}, which is empty", name, dim, error=error)


def reduced(x: Tensor, dims: Dims, keepdim: bool, dtype: DType | None) -> TensorType:
    """The type of a reduction's result."""
    if tensor_type(x).shape is None:
        return meta(dtype, None if dims or keepdim else ())
    return meta(dtype, reduced_shape(x.shape, wrap_dims(dims, x.ndim), bool(keepdim)))
