"""Several tensors joined into one."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from opscript.ops.builtin.aten.derived_views import with_rank
from opscript.ops.core.declare import OUT, composite, kernel
from opscript.ops.core.layouts import CONCATENATED, STACKED
from opscript.ops.core.memory import ALL
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import partly_known, require_same_shape
from opscript.ops.core.shapes import with_size, wrap_dim
from opscript.ops.core.staged import proved, require
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType

Part = TypeVar("Part", bound=Tensor)


def _common_dtype(tensors: Sequence[Tensor], error: type[Exception] = RuntimeError) -> DType:
    require(len(tensors) > 0, "there are no tensors to join", error=error)
    return functools.reduce(dtypes.promote, {x.dtype for x in tensors})


def cat_parts(tensors: Sequence[Part]) -> list[Part]:
    """The tensors that count: one of shape [0] goes with any others."""
    rank = max(x.ndim for x in tensors)
    for x in tensors:
        require(x.ndim > 0, "a tensor of rank 0 cannot be concatenated; use stack")
        if x.ndim < rank:
            require(x.ndim == 1 and x.shape[0] == 0, "tensors of ranks {} and {} cannot be concatenated", x.ndim, rank)
    return [x for x in tensors if x.ndim == rank]


def _cat_shape(tensors: Sequence[Tensor], dim: int) -> Sequence[int]:
    parts = cat_parts(tensors)
    if all(x.ndim == 1 and proved(x.size == 0) for x in parts):
        return [0]
    shape, dim = list(parts[0].shape), wrap_dim(dim, parts[0].ndim)
    message = f"shapes {{}} and {{}} must agree except in dimension {dim}"
    for x in parts[1:]:
        require_same_shape(x.shape, with_size(shape, dim, x.shape[dim]), message)
        shape = [other if isinstance(other, int) else size for size, other in zip(shape, x.shape)]
    return with_size(shape, dim, sum(x.shape[dim] for x in parts))


def _cat_type(tensors: Sequence[Tensor], dim: int) -> TensorType:
    return partly_known(_common_dtype(tensors, ValueError), _cat_shape, tensors, dim)


@kernel(
    "aten::cat(Tensor[] tensors, int dim=0) -> Tensor",
    shape=_cat_type,
    variants=OUT,
    traits=Trait.PRIMITIVE | Trait.SAME_BITS,
    layout=CONCATENATED,
)
def cat(tensors: Sequence[Array], dim: int) -> Array:
    dtype = _common_dtype(tensors, ValueError)
    try:
        joined = np.concatenate(tensors, dim, dtype=dtype, casting="unsafe")
    except ValueError:
        result = np.empty(_cat_shape(tensors, dim), dtype)
        return np.concatenate(cat_parts(tensors), dim, result, casting="unsafe") if result.size else result
    return np.ascontiguousarray(joined)


@composite(
    "aten::concat(Tensor[] tensors, int dim=0) -> Tensor",
    "aten::concatenate(Tensor[] tensors, int dim=0) -> Tensor",
    variants=OUT,
    fast=cat,
    traits=Trait.SAME_BITS,
    layout=CONCATENATED,
)
def concat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return aten.cat(tensors, dim)


def _stack_shape(tensors: Sequence[Tensor], dim: int) -> Sequence[int]:
    shape = tensors[0].shape
    dim = wrap_dim(dim, len(shape) + 1)
    for x in tensors[1:]:
        require_same_shape(x.shape, shape, "stack needs tensors of one shape, not {} and {}")
    return [*shape[:dim], len(tensors), *shape[dim:]]


@kernel(
    "aten::stack(Tensor[] tensors, int dim=0) -> Tensor",
    shape=lambda tensors, dim: partly_known(_common_dtype(tensors), _stack_shape, tensors, dim),
    variants=OUT,
    traits=Trait.PRIMITIVE | Trait.SAME_BITS,
    layout=STACKED,
)
def stack(tensors: Sequence[Array], dim: int) -> Array:
    dtype = _common_dtype(tensors)
    dim = wrap_dim(dim, tensors[0].ndim + 1)
    try:
        if dim == 0:
            return np.array(tensors, dtype, order="C")
        widen = (ALL,) * dim + (None,)
        return np.ascontiguousarray(np.concatenate([x[widen] for x in tensors], dim, dtype=dtype, casting="unsafe"))
    except (ValueError, IndexError):
        _stack_shape(tensors, dim)  # says what is wrong
        raise


def _ranked(tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
    require(len(tensors) > 0, "there are no tensors to join")
    return [with_rank(x, rank) for x in tensors]


@composite("aten::hstack(Tensor[] tensors) -> Tensor", variants=OUT, traits=Trait.SAME_BITS)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = _ranked(tensors, 1)
    return aten.cat(parts, 0 if parts[0].ndim == 1 else 1)


@composite(
    "aten::vstack(Tensor[] tensors) -> Tensor",
    "aten::row_stack(Tensor[] tensors) -> Tensor",
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat(_ranked(tensors, 2), 0)


@composite("aten::dstack(Tensor[] tensors) -> Tensor", variants=OUT)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat(_ranked(tensors, 3), 2)


@composite("aten::column_stack(Tensor[] tensors) -> Tensor", variants=OUT)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat([aten.unsqueeze(x, 1) if x.ndim == 1 else x for x in _ranked(tensors, 1)], 1)


@composite("aten::block_diag(Tensor[] tensors) -> Tensor")
def block_diag(tensors: Sequence[Tensor]) -> Tensor:
    blocks = [with_rank(x, 2) for x in tensors]
    require(all(x.ndim == 2 for x in blocks), "block_diag needs tensors of rank 2 at most")
    before, total, rows = 0, sum(x.shape[1] for x in blocks), []
    for x in blocks:
        rows.append(aten.constant_pad_nd(x, [before, total - before - x.shape[1]]))
        before = before + x.shape[1]
    return aten.cat(rows) if rows else aten.zeros([1, 0])
