"""The primitives that have an inner loop: reductions and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opscript.codegen.native.expressions import Access, Expr, Unsupported, cast, of_size, pair, parts
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.lower.tensors import Result, lowers, reshaped
from opscript.codegen.native.lower.views import Index, View
from opscript.codegen.native.plan import Cause, Loop, Scan, Store, index_symbol
from opscript.ops.core.shapes import wrap_dims
from opscript.types import dtypes, sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size


def reduction(kind: str, *operands: Expr) -> Expr:
    """`kind` is sum, prod, max, min, argmax, argmin, sort, or dot, which sums the products of two operands."""
    if operands[0].dtype.kind == "c":
        return _complex_reduction(kind, *(part for each in operands for part in parts(each)))
    return Expr("reduce", dtypes.INT64 if kind.startswith("arg") else operands[0].dtype, *operands, data=kind)


def _complex_reduction(kind: str, *operands: Expr) -> Expr:
    if kind == "sum":
        return pair(*(reduction(kind, part) for part in operands))
    if kind != "dot":
        raise Unsupported(f"native code has no {kind} of complex numbers")
    a, b, c, d = operands
    return pair(reduction(kind, a, c) - reduction(kind, b, d), reduction(kind, a, d) + reduction(kind, b, c))


def widened(value: Expr) -> Expr:
    return cast(value, dtypes.for_arithmetic(value.dtype))


def check_positions(r: Recorder, length: Size) -> None:
    """Positions along a row are tracked in 32 bits."""
    if sizes.bounds(length)[1] >= 2**31 - 1:
        r.check(of_size(length) < 2**31 - 1, Cause.LIMIT, "a row has 2**31 elements or more")


def _comparable(value: Expr) -> Expr:
    return cast(value, dtypes.UINT8) if value.dtype == dtypes.BOOL else widened(value)


def _reduce(r: Recorder, x: View, dims: Sequence[int], result: Result, kind: str, dtype: DType | None = None) -> View:
    order = r.order_like(x.shape, x)
    kept = [dim for dim in range(len(x.shape)) if dim not in dims]
    inner, along = r.loops_over(x.shape, [dim for dim in order if dim in dims], "r")
    outputs = x.mapped(
        [x.shape[dim] for dim in kept], lambda i: [i[kept.index(d)] if d in kept else 0 for d in range(len(x.shape))]
    )
    out = r.allocate(result.dtype, outputs.shape, r.image_order(outputs))

    def formula(index: Index) -> Expr:
        at = [index[kept.index(dim)] if dim in kept else along[dim] for dim in range(len(x.shape))]
        value = widened(cast(r.read(x, at), x.dtype if dtype is None else dtype))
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
    r.add_nest(Scan(loops, stores, inner or [Loop(index_symbol("r", 0), 1)]))
    return outs


def _declare_totals(kind: str, whole: str, running: str) -> None:
    @lowers(whole)
    def total(r: Recorder, result: Result, x: View, dims: Any, *_: object) -> View:
        dims = wrap_dims([dims] if isinstance(dims, int) else dims, len(x.shape))
        return _reduce(r, x, dims, result, kind, result.dtype)

    @lowers(running)
    def scan(r: Recorder, result: Result, x: View, dim: int, *_: object) -> View:
        wide = dtypes.FLOAT64 if result.dtype == dtypes.FLOAT32 else dtypes.for_arithmetic(result.dtype)  # as torch
        return _scan(r, x, dim, (result.dtype, lambda each: reduction(kind, cast(cast(each, result.dtype), wide))))[0]


_declare_totals("sum", "sum.dim_IntList", "cumsum")
_declare_totals("prod", "prod.dim_int", "cumprod")


def _declare_extremes(kind: str) -> None:
    @lowers(f"a{kind}")
    def values(r: Recorder, result: Result, x: View, dims: Sequence[int], *_: object) -> View:
        return _reduce(r, x, wrap_dims(dims, len(x.shape)), result, kind)

    @lowers(f"arg{kind}")
    def indices(r: Recorder, result: Result, x: View, dim: int | None, *_: object) -> View:
        if dim is None:
            x, dim = reshaped(r, x, [sizes.product(x.shape)]), 0
        dims = wrap_dims([dim], len(x.shape))
        for each in dims:
            check_positions(r, x.shape[each])
        return _reduce(r, x, dims, Result(dtypes.INT64, result.shape), f"arg{kind}")

    @lowers(f"{kind}.dim")
    def both(r: Recorder, result: Result, x: View, dim: int, *_: object) -> tuple[View, View]:
        return values(r, result, x, [dim]), indices(r, result, x, dim)

    @lowers(f"cum{kind}")
    def scan(r: Recorder, result: Result, x: View, dim: int) -> list[View]:
        for each in wrap_dims([dim], len(x.shape)):
            check_positions(r, x.shape[each])
        value = x.dtype, lambda element: reduction(kind, _comparable(element))
        return _scan(r, x, dim, value, (dtypes.INT64, lambda element: reduction(f"arg{kind}", _comparable(element))))


_declare_extremes("max")
_declare_extremes("min")
