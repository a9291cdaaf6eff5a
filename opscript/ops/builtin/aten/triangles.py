"""The triangles and diagonals of matrices."""

import functools
from typing import Any

import numpy as np

from opscript.ops.builtin.aten.factories import chosen
from opscript.ops.declare import OUT, UNARY, composite
from opscript.ops.registry import aten
from opscript.ops.shapes import wrap_dim
from opscript.ops.staged import greatest, least, require
from opscript.types import Array
from opscript.types.dtypes import INT64

_SMALL = 2**14  # masks of up to this many elements are kept
_small_triangle = functools.lru_cache(maxsize=64)(np.tri)


def _clamped(offset: Any, rows: Any, columns: Any) -> Any:
    return least(greatest(offset, -rows - 1), columns + 1)


def _offsets(rows: Any, columns: Any) -> Any:
    """Which diagonal each element of a matrix is on."""
    return aten.sub(aten.arange(columns), aten.unsqueeze(aten.arange(rows), 1))


def _declare_triangle(name: str, compare: str) -> None:
    def matrix_shape(x: Any) -> Any:
        require(x.ndim >= 2, "{} needs a tensor of rank 2 or more", name)
        return x.shape[-2:]

    def fast(x: Array, offset: int) -> Array:
        rows, columns = matrix_shape(x)
        make = _small_triangle if rows * columns <= _SMALL else np.tri
        lower, zero = make(rows, columns, _clamped(offset, rows, columns) - (name == "triu"), bool), x.dtype.type(0)
        return np.ascontiguousarray(np.where(lower, zero, x) if name == "triu" else np.where(lower, x, zero))

    @composite(f"aten::{name}(Tensor self, SymInt diagonal=0) -> Tensor", variants=UNARY, fast=fast)
    def triangle(x: Any, offset: Any) -> Any:
        inside = getattr(aten, compare)(_offsets(*matrix_shape(x)), offset)
        return aten.where(inside, x, aten.zeros([], dtype=x.dtype))

    @composite(
        f"aten::{name}_indices(int row, int col, int offset=0, *, ScalarType? dtype=long, Layout? layout=None,"
        " Device? device=None, bool? pin_memory=None) -> Tensor"
    )
    def indices(rows: Any, columns: Any, offset: Any, *options: Any) -> Any:
        positions = aten.nonzero(getattr(aten, compare)(_offsets(rows, columns), offset))
        return aten.to(aten.contiguous(aten.t(positions)), chosen(INT64, *options))


_declare_triangle("tril", "le")
_declare_triangle("triu", "ge")


@composite("aten::diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor")
def diag_embed(x: Any, offset: Any, dim1: int, dim2: int) -> Any:
    require(x.ndim > 0, "diag_embed needs a tensor of rank 1 or more", error=IndexError)
    dims = [wrap_dim(dim, x.ndim + 1) for dim in (dim1, dim2)]
    require(dims[0] != dims[1], "a diagonal needs two different dimensions")
    shape = list(x.shape[:-1])
    for dim in sorted(dims):
        shape.insert(dim, x.shape[-1] + greatest(offset, -offset))
    result = aten.zeros(shape, dtype=x.dtype)
    aten.copy_(aten.diagonal(result, offset, *dims), x)
    return result


@composite("aten::diag(Tensor self, int diagonal=0) -> Tensor", variants=OUT)
def diag(x: Any, offset: Any) -> Any:
    require(x.ndim in (1, 2), "diag needs a tensor of rank 1 or 2, not {}", x.ndim)
    return diag_embed(x, offset, 0, 1) if x.ndim == 1 else aten.clone(aten.diagonal(x, offset))


@composite("aten::diagflat(Tensor self, int offset=0) -> Tensor")
def diagflat(x: Any, offset: Any) -> Any:
    return diag_embed(aten.flatten(x), offset, 0, 1)
