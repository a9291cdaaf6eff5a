"""Moving work out of a nest: operands that are read many times are computed once, in the layout that suits it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from attrs import evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.plan import (
    Loop,
    Nest,
    Storage,
    Store,
    as_size,
    dense_strides,
    index_symbol,
    stride_along,
)
from opscript.codegen.native.schedule.blocking import MIN_REUSE, Analysis, Context
from opscript.types import sizes
from opscript.types.sizes import Size

_CHUNK = 16384  # elements that one run of accumulators adds up
_MIN_PANEL_REUSE = 24
_CACHE_BYTES = 32768


def renumbered(nest: Nest, loops: list[Loop], inner: list[Loop]) -> Nest:
    """The nest with its loops in this order, each under the symbol of its new position."""
    names = {
        loop.index: index_symbol(kind, at)
        for kind, part in (("i", loops), ("r", inner))
        for at, loop in enumerate(part)
    }
    new_loops, new_inner = ([Loop(names[index], extent) for index, extent in part] for part in (loops, inner))
    result = nest.reindexed({old: as_size(new) for old, new in names.items()}, new_loops, new_inner)
    vector, jam = nest.blocking.vector, nest.blocking.jam
    result.blocking = nest.blocking._replace(vector=vector and names[vector], jam=jam and names[jam])
    return result


def _temporary(expr: Expr, shape: list[Size], index: list[Size]) -> Access:
    storage = Storage(expr.dtype, tuple(shape), dense_strides(shape))
    return Access(storage, sum(position * stride for position, stride in zip(index, storage.strides)))


def split_reduction(nest: Nest, context: Context, may_be_long: bool) -> list[Nest]:
    """A long reduction as partial ones over fixed chunks, which is more accurate and lets threads share it."""
    analysis = Analysis(nest, context)
    kinds = {each.data for each in analysis.reductions}
    if (
        not nest.inner
        or nest.is_scan
        or nest.top
        or nest.conditions
        or not kinds <= {"sum", "prod", "max", "min", "dot"}
    ):
        return [nest]
    length = analysis.total // analysis.outputs
    is_across = analysis.choose().vector in [loop.index for loop in nest.loops]
    chunk = _CHUNK // 16 if is_across else _CHUNK
    rounds = any(each.data == "sum" and each.dtype.kind == "f" for each in analysis.reductions)
    is_long = length >= 4 * chunk or (may_be_long and rounds)
    if is_across and _is_tall_product(analysis) and not any(map(analysis.is_settled, analysis.loads)):
        chunk = _CHUNK // 64
    elif not is_long or not (rounds or analysis.outputs < 4 * analysis.lanes):
        return [nest]
    # The loop to cut is the outermost whose passes fit in a chunk. Those around it are taken an index at a time.
    spans = [math.prod(analysis.counts[each.index] for each in nest.inner[at + 1 :]) for at in range(len(nest.inner))]
    at = next(at for at, span in enumerate(spans) if span <= chunk)
    (cut, extent), step = nest.inner[at], chunk // spans[at]
    remaining = [*nest.inner[:at], Loop(cut, (extent + step - 1) // step)]
    parts = [Loop(index_symbol("i", len(nest.loops) + n), loop.extent) for n, loop in enumerate(remaining)]
    begin = as_size(parts[-1].index) * step
    ragged = Loop(cut, step if extent % step == 0 else sizes.minimum(extent - begin, step))
    order = [*parts, *nest.loops] if is_across else [*nest.loops, *parts]
    shape, index = [loop.extent for loop in order], [as_size(loop.index) for loop in order]
    places = [_temporary(each, shape, index) for each in analysis.reductions]
    to_parts = {loop.index: as_size(part.index) for loop, part in zip(remaining, parts)} | {cut: as_size(cut) + begin}
    values = expressions.substitute(analysis.reductions, to_parts)
    partial = Nest(order, list(map(Store, places, values)), [ragged, *nest.inner[at + 1 :]])
    totals, from_parts = {}, {part.index: as_size(loop.index) for loop, part in zip(remaining, parts)}
    for each, place in zip(analysis.reductions, places):
        piece = expressions.load(place.storage, sizes.substitute(place.address, from_parts))
        totals[each] = Expr("reduce", each.dtype, piece, data="sum" if each.data == "dot" else each.data)
    final = evolve(nest.with_roots(expressions.replace(nest.roots, totals)), inner=remaining)
    return [renumbered(partial, order, partial.inner), final]


def _is_tall_product(analysis: Analysis) -> bool:
    """Whether a small product runs down the long columns of both operands, which a chunk of rows keeps in cache."""
    (first, _), *rest = analysis.nest.inner
    if rest or analysis.counts[first] < _CHUNK // 16 or analysis.outputs > 4 * _CHUNK:
        return False
    factors = [factor for each in analysis.reductions if each.data == "dot" for factor in each.args]
    loads = [each for each in expressions.walk(factors) if each.op == "load" and each.symbols != {first}]
    vector = analysis.choose().vector
    assert vector is not None
    return bool(loads) and all(
        stride_along(load.data.address, first) != 1 and analysis.load_cost(load, vector) <= 1 for load in loads
    )


def _worth_packing(analysis: Analysis) -> Iterator[Expr]:
    """The largest expressions that vary along the vector axis, are needed again and again, and are not a plain load."""
    nest, vector = analysis.nest, analysis.nest.blocking.vector
    assert vector is not None
    ragged = any(not sizes.symbols(loop.extent).isdisjoint(analysis.counts) for loop in nest.inner)
    after_reduction = set(analysis.reductions)
    for expr in expressions.walk(nest.roots):
        if any(arg in after_reduction for arg in expr.args):
            after_reduction.add(expr)

    def qualifies(expr: Expr) -> bool:
        if ragged or vector not in expr.symbols or expr in after_reduction or expr.op == "size":
            return False
        reuse, is_settled = analysis.reuse(expr), bool(nest.inner) and analysis.is_settled(expr)
        if expr.op == "load" and analysis.load_cost(expr, vector) > 1:
            return reuse >= MIN_REUSE or is_settled
        if expr.op == "load":
            return _wants_panels(analysis, expr) and (reuse >= _MIN_PANEL_REUSE or is_settled)
        is_light = all(analysis.load_cost(e, vector) <= 1 for e in expressions.walk([expr]) if e.op == "load")
        return reuse >= MIN_REUSE and analysis.total > 1024 and expressions.cost([expr]) > (4 if is_light else 0)

    found = {expr for expr in expressions.walk(nest.roots, lambda each: not qualifies(each)) if qualifies(expr)}
    return (expr for expr in expressions.walk(nest.roots) if expr in found)


def _wants_panels(analysis: Analysis, expr: Expr) -> bool:
    """Whether the inner loops would otherwise step through a large operand a few cache lines at a time."""
    nest, (vector, lanes, unroll, _, _) = analysis.nest, analysis.nest.blocking
    if vector not in [loop.index for loop in nest.loops] or expr.symbols.isdisjoint(loop.index for loop in nest.inner):
        return False
    assert vector is not None
    stands_alone = analysis.runs[vector] == next(loop.extent for loop in nest.loops if loop.index == vector)
    depth = analysis.total // analysis.outputs
    is_large = analysis.counts[vector] * depth * expr.dtype.itemsize > _CACHE_BYTES
    steps = [stride_along(expr.data.address, loop.index) for loop in nest.inner] if expr.op == "load" else []
    return (
        stands_alone
        and is_large
        and analysis.counts[vector] > lanes * unroll
        and 1 not in steps[-1:] * (expr.op == "load" and stride_along(expr.data.address, vector) == 1)
    )


def pack_operands(nest: Nest, context: Context, known: dict[object, Access]) -> list[Nest]:
    """The nests that pack operands, then the nest itself. `known` holds what has been packed and is still good."""
    analysis, vector = Analysis(nest, context), nest.blocking.vector
    if vector is None or nest.placement is not None:
        return [nest]
    packers, replacements = [], {}
    for expr in list(_worth_packing(analysis)):
        outer, inner = ([loop for loop in part if loop.index in expr.symbols] for part in (nest.loops, nest.inner))
        (along,) = [loop for loop in (*outer, *inner) if loop.index == vector]
        # The loops that coalesce with the vector axis stay next to it.
        run, extent = [along], along.extent
        for loop in reversed(outer[: outer.index(along)] if along in outer else inner[: inner.index(along)]):
            if extent != analysis.runs[vector]:
                run, extent = [loop, *run], extent * loop.extent
        outer, inner = ([loop for loop in part if loop not in run] for part in (outer, inner))
        order = [*outer, *inner, *run]
        shape, index = [loop.extent for loop in order], [as_size(loop.index) for loop in order]
        if _wants_panels(analysis, expr):
            width = nest.blocking.step(vector)
            shape[len(outer) :] = [(along.extent + width - 1) // width, *shape[len(outer) : -1], width]
            index[len(outer) :] = [index[-1] // width, *index[len(outer) : -1], index[-1] % width]
            order = [*outer, along, *inner]
        key = (expr, tuple(order), tuple(shape))
        if key not in known:
            known[key] = _temporary(expr, shape, index)
            packer = Nest(order, [Store(known[key], expr)])
            others = [loop.index for loop in order if loop != along]
            packer.blocking = Analysis(packer, context).block(vector, others, False)._replace(lanes=nest.blocking.lanes)
            if packer.blocking.jam is None or packer.blocking.rows != nest.blocking.lanes:
                packer.blocking = packer.blocking._replace(
                    jam=None, rows=1, unroll=nest.blocking.unroll if order[-1] != along else 1
                )
            packers.append(renumbered(packer, order, []))
        replacements[expr] = expressions.load(*known[key])
    return [*packers, nest.with_roots(expressions.replace(nest.roots, replacements))]
