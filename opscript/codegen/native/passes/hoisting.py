"""Taking checks out of loops. What cannot be proved outright is tested once, for all the passes, ahead of the loop.

The same proofs settle the `min` and `max` by which negative indices wrap and slices are clamped.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from attrs import evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.passes.ranges import ARITHMETIC, Proof, Ranges, any_of
from opscript.codegen.native.plan import (
    Assign,
    Branch,
    Check,
    Compute,
    Jump,
    Let,
    Loop,
    Put,
    Return,
    Scope,
    Step,
    Storage,
    Store,
    as_size,
)
from opscript.codegen.native.plan.storage import sign_tested
from opscript.types import dtypes, sizes
from opscript.types.sizes import Size, Symbol


class Hoister:
    """Its steps are copies, which do as the originals do wherever no formula in `premises` is negative."""

    def __init__(self, follows_example: bool) -> None:
        """Unless each premise is known to hold for the example, only those that nearly always hold are used."""
        self._follows_example = follows_example
        self.premises: dict[Size, None] = {}
        self.shapes: dict[Storage, tuple[tuple[Size, ...], tuple[Size, ...]]] = {}  # simplified, with the strides
        self._conditions: dict[Symbol, Expr] = {}

    def steps(self, steps: Sequence[Step], ranges: Ranges) -> list[Step]:
        kept: list[Step] = []
        checked: set[Expr] = set()
        for step in steps:
            checked.update([step.condition] if isinstance(step, Check) else ())
            match step:
                case Check(condition, _) if ranges.loops and self._accept(ranges.holds(self._resolved(condition))):
                    continue
                case Check(condition):
                    kept.append(step)
                    ranges = ranges.knowing(ranges.facts_from(self._resolved(condition)))
                case Branch(condition, then, otherwise):
                    test = self._resolved(condition)
                    if_so, if_not = (ranges.knowing(ranges.facts_from(test, truth)) for truth in (True, False))
                    kept.append(Branch(condition, self.steps(then, if_so), self.steps(otherwise, if_not)))
                    self._note_short_circuit(test, then, otherwise)
                    ranges = if_not if _leaves(then) else if_so if _leaves(otherwise) else ranges
                case Scope(counter=Loop(index, extent)):
                    counter = Loop(index, self._simplified(extent, ranges))
                    kept.append(evolve(step, steps=self.steps(step.steps, ranges.inside(counter)), counter=counter))
                case Scope():
                    kept.append(evolve(step, steps=self.steps(step.steps, ranges)))
                case Let(symbol, value) if ranges.loops and value.op in ARITHMETIC and symbol not in ranges.formulas:
                    kept.append(self._plain(step, ranges))
                    ranges = _with_formula(step, ranges, checked)
                case _:
                    kept.append(self._plain(step, ranges))
        return kept

    def _plain(self, step: Step, ranges: Ranges) -> Step:
        if isinstance(step, Let) and step.value.dtype == dtypes.BOOL:
            self._conditions[step.symbol] = self._resolved(step.value)
        if not ranges.loops:
            return step
        simplify = functools.cache(functools.partial(self._simplified, ranges=ranges))
        match step:
            case Let(symbol, value):
                return Let(symbol, *expressions.with_sizes([value], simplify))
            case Assign(values):
                return Assign(dict(zip(values, expressions.with_sizes(list(values.values()), simplify))))
            case Put(Store(Access(storage, address), value)):
                return Put(Store(Access(storage, simplify(address)), *expressions.with_sizes([value], simplify)))
            case Compute(nests, fresh):
                for each in fresh:
                    self.shapes[each] = tuple(map(simplify, each.shape)), tuple(map(simplify, each.strides))
                return Compute([nest.with_sizes(simplify) for nest in nests], list(fresh))
        return step

    def _note_short_circuit(self, test: Expr, *sides: Sequence[Step]) -> None:
        """`a and b` is a branch on `a`, which assigns `b` on one side and False on the other."""
        then, otherwise = (steps[-1].values if steps and isinstance(steps[-1], Assign) else {} for steps in sides)
        for symbol in then.keys() & otherwise.keys():
            if then[symbol].dtype == dtypes.BOOL:
                if_so, if_not = self._resolved(then[symbol]), self._resolved(otherwise[symbol])
                if if_not is test or (if_not.op == "const" and not if_not.data):
                    self._conditions[symbol] = test & if_so
                elif if_so is test or (if_so.op == "const" and if_so.data):
                    self._conditions[symbol] = test | if_not

    def _resolved(self, condition: Expr) -> Expr:
        """With the comparisons that its variables stand for."""
        known = {expressions.variable(s, dtypes.BOOL): self._conditions.get(s) for s in condition.symbols}
        return expressions.replace([condition], {key: value for key, value in known.items() if value is not None})[0]

    def _accept(self, proof: Proof) -> bool:
        self.premises.update(dict.fromkeys(proof or ()))
        return proof is not None

    def _simplified(self, size: Size, ranges: Ranges) -> Size:
        def simplified(atom: sizes.Atom) -> Size:
            if isinstance(atom, Symbol):
                return as_size(atom)
            index = sign_tested(atom)
            if index is not None and self._accept(ranges.nonnegative(self._simplified(index, ranges))):
                return 0
            left, right = (self._simplified(side, ranges) for side in (atom.left, atom.right))
            gap = left - right if atom.name == "max" else right - left
            if atom.name in ("min", "max") and any(loop.index in sizes.symbols(gap) for loop in ranges.loops):
                proofs = {left: ranges.nonnegative(gap), right: ranges.nonnegative(-gap)}
                best = any_of(proofs.values())
                if (best == () or self._follows_example) and self._accept(best):
                    return next(side for side, proof in proofs.items() if proof == best)
            return sizes.FUNCTIONS[atom.name](left, right)

        terms = sizes.terms(size)
        if all(isinstance(atom, Symbol) for monomial in terms for atom in monomial):
            return size
        return sum(sizes.product(map(simplified, monomial)) * factor for monomial, factor in terms.items())


def _with_formula(step: Let, ranges: Ranges, checked: set[Expr]) -> Ranges:
    """A step on the way to a formula's value has no formula of its own. It gets one if it cannot have wrapped."""
    symbol, value = step
    if (result := ranges.result(value.op, *value.args)) is None:
        return ranges
    is_checked = ~Expr("overflows", dtypes.BOOL, *value.args, data=value.op) in checked
    return ranges.naming(symbol, result) if is_checked or ranges.fits(result) == () else ranges


def _leaves(steps: Sequence[Step]) -> bool:
    return bool(steps) and isinstance(steps[-1], Jump | Return)
