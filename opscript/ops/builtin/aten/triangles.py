"""The triangles and diagonals of matrices."""

import functools
from typing import Any

import numpy as np

from opscript.ops.core.declare import OUT, UNARY, composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import only_dtype
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import greatest, least, require
from opscript.ops.primitives import views
from opscript.ops.primitives.factories import chosen
from opscript.types import Array
from opscript.types.dtypes import INT64

_SMALL = 2**14  # masks of up to this many elements are kept
_small_triangle = functools.lru_cache(maxsize=64)(np.tri)


def _clamped(offset: int, rows: int, columns: int) -> int:
    return least(greatest(offset, -rows - 1), columns + 1)


def diagonal_numbers(rows: int, columns: int) -> Tensor:
    """Which diagonal each element of a matrix is on."""
    return aten.sub(aten.arange(columns), aten.unsqueeze(aten.arange(rows), 1))


def _declare_triangle(name: str, compare: str) -> None:
    def matrix_shape(x: Tensor) -> tuple[int, ...]:
        require(x.ndim >= 2, "{} needs a tensor of rank 2 or more", name)
        return x.shape[-2:]

    def fast(x: Array, offset: int) -> Array:
        rows, columns = matrix_shape(x)
        make = _small_triangle if rows * columns <= _SMALL else np.tri
        lower, zero = make(rows, columns, _clamped(offset, rows, columns) - (name == "triu"), bool), x.dtype.type(0)
        return np.ascontiguousarray(np.where(lower, zero, x) if name == "triu" else np.where(lower, x, zero))

    @composite(
        f"aten::{name}(Tensor self, SymInt diagonal=0) -> Tensor",
        variants=UNARY,
        fast=fast,
        shape=only_dtype,
        traits=Trait.SAME_BITS,
    )
    def triangle(x: Tensor, offset: int) -> Tensor:
        inside = aten[compare](diagonal_numbers(*matrix_shape(x)), offset)
        return aten.where(inside, x, aten.zeros([], dtype=x.dtype))

    @composite(
        f"aten::{name}_indices(int row, int col, int offset=0, *, ScalarType? dtype=long, Layout? layout=None,"
        " Device? device=None, bool? pin_memory=None) -> Tensor"
    )
    def indices(rows: int, columns: int, offset: int, *options: Any) -> Tensor:
        positions = aten.nonzero(aten[compare](diagonal_numbers(rows, columns), offset))
        return aten.to(aten.contiguous(aten.t(positions)), chosen(INT64, *options))


_declare_triangle("tril", "le")
_declare_triangle("triu", "ge")


def _embedding_plan(x: Tensor, offset: int, dim1: int, dim2: int) -> tuple[list[int], int]:
    """The two new dimensions, and their size."""
    require(x.ndim > 0, "diag_embed needs a tensor of rank 1 or more", error=IndexError)
    dims = [wrap_dim(dim, x.ndim + 1) for dim in (dim1, dim2)]
    require(dims[0] != dims[1], "a diagonal needs two different dimensions")
    return dims, x.shape[-1] + greatest(offset, -offset)


def _diag_embed(x: Array, offset: int, dim1: int, dim2: int) -> Array:
    dims, size = _embedding_plan(x, offset, dim1, dim2)
    shape = list(x.shape[:-1])
    for dim in sorted(dims):
        shape.insert(dim, size)
    result = np.zeros(shape, x.dtype)
    views.diagonal(result, offset, *dims)[...] = x
    return result


@composite(
    "aten::diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor",
    fast=_diag_embed,
    shape=only_dtype,
)
def diag_embed(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    dims, size = _embedding_plan(x, offset, dim1, dim2)
    by_column = aten.unsqueeze(aten.constant_pad_nd(x, [greatest(offset, 0), greatest(-offset, 0)]), -2)
    matrices = aten.where(aten.eq(diagonal_numbers(size, size), offset), by_column, aten.zeros([], dtype=x.dtype))
    return aten.contiguous(aten.movedim(matrices, [-2, -1], dims))


@composite("aten::diag(Tensor self, int diagonal=0) -> Tensor", variants=OUT, shape=only_dtype)
def diag(x: Tensor, offset: int) -> Tensor:
    require(x.ndim in (1, 2), "diag needs a tensor of rank 1 or 2, not {}", x.ndim)
    return aten.diag_embed(x, offset) if x.ndim == 1 else aten.clone(aten.diagonal(x, offset))


@composite("aten::trace(Tensor self) -> Tensor")
def trace(x: Tensor) -> Tensor:
    require(x.ndim == 2, "trace needs a matrix, not a tensor of rank {}", x.ndim)
    return aten.sum(aten.diagonal(x))


@composite("aten::diagflat(Tensor self, int offset=0) -> Tensor")
def diagflat(x: Tensor, offset: int) -> Tensor:
    return aten.diag_embed(aten.flatten(x), offset)
