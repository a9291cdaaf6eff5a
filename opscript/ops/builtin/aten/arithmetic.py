"""Pointwise arithmetic, signs and rounding."""

import numpy as np

from opscript.ops.core.declare import BINARY, OUT, UNARY, composite, pointwise
from opscript.ops.core.layouts import like
from opscript.ops.core.math import Math
from opscript.ops.core.operands import Element, Operand, Scalar, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.pointwise import Promotion
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types import dtypes
from opscript.types.dtypes import BOOL, DType, category, is_inexact


def _check_alpha(x: DType, y: DType, alpha: DType) -> None:
    room = max(category(x), category(y), dtypes.Category.INTEGER)
    require(category(alpha) <= room, "alpha must not be a {} number here", category(alpha).name.lower())


def _check_subtraction(x: DType, y: DType, alpha: DType) -> None:
    require(BOOL not in (x, y), "bools cannot be subtracted: use `~` to invert a mask, or `^` to compare two")
    _check_alpha(x, y, alpha)


@pointwise(
    "aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    variants=BINARY,
    check=_check_alpha,
    traits=Trait.SAME_BITS,
)
def add(m: Math, x: Element, y: Element, alpha: Element) -> Element:
    return x + y if m.known(alpha, 1) else x + y * alpha


@pointwise(
    "aten::sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    variants=BINARY,
    aliases=["subtract"],
    check=_check_subtraction,
    traits=Trait.SAME_BITS,
)
def sub(m: Math, x: Element, y: Element, alpha: Element) -> Element:
    return x - y if m.known(alpha, 1) else x - y * alpha


@pointwise(
    "aten::rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
    variants=["scalar"],
    check=_check_subtraction,
    traits=Trait.SAME_BITS,
    layout=like(1, 0),
)
def rsub(m: Math, x: Element, y: Element, alpha: Element) -> Element:
    return sub(m, y, x, alpha)


@pointwise(
    "aten::mul.Tensor(Tensor self, Tensor other) -> Tensor",
    variants=BINARY,
    aliases=["multiply"],
    traits=Trait.SAME_BITS,
)
def mul(m: Math, x: Element, y: Element) -> Element:
    return x * y


@pointwise(
    "aten::div.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.TO_FLOAT,
    variants=BINARY,
    aliases=["divide", "true_divide"],
    traits=Trait.SAME_BITS,
)
def div(m: Math, x: Element, y: Element) -> Element:
    return x / y


def _divisor(m: Math, x: Element, y: Element) -> Element:
    divides_nothing = isinstance(x, np.ndarray) and x.size == 0  # only NumPy runs a formula on no elements
    if is_inexact(y.dtype) or divides_nothing:
        return y
    return m.checked(y, y != 0, "ZeroDivisionError: integer division by zero")


@pointwise(
    "aten::floor_divide(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.REAL_ONLY,
    variants=BINARY,
    traits=Trait.SAME_BITS,
)
def floor_divide(m: Math, x: Element, y: Element) -> Element:
    return m.floor_divide(x, _divisor(m, x, y))


@pointwise(
    "aten::_trunc_divide(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.REAL_ONLY | Promotion.NO_WIDENING,
    variants=["scalar"],
)
def trunc_divide(m: Math, x: Element, y: Element) -> Element:
    if is_inexact(x.dtype):
        return m.trunc(x / y)
    y = _divisor(m, x, y)
    return m.floor_divide(x - m.fmod(x, y), y)


@composite(
    "aten::div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor",
    "aten::div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor",
    "aten::div.Scalar_Tensor_mode(Scalar self, Tensor other, *, str? rounding_mode) -> Tensor",
    "aten::div.Scalar_Scalar_mode(Scalar self, Scalar other, *, str? rounding_mode) -> Tensor",
    variants=UNARY,
    aliases=["divide"],
    traits=Trait.SAME_BITS,
)
def div_rounding(x: Operand, y: Operand, mode: str | None) -> Tensor:
    require(mode in (None, "trunc", "floor"), "rounding_mode must be None, 'trunc' or 'floor', not {!r}", mode)
    return (aten.div if mode is None else aten.floor_divide if mode == "floor" else aten._trunc_divide)(x, y)


def _declare_on_numbers(name: str, *aliases: str) -> None:
    @composite(
        f"aten::{name}.Scalar_Scalar(Scalar self, Scalar other) -> Tensor", aliases=aliases, traits=Trait.SAME_BITS
    )
    def on_numbers(x: Scalar, y: Scalar) -> Tensor:
        return aten[name](aten.full([], x), y)


for _names in ("add", "sub subtract", "mul multiply", "div divide true_divide", "floor_divide", "_trunc_divide"):
    _declare_on_numbers(*_names.split())


@pointwise(
    "aten::remainder.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.REAL_ONLY,
    variants=BINARY,
    traits=Trait.SAME_BITS,
)
def remainder(m: Math, x: Element, y: Element) -> Element:
    rest = m.remainder(x, _divisor(m, x, y))
    return m.where(rest == 0, x * 0, rest) if is_inexact(x.dtype) else rest  # unlike Python's, a zero has the sign of x


@pointwise("aten::fmod.Tensor(Tensor self, Tensor other) -> Tensor", promotion=Promotion.REAL_ONLY, variants=BINARY)
def fmod(m: Math, x: Element, y: Element) -> Element:
    return m.fmod(x, _divisor(m, x, y))


@pointwise(
    "aten::pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor",
    "aten::pow.Scalar(Scalar self, Tensor exponent) -> Tensor",
    variants=UNARY,
)
def power(m: Math, x: Element, y: Element) -> Element:
    if x.dtype == BOOL:
        return x | ~y
    if x.dtype.kind != "i":
        return m.power(x, y)
    # Only 1 and -1 survive a negative exponent, and for them its parity is all that counts.
    return m.where((y >= 0) | (m.abs(x) == 1), m.power(x, m.where(y < 0, y & 1, y)), 0)


@pointwise(
    "aten::pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor", promotion=Promotion.EXPONENT, variants=UNARY
)
def power_by_number(m: Math, x: Element, y: Element) -> Element:
    if m.known(y, 1):
        return x
    if m.known(y, 2):
        return x * x
    if m.known(y, 3):
        return x * x * x
    if x.dtype.kind == "i":
        return m.power(x, m.checked(y, y >= 0, "integers cannot be raised to a negative integer power"))
    if m.known(y, 0.5):
        return m.sqrt(x)
    if m.known(y, -0.5):
        return 1 / m.sqrt(x)
    if m.known(y, -1):
        return 1 / x
    return 1 / (x * x) if m.known(y, -2) else power(m, x, y)


@pointwise("aten::square(Tensor self) -> Tensor", promotion=Promotion.TO_NUMBER, variants=UNARY, traits=Trait.SAME_BITS)
def square(m: Math, x: Element) -> Element:
    return x * x


@pointwise("aten::sqrt(Tensor self) -> Tensor", promotion=Promotion.TO_FLOAT, variants=UNARY, traits=Trait.SAME_BITS)
def sqrt(m: Math, x: Element) -> Element:
    return m.sqrt(x)


@pointwise("aten::rsqrt(Tensor self) -> Tensor", promotion=Promotion.TO_FLOAT, variants=UNARY, traits=Trait.SAME_BITS)
def rsqrt(m: Math, x: Element) -> Element:
    return 1 / m.sqrt(x)


@pointwise(
    "aten::reciprocal(Tensor self) -> Tensor", promotion=Promotion.TO_FLOAT, variants=UNARY, traits=Trait.SAME_BITS
)
def reciprocal(m: Math, x: Element) -> Element:
    return 1 / x


@pointwise(
    "aten::addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
    variants=UNARY,
    traits=Trait.SAME_BITS,
)
def addcmul(m: Math, x: Element, y: Element, z: Element, value: Element) -> Element:
    return x + (y if m.known(value, 1) else value * y) * z


def _check_addcdiv(x: DType, y: DType, z: DType, value: DType) -> None:
    require(is_inexact(y) or is_inexact(z), "addcdiv does not divide integers: use div with a rounding_mode")


@pointwise(
    "aten::addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
    variants=UNARY,
    check=_check_addcdiv,
    traits=Trait.SAME_BITS,
)
def addcdiv(m: Math, x: Element, y: Element, z: Element, value: Element) -> Element:
    return x + (y if m.known(value, 1) else value * y) / z


def _check_lerp(x: DType, end: DType, weight: DType) -> None:
    require(x == end, "lerp needs both ends to have one dtype, not {} and {}", x, end)


@pointwise(
    "aten::lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor",
    "aten::lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor",
    promotion=Promotion.INEXACT_ONLY,
    variants=UNARY,
    parameters=["weight"],
    check=_check_lerp,
    traits=Trait.SAME_BITS,
)
def lerp(m: Math, x: Element, end: Element, weight: Element) -> Element:
    near_start = m.abs(weight) < 0.5  # going from the nearer end makes both ends exact
    return m.where(near_start, x, end) + m.where(near_start, weight, weight - 1) * (end - x)


@pointwise(
    "aten::gcd(Tensor self, Tensor other) -> Tensor", promotion=Promotion.REAL_ONLY | Promotion.NO_FLOAT, variants=UNARY
)
def gcd(m: Math, x: Element, y: Element) -> Element:
    return m.gcd(x, y)


@pointwise(
    "aten::lcm(Tensor self, Tensor other) -> Tensor", promotion=Promotion.REAL_ONLY | Promotion.NO_FLOAT, variants=UNARY
)
def lcm(m: Math, x: Element, y: Element) -> Element:
    return m.lcm(x, y) if x.dtype.itemsize < 4 else m.abs(m.lcm(x, y))  # C computes narrow ones as ints, then wraps


@pointwise(
    "aten::neg(Tensor self) -> Tensor",
    promotion=Promotion.NO_BOOL,
    variants=UNARY,
    aliases=["negative"],
    traits=Trait.SAME_BITS,
)
def neg(m: Math, x: Element) -> Element:
    return -x


@composite("aten::positive(Tensor(a) self) -> Tensor(a)")
def positive(x: Tensor) -> Tensor:
    require(x.dtype != BOOL, "unary `+` does not support tensors of dtype bool")
    return x


@pointwise(
    "aten::abs(Tensor self) -> Tensor",
    promotion=Promotion.TO_REAL | Promotion.NO_BOOL,
    variants=UNARY,
    aliases=["absolute"],
    traits=Trait.SAME_BITS,
)
def abs_(m: Math, x: Element) -> Element:
    return m.abs(x)


@pointwise("aten::sign(Tensor self) -> Tensor", promotion=Promotion.NO_COMPLEX, variants=UNARY, traits=Trait.SAME_BITS)
def sign(m: Math, x: Element) -> Element:
    return x if x.dtype == BOOL else m.cast(x > 0, x.dtype) - m.cast(x < 0, x.dtype)


@pointwise("aten::sgn(Tensor self) -> Tensor", variants=UNARY)
def sgn(m: Math, x: Element) -> Element:
    return m.where(x == 0, 0, x / m.abs(x)) if x.dtype.kind == "c" else sign(m, x)


@pointwise("aten::signbit(Tensor self) -> Tensor", promotion=Promotion.TO_BOOL | Promotion.NO_COMPLEX, variants=OUT)
def signbit(m: Math, x: Element) -> Element:
    return m.signbit(x) if is_inexact(x.dtype) else x < m.constant(0, x.dtype)


@pointwise(
    "aten::copysign.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.TO_REAL_FLOAT,
    variants=BINARY,
)
def copysign(m: Math, x: Element, y: Element) -> Element:
    return m.copysign(x, y)


@pointwise("aten::floor(Tensor self) -> Tensor", promotion=Promotion.REAL_ONLY, variants=UNARY, traits=Trait.SAME_BITS)
def floor(m: Math, x: Element) -> Element:
    return m.floor(x) if is_inexact(x.dtype) else x


@pointwise("aten::ceil(Tensor self) -> Tensor", promotion=Promotion.REAL_ONLY, variants=UNARY, traits=Trait.SAME_BITS)
def ceil(m: Math, x: Element) -> Element:
    return m.ceil(x) if is_inexact(x.dtype) else x


@pointwise(
    "aten::trunc(Tensor self) -> Tensor",
    promotion=Promotion.REAL_ONLY,
    variants=UNARY,
    aliases=["fix"],
    traits=Trait.SAME_BITS,
)
def trunc(m: Math, x: Element) -> Element:
    return m.trunc(x) if is_inexact(x.dtype) else x


@pointwise(
    "aten::round(Tensor self) -> Tensor",
    "aten::round.decimals(Tensor self, *, int decimals) -> Tensor",
    "aten::special_round(Tensor self, *, int decimals=0) -> Tensor",
    promotion=Promotion.REAL_ONLY,
    variants=UNARY,
)
def round_(m: Math, x: Element, decimals: int = 0) -> Element:
    if not is_inexact(x.dtype):
        require(decimals == 0, "integers cannot be rounded to decimals", error=NotImplementedError)
        return x
    if decimals == 0:
        return m.rint(x)
    scale = 10.0 ** min(abs(decimals), 308)
    return m.rint(x * scale) / scale if decimals > 0 else m.rint(x / scale) * scale


@pointwise("aten::frac(Tensor self) -> Tensor", promotion=Promotion.FLOAT_ONLY, variants=UNARY, traits=Trait.SAME_BITS)
def frac(m: Math, x: Element) -> Element:
    return x - m.trunc(x)
