"""Products of 8-bit integers: sums in int32 of `(x - zero) * (weight - zero)`, whose factors are read as bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Expr, cast
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.lower.reductions import reduction
from opscript.codegen.native.lower.tensors import RULES, Result, lowers, padded, reshaped, spread
from opscript.codegen.native.lower.views import Index, View
from opscript.codegen.native.plan import Home, Loop
from opscript.ops.primitives.quantized import EXACT_TERMS
from opscript.types.dtypes import FLOAT32, INT32
from opscript.types.sizes import Size

_WORD = 4  # processors multiply this many neighbouring bytes at once


def _zero_point(r: Recorder, zero: View, index: Index) -> Expr:
    """A constant if they are all the same, which spares the sums that an unknown one needs."""
    known = zero.storage.array if zero.storage.home is Home.FROZEN else None
    if known is not None and known.size and (known == known.flat[0]).all():
        return expressions.constant(known.flat[0].item(), INT32)
    return cast(r.read(zero, index), INT32)


def _factor(x: View, index: Index, zero: Expr) -> Expr:
    return cast(expressions.load(x.storage, x.address(index)), INT32) - zero


def _sum_of(left: Expr, right: Expr, inner: Sequence[Loop]) -> Expr:
    return reduction("dot", left, right) if inner else left * right


@lowers("_bitcast")
def _bitcast(r: Recorder, result: Result, x: View, _: object) -> View:
    def formula(index: Index) -> Expr:
        value = r.read(x, index)
        is_undone = value.op == "bitcast" and value.args[0].dtype == result.dtype
        return value.args[0] if is_undone else Expr("bitcast", result.dtype, value)

    return r.compute(*result, formula, r.order_like(x.shape, x))


@lowers("_quantized_matmul")
def _matmul(r: Recorder, result: Result, a: View, b: View, a_zero: View, b_zero: View) -> View:
    batch, depth = result.shape[:-2], a.shape[-1]
    r.check_equal(depth, b.shape[-2])
    a, b = (spread(r, x, (*batch, *x.shape[-2:])) for x in (a, b))
    a_zero, b_zero = spread(r, a_zero, (*a.shape[:-1], 1)), spread(r, b_zero, (*batch, 1, b.shape[-1]))
    out, (inner, (along,)) = r.allocate(*result), r.loops_over([depth], None, "r")

    def formula(index: Index) -> Expr:
        *item, row, column = index
        left = _factor(a, [*item, row, along], _zero_point(r, a_zero, [*item, row, 0]))
        return _sum_of(left, _factor(b, [*item, along, column], _zero_point(r, b_zero, [*item, 0, column])), inner)

    r.fill(out, formula, inner=inner)
    return out


@lowers("_quantized_convolution")
def _convolution(
    r: Recorder,
    result: Result,
    x: View,
    weight: View,
    x_zero: View,
    weight_zero: View,
    strides: list[Size],
    paddings: list[Size],
    gaps: list[Size],
    groups: Size,
) -> View:
    (batch, filters, *spatial), (_, depth, *kernel) = result.shape, weight.shape
    rank, order = len(kernel), views.channels_last(len(x.shape))
    strides, paddings, gaps = (each * (rank // len(each)) for each in (strides, paddings, gaps))
    zero, weight_zero = _zero_point(r, x_zero, []), spread(r, weight_zero, [filters])

    if depth == 1 and isinstance(taps := math.prod(kernel), int) and taps <= EXACT_TERMS:
        # No sum runs over neighbouring bytes, so floats are as quick, and as exact.
        signal = r.compute(FLOAT32, x.shape, lambda i: cast(r.read(x, i), INT32) - zero, r.order_like(x.shape, x))
        kernels = r.compute(FLOAT32, weight.shape, lambda i: _factor(weight, i, _zero_point(r, weight_zero, i[:1])))
        options = None, strides, paddings, gaps, False, [0], groups
        sums = RULES["aten::convolution"](r, result._replace(dtype=FLOAT32), signal, kernels, *options)
        return r.copy(sums, r.order_like(sums.shape, sums), INT32)

    margins = {dim: (amount, amount) for dim, amount in enumerate(paddings, 2) if amount != 0}
    if groups == 1 and isinstance(depth, int) and depth % _WORD:
        margins[1] = (0, -depth % _WORD)
    if margins:
        x = padded(r, x, margins, zero, order)
    elif not views.is_contiguous(views.permute(x, order)):
        x = r.copy(x, order)
    whole, each = r.allocate(*result, order), filters // groups
    inner, (channel, *along) = r.loops_over(weight.shape[1:], [*range(1, rank + 1), 0], "r")

    def formula(index: Index) -> Expr:
        item, group, own, *position = index
        places = [at * stride + tap * gap for at, stride, tap, gap in zip(position, strides, along, gaps)]
        which = group * each + own
        right = _factor(weight, [which, channel, *along], _zero_point(r, weight_zero, [which]))
        return _sum_of(_factor(x, [item, group * depth + channel, *places], zero), right, inner)

    r.fill(reshaped(r, whole, (batch, groups, each, *spatial)), formula, inner=inner)
    return whole
