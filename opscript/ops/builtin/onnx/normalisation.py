"""Normalisation."""

from typing import Any

from opscript.ops.builtin.aten.normalization import moments
from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import add_optional, along, pad_constant, product, wrap_axes
from opscript.ops.builtin.onnx.pooling import norm
from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.operands import Tensor, Triple
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import require
from opscript.types import dtypes
from opscript.types.dtypes import DType


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return add_optional(aten.mul(x, scale), bias)


def _stashed(x: Tensor, stash: DType) -> Tensor:
    return cast(x, dtypes.promote(x.dtype, stash))


LAST_AXES = "int axis=-1, float epsilon=1e-5, ScalarType stash_type=float"
_LAYER = f"Tensor X, Tensor Scale, Tensor? B=None, *, {LAST_AXES}"


@onnx_op(f"LayerNormalization({_LAYER}) -> Tensor")
def layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float, stash: DType) -> Tensor:
    normal = aten.layer_norm(_stashed(x, stash), x.shape[wrap_dim(axis, x.ndim) :], None, None, epsilon)
    return _affine(cast(normal, x.dtype), scale, bias)


@onnx_op(f"LayerNormalization.full({_LAYER}) -> (Tensor Y, Tensor Mean, Tensor InvStdDev)")
def layer_norm_with_statistics(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float, stash: DType
) -> Triple:
    mean, deviations, variance = moments(_stashed(x, stash), list(range(wrap_dim(axis, x.ndim), x.ndim)))
    inverse = aten.rsqrt(aten.add(variance, epsilon))
    return _affine(cast(aten.mul(deviations, inverse), x.dtype), scale, bias), cast(mean, stash), cast(inverse, stash)


@onnx_op(f"RMSNormalization(Tensor X, Tensor scale, *, {LAST_AXES}) -> Tensor")
def rms_norm(x: Tensor, scale: Tensor, axis: int, epsilon: float, stash: DType) -> Tensor:
    wide = _stashed(x, stash)
    return aten.mul(cast(aten.mul(wide, inverse_root_mean_square(wide, axis, epsilon)), scale.dtype), scale)


def inverse_root_mean_square(x: Tensor, first_axis: int, epsilon: float) -> Tensor:
    square = aten.mean(aten.mul(x, x), list(range(wrap_dim(first_axis, x.ndim), x.ndim)), True)
    return aten.rsqrt(aten.add(square, epsilon))


_GROUP = "Tensor X, Tensor scale, Tensor bias, *, int num_groups, float epsilon=1e-5"


def _by_groups(x: Tensor, groups: int, epsilon: float, stash: DType = dtypes.FLOAT32) -> Tensor:
    """The standardised tensor, with the shape (batch, groups, elements)."""
    require(x.ndim > 1, "normalisation needs a tensor of rank 2 or more")
    require((groups > 0) and x.shape[1] % groups == 0, "{} channels do not make {} groups", x.shape[1], groups)
    grouped = aten.reshape(_stashed(x, stash), [x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])])
    return cast(aten.layer_norm(grouped, grouped.shape[2:], None, None, epsilon), x.dtype)


@onnx_op(f"GroupNormalization({_GROUP}, ScalarType stash_type=float) -> Tensor")
def group_norm(x: Tensor, scale: Tensor, bias: Tensor, *options: Any) -> Tensor:
    return _affine(aten.reshape(_by_groups(x, *options), x.shape), along(scale, 1, x.ndim), along(bias, 1, x.ndim))


@onnx_op(f"GroupNormalization.until20({_GROUP}) -> Tensor")
def group_norm_scaled_by_group(x: Tensor, scale: Tensor, bias: Tensor, *options: Any) -> Tensor:
    return aten.reshape(_affine(_by_groups(x, *options), along(scale, 1, 3), along(bias, 1, 3)), x.shape)


@onnx_op("InstanceNormalization(Tensor input, Tensor scale, Tensor B, *, float epsilon=1e-5) -> Tensor")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    require(x.ndim > 2, "InstanceNormalization needs a tensor of rank 3 or more")
    normal = cast(aten.layer_norm(widened(x), x.shape[2:], None, None, epsilon), x.dtype)
    return _affine(normal, along(scale, 1, x.ndim), along(bias, 1, x.ndim))


_BATCH = (
    "Tensor X, Tensor scale, Tensor B, Tensor input_mean, Tensor input_var, *, float epsilon=1e-5, float momentum=0.9"
)


def _batch_axes(x: Tensor) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != 1]


def _batch_statistics(x: Tensor) -> list[Tensor]:
    mean, _, variance = moments(widened(x), _batch_axes(x))
    return [aten.flatten(mean), aten.flatten(variance)]


@onnx_op(f"BatchNormalization({_BATCH}, bool training_mode=False) -> Tensor")
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float, _: float, training: bool
) -> Tensor:
    if training:
        mean, variance = _batch_statistics(x)
    factor = aten.div(widened(scale), aten.sqrt(aten.add(widened(variance), epsilon)))
    mean, factor, bias = (along(each, min(1, x.ndim - 1), x.ndim) for each in (mean, factor, bias))
    return cast(_affine(aten.sub(widened(x), mean), factor, bias), x.dtype)


@onnx_op(
    f"BatchNormalization.full({_BATCH}, bool training_mode=False)"
    " -> (Tensor Y, Tensor running_mean, Tensor running_var)"
)
def batch_norm_with_updates(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    momentum: float,
    training: bool,
) -> Triple:
    require(training, "BatchNormalization has running statistics as outputs only in training mode")
    current = _batch_statistics(x)
    running = [
        aten.add(aten.mul(old, momentum), aten.mul(new, 1 - momentum)) for old, new in zip((mean, variance), current)
    ]
    result = batch_norm(x, scale, bias, current[0], current[1], epsilon, momentum, False)
    return result, cast(running[0], mean.dtype), cast(running[1], variance.dtype)


@onnx_op(f"BatchNormalization.until13({_BATCH}, int spatial=1) -> Tensor", spatial=[1])
def batch_norm_for_inference(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float, *_: object
) -> Tensor:
    return batch_norm(x, scale, bias, mean, variance, epsilon, 0, False)


@onnx_op("MeanVarianceNormalization(Tensor X, *, int[] axes=[0, 2, 3], float epsilon=1e-9) -> Tensor")
def mean_variance_norm(x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    _, deviations, variance = moments(widened(x), wrap_axes(axes or range(x.ndim), x.ndim))
    return cast(aten.div(deviations, aten.add(aten.sqrt(variance), epsilon)), x.dtype)


@onnx_op("LpNormalization(Tensor input, *, int axis=-1, int p=2) -> Tensor", p=(1, 2))
def lp_norm(x: Tensor, axis: int, p: int) -> Tensor:
    length = norm(x, p, [axis], True)
    return aten.where(aten.eq(length, 0), 0, aten.div(x, length))


@onnx_op("LRN(Tensor X, *, int size, float alpha=0.0001, float beta=0.75, float bias=1.0) -> Tensor")
def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    require(x.ndim > 1 and size > 0, "LRN needs a tensor with channels, and a positive size")
    later = [0] * (x.ndim - 2)
    wide = widened(x)
    squares = pad_constant(aten.mul(wide, wide), [(size - 1) // 2, *later], [size // 2, *later])
    sums = aten.sum(aten.unfold(squares, 1, size, 1), [-1])
    return cast(aten.mul(wide, aten.pow(aten.add(aten.mul(sums, alpha / size), bias), -beta)), x.dtype)
