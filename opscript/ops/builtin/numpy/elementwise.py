"""Elementwise functions that are no ufuncs, and comparisons of whole arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._loops import apply
from opscript.ops.builtin.numpy._operands import (
    ArrayLike,
    as_array,
    as_int,
    common_dtype,
    converted,
    fresh,
    is_int,
    is_number,
    is_sequence,
    only_if,
)
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.ops.core.staged import greatest, least
from opscript.types import dtypes
from opscript.types.dtypes import BOOL


def _unchecked(value: ArrayLike, dtype: dtypes.DType) -> Tensor:
    """Here NumPy wraps a Python int that is out of range."""
    return converted(as_array(value), dtype) if is_int(value) and dtype.kind in "iu" else as_array(value, dtype)


@function("where:choose(condition, x, y)")
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Tensor:
    dtype = common_dtype(x, y)
    return aten.where(converted(as_array(condition), BOOL), _unchecked(x, dtype), _unchecked(y, dtype))


function("_where_or_scalar(condition, x, y)", does=Does.SCALARS, kernel=lambda *operands: np.where(*operands)[()])(
    where
)


@function("where(condition) -> ((ndarray, ...))", "nonzero(a) -> ((ndarray, ...))")
def nonzero(a: ArrayLike) -> tuple[Tensor, ...]:
    x = as_array(a)
    only_if(x.ndim, "a scalar")
    places = aten.nonzero(x)
    return tuple(aten.select(places, 1, dim) for dim in range(x.ndim))


function("flatnonzero(a)")(lambda a: nonzero(aten.reshape(as_array(a), [as_array(a).size]))[0])
function("argwhere(a)")(lambda a: aten.stack(list(nonzero(a)), 1))


@function("select(condlist, choicelist, default=0)")
def select(conditions: Sequence[ArrayLike], choices: Sequence[ArrayLike], default: ArrayLike) -> Tensor:
    only_if(is_sequence(conditions) and is_sequence(choices) and len(conditions) == len(choices) > 0, "unlike lists")
    only_if(all(as_array(each).dtype == BOOL for each in conditions), "conditions that are not of bools")
    dtype = common_dtype(*choices, default)
    found = _unchecked(default, dtype)
    for condition, choice in zip(conditions[::-1], choices[::-1]):
        found = where(condition, _unchecked(choice, dtype), found)
    return found


def _clip(a: Any, a_min: Any, a_max: Any, out: Any, low: Any, high: Any) -> object:
    return np.clip(a, low if a_min is None else a_min, high if a_max is None else a_max, out)


@function("clip(a, a_min=None, a_max=None, out=None, *, min=None, max=None)", does=Does.SCALARS, kernel=_clip)
def clip(a: ArrayLike, a_min: object, a_max: object, min: object, max: object) -> Tensor:
    x, low, high = as_array(a), min if a_min is None else a_min, max if a_max is None else a_max
    if x.dtype.kind in "iu" and x.dtype.itemsize < 8:  # a Python int beyond the dtype's range limits nothing
        low = greatest(as_int(low), np.iinfo(x.dtype).min) if is_number(low) and is_int(low) else low
        high = least(as_int(high), np.iinfo(x.dtype).max) if is_number(high) and is_int(high) else high
    dtype = common_dtype(x, *(bound for bound in (low, high) if bound is not None))
    only_if(dtype.kind not in "bc" and dtype.name != "uint64", f"bounds for {dtype}")
    x = converted(x, dtype)
    x = x if low is None else aten.maximum(x, as_array(low, dtype))
    return fresh(x if high is None else aten.minimum(x, as_array(high, dtype)), a)


@function("round(a, decimals=0, out=None)", "around(a, decimals=0, out=None)", does=Does.SCALARS | Does.VIEW)
def round_(a: ArrayLike, decimals: int) -> Tensor:
    x, places = as_array(a), int(as_int(decimals))
    only_if(x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and abs(places) < 23, "numbers that are no floats")
    return aten.round(x, decimals=places)


@function("nan_to_num(x, *, nan=0.0, posinf=None, neginf=None)", does=Does.SCALARS)
def nan_to_num(a: ArrayLike, nan: ArrayLike, posinf: ArrayLike, neginf: ArrayLike) -> Tensor:
    x = found = as_array(a)
    only_if(x.dtype.kind == "f", "numbers that are no floats")
    largest = float(np.finfo(x.dtype).max)
    for mask, value in (
        (aten.isnan(x), nan),
        (aten.eq(x, math.inf), largest if posinf is None else posinf),
        (aten.eq(x, -math.inf), -largest if neginf is None else neginf),
    ):
        found = aten.where(mask, as_array(value, x.dtype), found)
    return found


left_to_numpy("nan_to_num:in_place(x, copy=True, nan=0.0, posinf=None, neginf=None)", does=Does.WRITE | Does.VIEW)


@function("angle(z, deg=False)", does=Does.SCALARS)
def angle(z: ArrayLike) -> object:
    x = as_array(z)
    return apply("arctan2", aten.imag(x), aten.real(x)) if x.dtype.kind == "c" else apply("arctan2", 0, x)


@function("isclose(a, b, rtol=1e-05, atol=1e-08, equal_nan=False)", does=Does.SCALARS)
def isclose(a: ArrayLike, b: ArrayLike, rtol: ArrayLike, atol: ArrayLike, equal_nan: bool) -> Tensor:
    b = b if is_number(b) else as_array(b, common_dtype(b, 1.0))
    only_if(not is_number(a) and is_number(rtol) and is_number(atol), "a number to compare, or an array of tolerances")
    size = abs(b) if is_number(b) else apply("absolute", b)
    room = atol + rtol * size if is_number(size) else apply("add", atol, apply("multiply", rtol, size))  # type: ignore[operator]
    gap = apply("absolute", apply("subtract", a, b * 1.0 if is_number(b) else b))
    close = aten.logical_or(
        aten.logical_and(apply("less_equal", gap, room), apply("isfinite", b)), apply("equal", a, b)
    )
    return aten.logical_or(close, aten.logical_and(apply("isnan", a), apply("isnan", b))) if known(equal_nan) else close


@function("allclose(a, b, rtol=1e-05, atol=1e-08, equal_nan=False) -> bool")
def allclose(a: ArrayLike, b: ArrayLike, rtol: ArrayLike, atol: ArrayLike, equal_nan: bool) -> object:
    return aten.item(aten.all(isclose(a, b, rtol, atol, equal_nan)))


@function("array_equal(a1, a2, equal_nan=False) -> bool")
def array_equal(a: ArrayLike, b: ArrayLike) -> object:
    x, y = as_array(a), as_array(b)
    return x.shape == y.shape and aten.item(aten.all(apply("equal", x, y)))


@function("polyval(p, x)", does=Does.SCALARS)
def polyval(p: ArrayLike, x: ArrayLike) -> Tensor:
    coefficients, points = as_array(p), as_array(x)
    only_if(coefficients.ndim == 1 and 0 < coefficients.size <= 16, "a polynomial of high degree")
    total = aten.zeros_like(points)
    for index in range(coefficients.size):
        total = apply("add", apply("multiply", total, points), aten.select(coefficients, 0, index))
    return total


left_to_numpy(
    *(f"{name}(x)" for name in ("fix", "sinc", "i0", "isposinf", "isneginf", "iscomplex", "isreal")),
    "interp(x, xp, fp, left=None, right=None, period=None)",
    "unwrap(p, discont=None, axis=-1, *, period=6.283185307179586)",
    "array_equiv(a1, a2) -> bool",
    "shares_memory(a, b) -> bool",
    "may_share_memory(a, b) -> bool",
    "polyfit(x, y, deg, rcond=None, *, w=None)",
    *(f"poly{name}(a1, a2)" for name in ("add", "sub", "mul")),
    "polyder(p, m=1)",
    "polyint(p, m=1, k=None)",
    "poly(seq_of_zeros)",
    "roots(p)",
)
left_to_numpy("real_if_close(a, tol=100)", does=Does.VIEW)
