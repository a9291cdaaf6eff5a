"""The layers and losses whose bodies would give a slower or a less stable derivative, or share ties unlike torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opscript.ops.core.accumulation import widened
from opscript.ops.core.declare import call_operator
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.registry import Namespace, aten, find_operator
from opscript.ops.core.staged import is_tensor
from opscript.ops.derivatives.indexing import of_embedding
from opscript.ops.derivatives.rules import Gradients, derivative, zeros
from opscript.types import dtypes

_MEAN, _MAXIMA = 1, 2  # the `reduction` of a loss, or the `mode` of a bag
_TORCH = Namespace("torch")


@derivative("softmax.int", "special_softmax")
def _softmax(g: Tensor, out: Tensor, x: Tensor, dim: int, dtype: object) -> Gradients:
    g = widened(g)
    return [aten.mul(out, aten.sub(g, aten.sum(aten.mul(g, out), [dim], True)))]


@derivative("_safe_softmax")
def _safe_softmax(g: Tensor, out: Tensor, x: Tensor, dim: int, dtype: object) -> Gradients:
    return _softmax(g, out, x, dim, dtype)


@derivative("log_softmax.int", "special_log_softmax")
def _log_softmax(g: Tensor, out: Tensor, x: Tensor, dim: int, dtype: object) -> Gradients:
    g = widened(g)
    return [aten.sub(g, aten.mul(aten.exp(widened(out)), aten.sum(g, [dim], True)))]


@derivative("binary_cross_entropy")
def _binary_cross_entropy(
    g: Tensor, _: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Gradients:
    g = aten.div(g, x.size) if reduction == _MEAN else g
    g = g if weight is None else aten.mul(g, weight)
    return (
        lambda: aten.div(aten.mul(g, aten.sub(x, target)), aten.clamp_min(aten.mul(aten.rsub(x, 1), x), 1e-12)),
        lambda: aten.mul(aten.neg(g), aten.logit(x)),
    )


@derivative("ctc_loss.*")
def _ctc_loss(
    g: Tensor,
    _: Tensor,
    logs: Tensor,
    targets: Tensor,
    steps: object,
    lengths: Any,
    blank: int,
    reduction: int,
    finite: bool,
) -> Gradients:
    if reduction == _MEAN:
        counts = aten.clamp_min(lengths if is_tensor(lengths) else aten.tensor(lengths), 1)
        g = aten.div(g, aten.mul(counts, counts.size))
    return [aten.mul(_TORCH._ctc_gradients(logs, targets, steps, lengths, blank, finite), aten.unsqueeze(g, -1))]


@derivative("embedding_bag.*")
def _embedding_bag(
    g: Pair, results: Sequence[Tensor], table: Tensor, indices: Tensor, offsets: Tensor, *options: Any
) -> Gradients:
    by_frequency, mode, _, factors, _, padding = (*options, None)[:6]
    (_, bag_of, sizes, chosen), of_bags = results, g[0]
    if mode == _MAXIMA:
        filled = aten.where(aten.unsqueeze(aten.gt(sizes, 0), 1), of_bags, 0)
        return [aten.scatter_add(zeros(table), 0, chosen, filled)]
    if mode == _MEAN:
        of_bags = aten.div(of_bags, aten.unsqueeze(aten.clamp_min(sizes, 1), 1))
    rows = aten.index_select(of_bags, 0, bag_of)
    if padding is not None:
        rows = aten.masked_fill(rows, aten.unsqueeze(aten.eq(indices, padding % table.shape[0]), 1), 0)

    def of_table() -> Any:
        weighted = rows if factors is None else aten.mul(rows, aten.unsqueeze(factors, 1))
        return of_embedding(weighted, table, table, indices, -1, bool(by_frequency), False)[0]

    return of_table, *[None] * 5, lambda: aten.sum(aten.mul(rows, aten.embedding(table, indices)), [1])


def _with_backward(
    g: Tensor, _: Tensor, backward: object, position: int, result: Tensor, *arguments: object
) -> Gradients:
    inexact = [at for at, each in enumerate(arguments) if is_tensor(each) and dtypes.is_inexact(each.dtype)]
    found = _TORCH._call_backward(backward, position, g, [arguments[at] for at in inexact], *arguments)
    return None, None, None, *map(dict(zip(inexact, found)).get, range(len(arguments)))


find_operator("torch::_with_backward").derivative = _with_backward


def _declare_pooling(count: int) -> None:
    """All of a window's gradient goes to the first of its maxima."""

    def to_indices(g: Tensor, indices: Tensor, x: Tensor) -> Tensor:
        planes = aten.full([*x.shape[:-count], math.prod(x.shape[-count:])], 0, dtype=g.dtype)
        return aten.reshape(
            aten.scatter_add(planes, -1, aten.flatten(indices, -count), aten.flatten(g, -count)), x.shape
        )

    @derivative(f"max_pool{count}d")
    def values(g: Tensor, _: Tensor, x: Tensor, *options: list[int]) -> Gradients:
        both: Pair = aten[f"max_pool{count}d_with_indices"](x, *options)  # type: ignore[assignment]
        return [to_indices(g, both[1], x)]

    fractional = [f"fractional_max_pool{count}d"] if count > 1 else []

    @derivative(f"max_pool{count}d_with_indices", f"adaptive_max_pool{count}d", *fractional)
    def with_indices(g: Pair, results: Pair, x: Tensor, *options: object) -> Gradients:
        return [to_indices(g[0], results[1], x), *[None] * len(options)]


for _count in (1, 2, 3):
    _declare_pooling(_count)


def _adaptive_maxima(g: Tensor, _: Tensor, x: Tensor, sizes: list[int]) -> Gradients:
    pool = find_operator(f"aten::adaptive_max_pool{len(sizes)}d")
    assert pool.derivative is not None
    found: Gradients = pool.derivative((g, None), call_operator(pool, x, sizes), x)
    return found


find_operator("torch::_adaptive_maxima").derivative = _adaptive_maxima
