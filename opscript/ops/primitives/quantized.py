"""Quantized tensors' levels, and products of 8-bit integers less their zero points, which int32 sums exactly."""

import math

import numpy as np

from opscript.ops.core.declare import primitive
from opscript.ops.core.layouts import LIKE_INPUT, image_format
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.rules import known
from opscript.ops.core.staged import meta, require
from opscript.ops.primitives.convolution import convolution, convolution_geometry
from opscript.ops.primitives.products import matmul, product_shape
from opscript.types import Array, TensorType
from opscript.types.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from opscript.types.quantization import quantization_of

EXACT_TERMS = 256  # float32 sums this many products of two bytes exactly


def is_byte(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 1


def _bitcast_rule(x: Tensor, dtype: DType) -> TensorType:
    levels = [scheme.levels if (scheme := quantization_of(each)) else each for each in (x.dtype, known(dtype))]
    require(levels[0] == levels[1], "a tensor of {} does not hold levels of {}", *levels)
    return meta(dtype, x.shape)


@primitive("aten::_bitcast(Tensor self, ScalarType dtype) -> Tensor", shape=_bitcast_rule, layout=LIKE_INPUT)
def bitcast(x: Array, dtype: DType) -> Array:
    """A quantized tensor from its levels, or the reverse."""
    _bitcast_rule(x, dtype)
    return x.view(dtype).copy("K")


def _check_factor(x: Tensor, zero: Tensor, varying: int | None) -> None:
    """The zero point is one number, or it broadcasts over `x` and is the same all along dimension `varying`."""
    require(is_byte(x.dtype), "a quantized product needs 8-bit integers, not {}", x.dtype)
    require(zero.dtype == x.dtype, "a tensor of {} cannot have a zero point of {}", x.dtype, zero.dtype)
    message = "a zero point of shape {} does not suit a tensor of shape {}"
    require(zero.ndim <= (0 if varying is None else x.ndim), message, zero.shape, x.shape)
    for dim in range(-zero.ndim, 0):
        is_spread = zero.shape[dim] == 1
        require(
            is_spread if dim == varying else is_spread | (zero.shape[dim] == x.shape[dim]), message, zero.shape, x.shape
        )


def _centred(x: Array, zero: Array, terms: int) -> Array:
    """As floats, which NumPy multiplies far faster than integers."""
    return np.subtract(x, zero, dtype=FLOAT32 if terms <= EXACT_TERMS else FLOAT64)


def _wrapped(sums: Array) -> Array:
    return (sums if sums.dtype == FLOAT32 else sums.astype(INT64)).astype(INT32)


def _matmul_rule(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> TensorType:
    require(min(a.ndim, b.ndim) > 1, "a quantized product needs matrices, not ranks {} and {}", a.ndim, b.ndim)
    _check_factor(a, a_zero, -1)
    _check_factor(b, b_zero, -2)
    return meta(INT32, product_shape(a, b))


@primitive(
    "aten::_quantized_matmul(Tensor self, Tensor other, Tensor self_zero_point, Tensor other_zero_point) -> Tensor",
    shape=_matmul_rule,
    traits=Trait.MULTI_PASS,
)
def quantized_matmul(a: Array, b: Array, a_zero: Array, b_zero: Array) -> Array:
    _matmul_rule(a, b, a_zero, b_zero)
    return _wrapped(matmul(_centred(a, a_zero, a.shape[-1]), _centred(b, b_zero, a.shape[-1])))


def _convolution_rule(x: Tensor, weight: Tensor, x_zero: Tensor, weight_zero: Tensor, *options: object) -> TensorType:
    stride, padding, dilation, groups = options
    _, shape = convolution_geometry(x, weight, None, stride, padding, dilation, False, [0], groups)
    _check_factor(x, x_zero, None)
    require(weight_zero.ndim < 2, "a weight has one zero point, or one for each filter")
    require(weight_zero.dtype == weight.dtype, "a weight of {} has a zero point of {}", weight.dtype, weight_zero.dtype)
    require(is_byte(weight.dtype), "a quantized product needs 8-bit integers, not {}", weight.dtype)
    fits = (weight_zero.size == 1) | (weight_zero.size == weight.shape[0])
    require(fits, "{} zero points do not suit {} filters", weight_zero.size, weight.shape[0])
    return meta(INT32, shape)


@primitive(
    "aten::_quantized_convolution(Tensor input, Tensor weight, Tensor input_zero_point, Tensor weight_zero_point,"
    " SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups) -> Tensor",
    shape=_convolution_rule,
    traits=Trait.MULTI_PASS,
    layout=image_format(0, 1),
)
def quantized_convolution(x: Array, weight: Array, x_zero: Array, weight_zero: Array, *options: object) -> Array:
    _convolution_rule(x, weight, x_zero, weight_zero, *options)
    *window, groups = options
    terms = math.prod(weight.shape[1:])
    filters = _centred(weight, weight_zero.reshape(-1, *[1] * (weight.ndim - 1)), terms)
    return _wrapped(convolution(_centred(x, x_zero, terms), filters, None, *window, False, [0], groups))
