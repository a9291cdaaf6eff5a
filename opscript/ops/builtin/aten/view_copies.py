"""Views without aliasing: `*_copy` reads one, and `*_scatter` gives the tensor as a write to one would leave it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.aten import properties
from opscript.ops.builtin.aten.triangles import diagonal_numbers
from opscript.ops.builtin.aten.views import as_strided
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.layouts import LIKE_INPUT
from opscript.ops.core.memory import copy_of, storage_extent
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import require_same_shape, same_dtype
from opscript.ops.core.shapes import slice_bounds, with_size, wrap_dim, wrap_index
from opscript.ops.core.staged import greatest, least, proved
from opscript.ops.primitives import copies, views
from opscript.types import Array
from opscript.types.dtypes import BOOL, DType

_BOUNDS = "int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1"
_STRIDES = "SymInt[] size, SymInt[] stride, SymInt? storage_offset=None"
_DIAGONAL = "int offset=0, int dim1=0, int dim2=1"


def _dense_copy(x: Tensor) -> Tensor:
    return aten.clone(x, memory_format="contiguous_format")


def _copying(view: str) -> Callable[..., object]:
    def copy(*arguments: Any) -> Tensor | list[Tensor]:
        found = aten[view](*arguments)
        return list(map(_dense_copy, found)) if isinstance(found, list) else _dense_copy(found)

    return copy


for _schema in (
    "alias_copy(Tensor self) -> Tensor",
    f"as_strided_copy(Tensor self, {_STRIDES}) -> Tensor",
    "detach_copy(Tensor self) -> Tensor",
    f"diagonal_copy(Tensor self, {_DIAGONAL}) -> Tensor",
    "lift_fresh_copy(Tensor self) -> Tensor",
    "narrow_copy(Tensor self, int dim, SymInt start, SymInt length) -> Tensor",
    "permute_copy(Tensor self, int[] dims) -> Tensor",
    "select_copy.int(Tensor self, int dim, SymInt index) -> Tensor",
    f"slice_copy.Tensor(Tensor self, {_BOUNDS}) -> Tensor",
    "split_copy.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[]",
    "split_with_sizes_copy(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor[]",
    "squeeze_copy(Tensor self) -> Tensor",
    "squeeze_copy.dim(Tensor self, int dim) -> Tensor",
    "squeeze_copy.dims(Tensor self, int[] dim) -> Tensor",
    "t_copy(Tensor self) -> Tensor",
    "transpose_copy.int(Tensor self, int dim0, int dim1) -> Tensor",
    "unbind_copy.int(Tensor self, int dim=0) -> Tensor[]",
    "unfold_copy(Tensor self, int dimension, int size, int step) -> Tensor",
    "unsqueeze_copy(Tensor self, int dim) -> Tensor",
    "view_as_complex_copy(Tensor self) -> Tensor",
    "view_as_real_copy(Tensor self) -> Tensor",
):
    composite(f"aten::{_schema}")(_copying(_schema.partition("_copy")[0]))


@composite(
    "aten::view_copy(Tensor self, SymInt[] size) -> Tensor",
    "aten::view_copy.dtype(Tensor self, ScalarType dtype) -> Tensor",
)
def view_copy(x: Tensor, how: DType | list[int]) -> Tensor:
    return aten.view(_dense_copy(x), how)


@composite("aten::expand_copy(Tensor self, SymInt[] size, *, bool implicit=False) -> Tensor")
def expand_copy(x: Tensor, shape: Sequence[int], implicit: bool) -> Tensor:
    return _dense_copy(aten.expand(x, shape))


def _replacement(part: Tensor, source: Tensor) -> Tensor:
    require_same_shape(source.shape, part.shape, "a source of shape {} cannot replace a part of shape {}")
    return source if source.dtype == part.dtype else aten.to(source, part.dtype)


def _writing_through(view: Callable[..., Array]) -> Callable[..., Array]:
    def scatter(x: Array, source: Array, *where: int | None) -> Array:
        result = copy_of(x, x.dtype)
        part = view(result, *where)
        copies.copy_(part, np.asarray(_replacement(part, source)))
        return result

    return scatter


@composite(
    "aten::select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor",
    fast=_writing_through(views.select),
    layout=LIKE_INPUT,
)
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    source, dim = _replacement(aten.select(x, dim, index), source), wrap_dim(dim, x.ndim)
    size = x.shape[dim]
    chosen = aten.view(aten.eq(aten.arange(size), wrap_index(index, size)), with_size([1] * x.ndim, dim, size))
    return aten.where(chosen, aten.unsqueeze(source, dim), x)


@composite(
    f"aten::slice_scatter(Tensor self, Tensor src, {_BOUNDS}) -> Tensor",
    fast=_writing_through(views.slice_),
    layout=LIKE_INPUT,
)
def slice_scatter(x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    source, dim = _replacement(aten.slice(x, dim, start, end, step), source), wrap_dim(dim, x.ndim)
    size, later = x.shape[dim], [0, 0] * (x.ndim - 1 - dim)
    first, length = slice_bounds(size, start, end, step)
    step = step if proved(step == 1) else least(step, greatest(size, 1))

    def spread(part: Tensor) -> Tensor:
        """Each element of a part where the slice has it, with zeros between."""
        if not proved(step == 1):
            part = aten.constant_pad_nd(aten.unsqueeze(part, dim + 1), [*later, 0, step - 1])
            part = aten.flatten(part, dim, dim + 1)
        return aten.constant_pad_nd(part, [*later, first, size - first - part.shape[dim]])

    return aten.where(spread(aten.ones(with_size([1] * x.ndim, dim, length), dtype=BOOL)), spread(source), x)


@composite(
    f"aten::diagonal_scatter(Tensor self, Tensor src, {_DIAGONAL}) -> Tensor",
    fast=_writing_through(views.diagonal),
    layout=LIKE_INPUT,
)
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    source = _replacement(aten.diagonal(x, offset, dim1, dim2), source)
    matrices = aten.movedim(x, [dim1, dim2], [-2, -1])
    rows, columns = matrices.shape[-2:]
    before = least(greatest(offset, 0), columns)
    by_column = aten.unsqueeze(aten.constant_pad_nd(source, [before, columns - before - source.shape[-1]]), -2)
    replaced = aten.where(aten.eq(diagonal_numbers(rows, columns), offset), by_column, matrices)
    return aten.contiguous(aten.movedim(replaced, [-2, -1], [dim1, dim2]))


@kernel(
    f"aten::as_strided_scatter(Tensor self, Tensor src, {_STRIDES}) -> Tensor",
    shape=same_dtype(lambda x, *_: x.shape),
    traits=Trait.OBSERVES_STRIDES,
    layout=None,
)
def as_strided_scatter(x: Array, source: Array, *where: Any) -> Array:
    """The strides count in the storage of `x`, so all of that is copied."""
    start, length = storage_extent(x)
    storage = as_strided(x, [length], [1], 0).copy()
    result = as_strided(storage, list(x.shape), properties.strides(x), start)
    shape, strides, offset = where
    part = as_strided(storage, shape, strides, start if offset is None else offset)
    copies.copy_(part, np.asarray(_replacement(part, source)))
    return result
