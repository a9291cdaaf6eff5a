"""Pooling over regions of interest, and sampling at learnt offsets.

A region is a row of an image's index, then left, top, right and bottom. In the position-sensitive forms, each bin of
the result has channels of its own.
"""

from collections.abc import Iterator

import numpy as np

from opscript.ops.builtin.onnx.vision import onnx
from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import meta, require
from opscript.types import Array, TensorType, dtypes

_REGIONS = "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"


def _channels(x: Tensor, rois: Tensor, height: int, width: int, by_position: bool) -> int:
    """How many the result has."""
    require(x.ndim == 4, "regions are pooled from images of rank 4, not {}", x.ndim)
    require(rois.ndim == 2 and rois.shape[1] == 5, "regions must have shape [n, 5], not {}", rois.shape)
    require(x.dtype == rois.dtype and dtypes.is_floating(x.dtype), "images and regions must have one floating dtype")
    require((height > 0) & (width > 0), "the pooled size must be positive, not {} by {}", height, width)
    bins = height * width if by_position else 1
    require(x.shape[1] % bins == 0, "{} channels do not divide into {} bins", x.shape[1], bins)
    return x.shape[1] // bins


def _taps(start: Tensor, end: Tensor, bins: int, ratio: int, size: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each bin of each region reads, and their weights: two for each sample."""
    length = aten.sub(end, start) if aligned else aten.clamp_min(aten.sub(end, start), 1)
    fractions = aten.div(aten.add(aten.arange(bins * ratio, dtype=start.dtype), 0.5), bins * ratio)
    places = aten.unsqueeze(aten.add(start, aten.mul(length, fractions)), 2)
    inside = aten.logical_and(aten.ge(places, -1), aten.le(places, size))
    places = aten.where(inside, aten.clamp(places, 0, size - 1), 0)
    pixels = aten.add(aten.floor(places), aten.arange(2))
    weights = aten.mul(aten.div(aten.sub(1, aten.abs(aten.sub(places, pixels))), ratio), inside)
    shape = [start.shape[0], bins, 2 * ratio]
    return aten.reshape(aten.clamp_max(cast(pixels, dtypes.INT64), size - 1), shape), aten.reshape(weights, shape)


def _align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool, by_position: bool
) -> Tensor:
    channels, count = _channels(x, rois, height, width, by_position), rois.shape[0]
    rois, (batch, _, rows, columns) = cast(rois, dtypes.promote(rois.dtype, dtypes.FLOAT32)), x.shape
    images = cast(aten.select(rois, 1, 0), dtypes.INT64)
    corners = aten.sub(aten.mul(aten.slice(rois, 1, 1), scale), 0.5 if aligned else 0.0)
    if ratio <= 0:  # each region has its own number of samples
        pooled = onnx.pool_regions(x, corners, images, [height, width], 0, -np.inf if aligned else 1.0, False)
        if by_position:
            pooled = aten.diagonal(aten.reshape(pooled, [count, channels, height * width, height * width]), 0, 2, 3)
        return aten.contiguous(aten.reshape(pooled, [count, channels, height, width]))
    left, top, right, bottom = aten.unbind(aten.unsqueeze(corners, 2), 1)
    down = (
        aten.reshape(each, [count, height, 1, 2 * ratio, 1])
        for each in _taps(top, bottom, height, ratio, rows, aligned)
    )
    across = (
        aten.reshape(each, [count, 1, width, 1, 2 * ratio])
        for each in _taps(left, right, width, ratio, columns, aligned)
    )
    (row, row_weights), (column, column_weights) = down, across
    planes, bins = aten.reshape(images, [count, 1, 1, 1, 1]), height * width if by_position else 1
    if by_position:
        planes = aten.add(aten.mul(planes, bins), aten.reshape(aten.arange(bins), [height, width, 1, 1]))
    # With the channels last, each tap reads one run of memory.
    table = aten.permute(aten.reshape(x, [batch, channels, bins * rows * columns]), [0, 2, 1])
    table = aten.contiguous(aten.reshape(table, [batch * bins * rows * columns, channels]))
    pixels = aten.embedding(table, aten.add(aten.mul(aten.add(aten.mul(planes, rows), row), columns), column))
    pooled = aten.sum(aten.mul(pixels, aten.unsqueeze(aten.mul(row_weights, column_weights), 5)), [3, 4])
    return aten.contiguous(cast(aten.permute(pooled, [0, 3, 1, 2]), x.dtype))


@composite(f"torchvision::roi_align({_REGIONS}, int sampling_ratio, bool aligned) -> Tensor", traits=Trait.MULTI_PASS)
def roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    return _align(x, rois, scale, height, width, ratio, aligned, False)


@composite(f"torchvision::ps_roi_align({_REGIONS}, int sampling_ratio) -> (Tensor, Tensor)", traits=Trait.MULTI_PASS)
def ps_roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int) -> tuple[Tensor, Tensor]:
    pooled = _align(x, rois, scale, height, width, ratio, True, True)
    return pooled, _channels_read(pooled)


def _channels_read(pooled: Tensor) -> Tensor:
    _, channels, height, width = pooled.shape
    numbers = aten.reshape(aten.arange(channels * height * width, dtype=dtypes.INT32), [channels, height, width])
    return aten.clone(aten.expand(numbers, pooled.shape), memory_format="contiguous_format")


def _pooled_types(x: Tensor, rois: Tensor, height: int, width: int, by_position: bool) -> tuple[TensorType, TensorType]:
    shape = [rois.shape[0], _channels(x, rois, height, width, by_position), height, width]
    return meta(x.dtype, shape), meta(dtypes.INT32, shape)


def _windows(
    x: Array, rois: Array, scale: float, size: tuple[int, int], is_inclusive: bool
) -> Iterator[tuple[int, int, int, int, int, Array]]:
    """For each bin that has pixels: its region, row and column, its first pixel's row and column, and its pixels."""
    dtype = dtypes.promote(rois.dtype, dtypes.FLOAT32)
    corners = rois[:, 1:].astype(dtype) * dtype.type(scale)
    corners = np.trunc(corners + np.copysign(0.5, corners, dtype=np.float64))  # C rounds halves away from zero
    spans = []
    for axis, bins, limit in zip((1, 0), size, x.shape[2:]):
        start, end = corners[:, axis, None], corners[:, axis + 2, None]
        edges = np.arange(bins + 1, dtype=dtype) * (np.maximum(end - start + is_inclusive, 1).astype(dtype) / bins)
        bounds = np.stack([np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])], -1) + start[..., None]
        spans.append(np.nan_to_num(bounds).clip(0, limit - (not is_inclusive)).astype(np.int64).tolist())
    for region, (image, down, across) in enumerate(zip(rois[:, 0].astype(np.int64), *spans)):
        require(
            0 <= image < len(x), "region {} is in image {}, and there are {}", region, image, len(x), error=IndexError
        )
        for row, column in np.ndindex(size):
            (top, bottom), (left, right) = down[row], across[column]
            if top < bottom and left < right:
                yield region, row, column, top, left, x[image, :, top:bottom, left:right]


@kernel(
    f"torchvision::roi_pool({_REGIONS}) -> (Tensor, Tensor)",
    shape=lambda x, rois, _, height, width: _pooled_types(x, rois, height, width, False),
)
def roi_pool(x: Array, rois: Array, scale: float, height: int, width: int) -> tuple[Array, Array]:
    channels = np.arange(_channels(x, rois, height, width, False))
    pooled = np.zeros((len(rois), len(channels), height, width), x.dtype)
    places = np.full(pooled.shape, -1, np.int32)
    for region, row, column, top, left, pixels in _windows(x, rois, scale, (height, width), True):
        down, across = np.divmod(pixels.reshape(len(channels), pixels[:1].size or 1).argmax(1), pixels.shape[2])
        pooled[region, :, row, column] = pixels[channels, down, across]
        places[region, :, row, column] = (top + down) * x.shape[3] + left + across
    return pooled, places


@kernel(
    f"torchvision::ps_roi_pool({_REGIONS}) -> (Tensor, Tensor)",
    shape=lambda x, rois, _, height, width: _pooled_types(x, rois, height, width, True),
)
def ps_roi_pool(x: Array, rois: Array, scale: float, height: int, width: int) -> tuple[Array, Tensor]:
    channels = _channels(x, rois, height, width, True)
    pooled = np.zeros((len(rois), channels, height, width), x.dtype)
    for region, row, column, _, _, pixels in _windows(x, rois, scale, (height, width), False):
        pooled[region, :, row, column] = pixels[row * width + column :: height * width].mean((1, 2))
    return pooled, _channels_read(pooled)


@composite(
    "torchvision::deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h,"
    " SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups,"
    " SymInt offset_groups, bool use_mask) -> Tensor",
    traits=Trait.MULTI_PASS,
)
def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: int) -> Tensor:
    strides, pads, dilations, (groups, offset_groups, use_mask) = options[:2], options[2:4], options[4:6], options[6:]
    require(x.ndim == weight.ndim == offset.ndim == 4, "deform_conv2d needs images, weights and offsets of rank 4")
    require((strides[0] > 0) & (strides[1] > 0), "the strides must be positive")
    for size, window, stride, pad, gap, places in zip(
        x.shape[2:], weight.shape[2:], strides, pads, dilations, offset.shape[2:]
    ):
        wanted = (size + 2 * pad - gap * (window - 1) - 1) // stride + 1
        require(places == wanted, "the offsets have {} places along a side, and the result {}", places, wanted)
    windows = {"strides": list(strides), "dilations": list(dilations), "pads": [*pads, *pads]}
    return onnx.DeformConv(
        x, weight, offset, bias, mask if use_mask else None, group=groups, offset_group=offset_groups, **windows
    )
