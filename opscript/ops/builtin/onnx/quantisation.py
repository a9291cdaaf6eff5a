"""Linear quantisation to integers of 8 bits and more."""

import functools
from typing import Any, TypeVar

from opscript.ops.builtin.onnx.convolution import CONVOLUTION, convolve
from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import along, extremes, positions, product
from opscript.ops.builtin.onnx.windows import AUTO_PADS
from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Tensor, Triple
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import proved, require
from opscript.types import dtypes
from opscript.types.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType

Parameter = TypeVar("Parameter", bound=Tensor | None)

# Floats multiply far faster than integers, and float32 sums this many products of two bytes exactly.
_EXACT_TERMS = 256
_MAX_PARTS = 64


def _spread(parameter: Parameter, x: Tensor, axis: int, block: int = 0) -> Parameter | Tensor:
    """A scale or a zero point, for the whole tensor, an axis or blocks along an axis, made to broadcast."""
    if parameter is None or parameter.ndim == 0:
        return parameter
    if block:
        blocks = aten.floor_divide(positions(x.shape[wrap_dim(axis, x.ndim)]), block)
        return aten.index_select(parameter, axis, blocks)
    return aten.reshape(parameter, []) if proved(parameter.size == 1) else along(parameter, axis, x.ndim)


def _centred(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return cast(x, dtype) if zero is None else aten.sub(cast(x, dtype), cast(zero, dtype))


def _to_integers(scaled: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    require(dtype.kind in "iu", "quantisation gives integers, not {}", dtype)
    rounded = cast(aten.round(scaled), FLOAT32 if dtype.itemsize < 4 else FLOAT64)
    shifted = rounded if zero is None else aten.add(rounded, cast(zero, rounded.dtype))
    return cast(aten.clamp(shifted, *extremes(dtype)), dtype)


@onnx_op(
    "QuantizeLinear(Tensor x, Tensor y_scale, Tensor? y_zero_point=None, *, int axis=1, int block_size=0, "
    "ScalarType? output_dtype=None, ScalarType? precision=None, bool saturate=True) -> Tensor"
)
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    axis: int,
    block: int,
    dtype: DType | None,
    precision: DType | None,
    _: bool,
) -> Tensor:
    dtype = zero.dtype if zero is not None else UINT8 if dtype is None else dtype
    precision = dtypes.to_inexact(scale.dtype) if precision is None else precision
    scaled = aten.div(cast(x, precision), cast(_spread(scale, x, axis, block), precision))
    return _to_integers(scaled, _spread(zero, x, axis, block), dtype)


@onnx_op(
    "DequantizeLinear(Tensor x, Tensor x_scale, Tensor? x_zero_point=None, *, int axis=1, int block_size=0, "
    "ScalarType? output_dtype=None) -> Tensor"
)
def dequantise(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int, dtype: DType | None) -> Tensor:
    centred = _centred(x, _spread(zero, x, axis, block), FLOAT32)
    result = aten.mul(centred, cast(_spread(scale, x, axis, block), FLOAT32))
    return cast(result, scale.dtype if dtype is None else dtype)


@onnx_op("DynamicQuantizeLinear(Tensor x) -> (Tensor y, Tensor y_scale, Tensor y_zero_point)")
def quantise_dynamically(x: Tensor) -> Triple:
    low, high = aten.clamp(aten.amin(x), None, 0), aten.clamp(aten.amax(x), 0, None)
    scale = aten.where(aten.eq(low, high), 1, aten.div(aten.sub(high, low), 255))
    zero = _to_integers(aten.neg(aten.div(low, scale)), None, UINT8)
    return _to_integers(aten.div(x, scale), zero, UINT8), scale, zero


def _for_rows(parameter: Parameter) -> Parameter | Tensor:
    is_per_row = parameter is not None and parameter.ndim == 1 and not proved(parameter.size == 1)
    return aten.unsqueeze(parameter, 1) if is_per_row else parameter


@onnx_op("MatMulInteger(Tensor A, Tensor B, Tensor? a_zero_point=None, Tensor? b_zero_point=None) -> Tensor")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    inner = max(b.ndim - 2, 0)
    terms = b.shape[inner]
    require(a.shape[-1] == terms, "tensors of shapes {} and {} cannot be multiplied", a.shape, b.shape)
    in_parts = isinstance(terms, int) and 0 < terms <= _MAX_PARTS * _EXACT_TERMS
    dtype = FLOAT32 if in_parts else FLOAT64
    a, b = _centred(a, _for_rows(a_zero), dtype), _centred(b, b_zero, dtype)
    parts = zip(aten.split(a, _EXACT_TERMS, -1), aten.split(b, _EXACT_TERMS, inner)) if in_parts else [(a, b)]
    return functools.reduce(aten.add, [cast(aten.matmul(*part), INT32) for part in parts])


def _requantised(sums: Tensor, scale: Tensor, other_scale: Tensor, new_scale: Tensor, zero: Tensor) -> Tensor:
    factor = aten.div(aten.mul(cast(scale, FLOAT32), cast(other_scale, FLOAT32)), cast(new_scale, FLOAT32))
    return _to_integers(aten.mul(cast(sums, FLOAT32), factor), zero, zero.dtype)


@onnx_op(
    "QLinearMatMul(Tensor a, Tensor a_scale, Tensor a_zero_point, Tensor b, Tensor b_scale, Tensor b_zero_point, "
    "Tensor y_scale, Tensor y_zero_point) -> Tensor"
)
def quantised_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero)
    return _requantised(sums, _for_rows(a_scale), b_scale, _for_rows(scale), _for_rows(zero))


@onnx_op(
    f"ConvInteger(Tensor x, Tensor w, Tensor? x_zero_point=None, Tensor? w_zero_point=None, *, {CONVOLUTION})"
    " -> Tensor",
    auto_pad=AUTO_PADS,
)
def integer_convolution(
    x: Tensor, weight: Tensor, x_zero: Tensor | None, weight_zero: Tensor | None, *options: Any
) -> Tensor:
    dtype = FLOAT32 if proved(product(weight.shape[1:]) <= _EXACT_TERMS) else FLOAT64
    x, weight = _centred(x, _spread(x_zero, x, 1), dtype), _centred(weight, _spread(weight_zero, weight, 0), dtype)
    return cast(convolve(x, weight, None, *options), INT32)


@onnx_op(
    "QLinearConv(Tensor x, Tensor x_scale, Tensor x_zero_point, Tensor w, Tensor w_scale, Tensor w_zero_point, "
    f"Tensor y_scale, Tensor y_zero_point, Tensor? B=None, *, {CONVOLUTION}) -> Tensor",
    auto_pad=AUTO_PADS,
)
def quantised_convolution(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, weight: Tensor, weight_scale: Tensor, *rest: Any
) -> Tensor:
    weight_zero, scale, zero, bias, *options = rest
    sums = integer_convolution(x, weight, x_zero, weight_zero, *options)
    sums = sums if bias is None else aten.add(sums, along(bias, 1, sums.ndim))
    return _requantised(sums, *(_spread(each, sums, 1) for each in (x_scale, weight_scale, scale, zero)))
