"""Nests with too few rows to keep the machine busy, as several nests that have more."""

from __future__ import annotations

from attrs import evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.cuda.nests import (
    AtomicScatter,
    Merge,
    SortedScatter,
    coalesced,
    contiguous_index,
    count_of,
)
from opscript.codegen.native.cuda.target import Context, divided_up, power_of_two
from opscript.codegen.native.expressions import Access, Expr, of_size
from opscript.codegen.native.passes import splitting
from opscript.codegen.native.plan import (
    Assign,
    Branch,
    Compute,
    Jump,
    Label,
    Loop,
    Map,
    Move,
    Nest,
    Reduction,
    Scan,
    Scatter,
    Scope,
    Sort,
    Step,
    Storage,
    Store,
    as_size,
    dense_strides,
    index_symbol,
)
from opscript.types import dtypes, sizes
from opscript.types.sizes import Size, Symbol

_RUN = Symbol("$run", 1)


def split(nest: Nest, context: Context) -> list[Nest | Step]:
    match nest:
        case Reduction():
            return list(_split_reduction(nest, context))
        case Scan():
            return list(_split_scan(nest, context))
        case Sort():
            return _split_sort(nest, context)
        case Scatter():
            return _split_scatter(nest, context)
    return [nest]


def _chunk(nest: Nest, context: Context) -> tuple[int, bool] | None:
    """How much of the inner loops one team should take, and whether neighbouring outputs lie side by side."""
    tuning, target = context.tuning, context.target
    outputs, length = context.example(count_of(nest.loops)), context.example(count_of(nest.inner))
    if nest.checks or outputs * length <= tuning.cached // 4:
        return None
    is_across = contiguous_index(nest, [], context) in [loop.index for loop in nest.loops]
    if is_across:
        is_needed = outputs < 4 * tuning.many_columns and outputs * length > tuning.cached
        chunk = max(power_of_two(outputs * length // (2 * target.threads)), tuning.shortest_chunk)
    else:
        is_needed = outputs < target.multiprocessors // 2 and length > tuning.long_row
        chunk = max(power_of_two(outputs * length // (8 * target.multiprocessors)), tuning.long_row // 8)
    return (chunk, is_across) if is_needed and length >= 2 * chunk else None


def _split_reduction(nest: Nest, context: Context) -> list[Nest]:
    if (found := _chunk(nest, context)) is None:
        return [nest]
    return list(splitting.split_reduction(coalesced(nest), *found, context.example))


def _split_scan(nest: Nest, context: Context) -> list[Nest]:
    """A running sum as the sums of chunks, a running sum of those, and a scan of each chunk that starts from it."""
    found = _chunk(nest, context)
    if found is None or [each.data for each in nest.reductions()] != ["sum"]:
        return [nest]
    (chunk, is_across), (so_far,) = found, nest.reductions()
    chunks = splitting.chunks_of(nest, chunk, context.example)
    order = [*chunks.parts, *nest.loops] if is_across else [*nest.loops, *chunks.parts]
    shape, index = [loop.extent for loop in order], [as_size(loop.index) for loop in order]
    totals, running = (splitting.temporary(so_far, shape, index) for _ in range(2))
    (of_chunk,) = expressions.substitute([so_far], chunks.indices)
    first = Reduction(order, [Store(totals, of_chunk)], chunks.within)
    sums = Expr("reduce", so_far.dtype, expressions.load(*totals), data="sum")
    as_inner = {part.index: as_size(loop.index) for part, loop in zip(chunks.parts, chunks.across)}
    second = Scan([], [Store(running, sums)]).reindexed(as_inner, nest.loops, chunks.across)
    step = running.storage.strides[order.index(chunks.parts[-1])]
    number = sum(
        as_size(part.index) * stride
        for part, stride in zip(chunks.parts, dense_strides([p.extent for p in chunks.parts]))
    )
    previous = expressions.load(running.storage, running.address - sizes.minimum(number, 1) * step)
    before = expressions.select(of_size(number) > 0, previous, 0)
    third = nest.reindexed(chunks.indices, order, chunks.within)
    return [first, second, third.with_roots(expressions.replace(third.roots, {of_chunk: before + of_chunk}))]


def _split_sort(nest: Sort, context: Context) -> list[Nest | Step]:
    """Blocks sort tiles, and then runs are merged in pairs, from the keys into a spare copy that takes their place."""
    ((along, length),), ((keys, value),), tile = nest.inner, nest.stores, context.tuning.sorted_tile
    if context.example(length) <= tile:
        return [nest]
    part = Loop(index_symbol("i", len(nest.loops)), divided_up(length, tile))
    start = as_size(part.index) * tile
    within = Loop(along, sizes.minimum(length - start, tile))
    tiles = nest.reindexed({along: as_size(along) + start}, [*nest.loops, part], [within])
    spare = Storage(keys.storage.dtype, keys.storage.shape, keys.storage.strides)
    copy = Store(Access(spare, keys.address), value.args[0])
    merge = Merge([*nest.loops, *nest.inner], [copy], run=as_size(_RUN), words=nest.words)
    run, end = of_size(as_size(_RUN)), Label()
    steps: list[Step] = [
        Branch(run >= of_size(length), [Jump(end)], []),
        Compute([merge], [spare]),
        Move(keys.storage, spare),
        Assign({_RUN: run * 2}),
    ]
    return [tiles, Assign({_RUN: of_size(tile)}), Scope(steps, end, Label())]


def in_order(nest: Scatter) -> Scatter:
    """Passes cannot meet where they differ in a loop that is part of the address. The other loops become inner ones."""
    apart = [loop for loop in nest.loops if loop.index in sizes.symbols(nest.stores[0].target.address)]
    return evolve(nest, loops=apart, inner=[loop for loop in nest.loops if loop not in apart])


def _split_scatter(original: Scatter, context: Context) -> list[Nest | Step]:
    nest, tuning = in_order(original), context.tuning
    passes, ((target, placed),) = count_of(nest.inner), nest.stores
    if (
        context.example(passes) <= tuning.serial_scatter
        or context.example(count_of(nest.loops)) >= context.target.threads
    ):
        return [nest]
    value = placed.args[0]
    adds = value.op == "add" and value.args[0] is expressions.load(*target, nest.offset)
    if adds and value.dtype.kind in "iu" and value.dtype.itemsize >= 4:
        return [AtomicScatter(original.loops, original.stores)]
    rows = [loop for loop in nest.loops if loop.index in nest.offset.symbols]
    shape = (*(loop.extent for loop in rows), 2, passes)
    keys = Storage(dtypes.INT64, shape, dense_strides(shape))
    row: Size = sum(as_size(loop.index) * stride for loop, stride in zip(rows, keys.strides))
    number = sum(
        as_size(loop.index) * stride for loop, stride in zip(nest.inner, dense_strides([n for _, n in nest.inner]))
    )
    words = [
        Store(Access(keys, row + number), nest.offset),
        Store(Access(keys, row + passes + number), of_size(number)),
    ]
    rank = Loop(index_symbol("r", 0), passes)
    place = Access(keys, row + as_size(rank.index))
    sorted_keys = Store(place, Expr("reduce", dtypes.INT64, expressions.load(*place), data="sort"))
    # Splitting the sort names a loop after its position, so the rows take the names of theirs.
    names = [Loop(index_symbol("i", at), loop.extent) for at, loop in enumerate(rows)]
    sort = Sort(rows, [sorted_keys], [rank], words=2, block=1)
    sort = sort.reindexed({old.index: as_size(new.index) for old, new in zip(rows, names)}, names, [rank])
    last = SortedScatter([rank, *nest.loops], nest.stores, nest.inner, keys=place)
    return [Map([*rows, *nest.inner], words), *_split_sort(sort, context), last]
