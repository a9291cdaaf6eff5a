"""The derivatives of matrix products and convolutions."""

from __future__ import annotations

import math

from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import proved
from opscript.ops.derivatives.rules import Gradients, adjoint, conjugate, derivative
from opscript.ops.primitives.sliding import Slide, slides, windows


def _rows(x: Tensor) -> Tensor:
    return aten.reshape(x, [math.prod(x.shape[:-1]), x.shape[-1]])


@derivative("matmul")
def _matmul(g: Tensor, _: Tensor, a: Tensor, b: Tensor) -> Gradients:
    left, right = a, b
    if b.ndim == 1:
        g, right = aten.unsqueeze(g, -1), aten.unsqueeze(b, -1)
    if a.ndim == 1:
        g, left = aten.unsqueeze(g, -2), aten.unsqueeze(a, 0)

    def of_left() -> Tensor:
        found = aten.matmul(g, adjoint(right))
        return aten.squeeze(found, [-2]) if a.ndim == 1 else found

    def of_right() -> Tensor:
        found = aten.matmul(adjoint(_rows(left)), _rows(g)) if right.ndim == 2 else aten.matmul(adjoint(left), g)
        return aten.squeeze(found, [-1]) if b.ndim == 1 else found

    return of_left, of_right


@derivative("convolution")
def _convolution(
    g: Tensor,
    _: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Gradients:
    count = x.ndim - 2
    steps = slides(count, weight.shape[2:], stride, padding, dilation)

    def of_input() -> Tensor:
        if transposed:
            found = aten.convolution(g, conjugate(weight), None, stride, padding, dilation, False, [0] * count, groups)
            return _cropped(found, x.shape[2:], 2)
        if all(proved((step.stride == 1) & (step.padding < step.span)) for step in steps):
            margins = [step.span - 1 - step.padding for step in steps]
            mirrored = _mirrored(conjugate(weight), groups)
            return aten.convolution(g, mirrored, None, stride, margins, dilation, False, [0] * count, groups)
        unreached = [(size + 2 * step.padding - step.span) % step.stride for step, size in zip(steps, x.shape[2:])]
        return aten.convolution(g, conjugate(weight), None, stride, padding, dilation, True, unreached, groups)

    def of_weight() -> Tensor:
        small, large = (conjugate(x), g) if transposed else (g, conjugate(x))
        return aten.reshape(_correlated(small, large, steps, groups), weight.shape)

    return of_input, of_weight, lambda: aten.sum(g, [0, *range(2, g.ndim)])


def _cropped(x: Tensor, sizes: tuple[int, ...], first: int) -> Tensor:
    for dim, size in enumerate(sizes, first):
        x = x if proved(x.shape[dim] == size) else aten.narrow(x, dim, 0, size)
    return x


def _mirrored(weight: Tensor, groups: int) -> Tensor:
    """The filters that lead from each group's outputs back to its inputs."""
    outputs, inputs, *taps = weight.shape
    swapped = aten.transpose(aten.reshape(weight, [groups, outputs // groups, inputs, *taps]), 1, 2)
    return aten.flip(aten.reshape(swapped, [groups * inputs, outputs // groups, *taps]), list(range(2, weight.ndim)))


def _correlated(small: Tensor, large: Tensor, steps: list[Slide], groups: int) -> Tensor:
    """For each pair of channels and each tap: the sum, over all windows of `large`, of the tap times `small`."""
    count, (batch, channels, *positions) = len(steps), small.shape
    taken = _cropped(windows(large, steps, 0), tuple(positions), 2)
    length, width = batch * math.prod(positions), large.shape[1] // groups * math.prod(step.taps for step in steps)
    taps_first = aten.permute(taken, [1, *range(2 + count, 2 + 2 * count), 0, *range(2, 2 + count)])
    columns = aten.transpose(aten.reshape(taps_first, [groups, width, length]), 1, 2)
    return aten.matmul(aten.reshape(aten.transpose(small, 0, 1), [groups, channels // groups, length]), columns)
