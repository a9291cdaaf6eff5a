"""The factorisations that NumPy uses but does not offer, on stacks of matrices and with LAPACK's conventions."""

import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opscript.types import Array

_FEW_ROWS = 16
_CALLS_PER_ROW = 4  # of LAPACK on one small matrix, which take as long as NumPy does for a row of a whole stack
_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


@functools.cache
def _routine(library: str, name: str, code: str) -> Callable[..., Any]:
    routine: Callable[..., Any] = getattr(importlib.import_module(f"scipy.linalg.{library}"), _PREFIXES[code] + name)
    return routine


def _are_many_and_small(stack: Array) -> bool:
    rows: int = stack.shape[-2]
    return rows <= _FEW_ROWS and int(math.prod(stack.shape[:-2])) > _CALLS_PER_ROW * rows


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def identity_like(a: Array, rows: int, columns: int | None = None) -> Array:
    eye = np.eye(rows, columns, dtype=a.dtype)
    return np.broadcast_to(eye, (*a.shape[:-2], *eye.shape)).copy()


def first_failure(failed: Array) -> Array:
    """LAPACK's `info`: the place of the first true item in each row, counted from 1, or else 0."""
    if not np.count_nonzero(failed):
        return np.zeros(failed.shape[:-1], np.int32)
    return ((np.cumsum(failed, -1) == 0).sum(-1) + 1).astype(np.int32) * failed.any(-1)  # type: ignore[no-any-return]


def _has_subnormal_pivot(a: Array) -> bool:
    """BLAS multiplies by a pivot's reciprocal, which is then infinite."""
    pivots = abs(a.diagonal(0, -2, -1))
    return bool(np.count_nonzero(pivots >= np.finfo(a.dtype).tiny) < np.count_nonzero(pivots > 0))


def substitute(a: Array, b: Array, upper: bool, unit: bool) -> None:
    """Overwrite `b` with the solution of a triangular system."""
    if _are_many_and_small(b) or _has_subnormal_pivot(a):
        for at in reversed(range(a.shape[-1])) if upper else range(a.shape[-1]):
            row, solved = slice(at, at + 1), slice(at + 1, None) if upper else slice(at)
            b[..., row, :] -= a[..., row, solved] @ b[..., solved, :]
            b[..., row, :] /= 1 if unit else a[..., row, row]
        return
    solve = _routine("blas", "trsm", a.dtype.char)
    a = a if a.shape[:-2] == b.shape[:-2] else np.broadcast_to(a, (*b.shape[:-2], *a.shape[-2:]))
    for each in _matrices_in(b):  # as transposes, since BLAS takes columns
        b[each] = solve(1, a[each].T, b[each].T, side=1, lower=upper, diag=unit).T


def _matrices_in(stack: Array) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, stack.shape[:-2]))


def _magnitude(a: Array) -> Array:
    return abs(a.real) + abs(a.imag) if a.dtype.kind == "c" else abs(a)


def _swap(stack: Array, row: int, others: Array) -> None:
    each: Any = np.arange(len(stack)) if len(stack) != 1 else 0
    others = others if len(stack) != 1 else others[0]  # plain ints index ten times faster
    stack[each, others], stack[each, row] = stack[each, row].copy(), stack[each, others].copy()


def lu_factor(a: Array) -> tuple[Array, Array]:
    """L and U in one matrix, and the row that each step swapped with, counted from 1."""
    *batch, rows, columns = a.shape
    lu, pivots = np.empty((*batch, columns, rows), a.dtype).mT, np.empty((*batch, min(rows, columns)), np.int32)
    if not a.size:
        return lu, pivots
    if not _are_many_and_small(a):
        for each in _matrices_in(a):
            lu[each], pivots[each], _ = _routine("lapack", "getrf", a.dtype.char)(a[each])
        if not _has_subnormal_pivot(lu):
            return lu, pivots + 1
    lu[...] = a
    _eliminate(lu.reshape(-1, rows, columns), pivots.reshape(-1, pivots.shape[-1]))
    return lu, pivots + 1


def _eliminate(lu: Array, pivots: Array) -> None:
    for at in range(pivots.shape[1]):
        pivots[:, at] = _magnitude(lu[:, at:, at]).argmax(1) + at
        _swap(lu, at, pivots[:, at])
        pivot, below = lu[:, at, None, at, None], lu[:, at + 1 :, at, None]
        below /= np.where(pivot == 0, 1, pivot)
        lu[:, at + 1 :, at + 1 :] -= below * lu[:, at, None, at + 1 :]


def row_order(pivots: Array, rows: int) -> Array:
    """For each row of L @ U, the row of the matrix that it is."""
    swaps = pivots.reshape(int(np.prod(pivots.shape[:-1])), pivots.shape[-1]) - 1
    order = np.tile(np.arange(rows), (len(swaps), 1))
    for row, others in enumerate(swaps.T):
        _swap(order, row, others)
    return order.reshape(*pivots.shape[:-1], rows)


def cholesky_by_columns(a: Array) -> tuple[Array, Array]:
    """The lower factor and `info`, for when some matrix is not positive definite."""
    lower, failed = np.tril(a), np.zeros(a.shape[:-1], bool)
    for at in range(a.shape[-1]):
        column = lower[..., at:, at] - (lower[..., at:, :at] @ adjoint(lower[..., at : at + 1, :at]))[..., 0]
        square = column[..., :1].real
        failed[..., at] = ~(square[..., 0] > 0)
        lower[..., at:, at] = column / np.sqrt(np.where(square > 0, square, 1))
    return lower, first_failure(failed)


def reflect(reflectors: Array, scales: Array, x: Array) -> Array:
    """Multiply `x`, in place, by the product of Householder reflections."""
    for at in reversed(range(scales.shape[-1])):
        v = reflectors[..., at:, at : at + 1].copy()
        v[..., 0, :] = 1
        x[..., at:, :] -= scales[..., at, None, None] * v * (adjoint(v) @ x[..., at:, :])
    return x


_GROWTH = (1 + 17**0.5) / 8  # Bunch and Kaufman's bound, which decides between a pivot of size 1 and of size 2


def _mirrored(a: Array, hermitian: bool) -> Array:
    return adjoint(a) if hermitian else a.mT


def _symmetric(lower: Array, hermitian: bool) -> Array:
    return np.tril(lower) + _mirrored(np.tril(lower, -1), hermitian)


def ldl_factor(a: Array, hermitian: bool) -> tuple[Array, Array, int]:
    """Bunch-Kaufman on one matrix. A pivot of size 2 shows as two equal negative entries."""
    work, pivots, info, at = _symmetric(a, hermitian), np.zeros(len(a), np.int32), 0, 0
    while at < len(a):
        rest, width, other = work[at:, at:], 1, 0
        corner, below = _magnitude(rest[0, 0]), _magnitude(rest[1:, 0])
        largest = below.max(initial=0)
        if corner < _GROWTH * largest:
            row = 1 + int(np.argmax(below))
            rival = _magnitude(np.delete(rest[row], row)).max()
            if corner * rival < _GROWTH * largest**2:
                width, other = 1 if _magnitude(rest[row, row]) >= _GROWTH * rival else 2, row
        rest[[width - 1, other]] = rest[[other, width - 1]]
        rest[:, [width - 1, other]] = rest[:, [other, width - 1]]
        if corner == largest == 0:
            info = info or at + 1
        else:
            rest[width:, :width] = rest[width:, :width] @ np.linalg.inv(rest[:width, :width])
            rest[width:, width:] -= rest[width:, :width] @ rest[:width, width:]
        pivots[at : at + width] = (at + other + 1) * (1 if width == 1 else -1)
        at += width
    return np.tril(work), pivots, info


def ldl_solve(factors: Array, pivots: Array, b: Array, hermitian: bool) -> None:
    """Overwrite `b` with the solution, for one matrix."""
    blocks, at = [], 0
    while at < len(factors):
        end = at + (1 if pivots[at] > 0 else 2)
        blocks.append((slice(at, end), slice(end, None), [end - 1, abs(pivots[at]) - 1]))
        at = end
    for block, rest, pair in blocks:
        b[pair] = b[pair[::-1]]
        b[rest] -= factors[rest, block] @ b[block]
        b[block] = np.linalg.solve(_symmetric(factors[block, block], hermitian), b[block])
    for block, rest, pair in reversed(blocks):
        b[block] -= _mirrored(factors[rest, block], hermitian) @ b[rest]
        b[pair] = b[pair[::-1]]
