"""The derivative of a pointwise operator, from its formula: a `Math` over dual numbers.

The Jacobian is diagonal, so pushing the result's gradient forwards from an operand gives that operand's gradient.
Going forwards also means that a `where` drops whatever the branch not taken has computed, NaNs included.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Tensor
from opscript.ops.core.pointwise import Pointwise, Role
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import is_tensor, proved
from opscript.types import dtypes
from opscript.types.dtypes import DType

# (the operand's tangent, the function's value, *operands) -> what the operand adds to the function's tangent
Partial = Callable[..., "Dual"] | None


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: _apply(name, *(operands[::-1] if reflected else operands))


class Dual:
    """A value, and a tangent unless that is 0. Neither is computed before it is read."""

    def __init__(
        self,
        dtype: DType,
        value: Callable[[], Tensor],
        tangent: Callable[[], Dual] | None = None,
        number: object = None,
    ) -> None:
        self.dtype, self._value, self.tangent, self.number = dtype, value, tangent and functools.cache(tangent), number

    @functools.cached_property
    def value(self) -> Tensor:
        return self._value()

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", True)
    __and__, __or__, __xor__ = _method("bitwise_and"), _method("bitwise_or"), _method("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")
    __neg__, __invert__ = _method("neg"), _method("bitwise_not")


def _dual(operand: Any, dtype: DType) -> Dual:
    if isinstance(operand, Dual):
        return operand
    if is_tensor(operand):
        return Dual(dtype, lambda: cast(operand, dtype))
    return Dual(dtype, lambda: aten.full([], operand, dtype=dtype), number=operand)


def _apply(name: str, *given: object) -> Dual:
    """One of `Math`'s functions."""
    dtype = next((each.dtype for each in given if isinstance(each, Dual)), dtypes.FLOAT64)
    operands = [_dual(each, dtype) for each in given]

    def value() -> Tensor:
        return aten[_OPERATORS.get(name, name)](*(each.value for each in operands))

    if name in _TESTS:
        return Dual(dtypes.BOOL, value)
    partials = _PARTIALS.get(name, [_unknown] * len(operands))
    moving = [(partial, each.tangent) for partial, each in zip(partials, operands) if partial and each.tangent]

    def tangent() -> Dual:
        if dtype.kind == "c" and name in _NOT_HOLOMORPHIC:
            raise NotImplementedError
        first, *rest = (partial(of(), result, *operands) for partial, of in moving)
        return sum(rest, first)

    result = Dual(dtype, value, tangent if moving else None)
    return result


def _unknown(*_: object) -> Dual:
    raise NotImplementedError


class _DualMath:
    def known(self, x: Dual, number: float) -> bool:
        return x.number is not None and proved(x.number == number)

    def constant(self, number: float, dtype: DType) -> Dual:
        return _dual(number, dtype)

    def cast(self, x: Dual, dtype: DType) -> Dual:
        of = x.tangent if dtypes.is_inexact(dtype) else None
        return Dual(dtype, lambda: cast(x.value, dtype), of and (lambda: self.cast(of(), dtype)))

    def multiply_add(self, x: Dual, y: Dual, z: Dual) -> Any:
        return x * y + z

    def checked(self, x: Dual, holds: Dual, message: str) -> Dual:
        return x

    def where(self, condition: Dual, first: object, second: object) -> Dual:
        dtype = next(each.dtype for each in (first, second) if isinstance(each, Dual))
        x, y = _dual(first, dtype), _dual(second, dtype)

        def tangent() -> Dual:
            return self.where(condition, *(each.tangent() if each.tangent else 0 for each in (x, y)))

        moves = x.tangent or y.tangent
        return Dual(dtype, lambda: aten.where(condition.value, x.value, y.value), tangent if moves else None)

    def polygamma(self, order: int, x: Dual) -> Dual:
        of = x.tangent
        tangent = of and (lambda: of() * self.polygamma(order + 1, x))
        return Dual(x.dtype, lambda: aten.polygamma(order, x.value), tangent)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_apply, name)


m = _DualMath()


def from_formula(family: Pointwise, gradient: Tensor, result: Tensor, *arguments: object) -> list[Callable[[], Any]]:
    """The rule of every pointwise operator that has none of its own."""

    def differentiate(*operands: Dual, position: int, tangent: Dual) -> Dual | None:
        moved = Dual(operands[position].dtype, lambda: operands[position].value, lambda: tangent)
        found: Dual = family.formula(m, *operands[:position], moved, *operands[position + 1 :])
        if found is not moved and found.dtype == result.dtype:
            found.value = result
        return found.tangent() if found.tangent else None

    return by_operand(family, differentiate, gradient, arguments)


def by_operand(
    family: Pointwise, differentiate: Callable[..., Dual | None], gradient: Tensor, arguments: Sequence[Any]
) -> list[Callable[[], Any]]:
    """A rule's entries, from a function that pushes a tangent forwards from one of the operands."""
    dtype = family.dtypes(arguments).arithmetic
    operands = [
        each if role is Role.OPTION or each is None else _dual(each, each.dtype if role is Role.MASK else dtype)
        for role, each in zip(family.roles, arguments)
    ]

    def conjugate(x: Dual) -> Dual:
        return _apply("conjugate", x) if dtype.kind == "c" else x

    def entry(position: int) -> Tensor | None:
        found = differentiate(*operands, position=position, tangent=conjugate(_dual(gradient, dtype)))
        return None if found is None else conjugate(found).value

    return [functools.partial(entry, position) for position in range(len(arguments))]


def _chosen(wins: Callable[[Dual, Dual], Dual]) -> tuple[Partial, Partial]:
    """`maximum` or `minimum`. A tie is shared between two tensors, and goes to a formula's own bound."""

    def share(t: Dual, own: Dual, other: Dual) -> Dual:
        if other.number is not None:
            return m.where(wins(other, own) | (other == own), 0, t)
        return m.where(wins(other, own), 0, m.where(own == other, t * 0.5, t))

    return (lambda t, _, x, y: share(t, x, y)), (lambda t, _, x, y: share(t, y, x))


def _over_squares(x: Dual, y: Dual) -> Dual:
    squares = x * x + y * y
    return m.where(squares == 0, 0, 1 / squares)


def _nonnegative(x: Dual) -> Any:
    return m.real_part(x) >= 0


def _bessel_i1(x: Dual, lower: Dual, own: Dual) -> Dual:
    return m.where(x == 0, 0.5, lower - own / x)


def _gamma_density(a: Dual, x: Dual) -> Any:
    return m.exp((a - 1) * m.log(x) - x - m.gammaln(a))


_ERF, _ROOT_TAU = 2 / math.sqrt(math.pi), math.sqrt(2 * math.pi)
_TESTS = {"lt", "le", "gt", "ge", "eq", "ne", "isinf", "isfinite", "signbit"}
_NOT_HOLOMORPHIC = {"abs", "conjugate"}

# Where torch's name for a function is not NumPy's or SciPy's.
_OPERATORS = {
    **{name: f"special_{name}" for name in ("erfcx", "i0e", "i1", "i1e", "log_ndtr", "ndtri", "zeta")},
    **{name: f"special_bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    **{name: f"special_modified_bessel_{name}" for name in ("k0", "k1")},
    "conjugate": "_conj_physical",
    "gammainc": "igamma",
    "gammaincc": "igammac",
    "gammaln": "lgamma",
    "power": "pow",
    "real_part": "real",
    "rint": "round",
}

_PARTIALS: dict[str, Sequence[Partial]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "sign", "floor_divide"), ()),
    "add": [lambda t, *_: t, lambda t, *_: t],
    "sub": [lambda t, *_: t, lambda t, *_: -t],
    "mul": [lambda t, _, x, y: t * y, lambda t, _, x, y: t * x],
    "div": [lambda t, _, x, y: t / y, lambda t, out, x, y: -t * (out / y)],
    "neg": [lambda t, *_: -t],
    "abs": [lambda t, _, x: t * m.sign(x)],
    "maximum": _chosen(lambda x, y: x > y),
    "minimum": _chosen(lambda x, y: x < y),
    "copysign": [lambda t, out, x, y: t * (m.sign(x) * m.sign(out)), None],
    "nextafter": [lambda t, _, x, y: m.where(x != y, t, 0), None],
    "fmod": [lambda t, *_: t, lambda t, _, x, y: -t * m.trunc(x / y)],
    "remainder": [lambda t, *_: t, lambda t, _, x, y: -t * m.floor_divide(x, y)],
    "power": [
        lambda t, _, x, y: m.where(y == 0, 0, t * (y * m.power(x, y - 1))),
        lambda t, out, x, y: t * m.where((x == 0) & _nonnegative(y), 0, out * m.log(x)),
    ],
    "sqrt": [lambda t, out, x: t / (2 * out)],
    "hypot": [lambda t, out, x, y: t * (x / out), lambda t, out, x, y: t * (y / out)],
    "exp": [lambda t, out, x: t * out],
    "exp2": [lambda t, out, x: t * out * math.log(2)],
    "expm1": [lambda t, out, x: t * (out + 1)],
    "log": [lambda t, _, x: t / x],
    "log2": [lambda t, _, x: t / (x * math.log(2))],
    "log10": [lambda t, _, x: t / (x * math.log(10))],
    "log1p": [lambda t, _, x: t / (x + 1)],
    "sin": [lambda t, _, x: t * m.cos(x)],
    "cos": [lambda t, _, x: -t * m.sin(x)],
    "tan": [lambda t, out, x: t * (1 + out * out)],
    "sinh": [lambda t, _, x: t * m.cosh(x)],
    "cosh": [lambda t, _, x: t * m.sinh(x)],
    "tanh": [lambda t, out, x: t * (1 - out * out)],
    "arcsin": [lambda t, _, x: t / m.sqrt(1 - x * x)],
    "arccos": [lambda t, _, x: -t / m.sqrt(1 - x * x)],
    "arctan": [lambda t, _, x: t / (1 + x * x)],
    "arcsinh": [lambda t, _, x: t / m.sqrt(x * x + 1)],
    "arccosh": [lambda t, _, x: t / (m.sqrt(x + 1) * m.sqrt(x - 1))],
    "arctanh": [lambda t, _, x: t / (1 - x * x)],
    "arctan2": [lambda t, _, y, x: t * x * _over_squares(x, y), lambda t, _, y, x: -t * y * _over_squares(x, y)],
    "erf": [lambda t, _, x: t * (_ERF * m.exp(-(x * x)))],
    "erfc": [lambda t, _, x: t * (-_ERF * m.exp(-(x * x)))],
    "erfcx": [lambda t, out, x: t * (2 * x * out - _ERF)],
    "erfinv": [lambda t, out, x: t * m.exp(out * out) / _ERF],
    "ndtri": [lambda t, out, x: t * _ROOT_TAU * m.exp(out * out / 2)],
    "log_ndtr": [lambda t, out, x: t * m.exp(-(out + x * x / 2)) / _ROOT_TAU],
    "gammaln": [lambda t, _, x: t * m.digamma(x)],
    "digamma": [lambda t, _, x: t * m.polygamma(1, x)],
    "gammainc": [_unknown, lambda t, _, a, x: t * _gamma_density(a, x)],
    "gammaincc": [_unknown, lambda t, _, a, x: -t * _gamma_density(a, x)],
    "zeta": [_unknown, lambda t, _, x, q: -t * x * m.zeta(x + 1, q)],
    "i0": [lambda t, _, x: t * m.i1(x)],
    "i0e": [lambda t, out, x: t * (m.i1e(x) - m.sign(x) * out)],
    "i1": [lambda t, out, x: t * _bessel_i1(x, m.i0(x), out)],
    "i1e": [lambda t, out, x: t * _bessel_i1(x, m.i0e(x) - m.sign(x) * out, out)],
    "j0": [lambda t, _, x: -t * m.j1(x)],
    "j1": [lambda t, out, x: t * _bessel_i1(x, m.j0(x), out)],
    "y0": [lambda t, _, x: -t * m.y1(x)],
    "y1": [lambda t, out, x: t * (m.y0(x) - out / x)],
    "k0": [lambda t, _, x: -t * m.k1(x)],
    "k1": [lambda t, out, x: -t * (m.k0(x) + out / x)],
}
