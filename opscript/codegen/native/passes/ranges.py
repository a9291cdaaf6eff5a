"""Proving inequalities between indices, from the loops around them and from what branches have tested.

A proof may lean on *premises*: formulas that are tested once, ahead of the loops, and must not be negative.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from attrs import Factory, evolve, field, frozen

from opscript.codegen.native.expressions import Expr, of_size
from opscript.codegen.native.passes.magnitudes import MAX_PASSES, MAX_SAFE, Magnitudes
from opscript.codegen.native.plan import Loop, as_size
from opscript.codegen.native.plan.storage import unclamped
from opscript.types import dtypes, sizes
from opscript.types.sizes import Apply, Size, Symbol

# The premises that a claim needs, or None if it cannot be shown.
Proof: TypeAlias = tuple[Size, ...] | None

ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_LIMITS = (2**56, 2**48, 2**30, 2**20, 2**15)  # the loosest on its symbols that keeps a formula in 64 bits is taken
_MAX_FACTS = 12
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


def all_of(proofs: Iterable[Proof]) -> Proof:
    premises: list[Size] = []
    for proof in proofs:
        if proof is None:
            return None
        premises += proof
    return tuple(dict.fromkeys(premises))


def any_of(proofs: Iterable[Proof]) -> Proof:
    """The first that needs no premise, or else the first that there is."""
    first = None
    for proof in proofs:
        if proof == ():
            return proof
        first = first or proof
    return first


def as_test(premise: Size) -> Expr:
    """The constant stands alone, so that a limit on a symbol cannot itself overflow."""
    fixed = sizes.terms(premise).get((), 0)
    found: Expr = of_size(premise - fixed) >= -fixed
    return found


@frozen(eq=False)
class Ranges:
    formulas: Mapping[Symbol, Size]
    may_assume: Callable[[Size], bool]
    loops: tuple[Loop, ...] = ()  # outermost first
    facts: tuple[Size, ...] = ()  # none of these is negative
    _proofs: dict[tuple[Size, bool], Proof] = field(init=False, default=Factory(dict))

    def inside(self, *loops: Loop) -> Ranges:
        """Within a loop, its extent is positive."""
        loops = tuple(Loop(index, unclamped(extent)) for index, extent in loops)
        return evolve(self, loops=(*self.loops, *loops)).knowing(extent - 1 for _, extent in loops)

    def knowing(self, facts: Iterable[Size]) -> Ranges:
        new = [fact for fact in facts if fact not in self.facts and sizes.bounds(fact)[0] < 0]
        return evolve(self, facts=(*self.facts, *new)[-_MAX_FACTS:]) if new else self

    def formula(self, expr: Expr) -> Size | None:
        if expr.dtype != dtypes.INT64:
            return None
        if expr.op == "const" or (expr.op == "size" and expr.symbols <= self.formulas.keys()):
            found: Size = expr.data
            return found
        return self.formulas.get(expr.data) if expr.op == "variable" else None

    def result(self, operation: str, *operands: Expr) -> Size | None:
        """The formula of a sum, a difference or a product, were it not to wrap."""
        x, y = map(self.formula, operands)
        return None if x is None or y is None else ARITHMETIC[operation](x, y)

    def naming(self, symbol: Symbol, formula: Size) -> Ranges:
        return evolve(self, formulas={**self.formulas, symbol: formula})

    def facts_from(self, condition: Expr, truth: bool = True) -> Iterator[Size]:
        if _is_negation(condition):
            yield from self.facts_from(condition.args[0], not truth)
        elif condition.op == ("and" if truth else "or"):
            yield from (fact for arg in condition.args for fact in self.facts_from(arg, truth))
        elif (comparison := self._comparison(condition, truth)) is not None:
            relation, gap = comparison
            if relation != "ne":
                yield from _inequalities(relation, gap)
            else:
                yield from (side - 1 for side in (gap, -gap) if sizes.bounds(side)[0] == 0)

    def holds(self, condition: Expr, truth: bool = True) -> Proof:
        if condition.op == "const":
            return () if condition.data == truth else None
        if _is_negation(condition):
            return self.holds(condition.args[0], not truth)
        if condition.op in ("and", "or"):
            parts = (self.holds(arg, truth) for arg in condition.args)
            return all_of(parts) if (condition.op == "and") == truth else any_of(parts)
        if condition.op == "overflows" and not truth:
            result = self.result(condition.data, *condition.args)
            return None if result is None else self.fits(result)
        if (comparison := self._comparison(condition, truth)) is None:
            return None
        relation, gap = comparison
        return self.nonzero(gap) if relation == "ne" else all_of(map(self.nonnegative, _inequalities(relation, gap)))

    def _comparison(self, condition: Expr, truth: bool) -> tuple[str, Size] | None:
        if condition.op not in _OPPOSITES:
            return None
        left, right = map(self.formula, condition.args)
        if left is None or right is None:
            return None
        return condition.op if truth else _OPPOSITES[condition.op], left - right

    def nonzero(self, size: Size) -> Proof:
        return any_of(self.nonnegative(side - 1) for side in (size, -size))

    def nonnegative(self, size: Size, uses_facts: bool = True) -> Proof:
        low, high = sizes.bounds(size)
        if low >= 0 or high < 0:
            return () if low >= 0 else None
        if (size, uses_facts) not in self._proofs:
            self._proofs[size, uses_facts] = any_of(self._attempts(size, uses_facts))
        return self._proofs[size, uses_facts]

    def _attempts(self, size: Size, uses_facts: bool) -> Iterator[Proof]:
        symbols = sizes.symbols(size)
        loop = next((each for each in reversed(self.loops) if each.index in symbols), None)
        if loop is not None:
            for parts in _without(loop, size):
                yield all_of(self.nonnegative(part, uses_facts) for part in parts)
        elif abs(sizes.terms(size).get((), 0)) < MAX_SAFE and self.may_assume(size):
            yield all_of([self.fits(size), (size,)])
        for fact in self.facts if uses_facts else ():
            if not symbols.isdisjoint(sizes.symbols(fact)):
                proof = self.nonnegative(size - fact, False)
                yield proof if proof == () or loop is not None else None

    def fits(self, size: Size) -> Proof:
        """That a formula, and so each part of it, stays in 64 bits."""
        indices, free = {loop.index for loop in self.loops}, set(sizes.symbols(size))
        for loop in reversed(self.loops):
            free |= sizes.symbols(loop.extent) if loop.index in free else set()
        for limit, reached in ((2**63, False), *((limit, True) for limit in _LIMITS)):
            magnitudes = Magnitudes()
            magnitudes.of_symbol = {each: int(min(max(-each.low, each.high), limit)) for each in free}
            for index, extent in self.loops:
                magnitudes.of_symbol[index] = min(magnitudes.of(of_size(extent)), MAX_PASSES)
            if not any(magnitudes.might_wrap(size)):
                ends = (limit + sign * as_size(each) for each in sorted(free - indices) for sign in (1, -1))
                premises = tuple(end for end in ends if reached and sizes.bounds(end)[0] < 0)
                return premises if all(map(self.may_assume, premises)) else None
        return None


def _is_negation(condition: Expr) -> bool:
    return condition.op == "xor" and condition.args[1].op == "const" and condition.args[1].data is True


def _inequalities(relation: str, gap: Size) -> list[Size]:
    return {"ge": [gap], "gt": [gap - 1], "le": [-gap], "lt": [-gap - 1], "eq": [gap, -gap]}[relation]


def _without(loop: Loop, size: Size) -> Iterator[list[Size]]:
    """Ways to show that a formula is not negative on any pass: each is formulas that are nearer to having no index."""
    index = loop.index
    for monomial, factor in sizes.terms(size).items():
        for atom in monomial:
            if isinstance(atom, Apply) and index in sizes.symbols(atom.left) | sizes.symbols(atom.right):
                others = list(monomial)
                others.remove(atom)
                weight = sizes.from_terms({tuple(others): factor})
                yield from _without_atom(atom, weight, size - sizes.from_terms({monomial: factor}))
                return
    if all(monomial.count(index) <= 1 for monomial in sizes.terms(size)):
        first, last = (sizes.substitute(size, {index: at}) for at in (0, loop.extent - 1))
        low, high = sizes.bounds(sizes.substitute(size, {index: 1}) - first)
        yield [first] if low >= 0 else [last] if high <= 0 else [first, last]


def _without_atom(atom: Apply, weight: Size, rest: Size) -> Iterator[list[Size]]:
    """For `weight * atom + rest`."""
    (name, left, right), (low, high) = atom, sizes.bounds(weight)
    if name in ("min", "max"):
        sides = [weight * side + rest for side in (left, right)]
        one_suffices = low >= 0 if name == "max" else high <= 0
        yield from ([side] for side in sides) if one_suffices else [sides]
    elif name == "mod":
        yield [right - 1, rest, weight * (right - 1) + rest]
    elif isinstance(right, int) and right > 0 and (low >= 0 or high <= 0):
        yield [weight * (left - (right - 1 if low >= 0 else 0)) + rest * right + right - 1]
