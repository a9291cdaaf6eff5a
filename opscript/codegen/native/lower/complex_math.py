"""`Math` for operators with complex operands, in terms of the parts. Where one is not finite, libm decides."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from opscript.codegen.native.expressions import ComplexPart, Expr, Unsupported, alike, pair, parts, select
from opscript.codegen.native.functions import NativeMath

_REAL = NativeMath()
_MAX_MULTIPLIED_POWER = 100


class ComplexMath:
    """Real operands go to `NativeMath`."""

    def __init__(self) -> None:
        self._real = NativeMath()
        self.conditions = self._real.conditions

    def __getattr__(self, name: str) -> Callable[..., object]:
        def function(*operands: object) -> object:
            is_complex = any(isinstance(each, Expr) and each.dtype.kind == "c" for each in operands)
            if not is_complex or name in ("known", "checked", "where", "cast"):
                return getattr(self._real, name)(*operands)
            if name not in FUNCTIONS:
                raise Unsupported(f"native code has no {name} of complex numbers")
            return FUNCTIONS[name](*alike(*operands))

        return function


def _unless_rare(is_usual: Expr, usual: Expr, name: str, *operands: Expr) -> Expr:
    arguments = [part for each in operands for part in parts(each)]
    found = enumerate(parts(usual))
    return pair(*(Expr("rare", x.dtype, ~is_usual, x, *arguments, data=ComplexPart(name, at)) for at, x in found))


def is_finite(z: Expr) -> Expr:
    return functools.reduce(operator.and_, map(_REAL.isfinite, parts(z)))


def _exp(z: Expr) -> Expr:
    x, y = parts(z)
    size = _REAL.exp(x)
    usual = pair(size * _REAL.cos(y), size * _REAL.sin(y))
    return _unless_rare(is_finite(usual), usual, "cexp", z)


def _log(z: Expr) -> Expr:
    """Near the unit circle, the logarithm of the rounded modulus would have few digits right."""
    x, y = parts(z)
    size = _REAL.hypot(x, y)
    usual = pair(_REAL.log(size), _REAL.arctan2(y, x))
    return _unless_rare(is_finite(usual) & (_REAL.abs(size - 1) > 1 / 16) & (size > 1e-30), usual, "clog", z)


def _sqrt(z: Expr) -> Expr:
    x, y = parts(z)
    larger = _REAL.sqrt((_REAL.abs(x) + _REAL.hypot(x, y)) * 0.5)
    smaller = _REAL.abs(y) / (larger + larger)
    usual = pair(select(x >= 0, larger, smaller), _REAL.copysign(select(x >= 0, smaller, larger), y))
    return _unless_rare(is_finite(usual) & (larger > 1e-15), usual, "csqrt", z)


def _sinusoid(name: str, z: Expr) -> Expr:
    turn, stretch = parts(z)[:: -1 if name in ("sinh", "cosh") else 1]
    sin, cos, sinh, cosh = _REAL.sin(turn), _REAL.cos(turn), _REAL.sinh(stretch), _REAL.cosh(stretch)
    usual = {
        "sin": pair(sin * cosh, cos * sinh),
        "cos": pair(cos * cosh, -(sin * sinh)),
        "sinh": pair(sinh * cos, cosh * sin),
        "cosh": pair(cosh * cos, sinh * sin),
    }[name]
    return _unless_rare(is_finite(usual), usual, f"c{name}", z)


def whole_exponent(z: Expr) -> int | None:
    """A constant exponent that is small enough for repeated products."""
    x, y = parts(z)
    is_whole = x.op == y.op == "const" and y.data == 0 and x.data.is_integer() and abs(x.data) < _MAX_MULTIPLIED_POWER
    return int(x.data) if is_whole else None


def _power(z: Expr, exponent: Expr) -> Expr:
    count = whole_exponent(exponent)
    if count is None or count < 1:
        raise Unsupported("native code raises complex numbers only to constant whole powers")
    factors = []
    for bit in range(count.bit_length()):
        factors += [z] * (count >> bit & 1)
        z = z * z
    return functools.reduce(operator.mul, factors)


def _scaled(z: Expr, factor: float) -> Expr:
    return pair(*(part * factor for part in parts(z)))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "real": lambda z: parts(z)[0],
    "imag": lambda z: parts(z)[1],
    "conjugate": lambda z: pair(parts(z)[0], -parts(z)[1]),
    "abs": lambda z: _REAL.hypot(*parts(z)),
    "angle": lambda z: _REAL.arctan2(*parts(z)[::-1]),
    "isnan": lambda z: z != z,
    "isinf": lambda z: functools.reduce(operator.or_, map(_REAL.isinf, parts(z))),
    "isfinite": is_finite,
    "multiply_add": lambda a, b, c: a * b + c,
    "exp": _exp,
    "log": _log,
    "log2": lambda z: _scaled(_log(z), math.log2(math.e)),
    "log10": lambda z: _scaled(_log(z), math.log10(math.e)),
    "sqrt": _sqrt,
    "power": _power,
    **{name: functools.partial(_sinusoid, name) for name in ("sin", "cos", "sinh", "cosh")},
}
