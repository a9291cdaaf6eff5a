"""The derivatives of reductions, scans and sorts."""

from __future__ import annotations

import math
from typing import Any

from opscript.ops.core.accumulation import Dims, cast, count_along, size_along
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import reduced_shape, with_size, wrap_dim, wrap_dims
from opscript.ops.core.staged import greatest, proved
from opscript.ops.derivatives.rules import Gradients, conjugate, derivative, of_first_result, zeros


def with_dims(reduced: Tensor, x: Tensor, dims: Dims) -> Tensor:
    """A reduction's result, with a size of 1 for each dimension that it took."""
    return aten.reshape(reduced, reduced_shape(x.shape, wrap_dims(dims, x.ndim), True))


@derivative("sum.dim_IntList")
def _sum(g: Tensor, _: Tensor, x: Tensor, dims: Dims, *rest: object) -> Gradients:
    return [aten.expand(with_dims(g, x, dims), x.shape)]


def _shifted(x: Tensor, dim: int, fill: int) -> Tensor:
    """Each element one place further along."""
    return aten.constant_pad_nd(x, [*[0, 0] * (x.ndim - 1 - dim), 1, -1], fill)


@derivative("prod.dim_int")
def _prod(g: Tensor, _: Tensor, x: Tensor, dim: int, *rest: object) -> Gradients:
    """The product of the others, with no division, so that zeros are no special case."""
    if not x.ndim or proved(x.size == 0):
        return [aten.expand(with_dims(g, x, [dim]), x.shape)]
    dim = wrap_dim(dim, x.ndim)
    before = aten.cumprod(_shifted(x, dim, 1), dim)
    after = aten.flip(aten.cumprod(_shifted(aten.flip(x, [dim]), dim, 1), dim), [dim])
    return [aten.mul(with_dims(g, x, [dim]), conjugate(aten.mul(before, after)))]


def _from_the_end(scan: str, x: Tensor, dim: int) -> Tensor:
    return aten.flip(aten[scan](aten.flip(x, [dim]), dim), [dim])


derivative("cumsum")(lambda g, _, x, dim, dtype: [_from_the_end("cumsum", g, dim)])


@derivative("cumprod")
def _cumprod(g: Tensor, out: Tensor, x: Tensor, dim: int, dtype: object) -> Gradients:
    """Before the first zero a division will do. That zero gets the products without it, and the rest get nothing."""
    is_zero = aten.eq(x, 0)
    seen = aten.cumsum(is_zero, dim)
    is_first = aten.bitwise_and(is_zero, aten.eq(seen, 1))
    before = aten.div(_from_the_end("cumsum", aten.mul(g, conjugate(out)), dim), conjugate(aten.where(is_zero, 1, x)))
    without = aten.cumprod(aten.where(is_first, 1, x), dim)
    return [aten.where(is_first, _from_the_end("cumsum", aten.mul(g, conjugate(without)), dim), before)]


@derivative("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(g: Tensor, out: Tensor, x: Tensor, dim: int) -> Gradients:
    if x.dtype.kind == "c":
        return []

    def of_sign(part: Tensor) -> Tensor:
        logarithms = aten.where(aten.gt(part, 0), aten.sub(aten.log(aten.abs(g)), out), -math.inf)
        return aten.exp(aten.add(_from_the_end("logcumsumexp", logarithms, dim), x))

    return [aten.sub(of_sign(g), of_sign(aten.neg(g)))]


def _shared_by_ties(g: Tensor, out: Tensor, x: Tensor, dims: Dims) -> Tensor:
    out = with_dims(out, x, dims)
    ties = cast(aten.bitwise_or(aten.eq(x, out), aten.bitwise_and(aten.isnan(x), aten.isnan(out))), g.dtype)
    return aten.mul(ties, aten.div(with_dims(g, x, dims), aten.sum(ties, dims, True)))


derivative("amax", "amin")(lambda g, out, x, dims, keepdim: [_shared_by_ties(g, out, x, dims)])
derivative("median", "nanmedian")(lambda g, out, x: [_shared_by_ties(g, out, x, None)])


def _to_one_index(g: Tensor, results: Pair, x: Tensor, dim: int, *rest: object) -> Gradients:
    if not x.ndim:
        return [g]
    dim = wrap_dim(dim, x.ndim)
    positions = aten.view(aten.arange(x.shape[dim]), with_size([1] * x.ndim, dim, x.shape[dim]))
    return [aten.where(aten.eq(positions, with_dims(results[1], x, [dim])), with_dims(g, x, [dim]), 0)]


def _to_indices(g: Tensor, results: Pair, x: Tensor, dim: int, *rest: object) -> Gradients:
    return [aten.scatter_add(zeros(x), dim, results[1], g) if x.ndim else g]


derivative("max.dim", "min.dim", "median.dim", "nanmedian.dim", "mode")(of_first_result(_to_one_index))
derivative("kthvalue")(lambda g, results, x, k, *rest: _to_one_index(g[0], results, x, *rest))
derivative("sort", "cummax", "cummin")(of_first_result(_to_indices))
derivative("topk")(lambda g, results, x, k, *rest: _to_indices(g[0], results, x, *rest))


@derivative("logsumexp", "special_logsumexp")
def _logsumexp(g: Tensor, out: Tensor, x: Tensor, dims: Dims, keepdim: bool) -> Gradients:
    return [aten.mul(with_dims(g, x, dims), conjugate(aten.exp(aten.sub(x, with_dims(out, x, dims)))))]


@derivative("var.dim", "var.correction")
def _var(g: Tensor, _: Tensor, x: Tensor, dims: Dims, correction: float | None, keepdim: bool) -> Gradients:
    freedom = greatest(count_along(x, dims) - (1 if correction is None else correction), 0)
    scale = aten.div(aten.mul(with_dims(g, x, dims), 2), freedom)
    return [aten.mul(scale, aten.sub(x, aten.mean(x, dims, True)))]


@derivative("std.dim", "std.correction")
def _std(g: Tensor, out: Tensor, x: Tensor, *rest: Any) -> Gradients:
    return _var(_over(g, aten.mul(out, 2)), out, x, *rest)


def _over(x: Tensor, size: Tensor) -> Tensor:
    """0 where the size is: the least of the subgradients."""
    is_zero = aten.eq(size, 0)
    return aten.where(is_zero, 0, aten.div(x, aten.where(is_zero, 1, size)))


@derivative("linalg_vector_norm")
def _vector_norm(g: Tensor, out: Tensor, x: Tensor, order: float, dims: Dims, *rest: object) -> Gradients:
    if order == 0:
        return [None]
    if abs(order) == math.inf:
        return [aten.mul(aten.sgn(x), _shared_by_ties(g, out, cast(aten.abs(x), out.dtype), dims))]
    g, out = with_dims(g, x, dims), with_dims(out, x, dims)
    if order == 1:
        return [aten.mul(aten.sgn(x), g)]
    if order == 2:
        return [aten.mul(x, _over(g, out))]
    slopes = aten.mul(aten.sgn(x), aten.pow(_over(aten.abs(x), out), order - 1))
    return [aten.where(aten.bitwise_or(aten.eq(x, 0), aten.eq(out, 0)), 0, aten.mul(slopes, g))]


@derivative("quantile", "quantile.scalar", "nanquantile", "nanquantile.scalar")
def _quantile(
    g: Tensor, out: Tensor, x: Tensor, q: Tensor | float, dim: int | None, keepdim: bool, interpolation: str
) -> Gradients:
    rows = aten.reshape(x, [x.size]) if dim is None or not x.ndim else aten.movedim(x, dim, -1)
    values, order = aten.sort(rows)
    levels = aten.full([1], q, dtype=x.dtype) if isinstance(q, int | float) else aten.reshape(q, [q.size])

    def by_level(each: Tensor) -> Tensor:
        return aten.movedim(aten.reshape(each, [levels.size, *rows.shape[:-1]]), 0, -1)

    last = aten.clamp_min(aten.sub(aten.sum(aten.eq(rows, rows), [-1], True), 1), 0)
    ranks = aten.where(aten.isnan(by_level(out)), size_along(rows, -1) - 1, aten.mul(levels, last))
    if interpolation not in ("linear", "midpoint"):
        ranks = aten[{"lower": "floor", "higher": "ceil", "nearest": "round"}[interpolation]](ranks)
    low, high = (cast(aten[name](ranks), order.dtype) for name in ("floor", "ceil"))
    g = by_level(g)
    upper = aten.mul(g, 0.5 if interpolation == "midpoint" else aten.sub(ranks, low))
    found = aten.scatter_add(zeros(rows), -1, aten.gather(order, -1, low), aten.sub(g, upper))
    found = aten.scatter_add(found, -1, aten.gather(order, -1, high), upper)

    def of_levels() -> Tensor | None:
        if interpolation != "linear":
            return None
        slopes = aten.mul(aten.sub(aten.gather(values, -1, high), aten.gather(values, -1, low)), last)
        return aten.mul(g, slopes)

    return (aten.reshape(found, x.shape) if dim is None or not x.ndim else aten.movedim(found, -1, dim)), of_levels
