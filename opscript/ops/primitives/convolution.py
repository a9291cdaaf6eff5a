"""Convolution in any number of dimensions, direct or transposed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.ops.core.accumulation import widened
from opscript.ops.core.checks import require_dtype, require_rank, require_same_dtype, require_shape
from opscript.ops.core.declare import primitive
from opscript.ops.core.layouts import image_format
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.prepared import prepared
from opscript.ops.core.staged import meta, require
from opscript.ops.primitives.sliding import (
    Slide,
    overlap_add,
    padded_array,
    per_dim,
    slides,
    taps_view,
    unfolding,
)
from opscript.types import Array, TensorType

_COLUMN_BYTES = 1 << 21  # how much of the unfolded input exists at a time: it should stay in the cache


def convolution_geometry(
    x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> tuple[list[Slide], list[int]]:
    """Check a convolution's sizes; returns how its windows move, and the shape of its result."""
    stride, padding, dilation, transposed, output_padding, groups = options
    require_rank("convolution's weight", weight, 3, 4, 5)
    require_rank("convolution with this weight", x, weight.ndim)
    require(groups > 0, "groups must be positive, not {}", groups)
    (batch, channels, *sizes), (whole, grouped, *taps) = x.shape, weight.shape
    steps = slides(len(taps), taps, stride, padding, dilation)
    inputs, outputs = (whole, grouped * groups) if transposed else (grouped * groups, whole)
    fits = (whole % groups == 0) & (channels == inputs)
    require(fits, "a weight of shape {} in {} groups does not fit an input of shape {}", weight.shape, groups, x.shape)
    if bias is not None:
        require_shape("convolution's bias", bias, (outputs,))
    if not transposed:
        return steps, [batch, outputs, *(step.positions(size) for step, size in zip(steps, sizes))]
    shape = [batch, outputs]
    for step, size, extra in zip(steps, sizes, per_dim(output_padding, len(taps), "output_padding")):
        fits = (extra >= 0) & ((extra < step.stride) | (extra < step.dilation))
        require(fits, "output_padding {} must be less than the stride or the dilation, and not negative", extra)
        shape.append((size - 1) * step.stride + step.span - 2 * step.padding + extra)
        require((size > 0) & (shape[-1] > 0), "an input of shape {} is too small for padding {}", x.shape, padding)
    return steps, shape


def _plan(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> tuple[list[Slide], list[int]]:
    require_same_dtype("convolution", x, weight, bias)
    require_dtype("convolution", x, "ifc")
    return convolution_geometry(x, weight, bias, *options)


def _convolution_rule(x: Tensor, *rest: Any) -> TensorType:
    return meta(x.dtype, _plan(x, *rest)[1])


@primitive(
    "aten::convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation,"
    " bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor",
    shape=_convolution_rule,
    traits=Trait.MULTI_PASS,
    layout=image_format(0, 1),
)
@prepared
def convolution(x: Array, weight: Array, bias: Array | None, *options: Any) -> Callable[..., Array]:
    steps, shape = _plan(x, weight, bias, *options)
    *_, transposed, _, groups = options
    unfolded = weight.size // max(len(weight), 1) * groups * shape[0] * math.prod(shape[2:])
    if (
        not transposed
        and x.dtype.char in "fd"
        and x.size
        and weight.size
        and 0 < unfolded * x.itemsize <= _COLUMN_BYTES
    ):
        return _in_one_product(x, steps, shape, groups)
    return lambda x, weight, bias, *_: _convolve(x, weight, bias, steps, shape, transposed, groups)


def _in_one_product(example: Array, steps: Sequence[Slide], shape: Sequence[int], groups: int) -> Callable[..., Array]:
    unfold = unfolding(example, steps, shape[2:])
    filters, columns = (groups, shape[1] // groups, -1), (shape[0], groups, -1, math.prod(shape[2:]))

    def run(x: Array, weight: Array, bias: Array | None, *_: object) -> Array:
        out: Array = np.matmul(weight.reshape(filters), unfold(x).reshape(columns))
        if bias is not None:
            out += bias.reshape(filters)
        return out.reshape(shape)

    return run


def _convolve(
    x: Array,
    weight: Array,
    bias: Array | None,
    steps: Sequence[Slide],
    shape: Sequence[int],
    transposed: bool,
    groups: int,
) -> Array:
    if x.size and weight.size:
        out = (_scatter if transposed else _gather)(widened(x), widened(weight), steps, shape, groups)
    else:
        out = np.zeros(shape, x.dtype)
    if bias is not None:
        out += bias.reshape(-1, *[1] * len(steps))
    return out.astype(x.dtype, copy=False)


def _gather(x: Array, weight: Array, steps: Sequence[Slide], shape: Sequence[int], groups: int) -> Array:
    """Unfold a few images, or a band of one, into columns, and multiply them by the filters."""
    batch, _, rows, *others = shape
    filters = weight.reshape(groups, len(weight) // groups, -1)
    depth, width = filters.shape[2], math.prod(others)
    view = taps_view(padded_array(x, [(step.padding, step.padding) for step in steps]), steps, shape[2:])
    out = np.empty((batch, groups, filters.shape[1], rows * width), x.dtype)
    budget = max(_COLUMN_BYTES, 2 * weight.nbytes) // (depth * width * x.itemsize)  # in rows of one group
    band = max(1, min(rows, budget))
    together = max(1, min(groups, budget // rows))
    images = max(1, budget // (rows * groups))
    channels, taps = weight.shape[1], (slice(None),) * len(steps)
    for image in range(0, batch, images):
        for group in range(0, groups, together):
            for row in range(0, rows, band):
                target = out[image : image + images, group : group + together, :, row * width : (row + band) * width]
                part = view[image : image + images, group * channels : (group + together) * channels]
                columns = part[:, :, *taps, row : row + band].reshape(*target.shape[:2], depth, -1)
                np.matmul(filters[group : group + together], columns, out=target)
    return out.reshape(shape)


def _scatter(x: Array, weight: Array, steps: Sequence[Slide], shape: Sequence[int], groups: int) -> Array:
    filters = weight.reshape(groups, len(weight) // groups, -1).mT
    columns = np.matmul(filters, x.reshape(len(x), groups, filters.shape[2], -1))
    return overlap_add(columns.reshape(*shape[:2], *weight.shape[2:], *x.shape[2:]), steps, shape[2:])
