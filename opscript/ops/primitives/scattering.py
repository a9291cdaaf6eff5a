"""Writing to the elements that indices choose, in place or to a copy."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.ops.core.checks import decompose_only_if
from opscript.ops.core.declare import OUT, composite, kernel
from opscript.ops.core.layouts import CONTIGUOUS, LIKE_INPUT, Layout
from opscript.ops.core.memory import ALL, assign, copy_of, require_writable
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import (
    fitted,
    limits,
    require_broadcasts,
    require_fits,
    require_same_shape,
    same_dtype,
)
from opscript.ops.core.shapes import with_size, wrap_dim
from opscript.ops.core.staged import is_tensor, proved, require
from opscript.ops.primitives import gathering
from opscript.ops.primitives.gathering import along, check_along, require_in_range, require_integers
from opscript.types import Array, dtypes
from opscript.types.dtypes import BOOL, INT64, DType

Write = Callable[..., None]

_REDUCTIONS: dict[str, np.ufunc] = {
    **dict.fromkeys(("sum", "mean", "add"), np.add),
    **dict.fromkeys(("prod", "multiply"), np.multiply),
    "amax": np.maximum,
    "amin": np.minimum,
}
_WORTH_FLATTENING = 200  # elements


def updating(
    *schemas: str,
    check: Callable[..., object],
    checks_itself: bool = False,
    staged: Write | None = None,
    traits: Trait = Trait.NONE,
    layout: Layout = CONTIGUOUS,
) -> Callable[[Write], Write]:
    """Declare a write twice: as `name_`, and as `name`, which writes to a copy. `staged` is its decomposition.

    The derived in-place variant would copy the whole tensor twice, however little is written.
    """

    def shape(x: Tensor, *arguments: object) -> Sequence[int]:
        check(x, *arguments)
        return list(x.shape)

    def declare(write: Write) -> Write:
        def in_place(x: Array, *arguments: object) -> Array:
            if not checks_itself:
                check(x, *arguments)
            require_writable(x)
            write(x, *arguments)
            return x

        def on_copy(x: Array, *arguments: object) -> Array:
            return in_place(x.copy() if layout is CONTIGUOUS else copy_of(x, x.dtype), *arguments)

        def decomposed(x: Tensor, *arguments: object) -> Tensor:
            assert staged is not None
            check(x, *arguments)
            decompose_only_if(x.ndim > 0, "a tensor of rank 0")
            staged(x, *arguments)
            return x

        def add(text: str, run: Any, body: Any, **how: Any) -> None:
            run.__module__ = body.__module__ = write.__module__
            if staged:
                composite(text, fast=run, shape=same_dtype(shape), traits=traits, **how)(body)
            else:
                kernel(text, shape=same_dtype(shape), traits=traits, **how)(run)

        for text in schemas:
            add(text, on_copy, lambda x, *rest: decomposed(aten.clone(x), *rest), variants=OUT, layout=layout)
            add(re.sub(r"([\w:]+)(\S*)\(Tensor ", r"\1_\2(Tensor(a!) ", text, count=1) + "(a!)", in_place, decomposed)
        return write

    return declare


def _accumulate(ufunc: np.ufunc, x: Array, where: tuple[Any, ...], values: Array) -> None:
    """`ufunc.at` is thirty times faster on one dimension, which pays for finding the flat positions."""
    if x.flags.c_contiguous and np.size(values) > max(_WORTH_FLATTENING, x.size // 16):
        is_flat = x.ndim == len(where) == 1 and where[0] is not ALL and where[0].dtype != BOOL
        positions = where[0] if is_flat else np.arange(x.size).reshape(x.shape)[where]
        ufunc.at(x.reshape(-1), positions.ravel(), np.broadcast_to(values, positions.shape).ravel())
    else:
        ufunc.at(x, where, values)


def _identity(ufunc: np.ufunc, dtype: DType) -> object:
    if ufunc.identity is not None:
        return ufunc.identity
    if dtype == BOOL:
        return ufunc is np.minimum
    low, high = (-math.inf, math.inf) if dtypes.is_inexact(dtype) else (limits(dtype).min, limits(dtype).max)
    return low if ufunc is np.maximum else high


def reduce_into(x: Array, where: tuple[Any, ...], values: Array, reduce: str | None, include_self: bool) -> None:
    if reduce is None:
        assign(x, where, values)
        return
    ufunc = _REDUCTIONS[reduce]
    if not include_self:
        x[where] = _identity(ufunc, x.dtype)
    _accumulate(ufunc, x, where, values)
    if reduce == "mean":
        counts = np.full(x.shape, int(include_self))
        _accumulate(np.add, counts, where, np.ones(np.shape(values), INT64))
        x[...] = (np.divide if dtypes.is_inexact(x.dtype) else np.floor_divide)(x, np.maximum(counts, 1))


def require_dtype_of(source: Tensor, x: Tensor) -> None:
    require(source.dtype == x.dtype, "a source of dtype {} cannot go into a tensor of dtype {}", source.dtype, x.dtype)


def check_index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *_: object) -> None:
    shape = gathering.indexed_shape(x, indices)
    if all(size is not None for size in shape):
        require_broadcasts(values.shape[max(values.ndim - len(shape), 0) :], shape)


@updating(
    "aten::index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
    check=check_index_put,
    layout=LIKE_INPUT,
    checks_itself=True,
    traits=Trait.PRIMITIVE,
)
def index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool, *_: object) -> None:
    where = gathering.numpy_index(indices)
    if values.dtype != x.dtype:
        masks = [item.dtype == BOOL for item in where if item is not ALL]
        if masks != [True] or values.size != 1 or accumulate:  # which is a masked_fill, and so may cast
            require_dtype_of(values, x)
        values = copy_of(values, x.dtype)
    reduce_into(x, where, values, "sum" if accumulate else None, True)


def check_scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, *_: object) -> None:
    check_along(x, dim, index)
    if not is_tensor(source):
        require_fits(source, x.dtype)
        return
    require_dtype_of(source, x)
    if not proved(index.size == 0):
        have, room = index.shape or (1,), source.shape or (1,)
        message = "an index of shape {} does not fit a source of shape {}"
        require(len(have) == len(room), message, have, room)
        for size, most in zip(have, room):
            require((size <= most) | (index.size == 0), message, have, room)


@updating(
    "aten::scatter.src(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
    "aten::scatter.value(Tensor self, int dim, Tensor index, Scalar value) -> Tensor",
    check=check_scatter,
    traits=Trait.PRIMITIVE | Trait.SAME_BITS,
)
def scatter(
    x: Array, dim: int, index: Array, source: Array | float, reduce: str | None = None, include_self: bool = True
) -> None:
    if not index.size:
        return
    x, index = (x if x.ndim else x[None]), (index if index.ndim else index[None])
    if not is_tensor(source):
        source = np.full((), fitted(source, x.dtype), x.dtype)
    elif source.shape != index.shape:
        source = np.atleast_1d(source)[tuple(map(slice, index.shape))]
    reduce_into(*along(x, dim % x.ndim, index), source, reduce, include_self)


@updating(
    "aten::scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
    check=check_scatter,
    traits=Trait.PRIMITIVE | Trait.MULTI_PASS,
)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> None:
    scatter(x, dim, index, source, "sum")


def check_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, *_: object) -> None:
    dim = wrap_dim(dim, x.ndim)
    require(index.ndim <= 1, "the index must have rank 0 or 1, not {}", index.ndim, error=IndexError)
    require_integers(index)
    require_dtype_of(source, x)
    wanted = with_size(x.shape or (1,), dim, index.size)
    require_same_shape(source.shape or (1,), wanted, "a source of shape {} cannot fill slices of shape {}")


def slices_along(x: Array, dim: int, index: Array, *, from_end: bool = False) -> tuple[Array, tuple[Any, ...]]:
    """`x` with a dimension at least, and the NumPy index of its slices along `dim`."""
    x = x if x.ndim else x[None]
    require_in_range(index, x.shape[dim], IndexError, -x.shape[dim] if from_end else 0)
    return x, (ALL,) * (dim % x.ndim) + (index.reshape(-1),)


@updating(
    "aten::index_copy(Tensor self, int dim, Tensor index, Tensor source) -> Tensor",
    check=check_slices,
    traits=Trait.PRIMITIVE,
)
def index_copy(
    x: Array, dim: int, index: Array, source: Array, reduce: str | None = None, include_self: bool = True
) -> None:
    reduce_into(*slices_along(x, dim, index), source, reduce, include_self)


@updating(
    "aten::index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor",
    check=check_slices,
    traits=Trait.PRIMITIVE,
)
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: int) -> None:
    if alpha != 1:
        source = source * np.full((), fitted(alpha, x.dtype), x.dtype)
    index_copy(x, dim, index, source, "sum")
