"""The operators that onnxruntime's optimiser and quantiser most often leave in published models."""

from collections.abc import Callable, Sequence
from typing import Any

from opscript.ops.builtin.onnx import activations, convolution, linear, normalisation, pooling, quantisation, recurrent
from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import add_optional, positions, scalar
from opscript.ops.builtin.onnx.windows import AUTO_PADS, WINDOW
from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types.dtypes import FLOAT32, UINT8

# It sits in the standard domain, though the standard knows it only as RMSNormalization.
onnx_op(f"SimplifiedLayerNormalization(Tensor X, Tensor scale, *, {normalisation.LAST_AXES}) -> Tensor")(
    normalisation.rms_norm
)


@onnx_op("microsoft_Gelu(Tensor X) -> Tensor", "microsoft_BiasGelu(Tensor A, Tensor B) -> Tensor")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return aten.gelu(add_optional(x, bias))


@onnx_op("microsoft_FastGelu(Tensor X, Tensor? bias=None) -> Tensor")
def fast_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return aten.gelu(add_optional(x, bias), approximate="tanh")


@onnx_op("microsoft_QuickGelu(Tensor X, *, float alpha=1.702) -> Tensor")
def quick_gelu(x: Tensor, alpha: float) -> Tensor:
    return aten.mul(x, aten.sigmoid(aten.mul(x, alpha)))


@onnx_op(
    "microsoft_FusedMatMul(Tensor A, Tensor B, *, float alpha=1.0, bool transA=False, bool transB=False, "
    "bool transBatchA=False, bool transBatchB=False) -> Tensor"
)
def fused_matmul(
    a: Tensor, b: Tensor, alpha: float, flip_a: bool, flip_b: bool, batch_a: bool, batch_b: bool
) -> Tensor:
    def arranged(x: Tensor, flip: bool, rows_first: bool) -> Tensor:
        x = aten.movedim(x, 0, -2) if rows_first else x
        return aten.transpose(x, -1, -2) if flip and x.ndim > 1 else x

    return aten.mul(aten.matmul(arranged(a, flip_a, batch_a), arranged(b, flip_b, batch_b)), alpha)


_FUSED_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float | None, ...]]] = {
    **recurrent.ACTIVATIONS,
    "Clip": (lambda x, low, high: aten.clamp(x, low, high), (None, None)),
}


def _activated(x: Tensor, name: str | None, parameters: Sequence[float | None]) -> Tensor:
    if name is None:
        return x
    function, defaults = _FUSED_ACTIVATIONS[name]
    supply = (each for each in parameters if each is not None)
    return function(x, *(next(supply, default) for default in defaults))


@onnx_op(
    "microsoft_FusedConv(Tensor X, Tensor W, Tensor? B=None, Tensor? Z=None, *, str? activation=None, "
    f"float[]? activation_params=None, {convolution.CONVOLUTION}) -> Tensor",
    activation=_FUSED_ACTIVATIONS,
    auto_pad=AUTO_PADS,
)
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    name: str | None,
    numbers: list[float] | None,
    *options: Any,
) -> Tensor:
    return _activated(add_optional(convolution.convolve(x, weight, bias, *options), skip), name, numbers or ())


@onnx_op(
    "microsoft_FusedGemm(Tensor A, Tensor B, Tensor? C=None, *, float alpha=1.0, float beta=1.0, bool transA=False, "
    "bool transB=False, str activation, float? activation_alpha=None, float? activation_beta=None) -> Tensor",
    activation=_FUSED_ACTIVATIONS,
)
def fused_gemm(*arguments: Any) -> Tensor:
    return _activated(linear.gemm(*arguments[:-3]), arguments[-3], arguments[-2:])


_SKIP_RESULTS = "(Tensor output, Tensor mean, Tensor inv_std_var, Tensor input_skip_bias_sum)"


@onnx_op(
    "microsoft_SkipLayerNormalization(Tensor input, Tensor skip, Tensor gamma, Tensor? beta=None, Tensor? bias=None, "
    f"*, float epsilon=1e-12) -> {_SKIP_RESULTS}"
)
def skip_layer_norm(
    x: Tensor, skip: Tensor, scale: Tensor, shift: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = add_optional(aten.add(x, skip), bias)
    return *normalisation.layer_norm_with_statistics(total, scale, shift, -1, epsilon, FLOAT32), total


@onnx_op(
    "microsoft_SkipSimplifiedLayerNormalization(Tensor input, Tensor skip, Tensor gamma, Tensor? bias=None, *, "
    f"float epsilon=1e-12) -> {_SKIP_RESULTS}"
)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = add_optional(aten.add(x, skip), bias)
    inverse = normalisation.inverse_root_mean_square(widened(total), -1, epsilon)
    return aten.mul(cast(aten.mul(total, inverse), x.dtype), scale), aten.zeros_like(inverse), inverse, total


@onnx_op(
    "microsoft_MatMulIntegerToFloat(Tensor A, Tensor B, Tensor a_scale, Tensor b_scale, Tensor? a_zero_point=None, "
    "Tensor? b_zero_point=None, Tensor? bias=None) -> Tensor"
)
def integer_matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    sums = cast(quantisation.integer_matmul(a, b, a_zero, b_zero), FLOAT32)
    return add_optional(cast(aten.mul(sums, aten.mul(a_scale, b_scale)), a_scale.dtype), bias)


@onnx_op(
    "microsoft_DynamicQuantizeMatMul(Tensor A, Tensor B, Tensor b_scale, Tensor? b_zero_point=None, Tensor? bias=None)"
    " -> Tensor"
)
def dynamic_matmul(a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None, bias: Tensor | None) -> Tensor:
    a, a_scale, a_zero = quantisation.quantise_dynamically(a)
    return integer_matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The small numbers in each row's bytes, lowest bits first."""
    shifts = aten.mul(positions(8 // bits, UINT8), bits)
    return aten.flatten(aten.bitwise_and(aten.bitwise_right_shift(aten.unsqueeze(packed, -1), shifts), 2**bits - 1), 1)


@onnx_op(
    "microsoft_MatMulNBits(Tensor A, Tensor B, Tensor scales, Tensor? zero_points=None, NoneType g_idx=None, "
    "Tensor? bias=None, *, int K, int N, int block_size, int bits=4, int accuracy_level=0) -> Tensor",
    bits=(2, 4, 8),
)
def low_bit_matmul(
    a: Tensor, b: Tensor, scales: Tensor, zeros: Tensor | None, _: None, bias: Tensor | None, *options: int
) -> Tensor:
    terms, columns, block, bits, _least_accuracy = options
    require(min(terms, columns, block) > 0, "K, N and block_size must be positive")
    blocks = (terms + block - 1) // block
    if zeros is None:
        zeros = scalar(2 ** (bits - 1))
    else:
        zeros = aten.reshape(zeros, [columns, -1])
        zeros = aten.slice(_unpacked(zeros, bits), 1, 0, blocks) if zeros.dtype == UINT8 else zeros
    levels = aten.reshape(_unpacked(b, bits), [columns, blocks, block])
    centred = aten.sub(cast(levels, a.dtype), aten.unsqueeze(cast(zeros, a.dtype), -1))
    weight = aten.flatten(aten.mul(centred, aten.reshape(scales, [columns, blocks, 1])), 1)
    return add_optional(aten.matmul(a, aten.t(aten.slice(weight, 1, 0, terms))), bias)


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return quantisation.dequantise(x, scale, zero, -1, 0, None)


def _like(result: Tensor, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return quantisation.quantise(result, scale, zero, -1, 0, x.dtype, None, True)


def _declare_quantised_binary(name: str) -> None:
    operands = ", ".join(f"Tensor {each}, Tensor {each}_scale, Tensor? {each}_zero_point" for each in "AB")

    @onnx_op(f"microsoft_QLinear{name}({operands}, Tensor C_scale, Tensor? C_zero_point=None) -> Tensor")
    def binary(*inputs: Tensor) -> Tensor:
        return _like(aten[name.lower()](_real(*inputs[:3]), _real(*inputs[3:6])), inputs[0], *inputs[6:])


_declare_quantised_binary("Add")
_declare_quantised_binary("Mul")


def _declare_quantised_unary(name: str, attributes: str, function: Callable[..., Tensor], **choices: Any) -> None:
    operands = "Tensor X, Tensor X_scale, Tensor? X_zero_point, Tensor Y_scale, Tensor? Y_zero_point=None"

    @onnx_op(f"microsoft_QLinear{name}({operands}{attributes and ', *, '}{attributes}) -> Tensor", **choices)
    def unary(
        x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None, *options: object
    ) -> Tensor:
        return _like(function(_real(x, x_scale, x_zero), *options), x, scale, zero)


def _softmax(x: Tensor, axis: int, opset: int) -> Tensor:
    return aten.softmax(x, axis) if opset > 12 else aten.reshape(aten.softmax(aten.flatten(x, axis), -1), x.shape)


_declare_quantised_unary("Sigmoid", "", lambda x: aten.sigmoid(x))
_declare_quantised_unary("LeakyRelu", "float alpha=0.01", activations.leaky_relu)
_declare_quantised_unary("Softmax", "int axis=-1, int opset", _softmax)
_declare_quantised_unary(
    "AveragePool",
    f"int channels_last=0, bool count_include_pad=False, bool ceil_mode=False, int[] kernel_shape, {WINDOW}",
    lambda x, _, *options: pooling.average_pool(x, *options),
    channels_last=(0,),
    auto_pad=AUTO_PADS,
)


@onnx_op("microsoft_QLinearConcat(Tensor[] inputs, *, int axis) -> Tensor")
def quantised_concatenate(inputs: list[Tensor], axis: int) -> Tensor:
    scale, zero, *rest = inputs
    require(len(rest) > 0 and len(rest) % 3 == 0, "each part needs a scale and a zero point")
    parts = [_like(_real(*rest[first : first + 3]), rest[0], scale, zero) for first in range(0, len(rest), 3)]
    return aten.cat(parts, axis)


@onnx_op(
    "microsoft_QGemm(Tensor A, Tensor a_scale, Tensor a_zero_point, Tensor B, Tensor b_scale, Tensor b_zero_point, "
    "Tensor? C=None, Tensor? y_scale=None, Tensor? y_zero_point=None, *, float alpha=1.0, bool transA=False, "
    "bool transB=False) -> Tensor"
)
def quantised_gemm(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, *rest: Any
) -> Tensor:
    bias, scale, zero, alpha, flip_a, flip_b = rest
    sums = quantisation.integer_matmul(aten.t(a) if flip_a else a, aten.t(b) if flip_b else b, a_zero, b_zero)
    result = aten.mul(cast(add_optional(sums, bias), FLOAT32), aten.mul(aten.mul(a_scale, alpha), b_scale))
    return result if scale is None else _like(result, a, scale, zero)


@onnx_op(
    "microsoft_QLinearGlobalAveragePool(Tensor X, Tensor x_scale, Tensor x_zero_point, Tensor y_scale, "
    "Tensor y_zero_point, *, bool channels_last=False) -> Tensor"
)
def quantised_average(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, channels_last: bool
) -> Tensor:
    axes = [axis - channels_last for axis in range(2, x.ndim)]
    return _like(aten.mean(_real(x, x_scale, x_zero), axes, True), x, scale, zero)


@onnx_op(
    "microsoft_DynamicQuantizeLSTM(Tensor X, Tensor W, Tensor R, Tensor? B, Tensor? sequence_lens, Tensor? initial_h, "
    "Tensor? initial_c, Tensor? P, Tensor W_scale, Tensor W_zero_point, Tensor R_scale, Tensor R_zero_point, *, "
    f"bool input_forget=False, {recurrent.OPTIONS}) -> (Tensor Y, Tensor Y_h, Tensor Y_c)",
    **recurrent.CHOICES,
)
def dynamic_lstm(x: Tensor, input_weights: Tensor, hidden_weights: Tensor, *rest: Any) -> Sequence[Tensor]:
    def multiply(operand: Tensor, weights: Tensor, direction: int, is_hidden: bool) -> Tensor:
        scale, zero = (aten.select(each, 0, direction) for each in (rest[7:9] if is_hidden else rest[5:7]))
        return dynamic_matmul(operand, weights, scale, zero, None)

    weights = (aten.transpose(each, 1, 2) for each in (input_weights, hidden_weights))
    return recurrent.lstm(x, *weights, *rest[:5], *rest[9:], multiply=multiply)
