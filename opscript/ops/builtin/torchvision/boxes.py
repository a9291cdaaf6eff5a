"""Overlaps of boxes."""

import math

import numpy as np

from opscript.ops.builtin.onnx.vision import unsuppressed
from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import meta, require
from opscript.types import Array, dtypes


@kernel(
    "torchvision::nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    shape=lambda *_: meta(dtypes.INT64, [None]),
)
def nms(boxes: Array, scores: Array, threshold: float) -> Array:
    message = "nms needs boxes of shape [n, 4] and scores of shape [n], not {} and {}"
    require(scores.ndim == 1 and boxes.shape == (len(scores), 4), message, boxes.shape, scores.shape)
    require(boxes.dtype == scores.dtype or not scores.size, "nms needs boxes and scores of one dtype")
    order = np.asarray(aten.argsort(scores, stable=True, descending=True))
    return np.fromiter(unsuppressed(boxes[:, :2], boxes[:, 2:], order, threshold), np.int64)


@composite("torchvision::box_iou_rotated(Tensor boxes1, Tensor boxes2) -> Tensor", traits=Trait.MULTI_PASS)
def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """A box is its centre, width, height and angle. One's outline, pressed into the other, bounds the overlap."""
    for boxes in (boxes1, boxes2):
        require(boxes.ndim == 2 and boxes.shape[1] == 5, "rotated boxes must have shape [n, 5], not {}", boxes.shape)
    x1, y1, w1, h1, angle1 = aten.unbind(aten.reshape(cast(boxes1, dtypes.FLOAT64), [boxes1.shape[0], 1, 1, 5]), 3)
    x2, y2, w2, h2, angle2 = aten.unbind(aten.reshape(cast(boxes2, dtypes.FLOAT64), [1, boxes2.shape[0], 1, 5]), 3)
    centre = _turned(aten.sub(x2, x1), aten.sub(y2, y1), aten.neg(angle1))

    def corners(first: int) -> list[Tensor]:
        """The second box's, in the first one's frame."""
        number = aten.remainder(aten.arange(first, first + 4), 4)
        is_right, is_low = aten.eq(aten.floor_divide(aten.add(number, 1), 2), 1), aten.ge(number, 2)
        offsets = (
            aten.mul(aten.sub(cast(is_right, w2.dtype), 0.5), w2),
            aten.mul(aten.sub(cast(is_low, h2.dtype), 0.5), h2),
        )
        return [aten.add(*pair) for pair in zip(centre, _turned(*offsets, aten.sub(angle2, angle1)))]

    (start_x, start_y), (end_x, end_y) = corners(0), corners(1)
    top, bottom = (_within(y, aten.div(h1, 2)) for y in (start_y, end_y))
    rise = aten.sub(end_y, start_y)
    slope = aten.where(aten.eq(rise, 0), 0.0, aten.div(aten.sub(end_x, start_x), rise))
    top_x, bottom_x = (aten.add(start_x, aten.mul(aten.sub(y, start_y), slope)) for y in (top, bottom))
    strips = aten.mul(_mean_within(top_x, bottom_x, aten.div(w1, 2)), aten.sub(bottom, top))
    overlap = aten.abs(aten.sum(strips, [2], True))
    union = aten.sub(aten.add(aten.mul(w1, h1), aten.mul(w2, h2)), overlap)
    return cast(aten.squeeze(aten.where(aten.gt(union, 0), aten.div(overlap, union), 0.0), 2), dtypes.FLOAT32)


def _turned(x: Tensor, y: Tensor, degrees: Tensor) -> tuple[Tensor, Tensor]:
    """Anticlockwise in an image, whose y goes down."""
    radians = aten.mul(degrees, math.pi / 180)
    cos, sin = aten.cos(radians), aten.sin(radians)
    return aten.add(aten.mul(x, cos), aten.mul(y, sin)), aten.sub(aten.mul(y, cos), aten.mul(x, sin))


def _within(x: Tensor, bound: Tensor) -> Tensor:
    return aten.minimum(aten.maximum(x, aten.neg(bound)), bound)


def _mean_within(start: Tensor, end: Tensor, bound: Tensor) -> Tensor:
    """The mean of `_within` from `start` to `end`, weighted by the lengths inside and on either side."""
    first, last = _within(start, bound), _within(end, bound)
    above = aten.sub(aten.maximum(end, bound), aten.maximum(start, bound))
    below = aten.sub(aten.minimum(end, aten.neg(bound)), aten.minimum(start, aten.neg(bound)))
    inside = aten.mul(aten.sub(last, first), aten.div(aten.add(first, last), 2))
    total = aten.add(inside, aten.mul(aten.sub(above, below), bound))
    return aten.where(aten.eq(start, end), first, aten.div(total, aten.sub(end, start)))
