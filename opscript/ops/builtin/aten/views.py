"""Views of memory under another dtype or under given strides, and the short forms of `squeeze`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.memory import storage_extent
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known, only_dtype, partly_known, require_sizes, same_dtype
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import meta, require
from opscript.ops.primitives import views  # noqa: F401 (loads with this family)
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType


def _reinterpreted(x: Tensor, dtype: DType) -> Sequence[Any]:
    if dtype.itemsize == x.dtype.itemsize:
        return list(x.shape)
    require(x.ndim > 0, "a tensor of rank 0 cannot be viewed as a dtype of another size")
    width = x.shape[-1] * x.dtype.itemsize
    require(width % dtype.itemsize == 0, "{} bytes do not divide into elements of {}", width, dtype)
    return [*x.shape[:-1], width // dtype.itemsize]


@kernel(
    "aten::view.dtype(Tensor(a) self, ScalarType dtype) -> Tensor(a)",
    shape=lambda x, dtype: partly_known(known(dtype), _reinterpreted, x, dtype),
)
def view_dtype(x: Array, dtype: DType) -> Array:
    return x.view(dtype)


def _strided_shape(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Sequence[int]:
    require(len(shape) == len(strides), "sizes {} and strides {} differ in length", shape, strides)
    for stride in strides:
        require(stride >= 0, "as_strided cannot take negative strides, as in {}", strides)
    return require_sizes(shape)


@kernel(
    "aten::as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> Tensor(a)",
    shape=same_dtype(_strided_shape),
    traits=Trait.OVERLAPS | Trait.OBSERVES_STRIDES,
)
def as_strided(x: Array, shape: list[int], strides: list[int], offset: int | None) -> Array:
    _strided_shape(x, shape, strides, offset)
    start, length = storage_extent(x)
    offset = start if offset is None else offset
    require(offset >= 0, "a storage offset cannot be negative")
    if 0 in shape:
        return np.empty(shape, x.dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
    require(last < length, "as_strided would reach element {} of a storage that has {}", last, length)
    first = np.lib.stride_tricks.as_strided(x, [2], [(offset - start) * x.itemsize])[1:]
    return np.lib.stride_tricks.as_strided(first, shape, [stride * x.itemsize for stride in strides])


def _pairs_type(x: Tensor) -> TensorType:
    require(x.dtype.kind == "c", "view_as_real needs a complex tensor, not {}", x.dtype)
    return meta(dtypes.to_real(x.dtype), [*x.shape, 2])


@kernel("aten::view_as_real(Tensor(a) self) -> Tensor(a)", shape=_pairs_type)
def view_as_real(x: Array) -> Array:
    _pairs_type(x)
    return x[..., None].view(dtypes.to_real(x.dtype))


def _complex_type(x: Tensor) -> TensorType:
    require(x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64), "view_as_complex needs float32 or float64, not {}", x.dtype)
    require(x.ndim > 0 and x.shape[-1] == 2, "view_as_complex needs a last dimension of size 2, not {}", x.shape)
    return meta(dtypes.to_complex(x.dtype), x.shape[:-1])


@kernel("aten::view_as_complex(Tensor(a) self) -> Tensor(a)", shape=_complex_type)
def view_as_complex(x: Array) -> Array:
    _complex_type(x)
    return x.view(dtypes.to_complex(x.dtype))[..., 0]


@composite("aten::squeeze(Tensor(a) self) -> Tensor(a)", fast=lambda x: x.squeeze()[...], shape=only_dtype)
def squeeze(x: Tensor) -> Tensor:
    return aten.squeeze.dims(x, list(range(x.ndim)))


def _squeeze_one(x: Array, dim: int) -> Array:
    dim = wrap_dim(dim, x.ndim)
    return x.squeeze(dim) if x.ndim and x.shape[dim] == 1 else x.view()


@composite("aten::squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)", fast=_squeeze_one)
def squeeze_dim(x: Tensor, dim: int) -> Tensor:
    return aten.squeeze.dims(x, [dim])
