"""Convolution, and the operators that move windows into columns and back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.aten._common import widened
from opscript.ops.builtin.aten._operands import require_dtype, require_rank, require_same_dtype, require_shape
from opscript.ops.builtin.aten._sliding import (
    Slide,
    overlap_add,
    padded,
    padded_array,
    per_dim,
    slides,
    taps_view,
    windows,
)
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.layouts import CONTIGUOUS, image_format
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import meta, require
from opscript.types import Array, TensorType

_COLUMN_BYTES = 1 << 21  # how much of the unfolded input exists at a time: it should stay in the cache


def _plan(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> tuple[list[Slide], list[int]]:
    """Check a convolution; returns how its windows move, and the shape of its result."""
    stride, padding, dilation, transposed, output_padding, groups = options
    require_rank("convolution's weight", weight, 3, 4, 5)
    require_rank("convolution with this weight", x, weight.ndim)
    require_same_dtype("convolution", x, weight, bias)
    require_dtype("convolution", x, "ifc")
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


def _convolution_rule(x: Tensor, *rest: Any) -> TensorType:
    return meta(x.dtype, _plan(x, *rest)[1])


@kernel(
    "aten::convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation,"
    " bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor",
    shape=_convolution_rule,
    traits=Trait.PRIMITIVE | Trait.MULTI_PASS,
    layout=image_format(0, 1),
)
def convolution(x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    steps, shape = _plan(x, weight, bias, *options)
    *_, transposed, _, groups = options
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


def _convolve(count: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """`convolution` in `count` dimensions, of a batch or of one image, with every option spelled out."""
    stride, padding, dilation, transposed, output_padding, groups = options
    require_rank(f"a convolution in {count} dimensions", x, count + 1, count + 2)
    require_rank("its weight", weight, count + 2)
    stride, dilation = per_dim(stride, count, "stride"), per_dim(dilation, count, "dilation")
    padding, output_padding = per_dim(padding, count, "padding"), per_dim(output_padding, count, "output_padding")
    batch = x if x.ndim == count + 2 else aten.unsqueeze(x, 0)
    out = aten.convolution(batch, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    return out if batch is x else aten.select(out, 0, 0)


_COMMON = "Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation"
_TUNING = "SymInt groups, bool benchmark, bool deterministic, bool cudnn_enabled"


@composite(
    f"aten::_convolution({_COMMON}, bool transposed, SymInt[] output_padding, {_TUNING}, bool allow_tf32) -> Tensor",
    f"aten::_convolution.deprecated({_COMMON}, bool transposed, int[] output_padding, {_TUNING}) -> Tensor",
)
def tuned_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return _convolve(weight.ndim - 2, x, weight, bias, *options[:6])


@composite(
    "aten::_convolution_mode(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, str padding,"
    " SymInt[] dilation, SymInt groups) -> Tensor"
)
def convolution_mode(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: str, dilation: list[int], groups: int
) -> Tensor:
    require(padding in ("valid", "same"), "padding must be 'valid' or 'same', not {!r}", padding)
    require_rank("convolution's weight", weight, 3, 4, 5)
    count, amounts = weight.ndim - 2, [0]
    if padding == "same":
        steps = slides(count, weight.shape[2:], stride, [0], dilation)
        for step in steps:
            require(step.stride == 1, "padding='same' needs a stride of 1, not {}", stride)
        amounts = [(step.span - 1) // 2 for step in steps]
        x = padded(x, [(0, (step.span - 1) % 2) for step in steps])
    return _convolve(count, x, weight, bias, stride, amounts, dilation, False, [0], groups)


def _declare_convolutions(n: int) -> None:
    start = f"Tensor input, Tensor weight, Tensor? bias=None, SymInt[{n}] stride=1"
    padding, dilation, groups = f"SymInt[{n}] padding=0", f"SymInt[{n}] dilation=1", "SymInt groups=1"

    @composite(f"aten::conv{n}d({start}, {padding}, {dilation}, {groups}) -> Tensor", traits=Trait.MULTI_PASS)
    def conv(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        groups: int,
    ) -> Tensor:
        return _convolve(n, x, weight, bias, stride, padding, dilation, False, [0], groups)

    @composite(
        f'aten::conv{n}d.padding({start}, str padding="valid", {dilation}, {groups}) -> Tensor', traits=Trait.MULTI_PASS
    )
    def conv_with_mode(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
        require_rank(f"conv{n}d's weight", weight, n + 2)
        return convolution_mode(x, weight, *options)

    name = f"aten::conv_transpose{n}d{'.input' if n > 1 else ''}"

    @composite(
        f"{name}({start}, {padding}, SymInt[{n}] output_padding=0, {groups}, {dilation}) -> Tensor",
        traits=Trait.MULTI_PASS,
    )
    def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        stride, padding, output_padding, groups, dilation = options
        return _convolve(n, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


for _count in (1, 2, 3):
    _declare_convolutions(_count)


@composite("aten::conv_tbc(Tensor self, Tensor weight, Tensor bias, int pad=0) -> Tensor", traits=Trait.MULTI_PASS)
def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Tensor:
    out = aten.conv1d(aten.permute(x, [1, 2, 0]), aten.permute(weight, [2, 1, 0]), bias, [1], [pad])
    return aten.contiguous(aten.permute(out, [2, 0, 1]))


_WINDOW = "int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride"


@composite(f"aten::im2col(Tensor self, {_WINDOW}) -> Tensor", traits=Trait.MULTI_PASS, layout=CONTIGUOUS)
def im2col(x: Tensor, taps: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    require_rank("im2col", x, 3, 4)
    steps = slides(2, taps, stride, padding, dilation)
    counts = [step.positions(size) for step, size in zip(steps, x.shape[-2:])]
    columns = aten.clone(
        aten.permute(windows(x, steps, 0), [*range(x.ndim - 2), -2, -1, -4, -3]),
        memory_format="contiguous_format",
    )
    return aten.view(columns, [*x.shape[:-3], math.prod(columns.shape[-5:-2]), math.prod(counts)])


def _col2im_plan(
    x: Tensor, sizes: list[int], taps: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> tuple[Any, ...]:
    require_rank("col2im", x, 2, 3)
    steps, sizes = slides(2, taps, stride, padding, dilation), per_dim(sizes, 2, "output_size")
    counts, area = [step.positions(size) for step, size in zip(steps, sizes)], steps[0].taps * steps[1].taps
    fits = (x.shape[-2] % area == 0) & (x.shape[-1] == math.prod(counts))
    require(fits, "col2im: shape {} does not hold {} windows of size {}", x.shape, counts, taps)
    return steps, [*x.shape[:-2], x.shape[-2] // area], counts, sizes


def _col2im_rule(x: Tensor, *options: Any) -> TensorType:
    _, leading, _, sizes = _col2im_plan(x, *options)
    return meta(x.dtype, [*leading, *sizes])


def _col2im(x: Array, *options: list[int]) -> Array:
    steps, leading, counts, sizes = _col2im_plan(x, *options)
    return overlap_add(x.reshape(*leading, *(step.taps for step in steps), *counts), steps, sizes)


@composite(
    f"aten::col2im(Tensor self, SymInt[2] output_size, {_WINDOW}) -> Tensor",
    fast=_col2im,
    shape=_col2im_rule,
    traits=Trait.MULTI_PASS,
)
def col2im(x: Tensor, *options: list[int]) -> Tensor:
    steps, leading, counts, sizes = _col2im_plan(x, *options)
    area, places = math.prod(sizes), []
    for step, count, size in zip(steps, counts, sizes):
        starts = aten.sub(aten.mul(aten.arange(step.taps), step.dilation), step.padding)
        place = aten.add(aten.unsqueeze(starts, 1), aten.arange(count), alpha=step.stride)
        places.append(aten.where(aten.eq(aten.clamp(place, 0, size - 1), place), place, area))
    rows, columns = aten.reshape(places[0], [-1, 1, counts[0], 1]), aten.unsqueeze(places[1], 1)
    # What falls in the padding goes to one spare element at the end.
    targets = aten.flatten(aten.clamp_max(aten.add(columns, rows, alpha=sizes[1]), area))
    parts = aten.reshape(x, [*leading, targets.size])
    sums = aten.index_add(aten.new_zeros(x, [*leading, area + 1]), -1, targets, parts)
    return aten.reshape(aten.contiguous(aten.narrow(sums, -1, 0, area)), [*leading, *sizes])
