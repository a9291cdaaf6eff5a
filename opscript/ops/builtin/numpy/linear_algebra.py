"""`numpy.linalg` and `numpy.fft`. Norms, and elimination on small matrices, are native."""

from __future__ import annotations

import math
from typing import Any

from opscript.ops.builtin.numpy import reductions
from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._operands import ArrayLike, Axes, as_array, as_arrays, as_axes, converted, only_if
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.types import NDARRAY, TupleType, Type, dtypes

_MAX_ORDER = 32


def _inexact(x: Tensor) -> Tensor:
    only_if(x.dtype != dtypes.FLOAT16, "floats of 16 bits")
    return x if dtypes.is_inexact(x.dtype) else converted(x, dtypes.FLOAT64)


@function("linalg.norm(x, ord=None, axis=None, keepdims=False)", does=Does.SCALARS)
def norm(a: ArrayLike, ord: Any, axis: Axes, keepdims: bool) -> Tensor:
    x = _inexact(as_array(a))
    count = len(as_axes(axis, x.ndim))
    is_euclidean = (count, known(ord)) in ((1, None), (1, 2), (2, None), (2, "fro")) or (ord is None and axis is None)
    if is_euclidean:
        return aten.sqrt(reductions.sum_(reductions.squared_magnitude(x), axis, None, keepdims))
    only_if(count == 1 and ord in (1, math.inf, -math.inf) and x.size > 0, f"the order {ord!r}")
    reduce = reductions.sum_ if ord == 1 else reductions.max_ if ord > 0 else reductions.min_
    return reduce(aten.abs(x), axis, keepdims=keepdims)


def _small(x: Tensor) -> Tensor:
    """NumPy computes in float64 whatever it is given, and decides what is singular."""
    is_small = x.ndim > 1 and all(isinstance(size, int) and 0 < size <= _MAX_ORDER for size in x.shape[-2:])
    only_if(is_small and x.shape[-1] == x.shape[-2] and x.dtype.kind != "c", "a matrix that is not small and real")
    return converted(x, dtypes.FLOAT64)


def _like(result: Tensor, x: Tensor) -> Tensor:
    return aten._to_copy(result, dtype=_inexact(x).dtype, memory_format="contiguous_format")


@function("linalg.inv(a)")
def inv(a: ArrayLike) -> Tensor:
    return _like(aten.linalg_inv(_small(as_array(a))), as_array(a))


@function("linalg.det(a)", does=Does.SCALARS)
def det(a: ArrayLike) -> Tensor:
    return _like(aten.linalg_det(_small(as_array(a))), as_array(a))


@function("linalg.cholesky(a, *, upper=False)")
def cholesky(a: ArrayLike) -> Tensor:
    return _like(aten.linalg_cholesky(_small(as_array(a))), as_array(a))


@function("linalg.solve(a, b)")
def solve(a: ArrayLike, b: ArrayLike) -> Tensor:
    x, y = as_arrays([_inexact(as_array(a)), _inexact(as_array(b))])
    only_if(x.ndim == 2 and y.ndim in (1, 2) and y.shape[0] == x.shape[0], "a batch of systems")
    return _like(aten.linalg_solve(_small(x), converted(y, dtypes.FLOAT64)), x)


def _named(*fields: str) -> Type:
    return TupleType((NDARRAY,) * len(fields), fields)


left_to_numpy(
    "linalg.svd(a, full_matrices=True, compute_uv=True, hermitian=False) -> Any",
    result=lambda compute_uv: _named("U", "S", "Vh") if compute_uv else NDARRAY,
)
left_to_numpy(
    "linalg.qr(a, mode='reduced') -> Any",
    result=lambda mode: NDARRAY if mode == "r" else TupleType((NDARRAY,) * 2) if mode == "raw" else _named("Q", "R"),
)
left_to_numpy("linalg.matrix_power(a, n)", does=Does.VIEW)
left_to_numpy(
    "linalg.slogdet(a) -> (ndarray sign, ndarray logabsdet)",
    "linalg.eig(a) -> (ndarray eigenvalues, ndarray eigenvectors)",
    "linalg.eigh(a, UPLO='L') -> (ndarray eigenvalues, ndarray eigenvectors)",
    "linalg.eigvals(a)",
    "linalg.eigvalsh(a, UPLO='L')",
    "linalg.svdvals(x)",
    "linalg.lstsq(a, b, rcond=None) -> (ndarray, ndarray, ndarray, ndarray)",
    "linalg.pinv(a, rcond=None, hermitian=False)",
    "linalg.matrix_rank(A, tol=None, hermitian=False)",
    "linalg.cond(x, p=None)",
    "linalg.trace(x, *, offset=0, dtype=None)",
    "linalg.vector_norm(x, *, axis=None, keepdims=False, ord=2)",
    "linalg.matrix_norm(x, *, keepdims=False, ord='fro')",
    "linalg.tensorinv(a, ind=2)",
    "linalg.tensorsolve(a, b, axes=None)",
)
_TRANSFORMS = ("fft", "ifft", "rfft", "irfft")
left_to_numpy(
    *(f"fft.{name}(a, n=None, axis=-1, norm=None, out=None)" for name in (*_TRANSFORMS, "hfft", "ihfft")),
    *(f"fft.{name}2(a, s=None, int[]? axes=[-2,-1], norm=None, out=None)" for name in _TRANSFORMS),
    *(f"fft.{name}n(a, s=None, axes=None, norm=None, out=None)" for name in _TRANSFORMS),
    *(f"fft.{name}(n, d=1.0)" for name in ("fftfreq", "rfftfreq")),
    *(f"fft.{name}(x, axes=None)" for name in ("fftshift", "ifftshift")),
)
