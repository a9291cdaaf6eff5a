"""Running neighbouring nests tile by tile: what passes between them stays in cache, and threads share the tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from attrs import Factory, define

from opscript.codegen.native.cpu.analysis import Analysis, Context
from opscript.codegen.native.cpu.blocking import BlockedNest
from opscript.codegen.native.expressions import Access
from opscript.codegen.native.passes.coalescing import can_coalesce, index_formulas
from opscript.codegen.native.plan import Loop, Nest, Scatter, Storage, panels_along, stride_along
from opscript.types import sizes
from opscript.types.sizes import Size


@define(eq=False)
class Group:
    """Nests that run tile by tile: each tile is a stretch of `loops[-1]`, at one index of the loops before."""

    members: list[BlockedNest]
    loops: list[Loop] = Factory(list)  # shared by all the nests; none if the work is too small to divide
    tile: Size = 1
    cycles: Size = 0  # an estimate for the whole
    weights: list[int] = Factory(list)  # the same for each nest, at the likely sizes
    private: dict[Storage, tuple[Size, ...]] = Factory(dict)  # needed only within a tile -> each loop's step in it
    scales: list[Size] = Factory(list)  # for each nest, the indices of its own loop that one of the tiled loop covers
    unjoined: list[Nest] = Factory(list)  # the nests before their loops were coalesced

    @property
    def nests(self) -> list[Nest]:
        return [member.nest for member in self.members]

    def storages(self) -> list[Storage]:
        accessed = [access.storage for nest in self.nests for access in nest.accesses()]
        return list(dict.fromkeys([*accessed, *(storage for nest in self.nests for storage in nest.evidence())]))


def cycles(member: BlockedNest, context: Context) -> Size:
    nest, vector = member.nest, member.blocking.vector
    analysis = Analysis(nest, context)
    instructions = (
        analysis.cost(vector) if vector in analysis.runs and vector else analysis.total * analysis.instructions
    )
    moved = sum(each.dtype.itemsize * analysis.total / analysis.reuse(each) for each in analysis.step_loads)
    moved += sum(store.value.dtype.itemsize * analysis.outputs for store in nest.stores)
    instructions = max(instructions, moved / analysis.tuning.bytes_per_instruction)
    count = sizes.product(loop.extent for loop in nest.loops)
    for loop in nest.inner:
        is_ragged = not sizes.symbols(loop.extent).isdisjoint(analysis.counts)
        count = count * (analysis.counts[loop.index] if is_ragged else loop.extent)
    return count * max(round(instructions / analysis.total * 128), 1) // 256


def _divisible_depth(member: BlockedNest, context: Context) -> int:
    """How many of the outer loops a tile may cut: all but the last of them are then taken one index at a time."""
    nest, blocking = member
    if isinstance(nest, Scatter):  # passes cannot meet where they differ in a loop that is part of the address
        return int(bool(nest.loops) and nest.loops[0].index in sizes.symbols(nest.stores[0].target.address))
    blocked = [at for at, loop in enumerate(nest.loops) if loop.index in (blocking.vector, blocking.jam)]
    depth = min(blocked, default=len(nest.loops) - 1) + 1
    formulas = index_formulas(nest)
    while blocked and depth > 1 and can_coalesce(nest, nest.loops[depth - 2], nest.loops[depth - 1], formulas):
        if not isinstance(extent := nest.loops[depth - 1].extent, int) or extent >= context.target.tuning.short_loop:
            break
        depth -= 1
    return depth


def _row_step(address: Size, loop: Loop) -> tuple[Size, Size]:
    """The elements that one index of a loop spans, and the loop's extent. Panels count whole."""
    if panels := panels_along(address, loop.index):
        width, step = panels
        return step // width, (loop.extent + width - 1) // width * width
    return stride_along(address, loop.index), loop.extent


def row_sizes(storage: Storage, nests: Sequence[Nest], loops: Sequence[Loop]) -> tuple[Size, ...] | None:
    """If each index of `loops` has its own stretch of the storage, in order and with no gaps: each loop's step."""
    loads = [load for nest in nests for load in nest.loads() if load.data.storage is storage]
    addresses = {store.target.address for nest in nests for store in nest.stores if store.target.storage is storage}
    found = set()
    for address in addresses | {load.data.address for load in loads}:
        steps = [storage.count * storage.parts]
        for loop in loops:
            step, extent = _row_step(address, loop)
            if step * extent != steps[-1]:
                return None
            steps.append(step)
        found.add(tuple(steps[1:]))
    is_dense = not storage.is_external and storage.shape and not any(load.args for load in loads)
    return found.pop() if is_dense and len(found) == 1 else None


def _is_independent(storage: Storage, users: Sequence[Nest], loops: Sequence[Loop]) -> bool:
    """Whether tiles can run in any order, as far as a storage that the nests write is concerned."""
    return len(users) == 1 or row_sizes(storage, users, loops) is not None


def _shared_depth(nests: Sequence[Nest], limit: int, added: Nest) -> int:
    """How many outer loops a group can still be cut along, once a nest has joined it."""
    if added.loops[:1] != nests[0].loops[:1] or any(added.must_stay_apart(nest) for nest in nests):
        return 0
    nests = [*nests, added]
    written = set().union(*(nest.writes() for nest in nests)) & (added.reads() | added.writes())
    used = [nest.reads() | nest.writes() for nest in nests]
    users = {storage: [nest for nest, theirs in zip(nests, used) if storage in theirs] for storage in written}
    for depth in range(limit, 0, -1):
        loops = nests[0].loops[:depth]
        if added.loops[:depth] == loops and all(_is_independent(*each, loops) for each in users.items()):
            return depth
    return 0


def _has_tasks_for_all_cores(members: Sequence[BlockedNest], depth: int, context: Context) -> bool:
    loops = members[-1].nest.loops[:depth]
    step = max(member.blocking.step(loops[-1].index) for member in members)
    return context.example(sizes.product(loop.extent for loop in loops)) >= 2 * context.target.cores * step


def _bytes_within(nest: Nest, access: Access, depth: int, context: Context) -> int:
    """What an access reaches at one index of the first `depth` loops."""
    moving = [loop.extent for loop in (*nest.loops[depth:], *nest.inner) if loop.index in sizes.symbols(access.address)]
    return (
        min(context.example(sizes.product(moving)), context.example(access.storage.count))
        * access.storage.dtype.itemsize
    )


def _outgrows_cache(member: BlockedNest, depth: int, context: Context) -> bool:
    """Whether what it stores in a tile of this depth is gone before the next nest reads it."""
    nest = member.nest
    stored = sum(_bytes_within(nest, store.target, depth, context) for store in nest.stores)
    return stored > context.target.tuning.resident_bytes


def _shared_bytes(nests: Sequence[Nest], depth: int, context: Context) -> int:
    """Of the operands that every tile reads anew, such as weights."""
    return sum(
        _bytes_within(nest, load.data, depth, context)
        for nest in nests
        for load in nest.loads()
        if nest.loops[depth - 1].index not in load.symbols
    )


def _joined_depth(group: Group, depth: int, member: BlockedNest, context: Context) -> int:
    """The depth of a group once a nest has joined it, or 0 if it should not."""
    if len(group.members) >= context.target.tuning.max_tile_nests or not depth:
        return 0
    own = _divisible_depth(member, context)
    joined = _shared_depth(group.nests, min(depth, own), member.nest)
    if not joined or joined == own == depth:
        return joined
    coarser = group.members * (joined < depth) + [member] * (joined < own)
    fits = not any(_outgrows_cache(each, joined, context) for each in coarser)
    return joined if fits and _has_tasks_for_all_cores([*group.members, member], joined, context) else 0


def _may_precede(nest: Nest, group: Group) -> bool:
    reads, writes = nest.reads(), nest.writes()
    return not nest.checks and not any(
        other.checks or other.writes() & (reads | writes) or other.reads() & writes for other in group.nests
    )


def form_groups(members: Sequence[BlockedNest], context: Context) -> list[Group]:
    groups: list[Group] = []
    depths: dict[Group, int] = {}
    for member, following in itertools.zip_longest(members, members[1:]):
        last = groups[-1] if groups else None
        if last and (depth := _joined_depth(last, depths[last], member, context)):
            group = last
        else:
            group, depth = Group([]), _divisible_depth(member, context)
            # An operand that is packed for the next nest need not come between that and the group before.
            is_aside = (
                last
                and following
                and following.nest.reads() & last.nests[-1].writes()
                and _may_precede(member.nest, last)
                and _joined_depth(last, depths[last], following, context)
            )
            groups.insert(len(groups) - bool(is_aside), group)
        work, depths[group] = cycles(member, context), depth
        group.members.append(member)
        group.weights.append(max(context.example(work), 1))
        group.cycles += work
    return [part for group in groups for part in _tiled(group, depths[group], context)]


def _tiled(group: Group, depth: int, context: Context) -> list[Group]:
    """The group, or its halves: a tile must suit every nest, which may leave too few tasks to keep the cores busy."""
    members, middle = group.members, len(group.members) // 2
    _choose_tile(group, depth, context)
    even, launch = context.example(group.cycles) / context.target.cores, context.target.tuning.launch_cycles
    if not middle or _duration(group, context) < even * context.target.tuning.uneven_tasks + 2 * launch:
        return [group]
    halves = form_groups(members[:middle], context) + form_groups(members[middle:], context)
    return min([group], halves, key=lambda groups: sum(_duration(each, context) for each in groups))


def _duration(group: Group, context: Context) -> float:
    """In cycles, until the last core is done."""
    work, tuning = context.example(group.cycles), context.target.tuning
    if not group.loops or work < tuning.parallel_cycles:
        return work
    *outer, extent = (max(context.example(loop.extent), 1) for loop in group.loops)
    tasks = math.prod(outer) * max(extent / context.example(group.tile), 1)
    rounds, rest = divmod(tasks, context.target.cores)
    return work / tasks * (rounds + min(rest, 1)) + tuning.launch_cycles


def _join_blocked_rows(group: Group, depth: int, context: Context) -> None:
    """Let a tile cut any row of a batch of images, where whole blocks of rows would otherwise take whole images."""
    members, scales = zip(*(coalesced(member, depth) for member in group.members))
    nests = [member.nest for member in members]
    if (
        len(set(scales)) == 1
        and scales[0] != 1
        and all(member.blocking.jam and _divisible_depth(member, context) >= depth for member in members)
        and all(_shared_depth(nests[:at], depth, nests[at]) == depth for at in range(1, len(nests)))
    ):
        group.members = list(members)


def _choose_tile(group: Group, most: int, context: Context) -> None:
    tuning = context.target.tuning
    is_small = isinstance(group.cycles, int) and group.cycles < tuning.parallel_cycles
    if is_small or not most:
        group.members = [coalesced(member, 0)[0] for member in group.members]
        return
    _join_blocked_rows(group, most, context)
    loops = group.nests[0].loops
    per_index = [
        group.cycles // sizes.maximum(sizes.product(loop.extent for loop in loops[:d]), 1) for d in range(most + 1)
    ]
    depth = next((d for d in range(1, most) if context.example(per_index[d]) <= tuning.tile_cycles), most)
    group.loops, granule, aligned = loops[:depth], 1, 1
    group.unjoined = group.nests
    group.members, group.scales = map(list, zip(*(coalesced(member, depth) for member in group.members)))
    for (nest, blocking), scale in zip(group.members, group.scales):
        step = blocking.step(nest.loops[depth - 1].index)
        whole = step // math.gcd(step, scale) if isinstance(scale, int) else step
        aligned = math.lcm(aligned, whole)
        if scale == 1 or blocking.jam:  # a ragged end would waste most of a block of registers
            granule = math.lcm(granule, whole)
        for address in (access.address for access in nest.accesses()):
            padded = _row_step(address, Loop(nest.loops[depth - 1].index, 1))[1]
            granule = math.lcm(granule, padded if isinstance(padded, int) else 1)
    tile_cycles = tuning.tile_cycles
    if (shared := _shared_bytes(group.unjoined, depth, context)) > tuning.resident_bytes:  # so it comes from afar
        most_cycles = context.example(group.cycles) // (tuning.tasks_per_core * context.target.cores)
        tile_cycles = max(min(int(shared * tuning.cycles_per_shared_byte), most_cycles), tile_cycles)
    wanted = tile_cycles // sizes.maximum(per_index[depth], 1)
    aligned = math.lcm(aligned, granule)
    if aligned <= max(context.example(wanted), granule):  # then no tile needs a ragged end of its own
        granule = aligned
    group.tile = sizes.maximum(wanted // granule, 1) * granule


def coalesced(member: BlockedNest, depth: int) -> tuple[BlockedNest, Size]:
    """The nest with neighbouring loops joined, from the tiled one inwards; and by how much that stretches a tile."""
    nest, blocking = member
    formulas = index_formulas(nest)
    scale: Size = 1
    dropped: dict[sizes.Symbol, Size] = {}
    parts = []
    for loops, first in ((nest.loops, max(depth - 1, 0)), (nest.inner, 0)):
        joined = list(loops[: first + 1])
        for outer, loop in zip(loops[first:], loops[first + 1 :]):
            if outer.index in (blocking.vector, blocking.jam) or not can_coalesce(nest, outer, loop, formulas):
                joined.append(loop)
                continue
            if loops is nest.loops and len(joined) == depth:
                scale = scale * loop.extent
            dropped[outer.index] = 0
            joined[-1] = Loop(loop.index, joined[-1].extent * loop.extent)
        parts.append(joined)
    return BlockedNest(nest.reindexed(dropped, *parts), blocking), scale
