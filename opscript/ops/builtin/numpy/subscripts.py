"""`a[index]` and `a[index] = value`, and the functions that pick or place elements."""

from __future__ import annotations

import operator
from typing import Any, cast

import numpy as np

from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._operands import (
    ArrayLike,
    as_array,
    as_axis,
    as_int,
    as_target,
    converted,
    flat_or_along,
    fresh,
    from_number,
    is_int,
    is_sequence,
    only_if,
)
from opscript.ops.core.checks import along
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known, require_broadcasts, require_same_shape
from opscript.ops.core.staged import Undecided, is_tensor, require
from opscript.types import dtypes

ALL = slice(None)


def _part(item: object) -> object:
    """None, `...`, a slice, an int, or a tensor of bools or of int64 that has dimensions."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if is_int(item):
        return as_int(item)
    x = as_array(item, dtypes.INT64 if is_sequence(item) and not item else None)
    only_if(x.ndim and x.dtype.kind in "biu", "an index that may be no array of integers or bools")
    return x if x.dtype == dtypes.BOOL else converted(x, dtypes.INT64)


def _width(part: object) -> int:
    """How many dimensions a part of an index takes."""
    return part.ndim if is_tensor(part) and part.dtype == dtypes.BOOL else int(part is not None and part is not ...)


def sliced(x: Tensor, dim: int, part: slice) -> Tensor:
    start, stop, step = part.start, part.stop, 1 if part.step is None else part.step
    require(step != 0, "slice step cannot be zero", error=ValueError)
    if step < 0:
        x, step = aten._reversed(x, [dim]), -step
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    return (
        x
        if start is None and stop is None and type(step) is int and step == 1
        else aten.slice(x, dim, start, stop, step)
    )


def locate(x: Tensor, index: object) -> tuple[Tensor, list[Tensor | None]]:
    """The view that the basic parts of an index give, and the tensors that index it, as `aten::index` takes them."""
    parts = [_part(item) for item in (index if isinstance(index, tuple) else [index])]
    spare = x.ndim - sum(map(_width, parts))
    require(spare >= 0, "too many indices for an array of rank {}", x.ndim, error=IndexError)
    require(sum(part is ... for part in parts) < 2, "an index can only have a single ellipsis", error=IndexError)
    dim, picked, advanced = 0, dict[int, Tensor](), []
    for position, part in enumerate(parts):
        if part is ...:
            dim += spare
        elif part is None:
            x, dim = aten.unsqueeze(x, dim), dim + 1
        elif isinstance(part, slice):
            x, dim = sliced(x, dim, part), dim + 1
        elif is_tensor(part):
            picked[dim], dim = part, dim + _width(part)
            advanced.append(position)
        else:
            x = aten.select(x, dim, cast("int", part))
            advanced.append(position)  # beside an array, an int counts as one
    if not picked:
        return x, []
    if advanced[-1] - advanced[0] < len(advanced):
        return x, [*[None] * min(picked), *picked.values()]
    first = [dim for start, part in picked.items() for dim in range(start, start + _width(part))]
    return aten.permute(x, [*first, *(dim for dim in range(x.ndim) if dim not in first)]), [*picked.values()]


def _without_masks(x: Tensor, picked: list[Tensor | None]) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for index in picked:
        if index is None or index.dtype != dtypes.BOOL:
            found.append(index)
            continue
        sizes, message = x.shape[len(found) :][: index.ndim], "a mask of shape {} does not match the sizes {}"
        require_same_shape(index.shape, sizes, message, error=IndexError)
        places = aten.nonzero(index)
        found += [aten.select(places, 1, dim) for dim in range(index.ndim)]
    return found


def _has_ellipsis(index: object) -> bool:
    return any(item is ... for item in (index if isinstance(index, tuple) else [index]))


@function("operator.getitem(a, index)", does=Does.VIEW | Does.SCALARS, kernel=operator.getitem, inline="{0}[{1}]")
def getitem(a: ArrayLike, index: object) -> Tensor:
    if not is_tensor(a):
        raise Undecided("a value that may be no array")
    view, picked = locate(a, index)
    if picked:
        return aten.index.Tensor(view, picked)
    if view.ndim:
        return aten.alias(a) if view is a else view
    only_if(not _has_ellipsis(index), "an array of rank 0")
    return aten.clone(view)


def as_stored(value: ArrayLike, target: Tensor) -> Tensor:
    """A value as it is assigned. A scalar that a signed integer cannot hold is refused, like a Python number."""
    dtype = target.dtype
    if is_tensor(value) and not value.ndim and dtype.kind == "i" and not np.can_cast(value.dtype, dtype):
        only_if(value.dtype.kind != "c", "a complex number where a real one is needed")
        return from_number(aten.item(value), dtype)
    return as_array(value, dtype)


@function("operator.setitem(a, index, value) -> ()", does=Does.WRITE, kernel=operator.setitem)
def setitem(a: ArrayLike, index: object, value: ArrayLike) -> None:
    view, picked = locate(as_target(a), index)
    source = as_stored(value, view)
    only_if(view.ndim or not source.ndim, "a sequence that is assigned to one element")
    if source.ndim:  # how many elements a mask picks has to be checked
        picked = _without_masks(view, picked)
    parts: list[Any] = [ALL if each is None else each for each in picked]
    aten.setitem(view, tuple(parts), source)


def copy_where(target: Tensor, source: Tensor, where: ArrayLike) -> Tensor:
    require_broadcasts(source.shape, target.shape)
    if where is True:
        aten.copy_(target, source)
        return target
    mask = as_array(where)
    only_if(mask.dtype == dtypes.BOOL, "a mask that is not of bools")
    mask = aten.expand(mask, target.shape)
    source = aten.index.Tensor(aten.expand(source, target.shape), [mask]) if source.ndim else source
    setitem(target, mask, converted(source, target.dtype))
    return target


@function("copyto(dst, src, casting='same_kind', where=True) -> ()", does=Does.WRITE)
def copyto(dst: ArrayLike, src: ArrayLike, casting: Any, where: ArrayLike) -> None:
    target = as_target(dst)
    only_if(is_tensor(src) and np.can_cast(src.dtype, target.dtype, known(casting)), "a source that may not be cast")
    copy_where(target, as_array(src), where)


@function("ndarray.fill(a, value) -> ()", does=Does.WRITE)
def fill(a: ArrayLike, value: ArrayLike) -> None:
    only_if(not as_array(value).ndim, "a value that is no scalar")
    setitem(a, ..., value)


@function("fill_diagonal(a, val, wrap=False) -> ()", does=Does.WRITE)
def fill_diagonal(a: ArrayLike, val: ArrayLike) -> None:
    only_if(as_target(a).ndim == 2, "an array that is no matrix")
    fill(aten.diagonal(as_target(a)), val)


@function("take(a, indices, axis=None, out=None, mode='raise')", does=Does.SCALARS)
def take(a: ArrayLike, indices: ArrayLike, axis: int | None) -> Tensor:
    x, dim = flat_or_along(a, axis)
    places = as_array(indices)
    only_if(places.dtype.kind in "iu", "indices that are no integers")
    found = getitem(x, (*[ALL] * dim, places))
    return found if places.ndim else fresh(found, found)


def _along_axis(x: Tensor, indices: ArrayLike, dim: int) -> tuple[Tensor, ...]:
    places = as_array(indices)
    only_if(places.ndim == x.ndim and places.dtype.kind in "iu", "indices of another rank or kind")
    return tuple(places if at == dim else along(aten.arange(size), at, x.ndim) for at, size in enumerate(x.shape))


@function("take_along_axis(arr, indices, axis=-1)")
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None) -> Tensor:
    x, dim = flat_or_along(arr, axis)
    return getitem(x, _along_axis(x, indices, dim))


@function("put_along_axis(arr, indices, values, axis) -> ()", does=Does.WRITE)
def put_along_axis(arr: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    x = as_target(arr)
    setitem(x, _along_axis(x, indices, as_axis(axis, x.ndim)), values)


@function("flat.getitem(a, index)", does=Does.SCALARS, kernel=lambda a, index: a.flat[index])
def flat_item(a: ArrayLike, index: object) -> Tensor:
    only_if(not isinstance(index, tuple), "an index of several parts")
    return aten.clone(getitem(flat_or_along(a, None)[0], index))


left_to_numpy("flat.setitem(a, index, value) -> ()", does=Does.WRITE, kernel=lambda a, *rest: a.flat.__setitem__(*rest))
left_to_numpy("flat.iterate(a) -> Iterator(ndarray)", does=Does.SHARE, kernel=lambda a: a.flat)
left_to_numpy(
    "put(a, ind, v, mode='raise') -> ()",
    "putmask(a, mask, values) -> ()",
    "place(arr, mask, vals) -> ()",
    does=Does.WRITE,
)
left_to_numpy(
    "choose(a, choices, out=None, mode='raise')",
    "compress(condition, a, axis=None, out=None)",
    "ndarray.compress(a, condition, axis=None, out=None)",
    "extract(condition, arr)",
)
left_to_numpy("ndenumerate(arr) -> Iterator(((int, ...), ndarray))", does=Does.SHARE)
left_to_numpy("ndindex(shape) -> Iterator((int, ...))")
