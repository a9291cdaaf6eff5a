"""The ufuncs. Their methods take the ufunc's name first, as in `ufunc_outer("add", a, b)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.builtin.numpy import products, reductions, subscripts
from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._loops import LOOPS, apply
from opscript.ops.builtin.numpy._operands import ArrayLike, Axes, as_array, as_target, converted, only_if
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.ops.core.staged import is_tensor
from opscript.types import dtypes

UFUNCS = {each.__name__: each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}

assert products  # it declares the ufuncs that are not elementwise


def _declare(name: str, ufunc: np.ufunc) -> None:
    def call(*operands: ArrayLike, out: object, where: object, dtype: object) -> object:
        result = apply(name, *operands, dtype=dtype)
        if out is None:
            only_if(where is True, "a mask with nowhere to write")
            return result
        target = as_target(out)
        only_if(np.can_cast(result.dtype, target.dtype, "same_kind"), "a result that cannot be cast")
        return subscripts.copy_where(target, result, where)

    results = "ndarray" if ufunc.nout == 1 else "(ndarray, ndarray)"
    options = "out=None, *, where=True, casting='same_kind', order='K', dtype=None"
    signature = f"{name}({'x' if ufunc.nin == 1 else 'x1, x2'}, {options}) -> {results}"
    if name in LOOPS:
        function(signature, does=Does.SCALARS)(call)
    else:
        left_to_numpy(signature)


for _name, _ufunc in UFUNCS.items():
    _declare(_name, _ufunc)


def _method(method: str, *options: str) -> Callable[..., object]:
    """A kernel, whose last arguments are these options. None stands for one that is left out, but for `axis`."""

    def kernel(ufunc: str, *values: object) -> object:
        split = len(values) - len(options)
        given = {name: value for name, value in zip(options, values[split:]) if value is not None or name == "axis"}
        return getattr(UFUNCS[ufunc], method)(*values[:split], **given)

    return kernel


@function(
    "ufunc.reduce(str ufunc, array, axis=0, dtype=None, out=None, keepdims=False, initial=None, where=True)",
    does=Does.SCALARS,
    kernel=_method("reduce", "axis", "dtype", "out", "keepdims", "initial", "where"),
)
def reduce(ufunc: str, array: ArrayLike, axis: Axes, keepdims: bool) -> Tensor:
    only_if(known(ufunc) in reductions.BY_UFUNC, f"a reduction by np.{ufunc}")
    return reductions.BY_UFUNC[ufunc](array, axis=axis, keepdims=keepdims)


@function(
    "ufunc.accumulate(str ufunc, array, axis=0, dtype=None, out=None)",
    kernel=_method("accumulate", "axis", "dtype", "out"),
)
def accumulate(ufunc: str, array: ArrayLike, axis: int) -> Tensor:
    only_if(known(ufunc) in reductions.SCANS_BY_UFUNC and axis is not None, f"a scan by np.{ufunc}")
    return reductions.SCANS_BY_UFUNC[ufunc](array, axis)


@function(
    "ufunc.outer(str ufunc, A, B, *, out=None, dtype=None)", does=Does.SCALARS, kernel=_method("outer", "out", "dtype")
)
def outer(ufunc: str, a: ArrayLike, b: ArrayLike, dtype: object) -> object:
    x, y = as_array(a), as_array(b)
    return apply(known(ufunc), aten.reshape(x, [*x.shape, *[1] * y.ndim]), y, dtype=dtype)


def _at(a: Any, ufunc: str, indices: Any, b: Any) -> None:
    UFUNCS[ufunc].at(a, indices, *([] if b is None else [b]))


@function("ufunc.at(a, str ufunc, indices, b=None) -> ()", does=Does.WRITE, kernel=_at)
def at(a: ArrayLike, ufunc: str, indices: object, b: ArrayLike) -> None:
    target, source = as_target(a), as_array(b)
    only_if(known(ufunc) == "add" and target.dtype != dtypes.BOOL, f"an update by np.{ufunc}")
    is_exact = np.result_type(target.dtype, source.dtype) == target.dtype
    only_if(is_exact or {target.dtype.kind, source.dtype.kind} == {"i"}, "a sum in a wider dtype")
    view, picked = subscripts.locate(target, indices)
    only_if(any(map(is_tensor, picked)), "an index with no array in it")
    aten.index_put_(view, picked, converted(source, target.dtype), True)


left_to_numpy(
    "ufunc.reduceat(str ufunc, array, indices, axis=0, dtype=None, out=None)",
    kernel=_method("reduceat", "axis", "dtype", "out"),
)
