"""Fitting one nest to the registers: its vector axis, and the block that one pass computes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from opscript.codegen.native.cpu.analysis import Analysis
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.expressions import has_position
from opscript.codegen.native.passes.coalescing import index_formulas, uneven_symbols
from opscript.codegen.native.plan import Fold, Map, Nest, Scan, Scatter, Sort, TopK, stride_along
from opscript.types import sizes
from opscript.types.memory import CACHE_LINE
from opscript.types.sizes import Symbol


class Blocking(NamedTuple):
    """How a nest fills the registers: `unroll` vectors along one loop, for each of `rows` indices of another."""

    vector: Symbol | None = None
    lanes: int = 1
    unroll: int = 1
    jam: Symbol | None = None
    rows: int = 1

    def step(self, index: Symbol) -> int:
        return self.lanes * self.unroll if index == self.vector else self.rows if index == self.jam else 1


class BlockedNest(NamedTuple):
    nest: Nest
    blocking: Blocking


def choose_blocking(analysis: Analysis) -> Blocking:
    nest = analysis.nest
    ragged = set().union(*(sizes.symbols(loop.extent) for loop in nest.inner))
    ragged.update(*map(uneven_symbols, index_formulas(nest)))
    outer = [index for index, _ in nest.loops if index in analysis.runs and index not in ragged]
    inner = [index for index, _ in nest.inner if index in analysis.runs]
    match nest:
        case Scatter():
            return _scatter(analysis, nest, outer)
        case Scan() | Fold() if not outer or min(map(analysis.cost, outer)) > _scalar_cost(analysis):
            ends_unevenly = isinstance(nest, Fold) and nest.stops
            return Blocking(jam=outer[-1], rows=analysis.tuning.chains) if outer and not ends_unevenly else Blocking()
        case Scan() | Fold():
            candidates = outer
        case TopK() | Sort():
            candidates = inner
        case _:
            candidates = inner + outer
    if not candidates:
        return Blocking()
    vector = min(reversed(candidates), key=analysis.cost)
    return block_along(analysis, vector, [index for index in outer if index != vector])


def _scalar_cost(analysis: Analysis) -> float:
    """A fold's chains run side by side, and a processor issues more scalar instructions than vector ones."""
    share = analysis.tuning.scalar_instruction if isinstance(analysis.nest, Fold) else 1
    return analysis.total * analysis.instructions * share


def _scatter(analysis: Analysis, nest: Scatter, outer: list[Symbol]) -> Blocking:
    """Only a contiguous run that the data does not move is safe in one vector."""
    address = nest.stores[0].target.address
    runs = [index for index in outer if index not in nest.offset.symbols and stride_along(address, index) == 1]
    return Blocking(runs[0], analysis.lanes) if runs else Blocking()


def block_along(analysis: Analysis, vector: Symbol, others: list[Symbol]) -> Blocking:
    """The block for a given vector axis. Its rows come from one of `others`."""
    extent, tuning = analysis.runs[vector], analysis.tuning
    lanes = min(analysis.lanes, max(1 << (extent - 1).bit_length(), 2)) if isinstance(extent, int) else analysis.lanes
    plain, vectors = Blocking(vector, lanes), math.ceil(analysis.length(vector) / lanes)
    match analysis.nest:
        case Map():
            rearranged = _transposed(analysis, plain, others) or _interleaved(analysis, plain)
            return rearranged or plain._replace(unroll=_map_unroll(analysis, vectors))
        case TopK() | Sort():
            return plain._replace(unroll=tuning.chains if vectors >= 2 * tuning.long_loop else 1)
    is_inner = any(vector == loop.index for loop in analysis.nest.inner)
    if (jam := _loop_that_shares_loads(analysis, vector, others)) is None:
        return plain._replace(unroll=_reduction_unroll(analysis, vectors, is_inner))
    if is_inner:
        unroll = 2 if vectors >= tuning.long_loop else 1
        return plain._replace(unroll=unroll, jam=jam, rows=min(analysis.length(jam), tuning.chains))
    return _outer_product(analysis, plain._replace(jam=jam), vectors, analysis.length(jam))


def _transposed(analysis: Analysis, plain: Blocking, others: list[Symbol]) -> Blocking | None:
    """A square, where an access is strided along the lanes but contiguous along another loop."""
    assert plain.vector is not None
    if analysis.instructions >= analysis.tuning.transposed_body:
        return None
    turning = (analysis.transposing_loop(access, plain.vector) for access in analysis.nest.accesses())
    jam = next((index for index in turning if index in others), None)
    return plain._replace(jam=jam, rows=plain.lanes) if jam else None


def _interleaved(analysis: Analysis, plain: Blocking) -> Blocking | None:
    """All the passes of a short loop at once, so that their strided stores become one contiguous store."""
    assert plain.vector is not None
    jam = analysis.interleaving_loop(plain.vector)
    return plain._replace(jam=jam, rows=analysis.counts[jam]) if jam else None


def _map_unroll(analysis: Analysis, vectors: int) -> int:
    """Unrolling overlaps long chains, and spreads a loop's overhead over short bodies. In between it gains nothing."""
    tuning, body = analysis.tuning, analysis.instructions
    if vectors < tuning.long_loop:
        return 1
    if body >= tuning.long_chain and analysis.total >= tuning.worth_unrolling:
        return tuning.chains if body <= tuning.huge_body else 2
    return 2 if body <= tuning.short_body else 1


def _accumulators(analysis: Analysis) -> int:
    """How many sets of running totals fit, with a quarter of the registers left for operands."""
    nest = analysis.nest
    state = len(nest.initial) if isinstance(nest, Fold) else sum(1 + has_position(each) for each in analysis.reductions)
    return max(analysis.context.target.registers * 3 // 4 // state, 1)


def _loop_that_shares_loads(analysis: Analysis, vector: Symbol, others: list[Symbol]) -> Symbol | None:
    """The loop whose passes load the same vectors, so that computing several at once saves loads."""
    if analysis.instructions > analysis.tuning.jammed_body or isinstance(analysis.nest, Scan):
        return None
    shared = [load for load in analysis.step_loads if vector in load.symbols and analysis.reuse(load) > 1]
    sharing = [index for index in others if any(index not in load.symbols for load in shared)]
    return max(reversed(sharing), key=lambda index: min(analysis.length(index), analysis.tuning.max_rows), default=None)


def _reduction_unroll(analysis: Analysis, vectors: int, is_inner: bool) -> int:
    """Several totals hide the latency of adding to one, at a price in compile time."""
    tuning, body = analysis.tuning, analysis.instructions
    if body > (tuning.small_nest_body if analysis.total < tuning.worth_unrolling else tuning.huge_body):
        return 1
    cores = analysis.context.target.cores
    lacks_tasks = (
        analysis.total > cores * tuning.parallel_cycles
        and analysis.outputs < 2 * tuning.chains * analysis.lanes * cores
    )
    wanted = tuning.chains if is_inner or body > tuning.trivial_body or lacks_tasks else 2 * tuning.chains
    return _evenly(vectors // 2 if is_inner else vectors, min(wanted, _accumulators(analysis)))


def _outer_product(analysis: Analysis, jammed: Blocking, vectors: int, rows: int) -> Blocking:
    state = sum(2 if has_position(each) else 1 for each in analysis.reductions)
    spare, depth = max(analysis.instructions - 1, 1), analysis.total // analysis.outputs
    return _best_block(analysis.context.target, jammed, vectors, rows, depth, state, spare)


@functools.lru_cache(maxsize=256)
def _best_block(
    target: Target, jammed: Blocking, vectors: int, rows: int, depth: int, state: int, spare: int
) -> Blocking:
    """As many totals as the registers hold: each pass loads a few vectors, and a number for each row.

    Each total takes `state` registers, and the arithmetic needs `spare` ones.
    """
    tuning, registers, vector_bytes = target.tuning, target.registers, target.vector_bytes

    def blocks(unroll: int) -> Iterator[Blocking]:
        most = min(
            (registers - unroll - spare) // (unroll * state), tuning.max_rows if unroll > 1 else tuning.max_narrow_rows
        )
        return (jammed._replace(unroll=unroll, rows=height) for height in range(max(min(most, rows), 1), 0, -1))

    def step_cycles(width: int, height: int) -> float:
        busiest = max(width * height, width + height) / tuning.operations_per_cycle
        bound = max(busiest, tuning.multiply_add_latency, width * vector_bytes / tuning.streamed_bytes)
        return bound + (width + height) * tuning.block_load  # the fewer loads, the less can go wrong

    def cycles(block: Blocking) -> float:
        pieces = itertools.product(_pieces(vectors, block.unroll), _pieces(rows, block.rows))
        total = sum(across * down * step_cycles(width, height) for (across, width), (down, height) in pieces)
        splits_lines = block.unroll < vectors and block.unroll * vector_bytes % CACHE_LINE
        total *= tuning.ragged_block ** (bool(vectors % block.unroll) + bool(rows % block.rows))
        panel_bytes = depth * block.unroll * vector_bytes
        total *= 1 + tuning.large_panel * min(max(2 * panel_bytes / tuning.resident_bytes - 1, 0), 3)  # two are in use
        return total * (tuning.split_line if splits_lines else 1)

    return min(itertools.chain(*map(blocks, range(1, min(vectors, tuning.max_vectors) + 1))), key=cycles)


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """How many blocks of which size cover `count`."""
    return [(count // size, size), (int(count % size > 0), count % size)]


def _evenly(count: int, most: int) -> int:
    """The size of a block, at most `most`, that divides `count` into the fewest and most even blocks."""
    return math.ceil(max(count, 1) / math.ceil(max(count, 1) / most))
