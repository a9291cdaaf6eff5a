"""Sums and extremes of arrays along any axes, accurate and quick where NumPy's own are not."""

import math

import numpy as np

from opscript.types import Array, dtypes
from opscript.types.dtypes import DType

_RUN = 128  # the most terms that are added one after another
_SHORT_ROW = 16  # NumPy pays for each row, so short rows are better reduced a column at a time
_MANY = 2048


def add_up(x: Array, axes: tuple[int, ...], keepdims: bool, dtype: DType) -> Array:
    """The sum in `dtype`, with an error that grows as the logarithm of the count."""
    wide = dtypes.for_arithmetic(dtype)
    if x.size <= _RUN or not dtypes.is_inexact(wide):
        return np.asarray(np.add.reduce(x, axes, wide, None, keepdims))
    total = x.astype(wide, copy=False)
    if _are_innermost(total, axes):
        return reduce(np.add, total, axes, keepdims)
    for axis in sorted(axes, key=lambda axis: -abs(x.strides[axis])):
        total = _add_in_runs(total, axis)
    return total if keepdims else total.squeeze(axes)


def _are_innermost(x: Array, axes: tuple[int, ...]) -> bool:
    return axes[0] == x.ndim - len(axes) and x.flags.c_contiguous


def _add_in_runs(x: Array, axis: int) -> Array:
    """NumPy adds pairwise only along the axis that is adjacent in memory."""
    before = (slice(None),) * axis
    while x.shape[axis] > _RUN and x.strides[axis] != x.itemsize:
        runs, rest = divmod(x.shape[axis], _RUN)
        split = x[(*before, slice(rest, None))].reshape(*x.shape[:axis], _RUN, runs, *x.shape[axis + 1 :])
        partial = np.add.reduce(split, axis)
        if rest:
            partial[(*before, slice(1))] += np.add.reduce(x[(*before, slice(rest))], axis, keepdims=True)
        x = partial
    return reduce(np.add, x, (axis,), True)


def reduce(function: np.ufunc, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """`function.reduce` in the dtype of `x`."""
    if x.size > _MANY and _are_innermost(x, axes) and (length := math.prod(x.shape[axes[0] :])) <= _SHORT_ROW:
        columns = np.ascontiguousarray(x.reshape(-1, length).T)
        result: Array = function.reduce(columns, 0, x.dtype).reshape(x.shape[: axes[0]] + (1,) * len(axes) * keepdims)
        return result
    return np.asarray(function.reduce(x, axes, x.dtype, None, keepdims))
