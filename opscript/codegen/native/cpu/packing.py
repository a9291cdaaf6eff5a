"""Moving work out of a nest: operands that are read many times are computed once, in the layout that suits it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from opscript.codegen.native import expressions
from opscript.codegen.native.cpu.analysis import Analysis, Context
from opscript.codegen.native.cpu.blocking import BlockedNest, Blocking, block_along, choose_blocking
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.passes import splitting
from opscript.codegen.native.passes.fusion import epilogue_length, is_contraction
from opscript.codegen.native.plan import (
    Home,
    Loop,
    Map,
    Nest,
    Reduction,
    Scatter,
    Store,
    as_size,
    dense_strides,
    index_symbol,
    stride_along,
)
from opscript.types import dtypes, sizes
from opscript.types.sizes import Symbol


def renumbered(nest: Nest, blocking: Blocking, loops: list[Loop]) -> BlockedNest:
    """The nest with its loops in this order, each under the symbol of its new position."""
    names = {
        loop.index: index_symbol(kind, at)
        for kind, part in (("i", loops), ("r", nest.inner))
        for at, loop in enumerate(part)
    }
    new_loops, new_inner = ([Loop(names[index], extent) for index, extent in part] for part in (loops, nest.inner))
    result = nest.reindexed({old: as_size(new) for old, new in names.items()}, new_loops, new_inner)
    vector, jam = blocking.vector, blocking.jam
    return BlockedNest(result, blocking._replace(vector=vector and names[vector], jam=jam and names[jam]))


def split_reduction(nest: Nest, context: Context, may_be_long: bool) -> list[Nest]:
    """A long reduction as partial ones over fixed chunks, which is more accurate and lets threads share it."""
    if not isinstance(nest, Reduction) or nest.checks or any(map(expressions.has_position, nest.reductions())):
        return [nest]
    analysis = Analysis(nest, context)
    vector = choose_blocking(analysis).vector
    is_across = vector in [loop.index for loop in nest.loops]
    if (chunk := _chunk_length(analysis, vector if is_across else None, may_be_long)) is None:
        return [nest]
    partial, final = splitting.split_reduction(nest, chunk, is_across, context.example)
    return [renumbered(partial, Blocking(), partial.loops).nest, final]


def widen_factors(nest: Nest, context: Context) -> list[Nest]:
    """A product's 16-bit factor is converted beforehand if it is read many times. Weights stay small."""
    copies, replacements = list[Nest](), {}
    for factor in (arg for each in nest.reductions() if each.data == "dot" for arg in each.args):
        if factor.op != "cast" or (load := factor.args[0]).op != "load" or not dtypes.is_floating(load.dtype):
            continue
        (storage, address), analysis = load.data, Analysis(nest, context)
        is_own = storage.home is Home.TEMPORARY or (
            storage.is_external and storage.strides == dense_strides(storage.shape)
        )
        is_read_enough = context.example(storage.count) * analysis.tuning.min_panel_reuse <= analysis.total
        if is_own and is_read_enough and not load.args:
            loop = Loop(index_symbol("i", 0), storage.count)
            wide = splitting.temporary(factor, [loop.extent], [as_size(loop.index)])
            copies.append(
                Map([loop], [Store(wide, expressions.cast(expressions.load(storage, wide.address), factor.dtype))])
            )
            replacements[factor] = expressions.load(wide.storage, address)
    return [*copies, nest.with_roots(expressions.replace(nest.roots, replacements)) if copies else nest]


def split_epilogue(nest: Nest, context: Context) -> list[Nest]:
    """A long epilogue as a nest of its own, where a product's totals come one at a time or fill no vector."""
    if not is_contraction(nest) or epilogue_length(nest) <= context.target.tuning.unrolled_epilogue:
        return [nest]
    shape, index = [loop.extent for loop in nest.loops], [as_size(loop.index) for loop in nest.loops]
    totals = {each: splitting.temporary(each, shape, index) for each in nest.reductions()}
    bare = Reduction(nest.loops, [Store(place, each) for each, place in totals.items()], nest.inner)
    vector = choose_blocking(analysis := Analysis(bare, context)).vector
    if vector and vector in dict(nest.loops) and analysis.length(vector) * 2 > analysis.lanes:
        return [nest]
    rest = nest.with_roots(expressions.replace(nest.roots, {e: expressions.load(*at) for e, at in totals.items()}))
    return [bare, Map(nest.loops, rest.stores, checks=rest.checks)]


def _chunk_length(analysis: Analysis, across: Symbol | None, may_be_long: bool) -> int | None:
    """The steps of one partial reduction, if it is worth cutting. `across` is a vector axis that is an outer loop."""
    whole = analysis.tuning.sum_chunk
    if across and _is_tall_product(analysis, across) and not any(map(analysis.is_settled, analysis.loads)):
        return whole // 64
    chunk = whole // 16 if across else whole  # across, a total has one lane and not all of a vector's
    rounds = any(each.data == "sum" and each.dtype.kind == "f" for each in analysis.reductions)
    is_long = analysis.total // analysis.outputs >= 4 * chunk or (may_be_long and rounds)
    has_few_tasks = analysis.outputs < 4 * analysis.lanes
    return chunk if is_long and (rounds or has_few_tasks) else None


def _is_tall_product(analysis: Analysis, vector: Symbol) -> bool:
    """Whether a small product runs down the long columns of both operands, which a chunk of rows keeps in cache."""
    ((first, _), *rest), chunk = analysis.nest.inner, analysis.tuning.sum_chunk
    if rest or analysis.counts[first] < chunk // 16 or analysis.outputs > 4 * chunk:
        return False
    factors = [factor for each in analysis.reductions if each.data == "dot" for factor in each.args]
    loads = [each for each in expressions.walk(factors) if each.op == "load" and each.symbols != {first}]
    return bool(loads) and all(
        stride_along(load.data.address, first) != 1 and analysis.load_cost(load, vector) <= 1 for load in loads
    )


def _worth_packing(analysis: Analysis, blocking: Blocking) -> Iterator[Expr]:
    """The largest expressions that vary along the vector axis, are needed again and again, and are not a plain load."""
    nest, tuning, vector = analysis.nest, analysis.tuning, blocking.vector
    assert vector is not None
    ragged = any(not sizes.symbols(loop.extent).isdisjoint(analysis.counts) for loop in nest.inner)
    after_reduction = set(analysis.reductions)
    for expr in nest.parts():
        if any(arg in after_reduction for arg in expr.args):
            after_reduction.add(expr)

    @functools.cache
    def qualifies(expr: Expr) -> bool:
        if ragged or vector not in expr.symbols or expr in after_reduction or expr.op == "size":
            return False
        reuse = analysis.reuse(expr)
        is_settled = expr.op == "load" and bool(nest.inner) and analysis.is_settled(expr)
        if expr.op == "load" and analysis.load_cost(expr, vector) > 1:
            return reuse >= tuning.min_reuse or is_settled
        if expr.op == "load":
            return _wants_panels(analysis, blocking, expr) and (reuse >= tuning.min_panel_reuse or is_settled)
        if reuse < tuning.min_reuse or analysis.total <= tuning.worth_packing:
            return False
        is_light = all(analysis.load_cost(e, vector) <= 1 for e in expressions.walk([expr]) if e.op == "load")
        return expressions.cost([expr]) > (tuning.lowering.recomputed_instructions if is_light else 0)

    found = {expr for expr in expressions.walk(nest.roots, lambda each: not qualifies(each)) if qualifies(expr)}
    return (expr for expr in nest.parts() if expr in found)


def _wants_panels(analysis: Analysis, blocking: Blocking, expr: Expr) -> bool:
    """Whether the inner loops would otherwise step through a large operand a few cache lines at a time."""
    nest, vector = analysis.nest, blocking.vector
    if vector not in [loop.index for loop in nest.loops] or expr.symbols.isdisjoint(loop.index for loop in nest.inner):
        return False
    assert vector is not None
    stands_alone = analysis.runs[vector] == next(loop.extent for loop in nest.loops if loop.index == vector)
    depth = analysis.total // analysis.outputs
    is_large = analysis.counts[vector] * depth * expr.dtype.itemsize > analysis.tuning.first_level_bytes
    has_several_panels = analysis.counts[vector] > blocking.step(vector)
    return stands_alone and is_large and has_several_panels and not _is_read_in_order(expr, vector, nest.inner[-1])


def _is_read_in_order(expr: Expr, vector: Symbol, innermost: Loop) -> bool:
    """Whether it is a load whose lanes and whose passes both go an element at a time, as a sliding window does."""
    return expr.op == "load" and all(stride_along(expr.data.address, each) == 1 for each in (vector, innermost.index))


def _packer(store: Store, order: list[Loop], along: Loop, reader: Blocking, context: Context) -> BlockedNest:
    """The nest that packs an operand, in the vectors of the nest that will read it."""
    nest, others = Map(order, [store]), [loop.index for loop in order if loop != along]
    blocking = block_along(Analysis(nest, context), along.index, others)._replace(lanes=reader.lanes)
    is_square = blocking.jam is not None and blocking.rows == reader.lanes
    if not is_square:
        blocking = blocking._replace(jam=None, rows=1, unroll=reader.unroll if order[-1] != along else 1)
    return renumbered(nest, blocking, order)


def pack_operands(member: BlockedNest, context: Context, known: dict[object, Access]) -> list[BlockedNest]:
    """The nests that pack operands, then the nest itself. `known` holds what has been packed and is still good."""
    nest, blocking = member
    if (vector := blocking.vector) is None or isinstance(nest, Scatter):
        return [member]
    analysis = Analysis(nest, context)
    packers, replacements = [], {}
    for expr in list(_worth_packing(analysis, blocking)):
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
        if _wants_panels(analysis, blocking, expr):
            width = blocking.step(vector)
            shape[len(outer) :] = [(along.extent + width - 1) // width, *shape[len(outer) : -1], width]
            index[len(outer) :] = [index[-1] // width, *index[len(outer) : -1], index[-1] % width]
            order = [*outer, along, *inner]
        key = (expr, tuple(order), tuple(shape))
        if key not in known:
            known[key] = splitting.temporary(expr, shape, index)
            packers.append(_packer(Store(known[key], expr), order, along, blocking, context))
        replacements[expr] = expressions.load(*known[key])
    return [*packers, BlockedNest(nest.with_roots(expressions.replace(nest.roots, replacements)), blocking)]
