"""Activation functions."""

import math

from opscript.ops.core.checks import require_dtype
from opscript.ops.core.declare import OUT, UNARY, composite, pointwise
from opscript.ops.core.math import Math
from opscript.ops.core.operands import Element, Pair, Tensor, Term
from opscript.ops.core.operator import Trait
from opscript.ops.core.pointwise import Promotion
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import require, tensor_type
from opscript.types.dtypes import DType, is_inexact

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@pointwise("aten::relu(Tensor self) -> Tensor", promotion=Promotion.REAL_ONLY, variants=UNARY, traits=Trait.SAME_BITS)
def relu(m: Math, x: Element) -> Element:
    return m.maximum(0, x)


def _between(m: Math, x: Element, low: Term, high: Term) -> Element:
    return m.minimum(high, m.maximum(low, x))


@composite(
    "aten::hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor",
    variants=UNARY,
    shape=lambda x, *_: tensor_type(x),
    traits=Trait.SAME_BITS,
)
def hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    require_dtype("hardtanh", x, "if")
    if not is_inexact(x.dtype):
        low, high = int(low), int(high)
        require(x.dtype.kind == "i" or min(low, high) >= 0, "an unsigned tensor cannot have negative limits")
    return aten.clamp(x, low, high)


@pointwise("aten::relu6(Tensor self) -> Tensor", promotion=Promotion.REAL_ONLY, variants=UNARY, traits=Trait.SAME_BITS)
def relu6(m: Math, x: Element) -> Element:
    return _between(m, x, 0, 6)


@pointwise(
    "aten::hardsigmoid(Tensor self) -> Tensor", promotion=Promotion.FLOAT_ONLY, variants=UNARY, traits=Trait.SAME_BITS
)
def hardsigmoid(m: Math, x: Element) -> Element:
    return relu6(m, x + 3) / 6


@pointwise(
    "aten::hardswish(Tensor self) -> Tensor", promotion=Promotion.FLOAT_ONLY, variants=UNARY, traits=Trait.SAME_BITS
)
def hardswish(m: Math, x: Element) -> Element:
    return x * relu6(m, x + 3) / 6


@pointwise(
    "aten::leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor",
    promotion=Promotion.FLOAT_ONLY,
    variants=UNARY,
    traits=Trait.SAME_BITS,
)
def leaky_relu(m: Math, x: Element, slope: Element) -> Element:
    return m.where(x > 0, x, x * slope)


def _check_prelu(x: DType, weight: DType) -> None:
    require(x == weight, "prelu needs a weight of the input's dtype {}, not {}", x, weight)


pointwise(
    "aten::_prelu_kernel(Tensor self, Tensor weight) -> Tensor", promotion=Promotion.FLOAT_ONLY, check=_check_prelu
)(leaky_relu)


@composite("aten::prelu(Tensor self, Tensor weight) -> Tensor", traits=Trait.SAME_BITS)
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    require(weight.ndim <= 1, "prelu needs a weight of rank 0 or 1, not {}", weight.ndim)
    channels = x.shape[1] if x.ndim > 1 else 1
    fits = (weight.size == 1) | (weight.size == channels)
    require(fits, "prelu has {} weights for {} channels", weight.size, channels)
    return aten._prelu_kernel(x, aten.reshape(weight, [weight.size, *[1] * (x.ndim - 2)] if x.ndim > 1 else []))


@pointwise(
    "aten::threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor",
    promotion=Promotion.REAL_ONLY | Promotion.NO_WIDENING | Promotion.NO_OVERFLOW,
    variants=UNARY,
    parameters=["threshold", "value"],
    traits=Trait.SAME_BITS,
)
def threshold(m: Math, x: Element, limit: Element, value: Element) -> Element:
    return m.where(x <= limit, value, x)


def _times(m: Math, x: Element, factor: Element) -> Element:
    return x if m.known(factor, 1) else x * factor


@pointwise(
    "aten::elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor",
    promotion=Promotion.FLOAT_ONLY,
    variants=UNARY,
    traits=Trait.MULTI_PASS,
)
def elu(m: Math, x: Element, alpha: Element, scale: Element, input_scale: Element) -> Element:
    return _times(m, m.where(x > 0, x, _times(m, m.expm1(_times(m, x, input_scale)), alpha)), scale)


@pointwise("aten::selu(Tensor self) -> Tensor", promotion=Promotion.FLOAT_ONLY, variants=UNARY, traits=Trait.MULTI_PASS)
def selu(m: Math, x: Element) -> Element:
    return m.where(x > 0, x, m.expm1(x) * SELU_ALPHA) * SELU_SCALE


@composite("aten::celu(Tensor self, Scalar alpha=1.0) -> Tensor", variants=UNARY, traits=Trait.MULTI_PASS)
def celu(x: Tensor, alpha: float) -> Tensor:
    require(alpha != 0, "ZeroDivisionError: celu's alpha must not be 0")
    return aten.elu(x, alpha, 1, 1 / alpha)


@pointwise(
    'aten::gelu(Tensor self, *, str approximate="none") -> Tensor',
    promotion=Promotion.FLOAT_ONLY,
    variants=UNARY,
    traits=Trait.MULTI_PASS,
)
def gelu(m: Math, x: Element, approximate: str) -> Element:
    if approximate == "tanh":
        return 0.5 * x * (1 + m.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    require(approximate == "none", "gelu's approximate must be 'none' or 'tanh', not {!r}", approximate)
    return 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))


@pointwise(
    "aten::silu(Tensor self) -> Tensor", promotion=Promotion.INEXACT_ONLY, variants=UNARY, traits=Trait.MULTI_PASS
)
def silu(m: Math, x: Element) -> Element:
    return x / (1 + m.exp(-x))


@pointwise("aten::mish(Tensor self) -> Tensor", promotion=Promotion.FLOAT_ONLY, variants=UNARY, traits=Trait.MULTI_PASS)
def mish(m: Math, x: Element) -> Element:
    return x * m.tanh(m.log1p(m.exp(x)))


@pointwise(
    "aten::softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor",
    promotion=Promotion.FLOAT_ONLY,
    variants=OUT,
    traits=Trait.MULTI_PASS,
)
def softplus(m: Math, x: Element, beta: Element, threshold: Element) -> Element:
    scaled = _times(m, x, beta)
    smooth = m.log1p(m.exp(scaled))
    return m.where(scaled > threshold, x, smooth if m.known(beta, 1) else smooth / beta)


@pointwise(
    "aten::log_sigmoid(Tensor self) -> Tensor", promotion=Promotion.FLOAT_ONLY, variants=OUT, traits=Trait.MULTI_PASS
)
def log_sigmoid(m: Math, x: Element) -> Element:
    return m.minimum(0, x) - m.log1p(m.exp(-m.abs(x)))


@composite("aten::log_sigmoid_forward(Tensor self) -> (Tensor output, Tensor buffer)", traits=Trait.MULTI_PASS)
def log_sigmoid_forward(x: Tensor) -> Pair:
    return aten.log_sigmoid(x), aten.exp(aten.neg(aten.abs(x)))


@pointwise(
    "aten::hardshrink(Tensor self, Scalar lambd=0.5) -> Tensor",
    promotion=Promotion.FLOAT_ONLY | Promotion.NO_WIDENING,
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def hardshrink(m: Math, x: Element, width: Element) -> Element:
    return m.where(m.abs(x) <= width, 0, x)


@pointwise(
    "aten::softshrink(Tensor self, Scalar lambd=0.5) -> Tensor",
    promotion=Promotion.FLOAT_ONLY,
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def softshrink(m: Math, x: Element, width: Element) -> Element:
    width = m.checked(width, width >= 0, "softshrink's lambd must not be negative")
    return x - _between(m, x, -width, width)


@composite("aten::glu(Tensor self, int dim=-1) -> Tensor", variants=OUT, traits=Trait.MULTI_PASS)
def glu(x: Tensor, dim: int) -> Tensor:
    require(x.ndim > 0, "glu needs a tensor of rank 1 or more")
    dim = wrap_dim(dim, x.ndim)
    size = x.shape[dim]
    require(size % 2 == 0, "glu needs an even size along dimension {}, not {}", dim, size)
    halves = aten.view(x, [*x.shape[:dim], 2, size // 2, *x.shape[dim + 1 :]])
    return aten.mul(aten.select(halves, dim, 0), aten.sigmoid(aten.select(halves, dim, 1)))
