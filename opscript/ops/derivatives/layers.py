"""The layers and losses whose bodies would give a slower or a less stable derivative, or share ties unlike torch."""

from __future__ import annotations

import math

from opscript.ops.core.accumulation import widened
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.derivatives.rules import Gradients, derivative

_MEAN = 1  # the `reduction` of a loss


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
