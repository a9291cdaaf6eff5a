"""The derivatives of views, copies and joins."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import slice_bounds, with_size, wrap_dim
from opscript.ops.core.staged import proved
from opscript.ops.derivatives.rules import Gradients, conjugate, constant, derivative, zeros

_MAX_OVERLAP = 12  # windows over one element, up to which shifted sums beat a scatter

derivative("detach")(constant)
derivative("detach_")(lambda *_: [None])
derivative("alias", "clone", "contiguous", "_to_copy", "expand")(lambda g, *_: [g])
derivative("_laid_out")(lambda g, _, x, *rest: [g, *[None] * len(rest)])
derivative("_conj")(lambda g, *_: [conjugate(g)])
derivative("view_as_real")(lambda g, *_: [aten.complex(aten.select(g, -1, 0), aten.select(g, -1, 1))])
derivative("view_as_complex")(lambda g, *_: [aten.view_as_real(g)])
derivative("reshape", "view", "unsqueeze", "squeeze.dims")(lambda g, _, x, how: [aten.reshape(g, x.shape)])
derivative("flip")(lambda g, _, x, dims: [aten.flip(g, dims)])
derivative("constant_pad_nd")(lambda g, _, x, pad, value: [aten.constant_pad_nd(g, [-amount for amount in pad])])
derivative("diagonal")(lambda g, _, x, *which: [aten.diagonal_scatter(zeros(x), g, *which)])
derivative("select.int")(lambda g, _, x, dim, index: [aten.select_scatter(zeros(x), g, dim, index)])


@derivative("copy")
def _copy(g: Tensor, _: object, x: Tensor, source: Tensor, non_blocking: bool) -> Gradients:
    return None, g


@derivative("permute")
def _permute(g: Tensor, _: Tensor, x: Tensor, dims: Sequence[int]) -> Gradients:
    order = [wrap_dim(dim, x.ndim) for dim in dims]
    return [aten.permute(g, [order.index(dim) for dim in range(x.ndim)])]


def _placed(part: Tensor, dim: int, start: int, size: int) -> Tensor:
    """Zeros of this size along `dim`, with the part from `start` on, as far as it fits."""
    later = [0, 0] * (part.ndim - 1 - dim)
    return aten.constant_pad_nd(part, [*later, start, size - start - part.shape[dim]])


@derivative("slice.Tensor")
def _slice(g: Tensor, _: Tensor, x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Gradients:
    dim = wrap_dim(dim, x.ndim)
    if not proved(step == 1):
        return [aten.slice_scatter(zeros(x), g, dim, start, end, step)]
    return [_placed(g, dim, slice_bounds(x.shape[dim], start, end, step)[0], x.shape[dim])]


@derivative("unfold")
def _unfold(g: Tensor, _: Tensor, x: Tensor, dim: int, size: int, step: int) -> Gradients:
    if not x.ndim:
        return [aten.sum(g)]
    dim = wrap_dim(dim, x.ndim)
    length, count, g = x.shape[dim], g.shape[dim], aten.movedim(g, -1, dim + 1)
    if not proved((size > 0) & (size <= _MAX_OVERLAP * step) & (step <= length)):
        positions = aten.reshape(aten.unfold(aten.arange(length), 0, size, step), [count * size])
        return [aten.index_add(zeros(x), dim, positions, aten.reshape(g, with_size(x.shape, dim, count * size)))]
    total = None
    for first in range(0, size, step):  # no two windows overlap in a step's worth of taps
        taps = _placed(aten.slice(g, dim + 1, first, first + step), dim + 1, 0, step)
        part = _placed(aten.reshape(taps, with_size(x.shape, dim, count * step)), dim, first, length)
        total = part if total is None else aten.add(total, part)
    return [total]


@derivative("as_strided")
def _as_strided(g: Tensor, _: Tensor, x: Tensor, shape: list[int], strides: list[int], offset: int | None) -> Gradients:
    """Gradients meet in the storage. Elements of `x` that lie in one place share what that gets."""
    own_strides, start = aten.stride(x), int(aten["storage_offset"](x))  # type: ignore[call-overload]
    own, taken = _places(x.shape, own_strides, start), _places(shape, strides, start if offset is None else offset)
    if not (x.size and g.size):
        return [None]
    storage = aten.full([1 + max(aten.Int(aten.max(own)), aten.Int(aten.max(taken)))], 0, dtype=g.dtype)
    totals = aten.index_put(storage, [taken], g, True)
    counts = aten.index_put(storage, [own], aten.full([], 1, dtype=g.dtype), True)
    return [aten.div(aten.index(totals, [own]), aten.index(counts, [own]))]


def _places(shape: Sequence[int], strides: Sequence[int], start: int) -> Tensor:
    places = aten.full([], start)
    for size, stride in zip(shape, strides):
        places = aten.add(aten.unsqueeze(places, -1), aten.mul(aten.arange(size), stride))
    return places


@derivative("cat")
def _cat(g: Tensor, _: Tensor, parts: Sequence[Tensor], dim: int) -> Gradients:
    if all(proved(math.prod(part.shape) == 0) for part in parts):
        return [[None] * len(parts)]
    dim = wrap_dim(dim, g.ndim)
    sizes = [part.shape[dim] if part.ndim == g.ndim else 0 for part in parts]
    pieces = zip(parts, itertools.accumulate(sizes, initial=0), sizes)
    return [[aten.narrow(g, dim, start, size) if part.ndim == g.ndim else None for part, start, size in pieces]]


@derivative("stack")
def _stack(g: Tensor, _: Tensor, parts: Sequence[Tensor], dim: int) -> Gradients:
    return [[aten.select(g, dim, index) for index in range(len(parts))]]
