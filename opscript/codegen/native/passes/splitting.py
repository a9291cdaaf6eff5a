"""Cutting a long inner loop into chunks that can run side by side."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attrs import evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr, has_position
from opscript.codegen.native.plan import Loop, Nest, Reduction, Storage, Store, as_size, dense_strides, index_symbol
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol


class Chunks(NamedTuple):
    parts: list[Loop]  # over the chunks, as outer loops
    across: list[Loop]  # the same, as inner loops
    within: list[Loop]
    indices: dict[Symbol, Size]  # the old inner indices, in terms of `parts` and `within`
    step: int  # of the loop that is cut


def chunks_of(nest: Nest, chunk: int, example: Callable[[Size], int]) -> Chunks:
    """The loop to cut is the outermost whose passes fit in a chunk. Those around it are taken an index at a time."""
    counts = [max(example(loop.extent), 1) for loop in nest.inner]
    spans = [math.prod(counts[at + 1 :]) for at in range(len(counts))]
    at = next(at for at, span in enumerate(spans) if span <= chunk)
    (cut, extent), step = nest.inner[at], chunk // spans[at]
    across = [*nest.inner[:at], Loop(cut, (extent + step - 1) // step)]
    parts = [Loop(index_symbol("i", len(nest.loops) + n), loop.extent) for n, loop in enumerate(across)]
    begin = as_size(parts[-1].index) * step
    ragged = Loop(cut, step if extent % step == 0 else sizes.minimum(extent - begin, step))
    indices = {loop.index: as_size(part.index) for loop, part in zip(across, parts)} | {cut: as_size(cut) + begin}
    return Chunks(parts, across, [ragged, *nest.inner[at + 1 :]], indices, step)


def temporary(expr: Expr, shape: Sequence[Size], index: Sequence[Size]) -> Access:
    storage = Storage(expr.dtype, tuple(shape), dense_strides(shape))
    return Access(storage, sum(position * stride for position, stride in zip(index, storage.strides)))


def split_reduction(nest: Nest, chunk: int, parts_first: bool, example: Callable[[Size], int]) -> tuple[Nest, Nest]:
    """A nest that reduces each chunk, and one that reduces those results. `parts_first` orders the first's loops."""
    chunks = chunks_of(nest, chunk, example)
    order = [*chunks.parts, *nest.loops] if parts_first else [*nest.loops, *chunks.parts]
    shape, index = [loop.extent for loop in order], [as_size(loop.index) for loop in order]
    reductions = nest.reductions()
    best = {each: _best_value(each) for each in reductions if has_position(each)}
    places = {each: temporary(each, shape, index) for each in dict.fromkeys([*reductions, *best.values()])}
    values = expressions.substitute(list(places), chunks.indices)
    partial = Reduction(order, list(map(Store, places.values(), values)), chunks.within)
    from_parts = {part.index: as_size(loop.index) for loop, part in zip(chunks.across, chunks.parts)}

    def total(each: Expr) -> Expr:
        storage, address = places[best.get(each, each)]
        piece = expressions.load(storage, sizes.substitute(address, from_parts))
        found = Expr("reduce", each.dtype, piece, data="sum" if each.data == "dot" else each.data)
        if each not in best:
            return found
        (storage, address), (part,) = places[each], chunks.parts  # a position is along one loop
        stride = expressions.of_size(storage.strides[order.index(part)])
        within = expressions.load(storage, sizes.substitute(address, {part.index: 0}), found * stride)
        return found * chunks.step + within

    totals = {each: total(each) for each in reductions}
    return partial, evolve(nest.with_roots(expressions.replace(nest.roots, totals)), inner=chunks.across)


def _best_value(position: Expr) -> Expr:
    return Expr("reduce", position.args[0].dtype, *position.args, data=position.data.removeprefix("arg"))
