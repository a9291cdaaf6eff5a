"""Views and rearrangements of one array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._operands import (
    ArrayLike,
    Axes,
    as_array,
    as_axes,
    as_axis,
    as_int,
    as_ints,
    flat_or_along,
    fresh,
    is_int,
    only_if,
)
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.ops.core.staged import Undecided, assume, greatest, require

view = functools.partial(function, does=Does.VIEW)


def _transposed(x: Tensor) -> Tensor:
    return aten.permute(x, list(range(x.ndim))[::-1])


def _size_or_free(size: int) -> int:
    """NumPy works out any negative size. One that is computed at run time is taken not to be."""
    try:
        return -1 if size < 0 else size
    except Undecided:
        assume(size >= 0, "a size that is computed at run time is not negative")
        return greatest(size, 0)


@view("reshape(a, shape, order='C', *, copy=None)")
def reshape(a: ArrayLike, shape: object, order: str = "C") -> Tensor:
    only_if(known(order) in ("C", "F"), f"the order {order!r}")
    x, sizes = as_array(a), [_size_or_free(size) for size in as_ints(shape)]
    return aten.reshape(x, sizes) if order == "C" else _transposed(aten.reshape(_transposed(x), sizes[::-1]))


@view("ndarray.set_shape(a, shape)", kernel=lambda a, shape: _reshaped_in_place(a, shape))
def set_shape(a: ArrayLike, shape: object) -> Tensor:
    """What `a.shape = shape` makes of an array, as a view."""
    return aten.view(as_array(a), as_ints(shape))


def _reshaped_in_place(a: Any, shape: Any) -> object:
    if not np.shares_memory(reshaped := a.reshape(shape), a) and a.size:
        raise AttributeError("Incompatible shape for in-place modification. Use `.reshape()` to make a copy.")
    return reshaped


@view("ravel(a, order='C')")
def ravel(a: ArrayLike, order: str) -> Tensor:
    only_if(known(order) in ("C", "F"), f"the order {order!r}")
    x = as_array(a)
    return aten.reshape(aten.contiguous(x if order == "C" else _transposed(x)), [x.size])


@function("ndarray.flatten(a, order='C')")
def flatten(a: ArrayLike, order: str) -> Tensor:
    return aten.clone(reshape(a, [as_array(a).size], order))


@view("transpose(a, axes=None)", "permute_dims(a, axes=None)")
def transpose(a: ArrayLike, axes: Axes) -> Tensor:
    x = as_array(a)
    return _transposed(x) if axes is None else aten.permute(x, as_axes(axes, x.ndim))


@view("swapaxes(a, axis1, axis2)")
def swapaxes(a: ArrayLike, first: int, second: int) -> Tensor:
    x = as_array(a)
    return aten.transpose(x, as_axis(first, x.ndim), as_axis(second, x.ndim))


@view("moveaxis(a, source, destination)")
def moveaxis(a: ArrayLike, source: Axes, destination: Axes) -> Tensor:
    x = as_array(a)
    return aten.movedim(x, as_axes(as_ints(source), x.ndim), as_axes(as_ints(destination), x.ndim))


@view("expand_dims(a, axis)")
def expand_dims(a: ArrayLike, axis: Axes) -> Tensor:
    x, places = as_array(a), as_ints(axis)
    return functools.reduce(aten.unsqueeze, sorted(as_axes(places, x.ndim + len(places))), x)


@view("squeeze(a, axis=None)")
def squeeze(a: ArrayLike, axis: Axes) -> Tensor:
    x = as_array(a)
    dims = [dim for dim in as_axes(axis, x.ndim) if axis is not None or x.shape[dim] == 1]
    for dim in dims:
        require(x.shape[dim] == 1, "cannot select an axis to squeeze out which has size not equal to one")
    return aten.reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dims])


def at_least(a: ArrayLike, rank: int) -> Tensor:
    x = as_array(a)
    while x.ndim < rank:
        x = aten.unsqueeze(x, 2 if x.ndim == 2 else 0)
    return x


for _rank in (1, 2, 3):
    view(f"atleast_{_rank}d(ary)")(functools.partial(lambda rank, ary: at_least(ary, rank), _rank))


@view("broadcast_to(array, shape)")
def broadcast_to(array: ArrayLike, shape: object) -> Tensor:
    sizes = as_ints(shape)
    only_if(all(size >= 0 for size in sizes), "a negative size")
    return aten.expand(as_array(array), sizes)


@view("flip(m, axis=None)")
def flip(m: ArrayLike, axis: Axes) -> Tensor:
    x = as_array(m)
    return aten._reversed(x, as_axes(axis, x.ndim))


view("flipud(m)")(lambda m: flip(m, 0))
view("fliplr(m)")(lambda m: flip(m, 1))


@view("rot90(m, k=1, axes=None)")
def rot90(m: ArrayLike, k: int) -> Tensor:
    x = swapaxes(swapaxes(m, 0, 1), 0, 1)
    for _ in range(int(as_int(k) % 4)):
        x = swapaxes(flip(x, 1), 0, 1)
    return x


@view("diagonal(a, offset=0, axis1=0, axis2=1)")
def diagonal(a: ArrayLike, offset: int, axis1: int, axis2: int) -> Tensor:
    x = as_array(a)
    return aten.diagonal(x, as_int(offset), *as_axes((axis1, axis2), x.ndim))


@view("diag(v, k=0)")
def diag(v: ArrayLike, k: int) -> Tensor:
    x = as_array(v)
    only_if(x.ndim in (1, 2), "an array that is no vector or matrix")
    return aten.diag_embed(x, as_int(k)) if x.ndim == 1 else aten.diagonal(x, as_int(k))


def _triangle(name: str) -> Callable[..., Tensor]:
    def body(m: ArrayLike, k: int) -> Tensor:
        only_if(as_array(m).ndim > 1, "an array that holds no matrices")
        return aten[name](as_array(m), as_int(k))

    return body


function("triu(m, k=0)")(_triangle("triu"))
function("tril(m, k=0)")(_triangle("tril"))


@view("lib.stride_tricks.sliding_window_view(x, window_shape, axis=None, *, writeable=False)")
def sliding_window_view(a: ArrayLike, window_shape: object, axis: Axes) -> Tensor:
    x, lengths = as_array(a), as_ints(window_shape)
    dims = as_axes(axis, x.ndim)
    only_if(len(dims) == len(lengths), "a window of another rank")
    for dim, length in zip(dims, lengths):
        x = aten.unfold(x, dim, length, 1)
    return x


@function("roll(a, shift, axis=None)")
def roll(a: ArrayLike, shift: object, axis: Axes) -> Tensor:
    x, shifts = as_array(a), as_ints(shift)
    if axis is None:
        return aten.reshape(roll(aten.reshape(x, [x.size]), sum(shifts), 0), x.shape)
    dims = as_axes(axis, x.ndim)
    only_if(dims and len(shifts) in (1, len(dims)), "shifts that do not pair up with the axes")
    return aten.roll(x, shifts * (len(dims) // len(shifts)), dims)


@function("tile(A, reps)")
def tile(a: ArrayLike, reps: object) -> Tensor:
    only_if(all(count >= 0 for count in as_ints(reps)), "a negative count")
    return fresh(aten.tile(as_array(a), as_ints(reps)), a)


@function("repeat(a, repeats, axis=None)")
def repeat(a: ArrayLike, repeats: object, axis: int | None) -> Tensor:
    only_if(is_int(repeats), "a count for each element")
    (x, dim), count = flat_or_along(a, axis), as_int(repeats)
    require((count >= 0) | (x.shape[dim] == 0), "negative dimensions are not allowed", error=ValueError)
    count = greatest(count, 0)
    before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    spread = aten.expand(aten.unsqueeze(x, dim + 1), [*before, size, count, *after])
    return aten.reshape(aten.clone(spread, memory_format="contiguous_format"), [*before, size * count, *after])


def _broadcast_arrays(arrays: Sequence[Any]) -> object:
    return np.broadcast_arrays(*arrays)


left_to_numpy("broadcast_arrays(starred) -> ((ndarray, ...))", does=Does.SHARE, kernel=_broadcast_arrays)
left_to_numpy("broadcast_shapes(starred) -> ((int, ...))", kernel=lambda shapes: np.broadcast_shapes(*shapes))
left_to_numpy("rollaxis(a, axis, start=0)", "trim_zeros(filt, trim='fb')", does=Does.VIEW)
left_to_numpy("linalg.diagonal(x, *, offset=0)", does=Does.VIEW)
left_to_numpy("resize(a, new_shape)", "delete(arr, obj, axis=None)", "insert(arr, obj, values, axis=None)")
left_to_numpy("packbits(a, axis=None, bitorder='big')", "unpackbits(a, axis=None, count=None, bitorder='big')")
