"""The running state of a reduction, in one register or a pair."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from opscript.codegen.native import llvm
from opscript.codegen.native.expressions import Expr, has_position
from opscript.codegen.native.llvm import Function, Val
from opscript.codegen.native.plan import Nest, Scan, TopK

State = tuple[Val, ...]  # the value, and for argmax and argmin its position


def leaders(nest: Nest) -> dict[Expr, Expr]:
    """For each reduction, the one whose state gives its result. A maximum comes free with its position."""
    found = nest.reductions()
    best = {(e.data.removeprefix("arg"), *map(id, e.args)): e for e in sorted(found, key=lambda e: len(e.data))}
    return {expr: best[expr.data.removeprefix("arg"), *map(id, expr.args)] for expr in found}


class Reducer:
    def __init__(self, f: Function, expr: Expr, nest: Nest) -> None:
        self.f, self.expr, self.dtype = f, expr, expr.args[0].dtype
        self.kind: str = expr.data.removeprefix("arg")
        self.has_position = has_position(expr)
        # A NaN is the maximum and the minimum alike, except among ranked items: there it is the largest.
        self.shuns_nan = isinstance(nest, TopK) and self.kind == "min"
        self.prefers_later = isinstance(nest, Scan) and self.kind in ("max", "min")
        self.is_float = self.dtype.kind == "f"

    def identity(self, lanes: int) -> State:
        number: float = self.kind == "prod"
        if self.kind in ("max", "min"):
            limits = (-math.inf, math.inf) if self.is_float else (0, 1)
            if self.dtype.kind in "iu":
                limits = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
            number = limits[self.kind == "min"]
        state = [llvm.literal(number, self.dtype), *[llvm.i32(0)] * self.has_position]
        return tuple(self.f.splat(part, lanes) for part in state)

    def beats(self, x: Val, best: Val) -> Val:
        """Whether `x` replaces an earlier `best`: it is strictly better, or the first NaN."""
        f, relation = self.f, "gt" if self.kind == "max" else "lt"
        if not self.is_float:
            return f.compare(("s" if self.dtype.kind == "i" else "u") + relation, x, best)
        number = x if self.shuns_nan else best
        return f.binary("and", f.compare(f"u{relation}", x, best), f.compare("ord", number, number))

    def _matches(self, x: Val, best: Val) -> Val:
        """Whether `x` is at least as good as `best`, or a NaN."""
        return self.f.binary("xor", self.beats(best, x), self.f.splat(llvm.TRUE, x.lanes))

    def step(self, state: State, operands: Sequence[Val], position: Val) -> State:
        if self.has_position or self.prefers_later:
            x, best = operands[0], state[0]
            wins = self._matches(x, best) if self.prefers_later else self.beats(x, best)
            return tuple(self.f.select(wins, new, old) for new, old in zip((operands[0], position), state))
        if self.kind != "dot":
            return (self._join(state[0], operands[0]),)
        if self.is_float:
            return (self.f.intrinsic("fmuladd", *operands, state[0]),)
        return (self.f.binary("add", state[0], self.f.binary("mul", *operands)),)

    def _join(self, total: Val, x: Val) -> Val:
        f = self.f
        if self.kind not in ("max", "min"):
            names = ("fmul", "mul", "and") if self.kind == "prod" else ("fadd", "add", "or")
            return f.binary(names[0 if self.is_float else 2 if self.dtype.kind == "b" else 1], total, x)
        if not self.is_float:
            return f.select(self.beats(x, total), x, total)
        # One instruction, which keeps a NaN in `total`; the test of `x` does not wait for it.
        # Were `x` itself chosen below, LLVM would merge the two choices into a slower one.
        best = f.select(f.compare("ogt" if self.kind == "max" else "olt", x, total), x, total)
        return f.select(f.compare("uno", x, x), f.splat(llvm.literal(math.nan, self.dtype), x.lanes), best)

    def combine(self, left: State, right: State) -> State:
        f = self.f
        if not self.has_position:
            return (self._join(left[0], right[0]),)
        is_earlier = f.binary("and", f.compare("slt", right[1], left[1]), self._matches(right[0], left[0]))
        wins = f.binary("or", self.beats(right[0], left[0]), is_earlier)
        return tuple(f.select(wins, new, old) for new, old in zip(right, left))

    def fold(self, states: Sequence[State]) -> State:
        """Vectors of partial results as one scalar result."""
        f = self.f
        while len(states) > 1:
            states = [functools.reduce(self.combine, states[at : at + 2]) for at in range(0, len(states), 2)]
        (state,) = states
        if not state[0].lanes:
            return state
        best = self._across(state[0])
        if not self.has_position:
            return (best,)
        loses = self.beats(f.splat(best, state[0].lanes), state[0])
        positions = f.select(loses, f.splat(llvm.i32(2**31 - 1), loses.lanes), state[1])
        return best, f.call("i32", f"llvm.vector.reduce.smin.{llvm.suffix(positions.type)}", positions)

    def _across(self, x: Val) -> Val:
        f, first = self.f, x
        orders = self.is_float and self.kind in ("max", "min")
        while x.lanes > 1:
            low, high = (f.shuffle(x, None, range(start, start + x.lanes // 2)) for start in (0, x.lanes // 2))
            x = (
                f.select(f.compare("ogt" if self.kind == "max" else "olt", low, high), low, high)
                if orders
                else self._join(low, high)
            )
        found = f.lane(x, 0)
        return (
            f.select(f.any(f.compare("uno", first, first)), llvm.literal(math.nan, self.dtype), found)
            if orders
            else found
        )

    def result(self, state: State, expr: Expr) -> Val:
        return self.f.convert("sext", state[1], "i64") if has_position(expr) else state[0]
