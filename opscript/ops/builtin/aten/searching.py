"""Distinct values, and finding values among others."""

from typing import Any

import numpy as np

from opscript.ops.core.accumulation import cast, require_ordered, widened
from opscript.ops.core.checks import decompose_only_if, require_shape
from opscript.ops.core.declare import OUT, composite, kernel
from opscript.ops.core.layouts import CONTIGUOUS, Layout
from opscript.ops.core.memory import Order, Shape
from opscript.ops.core.operands import Operand, Pair, Scalar, Tensor, Triple
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import number_class, require_same_shape
from opscript.ops.core.shapes import with_size, wrap_dim
from opscript.ops.core.staged import is_tensor, meta, require, tensor_type
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import INT64, DType
from opscript.types.sizes import Size

_FEW_CANDIDATES = 256  # up to here, comparing with each beats sorting them


def _distinct(x: Array, dim: int | None, consecutive: bool, with_inverse: bool, with_counts: bool) -> Triple:
    """The distinct elements, or slices along `dim`; which of them each one is; and how often each occurs."""
    if dim is None:
        items = x.reshape(-1, 1)
    else:
        require(x.ndim > 0, "a tensor of rank 0 has no dimension {}", dim, error=IndexError)
        slices = np.moveaxis(x, wrap_dim(dim, x.ndim), 0)
        require(x.size or slices.shape.count(0) == 1 and not len(slices), "unique cannot compare empty slices")
        items = slices.reshape(len(slices), x.size // (len(slices) or 1))
    order: Any = slice(None)
    if not consecutive and items.size:
        require_ordered(x.dtype, "unique")
        keys = items.astype(dtypes.for_arithmetic(x.dtype), copy=False)
        if dim is None and not with_inverse:
            items = np.sort(keys, 0).astype(x.dtype, copy=False)
        else:
            order = keys[:, 0].argsort() if dim is None else np.lexsort(keys.T[::-1])
            items = items[order]
    is_new = np.ones(len(items), bool)
    (items[1:] != items[:-1]).any(1, out=is_new[1:])
    values = items[is_new]
    inverse = np.empty(len(items) * with_inverse, INT64)
    if with_inverse:
        inverse[order] = is_new.cumsum() - 1
    counts = np.diff(np.flatnonzero(is_new), append=len(items)) if with_counts else np.empty(0, INT64)
    if dim is None:
        return values[:, 0], inverse.reshape(x.shape if with_inverse else 0), counts
    return np.ascontiguousarray(np.moveaxis(values.reshape(len(values), *slices.shape[1:]), 0, dim)), inverse, counts


def _distinct_shape(x: Tensor, dim: int | None, with_inverse: bool, with_counts: bool) -> tuple[TensorType, ...]:
    known = tensor_type(x)
    if dim is None:
        inverse = TensorType(INT64, known.shape if with_inverse else (0,))
        return meta(known.dtype, [None]), inverse, meta(INT64, [None if with_counts else 0])
    require(x.ndim > 0, "a tensor of rank 0 has no dimension {}", dim, error=IndexError)
    dim = wrap_dim(dim, x.ndim)
    return meta(known.dtype, with_size(x.shape, dim, None)), meta(INT64, [x.shape[dim]]), meta(INT64, [None])


@kernel(
    "aten::_unique2(Tensor self, bool sorted=True, bool return_inverse=False, bool return_counts=False)"
    " -> (Tensor, Tensor, Tensor)",
    shape=lambda x, _, *wanted: _distinct_shape(x, None, *wanted),
)
def unique(x: Array, in_order: bool, with_inverse: bool, with_counts: bool) -> Triple:
    return _distinct(x, None, False, with_inverse, with_counts)


@composite("aten::_unique(Tensor self, bool sorted=True, bool return_inverse=False) -> (Tensor, Tensor)")
def unique_without_counts(x: Tensor, in_order: bool, with_inverse: bool) -> Pair:
    return aten._unique2(x, in_order, with_inverse)[:2]


def _dim_outermost(shape: Shape, dim: int) -> Order:
    """torch swaps the dimension with the first, and back."""
    order = list(range(len(shape)))
    order[0], order[dim] = order[dim], order[0]
    return order


@kernel(
    "aten::unique_dim(Tensor self, int dim, bool sorted=True, bool return_inverse=False, bool return_counts=False)"
    " -> (Tensor, Tensor, Tensor)",
    shape=lambda x, dim, *_: _distinct_shape(x, dim, True, True),
    layout=(Layout(_dim_outermost, (1,), keeps_contiguous=False), CONTIGUOUS, CONTIGUOUS),
)
def unique_dim(x: Array, dim: int, *_: bool) -> Triple:
    return _distinct(x, dim, False, True, True)  # torch gives all three along a dimension, asked for or not


@kernel(
    "aten::unique_consecutive(Tensor self, bool return_inverse=False, bool return_counts=False, int? dim=None)"
    " -> (Tensor, Tensor, Tensor)",
    shape=lambda x, with_inverse, with_counts, dim: _distinct_shape(x, dim, with_inverse, with_counts),
    layout=(Layout(_dim_outermost, (3,), keeps_contiguous=False), CONTIGUOUS, CONTIGUOUS),
)
def unique_consecutive(x: Array, with_inverse: bool, with_counts: bool, dim: int | None) -> Triple:
    return _distinct(x, dim, True, with_inverse or dim is not None, with_counts or dim is not None)


@composite(
    "aten::unique_dim_consecutive(Tensor self, int dim, bool return_inverse=False, bool return_counts=False)"
    " -> (Tensor, Tensor, Tensor)"
)
def unique_dim_consecutive(x: Tensor, dim: int, with_inverse: bool, with_counts: bool) -> Triple:
    return aten.unique_consecutive(x, with_inverse, with_counts, dim)


def _common_dtype(*values: Operand) -> DType:
    tensors = [value for value in values if is_tensor(value)]
    return dtypes.result_type(
        [tensor.dtype for tensor in tensors if tensor.ndim],
        [tensor.dtype for tensor in tensors if not tensor.ndim],
        [number_class(value) for value in values if not is_tensor(value)],
    )


def _in_one_dtype(*values: Operand) -> list[Tensor]:
    """Tensors and numbers as tensors of their promoted dtype, widened."""
    dtype = _common_dtype(*values)
    return [widened(cast(value if is_tensor(value) else _of_number(value), dtype)) for value in values]


def _of_number(number: Scalar) -> Tensor:
    return aten.full([], number, dtype=dtypes.FLOAT64 if number_class(number) is float else None)


def _shape_of(value: Operand) -> tuple[Size | None, ...] | None:
    return tensor_type(value).shape if is_tensor(value) else ()


def _search_operands(
    sequence: Tensor, values: Operand, right: bool, side: str | None, sorter: Tensor | None
) -> tuple[Tensor, Tensor, bool]:
    require(side in (None, "left", "right"), "side must be 'left' or 'right', not {!r}", side)
    require(not (right and side == "left"), "side='left' contradicts right=True")
    require(sequence.ndim > 0, "the sorted sequence must have rank 1 or more")
    if sorter is not None:
        require(sorter.dtype == INT64, "sorter must be int64, not {}", sorter.dtype)
        require_shape("sorter", sorter, sequence.shape)
        sequence = aten.gather(sequence, -1, sorter)
    sequence, values = _in_one_dtype(sequence, values)
    require_ordered(sequence.dtype, "searchsorted")
    if sequence.ndim > 1:
        message = "the sequence has the leading sizes {}, and the values {}"
        require_same_shape(sequence.shape[:-1], values.shape[:-1], message)
    return sequence, values, bool(right) or side == "right"


def _bisect(rows: Tensor, values: Tensor, right: bool) -> Tensor:
    """A binary search for every value at once. NaN is the largest."""
    length, found, step = rows.shape[-1], aten.zeros(values.shape, dtype=INT64), 1
    while step <= length:
        step *= 2
    while step := step // 2:
        tried = aten.clamp_max(aten.add(found, step), length)
        at = aten.sub(tried, 1)
        last = aten.gather(rows, -1, at) if rows.ndim > 1 else aten.index(rows, [at])
        if right:
            is_past = aten.bitwise_or(aten.le(last, values), aten.isnan(values))
        else:
            is_past = aten.gt(aten.eq(last, last), aten.ge(last, values))
        found = aten.where(is_past, tried, found)
    return found


def _searchsorted(sequence: Tensor, values: Operand, narrow: bool, *options: Any) -> Array:
    sequence, values, right = _search_operands(sequence, values, *options)
    if sequence.ndim == 1:
        found: Tensor = np.asarray(sequence).searchsorted(np.asarray(values), "right" if right else "left")
    else:
        found = _bisect(sequence, values, right)
    return np.asarray(found, dtypes.INT32 if narrow else INT64)


@composite(
    *(
        f"aten::searchsorted.{kind}(Tensor sorted_sequence, {kind} self, *, bool out_int32=False, bool right=False, "
        "str? side=None, Tensor? sorter=None) -> Tensor"
        for kind in ("Tensor", "Scalar")
    ),
    fast=_searchsorted,
    shape=lambda sequence, values, narrow, *_: TensorType(dtypes.INT32 if narrow else INT64, _shape_of(values)),
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def searchsorted(sequence: Tensor, values: Operand, narrow: bool, *options: Any) -> Tensor:
    return cast(_bisect(*_search_operands(sequence, values, *options)), dtypes.INT32 if narrow else INT64)


@composite(
    "aten::bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, bool right=False) -> Tensor",
    "aten::bucketize.Scalar(Scalar self, Tensor boundaries, *, bool out_int32=False, bool right=False) -> Tensor",
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def bucketize(values: Operand, boundaries: Tensor, narrow: bool, right: bool) -> Tensor:
    require(boundaries.ndim == 1, "the boundaries must have rank 1, not {}", boundaries.ndim)
    return aten.searchsorted(boundaries, values, out_int32=narrow, right=right)


_ISIN_OPTIONS = "*, bool assume_unique=False, bool invert=False"


def _isin(elements: Operand, among: Operand, assume_unique: bool, invert: bool) -> Array:
    elements, among = _in_one_dtype(elements, among)
    return np.isin(np.asarray(elements), np.asarray(among), invert=invert)


@composite(
    f"aten::isin.Tensor_Tensor(Tensor elements, Tensor test_elements, {_ISIN_OPTIONS}) -> Tensor",
    f"aten::isin.Tensor_Scalar(Tensor elements, Scalar test_element, {_ISIN_OPTIONS}) -> Tensor",
    f"aten::isin.Scalar_Tensor(Scalar element, Tensor test_elements, {_ISIN_OPTIONS}) -> Tensor",
    fast=_isin,
    shape=lambda elements, *_: TensorType(dtypes.BOOL, _shape_of(elements)),
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def isin(elements: Operand, among: Operand, assume_unique: bool, invert: bool) -> Tensor:
    elements, among = _in_one_dtype(elements, among)
    decompose_only_if(among.size <= _FEW_CANDIDATES, f"sorting more than {_FEW_CANDIDATES} test elements")
    found = aten.any(aten.eq(aten.unsqueeze(elements, -1), aten.flatten(among)), -1)
    return aten.logical_not(found) if invert else found
