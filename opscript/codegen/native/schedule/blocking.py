"""Fitting one nest to the machine: its vector axis, its register block, and which operands to pack first."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.plan import Blocking, Loop, Nest, Storage, stride_along
from opscript.codegen.native.target import Target
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

SMALL_STRIDES = (2, 3, 4)  # one wide load and a shuffle serve these
SHORT_RUNS = range(2, 9)  # this many vectors can be woven together in registers
MIN_REUSE = 4
_STEP_COSTS = {"argmax": 3, "argmin": 3, "sort": 100}
_LONG_CHAIN = 48  # instructions: past this, the processor cannot overlap one pass with the next by itself
_WORTH_UNROLLING = 1 << 13  # elements
_HORIZONTAL = 16  # instructions to fold a vector into one number


class Context(NamedTuple):
    target: Target
    example: Callable[[Size], int]
    is_settled: Callable[[Storage], bool]  # what is made from it alone is made once, not on every pass


def can_coalesce(nest: Nest, outer: Loop, inner: Loop, formulas: Sequence[Size]) -> bool:
    """Whether two neighbouring loops act as one."""
    pair = {outer.index, inner.index}
    if any(not pair.isdisjoint(sizes.symbols(loop.extent)) for loop in nest.inner):
        return False
    return all(
        pair.isdisjoint(sizes.symbols(each))
        or (not _has_panels(each) and stride_along(each, outer.index) == stride_along(each, inner.index) * inner.extent)
        for each in formulas
    )


def _has_panels(formula: Size) -> bool:
    return any(
        isinstance(atom, sizes.Apply) and any(symbol.name.startswith("$i") for symbol in sizes.symbols(atom.left))
        for monomial in sizes.terms(formula)
        for atom in monomial
    )


def index_formulas(nest: Nest) -> list[Size]:
    found = [expr.data for expr in expressions.walk(nest.roots) if expr.op == "size"]
    return [*found, *(access.address for access in nest.accesses())]


def lanes_for(nest: Nest, target: Target) -> int:
    widths = {expr.dtype.itemsize for expr in expressions.walk(nest.roots) if expr.dtype.kind != "b" and expr.symbols}
    floats = {expr.dtype.itemsize for expr in expressions.walk(nest.roots) if expr.dtype.kind == "f" and expr.symbols}
    return target.vector_bytes // (4 if 4 in (floats or widths) else max(widths, default=1))


class Analysis:
    def __init__(self, nest: Nest, context: Context) -> None:
        self.nest, self.context = nest, context
        self.lanes = lanes_for(nest, context.target)
        self.counts = {loop.index: max(context.example(loop.extent), 1) for loop in (*nest.loops, *nest.inner)}
        self.total = math.prod(self.counts.values())
        self.outputs = math.prod(self.counts[loop.index] for loop in nest.loops)
        self.loads = nest.loads()
        self.reductions = [expr for expr in expressions.walk(nest.roots) if expr.op == "reduce"]
        self.runs = self._runs()

    def _runs(self) -> dict[Symbol, Size]:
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
            return self.lanes * 1.5
        if stride in (0, 1, -1):
            return 1
        if stride in SMALL_STRIDES:
            return 2 * stride  # type: ignore[return-value]
        return 6 if self.transposing_loop(access, vector) else self.lanes * 1.5

    def transposing_loop(self, access: Access, vector: Symbol) -> Symbol | None:
        """A loop along which a strided access is contiguous, so that a square of it can be turned in registers."""
        if self.nest.inner or stride_along(access.address, vector) in (0, 1, -1, *SMALL_STRIDES) or self.lanes > 16:
            return None
        fitting = (index for index in self.runs if self.context.example(self.runs[index]) >= self.lanes)
        return next((index for index in fitting if stride_along(access.address, index) == 1), None)

    def interleaving_loop(self, vector: Symbol) -> Symbol | None:
        """A short loop whose passes together fill the gaps that the vector axis leaves in every store."""
        stores = [store.target.address for store in self.nest.stores]
        for index, extent in self.nest.loops:
            if stores and index != vector and self.runs.get(index) == extent and extent in SHORT_RUNS:
                if all((stride_along(at, index), stride_along(at, vector)) == (1, extent) for at in stores):
                    return index if self.counts[index] * self.instructions < 400 else None
        return None

    def load_cost(self, load: Expr, vector: Symbol) -> float:
        return self.access_cost(load.data, vector, any(vector in arg.symbols for arg in load.args))

    @functools.cached_property
    def instructions(self) -> int:
        return max(expressions.cost([arg for each in self.reductions for arg in each.args] or self.nest.roots), 1)

    def cost(self, vector: Symbol) -> float:
        """Roughly the instructions of the whole nest, with this loop in the lanes."""
        length = max(self.context.example(self.runs[vector]), 1)
        share = math.ceil(length / self.lanes) / length
        each = self.instructions - len(self.loads) + sum(_STEP_COSTS.get(r.data, 1) for r in self.reductions)
        total, is_inner = 0.0, any(vector == loop.index for loop in self.nest.inner)
        shares = [0.25] * (1 if is_inner else len(self.loads))  # along an inner loop, a block has only rows
        for load in self.loads:
            price, reuse = self.load_cost(load, vector), self.reuse(load)
            if price > 1 and (reuse >= MIN_REUSE or (self.nest.inner and self.is_settled(load))):
                price = 1 + (0 if self.is_settled(load) else 8 / reuse)
            total += price * (shares.pop() if shares and self.nest.inner and reuse >= MIN_REUSE and price < 2 else 1)
        total = (total + each) * self.total * share
        if is_inner:
            return total + self.outputs * _HORIZONTAL * len(self.reductions)
        stores = sum(self.access_cost(store.target, vector) * 1.25 for store in self.nest.stores)
        return total + stores * share * (self.total if self.nest.is_scan else self.outputs)

    def choose(self) -> Blocking:
        nest = self.nest
        outer, inner = ([loop.index for loop in loops if loop.index in self.runs] for loops in (nest.loops, nest.inner))
        ragged = set().union(*(sizes.symbols(loop.extent) for loop in nest.inner))
        outer = [index for index in outer if index not in ragged]
        candidates = inner if nest.top else outer if nest.is_scan else inner + outer
        if nest.is_scan and (not candidates or min(map(self.cost, candidates)) > self.total * self.instructions):
            return Blocking(jam=outer[-1], rows=4) if outer else Blocking()
        if (offset := nest.placement) is not None:
            address = nest.stores[0].target.address
            runs = [index for index in outer if index not in offset.symbols and stride_along(address, index) == 1]
            return Blocking(runs[0], self.lanes) if runs else Blocking()
        if not candidates:
            return Blocking()
        vector = min(reversed(candidates), key=self.cost)
        return self.block(vector, [index for index in outer if index != vector], vector in inner)

    def block(self, vector: Symbol, others: list[Symbol], is_inner: bool) -> Blocking:
        extent = self.runs[vector]
        lanes = min(self.lanes, max(1 << (extent - 1).bit_length(), 2)) if isinstance(extent, int) else self.lanes
        vectors = math.ceil(max(self.context.example(extent), 1) / lanes)
        if not self.nest.inner:
            turning = (self.transposing_loop(access, vector) for access in self.nest.accesses())
            if jam := next((index for index in turning if index in others and self.instructions < 40), None):
                return Blocking(vector, lanes, 1, jam, lanes)
            if jam := self.interleaving_loop(vector):
                return Blocking(vector, lanes, 1, jam, self.counts[jam])
            if self.instructions >= _LONG_CHAIN and vectors >= 8 and self.total >= _WORTH_UNROLLING:
                return Blocking(vector, lanes, 4 if self.instructions <= 256 else 2)
            return Blocking(vector, lanes, 2 if vectors >= 8 and self.instructions <= 6 else 1)
        if self.nest.top:
            return Blocking(vector, lanes, 4 if vectors >= 16 else 1)
        state = sum(2 if each.data.startswith("arg") else 1 for each in self.reductions)
        room = max(self.context.target.registers * 3 // 4 // state, 1)
        shared = [load for load in self.loads if vector in load.symbols and self.reuse(load) > 1]
        sharing = [index for index in others if any(index not in load.symbols for load in shared)]
        if self.instructions > 12 or not sharing or self.nest.is_scan:
            is_slow_to_compile = self.instructions > (24 if self.total < _WORTH_UNROLLING else 256)
            unroll = 1 if is_slow_to_compile else 4 if is_inner or self.instructions > 3 else 8
            return Blocking(vector, lanes, _evenly(vectors // 2 if is_inner else vectors, min(unroll, room)))
        jam = max(reversed(sharing), key=lambda index: min(self.context.example(self.runs[index]), 8))
        rows = max(self.context.example(self.runs[jam]), 1)
        if is_inner:
            return Blocking(vector, lanes, 2 if vectors >= 8 else 1, jam, min(rows, 4))
        unroll = _evenly(vectors, max(min(room // 6, 4), 1))
        return Blocking(vector, lanes, unroll, jam, _evenly(rows, min(room // unroll, 8 if unroll > 1 else 12)))


def _evenly(count: int, most: int) -> int:
    """The size of a block, at most `most`, that divides `count` into the fewest and most even blocks."""
    return math.ceil(max(count, 1) / math.ceil(max(count, 1) / most))
