"""The GPU that code is generated for, and the numbers behind the decisions about it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opscript.codegen.native.costs import Costs
from opscript.codegen.native.expressions import of_size
from opscript.codegen.native.plan import Plan
from opscript.types.sizes import Size

WARP, LARGEST_BLOCK, VECTOR_BYTES = 32, 1024, 16


class Tuning(NamedTuple):
    """Work counts in elements, each of which stands for a load and a few instructions."""

    lowering: Costs = Costs(
        recomputed_instructions=24,
        sparse_ratio=4,
        sort_block_words=2,
        longest_selection=1 << 62,
        max_top=64,
        top_ratio=8,
    )

    instructions_per_element: int = 16
    block: int = 256  # threads, where a team is no more than a warp
    threads_per_multiprocessor: int = 1024  # with fewer, memory's latency shows
    elements_per_thread: int = 16  # of a row, where there are rows enough
    unrolled_passes: int = 4
    coalescing_lanes: int = 8  # these read whole sectors together
    launch: int = 1 << 14  # what one block gets through in the time that a launch takes
    launches_per_product: int = 12  # a block that has its operands in cache multiplies faster than it reads
    max_nests: int = 16  # of a kernel
    recomputed_instructions: int = 120  # of a row's temporary, which LLVM then keeps in registers where it can
    shared_bytes: int = 32 << 10  # of a block, for its rows' temporaries
    registers: int = 32  # elements of a temporary that a lone thread keeps

    many_columns: int = 1 << 14  # with fewer, a thread to each leaves the machine idle
    cached: int = 1 << 18  # up to here, it hardly matters whether neighbours read neighbouring elements
    shortest_chunk: int = 32  # of a column
    long_row: int = 1 << 15  # a block is too little for one of these, if they are few
    sorted_tile: int = 2048  # keys that one block sorts
    serial_scatter: int = 64  # passes that may meet, which one thread takes in turn
    large_product: int = 1 << 23  # multiplications, from which cuBLAS is worth its call


class Target(NamedTuple):
    architecture: int  # as in sm_90
    multiprocessors: int
    has_blas: Callable[[], bool]  # loading it takes time, so this is asked only for a large product
    tuning: Tuning = Tuning()

    @property
    def threads(self) -> int:
        return self.multiprocessors * self.tuning.threads_per_multiprocessor


class Context:
    """What a schedule goes by."""

    _HEADROOM = 16

    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target, self.tuning = plan, target, target.tuning

    def example(self, size: Size) -> int:
        return max(self.plan.example(size), 1)

    def rely_on_small(self, size: Size, least: int = 0) -> None:
        """Few threads have been given this work. A call that brings far more gets a version of its own."""
        if not isinstance(size, int) and size.symbols <= self.plan.inputs:
            limit = self._HEADROOM * max(power_of_two(self.example(size)), least, self.tuning.launch)
            if not any(guard is (of_size(size) <= limit) for guard in self.plan.guards):
                self.plan.guards.append(of_size(size) <= limit)


def power_of_two(number: int) -> int:
    """The least that is no less than the number."""
    return 1 << max(number - 1, 0).bit_length()


def divided_up(count: Size, step: Size) -> Size:
    return (count + step - 1) // step
