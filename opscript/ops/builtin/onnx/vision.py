"""Sampling at computed places, and the operators of object detectors."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import along, item, positions, product, scalar
from opscript.ops.builtin.onnx.windows import Windows
from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import kernel
from opscript.ops.core.operands import Aten, Tensor
from opscript.ops.core.registry import Namespace, aten
from opscript.ops.core.staged import meta, require
from opscript.types import Array, TensorType, dtypes

onnx: Aten = Namespace("onnx")

_INTERPOLATIONS = {"linear": 0, "bilinear": 0, "nearest": 1, "cubic": 2, "bicubic": 2}
_PADDINGS = ("zeros", "border", "reflection")


@onnx_op(
    'GridSample(Tensor X, Tensor grid, *, str mode="linear", str padding_mode="zeros", bool align_corners=False)'
    " -> Tensor",
    mode=_INTERPOLATIONS,
    padding_mode=_PADDINGS,
)
def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    options = _INTERPOLATIONS[mode], _PADDINGS.index(padding), align_corners
    return cast(aten.grid_sampler(cast(x, grid.dtype), grid, *options), x.dtype)


@onnx_op(
    "DeformConv(Tensor X, Tensor W, Tensor offset, Tensor? B=None, Tensor? mask=None, *, int group=1, "
    "int offset_group=1, int[]? kernel_shape=None, int[]? strides=None, int[]? dilations=None, int[]? pads=None)"
    " -> Tensor"
)
def deformable_convolution(
    x: Tensor, weight: Tensor, offset: Tensor, bias: Tensor | None, mask: Tensor | None, *options: Any
) -> Tensor:
    groups, offset_groups, declared, strides, dilations, pads = options
    windows = Windows.over(x.shape, declared or weight.shape[2:], strides, dilations, pads, "NOTSET")
    (batch, channels), places, rank = x.shape[:2], offset.shape[2:], x.ndim - 2
    require(min(groups, offset_groups) > 0 and rank <= 3, "DeformConv needs groups, and at most 3 spatial axes")
    taps, area = product(windows.kernel), product(places)
    offset = aten.reshape(offset, [batch, offset_groups, *windows.kernel, rank, *places])
    coordinates = []
    for axis, (stride, dilation, padding) in enumerate(zip(windows.strides, windows.dilations, windows.before)):
        within = along(aten.mul(positions(windows.kernel[axis]), dilation), axis, 2 * rank)
        corner = along(aten.sub(aten.mul(positions(places[axis]), stride), padding), rank + axis, 2 * rank)
        moved = aten.add(aten.select(offset, 2 + rank, axis), aten.add(corner, within))
        coordinates.append(aten.reshape(moved, [batch, offset_groups, 1, taps * area]))
    samples = _sample(aten.reshape(x, [batch, offset_groups, channels // offset_groups, *x.shape[2:]]), coordinates)
    if mask is not None:
        samples = aten.mul(samples, aten.reshape(mask, [batch, offset_groups, 1, taps * area]))
    filters, terms = weight.shape[0], channels // groups * taps
    sums = aten.matmul(
        aten.reshape(weight, [groups, filters // groups, terms]), aten.reshape(samples, [batch, groups, terms, area])
    )
    result = aten.reshape(sums, [batch, filters, *places])
    return result if bias is None else aten.add(result, along(bias, 1, x.ndim))


def _sample(x: Tensor, coordinates: list[Tensor]) -> Tensor:
    """Interpolate linearly along the last axes, with zeros all around."""
    sizes, flat, terms = x.shape[-len(coordinates) :], aten.flatten(x, -len(coordinates)), []
    for corner in itertools.product((0, 1), repeat=len(coordinates)):
        index, weight = scalar(0), scalar(1)
        for coordinate, step, size in zip(coordinates, corner, sizes):
            tap = aten.add(aten.floor(coordinate), step)
            inside = aten.logical_and(aten.ge(tap, 0), aten.lt(tap, size))
            weight = aten.mul(aten.mul(aten.sub(1, aten.abs(aten.sub(coordinate, tap))), inside), weight)
            index = aten.add(aten.clamp(cast(tap, dtypes.INT64), 0, size - 1), aten.mul(index, size))
        terms.append(aten.mul(aten.gather(flat, -1, aten.expand(index, [*flat.shape[:-1], -1])), weight))
    return functools.reduce(aten.add, terms)


_REGIONS = (
    'Tensor X, Tensor rois, Tensor batch_indices, *, str mode="avg", int output_height=1, int output_width=1, '
    "int sampling_ratio=0, float spatial_scale=1.0"
)


@onnx_op(
    f'RoiAlign({_REGIONS}, str coordinate_transformation_mode="half_pixel") -> Tensor',
    f"RoiAlign.until15({_REGIONS}) -> Tensor",
    mode=("avg", "max"),
    coordinate_transformation_mode=("half_pixel", "output_half_pixel"),
)
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    mode: str,
    height: int,
    width: int,
    ratio: int,
    scale: float,
    transform: str = "",
) -> Tensor:
    require(x.ndim == 4 and boxes.ndim == 2 and min(height, width) > 0, "RoiAlign needs images, boxes and a size")
    require(boxes.shape[0] == images.size, "RoiAlign needs a batch index for each box")
    shifted = transform == "half_pixel"
    corners = aten.sub(aten.mul(boxes, scale), 0.5 * shifted)
    return onnx.pool_regions(x, corners, images, [height, width], ratio, -math.inf if shifted else 1.0, mode == "max")


def _regions_shape(x: Tensor, boxes: Tensor, _: object, size: list[int], *options: object) -> TensorType:
    return meta(x.dtype, [boxes.shape[0], x.shape[1], *size])


@kernel(
    "onnx::pool_regions(Tensor x, Tensor boxes, Tensor images, int[] size, int ratio, float least, bool use_max)"
    " -> Tensor",
    shape=_regions_shape,
)
def pool_regions(
    x: Array, boxes: Array, images: Array, size: list[int], ratio: int, least: float, use_max: bool
) -> Array:
    result = np.zeros((len(boxes), x.shape[1], *size), x.dtype)
    for pooled, (left, top, right, bottom), image in zip(result, boxes, images):
        rows, row_weights = _taps(top, max(bottom - top, least), size[0], ratio, x.shape[2])
        columns, column_weights = _taps(left, max(right - left, least), size[1], ratio, x.shape[3])
        # (channel, output row, sample, neighbour, output column, sample, neighbour)
        terms = x[image][:, rows][..., columns] * np.multiply.outer(row_weights, column_weights)
        if terms.size:
            pooled[...] = terms.max((2, 3, 5, 6)) if use_max else terms.sum((3, 6)).mean((2, 4))
    return result


def _taps(start: Array, length: Array | float, bins: int, ratio: int, size: int) -> tuple[Array, Array]:
    """For each bin and each sample in it, the two neighbours and their weights."""
    count = ratio if ratio > 0 else max(math.ceil(length / bins), 0)
    places = start + (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / max(count, 1)) * (length / bins)
    clamped = places.clip(0, size - 1)
    below = clamped.astype(np.int64)
    weights = np.stack([1 - (clamped - below), clamped - below], -1) * ((places >= -1) & (places <= size))[..., None]
    return np.stack([below, np.minimum(below + 1, size - 1)], -1), weights


@kernel(
    "onnx::NonMaxSuppression(Tensor boxes, Tensor scores, Tensor? max_output_boxes_per_class=None, "
    "Tensor? iou_threshold=None, Tensor? score_threshold=None, *, bool center_point_box=False) -> Tensor",
    shape=lambda *_: meta(dtypes.INT64, [None, 3]),
)
def suppress(
    boxes: Array, scores: Array, most: Array | None, overlap: Array | None, least_score: Array | None, centred: bool
) -> Array:
    require(boxes.shape == (scores.shape[0], scores.shape[2], 4), "the boxes and the scores do not belong together")
    first, second = boxes[..., :2], boxes[..., 2:]
    ends = (first - second / 2, first + second / 2) if centred else (first, second)
    lows, highs = np.minimum(*ends), np.maximum(*ends)
    chosen = []
    for image, kind in np.ndindex(scores.shape[:2]):
        score = scores[image, kind]
        pending = np.flatnonzero(score > item(least_score, -math.inf))
        kept = unsuppressed(
            lows[image], highs[image], pending[np.argsort(-score[pending], kind="stable")], item(overlap, 0)
        )
        chosen += [(image, kind, best) for best in itertools.islice(kept, max(item(most, 0), 0))]
    return np.array(chosen, np.int64).reshape(-1, 3)


def unsuppressed(lows: Array, highs: Array, order: Array, overlap: float) -> Iterator[int]:
    """The boxes, in this order, whose intersection over union with each earlier one of them is at most `overlap`."""
    low, high = (np.ascontiguousarray(corners[order].T) for corners in (lows, highs))
    area, is_left = (high - low).prod(0), np.ones(len(order), bool)
    for best, index in enumerate(order):
        if is_left[best]:
            yield index
            sides = np.minimum(high[:, best:], high[:, best, None]) - np.maximum(low[:, best:], low[:, best, None])
            shared = np.multiply(*np.maximum(sides, 0))
            is_left[best:] &= ~(shared / (area[best] + area[best:] - shared) > overlap)
