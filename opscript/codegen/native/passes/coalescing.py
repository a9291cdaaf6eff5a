"""Telling when two loops of a nest can be run as one."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from opscript.codegen.native.plan import Loop, Nest, stride_along
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol


def can_coalesce(nest: Nest, outer: Loop, inner: Loop, formulas: Sequence[Size]) -> bool:
    """Whether two neighbouring loops act as one."""
    pair = {outer.index, inner.index}
    if any(not pair.isdisjoint(sizes.symbols(loop.extent)) for loop in nest.inner):
        return False
    return all(
        pair.isdisjoint(sizes.symbols(each))
        or (
            pair.isdisjoint(uneven_symbols(each))
            and stride_along(each, outer.index) == stride_along(each, inner.index) * inner.extent
        )
        for each in formulas
    )


@functools.lru_cache(maxsize=4096)
def uneven_symbols(formula: Size) -> frozenset[Symbol]:
    """Those that are divided or clamped, so that the formula has no one stride along them."""
    atoms = (atom for monomial in sizes.terms(formula) for atom in monomial if isinstance(atom, sizes.Apply))
    return frozenset().union(*(sizes.symbols(side) for atom in atoms for side in (atom.left, atom.right)))


def index_formulas(nest: Nest) -> list[Size]:
    found = [expr.data for expr in nest.parts() if expr.op == "size"]
    return [*found, *(access.address for access in nest.accesses())]
