"""Reading the elements that indices or a mask choose."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.core.declare import OUT, primitive
from opscript.ops.core.layouts import COLUMN_MAJOR, INDEXED
from opscript.ops.core.memory import ALL
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.rules import partly_known, require_same_shape, same_dtype
from opscript.ops.core.shapes import broadcast_shapes, with_size, wrap_dim
from opscript.ops.core.staged import Staged, StagedTensor, Undecided, proved, require
from opscript.types import Array, TensorType
from opscript.types.dtypes import BOOL, INT32, INT64, UINT8

_SHORT = 4096  # ranges up to this length are kept


def is_mask(index: Tensor) -> bool:
    return index.dtype in (BOOL, UINT8)


def require_integers(index: Tensor, error: type[Exception] = RuntimeError) -> None:
    if index.dtype != INT64 and index.dtype != INT32:
        raise error(f"indices must have dtype int64 or int32, not {index.dtype}")


def require_in_range(index: Array, size: int, error: type[Exception], lowest: int = 0) -> None:
    if index.size:
        for value in (index.item(index.argmin()), index.item(index.argmax())):  # faster than min and max
            if not lowest <= value < size:
                raise error(f"index {value} is out of range for a dimension of size {size}")


def indexed_shape(x: Tensor, indices: Sequence[Tensor | None]) -> list[Any]:
    """The shape of `x[indices]`. It has None for the number of elements that masks select."""
    if any(isinstance(index, Staged) and not isinstance(index, StagedTensor) for index in indices):
        raise Undecided("an index that may be None")
    widths = [index.ndim if index is not None and is_mask(index) else 1 for index in indices]
    require(sum(widths) <= x.ndim, "too many indices for a tensor of rank {}", x.ndim, error=IndexError)
    dim, kept, places, shapes = 0, [], [], []
    for index, width in zip(indices, widths):
        if index is None:
            kept.append(x.shape[dim])
        elif is_mask(index):
            message = "a mask of shape {} does not match the sizes {} that it indexes"
            require_same_shape(index.shape, x.shape[dim : dim + width], message, error=IndexError)
        else:
            require_integers(index, IndexError)
            shapes.append(index.shape)
        places += [] if index is None else [len(kept)]
        dim += width
    try:
        picked: Sequence[int | None] = broadcast_shapes(*shapes)
    except RuntimeError as error:
        raise IndexError(f"the indices' {error}") from None
    if len(shapes) < len(places):
        picked = [*picked[:-1], None]
    at = places[0] if len(set(places)) == 1 else 0  # indices that stand apart put their dimensions first
    return [*kept[:at], *picked, *kept[at:], *x.shape[dim:]]


def numpy_index(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple([ALL if index is None else _numpy_item(index) for index in indices])


def _numpy_item(index: Array) -> Array:
    if index.dtype is INT64 or index.dtype is BOOL:
        return index
    if is_mask(index):
        return index.astype(BOOL)
    require_integers(index, IndexError)
    return index


@primitive(
    "aten::index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
    shape=same_dtype(indexed_shape),
    layout=INDEXED,
)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    *before, last = numpy_index(indices) or (ALL,)
    by_position = last is not ALL and last.dtype.kind == "i" and x.ndim > len(before)
    if by_position and x.flags.c_contiguous and all(item is ALL for item in before):
        return np.asarray(x.take(last, len(before)))
    found = np.asarray(x[(*before, last)], order="C")
    return found.copy() if all(item is None for item in indices) else found


def _index_select_shape(x: Tensor, dim: int, index: Tensor) -> Sequence[int]:
    dim = wrap_dim(dim, x.ndim)
    require(index.ndim <= 1, "index_select needs an index of rank 0 or 1, not {}", index.ndim, error=IndexError)
    require_integers(index)
    if x.ndim == 0:
        require(index.size == 1, "a tensor of rank 0 takes one index, not {}", index.size)
        return []
    return with_size(x.shape, dim, index.size)


def take_along(x: Array, dim: int, index: Array) -> Array:
    require_in_range(index, x.shape[dim], IndexError)
    if x.flags.c_contiguous:
        return x.take(index, dim)
    return np.asarray(x[(ALL,) * dim + (index,)], order="C")  # `take` would first copy all of `x`


@primitive(
    "aten::index_select(Tensor self, int dim, Tensor index) -> Tensor",
    shape=same_dtype(_index_select_shape),
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def index_select(x: Array, dim: int, index: Array) -> Array:
    if x.ndim and index.ndim == 1 and index.dtype == INT64:
        return take_along(x, wrap_dim(dim, x.ndim), index)
    shape = _index_select_shape(x, dim, index)
    return take_along(np.atleast_1d(x), wrap_dim(dim, x.ndim), index.reshape(-1)).reshape(shape)


def check_along(x: Tensor, dim: int, index: Tensor) -> int:
    """Check an index as gather and scatter take it, and return `dim` counted from 0."""
    dim = wrap_dim(dim, x.ndim)
    if not proved(index.size == 0):
        require_integers(index)
        have, room = index.shape or (1,), x.shape or (1,)
        message = "an index of shape {} does not fit a tensor of shape {} along dimension {}"
        require(len(have) == len(room), message, have, room, dim)
        for other, (size, most) in enumerate(zip(have, room)):
            if other != dim:
                require((size <= most) | (index.size == 0), message, have, room, dim)
    return dim


def _positions(size: int, trailing: int) -> Array:
    return np.arange(size).reshape((size,) + (1,) * trailing)


_short_positions = functools.lru_cache(maxsize=256)(_positions)


def along(x: Array, dim: int, index: Array) -> tuple[Array, tuple[Array, ...]]:
    """A view of `x`, and its NumPy index for `index` along `dim` and each element's own position along the others."""
    require_in_range(index, x.shape[dim], RuntimeError)
    where = [
        index if other == dim else (_short_positions if size <= _SHORT else _positions)(size, x.ndim - 1 - other)
        for other, size in enumerate(index.shape)
    ]
    if index.size < _SHORT or x.ndim == 1 or not x.flags.c_contiguous:
        return x, tuple(where)
    # NumPy is several times faster with one index.
    steps = [np.int64(stride // x.itemsize) for stride in x.strides]
    flat = index * steps.pop(dim)
    flat += sum(positions * step for positions, step in zip(where[:dim] + where[dim + 1 :], steps))
    return x.reshape(-1), (flat,)


def _gather_shape(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Sequence[int]:
    check_along(x, dim, index)
    return list(index.shape)


@primitive(
    "aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor",
    shape=same_dtype(_gather_shape),
    variants=OUT,
    traits=Trait.SAME_BITS,
)
def gather(x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    dim = check_along(x, dim, index)
    if not index.size:
        return np.empty(index.shape, x.dtype)
    if not x.ndim or not index.ndim:
        return gather(x.reshape(-1), 0, index.reshape(-1), False).reshape(index.shape)
    x, where = along(x, dim, index)
    return np.ascontiguousarray(x[where])


def _masked_shape(x: Tensor, mask: Tensor) -> Sequence[int | None]:
    require(mask.dtype == BOOL, "a mask must have dtype bool, not {}", mask.dtype)
    broadcast_shapes(x.shape, mask.shape)
    return [None]


@primitive(
    "aten::masked_select(Tensor self, Tensor mask) -> Tensor", shape=same_dtype(_masked_shape), traits=Trait.PRIMITIVE
)
def masked_select(x: Array, mask: Array) -> Array:
    if mask.shape != x.shape or mask.dtype != BOOL:
        _masked_shape(x, mask)
        x, mask = np.broadcast_arrays(x, mask)
    return x[mask]


def _nonzero_type(x: Tensor) -> TensorType:
    return partly_known(INT64, lambda: [None, x.ndim])


@primitive(
    "aten::nonzero(Tensor self) -> Tensor",
    "aten::argwhere(Tensor self) -> Tensor",
    shape=_nonzero_type,
    layout=COLUMN_MAJOR,
)
def nonzero(x: Array) -> Array:
    if not x.ndim:
        return np.empty((int(bool(x)), 0), INT64)
    return np.array((x if x.dtype == BOOL else x != 0).nonzero()).T
