"""A kernel, as it is scheduled: how many threads take each row, and where the rows' temporaries lie."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from attrs import Factory, define, evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.cuda import grouping
from opscript.codegen.native.cuda.nests import coalesced, count_of, elements
from opscript.codegen.native.cuda.target import LARGEST_BLOCK, VECTOR_BYTES, WARP, Context, power_of_two
from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.plan import (
    Compute,
    Fold,
    Loop,
    Map,
    Nest,
    Reduction,
    Scan,
    Scatter,
    Sort,
    Step,
    Storage,
    all_steps,
    as_size,
    index_symbol,
    stride_along,
)
from opscript.types import sizes

_SECTOR_BYTES, _TILE_WIDTH = 32, 16
GRID = 0  # in place of a team's size: the kernel is one nest, and all its threads share that nest's loops


@define(eq=False)
class Kernel:
    """A team of threads takes each index of `rows`, and runs the steps for it."""

    rows: list[Loop]
    steps: list[Step]
    team: int
    block: int
    private: dict[Storage, int] = Factory(dict)  # never in global memory while it runs -> the elements of one row
    replicated: set[Storage] = Factory(set)  # of those, the numbers that each member of the team has a copy of
    carried: list[Storage] = Factory(list)  # of those, the ones that are copied in first and out last

    @property
    def nests(self) -> list[Nest]:
        return [nest for step in all_steps(self.steps) if isinstance(step, Compute) for nest in step.nests]

    def storages(self) -> list[Storage]:
        """Those that it needs in global memory."""
        found = [access.storage for nest in self.nests for access in nest.accesses()]
        found += [storage for nest in self.nests for storage in nest.evidence()]
        return [each for each in dict.fromkeys(found) if each not in self.private or each in self.carried]


def kernel_of(nests: Sequence[Nest], local: Collection[Storage], context: Context) -> Kernel:
    """`local` are the temporaries that nothing but these nests uses."""
    first = nests[0]
    if len(nests) == 1 and grouping.is_pointwise(first):
        return Kernel(
            [], [Compute([_tiled(coalesced(first)) if isinstance(first, Map) else first])], GRID, context.tuning.block
        )
    if len(nests) == 1 and isinstance(first, Reduction):
        nests = [coalesced(first)]
    rows, nests = grouping.by_rows(nests, grouping.common_axes(nests))
    return arrange(rows, [Compute(_recomputed(nests, local, context))], local, (), context)


def _tiled(nest: Nest) -> Nest:
    """Where a map reads along one loop and writes along another, a warp takes whole sectors of both."""
    *outer, last = nest.loops or [Loop(index_symbol("i", 0), 1)]
    for load in nest.loads():
        across = stride_along(load.data.address, last.index)
        down = next((loop for loop in outer if stride_along(load.data.address, loop.index) == 1), None)
        height = _SECTOR_BYTES // load.dtype.itemsize
        if down is None or across == 0 or (isinstance(across, int) and abs(across) < height):
            continue
        if down.extent % height == 0 and last.extent % _TILE_WIDTH == 0:
            steps = {down: height, last: _TILE_WIDTH}
            within = [Loop(index_symbol("t", at), step) for at, step in enumerate(steps.values())]
            indices = {
                old.index: as_size(old.index) * new.extent + as_size(new.index) for old, new in zip(steps, within)
            }
            tiles = [Loop(loop.index, loop.extent // steps.get(loop, 1)) for loop in nest.loops]
            return nest.reindexed(indices, [*tiles, *within], [])
    return nest


def arrange(
    rows: list[Loop], steps: list[Step], local: Collection[Storage], carried: Collection[Storage], context: Context
) -> Kernel:
    kernel = Kernel(rows, steps, 1, WARP)
    for step in all_steps(steps):
        if isinstance(step, Compute):
            step.nests = [coalesced(nest) if isinstance(nest, Map | Reduction) else nest for nest in step.nests]
    count, target = context.example(count_of(rows)), context.target
    kernel.team = _team_size(rows, kernel.nests, context)
    if kernel.team <= WARP:  # small blocks spread few rows over more multiprocessors
        kernel.block = max(min(power_of_two(count * kernel.team // target.multiprocessors), target.tuning.block), WARP)
    else:
        kernel.block = kernel.team
    if count * kernel.team < target.threads // 2:
        context.rely_on_small(max((count_of([*nest.loops, *nest.inner]) for nest in kernel.nests), key=context.example))
    _place_temporaries(kernel, local, carried, context)
    return kernel


def _team_size(rows: list[Loop], nests: Sequence[Nest], context: Context) -> int:
    tuning, count = context.tuning, context.example(count_of(rows))
    longest = max(_lanes_worth_having(nest, context) for nest in nests)
    is_large = count >= tuning.many_columns or count * longest > tuning.cached
    if (is_large or longest <= tuning.shortest_chunk) and grouping.runs_down_columns(rows, nests, context):
        return 1
    share = min(max(count * longest // context.target.threads, 4), tuning.elements_per_thread)
    least = min(tuning.coalescing_lanes, longest // 4)
    return min(power_of_two(max(longest // share, least)), LARGEST_BLOCK)


def _lanes_worth_having(nest: Nest, context: Context) -> int:
    if isinstance(nest, Scatter | Fold):
        return context.example(count_of(nest.loops))
    # A pass of these ends in an exchange, so they gain from lanes that would be too many for a sum.
    return elements(nest, context) * (4 if isinstance(nest, Scan | Sort) and elements(nest, context) > WARP else 1)


def _recomputed(nests: list[Nest], local: Collection[Storage], context: Context) -> list[Nest]:
    """Have later nests compute a temporary again, where they read it just as it was written."""
    nests = list(nests)
    writers = collections.Counter(store.target.storage for nest in nests for store in nest.stores)
    for position, _ in enumerate(nests):
        nest, later = nests[position], nests[position + 1 :]
        is_stable = all(each.writes().isdisjoint(nest.reads()) for each in (nest, *later))
        for store in nest.stores if isinstance(nest, Map) and nest.loops and is_stable else ():
            storage = store.target.storage
            is_cheap = expressions.cost([store.value]) <= context.tuning.recomputed_instructions
            if storage in local and writers[storage] == 1 and is_cheap:
                values = [_in_terms_of(reader, nest, store.target.address, store.value, storage) for reader in later]
                if all(each is not None for each in values):
                    later = [r.with_roots(expressions.replace(r.roots, v or {})) for r, v in zip(later, values)]
                    kept = [each for each in nests[position].stores if each is not store]
                    nests[position:] = [evolve(nest, stores=kept), *later]
    return [nest for nest in nests if nest.roots]


def _in_terms_of(
    reader: Nest, writer: Nest, address: sizes.Size, value: Expr, storage: Storage
) -> dict[Expr, Expr] | None:
    """What each of a nest's loads of a storage stands for; or None if any cannot be told."""
    loads, loops = [load for load in reader.loads() if load.data.storage is storage], [*reader.loops, *reader.inner]
    if not loads:
        return {}
    if isinstance(reader, Sort) or [loop.extent for loop in loops] != [loop.extent for loop in writer.loops]:
        return None
    names = {theirs.index: as_size(ours.index) for theirs, ours in zip(writer.loops, loops)}
    if any(load.args or load.data.address != sizes.substitute(address, names) for load in loads):
        return None
    return dict.fromkeys(loads, expressions.substitute([value], names)[0])


def _row_length(storage: Storage, kernel: Kernel) -> int | None:
    """If each row has a stretch of the storage to itself, of a fixed length and with no gaps: that length."""
    rows, count = count_of(kernel.rows), storage.count * storage.parts
    length = count // rows if rows != 0 else 0
    if not isinstance(length, int) or not length or length * rows != count:
        return None
    addresses = {access.address for nest in kernel.nests for access in nest.accesses() if access.storage is storage}
    strides = {tuple(stride_along(address, row.index) for row in kernel.rows) for address in addresses}
    return length if len(strides) == 1 and (not kernel.rows or length in (1, *strides.pop())) else None


def padded_bytes(storage: Storage, length: int) -> int:
    return -(-length * storage.element.itemsize // VECTOR_BYTES) * VECTOR_BYTES


def _place_temporaries(
    kernel: Kernel, local: Collection[Storage], carried: Collection[Storage], context: Context
) -> None:
    tuning, nests = context.tuning, kernel.nests
    lengths = {each: _row_length(each, kernel) for each in kernel.storages() if each in local or each in carried}
    room = tuning.shared_bytes // (kernel.block // kernel.team)
    for storage, length in sorted(((s, n) for s, n in lengths.items() if n), key=lambda item: item[1]):
        writers = [nest for nest in nests if storage in nest.writes()]
        if kernel.team == 1:
            if length > tuning.registers:
                continue
        elif length == 1 and storage not in carried and all(map(_may_run_on_every_lane, writers)):
            kernel.replicated.add(storage)
        elif (room := room - padded_bytes(storage, length)) < 0:
            continue
        kernel.private[storage] = length
        kernel.carried += [storage] * (storage in carried)


def _may_run_on_every_lane(nest: Nest) -> bool:
    return isinstance(nest, Map | Reduction) and not nest.loops and nest.writes().isdisjoint(nest.reads())
