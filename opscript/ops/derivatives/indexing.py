"""The derivatives of gathers and scatters, each of which is the other."""

from __future__ import annotations

from collections.abc import Sequence

from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import with_size, wrap_dim
from opscript.ops.core.staged import proved
from opscript.ops.derivatives.rules import Gradients, conjugate, derivative, zeros

Indices = list[Tensor | None]

derivative("index.Tensor")(lambda g, _, x, indices: [aten.index_put(zeros(x), indices, g, True)])
derivative("gather")(lambda g, _, x, dim, index, sparse: [aten.scatter_add(zeros(x), dim, index, g)])
derivative("scatter.value")(lambda g, _, x, dim, index, value: [aten.scatter(g, dim, index, 0)])


@derivative("index_select")
def _index_select(g: Tensor, _: Tensor, x: Tensor, dim: int, index: Tensor) -> Gradients:
    return [aten.index_add(zeros(x), dim, index, g)]


@derivative("masked_select")
def _masked_select(g: Tensor, _: Tensor, x: Tensor, mask: Tensor) -> Gradients:
    blank, mask = aten.broadcast_tensors([zeros(x), mask])
    return [aten.masked_scatter(blank, mask, g)]


@derivative("masked_scatter")
def _masked_scatter(g: Tensor, _: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Gradients:
    def of_source() -> Tensor:
        taken = aten.masked_select(g, mask)
        return aten.reshape(aten.constant_pad_nd(taken, [0, source.size - taken.size]), source.shape)

    return (lambda: aten.masked_fill(g, mask, 0)), None, of_source


@derivative("index_put", "index_put.hacked_twin", "_index_put_impl")
def _index_put(
    g: Tensor, _: Tensor, x: Tensor, indices: Indices, values: Tensor, accumulate: bool, *rest: object
) -> Gradients:
    def of_values() -> Tensor:
        taken = aten.index(g, indices)
        return aten.reshape(taken, [*[1] * (values.ndim - taken.ndim), *taken.shape])

    return (lambda: g if accumulate else aten.index_put(g, indices, aten.full([], 0, dtype=g.dtype))), None, of_values


@derivative("put")
def _put(g: Tensor, _: Tensor, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Gradients:
    return (
        lambda: g if accumulate else aten.put(g, index, zeros(source)),
        None,
        lambda: aten.reshape(aten.take(g, index), source.shape),
    )


def _gathered(g: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A scatter reads only as much of its source as its index covers."""
    if proved(index.size == 0):
        return zeros(source)
    taken = aten.gather(g, dim, index)
    if taken.ndim != source.ndim:
        taken = aten.reshape(taken, [1] * source.ndim)
    unread = [amount for have, size in zip(taken.shape[::-1], source.shape[::-1]) for amount in (0, size - have)]
    return taken if all(proved(amount == 0) for amount in unread) else aten.constant_pad_nd(taken, unread)


@derivative("scatter.src")
def _scatter(g: Tensor, _: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Gradients:
    return (lambda: aten.scatter(g, dim, index, 0)), None, None, lambda: _gathered(g, dim, index, source)


@derivative("scatter_add")
def _scatter_add(g: Tensor, _: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Gradients:
    return g, None, None, lambda: _gathered(g, dim, index, source)


def _slices(g: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return aten.reshape(aten.index_select(g, dim, index), source.shape)


@derivative("index_copy")
def _index_copy(g: Tensor, _: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Gradients:
    return (lambda: aten.index_fill(g, dim, index, 0)), None, None, lambda: _slices(g, dim, index, source)


@derivative("index_add")
def _index_add(g: Tensor, _: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Gradients:
    return (
        g,
        None,
        None,
        lambda: aten.mul(_slices(g, dim, index, source), conjugate(aten.full([], alpha, dtype=g.dtype))),
    )


@derivative("index_fill.int_Tensor", "index_fill.int_Scalar")
def _index_fill(g: Tensor, _: Tensor, x: Tensor, dim: int, index: Tensor, value: object) -> Gradients:
    def of_value() -> Tensor:
        return aten.sum(aten.mul(g, aten.index_fill(zeros(g), dim, index, 1)))

    return (lambda: aten.index_fill(g, dim, index, 0)), None, None, of_value


@derivative("scatter_reduce.two")
def _scatter_reduce(
    g: Tensor, out: Tensor | None, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Gradients:
    def taken(whole: Tensor) -> Tensor:
        return _gathered(whole, dim, index, source)

    def count(own: Tensor, others: Tensor) -> Tensor:
        return aten.scatter_add(cast(own, g.dtype), dim, index, cast(others, g.dtype))

    def product(own: Tensor, others: Tensor) -> Tensor:
        return aten.scatter_reduce(own, dim, index, others, "prod")

    ones = aten.full(source.shape, 1, dtype=g.dtype)
    counts_self = aten.full(x.shape, True)
    counts_self = counts_self if include_self else aten.scatter(counts_self, dim, index, False)
    if reduce in ("sum", "mean"):
        share = g if reduce == "sum" else aten.div(g, count(counts_self, ones))
        return aten.where(counts_self, share, 0), None, None, taken(share)
    if reduce == "prod":
        own, is_zero = aten.where(counts_self, x, 1), aten.eq(source, 0)
        nonzero = aten.where(is_zero, 1, source)
        other_zeros = aten.sub(taken(count(zeros(x), is_zero)), cast(is_zero, g.dtype))
        others = aten.where(aten.gt(aten.real(other_zeros), 0), 0, aten.div(taken(product(own, nonzero)), nonzero))
        of_self = aten.mul(g, conjugate(product(aten.full(x.shape, 1, dtype=g.dtype), source)))
        return aten.where(counts_self, of_self, 0), None, None, aten.mul(taken(g), conjugate(others))
    out = aten.scatter_reduce(x, dim, index, source, reduce, include_self=include_self) if out is None else out
    self_wins, wins = aten.eq(x, out), aten.eq(source, taken(out))
    share = aten.div(g, count(self_wins, wins))
    return aten.where(aten.bitwise_and(self_wins, counts_self), share, 0), None, None, aten.where(wins, taken(share), 0)


@derivative("index_reduce")
def _index_reduce(
    g: Tensor, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor, *how: object
) -> Gradients:
    shape: Sequence[int] = with_size([1] * source.ndim, wrap_dim(dim, x.ndim), index.size) if source.ndim else []
    everywhere = aten.expand(aten.reshape(index, shape), source.shape)
    return _scatter_reduce(g, out, x, dim, everywhere, source, *how)  # type: ignore[arg-type]


@derivative("embedding")
def of_embedding(
    g: Tensor, _: Tensor, table: Tensor, indices: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Gradients:
    flat = aten.reshape(indices, [indices.size])
    rows = aten.reshape(g, [indices.size, *table.shape[1:]])
    if not proved(padding == -1):
        rows = aten.masked_fill(rows, aten.unsqueeze(aten.eq(flat, padding), 1), 0)
    if by_frequency:
        counts = aten.index_add(aten.full(table.shape[:1], 0), 0, flat, aten.full(flat.shape, 1))
        rows = aten.div(rows, aten.unsqueeze(aten.index_select(counts, 0, flat), 1))
    return [aten.index_add(zeros(table), 0, flat, rows)]


@derivative("combinations")
def _combinations(g: Tensor, _: Tensor, x: Tensor, length: int, with_replacement: bool) -> Gradients:
    return [aten.index_put(zeros(x), [aten.combinations(aten.arange(x.shape[0]), length, with_replacement)], g, True)]
