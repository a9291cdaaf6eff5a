"""How large integers can get, so that only the arithmetic which might outgrow 64 bits is checked."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

from opscript.codegen.native.expressions import Expr, call, cast, constant, of_size
from opscript.codegen.native.signature import MAX_SIZE
from opscript.types import sizes
from opscript.types.dtypes import FLOAT64, INT64
from opscript.types.sizes import Size, Symbol

ANY_INT = 2**63
MAX_PASSES = 2**56  # a loop would take years to count so far
MAX_SAFE = 2**62  # leaves room for a float's rounding, and for what a schedule adds to a size


class Magnitudes:
    """Upper bounds on absolute values."""

    def __init__(self) -> None:
        self.of_symbol: dict[Symbol, int] = {}

    def note_sizes(self, shape: tuple[Size, ...]) -> None:
        self.of_symbol.update((symbol, MAX_SIZE) for size in shape if (symbol := sizes.as_symbol(size)))

    def of(self, expr: Expr) -> int:
        """Of a value that has passed its own checks."""
        if expr.dtype != INT64:
            return min(2 ** (8 * expr.dtype.itemsize), ANY_INT) if expr.dtype.kind in "biu" else ANY_INT
        match expr.op:
            case "const":
                return abs(int(expr.data))
            case "variable":
                return self.of_symbol.get(expr.data, ANY_INT)
            case "size":
                return min(self._of_size(expr.data), ANY_INT)
            case "add" | "sub" | "mul":
                return min(self.of_result(expr.op, *expr.args), ANY_INT)
            case "cast" | "quotient" | "rshift":
                return self.of(expr.args[0])
            case "rest":
                return self.of(expr.args[1])
            case "and" if expr.args[1].op == "const" and expr.args[1].data >= 0:
                return int(expr.args[1].data)
            case "select":
                return max(map(self.of, expr.args[1:]))
        return ANY_INT

    def of_result(self, operation: str, x: Expr, y: Expr) -> int:
        return self.of(x) * self.of(y) if operation == "mul" else self.of(x) + self.of(y)

    def _of_size(self, size: Size) -> int:
        terms = sizes.terms(size).items()
        return sum(abs(factor) * math.prod(map(self._of_atom, monomial)) for monomial, factor in terms)

    def _of_atom(self, atom: sizes.Atom) -> int:
        if isinstance(atom, Symbol):
            return self.of_symbol.get(atom, ANY_INT)
        left, right = self._of_size(atom.left), self._of_size(atom.right)
        if atom.name == "min" and min(sizes.bounds(atom.left)[0], sizes.bounds(atom.right)[0]) >= 0:
            return min(left, right)
        return left if atom.name == "floordiv" else right if atom.name == "mod" else max(left, right)

    def might_wrap(self, size: Size) -> Iterator[sizes.Sym]:
        """The polynomials in a formula, innermost first, that 64 bits are not known to hold."""
        if isinstance(size, int) or sizes.as_symbol(size):
            return
        for atom in (atom for monomial in size.terms for atom in monomial if isinstance(atom, sizes.Apply)):
            yield from self.might_wrap(atom.left)
            yield from self.might_wrap(atom.right)
        is_one_atom = list(size.terms.values()) == [1] and len(next(iter(size.terms))) == 1
        if not is_one_atom and self._of_size(size) >= MAX_SAFE:
            yield size


def fits(size: sizes.Sym) -> Expr:
    """Whether a polynomial fits in 64 bits at every step. It is bounded in floats, which do not wrap."""
    terms = []
    for monomial, factor in sizes.terms(size).items():
        atoms = [cast(of_size(sizes.from_terms({(atom,): 1})), FLOAT64) for atom in monomial]
        terms.append(call("intrinsic", "fabs", functools.reduce(operator.mul, atoms, constant(float(factor), FLOAT64))))
    total: Expr = functools.reduce(operator.add, terms)
    return total < float(MAX_SAFE)
