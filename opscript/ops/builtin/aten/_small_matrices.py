"""Elimination on small matrices as loops of tensor operators, which native code runs faster than a call of LAPACK.

A nearly singular matrix is left to LAPACK, which decides whether it is an error.
"""

from __future__ import annotations

from typing import cast

from opscript.ops.core.layouts import COLUMN_MAJOR
from opscript.ops.core.loops import repeat
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten, find_operator
from opscript.ops.core.staged import assume, current, proved
from opscript.types import dtypes

_MAX_ORDER = 32
_LEAST_PIVOTS = {dtypes.FLOAT32: 1e-5, dtypes.FLOAT64: 1e-12}  # relative to the matrix's items


def solve(a: Tensor, b: Tensor, left: bool) -> object:
    if left is not True or not _is_small(a) or b.dtype != a.dtype:
        return NotImplemented
    if a.ndim == 2 and b.ndim == 1 and proved(b.size == a.shape[-1]):
        return aten.select(_eliminate(a, aten.unsqueeze(b, 1))[0], 1, 0)
    fits = b.ndim == a.ndim and all(proved(one == other) for one, other in zip(a.shape[:-1], b.shape))
    return _eliminate(a, b)[0] if fits else NotImplemented


def inverse(a: Tensor) -> object:
    if not _is_small(a):
        return NotImplemented
    return _eliminate(a, aten.expand(aten.eye(a.shape[-1], dtype=a.dtype), a.shape))[0]


def determinant(a: Tensor) -> object:
    return _eliminate(a, aten.slice(a, -1, 0, 0))[1] if _is_small(a) else NotImplemented


def cholesky(a: Tensor, upper: bool) -> object:
    if upper is not False or not _is_small(a):
        return NotImplemented
    places = aten.arange(a.shape[-1])

    def step(k: int, rest: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        pivot = _row(_column(rest, k), k)
        _assume_clear_of_zero(pivot, aten.abs(_row(_column(a, k), k)))
        column = aten.where(aten.ge(aten.unsqueeze(places, 1), k), aten.div(_column(rest, k), aten.sqrt(pivot)), 0)
        rest = aten.sub(rest, aten.mul(column, aten.transpose(column, -1, -2)))
        return rest, aten.where(aten.eq(places, k), column, factor)

    return _by_columns(repeat(a.shape[-1], step, a, aten.zeros_like(a))[1])


def _is_small(a: Tensor) -> bool:
    if a.ndim < 2 or a.dtype not in _LEAST_PIVOTS:
        return False
    rows, columns = a.shape[-2:]
    return isinstance(rows, int) and proved(rows == columns) and 0 < rows <= _MAX_ORDER


def _row(x: Tensor, k: int) -> Tensor:
    return aten.unsqueeze(aten.select(x, -2, k), -2)


def _column(x: Tensor, k: int) -> Tensor:
    return aten.unsqueeze(aten.select(x, -1, k), -1)


def _by_columns(x: Tensor) -> Tensor:
    """A copy that is laid out as LAPACK's results are."""
    return cast("Tensor", current().call(find_operator("aten::_laid_out"), [aten.clone(x), COLUMN_MAJOR]))


def _assume_clear_of_zero(pivot: Tensor, scale: Tensor) -> None:
    is_clear = aten.all(aten.gt(pivot, aten.mul(scale, _LEAST_PIVOTS[pivot.dtype])))
    assume(aten.item(is_clear), "no matrix is nearly singular")


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The solution and the determinant, by Gauss-Jordan elimination with partial pivoting."""
    order = a.shape[-1]
    rows, scale = aten.unsqueeze(aten.arange(order), 1), aten.amax(aten.abs(a), [-2, -1], True)

    def step(k: int, m: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
        best = aten.argmax(aten.where(aten.ge(rows, k), aten.abs(_column(m, k)), -1), -2, True)
        lead = aten.sum(aten.where(aten.eq(rows, best), m, 0), [-2], True)
        pivot = _column(lead, k)
        _assume_clear_of_zero(aten.abs(pivot), scale)
        m, lead = aten.where(aten.eq(rows, best), _row(m, k), m), aten.div(lead, pivot)
        m = aten.where(aten.eq(rows, k), lead, aten.sub(m, aten.mul(_column(m, k), lead)))
        return m, aten.mul(product, aten.where(aten.eq(best, k), pivot, aten.neg(pivot)))

    m, product = repeat(order, step, aten.cat([a, b], -1), aten.ones_like(scale))
    return _by_columns(aten.slice(m, -1, order)), aten.clone(aten.select(aten.select(product, -1, 0), -1, 0))
