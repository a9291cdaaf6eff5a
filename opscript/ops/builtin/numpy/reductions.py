"""Reductions, scans and statistics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from opscript.ops.builtin.numpy import subscripts
from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._loops import apply
from opscript.ops.builtin.numpy._operands import (
    ArrayLike,
    Axes,
    as_array,
    as_axes,
    as_axis,
    as_dtype,
    as_int,
    converted,
    flat_or_along,
    only_if,
)
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known, require_same_shape
from opscript.ops.core.staged import assume, greatest, is_tensor, proved, require
from opscript.types import NDARRAY, TupleType, dtypes
from opscript.types.dtypes import BOOL, FLOAT16, FLOAT64, INT64, DType

_SUMMING = "(a, axis=None, dtype=None, out=None, keepdims=False, initial=None, where=True)"
_EXTREME = "(a, axis=None, out=None, keepdims=False, initial=None, where=True)"
_SPREAD = "(a, axis=None, dtype=None, out=None, ddof=0, keepdims=False, *, where=True, correction=None)"
_MEAN = "(a, axis=None, dtype=None, out=None, keepdims=False, *, where=True)"
_SCAN = "(a, axis=None, dtype=None, out=None)"
_PLACE = "(a, axis=None, out=None, *, keepdims=False)"

_LONGEST_SORTED = 1024

reduction = functools.partial(function, does=Does.SCALARS)


def _reduce(name: str, x: Tensor, axis: Axes, keepdims: bool, **options: DType) -> Tensor:
    dims = as_axes(axis, x.ndim)
    only_if(dims or not x.ndim, "a reduction over no axes")
    return aten[name](x, dims, bool(known(keepdims)), **options)


def _count(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[dim] for dim in as_axes(axis, x.ndim))


def _summed(a: ArrayLike, dtype: object) -> Tensor:
    """Small integers are summed in 64 bits."""
    x = as_array(a)
    x = converted(x, as_dtype(dtype, np.zeros(0, x.dtype).sum().dtype))
    only_if(x.dtype != BOOL, "a sum in bools")
    return x


def _averaged(a: ArrayLike, dtype: object = None) -> Tensor:
    x = as_array(a)
    x = converted(x, as_dtype(dtype, x.dtype if dtypes.is_inexact(x.dtype) else FLOAT64))
    only_if(dtypes.is_inexact(x.dtype) and x.dtype != FLOAT16, f"an average in {x.dtype}")
    return x


@reduction(f"sum{_SUMMING}")
def sum_(a: ArrayLike, axis: Axes = None, dtype: object = None, keepdims: bool = False) -> Tensor:
    x = _summed(a, dtype)
    return _reduce("sum", x, axis, keepdims, dtype=x.dtype)


@reduction(f"prod{_SUMMING}")
def prod(a: ArrayLike, axis: Axes = None, dtype: object = None, keepdims: bool = False) -> Tensor:
    x = _summed(a, dtype)
    only_if(dims := as_axes(axis, x.ndim), "a reduction over no axes")
    for dim in sorted(dims, reverse=True):
        x = aten.prod(x, dim, bool(known(keepdims)), dtype=x.dtype)
    return x


def _without_nans(a: ArrayLike, filling: float) -> Tensor:
    x = as_array(a)
    return aten.where(aten.isnan(x), filling, x) if dtypes.is_inexact(x.dtype) else x


reduction(f"nansum{_SUMMING}")(lambda a, axis, dtype, keepdims: sum_(_without_nans(a, 0), axis, dtype, keepdims))
reduction(f"nanprod{_SUMMING}")(lambda a, axis, dtype, keepdims: prod(_without_nans(a, 1), axis, dtype, keepdims))


def _declare_extreme(name: str) -> Callable[..., Tensor]:
    @reduction(f"arg{name}{_PLACE}")
    def place(a: ArrayLike, axis: int | None, keepdims: bool) -> Tensor:
        x, dim = flat_or_along(a, axis)
        require(x.shape[dim] > 0, f"attempt to get arg{name} of an empty sequence", error=ValueError)
        found = aten[f"arg{name}"](converted(x, dtypes.UINT8) if x.dtype == BOOL else x, dim, bool(known(keepdims)))
        return aten.reshape(found, [1] * as_array(a).ndim) if axis is None and keepdims else found

    @reduction(f"{name}{_EXTREME}", f"a{name}{_EXTREME}")
    def extreme(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
        x, message = as_array(a), f"zero-size array to reduction operation {name}imum which has no identity"
        only_if(x.dtype.kind != "c", "an order of complex numbers")
        require(_count(x, axis) > 0, message, error=ValueError)
        return _reduce(f"a{name}", x, axis, keepdims)

    return extreme


max_, min_ = _declare_extreme("max"), _declare_extreme("min")


@reduction("ptp(a, axis=None, out=None, keepdims=False)")
def ptp(a: ArrayLike, axis: Axes, keepdims: bool) -> object:
    return apply("subtract", max_(a, axis, keepdims), min_(a, axis, keepdims))


def _declare_logical(name: str) -> Callable[..., Tensor]:
    @reduction(f"{name}(a, axis=None, out=None, keepdims=False, *, where=True)")
    def logical(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return _reduce(name, as_array(a, BOOL), axis, keepdims)

    return logical


any_, all_ = _declare_logical("any"), _declare_logical("all")


@reduction("count_nonzero(a, axis=None, *, keepdims=False)")
def count_nonzero(a: ArrayLike, axis: Axes, keepdims: bool) -> Tensor:
    only_if(axis is not None or isinstance(np.count_nonzero([]), np.generic), "a count that is Python's int")
    return sum_(converted(as_array(a), BOOL), axis, INT64, keepdims)


@reduction(f"mean{_MEAN}")
def mean(a: ArrayLike, axis: Axes = None, dtype: object = None, keepdims: bool = False) -> Tensor:
    x = _averaged(a, dtype)
    return aten.div(_reduce("sum", x, axis, keepdims), _count(x, axis))


def _declare_of_picked(name: str, reduce: Callable[[Tensor], Tensor]) -> None:
    @reduction(f"_{name}_of_picked(a, index)", kernel=lambda a, index: getattr(np, name)(a[index]))
    def of_picked(a: ArrayLike, mask: object) -> Tensor:
        if not (is_tensor(a) and is_tensor(mask) and mask.dtype == BOOL and mask.ndim == a.ndim > 0):
            return reduce(subscripts.getitem(a, mask))
        require_same_shape(mask.shape, a.shape, "a mask of shape {} does not match the sizes {}", error=IndexError)
        total = sum_(aten.where(mask, _summed(a, None) if reduce is sum_ else _averaged(a), 0))
        return total if reduce is sum_ else aten.div(total, converted(sum_(mask), total.dtype))


_declare_of_picked("sum", sum_)
_declare_of_picked("mean", mean)


@reduction("median(a, axis=None, out=None, *, keepdims=False)")
def median(a: ArrayLike, axis: int | None) -> Tensor:
    x, dim = flat_or_along(_averaged(a), axis)
    count = x.shape[dim]
    only_if(x.dtype.kind == "f" and not proved(count > _LONGEST_SORTED), "a long row, which NumPy only partitions")
    assume(count > 0, "a median has some elements")
    ordered = aten.sort(x, dim)[0]
    low, high, last = (aten.select(ordered, dim, at) for at in ((count - 1) // 2, count // 2, count - 1))
    is_odd = as_array(count % 2 == 1)
    return aten.where(aten.isnan(last), last, aten.where(is_odd, low, aten.div(aten.add(low, high), 2)))


@reduction(f"nanmean{_MEAN}")
def nanmean(a: ArrayLike, axis: Axes, keepdims: bool) -> Tensor:
    x = _averaged(a)
    return aten.div(sum_(_without_nans(x, 0), axis, None, keepdims), sum_(aten.eq(x, x), axis, x.dtype, keepdims))


def squared_magnitude(x: Tensor) -> Tensor:
    return aten.add(aten.square(aten.real(x)), aten.square(aten.imag(x))) if x.dtype.kind == "c" else aten.square(x)


@reduction(f"var{_SPREAD}")
def var(a: ArrayLike, axis: Axes, ddof: int, keepdims: bool) -> Tensor:
    x = _averaged(a)
    squares = squared_magnitude(aten.sub(x, mean(x, axis, None, True)))
    return aten.div(_reduce("sum", squares, axis, keepdims), greatest(_count(x, axis) - as_int(ddof), 0))


reduction(f"std{_SPREAD}")(lambda a, axis, ddof, keepdims: aten.sqrt(var(a, axis, ddof, keepdims)))


@reduction(
    "average(a, axis=None, weights=None, returned=False, *, keepdims=False) -> Any",
    result=lambda returned: TupleType((NDARRAY, NDARRAY)) if returned else NDARRAY,
)
def average(a: ArrayLike, axis: Axes, weights: ArrayLike, keepdims: bool) -> Tensor:
    if weights is None:
        return mean(a, axis, None, keepdims)
    x, w = _averaged(a), as_array(weights)
    only_if(x.shape == w.shape, "weights of another shape")
    dtype = np.result_type(x.dtype, w.dtype)
    total = sum_(w, axis, dtype, keepdims)
    require(aten.item(aten.all(aten.ne(total, 0))), "Weights sum to zero, can't be normalized", error=ZeroDivisionError)
    return aten.div(sum_(apply("multiply", x, w, dtype=dtype), axis, dtype, keepdims), total)


def _declare_scan(name: str) -> Callable[..., Tensor]:
    @function(f"{name}{_SCAN}")
    def scan(a: ArrayLike, axis: int | None, dtype: object = None) -> Tensor:
        x, dim = flat_or_along(_summed(a, dtype), axis)
        return aten[name](x, dim, dtype=x.dtype)

    return scan


def _running(name: str) -> Callable[..., Tensor]:
    def scan(a: ArrayLike, axis: int) -> Tensor:
        only_if(as_array(a).dtype.kind != "c", "an order of complex numbers")
        return (aten.cummax if name == "max" else aten.cummin)(*flat_or_along(a, axis))[0]

    return scan


cumsum, cumprod = _declare_scan("cumsum"), _declare_scan("cumprod")

BY_UFUNC: dict[str, Callable[..., Tensor]] = {"add": sum_, "multiply": prod, "maximum": max_, "minimum": min_}
BY_UFUNC |= {"logical_and": all_, "logical_or": any_}
SCANS_BY_UFUNC = {"add": cumsum, "multiply": cumprod, "maximum": _running("max"), "minimum": _running("min")}


@reduction("trace(a, offset=0, axis1=0, axis2=1, dtype=None, out=None)")
def trace(a: ArrayLike, offset: int, axis1: int, axis2: int, dtype: object) -> Tensor:
    x = as_array(a)
    return sum_(aten.diagonal(x, as_int(offset), *as_axes((axis1, axis2), x.ndim)), -1, dtype)


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return aten.slice(x, dim, 1), aten.slice(x, dim, 0, -1)


@function("diff(a, n=1, axis=-1, prepend=None, append=None)", does=Does.VIEW)
def diff(a: ArrayLike, n: int, axis: int) -> Tensor:
    x = as_array(a)
    only_if(0 <= as_int(n) <= 8, "a difference of high order")
    for _ in range(n):
        x = apply("not_equal" if x.dtype == BOOL else "subtract", *_neighbours(x, as_axis(axis, x.ndim)))
    return x


@reduction("trapezoid(y, x=None, dx=1.0, axis=-1)")
def trapezoid(y: ArrayLike, x: ArrayLike, dx: ArrayLike, axis: int) -> Tensor:
    heights = as_array(y)
    only_if(x is None or as_array(x).ndim == heights.ndim, "points of another rank")
    widths, sides = dx if x is None else diff(x, 1, axis), _neighbours(heights, as_axis(axis, heights.ndim))
    return sum_(apply("divide", apply("multiply", widths, apply("add", *sides)), 2.0), axis)


@reduction("cov(m, y=None, rowvar=True, bias=False, ddof=None, fweights=None, aweights=None, *, dtype=None)")
def cov(m: ArrayLike, rowvar: bool, bias: bool, ddof: int | None) -> Tensor:
    x = as_array(m)
    only_if(x.ndim == 2 and x.dtype.kind != "c" and x.shape[0] > 1 and x.shape[1] > 1, "data that are no real matrix")
    x = converted(x if known(rowvar) else aten.t(x), FLOAT64)
    centred, lost = aten.sub(x, mean(x, 1, None, True)), int(not known(bias)) if ddof is None else as_int(ddof)
    return aten.div(aten.matmul(centred, aten.t(centred)), greatest(x.shape[1] - lost, 0))


@reduction("corrcoef(x, y=None, rowvar=True, *, dtype=None)")
def corrcoef(x: ArrayLike, rowvar: bool) -> Tensor:
    covariances = cov(x, rowvar, False, None)
    deviations = aten.sqrt(aten.diagonal(covariances))
    return aten.clamp(aten.div(aten.div(covariances, aten.unsqueeze(deviations, 1)), deviations), -1, 1)


_QUANTILE = "(a, q, axis=None, out=None, *, method='linear', keepdims=False, weights=None)"
left_to_numpy(
    *(f"nan{name}{_EXTREME}" for name in ("max", "min")),
    *(f"nanarg{name}{_PLACE}" for name in ("max", "min")),
    *(f"nan{name}{_SPREAD}" for name in ("var", "std")),
    *(f"nancum{name}{_SCAN}" for name in ("sum", "prod")),
    *(f"cumulative_{name}(x, *, axis=None, dtype=None, out=None, include_initial=False)" for name in ("sum", "prod")),
    *(f"{name}{_QUANTILE}" for name in ("quantile", "percentile", "nanquantile", "nanpercentile")),
    "nanmedian(a, axis=None, out=None, *, keepdims=False)",
    "ediff1d(ary, to_end=None, to_begin=None)",
)
left_to_numpy(
    "gradient(starred, *, axis=None, edge_order=1) -> Union(ndarray, (ndarray, ...))",
    kernel=lambda values, axis, edge_order: np.gradient(*values, axis=axis, edge_order=edge_order),
)
