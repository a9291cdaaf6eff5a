"""Sums and extremes of arrays along any axes, accurate and quick where NumPy's own are not."""

import math

import numpy as np

from opscript.types import Array, dtypes
from opscript.types.dtypes import DType

_RUN = 128  # the most terms that are added one after another
_FEW = 2048  # up to this many elements, the cost of a call outweighs that of the work
_SHORT_ROW = 16
_LONG_ROW = 2048  # einsum keeps 16 running sums, so up to here no run is too long


def add_up(x: Array, axes: tuple[int, ...], keepdims: bool, dtype: DType) -> Array:
    """The sum in `dtype`, or in float32 if that is wider, with an error that grows as the logarithm of the count."""
    wide = dtypes.for_arithmetic(dtype)
    if x.size <= _RUN:
        return np.asarray(np.add.reduce(x, axes, wide, keepdims=keepdims))  # type: ignore[call-overload]
    if x.dtype == dtypes.BOOL and wide == dtypes.INT64 and len(axes) == x.ndim:
        return np.full((1,) * x.ndim * keepdims, np.count_nonzero(x), wide)
    return reduce(np.add, x.astype(wide, copy=False), axes, keepdims)


def reduce(function: np.ufunc, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """`function.reduce` in the dtype of `x`, for a function whose operands may be taken in any order."""
    if x.size <= (_RUN if function is np.add else _FEW):
        return np.asarray(function.reduce(x, axes, x.dtype, keepdims=keepdims))
    if axes[0] == x.ndim - len(axes) and x.flags.c_contiguous:
        found = _reduce_rows(function, x.reshape(-1, math.prod(x.shape[axes[0] :])))
        return found.reshape(x.shape[: axes[0]] + (1,) * len(axes) * keepdims)
    for axis in sorted(axes, key=lambda axis: -abs(x.strides[axis])):
        x = _reduce_in_runs(function, x, axis)
    return x if keepdims else x.squeeze(axes)


def _reduce_rows(function: np.ufunc, rows: Array) -> Array:
    """NumPy's `reduce` pays dearly for each row, so it is left with the long ones."""
    length = rows.shape[1]
    found: Array
    if function is np.add and rows.dtype.kind == "f" and length >= _LONG_ROW * _SHORT_ROW:
        whole = length - length % _LONG_ROW  # einsum is four times faster than a pairwise sum
        found = np.einsum("ijk->ij", rows[:, :whole].reshape(len(rows), -1, _LONG_ROW)).sum(1) + rows[:, whole:].sum(1)
    elif rows.size <= _FEW or length > _LONG_ROW:
        found = function.reduce(rows, 1, rows.dtype)
    elif length <= _SHORT_ROW and (function is not np.add or length < 8):
        found = function.reduce(np.ascontiguousarray(rows.T), 0, rows.dtype)
    elif function is np.add and rows.dtype.kind == "f":
        found = np.einsum("ij->i", rows)
    else:
        found = function.reduceat(rows.ravel(), np.arange(0, rows.size, length), 0, rows.dtype)
    return found


def _reduce_in_runs(function: np.ufunc, x: Array, axis: int) -> Array:
    """NumPy adds pairwise only along the axis that is adjacent in memory. Along any other, fold it in layers."""
    before = (slice(None),) * axis
    while x.shape[axis] > _RUN and x.strides[axis] != x.itemsize:
        runs, rest = divmod(x.shape[axis], _RUN)
        layers = x[(*before, slice(rest, None))].reshape(*x.shape[:axis], _RUN, runs, *x.shape[axis + 1 :])
        folded = function.reduce(layers, axis, x.dtype)
        if rest:
            first = folded[(*before, slice(1))]
            function(first, function.reduce(x[(*before, slice(rest))], axis, x.dtype, keepdims=True), out=first)
        x = folded
    found: Array = function.reduce(x, axis, x.dtype, keepdims=True)
    return found
