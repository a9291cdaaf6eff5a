"""Exponentials, logarithms, trigonometry, and the parts of a floating-point number."""

import math

from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import OUT, UNARY, composite, pointwise
from opscript.ops.core.math import Function, Math
from opscript.ops.core.operands import Element, Operand, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.pointwise import Promotion
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import is_tensor
from opscript.ops.primitives import transcendental  # noqa: F401 (loads with this family)
from opscript.types import dtypes


def _declare(
    name: str, function: str, *aliases: str, promotion: Promotion = Promotion.TO_FLOAT, traits: Trait = Trait.NONE
) -> None:
    """An operator that is one of `Math`'s functions."""

    @pointwise(
        f"aten::{name}(Tensor self) -> Tensor", promotion=promotion, variants=UNARY, aliases=aliases, traits=traits
    )
    def formula(m: Math, x: Element) -> Element:
        apply: Function = getattr(m, function)
        return apply(x)


for _name in ("exp", "log", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _declare(_name, _name)
for _name in ("exp2", "expm1", "log1p"):
    _declare(_name, _name, f"special_{_name}")
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _declare(f"a{_name}", f"arc{_name}", f"arc{_name}")
_declare("erf", "erf", "special_erf", promotion=Promotion.TO_REAL_FLOAT, traits=Trait.MULTI_PASS)
_declare("erfc", "erfc", "special_erfc", promotion=Promotion.TO_REAL_FLOAT)


@pointwise(
    "aten::sigmoid(Tensor self) -> Tensor",
    promotion=Promotion.TO_FLOAT,
    variants=UNARY,
    aliases=["special_expit"],
    traits=Trait.MULTI_PASS,
)
def sigmoid(m: Math, x: Element) -> Element:
    return 1 / (1 + m.exp(-x))


@pointwise(
    "aten::logit(Tensor self, float? eps=None) -> Tensor",
    promotion=Promotion.TO_REAL_FLOAT,
    variants=UNARY,
    aliases=["special_logit"],
    traits=Trait.MULTI_PASS,
)
def logit(m: Math, x: Element, eps: Element | None) -> Element:
    if eps is not None:
        x = m.where(eps < 0, x, m.where(x < eps, eps, m.minimum(x, 1 - eps)))
    return m.log(x / (1 - x))


@pointwise(
    "aten::atan2(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.TO_REAL_FLOAT,
    variants=UNARY,
    aliases=["arctan2"],
)
def atan2(m: Math, y: Element, x: Element) -> Element:
    return m.arctan2(y, x)


@pointwise("aten::hypot(Tensor self, Tensor other) -> Tensor", promotion=Promotion.FLOAT_ONLY, variants=UNARY)
def hypot(m: Math, x: Element, y: Element) -> Element:
    return m.hypot(x, y)


@pointwise("aten::deg2rad(Tensor self) -> Tensor", promotion=Promotion.TO_REAL_FLOAT, variants=UNARY)
def deg2rad(m: Math, x: Element) -> Element:
    return x * (math.pi / 180)


@pointwise("aten::rad2deg(Tensor self) -> Tensor", promotion=Promotion.TO_REAL_FLOAT, variants=UNARY)
def rad2deg(m: Math, x: Element) -> Element:
    return x * (180 / math.pi)


@pointwise("aten::sinc(Tensor self) -> Tensor", promotion=Promotion.TO_FLOAT, variants=UNARY, aliases=["special_sinc"])
def sinc(m: Math, x: Element) -> Element:
    angle = x * math.pi
    return m.where(x == 0, 1, m.sin(angle) / angle)


@pointwise(
    "aten::logaddexp(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.INEXACT_ONLY,
    variants=OUT,
    traits=Trait.MULTI_PASS,
)
def logaddexp(m: Math, x: Element, y: Element) -> Element:
    high, low = m.maximum(x, y), m.minimum(x, y)
    return m.where(m.isinf(high), high, high + m.log1p(m.exp(low - high)))


@pointwise("aten::logaddexp2(Tensor self, Tensor other) -> Tensor", promotion=Promotion.FLOAT_ONLY, variants=OUT)
def logaddexp2(m: Math, x: Element, y: Element) -> Element:
    high, low = m.maximum(x, y), m.minimum(x, y)
    return m.where(m.isinf(high), high, high + m.log1p(m.exp2(low - high)) / math.log(2))


@pointwise(
    "aten::xlogy.Tensor(Tensor self, Tensor other) -> Tensor",
    "aten::xlogy.Scalar_Other(Tensor self, Scalar other) -> Tensor",
    "aten::xlogy.Scalar_Self(Scalar self, Tensor other) -> Tensor",
    "aten::special_xlogy(Tensor self, Tensor other) -> Tensor",
    "aten::special_xlogy.other_scalar(Tensor self, Scalar other) -> Tensor",
    "aten::special_xlogy.self_scalar(Scalar self, Tensor other) -> Tensor",
    promotion=Promotion.TO_REAL_FLOAT,
    variants=UNARY,
    traits=Trait.MULTI_PASS,
)
def xlogy(m: Math, x: Element, y: Element) -> Element:
    return m.where((x == 0) & (y == y), 0, x * m.log(y))


@pointwise(
    "aten::special_xlog1py(Tensor self, Tensor other) -> Tensor",
    "aten::special_xlog1py.other_scalar(Tensor self, Scalar other) -> Tensor",
    "aten::special_xlog1py.self_scalar(Scalar self, Tensor other) -> Tensor",
    promotion=Promotion.TO_REAL_FLOAT,
    variants=OUT,
)
def xlog1py(m: Math, x: Element, y: Element) -> Element:
    return m.where((x == 0) & (y == y), 0, x * m.log1p(y))


@composite(
    "aten::float_power.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor",
    "aten::float_power.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor",
    "aten::float_power.Scalar(Scalar self, Tensor exponent) -> Tensor",
    variants=UNARY,
)
def float_power(x: Operand, y: Operand) -> Tensor:
    return aten.pow(*(cast(a, dtypes.promote(a.dtype, dtypes.FLOAT64)) if is_tensor(a) else a for a in (x, y)))


@pointwise("aten::ldexp.Tensor(Tensor self, Tensor other) -> Tensor", promotion=Promotion.TO_FLOAT, variants=UNARY)
def ldexp(m: Math, x: Element, exponent: Element) -> Element:
    if x.dtype.kind == "c":
        return x * m.exp2(exponent)
    # In two steps, because the power may overflow where the product does not.
    half = m.trunc(m.minimum(m.maximum(exponent, -250), 250) / 2)
    return x * m.exp2(half) * m.exp2(exponent - half)


@pointwise(
    "aten::nextafter(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.FLOAT_ONLY | Promotion.NO_WIDENING,
    variants=UNARY,
)
def nextafter(m: Math, x: Element, toward: Element) -> Element:
    return m.nextafter(x, toward)
