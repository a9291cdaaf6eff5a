"""The primitives that have an inner loop: reductions, scans, matrix products and convolutions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opscript.codegen.native import expressions, views
from opscript.codegen.native.expressions import Access, Expr, Unsupported, cast, of_size
from opscript.codegen.native.plan import Loop, Nest, Store, index_symbol
from opscript.codegen.native.recorder import Recorder
from opscript.codegen.native.tensors import Result, lowers, padded, reshaped, spread
from opscript.codegen.native.views import Index, View
from opscript.ops.shapes import wrap_dims
from opscript.types import dtypes, sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size


def reduction(kind: str, *operands: Expr) -> Expr:
    """`kind` is sum, prod, max, min, argmax, argmin, sort, or dot, which sums the products of two operands."""
    return Expr("reduce", dtypes.INT64 if kind.startswith("arg") else operands[0].dtype, *operands, data=kind)


def _widened(value: Expr) -> Expr:
    return cast(value, dtypes.for_arithmetic(value.dtype))


def _comparable(value: Expr) -> Expr:
    return cast(value, dtypes.UINT8) if value.dtype == dtypes.BOOL else _widened(value)


def _reduce(r: Recorder, x: View, dims: Sequence[int], result: Result, kind: str, dtype: DType | None = None) -> View:
    order = r.order_like(x.shape, x)
    kept = [dim for dim in range(len(x.shape)) if dim not in dims]
    inner, along = r.loops_over(x.shape, [dim for dim in order if dim in dims], "r")
    out = r.allocate(result.dtype, [x.shape[dim] for dim in kept])

    def formula(index: Index) -> Expr:
        at = [index[kept.index(dim)] if dim in kept else along[dim] for dim in range(len(x.shape))]
        value = _widened(cast(r.read(x, at), x.dtype if dtype is None else dtype))
        if kind.startswith("arg"):
            return reduction(kind, _comparable(value)) if inner else of_size(0)
        return reduction(kind, value) if inner else value

    r.fill(out, formula, order=[kept.index(dim) for dim in order if dim in kept], inner=inner)
    return reshaped(r, out, result.shape)


def _scan(r: Recorder, x: View, dim: int, *outputs: tuple[DType, Callable[[Expr], Expr]]) -> list[View]:
    """For each of `outputs`, a tensor of that dtype: what that function makes of the elements so far."""
    dims = wrap_dims([dim], len(x.shape))
    loops, index = r.loops_over(x.shape, [each for each in range(len(x.shape)) if each not in dims])
    inner, along = r.loops_over(x.shape, dims, "r")
    at, outs = [a + b for a, b in zip(index, along)], [r.allocate(dtype, x.shape) for dtype, _ in outputs]
    values = [cast(running(r.read(x, at)), dtype) for dtype, running in outputs]
    stores = [Store(Access(out.storage, out.address(at)), value) for out, value in zip(outs, values)]
    r.add_nest(Nest(loops, stores, inner or [Loop(index_symbol("r", 0), 1)], is_scan=True))
    return outs


def _declare_totals(kind: str, whole: str, running: str) -> None:
    @lowers(whole)
    def total(r: Recorder, result: Result, x: View, dims: Any, *_: Any) -> View:
        dims = wrap_dims([dims] if isinstance(dims, int) else dims, len(x.shape))
        return _reduce(r, x, dims, result, kind, result.dtype)

    @lowers(running)
    def scan(r: Recorder, result: Result, x: View, dim: int, *_: Any) -> View:
        wide = dtypes.FLOAT64 if result.dtype == dtypes.FLOAT32 else dtypes.for_arithmetic(result.dtype)  # as torch
        return _scan(r, x, dim, (result.dtype, lambda each: reduction(kind, cast(cast(each, result.dtype), wide))))[0]


_declare_totals("sum", "sum.dim_IntList", "cumsum")
_declare_totals("prod", "prod.dim_int", "cumprod")


def _declare_extremes(kind: str) -> None:
    @lowers(f"a{kind}")
    def values(r: Recorder, result: Result, x: View, dims: Sequence[int], *_: Any) -> View:
        return _reduce(r, x, wrap_dims(dims, len(x.shape)), result, kind)

    @lowers(f"arg{kind}")
    def indices(r: Recorder, result: Result, x: View, dim: int | None, *_: Any) -> View:
        if dim is None:
            x, dim = reshaped(r, x, [sizes.product(x.shape)]), 0
        dims = wrap_dims([dim], len(x.shape))
        for each in dims:
            r.check(of_size(x.shape[each]) < 2**31)  # positions are tracked in 32 bits
        return _reduce(r, x, dims, Result(dtypes.INT64, result.shape), f"arg{kind}")

    @lowers(f"{kind}.dim")
    def both(r: Recorder, result: Result, x: View, dim: int, *_: Any) -> tuple[View, View]:
        return values(r, result, x, [dim]), indices(r, result, x, dim)

    @lowers(f"cum{kind}")
    def scan(r: Recorder, result: Result, x: View, dim: int) -> list[View]:
        for each in wrap_dims([dim], len(x.shape)):
            r.check(of_size(x.shape[each]) < 2**31)
        value = x.dtype, lambda element: reduction(kind, _comparable(element))
        return _scan(r, x, dim, value, (dtypes.INT64, lambda element: reduction(f"arg{kind}", _comparable(element))))


_declare_extremes("max")
_declare_extremes("min")


def _contract(
    r: Recorder, out: View, extents: Sequence[Size], factors: Callable[[Index, Index], Sequence[tuple[View, Index]]]
) -> None:
    """Fill `out` with sums of products. The factors are read from memory, since each is read many times."""
    if out.dtype == dtypes.BOOL:
        raise Unsupported("native code does not multiply matrices of bools")
    inner, along = r.loops_over(extents, None, "r")

    def formula(index: Index) -> Expr:
        left, right = (_widened(expressions.load(x.storage, x.address(at))) for x, at in factors(index, along))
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
    if is_transposed:
        x, weight = _as_direct(r, x, weight, result.shape, strides, paddings, dilations, groups)
        strides = [1] * rank
    elif any(amount != 0 for amount in paddings):
        x = padded(r, x, {dim: (amount, amount) for dim, amount in enumerate(paddings, 2)}, 0)
    batch, channels, *spatial = result.shape
    width, depth = channels // groups, weight.shape[1]
    out = r.allocate(result.dtype, (batch, groups, width, *spatial))

    def factors(index: Index, along: Index) -> list[tuple[View, Index]]:
        item, group, channel, *position = index
        taps = [at * stride + tap * gap for at, stride, tap, gap in zip(position, strides, along[1:], dilations)]
        return [(weight, [group * width + channel, *along]), (x, [item, group * depth + along[0], *taps])]

    _contract(r, out, weight.shape[1:], factors)
    if bias is not None:
        sums, shifts = out, spread(r, reshaped(r, bias, (groups, width, *[1] * rank)), out.shape)
        out = r.compute(out.dtype, out.shape, lambda i: _widened(r.read(sums, i)) + _widened(r.read(shifts, i)))
    return reshaped(r, out, result.shape)


def _as_direct(
    r: Recorder, x: View, weight: View, shape: Sequence[Size], strides: Any, paddings: Any, dilations: Any, groups: Size
) -> tuple[View, View]:
    """The input and weight of the direct convolution that equals a transposed one."""
    if functools.reduce(lambda a, b: a * b, map(r.example, strides)) > 4:
        raise Unsupported("at this stride most of its products would be of zeros")
    reaches = [gap * (size - 1) for gap, size in zip(dilations, weight.shape[2:])]
    if any(sizes.bounds(reach - amount)[0] < 0 for reach, amount in zip(reaches, paddings)):
        raise Unsupported("its padding is wider than its kernel")
    whole = inside = r.allocate(x.dtype, [*x.shape[:2], *(size + reach for size, reach in zip(shape[2:], reaches))])
    r.fill(whole, lambda _: expressions.constant(0, x.dtype))
    for dim, (reach, amount, stride) in enumerate(zip(reaches, paddings, strides), 2):
        inside = views.narrow(inside, dim, reach - amount, x.shape[dim], stride)
    r.fill(inside, functools.partial(r.read, x))
    depth, width, *taps = weight.shape
    split = views.flip(reshaped(r, weight, (groups, depth // groups, width, *taps)), range(3, 3 + len(taps)))
    swapped = views.permute(split, [0, 2, 1, *range(3, 3 + len(taps))])
    return whole, reshaped(r, swapped, (groups * width, depth // groups, *taps))
