"""Which nests share a kernel. They need loops in common, its *rows*, such that no row touches what another writes."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence

from opscript.codegen.native.cuda.nests import (
    AtomicScatter,
    Merge,
    SortedScatter,
    contiguous_index,
    count_of,
    is_linear,
    work,
)
from opscript.codegen.native.cuda.target import Context
from opscript.codegen.native.expressions import Access
from opscript.codegen.native.plan import Compaction, Fold, Loop, Nest, Scatter, Storage, TopK, as_size, index_symbol
from opscript.codegen.native.plan.storage import stride_along
from opscript.types import sizes
from opscript.types.sizes import Size

Axis = list[Loop]  # of each nest, the loop that is this one of the rows


@functools.lru_cache(maxsize=1024)
def _own_stride(address: Size, axis: Loop, loops: tuple[Loop, ...]) -> Size | None:
    """The axis's stride, if an address tells the axis's index whatever the other loops do."""
    stride = stride_along(address, axis.index)
    if not all(is_linear(address, loop.index) for loop in loops) or sizes.bounds(stride)[0] < 0 or stride == 0:
        return None
    span = stride * axis.extent
    if span == 0:
        return None
    terms = [sizes.from_terms(dict([term])) for term in sizes.terms(address - stride * as_size(axis.index)).items()]
    low = high = sum(term % span if isinstance(term + span, int) else term for term in terms if term % span != 0)
    for index, extent in loops:
        step = stride_along(low, index)
        if sizes.bounds(step)[0] < 0 < sizes.bounds(step)[1]:
            return None
        first, last = (0, extent - 1) if sizes.bounds(step)[0] >= 0 else (extent - 1, 0)
        low, high = sizes.substitute(low, {index: first}), sizes.substitute(high, {index: last})
    return stride if sizes.bounds(low)[0] >= 0 and sizes.bounds(stride - high)[0] > 0 else None


def _strides(nest: Nest, axis: Loop, storages: set[Storage]) -> Iterator[tuple[Storage, Size | None]]:
    def stride(access: Access, inner: list[Loop], is_indirect: bool) -> Size | None:
        return None if is_indirect else _own_stride(access.address, axis, (*nest.loops, *inner))

    stored = [Loop(nest.inner[0].index, nest.count)] if isinstance(nest, TopK) else nest.inner
    for target, _ in nest.stores:
        if target.storage in storages:
            yield target.storage, stride(target, stored, isinstance(nest, Scatter | Compaction))
    for load in nest.loads():
        if load.data.storage in storages:
            yield load.data.storage, stride(load.data, nest.inner, bool(load.args))


def common_axes(nests: Sequence[Nest], repeats: bool = False) -> list[Axis]:
    """If the nests run `repeats`, a row must keep clear even of what another writes by the same nest."""
    users = collections.Counter(storage for nest in nests for storage in nest.reads() | nest.writes())
    shared = {storage for nest in nests for storage in nest.writes() if repeats or users[storage] > 1}
    axes: list[Axis] = []
    for first in nests[0].loops:
        axis: Axis = []
        known: dict[Storage, Size | None] = {}
        for position, nest in enumerate(nests):
            taken = [each[position] for each in axes]
            for loop in nest.loops if position else [first]:
                if loop.extent == first.extent and loop not in taken:
                    found = list(_strides(nest, loop, shared))
                    joined = dict(found) | known
                    if all(stride is not None and stride == joined[storage] for storage, stride in found):
                        axis.append(loop)
                        known = joined
                        break
            else:
                break
        else:
            axes.append(axis)
    return axes


def by_rows(nests: Sequence[Nest], axes: Sequence[Axis]) -> tuple[list[Loop], list[Nest]]:
    """The rows, and what each nest does at one of them."""
    rows = [Loop(index_symbol("k", at), axis[0].extent) for at, axis in enumerate(axes)]
    found = []
    for position, nest in enumerate(nests):
        names = {axis[position].index: as_size(row.index) for axis, row in zip(axes, rows)}
        found.append(nest.reindexed(names, [loop for loop in nest.loops if loop.index not in names], nest.inner))
    return rows, found


def runs_down_columns(rows: list[Loop], nests: Sequence[Nest], context: Context) -> bool:
    """Whether neighbouring rows lie side by side in memory, so that each is best left to one thread."""
    heaviest = max(nests, key=lambda nest: work(nest, context))
    return contiguous_index(heaviest, rows, context) in [row.index for row in rows]


def time_by_rows(rows: list[Loop], nests: Sequence[Nest], context: Context) -> float:
    """The work of the busiest multiprocessor."""
    count, tuning = context.example(count_of(rows)), context.tuning
    total = count * sum(work(nest, context) for nest in nests)
    busy = float(min(count, context.target.multiprocessors))
    if total > tuning.cached and runs_down_columns(rows, nests, context):
        busy = min(busy, busy * count / tuning.many_columns)
    return total / busy


def time_apart(nests: Sequence[Nest], context: Context) -> float:
    """With a launch for each, and with what passes between them going through memory."""
    spread = 2 * sum(work(nest, context) for nest in nests) / context.target.multiprocessors
    return spread + len(nests) * context.tuning.launch


def is_pointwise(nest: Nest) -> bool:
    """Whether it takes a thread for each index of its loops, and needs nothing else of them."""
    return not nest.inner or isinstance(nest, SortedScatter | Fold)


def _joins(group: list[Nest], nest: Nest, context: Context) -> bool:
    nests = [*group, nest]
    if len(nests) > context.tuning.max_nests or any(nest.must_stay_apart(each) for each in group):
        return False
    if any(isinstance(each, Merge | SortedScatter | AtomicScatter) for each in nests):
        return False
    is_related = any(each.writes() & nest.reads() or each.reads() & nest.reads() for each in group)
    if not is_related and sum(work(each, context) for each in nests) > context.tuning.launch:
        return False
    before = time_by_rows(*by_rows(group, common_axes(group)), context)
    saved = 2 * min(work(nest, context), work(group[-1], context)) / context.target.multiprocessors
    return time_by_rows(*by_rows(nests, common_axes(nests)), context) <= before + saved + time_apart([nest], context)


def form_groups(nests: Sequence[Nest], context: Context) -> list[list[Nest]]:
    groups: list[list[Nest]] = []
    for nest in nests:
        if groups and _joins(groups[-1], nest, context):
            groups[-1].append(nest)
        else:
            groups.append([nest])
    return groups
