"""Convolution, and the operators that move windows into columns and back."""

import math
from typing import Any

import numpy as np

from opscript.ops.core.checks import require_rank
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten, declared
from opscript.ops.core.staged import CURRENT, meta, require
from opscript.ops.primitives import convolution  # noqa: F401 (loads with this family)
from opscript.ops.primitives.sliding import (
    overlap_add,
    padded,
    per_dim,
    slides,
    windows,
)
from opscript.types import Array, TensorType

_CONVOLUTION = declared("aten::convolution")


def _convolve(count: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """`convolution` in `count` dimensions, of a batch or of one image, with every option spelled out."""
    if type(x) is np.ndarray and x.ndim == weight.ndim == count + 2 and CURRENT.get() is None:
        return _CONVOLUTION.kernel(x, weight, bias, *options)  # type: ignore[no-any-return]  # it checks the rest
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
def tuned_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> Tensor:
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
    def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> Tensor:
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
