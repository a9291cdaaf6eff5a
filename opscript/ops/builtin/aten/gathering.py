"""Reading the elements that tensors of indices or masks pick out."""

from collections.abc import Sequence

import numpy as np

from opscript.ops.core.checks import decompose_only_if, require_all
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import only_dtype
from opscript.ops.core.shapes import broadcast_shapes, with_size, wrap_dim
from opscript.ops.core.staged import meta, require
from opscript.ops.primitives.gathering import require_in_range, require_integers, take_along
from opscript.types import TENSOR, Array, TensorType, tuple_of
from opscript.types.dtypes import INT64


@composite(
    "aten::index.Tensor_hacked_twin(Tensor self, Tensor[] indices) -> Tensor",
    "aten::_unsafe_index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
)
def index_by_list(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return aten.index.Tensor(x, indices)


def _check_embedding(weight: Tensor, indices: Tensor) -> None:
    require(weight.ndim == 2, "an embedding's weight must have rank 2, not {}", weight.ndim)
    require_integers(indices)


def _embedding(weight: Array, indices: Array, *_: object) -> Array:
    _check_embedding(weight, indices)
    return take_along(weight, 0, indices)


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


@composite("aten::nonzero_static(Tensor self, *, SymInt size, int fill_value=-1) -> Tensor", layout=CONTIGUOUS)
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
