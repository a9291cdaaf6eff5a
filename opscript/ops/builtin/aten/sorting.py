"""Sorting and order statistics. NaN is the largest value, and equal values keep their order."""

import numpy as np

from opscript.ops.core.declare import OUT, composite, kernel
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.primitives.sorting import (
    median_of_all,
    overall_shape,
    pick_from_rows,
    rows_for_statistic,
    selection,
    sorted_order,
    statistic_shape,
)
from opscript.types import Array


@composite(
    "aten::sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False)"
    " -> (Tensor values, Tensor indices)",
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def sort_stable(x: Tensor, stable: bool | None, dim: int, descending: bool) -> Pair:
    return aten.sort(x, dim, descending)


@composite(
    "aten::argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> Tensor",
    traits=Trait.SAME_BITS,
)
def argsort_stable(x: Tensor, stable: bool, dim: int, descending: bool) -> Tensor:
    return aten.argsort(x, dim, descending)


@composite("aten::msort(Tensor self) -> Tensor", variants=OUT)
def msort(x: Tensor) -> Tensor:
    return aten.sort(x, 0)[0]


@kernel(
    "aten::nanmedian.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
    shape=statistic_shape,
    variants=OUT,
)
def nanmedian(x: Array, dim: int, keepdim: bool) -> Pair:
    rows = rows_for_statistic(x, dim)
    present = (rows == rows).sum(-1, keepdims=True)
    middle = (np.where(present, present, rows.shape[-1]) - 1) // 2
    return selection(x, dim, pick_from_rows(sorted_order(rows), middle), keepdim)


@kernel("aten::nanmedian(Tensor self) -> Tensor", shape=overall_shape)
def nanmedian_of_all(x: Array) -> Array:
    return median_of_all(x[x == x])


@kernel(
    "aten::mode(Tensor self, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor indices)",
    shape=statistic_shape,
    variants=OUT,
)
def mode(x: Array, dim: int, keepdim: bool) -> Pair:
    """The least of the most frequent values, at its last position."""
    rows = rows_for_statistic(x, dim)
    order = sorted_order(rows)
    values, steps = pick_from_rows(rows, order), np.arange(rows.shape[-1])
    run_starts = np.maximum.accumulate((values != np.roll(values, 1, -1)) * steps, -1)
    return selection(x, dim, pick_from_rows(order, (steps - run_starts).argmax(-1, keepdims=True)), keepdim)
