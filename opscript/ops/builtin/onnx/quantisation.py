"""Linear quantisation to integers of 8 bits and more."""

from typing import Any, NamedTuple, TypeVar

from opscript.ops.builtin.onnx.convolution import CONVOLUTION, convolve, is_symmetric, kernel_of
from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import along, extremes, pad_constant, positions
from opscript.ops.builtin.onnx.linear import GEMM, gemm, scaled_sum
from opscript.ops.builtin.onnx.windows import AUTO_PADS, Windows
from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Tensor, Triple
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import proved, require
from opscript.ops.primitives.quantized import is_byte
from opscript.types import dtypes
from opscript.types.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType

Parameter = TypeVar("Parameter", bound=Tensor | None)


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
    if not (is_byte(a.dtype) and is_byte(b.dtype)):
        return cast(aten.matmul(_centred(a, _for_rows(a_zero), FLOAT64), _centred(b, b_zero, FLOAT64)), INT32)
    left, right = a if a.ndim > 1 else aten.unsqueeze(a, 0), b if b.ndim > 1 else aten.unsqueeze(b, -1)
    sums = aten._quantized_matmul(left, right, _zero_of(a, _for_rows(a_zero)), _zero_of(b, b_zero))
    sums = sums if a.ndim > 1 else aten.select(sums, -2, 0)
    return sums if b.ndim > 1 else aten.select(sums, -1, 0)


def _zero_of(x: Tensor, zero: Tensor | None) -> Tensor:
    if zero is None:
        return aten.zeros([], dtype=x.dtype)
    return aten.reshape(zero, []) if proved(zero.size == 1) else zero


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
    groups, kernel, *window = options
    if not (is_byte(x.dtype) and is_byte(weight.dtype) and _is_one_number(x_zero)):
        x, weight = (
            _centred(x, _spread(x_zero, x, 1), FLOAT64),
            _centred(weight, _spread(weight_zero, weight, 0), FLOAT64),
        )
        return cast(convolve(x, weight, None, *options), INT32)
    windows, x_zero = Windows.over(x.shape, kernel_of(weight, kernel), *window), _zero_of(x, x_zero)
    padding = windows.before
    if not is_symmetric(windows.before, windows.after):  # it is padded with its zero point
        x = aten.bitwise_xor(pad_constant(aten.bitwise_xor(x, x_zero), windows.before, windows.after), x_zero)
        padding = [0] * len(padding)
    zeros = x_zero, _zero_of(weight, weight_zero)
    return aten._quantized_convolution(x, weight, *zeros, windows.strides, padding, windows.dilations, groups)


def _is_one_number(parameter: Tensor | None) -> bool:
    return parameter is None or proved(parameter.size == 1)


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


class _Dequantised(NamedTuple):
    """The arguments of a DequantizeLinear, whose result is a factor of a product."""

    levels: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int
    block: int
    dtype: DType | None

    def is_scaled_along(self, axis: int | None) -> bool:
        """Whether it is bytes that stand for float32, with one scale for the whole or for each index of this axis."""
        is_float32 = (self.scale.dtype if self.dtype is None else self.dtype) == self.scale.dtype == FLOAT32
        is_along = axis is not None and self.scale.ndim == 1 and (self.axis - axis) % max(self.levels.ndim, 1) == 0
        is_whole = _is_one_number(self.scale) and _is_one_number(self.zero)
        return is_byte(self.levels.dtype) and is_float32 and not self.block and (is_whole or is_along)

    def real(self, sums: Tensor, other: "_Dequantised", axis: int) -> Tensor:
        return aten.mul(cast(sums, FLOAT32), aten.mul(aten.reshape(self.scale, []), _spread(other.scale, sums, axis)))


_FACTORS = ", ".join(
    f"Tensor {x}, Tensor {x}_scale, Tensor? {x}_zero_point, int {x}_axis, int {x}_block_size, ScalarType? {x}_dtype"
    for x in "ab"
)


@onnx_op(f"dequantized_MatMul({_FACTORS}) -> Tensor")
def dequantised_matmul(*arguments: Any) -> Tensor:
    a, b = _Dequantised(*arguments[:6]), _Dequantised(*arguments[6:])
    if a.is_scaled_along(None) and b.is_scaled_along(-1 if b.levels.ndim > 1 else None):
        return a.real(integer_matmul(a.levels, b.levels, a.zero, b.zero), b, -1)
    return aten.matmul(dequantise(*a), dequantise(*b))


@onnx_op(f"dequantized_Gemm({_FACTORS}, Tensor? C=None, *, {GEMM}) -> Tensor")
def dequantised_gemm(*arguments: Any) -> Tensor:
    a, b, (c, alpha, beta, flip_a, flip_b) = (
        _Dequantised(*arguments[:6]),
        _Dequantised(*arguments[6:12]),
        arguments[12:],
    )
    if a.levels.ndim == b.levels.ndim == 2 and a.is_scaled_along(None) and b.is_scaled_along(0 if flip_b else 1):
        left, right = aten.t(a.levels) if flip_a else a.levels, aten.t(b.levels) if flip_b else b.levels
        return scaled_sum(a.real(integer_matmul(left, right, a.zero, b.zero), b, -1), c, alpha, beta)
    return gemm(dequantise(*a), dequantise(*b), *arguments[12:])


@onnx_op(f"dequantized_Conv({_FACTORS}, Tensor? B=None, *, {CONVOLUTION}) -> Tensor", auto_pad=AUTO_PADS)
def dequantised_convolution(*arguments: Any) -> Tensor:
    x, weight, (bias, *options) = _Dequantised(*arguments[:6]), _Dequantised(*arguments[6:12]), arguments[12:]
    if x.is_scaled_along(None) and weight.is_scaled_along(0):
        result = x.real(integer_convolution(x.levels, weight.levels, x.zero, weight.zero, *options), weight, 1)
        return result if bias is None else aten.add(result, along(bias, 1, result.ndim))
    return convolve(dequantise(*x), dequantise(*weight), bias, *options)
