"""Resizing, one dimension at a time: each output is a weighted sum of inputs at computed indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import along, fresh, remembered, require_rank
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import IMAGE_FORMAT
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import StagedNumber, greatest, proved, require
from opscript.ops.primitives.sliding import per_dim
from opscript.types import dtypes
from opscript.types.dtypes import DType

_NEAREST = ("nearest", "nearest-exact")
_SMALL_IMAGE = 128  # up to this height plus width, torch ignores a scale that keeps or doubles a size
LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _pitch(size: int, target: int, align_corners: bool, scale: float | None) -> float:
    """The distance in the input between neighbours in the output."""
    if align_corners:
        return (size - 1) / greatest(target - 1, 1)
    return 1 / scale if scale is not None and scale > 0 else size / target


def _centres(target: int, pitch: float, dtype: DType) -> Tensor:
    return aten.mul(aten.add(aten.arange(target, dtype=dtype), 0.5), pitch)


def _index(position: Tensor, size: int) -> Tensor:
    return aten.clamp(cast(position, dtypes.INT64), 0, size - 1)


def cubic_kernel(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel, for distances from 0 to 2."""
    square = aten.mul(distance, distance)
    near = aten.add(aten.mul(aten.sub(aten.mul(distance, a + 2), a + 3), square), 1)
    far = aten.mul(aten.mul(aten.sub(distance, 1), aten.square(aten.sub(distance, 2))), a)
    return aten.where(aten.le(distance, 1), near, far)


def neighbours(position: Tensor, cubic: bool) -> list[Pair]:
    """The whole positions that interpolation at a position reads, each with its weight."""
    low = aten.floor(position)
    fraction = aten.sub(position, low)
    if cubic:
        return [(aten.add(low, at), cubic_kernel(aten.abs(aten.sub(fraction, at)), -0.75)) for at in (-1, 0, 1, 2)]
    return [(low, aten.sub(1, fraction)), (aten.add(low, 1), fraction)]


@remembered
def _nearest_indices(exact: bool, size: int, target: int, scale: float | None) -> Tensor:
    pitch = _pitch(size, target, False, scale)
    if exact:
        return _index(_centres(target, pitch, dtypes.FLOAT32), size)
    return _index(aten.mul(aten.arange(target, dtype=dtypes.FLOAT32), pitch), size)


@remembered
def _taps(cubic: bool, size: int, target: int, align_corners: bool, scale: float | None, dtype: DType) -> list[Pair]:
    pitch = _pitch(size, target, align_corners, scale)
    if align_corners:
        position = aten.mul(aten.arange(target, dtype=dtype), pitch)
    else:
        position = aten.sub(_centres(target, pitch, dtype), 0.5)
    position = position if cubic else aten.clamp_min(position, 0)
    return [(_index(whole, size), weight) for whole, weight in neighbours(position, cubic)]


# mode -> how far its filter reaches, and the filter within that reach
_FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bilinear": (1, lambda distance: aten.sub(1, distance)),
    "bicubic": (2, lambda distance: cubic_kernel(distance, -0.5)),
    "lanczos": (3, lambda distance: aten.mul(aten.sinc(distance), aten.sinc(aten.div(distance, 3)))),
}


@remembered
def _antialiased_taps(
    mode: str, size: int, target: int, align_corners: bool, scale: float | None, dtype: DType
) -> list[Pair]:
    """When shrinking, the filter stretches to cover every input."""
    reach, weigh = _FILTERS[mode]
    pitch = 0.0 if align_corners and target == 1 else float(_pitch(size, target, align_corners, scale))
    stretch = max(pitch, 1.0)
    centres = _centres(target, pitch, dtype)
    first = aten.clamp_min(aten.trunc(aten.sub(centres, reach * stretch - 0.5)), 0)
    whole = aten.add(first, aten.unsqueeze(aten.arange(2 * math.ceil(reach * stretch) + 1), 1))
    distance = aten.abs(aten.div(aten.add(aten.sub(whole, centres), 0.5), stretch))
    weights = aten.where(aten.logical_and(aten.lt(distance, reach), aten.lt(whole, size)), weigh(distance), 0.0)
    total = aten.sum(weights, [0])
    weights = aten.div(weights, aten.where(aten.eq(total, 0), 1.0, total))
    return list(zip(aten.unbind(_index(whole, size)), aten.unbind(weights)))


def _in_fixed_point(taps: list[Pair]) -> list[Pair]:
    """torch resizes bytes with one weight for each distinct index, rounded to as many bits as fit in an int16."""
    indices, weights = map(list, zip(*taps))
    for at in range(1, len(taps)):
        moved = aten.where(aten.eq(indices[at - 1], indices[at]), weights[at - 1], 0.0)
        weights[at - 1 : at + 1] = aten.sub(weights[at - 1], moved), aten.add(weights[at], moved)
    largest = aten.amax(aten.stack(weights))
    unit = aten.exp2(aten.clamp_max(aten.ceil(aten.log2(aten.div(2**14 - 0.25, largest))), 22))
    rounded = [aten.trunc(aten.add(aten.mul(weight, unit), aten.sign(weight), alpha=0.5)) for weight in weights]
    return [(index, aten.div(weight, unit)) for index, weight in zip(indices, rounded)]


def _resize_along(
    x: Tensor, dim: int, mode: str, antialias: bool, target: int, align_corners: bool, scale: float | None
) -> Tensor:
    size = x.shape[dim]
    if mode in _NEAREST:
        return aten.index_select(x, dim, _nearest_indices(mode != "nearest", size, target, scale))
    of_bytes = x.dtype == dtypes.UINT8
    geometry = size, target, align_corners, scale, dtypes.FLOAT64 if of_bytes else x.dtype
    taps = _antialiased_taps(mode, *geometry) if antialias else _taps(mode == "bicubic", *geometry)
    taps = _in_fixed_point(taps) if of_bytes else taps
    total, *others = (aten.mul(aten.index_select(x, dim, index), along(weight, dim, x.ndim)) for index, weight in taps)
    for term in others:
        total = aten.add(total, term)
    return cast(aten.add(aten.clamp(total, 0, 255), 0.5), x.dtype) if of_bytes else total


def resize(
    x: Tensor,
    mode: str,
    antialias: bool,
    targets: Sequence[int],
    align_corners: bool | None,
    scales: Sequence[float | None],
) -> Tensor:
    require_rank(f"resizing to {list(targets)}", x, len(targets) + 2)
    for size, target in zip(x.shape[2:], targets):
        require((size > 0) & (target > 0), "cannot resize shape {} to {}: sizes must be positive", x.shape, targets)
    if not (dtypes.is_floating(x.dtype) or x.dtype == dtypes.UINT8):
        raise NotImplementedError(f"resizing does not support tensors of dtype {x.dtype}")
    out = x if mode in _NEAREST else widened(x)
    for dim in reversed(range(2, x.ndim)):
        target, scale = targets[dim - 2], scales[dim - 2]
        if mode == "nearest" and len(targets) == 2 and scale is not None and scale % 1:
            scale = None if target in (x.shape[dim], 2 * x.shape[dim]) and sum(targets) <= _SMALL_IMAGE else scale
        if not proved(target == x.shape[dim]) or (scale is not None and mode in ("bicubic", *_NEAREST)):
            out = _resize_along(out, dim, mode, antialias, target, bool(align_corners), scale)
    return fresh(cast(out, x.dtype), x)


def scaled_size(size: int, scale: float) -> int:
    """Whole arithmetic where that is exact, so that a symbolic size stays a formula."""
    numerator, denominator = float(scale).as_integer_ratio()
    return size * numerator // denominator if denominator <= 1024 else int(size * scale)


_OPERATORS: dict[tuple[str, int, bool], str] = {}  # by mode, count of dimensions and antialiasing


def _declare(name: str, mode: str, count: int, antialias: bool = False) -> None:
    _OPERATORS[mode, count, antialias] = name
    corners = "" if mode in _NEAREST else " bool align_corners,"
    names = ["scales"] if count == 1 else [f"scales_{axis}" for axis in "dhw"[-count:]]
    each_scale = ", ".join(f"float? {each}=None" for each in names)

    @composite(
        f"aten::{name}(Tensor self, SymInt[{count}] output_size,{corners} {each_scale}) -> Tensor",
        traits=Trait.MULTI_PASS,
        layout=IMAGE_FORMAT,
    )
    def to_size(x: Tensor, targets: list[int], *rest: Any) -> Tensor:
        return resize(
            x, mode, antialias, per_dim(targets, count, "output_size"), bool(corners and rest[0]), rest[-count:]
        )

    @composite(
        f"aten::{name}.vec(Tensor input, SymInt[]? output_size,{corners} float[]? scale_factors) -> Tensor",
        traits=Trait.MULTI_PASS,
        layout=IMAGE_FORMAT,
    )
    def to_size_or_scale(x: Tensor, targets: list[int] | None, *rest: Any) -> Tensor:
        require((targets is None) != (rest[-1] is None), "give either output_size or scale_factors")
        scales: list[Any] = [None] * count if rest[-1] is None else per_dim(rest[-1], count, "scale_factors")
        targets = list(map(scaled_size, x.shape[2:], scales)) if targets is None else targets
        return to_size(x, targets, *rest[:-1], *scales)


for _count, _mode in LINEAR_MODES.items():
    _declare(f"upsample_nearest{_count}d", "nearest", _count)
    _declare(f"_upsample_nearest_exact{_count}d", "nearest-exact", _count)
    _declare(f"upsample_{_mode}{_count}d", _mode, _count)
_declare("upsample_bicubic2d", "bicubic", 2)
for _mode in _FILTERS:
    _declare(f"_upsample_{_mode}2d_aa", _mode, 2, antialias=True)

_OPTIONS = 'str mode="nearest", bool? align_corners=None, bool? recompute_scale_factor=None, bool antialias=False'


@composite(
    f"aten::__interpolate.scale_list(Tensor input, int? size=None, float[]? scale_factor=None, {_OPTIONS}) -> Tensor",
    "aten::__interpolate.size_list_scale_list(Tensor input, int[]? size=None, float[]? scale_factor=None,"
    f" {_OPTIONS}) -> Tensor",
    f"aten::__interpolate(Tensor input, int? size=None, float? scale_factor=None, {_OPTIONS}) -> Tensor",
    f"aten::__interpolate.size_list(Tensor input, int[]? size=None, float? scale_factor=None, {_OPTIONS}) -> Tensor",
)
def interpolate(
    x: Tensor,
    size: int | list[int] | None,
    scale: float | list[float] | None,
    mode: str,
    align_corners: bool | None,
    recompute: bool | None,
    antialias: bool,
) -> Tensor:
    def check(condition: bool, message: str, *details: object) -> None:
        require(condition, message, *details, error=ValueError)

    count, unweighted = x.ndim - 2, mode in (*_NEAREST, "area")
    check(align_corners is None or not unweighted, "align_corners does not go with the mode '{}'", mode)
    check((size is None) != (scale is None), "give either size or scale_factor")
    check(size is None or not recompute, "recompute_scale_factor does not go with a size")
    given: Any = scale if size is None else size
    given = [given] * count if isinstance(given, int | float | StagedNumber) else list(given)
    check(len(given) == count, "{} must have one item for each dimension after the second of {}", given, x.shape)
    check(not antialias or (mode in _FILTERS and count == 2), "antialias needs rank 4 and one of {}", list(_FILTERS))
    check(bool(antialias) or mode != "lanczos", "the mode 'lanczos' needs antialias=True")
    known = count in LINEAR_MODES and (unweighted or mode == LINEAR_MODES[count] or (count == 2 and mode in _FILTERS))
    require(known, "there is no mode '{}' for a tensor of rank {}", mode, x.ndim, error=NotImplementedError)
    targets = list(map(scaled_size, x.shape[2:], given)) if size is None else given
    if mode == "area":
        return aten[f"adaptive_avg_pool{count}d"](x, targets)
    scales = given if size is None and not recompute else [None] * count
    corners = [] if mode in _NEAREST else [bool(align_corners)]
    return aten[_OPERATORS[mode, count, bool(antialias)]](x, targets, *corners, *scales)


def _regrouped(x: Tensor, split: Sequence[int], order: Sequence[int], merged: Sequence[int]) -> Tensor:
    """Split the last three dimensions, reorder the parts, and merge them again."""
    leading = x.shape[:-3]
    parts = aten.permute(aten.reshape(x, [*leading, *split]), [*range(len(leading)), *(at - 5 for at in order)])
    return aten.view(aten.clone(parts, memory_format="contiguous_format"), [*leading, *merged])


def _planes(x: Tensor, factor: int) -> tuple[int, ...]:
    require(x.ndim >= 3, "shuffling pixels needs a tensor of rank 3 or more, not shape {}", x.shape)
    require(factor > 0, "the factor must be positive, not {}", factor)
    return x.shape[-3:]


@composite(
    "aten::pixel_shuffle(Tensor self, int upscale_factor) -> Tensor", traits=Trait.SAME_BITS, layout=IMAGE_FORMAT
)
def pixel_shuffle(x: Tensor, n: int) -> Tensor:
    channels, height, width = _planes(x, n)
    require(channels % (n * n) == 0, "{} channels do not divide into blocks of {} by {}", channels, n, n)
    left = channels // (n * n)
    return _regrouped(x, [left, n, n, height, width], [0, 3, 1, 4, 2], [left, height * n, width * n])


@composite(
    "aten::pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor", traits=Trait.SAME_BITS, layout=IMAGE_FORMAT
)
def pixel_unshuffle(x: Tensor, n: int) -> Tensor:
    channels, height, width = _planes(x, n)
    require((height % n == 0) & (width % n == 0), "shape {} does not divide into blocks of {} by {}", x.shape, n, n)
    height, width = height // n, width // n
    return _regrouped(x, [channels, height, n, width, n], [0, 2, 4, 1, 3], [channels * n * n, height, width])


@composite(
    "aten::channel_shuffle(Tensor self, SymInt groups) -> Tensor",
    aliases=["native_channel_shuffle"],
    traits=Trait.SAME_BITS,
    layout=IMAGE_FORMAT,
)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    require(x.ndim >= 3, "channel_shuffle needs a tensor of rank 3 or more, not shape {}", x.shape)
    require(groups > 0, "groups must be positive, not {}", groups)
    batch, channels, *rest = x.shape
    require(channels % groups == 0, "{} channels do not divide into {} groups", channels, groups)
    swapped = aten.transpose(aten.reshape(x, [batch, groups, channels // groups, *rest]), 1, 2)
    return aten.view(aten.clone(swapped, memory_format="contiguous_format"), x.shape)
