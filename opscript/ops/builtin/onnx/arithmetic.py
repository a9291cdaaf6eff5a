"""Pointwise arithmetic, comparisons, logic and casts."""

import functools
from collections.abc import Callable

import numpy as np

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import item
from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import kernel
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import meta, proved, require
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType

_NAMED_AS_IN_ATEN = (
    *("Abs", "Neg", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "IsNaN"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "Sigmoid", "Mish", "HardSwish"),
)
_UNARY = {
    **{name: name.lower() for name in _NAMED_AS_IN_ATEN},
    "Not": "logical_not",
    "BitwiseNot": "bitwise_not",
}
_BINARY = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_FOLDS = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def same_dtype(*tensors: Tensor) -> tuple[Tensor, ...]:
    """ONNX never promotes, where ATen would."""
    for other in tensors[1:]:
        message = "expected tensors of one dtype, not {} and {}"
        require(other.dtype == tensors[0].dtype, message, tensors[0].dtype, other.dtype)
    return tensors


def _forward(target: str) -> Callable[..., Tensor]:
    return lambda *operands: aten[target](*same_dtype(*operands))


def _fold(target: str) -> Callable[[list[Tensor]], Tensor]:
    return lambda inputs: functools.reduce(aten[target], same_dtype(*inputs))


for _name, _target in _UNARY.items():
    onnx_op(f"{_name}(Tensor X) -> Tensor")(_forward(_target))
for _name, _target in _BINARY.items():
    onnx_op(f"{_name}(Tensor A, Tensor B) -> Tensor")(_forward(_target))
for _name, _target in _FOLDS.items():
    onnx_op(f"{_name}(Tensor[] inputs) -> Tensor")(_fold(_target))


@onnx_op("Mean(Tensor[] inputs) -> Tensor")
def mean(inputs: list[Tensor]) -> Tensor:
    return aten.div(functools.reduce(aten.add, same_dtype(*inputs)), len(inputs))


@onnx_op("Div(Tensor A, Tensor B) -> Tensor")
def divide(a: Tensor, b: Tensor) -> Tensor:
    same_dtype(a, b)
    return aten.div(a, b) if dtypes.is_inexact(a.dtype) else aten.div(a, b, rounding_mode="trunc")


@onnx_op("Mod(Tensor A, Tensor B, *, bool fmod=False) -> Tensor")
def modulo(a: Tensor, b: Tensor, fmod: bool) -> Tensor:
    return (aten.fmod if fmod else aten.remainder)(*same_dtype(a, b))


@onnx_op("Pow(Tensor X, Tensor Y) -> Tensor")
def power(x: Tensor, y: Tensor) -> Tensor:
    if dtypes.is_floating(x.dtype) and proved(y.size == 1) and y.ndim <= x.ndim:
        return aten.pow(x, item(y))  # a number, so that a square becomes a product
    if x.dtype == y.dtype:
        return aten.pow(x, y)
    integers = not dtypes.is_floating(x.dtype) and not dtypes.is_floating(y.dtype)
    wide = dtypes.INT64 if integers else dtypes.FLOAT64
    return cast(aten.pow(cast(x, wide), cast(y, wide)), x.dtype)


@onnx_op("Sign(Tensor X) -> Tensor")
def sign(x: Tensor) -> Tensor:
    return aten.where(aten.isnan(x), x, aten.sign(x)) if dtypes.is_floating(x.dtype) else aten.sign(x)


@onnx_op("Erf(Tensor input) -> Tensor")
def erf(x: Tensor) -> Tensor:
    return cast(aten.erf(x), x.dtype)


@onnx_op("BitShift(Tensor X, Tensor Y, *, str direction) -> Tensor", direction=("LEFT", "RIGHT"))
def bit_shift(x: Tensor, y: Tensor, direction: str) -> Tensor:
    return (aten.bitwise_left_shift if direction == "LEFT" else aten.bitwise_right_shift)(*same_dtype(x, y))


@onnx_op("IsInf(Tensor X, *, bool detect_negative=True, bool detect_positive=True) -> Tensor")
def is_infinite(x: Tensor, negative: bool, positive: bool) -> Tensor:
    if negative == positive:
        return aten.isinf(x) if positive else aten.full(x.shape, False, dtype=dtypes.BOOL)
    return aten.eq(x, np.inf if positive else -np.inf)


@onnx_op("Where(Tensor condition, Tensor X, Tensor Y) -> Tensor")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return aten.where(condition, *same_dtype(x, y))


@onnx_op("Clip(Tensor input, Tensor? min=None, Tensor? max=None) -> Tensor")
def clip(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    for bound, exceeds in ((low, aten.lt), (high, aten.gt)):  # so a bound that is NaN bounds nothing
        if bound is not None:
            bound = aten.reshape(bound, [])
            x = aten.where(exceeds(*same_dtype(x, bound)), bound, x)
    return x


@onnx_op("Clip.until10(Tensor input, *, float? min=None, float? max=None) -> Tensor")
def clip_by_attributes(x: Tensor, low: float | None, high: float | None) -> Tensor:
    largest = float(np.finfo(np.float32).max)
    return aten.clamp(x, -largest if low is None else low, largest if high is None else high)


# `saturate` and `round_mode` concern only the 8-bit floats, which are refused as dtypes.
@onnx_op('Cast(Tensor input, *, ScalarType to, bool saturate=True, str round_mode="up") -> Tensor')
def cast_to(x: Tensor, to: DType, *_: object) -> Tensor:
    return cast(x, to)


@onnx_op('CastLike(Tensor input, Tensor target_type, *, bool saturate=True, str round_mode="up") -> Tensor')
def cast_like(x: Tensor, target: Tensor, *_: object) -> Tensor:
    return cast(x, target.dtype)


def _bit_cast_shape(x: Tensor, to: DType) -> TensorType:
    require(x.dtype.itemsize == to.itemsize, "BitCast cannot turn {} into {}", x.dtype, to)
    return meta(to, x.shape)


@kernel("onnx::BitCast(Tensor input, *, ScalarType to) -> Tensor", shape=_bit_cast_shape)
def bit_cast(x: Array, to: DType) -> Array:
    _bit_cast_shape(x, to)
    return x.view(np.uint8) != 0 if to == dtypes.BOOL else x.view(to).copy()
