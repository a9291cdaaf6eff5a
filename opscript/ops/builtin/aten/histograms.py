"""Histograms and quantiles."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.core.accumulation import reduced, require_floating
from opscript.ops.core.declare import OUT, composite, kernel
from opscript.ops.core.layouts import Layout
from opscript.ops.core.loops import native_decomposition
from opscript.ops.core.memory import Order, Shape
from opscript.ops.core.operands import Pair, Scalar, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import assume, greatest, is_tensor, meta, require, tensor_type
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType


def _counts_dtype(weights: Tensor | None) -> DType:
    return dtypes.INT64 if weights is None else dtypes.FLOAT32 if weights.dtype == dtypes.FLOAT32 else dtypes.FLOAT64


@kernel(
    "aten::bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor",
    shape=lambda x, weights, _: meta(_counts_dtype(weights) if weights is None or x.size > 0 else dtypes.INT64, [None]),
)
def bincount(x: Array, weights: Array | None, at_least: int) -> Array:
    require(x.dtype.kind in "iu", "bincount needs integers, not {}", x.dtype, error=NotImplementedError)
    require(x.ndim == 1 and x.min(initial=0) >= 0, "bincount needs a vector of integers that are not negative")
    counts = np.bincount(x.astype(np.intp, copy=False), weights, at_least)
    return counts.astype(_counts_dtype(weights if x.size else None), copy=False)


@native_decomposition("aten::bincount")
def _count_by_adding(x: Tensor, weights: Tensor | None, at_least: int) -> object:
    if weights is not None or x.ndim != 1 or x.dtype not in (dtypes.UINT8, dtypes.INT32, dtypes.INT64):
        return NotImplemented
    assume((x.size > 0) & (at_least >= 0), "there is something to count")
    assume(aten.item(aten.min(x)) >= 0, "no item is negative")
    counts = aten.zeros([greatest(aten.item(aten.max(x)) + 1, at_least)], dtype=dtypes.INT64)
    return aten.index_add(counts, 0, aten.to(x, dtypes.INT64), aten.ones_like(x, dtype=dtypes.INT64))


def _span(values: Array, given: Sequence[float] | None) -> tuple[float, float]:
    """The outer edges: those given, else the values' own. They are never equal."""
    low, high = given or ((values.min().item(), values.max().item()) if values.size else (0, 1))
    require(math.isfinite(low) and math.isfinite(high), "the range of a histogram is not finite: [{}, {}]", low, high)
    require(low <= high, "the range of a histogram must not run backwards: [{}, {}]", low, high)
    return low, high


def _histc_shape(x: Tensor, bins: int, low: Scalar, high: Scalar) -> TensorType:
    require(bins > 0, "a histogram needs at least one bin")
    return meta(tensor_type(x).dtype, [bins])


@kernel(
    "aten::histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor", shape=_histc_shape, variants=OUT
)
def histc(x: Array, bins: int, low: float, high: float) -> Array:
    require_floating(x.dtype, "histc")
    _histc_shape(x, bins, low, high)
    low, high = _span(x, None if low == high and x.size else (low, high))
    low, high = map(x.dtype.type, (low, high) if low < high else (low - 1, high + 1))
    inside = x[(x >= low) & (x <= high)]
    positions = ((inside - low) * bins / (high - low)).astype(np.intp)
    return np.bincount(np.clip(positions, 0, bins - 1), minlength=bins).astype(x.dtype)


def _edges(values: Array, bins: int | Array, span: Sequence[float] | None) -> Array:
    if isinstance(bins, np.ndarray):
        require(bins.ndim == 1 and bins.size > 1, "the edges of a histogram must be a vector of 2 or more")
        require(
            bins.dtype == values.dtype, "the edges must have the values' dtype {}, not {}", values.dtype, bins.dtype
        )
        return bins.copy()
    require(bins > 0, "a histogram needs at least one bin")
    low, high = _span(values, span)
    low, high = (low, high) if low < high else (low - 0.5, high + 0.5)
    edges = np.asarray(aten.linspace(low, high, bins + 1, dtype=values.dtype))
    return edges


def _histogramdd_shape(x: Tensor, bins: Any, *_: object) -> tuple[TensorType, list[TensorType]]:
    require_floating(x.dtype, "a histogram")
    require(x.ndim >= 2, "the points of a histogram must have rank 2 or more, not {}", x.ndim)
    counts = [
        each.size - 1 if is_tensor(each) else each
        for each in (bins if isinstance(bins, list) else [bins] * x.shape[-1])
    ]
    require(x.shape[-1] == len(counts), "there are bins for {} dimensions, not {}", len(counts), x.shape[-1])
    return meta(x.dtype, counts), [meta(x.dtype, [count + 1]) for count in counts]


@kernel(
    *(
        f"aten::histogramdd{overload}(Tensor self, {bins} bins, float[]? range=None, Tensor? weight=None, "
        "bool density=False) -> (Tensor hist, Tensor[] bin_edges)"
        for overload, bins in (("", "int[]"), (".int_bins", "int"), (".TensorList_bins", "Tensor[]"))
    ),
    shape=_histogramdd_shape,
)
def histogramdd(
    x: Array, bins: int | list[Array | int], spans: list[float] | None, weights: Array | None, density: bool
) -> tuple[Array, list[Array]]:
    _histogramdd_shape(x, bins)
    rank = x.shape[-1]
    require(spans is None or len(spans) == 2 * rank, "range must hold {} numbers", 2 * rank)
    require(weights is None or weights.shape == x.shape[:-1], "there must be one weight for each point")
    points, bins = x.reshape(-1, rank), bins if isinstance(bins, list) else [bins] * rank
    edges = [_edges(points[:, d], bins[d], spans and spans[2 * d : 2 * d + 2]) for d in range(rank)]
    counts = np.histogramdd(points, edges, weights=None if weights is None else weights.ravel(), density=density)[0]
    return counts.astype(x.dtype), edges


@composite(
    "aten::histogram.bin_ct(Tensor self, int bins=100, *, float[]? range=None, Tensor? weight=None, bool density=False)"
    " -> (Tensor hist, Tensor bin_edges)"
)
def histogram(x: Tensor, bins: Tensor | int, span: list[float] | None, weights: Tensor | None, density: bool) -> Pair:
    weights = None if weights is None else aten.reshape(weights, [weights.size])
    counts, (edges,) = aten.histogramdd(aten.reshape(x, [x.size, 1]), [bins], span, weights, density)
    return counts, edges


@composite(
    "aten::histogram.bins_tensor(Tensor self, Tensor bins, *, Tensor? weight=None, bool density=False)"
    " -> (Tensor hist, Tensor bin_edges)"
)
def histogram_by_edges(x: Tensor, edges: Tensor, weights: Tensor | None, density: bool) -> Pair:
    return histogram(x, edges, None, weights, density)


# How each interpolation rounds a rank. The last two then go on towards the next value.
_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint, "linear": np.floor, "midpoint": np.floor}


def _quantiles_innermost(shape: Shape, q: Array | float) -> Order:
    return [*range(1, len(shape)), 0] if np.ndim(q) else range(len(shape))


def _quantile_shape(x: Tensor, q: Tensor | float, dim: int | None, keepdim: bool, interpolation: str) -> TensorType:
    require(interpolation in _ROUNDINGS, "interpolation must be one of {}", ", ".join(_ROUNDINGS))
    require(x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64), "quantiles need float32 or float64, not {}", x.dtype)
    require(x.size > 0, "a tensor with no elements has no quantiles")
    if is_tensor(q):
        require(q.ndim <= 1 and q.dtype == x.dtype, "q must be a number or a vector of dtype {}", x.dtype)
    rest = reduced(x, None if dim is None else [dim], keepdim, x.dtype).shape or ()
    return TensorType(x.dtype, (tensor_type(q).shape or () if is_tensor(q) else ()) + rest)


def _declare_quantile(name: str, skips_nan: bool) -> None:
    options = 'int? dim=None, bool keepdim=False, *, str interpolation="linear"'

    @kernel(
        f"aten::{name}(Tensor self, Tensor q, {options}) -> Tensor",
        f"aten::{name}.scalar(Tensor self, float q, {options}) -> Tensor",
        shape=_quantile_shape,
        variants=OUT,
        layout=Layout(_quantiles_innermost, (1,), keeps_contiguous=False),
    )
    def quantile(x: Array, q: Array | float, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
        shape: Any = _quantile_shape(x, q, dim, keepdim, interpolation).shape
        q = np.array(q, x.dtype, ndmin=1)
        require(((q >= 0) & (q <= 1)).all(), "q must be between 0 and 1")
        rows = np.sort(x.ravel() if dim is None else np.moveaxis(np.atleast_1d(x), wrap_dim(dim, x.ndim), -1))
        rows = rows.reshape(-1, rows.shape[-1])
        missing, last = np.isnan(rows).sum(1, keepdims=True), rows.shape[1] - 1
        # float32 counts exactly only so far. Up to there, ranks round as they do in torch.
        ranks = q * np.maximum(last - missing, 0).astype(x.dtype if last < 2**24 else dtypes.FLOAT64)
        if not skips_nan:
            ranks = np.where(missing, last, ranks)
        below = _ROUNDINGS[interpolation](ranks)
        found = np.take_along_axis(rows, below.astype(np.intp), 1)
        if interpolation in ("linear", "midpoint"):
            above = np.take_along_axis(rows, np.ceil(ranks).astype(np.intp), 1)
            found = np.asarray(aten.lerp(found, above, ranks - below if interpolation == "linear" else 0.5))
        return np.ascontiguousarray(found.T).reshape(shape)


_declare_quantile("quantile", skips_nan=False)
_declare_quantile("nanquantile", skips_nan=True)
