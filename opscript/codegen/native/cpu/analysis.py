"""What a nest would cost on the CPU, for each choice of its vector axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from opscript.codegen.native import expressions
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.expressions import Access, Expr, has_position
from opscript.codegen.native.passes.coalescing import can_coalesce, index_formulas
from opscript.codegen.native.passes.fusion import epilogue_length
from opscript.codegen.native.plan import Nest, Reduction, Scan, Sort, Storage, stride_along
from opscript.types.sizes import Size, Symbol

SMALL_STRIDES = (2, 3, 4)  # one wide load and a shuffle serve these
SHORT_RUNS = range(2, 9)  # this many vectors can be woven together in registers


class Context(NamedTuple):
    target: Target
    example: Callable[[Size], int]
    is_settled: Callable[[Storage], bool]  # what is made from it alone is made once, not on every pass


def lanes_for(nest: Nest, target: Target) -> int:
    widths = {expr.dtype.itemsize for expr in nest.parts() if expr.dtype.kind != "b" and expr.symbols}
    widths = widths or {store.value.dtype.itemsize for store in nest.stores}
    floats = {expr.dtype.itemsize for expr in nest.parts() if expr.dtype.kind == "f" and expr.symbols}
    return target.vector_bytes // (4 if 4 in (floats or widths) else max(widths, default=1))


class Analysis:
    def __init__(self, nest: Nest, context: Context) -> None:
        self.nest, self.context, self.tuning = nest, context, context.target.tuning
        self.lanes = lanes_for(nest, context.target)
        self.counts = {loop.index: max(context.example(loop.extent), 1) for loop in (*nest.loops, *nest.inner)}
        self.total = math.prod(self.counts.values())
        self.outputs = math.prod(self.counts[loop.index] for loop in nest.loops)
        self.loads = nest.loads()
        self.reductions = nest.reductions()
        repeated = set(expressions.walk(self.reductions) if isinstance(nest, Reduction) else self.loads)
        self.step_loads = [load for load in self.loads if load in repeated]
        self._epilogue_loads = [load for load in self.loads if load not in repeated]

    @functools.cached_property
    def runs(self) -> dict[Symbol, Size]:
        """For the innermost loop of each run of loops that will coalesce, the extent of the whole run."""
        runs: dict[Symbol, Size] = {}
        formulas = index_formulas(self.nest)
        for loops in (self.nest.loops, self.nest.inner):
            for outer, loop in zip([None, *loops], loops):
                joins = outer is not None and can_coalesce(self.nest, outer, loop, formulas)
                runs[loop.index] = loop.extent * (runs.pop(outer.index) if outer and joins else 1)
        return runs

    def reuse(self, expr: Expr) -> float:
        """How many times the nest needs each value of an expression."""
        is_inside = not self.nest.inner or not expr.symbols.isdisjoint(loop.index for loop in self.nest.inner)
        loops = (*self.nest.loops, *self.nest.inner) if is_inside else self.nest.loops
        return math.prod(self.counts[loop.index] for loop in loops if loop.index not in expr.symbols)

    def is_settled(self, expr: Expr) -> bool:
        parts = list(expressions.walk([expr]))
        are_loads_settled = all(self.context.is_settled(part.data.storage) for part in parts if part.op == "load")
        extents = [loop.extent for loop in (*self.nest.loops, *self.nest.inner) if loop.index in expr.symbols]
        return are_loads_settled and expr.symbols <= self.counts.keys() and all(isinstance(e, int) for e in extents)

    def access_cost(self, access: Access, vector: Symbol, is_indirect: bool = False) -> float:
        stride = stride_along(access.address, vector)
        if is_indirect:
            return self.lanes * self.tuning.gathered_lane
        if stride in (0, 1, -1):
            return 1
        if stride in SMALL_STRIDES:
            return 2 * stride  # type: ignore[return-value]
        is_transposed = self.transposing_loop(access, vector)
        return self.tuning.transposed_vector if is_transposed else self.lanes * self.tuning.gathered_lane

    def transposing_loop(self, access: Access, vector: Symbol) -> Symbol | None:
        """A loop along which a strided access is contiguous, so that a square of it can be turned in registers."""
        is_cheap_already = stride_along(access.address, vector) in (0, 1, -1, *SMALL_STRIDES)
        if self.nest.inner or is_cheap_already or self.lanes > self.tuning.widest_transpose:
            return None
        fitting = (index for index in self.runs if self.context.example(self.runs[index]) >= self.lanes)
        return next((index for index in fitting if stride_along(access.address, index) == 1), None)

    def interleaving_loop(self, vector: Symbol) -> Symbol | None:
        """A short loop whose passes together fill the gaps that the vector axis leaves in every store."""
        stores = [store.target.address for store in self.nest.stores]
        for index, extent in self.nest.loops:
            if stores and index != vector and self.runs.get(index) == extent and extent in SHORT_RUNS:
                if all((stride_along(at, index), stride_along(at, vector)) == (1, extent) for at in stores):
                    return index if self.counts[index] * self.instructions < self.tuning.interleaved_body else None
        return None

    def load_cost(self, load: Expr, vector: Symbol) -> float:
        return self.access_cost(load.data, vector, any(vector in arg.symbols for arg in load.args))

    @functools.cached_property
    def instructions(self) -> int:
        return max(expressions.cost([arg for each in self.reductions for arg in each.args] or self.nest.roots), 1)

    def length(self, index: Symbol) -> int:
        """The likely extent of the run of loops that ends in this one."""
        return max(self.context.example(self.runs[index]), 1)

    def cost(self, vector: Symbol) -> float:
        """Roughly the instructions of the whole nest, with this loop in the lanes."""
        tuning, is_inner = self.tuning, any(vector == loop.index for loop in self.nest.inner)
        share = math.ceil(self.length(vector) / self.lanes) / self.length(vector)
        arithmetic = self.instructions - len(self.step_loads) + sum(map(self._step_cost, self.reductions))
        total = (self._loading_cost(vector, is_inner) + arithmetic) * self.total * share
        epilogue = epilogue_length(self.nest) if isinstance(self.nest, Reduction) else 0
        if is_inner:
            return total + self.outputs * (tuning.horizontal_fold * len(self.reductions) + epilogue)
        epilogue_loads = sum(self.load_cost(load, vector) - 1 for load in self._epilogue_loads)
        total += (epilogue + epilogue_loads) * share * self.outputs
        stores = sum(self.access_cost(store.target, vector) * tuning.store for store in self.nest.stores)
        return total + stores * share * (self.total if isinstance(self.nest, Scan) else self.outputs)

    def _step_cost(self, reduction: Expr) -> int:
        if isinstance(self.nest, Sort):
            return self.tuning.sorted_key
        return self.tuning.tracked_position if has_position(reduction) else 1

    def _packing_cost(self, load: Expr) -> int:
        is_large = self.total / self.reuse(load) * load.dtype.itemsize > self.tuning.resident_bytes
        return self.tuning.far_packed_vector if is_large else self.tuning.packed_vector

    def _loading_cost(self, vector: Symbol, is_inner: bool) -> float:
        tuning, total = self.tuning, 0.0
        sharable = 1 if is_inner else len(self.step_loads)  # along an inner loop, a block has only rows
        for load in self.step_loads:
            price, is_reused = self.load_cost(load, vector), self.reuse(load) >= tuning.min_reuse
            will_be_packed = price > 1 and (is_reused or (self.nest.inner and self.is_settled(load)))
            if will_be_packed:
                price = 1 + (0 if self.is_settled(load) else self._packing_cost(load) / self.reuse(load))
            if sharable and self.nest.inner and is_reused and price < 2:
                price, sharable = price * tuning.jammed_load_share, sharable - 1
            total += price
        return total
