"""A nest's addresses are linear in its indices, and safe at each of them. This makes those of a script's loop so."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Set

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr, of_size, select
from opscript.codegen.native.passes.ranges import Proof, Ranges, all_of
from opscript.codegen.native.plan import Home, Storage, as_size
from opscript.types import dtypes, sizes
from opscript.types.sizes import Size, Symbol


def as_formula(value: Expr) -> Size | None:
    found: Size | None = value.data if value.op in ("const", "size") and value.dtype == dtypes.INT64 else None
    return found


def split(size: Size, values: Mapping[Symbol, Expr], indices: Set[Symbol]) -> tuple[Size, Expr | None]:
    """With values in place of symbols: the part that is linear in the indices, and the rest if there is any."""
    formulas = {symbol: as_formula(values[symbol]) for symbol in sizes.symbols(size) if symbol in values}
    size = sizes.substitute(size, {symbol: found for symbol, found in formulas.items() if found is not None})
    computed = {symbol: values[symbol] for symbol, found in formulas.items() if found is None}
    linear, rest = {}, []
    for monomial, factor in sizes.terms(size).items():
        symbols = sizes.symbols(sizes.from_terms({monomial: 1}))
        varying = [atom for atom in monomial if not indices.isdisjoint(sizes.symbols(sizes.from_terms({(atom,): 1})))]
        if symbols.isdisjoint(computed) and len(varying) < 2 and all(isinstance(atom, Symbol) for atom in varying):
            linear[monomial] = factor
        else:
            factors = [_atom(atom, computed, indices) for atom in monomial] + [of_size(factor)] * (factor != 1)
            rest.append(functools.reduce(operator.mul, factors))
    return sizes.from_terms(linear), functools.reduce(operator.add, rest) if rest else None


def as_value(size: Size, values: Mapping[Symbol, Expr], indices: Set[Symbol]) -> Expr:
    linear, rest = split(size, values, indices)
    return of_size(linear) if rest is None else rest if linear == 0 else rest + of_size(linear)


def _atom(atom: sizes.Atom, values: Mapping[Symbol, Expr], indices: Set[Symbol]) -> Expr:
    if isinstance(atom, Symbol):
        return values[atom] if atom in values else of_size(as_size(atom))
    left, right = (as_value(side, values, indices) for side in (atom.left, atom.right))
    if atom.name in ("min", "max"):
        return select(left < right if atom.name == "min" else left > right, left, right)
    divisor = right if right.op == "const" else select(right > 0, right, 1)
    rest = Expr("rest", dtypes.INT64, left, divisor)
    if atom.name == "mod":
        return select(rest < 0, rest + divisor, rest)
    return Expr("quotient", dtypes.INT64, left, divisor) - expressions.cast(rest < 0, dtypes.INT64)


def without_traps(division: Expr) -> Expr:
    """A division of ints that can run before its checks, and in lanes that hold nothing."""
    x, y = division.args
    if y.op == "const" and y.data not in (0, -1):
        return division
    traps = (y == 0) | ((y == -1) & (x == -(2**63))) if x.dtype == dtypes.INT64 else y == 0
    return Expr(division.op, division.dtype, x, select(traps, 1, y))


def _last_address(storage: Storage) -> Size:
    return (sum((size - 1) * stride for size, stride in zip(storage.shape, storage.strides)) + 1) * storage.parts - 1


def has_span(storage: Storage, ranges: Ranges) -> Proof:
    """That all the memory from its first element to its last can be read."""
    if storage.home is Home.LIST:
        return None
    return all_of(map(ranges.nonnegative, (*storage.strides, *(size - 1 for size in storage.shape))))


def is_in_span(access: Access, ranges: Ranges) -> Proof:
    def proofs() -> Iterator[Proof]:
        yield has_span(access.storage, ranges)
        yield from map(ranges.nonnegative, (access.address, _last_address(access.storage) - access.address))

    return all_of(proofs())


def clamped(load: Expr) -> Expr:
    """The same load where its address is good, and elsewhere that of the first element."""
    storage, address = load.data
    place = functools.reduce(operator.add, load.args, of_size(address))
    is_good = Expr("within", dtypes.BOOL, place, of_size(_last_address(storage) + 1))
    return expressions.load_part(storage, 0, select(is_good, place, 0))
