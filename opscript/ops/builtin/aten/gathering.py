"""Reading the elements that tensors of indices or masks pick out."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.aten._operands import decompose_only_if, require_all
from opscript.ops.core.declare import OUT, composite, kernel
from opscript.ops.core.layouts import COLUMN_MAJOR, INDEXED
from opscript.ops.core.memory import ALL
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import only_dtype, partly_known, require_same_shape, same_dtype
from opscript.ops.core.shapes import broadcast_shapes, with_size, wrap_dim
from opscript.ops.core.staged import Staged, StagedTensor, Undecided, meta, proved, require
from opscript.types import TENSOR, Array, TensorType, tuple_of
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


@kernel(
    "aten::index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
    shape=same_dtype(indexed_shape),
    traits=Trait.PRIMITIVE,
    layout=INDEXED,
)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    *before, last = numpy_index(indices) or (ALL,)
    by_position = last is not ALL and last.dtype.kind == "i" and x.ndim > len(before)
    if by_position and x.flags.c_contiguous and all(item is ALL for item in before):
        return np.asarray(x.take(last, len(before)))
    found = np.asarray(x[(*before, last)], order="C")
    return found.copy() if all(item is None for item in indices) else found


@composite(
    "aten::index.Tensor_hacked_twin(Tensor self, Tensor[] indices) -> Tensor",
    "aten::_unsafe_index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
)
def index_by_list(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return aten.index.Tensor(x, indices)


def _index_select_shape(x: Tensor, dim: int, index: Tensor) -> Sequence[int]:
    dim = wrap_dim(dim, x.ndim)
    require(index.ndim <= 1, "index_select needs an index of rank 0 or 1, not {}", index.ndim, error=IndexError)
    require_integers(index)
    if x.ndim == 0:
        require(index.size == 1, "a tensor of rank 0 takes one index, not {}", index.size)
        return []
    return with_size(x.shape, dim, index.size)


def _take(x: Array, dim: int, index: Array) -> Array:
    require_in_range(index, x.shape[dim], IndexError)
    if x.flags.c_contiguous:
        return x.take(index, dim)
    return np.asarray(x[(ALL,) * dim + (index,)], order="C")  # `take` would first copy all of `x`


@kernel(
    "aten::index_select(Tensor self, int dim, Tensor index) -> Tensor",
    shape=same_dtype(_index_select_shape),
    variants=OUT,
    traits=Trait.PRIMITIVE | Trait.SAME_BITS,
)
def index_select(x: Array, dim: int, index: Array) -> Array:
    if x.ndim and index.ndim == 1 and index.dtype == INT64:
        return _take(x, wrap_dim(dim, x.ndim), index)
    shape = _index_select_shape(x, dim, index)
    return _take(np.atleast_1d(x), wrap_dim(dim, x.ndim), index.reshape(-1)).reshape(shape)


def _check_embedding(weight: Tensor, indices: Tensor) -> None:
    require(weight.ndim == 2, "an embedding's weight must have rank 2, not {}", weight.ndim)
    require_integers(indices)


def _embedding(weight: Array, indices: Array, *_: object) -> Array:
    _check_embedding(weight, indices)
    return _take(weight, 0, indices)


@composite(
    "aten::embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool scale_grad_by_freq=False,"
    " bool sparse=False) -> Tensor",
    fast=_embedding,
    shape=only_dtype,
    traits=Trait.SAME_BITS,
)
def embedding(weight: Tensor, indices: Tensor, *_: object) -> Tensor:
    _check_embedding(weight, indices)
    rows = aten.index_select(weight, 0, aten.reshape(indices, [indices.size]))
    return aten.view(rows, [*indices.shape, weight.shape[1]])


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
                require(size <= most, message, have, room, dim)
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


@kernel(
    "aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor",
    shape=same_dtype(_gather_shape),
    variants=OUT,
    traits=Trait.PRIMITIVE | Trait.SAME_BITS,
)
def gather(x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    dim = check_along(x, dim, index)
    if not index.size:
        return np.empty(index.shape, x.dtype)
    if not x.ndim or not index.ndim:
        return gather(x.reshape(-1), 0, index.reshape(-1), False).reshape(index.shape)
    x, where = along(x, dim, index)
    return np.ascontiguousarray(x[where])


@composite("aten::take(Tensor self, Tensor index) -> Tensor", variants=OUT)
def take(x: Tensor, index: Tensor) -> Tensor:
    require(index.dtype == INT64, "take needs an index of dtype int64, not {}", index.dtype)
    return aten.index(aten.flatten(x), [index])


@composite(
    "aten::take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor",
    variants=OUT,
    shape=only_dtype,
    traits=Trait.SAME_BITS,
)
def take_along_dim(x: Tensor, index: Tensor, dim: int | None) -> Tensor:
    require(index.dtype == INT64, "take_along_dim needs indices of dtype int64, not {}", index.dtype)
    if dim is None:
        return aten.gather(aten.flatten(x), 0, aten.flatten(index))
    require(x.ndim == index.ndim, "take_along_dim needs indices of rank {}, not {}", x.ndim, index.ndim)
    dim = wrap_dim(dim, x.ndim)
    if x.ndim:
        shape = broadcast_shapes(with_size(x.shape, dim, 1), with_size(index.shape, dim, 1))
        x, index = (aten.expand(each, with_size(shape, dim, -1)) for each in (x, index))
        index = aten.where(aten.lt(index, 0), aten.add(index, x.shape[dim]), index)
    return aten.gather(x, dim, index)


def _masked_shape(x: Tensor, mask: Tensor) -> Sequence[int | None]:
    require(mask.dtype == BOOL, "a mask must have dtype bool, not {}", mask.dtype)
    broadcast_shapes(x.shape, mask.shape)
    return [None]


@kernel(
    "aten::masked_select(Tensor self, Tensor mask) -> Tensor", shape=same_dtype(_masked_shape), traits=Trait.PRIMITIVE
)
def masked_select(x: Array, mask: Array) -> Array:
    if mask.shape != x.shape or mask.dtype != BOOL:
        _masked_shape(x, mask)
        x, mask = np.broadcast_arrays(x, mask)
    return x[mask]


def _nonzero_type(x: Tensor) -> TensorType:
    return partly_known(INT64, lambda: [None, x.ndim])


@kernel(
    "aten::nonzero(Tensor self) -> Tensor",
    "aten::argwhere(Tensor self) -> Tensor",
    shape=_nonzero_type,
    traits=Trait.PRIMITIVE,
    layout=COLUMN_MAJOR,
)
def nonzero(x: Array) -> Array:
    if not x.ndim:
        return np.empty((int(bool(x)), 0), INT64)
    return np.array((x if x.dtype == BOOL else x != 0).nonzero()).T


@composite("aten::nonzero_numpy(Tensor self) -> Tensor[]")
def nonzero_by_dim(x: Tensor) -> list[Tensor]:
    positions = aten.nonzero(x if x.ndim else aten.unsqueeze(x, 0))
    return [aten.select(positions, 1, dim) for dim in range(x.ndim or 1)]


@composite(
    "aten::nonzero.as_tuple(Tensor self, *, bool as_tuple) -> Union(Tensor, (Tensor, ...))",
    result=lambda as_tuple: tuple_of(TENSOR) if as_tuple else TENSOR,
)
def nonzero_as_tuple(x: Tensor, as_tuple: bool) -> Tensor | tuple[Tensor, ...]:
    return tuple(nonzero_by_dim(x)) if as_tuple else aten.nonzero(x)


@composite("aten::nonzero_static(Tensor self, *, SymInt size, int fill_value=-1) -> Tensor")
def nonzero_static(x: Tensor, size: int, fill_value: int) -> Tensor:
    require(size >= 0, "nonzero_static needs a size that is not negative")
    found = aten.nonzero(x)
    return aten.constant_pad_nd(found, [0, 0, 0, size - found.shape[0]], fill_value)


def _one_hot_type(x: Tensor, classes: int) -> TensorType:
    require(x.dtype == INT64, "one_hot needs a tensor of dtype int64, not {}", x.dtype)
    return meta(INT64, [*x.shape, None if classes == -1 else classes])


def _one_hot(x: Array, classes: int) -> Array:
    _one_hot_type(x, classes)
    require(x.size > 0 or classes > 0, "one_hot cannot tell the number of classes from an empty tensor")
    classes = int(x.max()) + 1 if classes == -1 else classes
    require_in_range(x, classes, RuntimeError)
    result = np.zeros((x.size, classes), INT64)
    result[np.arange(x.size), x.ravel()] = 1
    return result.reshape((*x.shape, classes))


@composite(
    "aten::one_hot(Tensor self, int num_classes=-1) -> Tensor",
    fast=_one_hot,
    shape=_one_hot_type,
    traits=Trait.SAME_BITS,
)
def one_hot(x: Tensor, classes: int) -> Tensor:
    _one_hot_type(x, classes)
    decompose_only_if(classes > 0, "the largest class")
    require_all(aten.eq(aten.clamp(x, 0, classes - 1), x), "one_hot has a class that is out of range")
    return aten.to(aten.eq(aten.unsqueeze(x, -1), aten.arange(classes)), INT64)
