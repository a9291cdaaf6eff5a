"""Matrix products and convolutions, as sums of products over an inner loop."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Expr, Unsupported
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.lower.reductions import reduction, widened
from opscript.codegen.native.lower.tensors import Result, lowers, padded, reshaped, spread
from opscript.codegen.native.lower.views import Index, View
from opscript.types import dtypes, sizes
from opscript.types.sizes import Size

_MAX_PHASES = 64


def _contract(
    r: Recorder, out: View, extents: Sequence[Size], factors: Callable[[Index, Index], Sequence[tuple[View, Index]]]
) -> None:
    """Fill `out` with sums of products. The factors are read from memory, since each is read many times."""
    if out.dtype == dtypes.BOOL:
        raise Unsupported("native code does not multiply matrices of bools")
    inner, along = r.loops_over(extents, None, "r")

    def formula(index: Index) -> Expr:
        left, right = (widened(expressions.load(x.storage, x.address(at))) for x, at in factors(index, along))
        return reduction("dot", left, right) if inner else left * right

    r.fill(out, formula, inner=inner)


@lowers("matmul")
def _matmul(r: Recorder, result: Result, a: View, b: View) -> View:
    a = a if len(a.shape) > 1 else reshaped(r, a, (1, *a.shape))
    b = b if len(b.shape) > 1 else reshaped(r, b, (*b.shape, 1))
    batch = result.shape[: max(len(a.shape), len(b.shape)) - 2]
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    r.check_equal(depth, b.shape[-2])
    a, b = spread(r, a, (*batch, rows, depth)), spread(r, b, (*batch, *b.shape[-2:]))
    out = r.allocate(result.dtype, (*batch, rows, columns))
    _contract(r, out, [depth], lambda i, k: [(a, [*i[:-1], *k]), (b, [*i[:-2], *k, i[-1]])])
    return reshaped(r, out, result.shape)


@lowers("convolution")
def _convolution(r: Recorder, result: Result, x: View, weight: View, bias: View | None, *options: Any) -> View:
    strides, paddings, dilations, is_transposed, _, groups = options
    rank = len(weight.shape) - 2
    if len(x.shape) != rank + 2:
        raise Unsupported("its input has no batch dimension")
    strides, paddings, dilations = (list(each) * (rank // len(each)) for each in (strides, paddings, dilations))
    batch, channels, *spatial = result.shape
    out = r.allocate(result.dtype, (batch, groups, channels // groups, *spatial))
    weight = reshaped(r, weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    if is_transposed:
        _spread_out(r, out, x, views.permute(weight, [0, 2, 1, *range(3, 3 + rank)]), strides, paddings, dilations)
    else:
        _correlate(r, out, _with_margins(r, x, list(zip(paddings, paddings))), weight, strides, dilations)
    if bias is not None:
        sums, shifts = out, spread(r, reshaped(r, bias, (*out.shape[1:3], *[1] * rank)), out.shape)
        out = r.compute(out.dtype, out.shape, lambda i: widened(r.read(sums, i)) + widened(r.read(shifts, i)))
    return reshaped(r, out, result.shape)


def _with_margins(r: Recorder, x: View, margins: Sequence[tuple[Size, Size]]) -> View:
    return x if all(pair == (0, 0) for pair in margins) else padded(r, x, dict(enumerate(margins, 2)), 0)


def _correlate(r: Recorder, out: View, x: View, weight: View, strides: Index, gaps: Index) -> None:
    """`out` is (batch, groups, channels, ...) and `weight` is (groups, channels, depth, ...)."""

    def factors(index: Index, along: Index) -> list[tuple[View, Index]]:
        item, group, channel, *position = index
        taps = [at * stride + tap * gap for at, stride, tap, gap in zip(position, strides, along[1:], gaps)]
        return [(weight, [group, channel, *along]), (x, [item, group * weight.shape[2] + along[0], *taps])]

    _contract(r, out, weight.shape[2:], factors)


def _spread_out(r: Recorder, out: View, x: View, weight: View, strides: Any, paddings: Any, dilations: Any) -> None:
    """A transposed convolution. The outputs at each phase of the strides are a direct one, with some of the taps."""
    axes: list[Any] = list(zip(weight.shape[3:], strides, paddings, dilations))
    if not all(isinstance(each, int) for axis in axes for each in axis) or math.prod(strides) > _MAX_PHASES:
        raise Unsupported(f"its strides are not fixed, or have more than {_MAX_PHASES} phases")
    margins: list[Any] = [
        (max((gap * (taps - 1) - amount) // stride, 0), sizes.maximum((size - 1 + amount) // stride + 1 - given, 0))
        for (taps, stride, amount, gap), size, given in zip(axes, out.shape[3:], x.shape[2:])
    ]
    x, phases = _with_margins(r, x, margins), []
    gaps = [gap // math.gcd(gap, stride) for _, stride, _, gap in axes]
    for phase in itertools.product(*map(range, strides)):
        target, source, some = out, x, weight
        for dim, (first, (taps, stride, amount, gap), (before, _)) in enumerate(zip(phase, axes, margins), 3):
            used = [tap for tap in reversed(range(taps)) if (first + amount - tap * gap) % stride == 0]
            last, start = (used[0], before + (first + amount - used[0] * gap) // stride) if used else (0, 0)
            target = views.narrow(target, dim, first, (out.shape[dim] - first + stride - 1) // stride, stride)
            source = views.narrow(source, dim - 1, start, x.shape[dim - 1] - start)
            some = views.narrow(some, dim, last, len(used), -stride // math.gcd(gap, stride))
        sums = target if math.prod(strides) == 1 else r.allocate(out.dtype, target.shape)
        _correlate(r, sums, source, some, [1] * len(axes), gaps)
        phases.append((target, sums))
    for target, sums in phases:
        if sums is not target:
            r.fill(target, functools.partial(r.read, sums))
