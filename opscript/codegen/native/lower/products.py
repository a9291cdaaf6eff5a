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
from opscript.codegen.native.plan.checks import Place
from opscript.types import dtypes, sizes
from opscript.types.sizes import Size

_MAX_PHASES = 64


def _contract(
    r: Recorder,
    out: View,
    extents: Sequence[Size],
    factors: Callable[[Index, Index], Sequence[tuple[View, Index]]],
    order: Sequence[int] | None = None,
) -> None:
    """Fill `out` with sums of products. The factors are read from memory, since each is read many times."""
    if out.dtype == dtypes.BOOL:
        raise Unsupported("native code does not multiply matrices of bools")
    inner, along = r.loops_over(extents, order, "r")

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
    order = views.channels_last(rank + 2) if _suits_channels_last(r, result, x, weight, groups) else None
    whole = r.allocate(result.dtype, result.shape, order)
    out = reshaped(r, whole, (batch, groups, channels // groups, *spatial))
    if order and groups > 1 and not any(paddings) and not r.image_order(x):
        x = r.copy(x, order)
    weight = reshaped(r, weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    if is_transposed:
        _spread_out(
            r, out, x, views.permute(weight, [0, 2, 1, *range(3, 3 + rank)]), strides, paddings, dilations, order
        )
    else:
        _correlate(r, out, _with_margins(r, x, list(zip(paddings, paddings)), order), weight, strides, dilations)
    if bias is None:
        return whole
    shifts = spread(r, reshaped(r, bias, (channels, *[1] * rank)), whole.shape)
    return r.compute(*result, lambda i: widened(r.read(whole, i)) + widened(r.read(shifts, i)), order)


def _suits_channels_last(r: Recorder, result: Result, x: View, weight: View, groups: Size) -> bool:
    """Then a vector of channels needs no unfolded input, and a chain of convolutions transposes nothing."""
    batch, channels, *spatial = r.examples_of(result.shape)
    side_by_side = channels if groups == channels and r.example(weight.shape[1]) == 1 else channels // r.example(groups)
    if weight.storage.is_external and batch * math.prod(spatial) < r.costs.many_positions:
        return False
    if r.image_order(x):
        return side_by_side >= r.costs.many_channels / 2
    is_repaid = r.example(sizes.product(weight.shape[1:])) >= r.costs.many_terms or _feeds_convolution(r.place)
    return side_by_side >= r.costs.many_channels and is_repaid


def _feeds_convolution(place: Place) -> bool:
    first, *later = place.block.body[place.index :]
    reached = set(first.outputs)
    for node in later:
        if not reached.isdisjoint(node.inputs):
            if node.kind == first.kind:
                return True
            reached.update(node.outputs)
    return False


def _with_margins(r: Recorder, x: View, margins: Sequence[tuple[Size, Size]], order: list[int] | None) -> View:
    return x if all(pair == (0, 0) for pair in margins) else padded(r, x, dict(enumerate(margins, 2)), 0, order)


def _correlate(r: Recorder, out: View, x: View, weight: View, strides: Index, gaps: Index) -> None:
    """`out` is (batch, groups, channels, ...) and `weight` is (groups, channels, depth, ...)."""

    def factors(index: Index, along: Index) -> list[tuple[View, Index]]:
        item, group, channel, *position = index
        taps = [at * stride + tap * gap for at, stride, tap, gap in zip(position, strides, along[1:], gaps)]
        return [(weight, [group, channel, *along]), (x, [item, group * weight.shape[2] + along[0], *taps])]

    _contract(r, out, weight.shape[2:], factors, [dim - 1 for dim in r.image_order(x) or range(len(x.shape)) if dim])


def _spread_out(
    r: Recorder, out: View, x: View, weight: View, strides: Any, paddings: Any, dilations: Any, order: list[int] | None
) -> None:
    """A transposed convolution. The outputs at each phase of the strides are a direct one, with some of the taps."""
    axes: list[Any] = list(zip(weight.shape[3:], strides, paddings, dilations))
    if not all(isinstance(each, int) for axis in axes for each in axis) or math.prod(strides) > _MAX_PHASES:
        raise Unsupported(f"its strides are not fixed, or have more than {_MAX_PHASES} phases")
    margins: list[Any] = [
        (max((gap * (taps - 1) - amount) // stride, 0), sizes.maximum((size - 1 + amount) // stride + 1 - given, 0))
        for (taps, stride, amount, gap), size, given in zip(axes, out.shape[3:], x.shape[2:])
    ]
    x, phases = _with_margins(r, x, margins, order), []
    gaps = [gap // math.gcd(gap, stride) for _, stride, _, gap in axes]
    for phase in itertools.product(*map(range, strides)):
        target, source, some = out, x, weight
        for dim, (first, (taps, stride, amount, gap), (before, _)) in enumerate(zip(phase, axes, margins), 3):
            used = [tap for tap in reversed(range(taps)) if (first + amount - tap * gap) % stride == 0]
            last, start = (used[0], before + (first + amount - used[0] * gap) // stride) if used else (0, 0)
            target = views.narrow(target, dim, first, (out.shape[dim] - first + stride - 1) // stride, stride)
            source = views.narrow(source, dim - 1, start, x.shape[dim - 1] - start)
            some = views.narrow(some, dim, last, len(used), -stride // math.gcd(gap, stride))
        sums = target if math.prod(strides) == 1 or order else r.allocate(out.dtype, target.shape)
        _correlate(r, sums, source, some, [1] * len(axes), gaps)
        phases.append((target, sums))
    for target, sums in phases:
        if sums is not target:
            r.fill(target, functools.partial(r.read, sums))
