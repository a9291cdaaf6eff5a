"""Sorting, and picking by rank."""

from typing import Any

import numpy as np

from opscript.ops.core.accumulation import reduced, require_elements, require_ordered, size_along
from opscript.ops.core.declare import OUT, primitive
from opscript.ops.core.layouts import LIKE_INPUT
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.shapes import with_size, wrap_dim
from opscript.ops.core.staged import meta, require, tensor_type
from opscript.types import Array, TensorType, dtypes

PairType = tuple[TensorType, TensorType]

_FEW = 512  # below this many elements, preparing for a faster sort costs more than it saves


def _rows(x: Array, dim: int) -> Array:
    """A view with `dim` last."""
    axis = wrap_dim(dim, x.ndim)
    return x.swapaxes(axis, -1) if x.ndim else x[None]


def _from_rows(rows: Array, x: Array, dim: int, keepdim: bool = True) -> Array:
    if not x.ndim:
        return rows.reshape(())
    rows = np.ascontiguousarray(rows.swapaxes(dim, -1))
    return rows if keepdim else rows.squeeze(dim)


def pick_from_rows(rows: Array, indices: Array) -> Array:
    """`take_along_axis` along the last axis, at less cost."""
    if rows.ndim == 1:
        return rows.take(indices)
    starts: Any = np.arange(0, rows.size, rows.shape[-1] or 1).reshape(*rows.shape[:-1], -1) if rows.size else 0
    picked: Array = rows.take(indices + starts)
    return picked


def selection(x: Array, dim: int, indices: Array, keepdim: bool = True) -> Pair:
    return _from_rows(pick_from_rows(_rows(x, dim), indices), x, dim, keepdim), _from_rows(indices, x, dim, keepdim)


def _integer_keys(rows: Array) -> Array | None:
    """Integers of 32 bits in the same order, if there are such."""
    if not dtypes.is_floating(rows.dtype):
        return rows if rows.min() >= -(2**31) and int(rows.max()) < 2**31 else None
    if rows.itemsize > 4:
        return None
    floats = np.add(rows, 0, dtype=np.float32)  # adding turns -0.0 into 0.0
    floats[floats != floats] = np.nan
    bits = floats.view(np.int32)
    bits ^= (bits >> 31) & 0x7FFFFFFF
    return bits


def sorted_order(rows: Array, descending: bool = False, first: int | None = None) -> Array:
    """The indices of a stable sort of each row, or only the first of them."""
    length = rows.shape[-1]
    if rows.size > _FEW and length < 2**32 and (keys := _integer_keys(rows)) is not None:
        # With the index in its low half each key is distinct, so NumPy's vectorised unstable sort will do.
        packed = keys.astype(np.int64, order="C")
        if descending:
            np.invert(packed, packed)
        packed <<= 32
        packed |= np.arange(length)
        if first and first < length // 2:
            packed.partition(first - 1)
            packed = packed[..., :first]
        packed.sort()
        return packed[..., :first] & 0xFFFFFFFF
    rows = rows.astype(dtypes.for_arithmetic(rows.dtype), copy=False)
    if not descending:
        return rows.argsort(kind="stable")[..., :first]
    backwards: Array = length - 1 - rows[..., ::-1].argsort(kind="stable")
    return backwards[..., ::-1][..., :first]


def _with_indices(values: TensorType) -> PairType:
    require_ordered(values.dtype, "sorting")
    return values, TensorType(dtypes.INT64, values.shape)


def _sort_shape(x: Tensor, dim: int, descending: bool) -> PairType:
    if tensor_type(x).shape is not None:
        wrap_dim(dim, x.ndim)
    return _with_indices(tensor_type(x))


@primitive(
    "aten::sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)",
    shape=_sort_shape,
    variants=OUT,
    traits=Trait.SAME_BITS,
    layout=LIKE_INPUT,
)
def sort(x: Array, dim: int, descending: bool) -> Pair:
    require_ordered(x.dtype, "sort")
    return selection(x, dim, sorted_order(_rows(x, dim), descending))


@primitive(
    "aten::argsort(Tensor self, int dim=-1, bool descending=False) -> Tensor",
    shape=lambda *arguments: _sort_shape(*arguments)[1],
    traits=Trait.SAME_BITS,
    layout=LIKE_INPUT,
)
def argsort(x: Array, dim: int, descending: bool) -> Array:
    require_ordered(x.dtype, "argsort")
    return _from_rows(sorted_order(_rows(x, dim), descending), x, dim)


def _check_topk(x: Tensor, k: int, dim: int) -> None:
    size = size_along(x, dim)
    require((k >= 0) & (k <= size), "topk cannot take {} of {} values", k, size)


def _topk_shape(x: Tensor, k: int, dim: int, largest: bool, in_order: bool) -> PairType:
    if tensor_type(x).shape is None:
        return _with_indices(tensor_type(x))
    _check_topk(x, k, dim)
    return _with_indices(meta(tensor_type(x).dtype, with_size(x.shape, wrap_dim(dim, x.ndim), k) if x.ndim else ()))


@primitive(
    "aten::topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True)"
    " -> (Tensor values, Tensor indices)",
    shape=_topk_shape,
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def topk(x: Array, k: int, dim: int, largest: bool, in_order: bool) -> Pair:
    require_ordered(x.dtype, "topk")
    _check_topk(x, k, dim)
    return selection(x, dim, sorted_order(_rows(x, dim), largest, k if x.ndim else 1))


def statistic_shape(x: Tensor, dim: int, keepdim: bool) -> PairType:
    if tensor_type(x).shape is not None:
        require_elements(x, [dim], "an order statistic")
    return _with_indices(reduced(x, [dim], keepdim, tensor_type(x).dtype))


def rows_for_statistic(x: Array, dim: int) -> Array:
    if not x.size or x.dtype.kind == "c":
        statistic_shape(x, dim, False)
    return _rows(x, dim)


@primitive(
    "aten::kthvalue(Tensor self, SymInt k, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor indices)",
    shape=lambda x, k, dim, keepdim: statistic_shape(x, dim, keepdim),
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def kthvalue(x: Array, k: int, dim: int, keepdim: bool) -> Pair:
    rows = rows_for_statistic(x, dim)
    require(1 <= k <= rows.shape[-1], "there is no value number {} among {}", k, rows.shape[-1])
    return selection(x, dim, sorted_order(rows, first=k)[..., -1:], keepdim)


@primitive(
    "aten::median.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
    shape=statistic_shape,
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def median(x: Array, dim: int, keepdim: bool) -> Pair:
    rows = rows_for_statistic(x, dim)
    indices, missing = sorted_order(rows, first=(rows.shape[-1] + 1) // 2)[..., -1:], rows != rows
    if missing.any():
        indices = np.where(missing.any(-1, keepdims=True), missing.argmax(-1, keepdims=True), indices)
    return selection(x, dim, indices, keepdim)


def overall_shape(x: Tensor) -> TensorType:
    return meta(tensor_type(x).dtype, ())


@primitive("aten::median(Tensor self) -> Tensor", shape=overall_shape, traits=Trait.SAME_BITS)
def median_of_all(x: Array) -> Array:
    require_ordered(x.dtype, "median")
    if not x.size or (x != x).any():
        return np.array(np.nan).astype(x.dtype)
    middle = (x.size - 1) // 2
    return np.array(np.partition(x, middle, axis=None)[middle])
