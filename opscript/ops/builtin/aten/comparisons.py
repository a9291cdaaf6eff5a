"""Pointwise comparisons, tests, and the operators that choose between values."""

import numpy as np

from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import BINARY, OUT, UNARY, composite, pointwise
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.math import Math
from opscript.ops.core.operands import Element, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.pointwise import Promotion
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import limits
from opscript.ops.core.staged import require
from opscript.types import dtypes
from opscript.types.dtypes import BOOL, DType, is_inexact

ORDERING = Promotion.TO_BOOL | Promotion.NO_COMPLEX
BOUNDING = Promotion.NO_OVERFLOW | Promotion.NO_COMPLEX


@pointwise(
    "aten::eq.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.TO_BOOL,
    variants=BINARY,
    traits=Trait.SAME_BITS,
)
def eq(m: Math, x: Element, y: Element) -> Element:
    return x == y


@pointwise(
    "aten::ne.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.TO_BOOL,
    variants=BINARY,
    aliases=["not_equal"],
    traits=Trait.SAME_BITS,
)
def ne(m: Math, x: Element, y: Element) -> Element:
    return x != y


@pointwise(
    "aten::lt.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=ORDERING,
    variants=BINARY,
    aliases=["less"],
    traits=Trait.SAME_BITS,
)
def lt(m: Math, x: Element, y: Element) -> Element:
    return x < y


@pointwise(
    "aten::le.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=ORDERING,
    variants=BINARY,
    aliases=["less_equal"],
    traits=Trait.SAME_BITS,
)
def le(m: Math, x: Element, y: Element) -> Element:
    return x <= y


@pointwise(
    "aten::gt.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=ORDERING,
    variants=BINARY,
    aliases=["greater"],
    traits=Trait.SAME_BITS,
)
def gt(m: Math, x: Element, y: Element) -> Element:
    return x > y


@pointwise(
    "aten::ge.Tensor(Tensor self, Tensor other) -> Tensor",
    promotion=ORDERING,
    variants=BINARY,
    aliases=["greater_equal"],
    traits=Trait.SAME_BITS,
)
def ge(m: Math, x: Element, y: Element) -> Element:
    return x >= y


@pointwise("aten::isnan(Tensor self) -> Tensor", promotion=Promotion.TO_BOOL, traits=Trait.SAME_BITS)
def isnan(m: Math, x: Element) -> Element:
    return x != x


@pointwise("aten::isinf(Tensor self) -> Tensor", promotion=Promotion.TO_BOOL, traits=Trait.SAME_BITS)
def isinf(m: Math, x: Element) -> Element:
    return m.isinf(x) if is_inexact(x.dtype) else x != x


@pointwise("aten::isfinite(Tensor self) -> Tensor", promotion=Promotion.TO_BOOL, traits=Trait.SAME_BITS)
def isfinite(m: Math, x: Element) -> Element:
    return m.isfinite(x) if is_inexact(x.dtype) else x == x


@pointwise("aten::isposinf(Tensor self) -> Tensor", promotion=ORDERING | Promotion.TO_FLOAT, variants=OUT)
def isposinf(m: Math, x: Element) -> Element:
    return x == np.inf


@pointwise("aten::isneginf(Tensor self) -> Tensor", promotion=ORDERING | Promotion.TO_FLOAT, variants=OUT)
def isneginf(m: Math, x: Element) -> Element:
    return x == -np.inf


@composite(
    "aten::isclose(Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, bool equal_nan=False) -> Tensor",
    traits=Trait.SAME_BITS,
)
def isclose(x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    require(x.dtype == y.dtype, "isclose needs tensors of one dtype, not {} and {}", x.dtype, y.dtype)
    require((rtol >= 0) & (atol >= 0), "rtol and atol must not be negative")
    close = aten.eq(x, y)
    if equal_nan:
        close = aten.bitwise_or(close, aten.bitwise_and(aten.isnan(x), aten.isnan(y)))
    if not is_inexact(x.dtype) and rtol == 0 and atol == 0:
        return close
    x, y = (cast(each, dtypes.to_inexact(each.dtype)) for each in (x, y))
    error, allowed = aten.abs(aten.sub(x, y)), aten.add(aten.abs(aten.mul(y, rtol)), atol)
    return aten.bitwise_or(close, aten.bitwise_and(aten.isfinite(error), aten.le(error, allowed)))


@pointwise(
    "aten::maximum(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.NO_COMPLEX,
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def maximum(m: Math, x: Element, y: Element) -> Element:
    return x | y if x.dtype == BOOL else m.maximum(y, x)


@pointwise(
    "aten::minimum(Tensor self, Tensor other) -> Tensor",
    promotion=Promotion.NO_COMPLEX,
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def minimum(m: Math, x: Element, y: Element) -> Element:
    return x & y if x.dtype == BOOL else m.minimum(y, x)


@pointwise("aten::fmax(Tensor self, Tensor other) -> Tensor", promotion=Promotion.NO_COMPLEX, variants=OUT)
def fmax(m: Math, x: Element, y: Element) -> Element:
    return m.where((x >= y) | (y != y), x, y)


@pointwise("aten::fmin(Tensor self, Tensor other) -> Tensor", promotion=Promotion.NO_COMPLEX, variants=OUT)
def fmin(m: Math, x: Element, y: Element) -> Element:
    return m.where((x <= y) | (y != y), x, y)


def _check_bounds(x: DType, low: DType | None, high: DType | None) -> None:
    require(low is not None or high is not None, "clamp needs at least one of 'min' and 'max'")


@pointwise(
    "aten::clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor",
    "aten::clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor",
    "aten::clamp.Scalar_Tensor(Tensor self, Scalar min, Tensor max) -> Tensor",
    "aten::clamp.Tensor_Scalar(Tensor self, Tensor min, Scalar max) -> Tensor",
    promotion=BOUNDING,
    variants=UNARY,
    aliases=["clip"],
    check=_check_bounds,
    traits=Trait.SAME_BITS,
)
def clamp(m: Math, x: Element, low: Element | None, high: Element | None) -> Element:
    x = x if low is None else maximum(m, x, low)
    return x if high is None else minimum(m, x, high)


pointwise(
    "aten::clamp_min(Tensor self, Scalar min) -> Tensor",
    "aten::clamp_min.Tensor(Tensor self, Tensor min) -> Tensor",
    promotion=BOUNDING,
    variants=UNARY,
    traits=Trait.SAME_BITS,
)(maximum)
pointwise(
    "aten::clamp_max(Tensor self, Scalar max) -> Tensor",
    "aten::clamp_max.Tensor(Tensor self, Tensor max) -> Tensor",
    promotion=BOUNDING,
    variants=UNARY,
    traits=Trait.SAME_BITS,
)(minimum)


@pointwise(
    "aten::where.self(Tensor condition, Tensor self, Tensor other) -> Tensor",
    "aten::where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor",
    "aten::where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor",
    "aten::where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor",
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def where(m: Math, condition: Element, x: Element, y: Element) -> Element:
    return m.where(condition if condition.dtype == BOOL else condition != 0, x, y)


@composite("aten::where(Tensor condition) -> Tensor[]", traits=Trait.SAME_BITS)
def where_true(condition: Tensor) -> list[Tensor]:
    return aten.nonzero_numpy(condition)


@pointwise(
    "aten::masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor",
    "aten::masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor",
    promotion=Promotion.NO_OVERFLOW,
    variants=["inplace"],
    parameters=["value"],
    traits=Trait.SAME_BITS,
    layout=CONTIGUOUS,
)
def masked_fill(m: Math, x: Element, mask: Element, value: Element) -> Element:
    return m.where(mask, value, x)


def _check_heaviside(x: DType, values: DType) -> None:
    require(x == values, "heaviside needs tensors of one dtype, not {} and {}", x, values)


@pointwise(
    "aten::heaviside(Tensor self, Tensor values) -> Tensor",
    promotion=Promotion.NO_COMPLEX,
    variants=UNARY,
    check=_check_heaviside,
)
def heaviside(m: Math, x: Element, at_zero: Element) -> Element:
    zero = m.constant(0, x.dtype)
    return m.where(x == zero, at_zero, m.cast(x > zero, x.dtype))


@pointwise(
    "aten::_replace_nonfinite(Tensor self, float nan, float posinf, float neginf) -> Tensor",
    promotion=Promotion.FLOAT_ONLY,
)
def replace_nonfinite(m: Math, x: Element, nan: Element, posinf: Element, neginf: Element) -> Element:
    return m.where(x != x, nan, m.where(x == np.inf, posinf, m.where(x == -np.inf, neginf, x)))


@composite(
    "aten::nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) -> Tensor",
    variants=UNARY,
    traits=Trait.SAME_BITS,
)
def nan_to_num(x: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Tensor:
    if not is_inexact(x.dtype):
        return aten.clone(x)
    if x.dtype.kind == "c":
        return aten.complex(*(nan_to_num(part(x), nan, posinf, neginf) for part in (aten.real, aten.imag)))
    largest = float(limits(x.dtype).max)
    given, defaults = (nan, posinf, neginf), (0.0, largest, -largest)
    return aten._replace_nonfinite(x, *(default if each is None else each for each, default in zip(given, defaults)))
