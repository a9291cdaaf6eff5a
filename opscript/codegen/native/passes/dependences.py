"""Whether two passes of a loop can touch one element."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opscript.codegen.native.passes.ranges import Proof, Ranges, all_of, any_of
from opscript.codegen.native.plan import Loop, Nest, Storage, as_size, stride_along
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_DISTANCE = Symbol("$distance")


class Reach(NamedTuple):
    """The addresses of one load or store, over the loops of its nest. No address is known where the data choose it."""

    address: Size | None
    loops: tuple[Loop, ...]

    def moved(self, values: dict[Symbol, Size]) -> Reach:
        """With indices of its own, as another visit to the nest has."""
        names = {index: Symbol(f"{index.name}'") for index, _ in self.loops}
        values = values | {old: as_size(new) for old, new in names.items()}
        loops = tuple(Loop(names[index], sizes.substitute(extent, values)) for index, extent in self.loops)
        return Reach(self.address and sizes.substitute(self.address, values), loops)


def stores_of(nests: Sequence[Nest], storage: Storage) -> list[Reach]:
    found = ((nest, store.target) for nest in nests for store in nest.stores if store.target.storage is storage)
    return list(dict.fromkeys(Reach(access.address, (*nest.loops, *nest.inner)) for nest, access in found))


def loads_of(nests: Sequence[Nest], storage: Storage) -> list[Reach]:
    found = ((nest, load) for nest in nests for load in nest.loads() if load.data.storage is storage)
    reaches = (Reach(None if load.args else load.data.address, (*nest.loops, *nest.inner)) for nest, load in found)
    return list(dict.fromkeys(reaches))


def passes_never_meet(loop: Loop, nests: Sequence[Nest], storage: Storage, outside: Ranges) -> Proof:
    """That no element of a storage that one pass writes is touched by another."""
    stores = stores_of(nests, storage)
    pairs = [*itertools.product(stores, stores), *itertools.product(stores, loads_of(nests, storage))]
    here = as_size(loop.index)
    ranges = outside.inside(loop)
    ranges = ranges.inside(Loop(_DISTANCE, ranges.loops[-1].extent - 1 - here))
    later = {loop.index: here + 1 + as_size(_DISTANCE)}
    ordered = dict.fromkeys([*pairs, *(pair[::-1] for pair in pairs)])
    return all_of(never_meet(first, second.moved(later), storage, ranges) for first, second in ordered)


def never_meet(one: Reach, other: Reach, storage: Storage, ranges: Ranges) -> Proof:
    if one.address is None or other.address is None:
        return None
    return any_of(_ways_to_differ(other.address - one.address, storage, ranges.inside(*one.loops, *other.loops)))


def _ways_to_differ(gap: Size, storage: Storage, ranges: Ranges) -> Iterator[Proof]:
    """Two addresses differ if one is always the greater, or if that is so of their places within a row."""
    yield ranges.nonzero(gap)
    for row in dict.fromkeys([*(stride * storage.parts for stride in storage.strides), stride_along(gap, _DISTANCE)]):
        if row not in (0, 1, -1) and (rest := _remainder(gap, row)) != gap:
            yield all_of(_is_within(rest, row, ranges))


def _is_within(gap: Size, row: Size, ranges: Ranges) -> Iterator[Proof]:
    yield ranges.nonzero(gap)
    yield from (ranges.nonnegative(row - 1 + side) for side in (gap, -gap))


def _remainder(size: Size, row: Size) -> Size:
    """Less whole rows, and so as near to 0 as can be seen."""
    if not isinstance(row, int):
        return sizes.divide(size, row)[1]
    half = abs(row) // 2
    return sizes.from_terms({atoms: (factor + half) % abs(row) - half for atoms, factor in sizes.terms(size).items()})
