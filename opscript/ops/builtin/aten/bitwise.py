"""Pointwise logical and bitwise operators."""

from opscript.ops.core.declare import BINARY, UNARY, pointwise
from opscript.ops.core.math import Math
from opscript.ops.core.operands import Element
from opscript.ops.core.operator import Trait
from opscript.ops.core.pointwise import Promotion
from opscript.types.dtypes import BOOL

SHIFT = Promotion.INTEGER_ONLY | Promotion.NO_BOOL


def _truth(x: Element) -> Element:
    return x if x.dtype == BOOL else x != 0


@pointwise(
    "aten::logical_not(Tensor self) -> Tensor", promotion=Promotion.TO_BOOL, variants=UNARY, traits=Trait.SAME_BITS
)
def logical_not(m: Math, x: Element) -> Element:
    return ~x if x.dtype == BOOL else x == 0


@pointwise(
    "aten::logical_and(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.TO_BOOL,
    variants=UNARY,
    traits=Trait.SAME_BITS,
)
def logical_and(m: Math, x: Element, y: Element) -> Element:
    return _truth(x) & _truth(y)


@pointwise(
    "aten::logical_or(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.TO_BOOL,
    variants=UNARY,
    traits=Trait.SAME_BITS,
)
def logical_or(m: Math, x: Element, y: Element) -> Element:
    return _truth(x) | _truth(y)


@pointwise(
    "aten::logical_xor(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.TO_BOOL,
    variants=UNARY,
    traits=Trait.SAME_BITS,
)
def logical_xor(m: Math, x: Element, y: Element) -> Element:
    return _truth(x) ^ _truth(y)


@pointwise(
    "aten::bitwise_not(Tensor self) -> Tensor", promotion=Promotion.INTEGER_ONLY, variants=UNARY, traits=Trait.SAME_BITS
)
def bitwise_not(m: Math, x: Element) -> Element:
    return ~x


@pointwise(
    "aten::bitwise_and.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.INTEGER_ONLY,
    variants=BINARY,
    aliases=["__and__"],
    traits=Trait.SAME_BITS,
)
def bitwise_and(m: Math, x: Element, y: Element) -> Element:
    return x & y


@pointwise(
    "aten::bitwise_or.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.INTEGER_ONLY,
    variants=BINARY,
    aliases=["__or__"],
    traits=Trait.SAME_BITS,
)
def bitwise_or(m: Math, x: Element, y: Element) -> Element:
    return x | y


@pointwise(
    "aten::bitwise_xor.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.INTEGER_ONLY,
    variants=BINARY,
    aliases=["__xor__"],
    traits=Trait.SAME_BITS,
)
def bitwise_xor(m: Math, x: Element, y: Element) -> Element:
    return x ^ y


@pointwise(
    "aten::bitwise_left_shift.Tensor(Tensor self, Tensor other) -> Tensor",
    "aten::bitwise_left_shift.Tensor_Scalar(Tensor self, Scalar other) -> Tensor",
    "aten::bitwise_left_shift.Scalar_Tensor(Scalar self, Tensor other) -> Tensor",
    "aten::__lshift__.Tensor(Tensor self, Tensor other) -> Tensor",
    "aten::__lshift__.Scalar(Tensor self, Scalar other) -> Tensor",
    promotion=SHIFT,
    variants=UNARY,
)
def left_shift(m: Math, x: Element, y: Element) -> Element:
    return m.left_shift(x, y)


@pointwise(
    "aten::bitwise_right_shift.Tensor(Tensor self, Tensor other) -> Tensor",
    "aten::bitwise_right_shift.Tensor_Scalar(Tensor self, Scalar other) -> Tensor",
    "aten::bitwise_right_shift.Scalar_Tensor(Scalar self, Tensor other) -> Tensor",
    "aten::__rshift__.Tensor(Tensor self, Tensor other) -> Tensor",
    "aten::__rshift__.Scalar(Tensor self, Scalar other) -> Tensor",
    promotion=SHIFT,
    variants=UNARY,
)
def right_shift(m: Math, x: Element, y: Element) -> Element:
    return m.right_shift(x, y)
