"""Sums, products, extremes and counts along dimensions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.core.accumulation import (
    Dims,
    cast,
    count_along,
    reduced,
    require_inexact,
)
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten, declared
from opscript.ops.core.shapes import wrap_dims
from opscript.ops.core.staged import tensor_type
from opscript.ops.primitives.reductions import sum_, total_shape
from opscript.ops.primitives.summation import add_up, reduce
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import BOOL, UINT8, DType


@composite(
    "aten::sum(Tensor self, *, ScalarType? dtype=None) -> Tensor", fast=lambda x, dtype: sum_(x, None, False, dtype)
)
def sum_all(x: Tensor, dtype: DType | None) -> Tensor:
    return aten.sum.dim_IntList(x, None, dtype=dtype)


@composite(
    "aten::nansum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor", variants=OUT
)
def nansum(x: Tensor, dims: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    return aten.sum(aten.masked_fill(x, aten.isnan(x), 0), dims, keepdim, dtype=dtype)


def _mean_dtype(x: Tensor, dtype: DType | None) -> DType:
    dtype = x.dtype if dtype is None else dtype
    require_inexact(dtype, "mean")
    return dtype


def _mean_shape(x: Tensor, dims: Dims, keepdim: bool, dtype: DType | None) -> TensorType:
    return reduced(x, dims, keepdim, dtype if tensor_type(x).dtype is None else _mean_dtype(x, dtype))


def mean_of_array(x: Array, dims: Dims, keepdim: bool, dtype: DType | None) -> Array:
    dtype = _mean_dtype(x, dtype)
    total = add_up(x, wrap_dims(dims, x.ndim), keepdim, dtype)
    total /= x.size // (total.size or 1)
    return total.astype(dtype, copy=False)


@composite(
    "aten::mean(Tensor self, *, ScalarType? dtype=None) -> Tensor",
    fast=lambda x, dtype: mean_of_array(x, None, False, dtype),
)
def mean_all(x: Tensor, dtype: DType | None) -> Tensor:
    return aten.mean.dim(x, None, dtype=dtype)


@composite(
    "aten::mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
    variants=OUT,
    fast=mean_of_array,
    shape=_mean_shape,
)
def mean(x: Tensor, dims: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    dtype = _mean_dtype(x, dtype)
    total = aten.sum(cast(x, dtypes.for_arithmetic(dtype)), dims, keepdim)
    return cast(aten.div(total, count_along(x, dims)), dtype)


@composite(
    "aten::nanmean(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
    variants=OUT,
)
def nanmean(x: Tensor, dims: Dims, keepdim: bool, dtype: DType | None) -> Tensor:
    require_inexact(x.dtype, "nanmean")
    return aten.div(aten.nansum(x, dims, keepdim, dtype=dtype), aten.sum(aten.eq(x, x), dims, keepdim))


@composite(
    "aten::prod(Tensor self, *, ScalarType? dtype=None) -> Tensor",
    shape=lambda x, dtype: total_shape(x, dtype=dtype),
    traits=Trait.MULTI_PASS,
)
def prod_all(x: Tensor, dtype: DType | None) -> Tensor:
    return aten.prod(aten.reshape(x, [x.size]), 0, dtype=dtype)


def _declare_overloads(name: str, pick: np.ufunc) -> None:
    """The forms of `max` or `min` that take no dimension."""
    values = declared(f"aten::a{name}").kernel

    @composite(
        f"aten::{name}(Tensor self) -> Tensor",
        f"aten::a{name}.all(Tensor self, NoneType dim, bool keepdim=False) -> Tensor",
        fast=lambda x, _=None, keepdim=False: values(x, None, keepdim),
        traits=Trait.SAME_BITS,
    )
    def value_of_all(x: Tensor, _: None = None, keepdim: bool = False) -> Tensor:
        return aten[f"a{name}"](x, [], keepdim)

    @composite(f"aten::{name}.other(Tensor self, Tensor other) -> Tensor", variants=OUT, traits=Trait.SAME_BITS)
    def of_two(x: Tensor, y: Tensor) -> Tensor:
        return aten[pick.__name__](x, y)


_declare_overloads("max", np.maximum)
_declare_overloads("min", np.minimum)


@composite(
    "aten::aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)",
    "aten::_aminmax(Tensor self) -> (Tensor, Tensor)",
    "aten::_aminmax.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor, Tensor)",
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def aminmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Pair:
    dims = [] if dim is None else [dim]
    return aten.amin(x, dims, keepdim), aten.amax(x, dims, keepdim)


def _truth(x: Tensor) -> Tensor:
    return x if x.dtype == BOOL else aten.ne(x, 0)


def _declare_quantifier(name: str, combine: np.ufunc, from_truth: Callable[..., Any]) -> None:
    """`any` or `all`. Here an empty list of dimensions reduces none, and uint8 stays uint8."""

    def of_array(x: Array, dim: int | Dims = None, keepdim: bool = False) -> Array:
        axes = () if dim == [] else wrap_dims([dim] if isinstance(dim, int) else dim, x.ndim)
        truth = x.astype(BOOL, copy=False)
        found = reduce(combine, truth, axes, keepdim) if axes else truth.copy()
        return found.astype(UINT8) if x.dtype == UINT8 else found

    @composite(
        f"aten::{name}(Tensor self) -> Tensor",
        f"aten::{name}.dim(Tensor self, int dim, bool keepdim=False) -> Tensor",
        f"aten::{name}.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor",
        variants=OUT,
        fast=of_array,
        traits=Trait.SAME_BITS,
    )
    def quantifier(x: Tensor, dim: int | list[int] | None = None, keepdim: bool = False) -> Tensor:
        dims = dim if dim is None or isinstance(dim, list) else [dim]
        found = aten.clone(_truth(x)) if dims == [] else from_truth(_truth(x), dims, keepdim)
        return cast(found, UINT8) if x.dtype == UINT8 else found


_declare_quantifier("any", np.logical_or, lambda truth, *along: aten.ne(aten.sum(truth, *along), 0))
_declare_quantifier("all", np.logical_and, lambda truth, *along: aten.eq(aten.sum(aten.logical_not(truth), *along), 0))


@composite(
    "aten::count_nonzero(Tensor self, int? dim=None) -> Tensor",
    "aten::count_nonzero.dim_IntList(Tensor self, int[] dim) -> Tensor",
    traits=Trait.SAME_BITS,
)
def count_nonzero(x: Tensor, dim: int | list[int] | None) -> Tensor:
    return aten.sum(_truth(x), dim)


@composite("aten::equal(Tensor self, Tensor other) -> bool")
def equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and aten.Bool(aten.all(aten.eq(x, y)))


@composite(
    "aten::allclose(Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, bool equal_nan=False) -> bool"
)
def allclose(x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool) -> bool:
    return aten.Bool(aten.all(aten.isclose(x, y, rtol, atol, equal_nan)))
