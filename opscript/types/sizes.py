"""Symbolic integers: polynomials over symbols, and over floordiv, mod, min and max of other polynomials.

The form is canonical, so `==` compares structure. Whether two sizes can be equal at run time is a
question for `bounds(a - b)`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias


class Symbol(NamedTuple):
    name: str
    low: float = 0  # the least value; -inf for an integer that is not a size
    high: float = math.inf


class Apply(NamedTuple):
    name: str  # a key of FUNCTIONS
    left: Size
    right: Size


Atom: TypeAlias = Symbol | Apply
Monomial: TypeAlias = tuple[Atom, ...]


class Sym:
    """A polynomial that is not a constant. Arithmetic returns a plain `int` wherever it can."""

    __slots__ = ("_hash", "_text", "symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        # In one order, so that nothing which is worked out from equal sizes can differ.
        self.terms = dict(sorted(terms.items(), key=_place_of_term)) if len(terms) > 1 else terms
        self._hash = hash(frozenset(terms.items()))
        self._text = ""  # kept, because atoms are sorted by their text at every level of nesting
        found: list[Symbol] = []
        for monomial in terms:
            for atom in monomial:
                found += (atom,) if isinstance(atom, Symbol) else symbols(atom.left) | symbols(atom.right)
        self.symbols = frozenset(found)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self._hash == other._hash and self.terms == other.terms

    def __reduce__(self) -> tuple[Any, ...]:
        return Sym, (self.terms,)

    def __add__(self, other: Size) -> Size:
        return _sum(self, other) if other else self

    def __mul__(self, other: Size) -> Size:
        return self if type(other) is int and other == 1 else _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return mod(other, self)

    def __repr__(self) -> str:
        if not self._text:
            text = ""
            for monomial, factor in self.terms.items():
                factors = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [_atom_text(a) for a in monomial]
                text += (" - " if factor < 0 else " + ") + "*".join(factors)
            self._text = text[3:] if text.startswith(" +") else "-" + text[3:]
        return self._text


Size: TypeAlias = int | Sym


# Loop nests ask for the same few formulas again and again.
_remembered = functools.lru_cache(maxsize=4096, typed=True)


@_remembered
def _sum(left: Sym, right: Size) -> Size:
    total = dict(left.terms)
    for monomial, factor in terms(right).items():
        total[monomial] = total.get(monomial, 0) + factor
    return from_terms(total)


@_remembered
def _product(left: Sym, right: Size) -> Size:
    if isinstance(right, int):
        return from_terms({monomial: factor * right for monomial, factor in left.terms.items()})
    total: dict[Monomial, int] = {}
    for ours, a in left.terms.items():
        for theirs, b in right.terms.items():
            monomial = tuple(sorted(ours + theirs, key=_atom_text))
            total[monomial] = total.get(monomial, 0) + a * b
    return from_terms(total)


def symbol(name: str, low: float = 0, high: float = math.inf) -> Sym:
    return Sym({(Symbol(name, low, high),): 1})


def symbols(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Sym) else frozenset()


def as_symbol(size: Size | None) -> Symbol | None:
    """The symbol that `size` is, if it is nothing more."""
    if isinstance(size, Sym) and len(size.symbols) == 1:
        (only,) = size.symbols
        if size.terms == {(only,): 1}:
            return only
    return None


def terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Sym) else {(): size}


def _place_of_term(term: tuple[Monomial, int]) -> tuple[bool, list[str]]:
    return not term[0], list(map(_atom_text, term[0]))


def from_terms(polynomial: Mapping[Monomial, int]) -> Size:
    kept = {monomial: factor for monomial, factor in polynomial.items() if factor}
    return Sym(kept) if any(kept) else kept.get((), 0)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def _atom_text(atom: Atom) -> str:
    return atom.name if isinstance(atom, Symbol) else f"{atom.name}({atom.left}, {atom.right})"


def divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """(quotient, rest) with dividend == quotient*divisor + rest, moving out the terms that divide exactly."""
    if dividend == divisor:
        return 1, 0
    if len(terms(divisor)) > 1:
        lead = from_terms(dict([max(terms(divisor).items(), key=lambda term: len(term[0]))]))
        guess = divide(dividend, lead)[0]
        return (guess, 0) if guess * divisor == dividend else (0, dividend)
    ((atoms, scale),) = terms(divisor).items()
    quotient: dict[Monomial, int] = {}
    for monomial, factor in terms(dividend).items():
        left = list(monomial)
        for atom in atoms:
            if atom in left:
                left.remove(atom)
        if len(left) == len(monomial) - len(atoms) and (factor % scale == 0 or not monomial):
            quotient[tuple(left)] = factor // scale
    whole = from_terms(quotient)
    return whole, dividend - whole * divisor


def _is_below(rest: Size, divisor: Size) -> bool:
    return rest == 0 or (bounds(rest)[0] >= 0 and bounds(divisor - rest)[0] > 0)


@_remembered
def floordiv(dividend: Size, divisor: Size) -> Size:
    quotient, rest = divide(dividend, divisor)
    if _is_below(rest, divisor):
        return quotient
    constant = terms(rest).get((), 0)
    match list(terms(rest - constant).items()), divisor:  # a chain of strided layers takes one division
        case [((Apply("floordiv", inner, int(first)),), 1)], int(second) if first > 0 and 0 < first * second < 2**31:
            return quotient + floordiv(inner + constant * first, first * second)
    return quotient + Sym({(Apply("floordiv", rest, divisor),): 1})


def mod(dividend: Size, divisor: Size) -> Size:
    rest = divide(dividend, divisor)[1]
    if isinstance(rest, int) and isinstance(divisor, int):
        return rest % divisor
    return rest if _is_below(rest, divisor) else Sym({(Apply("mod", rest, divisor),): 1})


@_remembered
def _extreme(name: str, left: Size, right: Size) -> Size:
    low, high = bounds(left - right)
    if low >= 0 or high <= 0:
        return left if (low >= 0) == (name == "max") else right
    return Sym({(Apply(name, *sorted((left, right), key=str)),): 1})


minimum: Callable[[Size, Size], Size] = functools.partial(_extreme, "min")
maximum: Callable[[Size, Size], Size] = functools.partial(_extreme, "max")
FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": minimum,
    "max": maximum,
}


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    if isinstance(size, int) or size.symbols.isdisjoint(values):
        return size
    return _substituted(size, *[(each, values[each]) for each in size.symbols if each in values])


@_remembered
def _substituted(size: Sym, *pairs: tuple[Symbol, Size]) -> Size:
    values = dict(pairs)

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return values[atom] if atom in values else Sym({(atom,): 1})
        return FUNCTIONS[atom.name](substitute(atom.left, values), substitute(atom.right, values))

    total: dict[Monomial, int] = {}
    for monomial, factor in size.terms.items():
        replaced = replace(monomial[0]) if len(monomial) == 1 else product(map(replace, monomial))
        for term, scale in terms(replaced).items():
            total[term] = total.get(term, 0) + scale * factor
    return from_terms(total)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    found = substitute(size, values)
    assert isinstance(found, int), f"{found} has no value"
    return found


@functools.lru_cache(maxsize=4096)
def bounds(size: Size, splits: int = 6) -> tuple[float, float]:
    """The least and the greatest value that `size` can take, as far as can be proved.

    Trying both sides of a min or a max doubles the work, so only `splits` of them are tried.
    """
    low: float = 0
    high: float = 0
    for monomial, factor in terms(size).items():
        span: tuple[float, float] = (factor, factor)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in span for b in _atom_bounds(atom)]
            span = min(corners), max(corners)
        low, high = low + span[0], high + span[1]
        # Intervals forget that min(a, b) <= a, which is what clamped slices need.
        if splits and len(monomial) == 1 and isinstance(atom := monomial[0], Apply) and atom.name in ("min", "max"):
            rest = size - Sym({monomial: factor})
            if not symbols(rest).isdisjoint(symbols(atom.left) | symbols(atom.right)):
                pick = min if (atom.name == "min") == (factor > 0) else max
                one, other = (bounds(rest + side * factor, splits - 1) for side in (atom.left, atom.right))
                return pick(one[0], other[0]), pick(one[1], other[1])
    return low, high


def is_zero_with(size: Size, other: Size) -> bool:
    """Whether `size` is provably 0 wherever `other` is."""
    vanishing = [each for each in symbols(other) if each.low == 0 and substitute(size, {each: 0}) == 0]
    return bounds(substitute(other, {each: Sym({(each._replace(low=1),): 1}) for each in vanishing}))[0] > 0


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    (a_low, a_high), (b_low, b_high) = bounds(atom.left), bounds(atom.right)
    if atom.name in ("min", "max"):
        pick = min if atom.name == "min" else max
        return pick(a_low, b_low), pick(a_high, b_high)
    if b_low < 0:
        return -math.inf, math.inf
    if atom.name == "mod":
        return 0, b_high - 1
    if isinstance(atom.right, int):
        low, high = (end if math.isinf(end) else end // atom.right for end in (a_low, a_high))
        return low, high
    return min(a_low, 0), max(a_high, 0)
