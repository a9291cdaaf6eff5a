"""The layers that are computed on real numbers, and quantized again."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.ops.builtin.quantized.levels import centred, from_real, from_steps, levels_of, real, rescaled, scheme_of
from opscript.ops.builtin.quantized.products import OUTPUT
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import CHANNELS_LAST, LIKE_INPUT, Layout
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types.quantization import Quantization

_AFFINE = "Tensor? weight, Tensor? bias"


def _declare_layer(
    name: str, before: str, function: Callable[..., Tensor], after: str = "", layout: Layout | None = None
) -> None:
    """`before` and `after` are the arguments on each side of the result's scale and zero point."""
    count = len(before.split(", ")) if before else 0
    arguments = ", ".join(filter(None, ["Tensor qx", before, OUTPUT, after]))

    @composite(f"quantized::{name}({arguments}) -> Tensor", layout=layout)
    def layer(x: Tensor, *rest: Any) -> Tensor:
        return from_real(function(real(x), *rest[:count], *rest[count + 2 :]), rescaled(x, *rest[count : count + 2]))


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return aten.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, False)


_declare_layer("hardswish", "", lambda x: aten.hardswish(x))
_declare_layer("sigmoid", "", lambda x: aten.sigmoid(x))
_declare_layer("softmax", "int dim", lambda x, dim: aten.softmax(x, dim))
_declare_layer("leaky_relu", "Scalar negative_slope, bool inplace", lambda x, slope, _: aten.leaky_relu(x, slope))
_declare_layer("prelu", "Tensor weight", lambda x, weight: aten.prelu(x, real(weight)))
_declare_layer("elu", "", lambda *rest: aten.elu(*rest), "Scalar alpha=1, Scalar scale=1, Scalar input_scale=1")
_declare_layer("celu", "", lambda *rest: aten.celu(*rest), "Scalar alpha=1")
_declare_layer("layer_norm", f"int[] normalized_shape, {_AFFINE}, float eps", lambda *rest: aten.layer_norm(*rest))
_declare_layer("group_norm", f"int num_groups, {_AFFINE}, float eps", lambda *rest: aten.group_norm(*rest))
_declare_layer("instance_norm", f"{_AFFINE}, float eps", lambda x, *rest: aten.group_norm(x, x.shape[1], *rest))
for _name in ("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"):
    _statistics = f"{_AFFINE}, Tensor mean, Tensor var, float eps"
    _declare_layer(_name, _statistics, _batch_norm, layout=CHANNELS_LAST)
    _declare_layer(f"{_name}_relu", _statistics, lambda *rest: aten.relu(_batch_norm(*rest)), layout=CHANNELS_LAST)


@composite("quantized::relu6(Tensor(a!) qx, bool inplace=False) -> Tensor", effects=Effect.ALIASES)
def relu6(x: Tensor, inplace: bool) -> Tensor:
    result = clamp(x, 0, 6)
    return aten.copy_(x, result) if inplace else result


@composite("quantized::clamp(Tensor qx, Scalar? min=None, Scalar? max=None) -> Tensor")
def clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
    return from_real(aten.clamp(real(x), low, high), scheme_of(x))


@composite("quantized::threshold(Tensor qx, Scalar threshold, Scalar value) -> Tensor")
def threshold(x: Tensor, limit: float, value: float) -> Tensor:
    return from_real(aten.threshold(real(x), limit, value), scheme_of(x))


def _relabelled(levels: Tensor, scheme: Quantization, relu: bool) -> Tensor:
    return aten._bitcast(aten.clamp(levels, scheme.zero_point) if relu else levels, scheme.dtype)


def _add_number(x: Tensor, number: float, relu: bool) -> Tensor:
    """The zero point moves. Where it would leave the range of the levels, the scale grows."""
    dtype, scale, zero_point = scheme_of(x)
    limits, steps = np.iinfo(dtype), round(float(number) / scale)
    if limits.min <= (moved := zero_point - steps) <= limits.max:
        return _relabelled(levels_of(x), Quantization(dtype, scale, moved), relu)
    span, end = (limits.max - moved, limits.min) if moved < limits.min else (moved - limits.min, limits.max)
    scheme = Quantization(dtype, span / (limits.max - limits.min) * scale, end)
    return from_steps(aten.mul(aten.add(centred(x), steps), scale / scheme.scale), scheme, relu)


def _multiply_by_number(x: Tensor, number: float, relu: bool) -> Tensor:
    """The scale takes the factor. A negative one mirrors the levels."""
    (dtype, scale, zero_point), levels, factor = scheme_of(x), levels_of(x), float(number)
    if factor == 0:
        return _relabelled(aten.zeros_like(levels), Quantization(dtype, 1.0, 0), relu)
    if factor < 0:
        levels, zero_point = aten.bitwise_not(levels), np.iinfo(dtype).min + np.iinfo(dtype).max - zero_point
    return _relabelled(levels, Quantization(dtype, scale * abs(factor), zero_point), relu)


def _declare_arithmetic(suffix: str, relu: bool) -> None:
    @composite(f"quantized::add{suffix}(Tensor qa, Tensor qb, float scale, int zero_point) -> Tensor")
    def add(a: Tensor, b: Tensor, scale: float, zero_point: int) -> Tensor:
        return from_real(aten.add(real(a), real(b)), rescaled(a, scale, zero_point), relu)

    @composite(f"quantized::mul{suffix}(Tensor qa, Tensor qb, float scale, int zero_point) -> Tensor")
    def multiply(a: Tensor, b: Tensor, scale: float, zero_point: int) -> Tensor:
        factor = np.float32(scheme_of(a).scale) * np.float32(scheme_of(b).scale) * (1 / np.float32(float(scale)))
        return from_steps(
            aten.mul(aten.mul(centred(a), centred(b)), float(factor)), rescaled(a, scale, zero_point), relu
        )

    for name, body in (("add", _add_number), ("mul", _multiply_by_number)):
        composite(
            f"quantized::{name}{suffix}.Scalar(Tensor qa, Scalar b) -> Tensor",
            f"quantized::{name}_scalar{suffix}(Tensor qa, Scalar b) -> Tensor",
            layout=LIKE_INPUT,
        )(lambda x, number, body=body: body(x, number, relu))
        composite(f"quantized::{name}{suffix}.Scalar2(Scalar b, Tensor qa) -> Tensor")(
            lambda number, x, body=body: body(x, number, relu)
        )
        composite(f"quantized::{name}_scalar{suffix}.Tensor(Tensor qa, Tensor b) -> Tensor")(
            lambda x, number, body=body: body(x, aten.item(number), relu)
        )

    @composite(f"quantized::cat{suffix}(Tensor[] qx, int dim, float? scale, int? zero_point) -> Tensor")
    def cat(parts: list[Tensor], dim: int, scale: float | None, zero_point: int | None) -> Tensor:
        return concatenated(parts, dim, scale, zero_point, relu)


def concatenated(
    parts: list[Tensor], dim: int, scale: float | None = None, zero_point: int | None = None, relu: bool = False
) -> Tensor:
    """By default the result has the first part's scale and zero point."""
    require(len(parts) > 0, "there are no tensors to concatenate")
    first = scheme_of(parts[0])
    scheme = rescaled(
        parts[0], first.scale if scale is None else scale, first.zero_point if zero_point is None else zero_point
    )
    return aten._bitcast(
        aten.cat([levels_of(from_real(real(each), scheme, relu)) for each in parts], dim), scheme.dtype
    )


_declare_arithmetic("", False)
_declare_arithmetic("_relu", True)
