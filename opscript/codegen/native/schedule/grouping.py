"""Running neighbouring nests tile by tile: what passes between them stays in cache, and threads share the tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opscript.codegen.native.plan import Group, Loop, Nest, Storage, panels_along, stride_along
from opscript.codegen.native.schedule.blocking import Analysis, Context, can_coalesce, index_formulas
from opscript.types import sizes
from opscript.types.sizes import Size

PARALLEL_CYCLES = 24_000  # below this, waking another thread costs more than it saves
_TILE_CYCLES = 6_000
_BYTES_AN_INSTRUCTION = 16  # what the second-level cache delivers
_MAX_NESTS = 24


def cycles(nest: Nest, context: Context) -> Size:
    analysis, vector = Analysis(nest, context), nest.blocking.vector
    instructions = (
        analysis.cost(vector) if vector in analysis.runs and vector else analysis.total * analysis.instructions
    )
    moved = sum(each.dtype.itemsize * analysis.total / analysis.reuse(each) for each in analysis.loads)
    moved += sum(store.value.dtype.itemsize * analysis.outputs for store in nest.stores)
    instructions = max(instructions, moved / _BYTES_AN_INSTRUCTION)
    count = sizes.product(loop.extent for loop in nest.loops)
    for loop in nest.inner:
        is_ragged = not sizes.symbols(loop.extent).isdisjoint(analysis.counts)
        count = count * (analysis.counts[loop.index] if is_ragged else loop.extent)
    return count * max(round(instructions / analysis.total * 128), 1) // 256


def _divisible_depth(nest: Nest) -> int:
    """How many of the outer loops a tile may cut: all but the last of them are then taken one index at a time."""
    if nest.placement is not None:  # passes cannot meet where they differ in a loop that is part of the address
        address = nest.stores[0].target.address
        is_apart = nest.loops and nest.loops[0].index in sizes.symbols(address) and not nest.is_scan
        return int(bool(is_apart))
    blocked = [at for at, loop in enumerate(nest.loops) if loop.index in (nest.blocking.vector, nest.blocking.jam)]
    depth = min(blocked, default=len(nest.loops) - 1) + 1
    formulas = index_formulas(nest)
    while blocked and depth > 1 and can_coalesce(nest, nest.loops[depth - 2], nest.loops[depth - 1], formulas):
        if not isinstance(extent := nest.loops[depth - 1].extent, int) or extent >= 64:
            break
        depth -= 1  # a short loop fills its registers only together with the one around it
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
        steps = [storage.count]
        for loop in loops:
            step, extent = _row_step(address, loop)
            if step * extent != steps[-1]:
                return None
            steps.append(step)
        found.add(tuple(steps[1:]))
    is_dense = not storage.is_external and storage.shape and not any(load.args for load in loads)
    return found.pop() if is_dense and len(found) == 1 else None


def _is_independent(storage: Storage, nests: Sequence[Nest], loops: Sequence[Loop]) -> bool:
    """Whether tiles can run in any order, as far as a storage that the nests write is concerned."""
    users = [nest for nest in nests if storage in nest.reads() | nest.writes()]
    return len(users) == 1 or row_sizes(storage, users, loops) is not None


def _shared_depth(nests: Sequence[Nest], limit: int, changed: Nest) -> int:
    written = set().union(*(nest.writes() for nest in nests)) & (changed.reads() | changed.writes())
    for depth in range(min(limit, _divisible_depth(changed)), 0, -1):
        loops = nests[0].loops[:depth]
        if changed.loops[:depth] == loops and all(_is_independent(storage, nests, loops) for storage in written):
            return depth
    return 0


def form_groups(nests: Sequence[Nest], context: Context) -> list[Group]:
    groups: list[Group] = []
    depths: list[int] = []
    for nest in nests:
        work, own = cycles(nest, context), _divisible_depth(nest)
        if groups and len(groups[-1].nests) < _MAX_NESTS:
            group = groups[-1]
            depth = _shared_depth([*group.nests, nest], depths[-1], nest)
            rows = context.example(sizes.product(loop.extent for loop in nest.loops[:depth]))
            steps = (
                max(each.blocking.step(nest.loops[depth - 1].index) for each in (*group.nests, nest)) if depth else 1
            )
            if depth and (rows >= 2 * context.target.cores * steps or depth == own == depths[-1]):
                group.nests.append(nest)
                group.cycles, depths[-1] = group.cycles + work, depth
                continue
        groups.append(Group([nest], cycles=work))
        depths.append(own)
    for group, depth in zip(groups, depths):
        _choose_tile(group, depth, context)
    return groups


def _choose_tile(group: Group, most: int, context: Context) -> None:
    is_small = isinstance(group.cycles, int) and group.cycles < PARALLEL_CYCLES
    if is_small or not most:
        group.nests = [coalesced(nest, 0)[0] for nest in group.nests]
        return
    loops = group.nests[0].loops
    per_index = [
        group.cycles // sizes.maximum(sizes.product(loop.extent for loop in loops[:d]), 1) for d in range(most + 1)
    ]
    depth = next((d for d in range(1, most) if context.example(per_index[d]) <= _TILE_CYCLES), most)
    group.loops, granule, aligned = loops[:depth], 1, 1
    group.unjoined = group.nests
    group.nests, group.scales = map(list, zip(*(coalesced(nest, depth) for nest in group.nests)))
    for nest, scale in zip(group.nests, group.scales):
        step = nest.blocking.step(nest.loops[depth - 1].index)
        whole = step // math.gcd(step, scale) if isinstance(scale, int) else step
        aligned = math.lcm(aligned, whole)
        if scale == 1 or nest.blocking.jam:  # a ragged end would waste most of a block of registers
            granule = math.lcm(granule, whole)
        for address in (access.address for access in nest.accesses()):
            padded = _row_step(address, Loop(nest.loops[depth - 1].index, 1))[1]
            granule = math.lcm(granule, padded if isinstance(padded, int) else 1)
    wanted = _TILE_CYCLES // sizes.maximum(per_index[depth], 1)
    aligned = math.lcm(aligned, granule)
    if aligned <= max(context.example(wanted), granule):  # then no tile needs a ragged end of its own
        granule = aligned
    group.tile = sizes.maximum(wanted // granule, 1) * granule


def coalesced(nest: Nest, depth: int) -> tuple[Nest, Size]:
    """The nest with neighbouring loops joined, from the tiled one inwards; and by how much that stretches a tile."""
    formulas, scale = index_formulas(nest), 1
    dropped: dict[sizes.Symbol, Size] = {}
    parts = []
    for loops, first in ((nest.loops, max(depth - 1, 0)), (nest.inner, 0)):
        joined = list(loops[: first + 1])
        for outer, loop in zip(loops[first:], loops[first + 1 :]):
            if outer.index in (nest.blocking.vector, nest.blocking.jam) or not can_coalesce(
                nest, outer, loop, formulas
            ):
                joined.append(loop)
                continue
            if loops is nest.loops and len(joined) == depth:
                scale = scale * loop.extent  # type: ignore[assignment]
            dropped[outer.index] = 0
            joined[-1] = Loop(loop.index, joined[-1].extent * loop.extent)
        parts.append(joined)
    return nest.reindexed(dropped, *parts), scale
