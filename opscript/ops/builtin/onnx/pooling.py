"""Pooling."""

from typing import Any

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import extremes, items, pad_constant, positions, product
from opscript.ops.builtin.onnx.windows import AUTO_PADS, WINDOW, Windows, per_axis
from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import proved, require
from opscript.types import dtypes

_POOL = f"bool ceil_mode=False, int[] kernel_shape, {WINDOW}"


def _windows(x: Tensor, ceil_mode: bool, *window: Any) -> Windows:
    windows = Windows.over(x.shape, *window)
    return windows.rounded_up() if ceil_mode else windows


def _spatial_axes(x: Tensor) -> list[int]:
    require(x.ndim > 2, "pooling needs a tensor of rank 3 or more")
    return list(range(2, x.ndim))


@onnx_op(f"MaxPool(Tensor X, *, bool storage_order=False, {_POOL}) -> Tensor", auto_pad=AUTO_PADS)
def max_pool(x: Tensor, _: bool, *options: Any) -> Tensor:
    windows = _windows(x, *options)
    return aten.amax(windows.of(x, extremes(x.dtype)[0]), windows.kernel_axes)


@onnx_op(
    f"MaxPool.full(Tensor X, *, bool storage_order=False, {_POOL}) -> (Tensor Y, Tensor Indices)", auto_pad=AUTO_PADS
)
def max_pool_with_indices(x: Tensor, column_major: bool, *options: Any) -> Pair:
    windows, order = _windows(x, *options), list(range(x.ndim))
    if column_major:
        order[2:] = reversed(order[2:])
    offsets = aten.permute(aten.reshape(positions(x.size), [x.shape[axis] for axis in order]), order)
    values, offsets = (
        aten.flatten(windows.of(source, fill), x.ndim) for source, fill in ((x, extremes(x.dtype)[0]), (offsets, -1))
    )
    best = aten.amax(values, [-1], True)
    # Padding may tie with the best element, and must not be the one that is chosen.
    wins = aten.logical_and(aten.logical_or(aten.eq(values, best), aten.ne(values, values)), aten.ge(offsets, 0))
    chosen = aten.gather(offsets, -1, aten.argmax(cast(wins, dtypes.UINT8), -1, True))
    return aten.select(best, -1, 0), aten.select(chosen, -1, 0)


@onnx_op(f"AveragePool(Tensor X, *, bool count_include_pad=False, {_POOL}) -> Tensor", auto_pad=AUTO_PADS)
def average_pool(x: Tensor, count_padding: bool, ceil_mode: bool, *window: Any) -> Tensor:
    windows, wide = _windows(x, ceil_mode, *window), dtypes.for_arithmetic(x.dtype)
    sums = aten.sum(windows.of(cast(x, wide), 0), windows.kernel_axes)
    unpadded = all(proved(amount <= 0) for amount in (*windows.before, *windows.after))
    # What rounding up adds is no padding to torch and onnxruntime. For dilated windows the standard's tests count it.
    if unpadded or (count_padding and (not ceil_mode or max(windows.dilations) > 1)):
        return cast(aten.div(sums, product(windows.kernel)), x.dtype)
    counted = aten.full([1, 1, *windows.sizes], 1, dtype=wide)
    if count_padding:
        asked = Windows.over(x.shape, *window)
        counted = pad_constant(counted, asked.before, asked.after, 1)
        added = [whole - part for whole, part in zip(windows.after, asked.after)]
        windows = windows._replace(before=[0] * len(added), after=added)
    return cast(aten.div(sums, aten.sum(windows.of(counted, 0), windows.kernel_axes)), x.dtype)


def norm(x: Tensor, p: int, axes: list[int], keep: bool) -> Tensor:
    require(p > 0, "a norm needs a positive p, not {}", p)
    powers = aten.pow(aten.abs(widened(x)), p)
    return cast(aten.pow(aten.sum(powers, axes, keep), 1 / p), x.dtype)


@onnx_op(f"LpPool(Tensor X, *, int p=2, {_POOL}) -> Tensor", auto_pad=AUTO_PADS)
def lp_pool(x: Tensor, p: int, *options: Any) -> Tensor:
    windows = _windows(x, *options)
    return norm(windows.of(x, 0), p, windows.kernel_axes, False)


@onnx_op("GlobalMaxPool(Tensor X) -> Tensor")
def global_max_pool(x: Tensor) -> Tensor:
    return aten.amax(x, _spatial_axes(x), True)


@onnx_op("GlobalAveragePool(Tensor X) -> Tensor")
def global_average_pool(x: Tensor) -> Tensor:
    return aten.mean(x, _spatial_axes(x), True)


@onnx_op("GlobalLpPool(Tensor X, *, int p=2) -> Tensor")
def global_lp_pool(x: Tensor, p: int) -> Tensor:
    return norm(x, p, _spatial_axes(x), True)


@onnx_op(
    "MaxUnpool(Tensor X, Tensor I, Tensor? output_shape=None, *, int[] kernel_shape, int[]? strides=None, "
    "int[]? pads=None) -> Tensor"
)
def max_unpool(
    x: Tensor,
    offsets: Tensor,
    shape: Tensor | None,
    kernel: list[int],
    strides: list[int] | None,
    pads: list[int] | None,
) -> Tensor:
    rank = len(_spatial_axes(x))
    strides, pads = per_axis("strides", strides, rank, 1), per_axis("pads", pads, 2 * rank, 0)
    axes = zip(x.shape[2:], per_axis("kernel_shape", kernel, rank, 1), strides, pads, pads[rank:])
    sizes = items(shape) or [*x.shape[:2], *((n - 1) * stride + k - first - last for n, k, stride, first, last in axes)]
    canvas = aten.full([product(sizes)], 0, dtype=x.dtype)
    return aten.reshape(aten.scatter(canvas, 0, aten.flatten(offsets), aten.flatten(x)), sizes)
