"""Sorting and order statistics: one nest encodes the rows as keys, one sorts those, and readers decode them.

A key is an integer that orders as its element does, then the element's position, then a bit for -0.0. So keys are
distinct, and any sort of them is stable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr, Unsupported, cast, of_size, select
from opscript.codegen.native.functions import NativeMath
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.lower.reductions import check_positions, reduction, widened
from opscript.codegen.native.lower.tensors import Result, lowers, reshaped
from opscript.codegen.native.lower.views import Index, View
from opscript.codegen.native.plan import Cause, Map, Sort, Store, TopK
from opscript.ops.core.shapes import wrap_dim
from opscript.types import dtypes, sizes
from opscript.types.dtypes import INT32, INT64, DType
from opscript.types.sizes import Size


def _encode(x: Expr) -> tuple[Expr, Expr]:
    """A signed integer of 32 or 64 bits in the order of `x`, with NaN last; and whether `x` is -0.0."""
    if x.dtype.kind == "c":
        raise Unsupported("complex numbers have no order")
    info = np.iinfo(INT64 if x.dtype.itemsize == 8 else INT32)
    if not dtypes.is_floating(x.dtype):
        return cast(x, info.dtype) ^ _bias(x.dtype), expressions.constant(False, dtypes.BOOL)
    x = widened(x)
    ordered = _mirror_negatives(Expr("bitcast", info.dtype, x + 0.0))
    return select(x != x, info.max, ordered), (x == 0) & NativeMath().signbit(x)


def _decode(ordered: Expr, is_negative_zero: Expr, dtype: DType) -> Expr:
    if not dtypes.is_floating(dtype):
        return cast(ordered ^ _bias(dtype), dtype)
    return select(is_negative_zero, -0.0, Expr("bitcast", dtypes.for_arithmetic(dtype), _mirror_negatives(ordered)))


def _bias(dtype: DType) -> int:
    return -(1 << dtype.itemsize * 8 - 1) if dtype.kind == "u" and dtype.itemsize >= 4 else 0


def _mirror_negatives(bits: Expr) -> Expr:
    info = np.iinfo(bits.dtype)
    return bits ^ ((bits >> info.bits - 1) & info.max)


class _Ranking:
    """A tensor, sorted along one dimension."""

    def __init__(self, r: Recorder, x: View, dim: int, descending: bool = False, nan_first: bool = False) -> None:
        self.r, self.x = r, x if x.shape else reshaped(r, x, [1])
        self.dim, self.descending = wrap_dim(dim, len(x.shape)), descending
        # Adding 1 wraps NaN, and nothing else, round to the front.
        self.shift = int(nan_first and dtypes.is_floating(x.dtype))
        others = [each for each in range(len(self.x.shape)) if each != self.dim]
        rows = views.permute(self.x, [*others, self.dim])
        *outer, length = rows.shape
        self.length = length
        check_positions(r, length)
        self.words = 2 if x.dtype.itemsize == 8 else 1
        block = min(max(1 << (r.example(length) - 1).bit_length(), 8), r.costs.sort_block_words // self.words)
        self.keys = r.allocate(INT64, [*outer, self.words, (length + block - 1) // block * block])
        loops, (*row, at) = r.loops_over(rows.shape)
        key = self._key(r.read(rows, [*row, at]), at)
        r.add_nest(Map(loops, [Store(self._place(row, word, at), part) for word, part in enumerate(key)]))
        (loops, row_index), (inner, (at,)) = r.loops_over(outer), r.loops_over([length], None, "r")
        place = self._place(row_index, 0, at)
        if inner:
            sort = reduction("sort", expressions.load(*place))
            r.add_nest(Sort(loops, [Store(place, sort)], inner, words=self.words, block=block))

    def _place(self, row: Index, word: int, rank: Size) -> Access:
        return Access(self.keys.storage, self.keys.address([*row, word, rank]))

    def _key(self, element: Expr, position: Size) -> list[Expr]:
        ordered, is_negative_zero = _encode(element)
        high = cast(~ordered if self.descending else ordered + self.shift, INT64)
        low = of_size(2 * position) | cast(is_negative_zero, INT64)
        return [high, low] if self.words == 2 else [high << 32 | low]

    def item(self, row: Index, rank: Size) -> tuple[Expr, Expr]:
        """The value and the position of the item that has this rank."""
        words = [expressions.load(*self._place(row, word, rank)) for word in range(self.words)]
        high, low = words if self.words == 2 else (cast(words[0] >> 32, INT32), words[0] & 0xFFFFFFFF)
        return _decode(~high if self.descending else high - self.shift, (low & 1) != 0, self.x.dtype), low >> 1

    def results(
        self, shape: Sequence[Size], count: Size, pick: Callable[[Index, Size], Sequence[Expr]]
    ) -> Sequence[View]:
        """Values and indices of this `shape`: `count` for each row, which `pick` gives from the row and a number."""
        dim, r = self.dim, self.r
        kept = [*self.x.shape[:dim], count, *self.x.shape[dim + 1 :]]

        def part(which: int, dtype: DType) -> View:
            return reshaped(r, r.compute(dtype, kept, lambda i: pick([*i[:dim], *i[dim + 1 :]], i[dim])[which]), shape)

        return part(0, self.x.dtype), part(1, INT64)


@lowers("sort")
def _sort(r: Recorder, result: Result, x: View, dim: int, descending: bool) -> Sequence[View]:
    if isinstance(descending, Expr):
        raise Unsupported("its direction is known only at run time")
    ranking = _Ranking(r, x, dim, descending)
    return ranking.results(result.shape, ranking.length, ranking.item)


lowers("argsort")(lambda *arguments: _sort(*arguments)[1])


def _refuse_long_rows(r: Recorder, x: View, dim: int) -> None:
    if x.shape and x.dtype.itemsize < 8 and r.example(x.shape[dim]) > r.costs.longest_selection:
        raise Unsupported("on rows this long NumPy's selection is quicker than a sort")


@lowers("kthvalue")
def _kthvalue(r: Recorder, result: Result, x: View, k: Size, dim: int, *_: object) -> Sequence[View]:
    _refuse_long_rows(r, x, dim)
    ranking = _Ranking(r, x, dim)
    r.check((of_size(k) > 0) & (of_size(k) <= of_size(ranking.length)), Cause.LIMIT, "k is out of range")
    return ranking.results(result.shape, 1, lambda row, _: ranking.item(row, k - 1))


@lowers("median.dim")
def _median(r: Recorder, result: Result, x: View, dim: int, *_: object) -> Sequence[View]:
    _refuse_long_rows(r, x, dim)
    ranking = _Ranking(r, x, dim, nan_first=True)
    r.check(of_size(ranking.length) > 0, Cause.LIMIT, "a row is empty")

    def pick(row: Index, _: Size) -> list[Expr]:
        first, middle = ranking.item(row, 0), ranking.item(row, (ranking.length - 1) // 2)
        return [select(first[0] != first[0], *pair) for pair in zip(first, middle)]

    return ranking.results(result.shape, 1, pick)


lowers("median")(lambda r, result, x: _median(r, result, reshaped(r, x, [sizes.product(x.shape)]), 0)[0])


@lowers("topk")
def _topk(r: Recorder, result: Result, x: View, k: Size, dim: int, largest: bool, *_: object) -> Sequence[View]:
    if isinstance(largest, Expr):
        raise Unsupported("its direction is known only at run time")
    dim = wrap_dim(dim, len(x.shape))
    wanted, length = r.example(k), r.example(x.shape[dim]) if x.shape else 1
    if x.dtype == dtypes.BOOL or not 0 < wanted <= min(r.costs.max_top, length // r.costs.top_ratio):
        ranking = _Ranking(r, x, dim, largest)
        return ranking.results(result.shape, k if x.shape else 1, ranking.item)
    r.require((of_size(k) > 0) & (of_size(k) <= r.costs.max_top), "k is 0 or large")
    loops, index = r.loops_over(x.shape, [each for each in range(len(x.shape)) if each != dim])
    inner, along = r.loops_over(x.shape, [dim], "r")
    at = [a + b for a, b in zip(index, along)]
    kind, value = "max" if largest else "min", widened(r.read(x, at))
    outs = r.allocate(*result), r.allocate(INT64, result.shape)
    found = cast(reduction(kind, value), x.dtype), reduction(f"arg{kind}", value)
    stores = [Store(Access(out.storage, out.address(at)), each) for out, each in zip(outs, found)]
    r.add_nest(TopK(loops, stores, inner, count=k))
    return outs
