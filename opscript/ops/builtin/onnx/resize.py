"""Resize and Upsample: one axis at a time, as weighted sums of gathered slices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import along, extremes, item, items, positions, same_rank, scalar, wrap_axes
from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Operand, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import with_size
from opscript.ops.core.staged import Staged, Undecided, greatest, proved, require
from opscript.types import dtypes
from opscript.types.dtypes import FLOAT32, FLOAT64, INT64

_MAX_STAGED_REACH = 32
_MAX_SOUGHT_RATIO = 16
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: aten.ceil(aten.sub(cast(x, FLOAT64), _half(x))),
    "round_prefer_ceil": lambda x: aten.floor(aten.add(cast(x, FLOAT64), _half(x))),
    "floor": lambda x: aten.floor(x),
    "ceil": lambda x: aten.ceil(x),
}
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)


def _half(coordinates: Tensor) -> float:
    """A float32 coordinate comes from a rounded scale, so one within 1e-6 of a tie is a tie, as in onnxruntime."""
    return 0.5 + 1e-6 if coordinates.dtype == FLOAT32 else 0.5


class _Method(NamedTuple):
    mode: str
    transform: str = "asymmetric"
    rounding: str | None = None  # None is the rule before opset 11: down when enlarging, up when shrinking
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    extrapolation: float = 0.0
    antialias: bool = False

    @property
    def breaks_ties(self) -> bool:
        return self.mode == "nearest" and self.rounding in ("round_prefer_floor", "round_prefer_ceil")

    @property
    def only_repeats(self) -> bool:
        """Whether to enlarge by a whole number is to repeat each element so often."""
        if self.transform in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"):
            return self.breaks_ties
        return self.mode == "nearest" and self.transform == "asymmetric" and self.rounding in ("floor", None)


class _Axis(NamedTuple):
    number: int
    old: int
    new: int
    scale: Tensor  # a float32 tensor of rank 0, since models rely on how coordinates round in that dtype
    repeats: int = 0  # the scale, where it is known to be a whole number
    start: float = 0.0  # of the region of interest
    end: float = 1.0
    is_exact: bool = False  # the scale is new / old, and coordinates are to be found without rounding it

    def unscaled(self, target: Tensor) -> Tensor:
        if self.is_exact:
            return aten.div(aten.mul(target, self.old), self.new)
        return aten.div(target, self.scale)


@onnx_op(
    "Resize(Tensor X, Tensor? roi=None, Tensor? scales=None, Tensor? sizes=None, *, int[]? axes=None, "
    'str keep_aspect_ratio_policy="stretch", str mode="nearest", str coordinate_transformation_mode="half_pixel", '
    'str nearest_mode="round_prefer_floor", float cubic_coeff_a=-0.75, bool exclude_outside=False, '
    "float extrapolation_value=0.0, bool antialias=False) -> Tensor",
    shape=same_rank,
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=_TRANSFORMS,
    nearest_mode=_ROUNDINGS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def resize(
    x: Tensor,
    region: Tensor | None,
    given_scales: Tensor | None,
    given_sizes: Tensor | None,
    chosen: list[int] | None,
    policy: str,
    *options: Any,
) -> Tensor:
    method, numbers = _Method(*options), wrap_axes(chosen or range(x.ndim), x.ndim)
    scales, sizes = items(given_scales), items(given_sizes)
    require(sorted([len(scales), len(sizes)]) == [0, len(numbers)], "Resize needs a scale or a size for each axis")
    axes = _by_scales(x, numbers, scales) if scales else _by_sizes(x, numbers, sizes, policy)
    if sizes and policy == "stretch" and method.breaks_ties:
        axes = [axis._replace(is_exact=True) for axis in axes]
    if method.transform == "tf_crop_and_resize":
        bounds = items(region)
        require(len(bounds) == 2 * len(axes), "tf_crop_and_resize needs a start and an end for each axis")
        axes = [axis._replace(start=start, end=end) for axis, start, end in zip(axes, bounds, bounds[len(axes) :])]
    return _resample(x, axes, method)


@onnx_op(
    'Resize.until10(Tensor X, Tensor scales, *, str mode="nearest") -> Tensor',
    'Upsample(Tensor X, Tensor scales, *, str mode="nearest") -> Tensor',
    'Upsample.until8(Tensor X, *, float[] scales, str mode="nearest") -> Tensor',
    shape=same_rank,
    mode=("nearest", "linear", "cubic"),
)
def upsample(x: Tensor, scales: Tensor | list[float], mode: str) -> Tensor:
    scales = scales if isinstance(scales, list) else items(scales)
    require(len(scales) == x.ndim, "expected {} scales, not {}", x.ndim, len(scales))
    return _resample(x, _by_scales(x, list(range(x.ndim)), scales), _Method(mode))


def _by_scales(x: Tensor, numbers: list[int], scales: list[float]) -> list[_Axis]:
    axes = []
    for number, scale in zip(numbers, scales):
        require((scale > 0) & (scale < 2**31), "{} is not a valid scale", scale)
        old, factor = x.shape[number], scalar(scale, FLOAT32)
        if isinstance(scale, float) and (scale * 64).is_integer():  # exact, so that the size has a formula
            new = old * int(scale * 64) // 64
        else:
            new = greatest(item(cast(aten.mul(factor, old), INT64)), 0)
        axes.append(
            _Axis(number, old, new, factor, int(scale) if isinstance(scale, float) and scale.is_integer() else 0)
        )
    return axes


def _by_sizes(x: Tensor, numbers: list[int], sizes: list[int], policy: str) -> list[_Axis]:
    olds = [x.shape[number] for number in numbers]
    scales = [scalar(1, FLOAT32) if proved(old == new) else _ratio(new, old) for old, new in zip(olds, sizes)]
    if policy != "stretch":
        scales = [functools.reduce(aten.minimum if policy == "not_larger" else aten.maximum, scales)] * len(olds)
        sizes = [item(cast(aten.add(aten.mul(scales[0], old), 0.5), INT64)) for old in olds]
        return list(map(_Axis, numbers, olds, sizes, scales))
    return list(map(_Axis, numbers, olds, sizes, scales, map(_whole_ratio, sizes, olds)))


def _whole_ratio(new: int, old: int) -> int:
    return next((times for times in range(2, _MAX_SOUGHT_RATIO + 1) if proved(new == old * times)), 0)


def _ratio(numerator: int, denominator: int) -> Tensor:
    return aten.div(scalar(numerator, FLOAT32), denominator)


def _resample(x: Tensor, axes: list[_Axis], method: _Method) -> Tensor:
    dtype, cropping = x.dtype, method.transform == "tf_crop_and_resize"
    if method.mode != "nearest":
        x = cast(x, dtypes.for_arithmetic(dtypes.to_inexact(dtype)))
    outside = []
    for axis in reversed(axes):  # gathering single elements costs most, so do it before the tensor has grown
        is_same = proved(axis.old == axis.new) and proved(item(axis.scale) == 1)
        if is_same and proved(axis.start == 0) and proved(axis.end == 1):
            continue
        if axis.repeats and method.only_repeats:
            x = _repeated(x, axis)
            continue
        source = _source_coordinates(axis, method.transform)
        x = (_nearest if method.mode == "nearest" else _interpolate)(x, axis, source, method)
        if cropping:
            outside.append(
                along(aten.logical_or(aten.lt(source, 0), aten.gt(source, axis.old - 1)), axis.number, x.ndim)
            )
    for mask in outside:
        x = aten.where(mask, scalar(method.extrapolation, x.dtype), x)
    if x.dtype != dtype and not dtypes.is_floating(dtype):
        x = aten.clamp(aten.round(x) if method.antialias or method.mode == "cubic" else x, *extremes(dtype))
    return cast(x, dtype)


def _source_coordinates(axis: _Axis, transform: str) -> Tensor:
    """Where in the input each position of the output lies."""
    target, several = positions(axis.new, FLOAT64 if axis.is_exact else FLOAT32), aten.gt(scalar(axis.new), 1)
    if transform == "asymmetric":
        return axis.unscaled(target)
    if transform in ("align_corners", "tf_crop_and_resize"):
        last, gaps = axis.old - 1, greatest(axis.new - 1, 1)
        spread = aten.add(aten.div(aten.mul(aten.mul(target, axis.end - axis.start), last), gaps), axis.start * last)
        return (
            spread if transform == "align_corners" else aten.where(several, spread, (axis.start + axis.end) * last / 2)
        )
    centres = axis.unscaled(aten.add(target, 0.5))
    if transform == "tf_half_pixel_for_nn":
        return centres
    if transform == "half_pixel_symmetric" and not axis.is_exact:
        centres = aten.add(centres, aten.div(aten.sub(axis.old, aten.div(axis.new, axis.scale)), 2))
    source = aten.sub(centres, 0.5)
    return aten.where(several, source, 0) if transform == "pytorch_half_pixel" else source


def _repeated(x: Tensor, axis: _Axis) -> Tensor:
    spread = aten.unsqueeze(x, axis.number + 1)
    spread = aten.expand(spread, with_size(spread.shape, axis.number + 1, axis.repeats))
    return aten.reshape(aten.contiguous(spread), with_size(x.shape, axis.number, axis.new))


def _take(x: Tensor, axis: _Axis, source: Tensor) -> Tensor:
    return aten.index_select(x, axis.number, aten.clamp(cast(source, INT64), 0, axis.old - 1))


def _nearest(x: Tensor, axis: _Axis, source: Tensor, method: _Method) -> Tensor:
    if method.rounding is None:
        return _take(x, axis, aten.where(aten.lt(axis.scale, 1), aten.ceil(source), source))
    return _take(x, axis, _ROUNDINGS[method.rounding](source))


def _interpolate(x: Tensor, axis: _Axis, source: Tensor, method: _Method) -> Tensor:
    # To antialias is to widen the filter by as much as the axis shrinks.
    squeeze = min(float(item(axis.scale)), 1.0) if method.antialias else 1.0
    reach = math.ceil((1 if method.mode == "linear" else 2) / squeeze)
    if reach > _MAX_STAGED_REACH and isinstance(x, Staged):
        raise Undecided("a very wide filter")
    taps = [aten.add(aten.floor(source), offset) for offset in range(1 - reach, reach + 1)]
    weights = []
    for tap in taps:
        distance = aten.mul(aten.abs(aten.sub(cast(source, x.dtype), tap)), squeeze)
        weight = _linear(distance) if method.mode == "linear" else _cubic(distance, method.cubic_coefficient)
        if method.exclude_outside:
            weight = aten.mul(weight, aten.logical_and(aten.ge(tap, 0), aten.lt(tap, axis.old)))
        weights.append(weight)
    if method.antialias or method.exclude_outside:
        total = functools.reduce(aten.add, weights)
        weights = [aten.div(weight, total) for weight in weights]
    terms = (aten.mul(_take(x, axis, tap), along(weight, axis.number, x.ndim)) for tap, weight in zip(taps, weights))
    return functools.reduce(aten.add, terms)


def _linear(distance: Tensor) -> Tensor:
    return aten.relu(aten.sub(1, distance))


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' convolution kernel."""

    def polynomial(cubic: float, *rest: float) -> Operand:
        total: Operand = cubic
        for coefficient in rest:
            total = aten.add(aten.mul(total, distance), coefficient)
        return total

    far = aten.where(aten.lt(distance, 2), polynomial(a, -5 * a, 8 * a, -4 * a), 0)
    return aten.where(aten.le(distance, 1), polynomial(a + 2, -(a + 3), 0, 1), far)
