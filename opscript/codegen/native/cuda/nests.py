"""The kinds of nest that only a GPU's schedule has, and what any nest costs there."""

from __future__ import annotations

import math

from attrs import define, field

from opscript.codegen.native import expressions
from opscript.codegen.native.cuda.target import Context
from opscript.codegen.native.expressions import Access
from opscript.codegen.native.passes.coalescing import can_coalesce, index_formulas
from opscript.codegen.native.plan import Loop, Nest, Scan, Scatter, Sort, TopK, stride_along
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol


@define(eq=False)
class Merge(Nest):
    """Copies rows of keys, along the last of `loops`, so that sorted runs of this length become twice as long."""

    run: Size = field(kw_only=True)
    words: int = field(kw_only=True)


class AtomicScatter(Scatter):
    """It adds integers, so the order of its passes cannot show."""


@define(eq=False)
class SortedScatter(Scatter):
    """The passes of `inner` have been sorted by their offsets, and the first of `loops` runs over their ranks.

    Whoever has the first pass with some offset takes all those passes, in their order.
    """

    keys: Access = field(kw_only=True)  # a pass's offset; its number is the second word

    def accesses(self) -> list[Access]:
        return [*super().accesses(), self.keys]


def count_of(loops: list[Loop]) -> Size:
    return sizes.product(loop.extent for loop in loops)


def elements(nest: Nest, context: Context) -> int:
    return context.example(count_of(nest.loops)) * context.example(count_of(nest.inner))


def work(nest: Nest, context: Context) -> int:
    passes = max(expressions.cost(nest.roots) // context.tuning.instructions_per_element, 1)
    if isinstance(nest, Sort):
        passes = max(int(math.log2(context.example(count_of(nest.inner))) ** 2) // 4, 1)
    elif isinstance(nest, TopK):
        passes *= context.example(nest.count)
    return elements(nest, context) * passes


def contiguous_index(nest: Nest, rows: list[Loop], context: Context) -> Symbol | None:
    """The loop along which the nest's largest operand lies, and so along which neighbouring threads should."""
    loops = [*rows, *nest.loops, *nest.inner]

    def footprint(access: Access) -> int:
        used = sizes.symbols(access.address)
        return math.prod(context.example(loop.extent) for loop in loops if loop.index in used)

    accesses = nest.accesses() if isinstance(nest, Scan) or not nest.inner else [each.data for each in nest.loads()]
    for access in sorted(accesses, key=footprint, reverse=True)[:1]:
        strides = {loop.index: abs(context.plan.example(stride_along(access.address, loop.index))) for loop in loops}
        return min((index for index in strides if strides[index]), key=strides.__getitem__, default=None)
    return None


def coalesced(nest: Nest) -> Nest:
    """The nest with neighbouring loops joined wherever they act as one."""
    formulas = index_formulas(nest)
    dropped: dict[Symbol, Size] = {}
    parts = []
    for loops in (nest.loops, nest.inner):
        joined = loops[:1]
        for outer, loop in zip(loops, loops[1:]):
            if can_coalesce(nest, outer, loop, formulas) and not _is_inside_a_function(formulas, outer, loop):
                dropped[outer.index] = 0
                joined[-1] = Loop(loop.index, joined[-1].extent * loop.extent)
            else:
                joined.append(loop)
        parts.append(joined)
    return nest.reindexed(dropped, *parts)


def _is_inside_a_function(formulas: list[Size], *loops: Loop) -> bool:
    return not all(is_linear(formula, loop.index) for formula in formulas for loop in loops)


def is_linear(formula: Size, index: Symbol) -> bool:
    """Whether each step of the index moves the formula equally far."""
    return all(
        monomial.count(index) < 2
        and all(
            isinstance(atom, Symbol) or index not in sizes.symbols(atom.left) | sizes.symbols(atom.right)
            for atom in monomial
        )
        for monomial in sizes.terms(formula)
    )
