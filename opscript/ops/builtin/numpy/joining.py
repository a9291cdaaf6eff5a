"""Joining, splitting and padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._operands import (
    ArrayLike,
    as_array,
    as_arrays,
    as_axis,
    as_int,
    as_ints,
    concatenated,
    flat_or_along,
    is_int,
    is_number,
    is_open_list,
    is_sequence,
    only_if,
)
from opscript.ops.builtin.numpy.shaping import at_least
from opscript.ops.core.checks import along
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known, require_same_shape
from opscript.ops.core.shapes import with_size
from opscript.ops.core.staged import least, require

_MAX_SECTIONS = 32
_OPTIONS = "*, dtype=None, casting='same_kind'"


def _parts(arrays: Sequence[ArrayLike]) -> list[Tensor]:
    only_if(is_sequence(arrays), "a sequence of unknown length")
    return as_arrays(arrays)


@function(*(f"{name}(arrays, axis=0, out=None, {_OPTIONS})" for name in ("concatenate", "concat")))
def concatenate(arrays: Sequence[ArrayLike], axis: int | None) -> Tensor:
    if is_open_list(arrays) and type(axis) is int:
        return concatenated(arrays, axis)
    parts, dims = zip(*(flat_or_along(each, axis) for each in _parts(arrays)))
    for part in parts[1:]:
        first, other = (with_size(each.shape, dims[0], 1) for each in (parts[0], part))
        require_same_shape(first, other, "arrays cannot be joined where the other sizes are {} and {}")
    return aten.cat(list(parts), dims[0])


@function(f"stack(arrays, axis=0, out=None, {_OPTIONS})")
def stack(arrays: Sequence[ArrayLike], axis: int) -> Tensor:
    if is_open_list(arrays):
        rows = as_array(arrays)
        return aten.contiguous(aten.movedim(rows, 0, as_axis(axis, rows.ndim)))
    parts = _parts(arrays)
    return aten.stack(parts, as_axis(axis, parts[0].ndim + 1))


@function(f"hstack(tup, {_OPTIONS})")
def hstack(arrays: Sequence[ArrayLike]) -> Tensor:
    if is_open_list(arrays):
        only_if((joined := concatenated(arrays, 0)).ndim == 1, "a sequence of unknown length")
        return joined
    parts = [at_least(each, 1) for each in _parts(arrays)]
    return concatenate(parts, int(parts[0].ndim > 1))


@function(f"vstack(tup, {_OPTIONS})")
def vstack(arrays: Sequence[ArrayLike]) -> Tensor:
    if is_open_list(arrays):
        return joined if (joined := concatenated(arrays, 0)).ndim > 1 else as_array(arrays)
    return concatenate([at_least(each, 2) for each in _parts(arrays)], 0)


function("dstack(tup)")(lambda arrays: concatenate([at_least(each, 3) for each in _parts(arrays)], 2))
function("append(arr, values, axis=None)")(lambda arr, values, axis: concatenate([arr, values], axis))


@function("column_stack(tup)")
def column_stack(arrays: Sequence[ArrayLike]) -> Tensor:
    return concatenate([x if x.ndim > 1 else aten.reshape(x, [x.size, 1]) for x in _parts(arrays)], 1)


@function("array_split(ary, indices_or_sections, axis=0) -> ndarray[]", does=Does.VIEW)
def array_split(ary: ArrayLike, cuts: object, axis: int) -> list[Tensor]:
    x = as_array(ary)
    dim = as_axis(axis, x.ndim)
    if is_int(cuts):
        only_if(0 < (count := int(as_int(cuts))) <= _MAX_SECTIONS, "a great number of sections")
        length, extra = x.shape[dim] // count, x.shape[dim] % count
        cuts = [index * length + least(index, extra) for index in range(1, count)]
    bounds = as_ints(cuts)
    return [aten.slice(x, dim, start, stop) for start, stop in zip([0, *bounds], [*bounds, None])]


@function("split(ary, indices_or_sections, axis=0) -> ndarray[]", does=Does.VIEW)
def split(ary: ArrayLike, cuts: object, axis: int) -> list[Tensor]:
    parts, x = array_split(ary, cuts, axis), as_array(ary)
    if is_int(cuts):
        require(x.shape[as_axis(axis, x.ndim)] % len(parts) == 0, "array split does not result in an equal division")
    return parts


def _widths(pad_width: object, rank: int) -> list[list[int]]:
    """How much goes before and after each dimension."""
    pairs = pad_width if is_sequence(pad_width) and all(map(is_sequence, pad_width)) else [pad_width]
    widths = [as_ints(pair) for pair in pairs]
    only_if(len(widths) in (1, rank) and all(len(pair) in (1, 2) for pair in widths), "widths of another shape")
    for pair in widths:
        require((pair[0] >= 0) & (pair[-1] >= 0), "index can't contain negative values", error=ValueError)
    return [[pair[0], pair[-1]] for pair in widths] * (rank // len(widths))


@function("pad(array, pad_width, mode='constant', *, constant_values=None, end_values=None, reflect_type=None)")
def pad(array: ArrayLike, pad_width: object, mode: str, constant_values: Any) -> Tensor:
    x = as_array(array)
    only_if(x.ndim and known(mode) in ("constant", "edge", "wrap"), f"the mode {mode!r}")
    widths = _widths(pad_width, x.ndim)
    if mode == "constant":
        value = 0 if constant_values is None else constant_values
        only_if(is_number(value) and (x.dtype.kind == "f" or value == 0), "a value that may need converting")
        return aten.constant_pad_nd(x, [width for pair in widths[::-1] for width in pair], value)
    only_if(constant_values is None and x.size > 0, "an array that is empty")
    places = [aten.arange(-before, size + after) for size, (before, after) in zip(x.shape, widths)]
    inside = (aten.clamp(p, 0, n - 1) if mode == "edge" else aten.remainder(p, n) for p, n in zip(places, x.shape))
    return aten.index.Tensor(x, [along(each, dim, x.ndim) for dim, each in enumerate(inside)])


left_to_numpy(*(f"{name}split(ary, indices_or_sections) -> ndarray[]" for name in "hvd"), does=Does.VIEW)
left_to_numpy("unstack(x, *, axis=0) -> ((ndarray, ...))", does=Does.VIEW)
left_to_numpy("block(arrays)")
