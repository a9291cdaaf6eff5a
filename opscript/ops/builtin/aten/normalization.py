"""Normalisation layers, as reductions and pointwise operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.aten.moments import first_along
from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import along, require_dtype, require_shape
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import CONTIGUOUS, IMAGE_FORMAT
from opscript.ops.core.operands import Pair, Tensor, Triple
from opscript.ops.core.operator import Trait
from opscript.ops.core.prepared import SMALL, prepared
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import proved, require
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType

_SHORT_ROW = 1024  # no element of one is more than 32 deviations from the mean


def _check(name: str, x: Tensor, shape: Sequence[int], **parameters: Tensor | None) -> DType:
    """Returns the dtype of the statistics: a 16-bit input may come with float32 parameters."""
    require_dtype(name, x, "f")
    given = {label: each for label, each in parameters.items() if each is not None}
    dtype: DType = next(iter(given.values()), x).dtype
    for label, each in given.items():
        require_shape(f"{name}'s {label}", each, shape)
        fits = each.dtype == dtype and dtype in (x.dtype, dtypes.for_arithmetic(x.dtype))
        require(fits, "{}'s {} has dtype {}, and its input {}", name, label, each.dtype, x.dtype)
    return dtype


def moments(x: Tensor, *stages: Sequence[int]) -> Triple:
    """The mean, the deviations from it, and the biased variance, over the dimensions of each stage in turn.

    An error in the mean is magnified by a small variance, so it is summed in float64, or in a short row about its
    first element. Either way, equal values deviate by 0.
    """

    def average(values: Tensor) -> Tensor:
        for dims in stages:
            values = aten.mean(values, dims, True)
        return values

    dims = [dim for stage in stages for dim in stage]
    count = math.prod(x.shape[dim] for dim in dims)
    if proved(count > 0) and proved(count <= _SHORT_ROW):
        first = first_along(x, dims)
        mean = aten.add(average(aten.sub(x, first)), first)
    else:
        mean = cast(average(cast(x, dtypes.FLOAT64)), x.dtype)
    return mean, aten.sub(x, mean), average(aten.square(aten.sub(x, mean)))  # twice, so that neither is stored


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return aten.rsqrt(aten.add(variance, eps))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dim: int | None = None) -> Tensor:
    """Scale and shift, along `dim` or else along the last dimensions."""
    for parameter, apply in ((weight, aten.mul), (bias, aten.add)):
        if parameter is not None:
            x = apply(x, parameter if dim is None else along(parameter, dim, x.ndim))
    return x


def _last_dims(name: str, x: Tensor, shape: Sequence[int]) -> list[int]:
    fits = 0 < len(shape) <= x.ndim
    for have, want in zip(reversed(x.shape), reversed(shape)):
        fits = fits & (have == want)
    require(fits, "{}: shape {} does not end in the normalized_shape {}", name, x.shape, shape)
    return list(range(x.ndim - len(shape), x.ndim))


@composite(
    "aten::native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps)"
    " -> (Tensor, Tensor, Tensor)",
    traits=Trait.MULTI_PASS,
    layout=CONTIGUOUS,
)
def native_layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Triple:
    dims = _last_dims("layer_norm", x, shape)
    dtype = _check("layer_norm", x, shape, weight=weight, bias=bias)
    mean, centred, variance = moments(widened(x), dims)
    scale = _inverse_deviation(variance, eps)
    if proved(x.size == 0):
        mean = aten.zeros_like(mean)
    return cast(_affine(aten.mul(centred, scale), weight, bias), x.dtype), cast(mean, dtype), cast(scale, dtype)


def _standardised_rows(x: Array, eps: float) -> Array:
    out: Array = x - (np.add.reduce(x, -1, np.float64, keepdims=True) / x.shape[-1]).astype(x.dtype)
    out *= ((np.vecdot(out, out) / x.shape[-1] + eps) ** -0.5)[..., None]
    return out


def _layer_norm_fast(
    x: Array, shape: list[int], weight: Array | None, bias: Array | None, eps: float, _: bool
) -> Tensor:
    row = x.shape[-1:]
    usual = x.dtype.char in "fd" and x.size and len(shape) == 1 and row == tuple(shape)
    for each in (weight, bias):
        usual = usual and (each is None or (each.shape == row and each.dtype == x.dtype))
    if not usual:
        return native_layer_norm(x, shape, weight, bias, eps)[0]
    out = _standardised_rows(x, eps)
    if weight is not None:
        out *= weight
    if bias is not None:
        out += bias
    return out


@composite(
    "aten::layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05,"
    " bool cudnn_enable=True) -> Tensor",
    fast=_layer_norm_fast,
    traits=Trait.MULTI_PASS,
)
def layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float, _: bool) -> Tensor:
    return native_layer_norm(x, shape, weight, bias, eps)[0]


@composite(
    "aten::_fused_rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, float? eps) -> (Tensor, Tensor)"
)
def fused_rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Pair:
    dims = _last_dims("rms_norm", x, shape)
    require_dtype("rms_norm", x, "fc")
    if weight is not None:
        require_shape("rms_norm's weight", weight, shape)
    wide = widened(x)
    eps = float(np.finfo(wide.dtype).eps) if eps is None else eps
    scale = _inverse_deviation(aten.mean(aten.mul(wide, wide), dims, True), eps)
    return cast(_affine(aten.mul(wide, scale), weight, None), x.dtype), scale


@composite(
    "aten::rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor",
    traits=Trait.MULTI_PASS,
    layout=IMAGE_FORMAT,
)
def rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    return fused_rms_norm(x, shape, weight, eps)[0]


def _group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Triple:
    require(x.ndim >= 2, "group_norm needs a tensor of rank 2 or more, not shape {}", x.shape)
    batch, channels = x.shape[:2]
    require(groups > 0, "num_groups must be positive, not {}", groups)
    require(channels % groups == 0, "{} channels do not divide into {} groups", channels, groups)
    dtype = _check("group_norm", x, (channels,), weight=weight, bias=bias)
    grouped = aten.reshape(widened(x), [batch, groups, channels // groups, math.prod(x.shape[2:])])
    mean, centred, variance = moments(grouped, [3], [2])  # many short sums suit native code better than a few long
    scale = _inverse_deviation(variance, eps)
    weight, bias = (p if p is None else aten.reshape(p, [groups, channels // groups, 1]) for p in (weight, bias))
    out = aten.reshape(_affine(aten.mul(centred, _affine(scale, weight, None)), None, bias), x.shape)
    mean, scale = (cast(aten.reshape(each, [batch, groups]), dtype) for each in (mean, scale))
    return cast(out, x.dtype), mean, scale


@prepared
def _group_norm_fast(
    x: Array, groups: int, weight: Array | None, bias: Array | None, *rest: Any
) -> Callable[..., Tensor]:
    if x.dtype.char not in "fd" or not 0 < x.size <= SMALL:
        return group_norm
    group_norm(x, groups, weight, bias, *rest)  # which checks the arguments
    rows, shape, channels = (len(x) * groups, -1), x.shape, (-1, *[1] * (x.ndim - 2))

    def run(x: Array, _: int, weight: Array | None, bias: Array | None, eps: float, __: bool) -> Array:
        out = _standardised_rows(x.reshape(rows), eps).reshape(shape)
        if weight is not None:
            out *= weight.reshape(channels)
        if bias is not None:
            out += bias.reshape(channels)
        return out

    return run


@composite(
    "aten::group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05,"
    " bool cudnn_enabled=True) -> Tensor",
    fast=_group_norm_fast,
    traits=Trait.MULTI_PASS,
    layout=IMAGE_FORMAT,
)
def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _: bool) -> Tensor:
    return _group_norm(x, groups, weight, bias, eps)[0]


@composite(
    "aten::native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt HxW, int group,"
    " float eps) -> (Tensor, Tensor, Tensor)",
    traits=Trait.MULTI_PASS,
    layout=(IMAGE_FORMAT, None, None),
)
def native_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, n: int, c: int, area: int, groups: int, eps: float
) -> Triple:
    out, mean, scale = _group_norm(aten.reshape(x, [n, c, area]), groups, weight, bias, eps)
    return aten.reshape(out, x.shape), mean, scale


def _track(running: Tensor | None, observed: Tensor, momentum: float) -> None:
    if running is not None:
        running, observed = aten.detach(running), aten.detach(observed)
        aten.copy_(running, aten.add(aten.mul(widened(running), 1 - momentum), observed, alpha=momentum))


def _unbiased(variance: Tensor, count: int) -> Tensor:
    return aten.div(aten.mul(variance, count), count - 1)


_AFFINE = "Tensor input, Tensor? weight, Tensor? bias"
_RUNNING = "Tensor? running_mean, Tensor? running_var"
_RATES = "float momentum, float eps"
_WITH_STATISTICS = "(Tensor, Tensor, Tensor)"


def _check_batch(
    name: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
) -> DType:
    require(x.ndim >= 2, "{} needs a tensor of rank 2 or more, not shape {}", name, x.shape, error=IndexError)
    return _check(name, x, x.shape[1:2], weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)


def _with_running_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None, eps: float
) -> Tensor:
    if mean is None or variance is None:
        raise RuntimeError("running_mean and running_var are needed outside training")
    scale = _affine(_inverse_deviation(widened(variance), eps), weight, None)
    return cast(_affine(aten.sub(widened(x), along(mean, 1, x.ndim)), scale, bias, 1), x.dtype)


@composite(
    f"aten::native_batch_norm({_AFFINE}, {_RUNNING}, bool training, {_RATES}) -> {_WITH_STATISTICS}",
    f"aten::_native_batch_norm_legit({_AFFINE}, Tensor(a!) running_mean, Tensor(b!) running_var, bool training,"
    f" {_RATES}) -> {_WITH_STATISTICS}",
    writes_if=dict.fromkeys(("running_mean", "running_var"), "training"),
    traits=Trait.MULTI_PASS,
    layout=(IMAGE_FORMAT, None, None),
)
def native_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Triple:
    dtype = _check_batch("batch_norm", x, weight, bias, running_mean, running_var)
    if not training:
        out = _with_running_statistics(x, weight, bias, running_mean, running_var, eps)
        return out, aten.zeros([0], dtype=dtype), aten.zeros([0], dtype=dtype)
    mean, centred, variance = moments(widened(x), [0, *range(2, x.ndim)])
    mean, variance = aten.reshape(mean, [-1]), aten.reshape(variance, [-1])
    scale = _inverse_deviation(variance, eps)
    out = _affine(centred, _affine(scale, weight, None), bias, 1)
    if not proved(x.size == 0):
        _track(running_mean, mean, momentum)
        _track(running_var, _unbiased(variance, x.shape[0] * math.prod(x.shape[2:])), momentum)
    return cast(out, x.dtype), cast(mean, dtype), cast(scale, dtype)


@prepared
def _batch_norm_fast(x: Array, *rest: Any) -> Callable[..., Tensor]:
    """Outside training it takes the very steps that the decomposition does."""
    *parameters, training, _, eps, _ = rest
    if training or x.dtype.char not in "fd" or not x.size or any(each is None for each in parameters):
        return batch_norm
    _check_batch("batch_norm", x, *parameters)
    channels, shift = (-1, *[1] * (x.ndim - 2)), np.array(eps, x.dtype)

    def run(x: Array, weight: Array, bias: Array, mean: Array, variance: Array, *_: object) -> Array:
        out: Array = x - mean.reshape(channels)
        out *= (np.reciprocal(np.sqrt(variance + shift)) * weight).reshape(channels)
        out += bias.reshape(channels)
        return out

    return run


@composite(
    f"aten::batch_norm({_AFFINE}, {_RUNNING}, bool training, {_RATES}, bool cudnn_enabled) -> Tensor",
    fast=_batch_norm_fast,
    writes_if=dict.fromkeys(("running_mean", "running_var"), "training"),
    traits=Trait.MULTI_PASS | Trait.SAME_BITS,
    layout=IMAGE_FORMAT,
)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    *rest: Any,
) -> Tensor:
    momentum, eps, _ = rest
    if proved(x.size == 0):
        return aten.clone(x)
    if training:
        return native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps)[0]
    _check_batch("batch_norm", x, weight, bias, mean, variance)
    return _with_running_statistics(x, weight, bias, mean, variance, eps)


@composite(
    f"aten::_native_batch_norm_legit.no_stats({_AFFINE}, bool training, {_RATES}) -> {_WITH_STATISTICS}",
    layout=(IMAGE_FORMAT, None, None),
)
def batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> Triple:
    return native_batch_norm(x, weight, bias, None, None, training, momentum, eps)


@composite(
    f"aten::_native_batch_norm_legit_no_training({_AFFINE}, Tensor running_mean, Tensor running_var, {_RATES})"
    f" -> {_WITH_STATISTICS}",
    layout=(IMAGE_FORMAT, None, None),
)
def batch_norm_no_training(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Triple:
    return native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@composite(f"aten::_batch_norm_no_update({_AFFINE}, {_RUNNING}, {_RATES}) -> (Tensor, Tensor, Tensor, Tensor)")
def batch_norm_no_update(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return *batch_norm_no_training(*arguments), aten.zeros([0], dtype=dtypes.UINT8)


@composite(
    f"aten::_native_batch_norm_legit_functional({_AFFINE}, Tensor running_mean, Tensor running_var, bool training,"
    f" {_RATES}) -> (Tensor, Tensor, Tensor, Tensor running_mean_out, Tensor running_var_out)"
)
def batch_norm_functional(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    mean, variance = aten.clone(mean), aten.clone(variance)
    return *native_batch_norm(x, weight, bias, mean, variance, *rest), mean, variance


@composite(
    f"aten::instance_norm({_AFFINE}, {_RUNNING}, bool use_input_stats, {_RATES}, bool cudnn_enabled) -> Tensor",
    writes_if=dict.fromkeys(("running_mean", "running_var"), "use_input_stats"),
    traits=Trait.MULTI_PASS,
    layout=CONTIGUOUS,
)
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *rest: Any,
) -> Tensor:
    use_input_stats, momentum, eps, _ = rest
    _check_batch("instance_norm", x, weight, bias, running_mean, running_var)
    if not use_input_stats:
        return _with_running_statistics(x, weight, bias, running_mean, running_var, eps)
    area = math.prod(x.shape[2:])
    mean, centred, variance = moments(aten.reshape(widened(x), [*x.shape[:2], area]), [2])
    if running_mean is not None:
        _track(running_mean, aten.mean(mean, [0, 2]), momentum)
    if running_var is not None:
        _track(running_var, _unbiased(aten.mean(variance, [0, 2]), area), momentum)
    scale = _affine(_inverse_deviation(variance, eps), weight, None, 1)
    return cast(aten.reshape(_affine(aten.mul(centred, scale), None, bias, 1), x.shape), x.dtype)


@composite("aten::norm_except_dim(Tensor v, int pow=2, int dim=0) -> Tensor", traits=Trait.MULTI_PASS)
def norm_except_dim(v: Tensor, power: int, dim: int) -> Tensor:
    if dim == -1:
        return aten.linalg_vector_norm(v, power)
    others = [each for each in range(v.ndim) if each != wrap_dim(dim, v.ndim)]
    return aten.linalg_vector_norm(v, power, others, True) if others else aten.abs(v)


@composite("aten::_weight_norm_interface(Tensor v, Tensor g, int dim=0) -> (Tensor, Tensor)")
def weight_norm_interface(v: Tensor, g: Tensor, dim: int) -> Pair:
    norm = norm_except_dim(widened(v), 2, dim)
    return cast(aten.mul(v, aten.div(g, norm)), v.dtype), norm


@composite("aten::_weight_norm(Tensor v, Tensor g, int dim=0) -> Tensor")
def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return weight_norm_interface(v, g, dim)[0]
