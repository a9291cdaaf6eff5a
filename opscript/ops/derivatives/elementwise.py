"""The pointwise operators whose formula will not do: it overflows, has its kinks elsewhere, or is not holomorphic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten, find_operator, get_overloads
from opscript.ops.derivatives.duals import Dual, by_operand, from_formula, m
from opscript.ops.derivatives.rules import Gradients, conjugate, constant, derivative

derivative("rand_like.*", "randn_like.*", "randint_like.*", "bernoulli.*", "poisson", "histc", "uniform")(constant)
derivative("embedding_renorm_", "tensor.*", "as_tensor.list")(constant)


def _partials(names: str, *partials: Callable[..., Any]) -> None:
    """Each partial takes an operand's tangent, the result and the operands, as dual numbers."""
    for operator in (each for name in names.split() for each in get_overloads(f"aten::{name}").operators):
        if (family := operator.pointwise) is None:
            continue

        def rule(gradient: Tensor, result: Tensor, *arguments: object, family: Any = family) -> Gradients:
            def differentiate(*operands: Dual, position: int, tangent: Dual) -> Any:
                out = m.cast(Dual(result.dtype, lambda: result), tangent.dtype)
                return partials[position](tangent, out, *operands)

            return by_operand(family, differentiate, gradient, arguments)

        operator.derivative = rule


def _silu(t: Dual, _: Dual, x: Dual) -> object:
    gate = m.sigmoid(x)
    return t * (gate * (1 + x * (1 - gate)))


def _mish(t: Dual, _: Dual, x: Dual) -> object:
    gate = m.tanh(m.log1p(m.exp(x)))
    return t * (gate + x * m.sigmoid(x) * (1 - gate * gate))


def _logit(t: Dual, _: Dual, x: Dual, eps: Dual | None) -> Any:
    slope = t / (x * (1 - x))
    if eps is None:
        return m.where((x < 0) | (x > 1), float("nan"), slope)
    return m.where((x < eps) | (x > 1 - eps), 0, slope)


def _clamped(t: Dual, _: Dual, x: Dual, low: Dual | None, high: Dual | None) -> Dual:
    t = t if low is None else m.where(x >= low, t, 0)
    return t if high is None else m.where(x <= high, t, 0)


_partials("sigmoid special_expit", lambda t, out, x: t * (out * (1 - out)))
_partials("rsqrt", lambda t, out, x: t * (-0.5 * (out * out * out)))
_partials("relu", lambda t, out, x: m.where(out <= 0, 0, t))
_partials("silu", _silu)
_partials("mish", _mish)
_partials("logit special_logit", _logit)
_partials("log_sigmoid", lambda t, _, x: t * m.sigmoid(-x))
_partials("softplus", lambda t, _, x, beta, limit: m.where(x * beta > limit, t, t * m.sigmoid(x * beta)))
_partials("softshrink", lambda t, _, x, width: m.where(m.abs(x) <= width, 0, t))
_partials("logaddexp", lambda t, _, x, y: t * m.sigmoid(x - y), lambda t, _, x, y: t * m.sigmoid(y - x))
_partials("logaddexp2", lambda t, _, x, y: t / (1 + m.exp2(y - x)), lambda t, _, x, y: t / (1 + m.exp2(x - y)))
_partials(
    "xlogy special_xlogy",
    lambda t, _, x, y: m.where((x == 0) & (y <= 0), 0, t * m.log(y)),
    lambda t, _, x, y: t * (x / y),
)
_partials(
    "special_xlog1py",
    lambda t, _, x, y: m.where((x == 0) & (y <= -1), 0, t * m.log1p(y)),
    lambda t, _, x, y: t * (x / (1 + y)),
)
_partials(
    "clamp clip",
    _clamped,
    lambda t, _, x, low, high: m.where(x < low if high is None else (x < low) & (low < high), t, 0),
    lambda t, _, x, low, high: m.where(x > high if low is None else (x > high) | (high < low), t, 0),
)
_partials("clamp_min", lambda t, _, x, low: m.where(x >= low, t, 0), lambda t, _, x, low: m.where(x < low, t, 0))
_partials("clamp_max", lambda t, _, x, high: m.where(x <= high, t, 0), lambda t, _, x, high: m.where(x > high, t, 0))


@derivative("hardtanh")
def _hardtanh(g: Tensor, _: Tensor, x: Tensor, low: float, high: float) -> Gradients:
    return [aten.where(aten.bitwise_or(aten.le(x, low), aten.ge(x, high)), 0, g)]


def _of_complex(*names: str) -> Callable[[Callable[..., Tensor]], None]:
    """The gradient for a complex operand. That for a real one follows from the formula."""

    def declare(rule: Callable[..., Tensor]) -> None:
        family = find_operator(f"aten::{names[0]}").pointwise
        assert family is not None
        derivative(*names)(
            lambda g, out, x: [rule(g, out, x)] if x.dtype.kind == "c" else from_formula(family, g, out, x)
        )

    return declare


_of_complex("abs", "absolute")(lambda g, _, x: aten.mul(g, aten.sgn(x)))
_of_complex("_conj_physical")(lambda g, *_: conjugate(g))


@_of_complex("angle")
def _angle(g: Tensor, _: Tensor, x: Tensor) -> Tensor:
    return aten.where(aten.eq(x, 0), 0, aten.div(aten.mul(aten.mul(g, x), 1j), aten.square(aten.abs(x))))


@_of_complex("sgn")
def _sgn(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    across = aten.sub(g, aten.mul(aten.square(out), conjugate(g)))
    return aten.where(aten.eq(x, 0), 0, aten.div(across, aten.mul(aten.abs(x), 2)))


@derivative("complex")
def _complex(g: Tensor, *_: Tensor) -> Gradients:
    return aten.real(g), aten.imag(g)


@derivative("frexp.Tensor")
def _frexp(g: tuple[Tensor, None], results: tuple[Tensor, Tensor], x: Tensor) -> Gradients:
    return [aten.ldexp(g[0], aten.neg(results[1]))]
