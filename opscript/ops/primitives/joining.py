"""Joining tensors along a dimension that they have, or along a new one."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from opscript.ops.core.declare import OUT, primitive
from opscript.ops.core.layouts import CONCATENATED, STACKED
from opscript.ops.core.memory import ALL
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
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


@primitive(
    "aten::cat(Tensor[] tensors, int dim=0) -> Tensor",
    shape=_cat_type,
    variants=OUT,
    traits=Trait.SAME_BITS,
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


def _stack_shape(tensors: Sequence[Tensor], dim: int) -> Sequence[int]:
    shape = tensors[0].shape
    dim = wrap_dim(dim, len(shape) + 1)
    for x in tensors[1:]:
        require_same_shape(x.shape, shape, "stack needs tensors of one shape, not {} and {}")
    return [*shape[:dim], len(tensors), *shape[dim:]]


@primitive(
    "aten::stack(Tensor[] tensors, int dim=0) -> Tensor",
    shape=lambda tensors, dim: partly_known(_common_dtype(tensors), _stack_shape, tensors, dim),
    variants=OUT,
    traits=Trait.SAME_BITS,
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
