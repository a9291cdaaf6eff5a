"""Functions of a matrix: determinants, norms, powers and the exponential."""

import math
from typing import Any

import numpy as np

from opscript.ops.builtin.aten import _small_matrices
from opscript.ops.builtin.aten._matrices import matrices, matrix_kernel, squares
from opscript.ops.core.accumulation import cast, require_inexact
from opscript.ops.core.checks import fresh
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.loops import native_decomposition
from opscript.ops.core.operands import Scalar, Tensor, Triple
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.ops.core.shapes import reduced_shape, wrap_dim
from opscript.ops.core.staged import meta, proved, require
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType

_TAYLOR_TERMS = 18  # enough for float64, once the norm is at most 1


@matrix_kernel(
    "aten::linalg_det(Tensor A) -> Tensor",
    "aten::det(Tensor self) -> Tensor",
    shape=lambda a: meta(a.dtype, squares(a)[0]),
)
def det(a: Array) -> Array:
    return np.asarray(np.linalg.det(a))


native_decomposition("aten::linalg_det", "aten::det")(_small_matrices.determinant)


@matrix_kernel(
    "aten::linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)",
    "aten::slogdet(Tensor self) -> (Tensor sign, Tensor logabsdet)",
    shape=lambda a: (meta(a.dtype, squares(a)[0]), meta(dtypes.to_real(a.dtype), a.shape[:-2])),
)
def slogdet(a: Array) -> tuple[Array, Array]:
    return tuple(np.linalg.slogdet(a))


@composite("aten::logdet(Tensor self) -> Tensor")
def logdet(a: Tensor) -> Tensor:
    sign, magnitude = aten.linalg_slogdet(a)
    return aten.add(aten.log(sign), magnitude)


@composite("aten::_linalg_det(Tensor A) -> (Tensor result, Tensor LU, Tensor pivots)")
def core_det(a: Tensor) -> Triple:
    return aten.linalg_det(a), *aten.linalg_lu_factor_ex(a)[:2]


@composite("aten::_linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet, Tensor LU, Tensor pivots)")
def core_slogdet(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return *aten.linalg_slogdet(a), *aten.linalg_lu_factor_ex(a)[:2]


_REDUCED = "bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"


@composite(
    f"aten::linalg_matrix_norm(Tensor self, Scalar ord, int[] dim=[-2, -1], {_REDUCED}",
    f'aten::linalg_matrix_norm.str_ord(Tensor self, str ord="fro", int[] dim=[-2, -1], {_REDUCED}',
    variants=OUT,
)
def matrix_norm(a: Tensor, order: Any, dims: list[int], keepdim: bool, dtype: DType | None) -> Tensor:
    require(a.ndim >= 2 and len(dims) == 2, "a matrix norm takes two dimensions, not {} of shape {}", dims, a.shape)
    require_inexact(a.dtype, "matrix_norm")
    rows, columns = dims = [wrap_dim(dim, a.ndim) for dim in dims]
    require(rows != columns, "a matrix norm takes two different dimensions, not {}", dims)
    named = isinstance(known(order), str)
    exists = order in ("fro", "nuc") if named else abs(order) in (1, 2, math.inf)
    require(exists, "there is no matrix norm of order {!r}", order)
    if named and order == "fro":
        return aten.linalg_vector_norm(a, 2, dims, keepdim, dtype=dtype)
    if named or abs(order) == 2:
        sizes, dims = aten.linalg_svdvals(aten.movedim(cast(a, dtype), dims, [-2, -1])), [-1]
    else:
        sizes = aten.linalg_vector_norm(a, 1, [rows if abs(order) == 1 else columns], True, dtype=dtype)
    if named or (order > 0 and proved(sizes.size == 0)):
        norm = aten.sum(sizes, dims)
    else:
        norm = (aten.amax if order > 0 else aten.amin)(sizes, dims)
    return aten.reshape(norm, reduced_shape(a.shape, (rows, columns), True)) if keepdim else norm


@composite(
    f"aten::linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, {_REDUCED}",
    f"aten::linalg_norm.ord_str(Tensor self, str ord, int[1]? dim=None, {_REDUCED}",
    variants=OUT,
)
def norm(a: Tensor, order: Scalar | str | None, dims: list[int] | None, keepdim: bool, dtype: DType | None) -> Tensor:
    count = a.ndim if dims is None else len(dims)
    require(count in (1, 2) or (order is None and dims is None), "norm takes 1 or 2 dimensions, not {}", count)
    if isinstance(known(order), str) or (order is not None and count == 2):
        return matrix_norm(a, order, [0, 1] if dims is None else dims, keepdim, dtype)
    return aten.linalg_vector_norm(a, 2 if order is None else order, dims, keepdim, dtype=dtype)


@composite(
    "aten::nuclear_norm(Tensor self, bool keepdim=False) -> Tensor",
    "aten::nuclear_norm.dim(Tensor self, int[2] dim, bool keepdim=False) -> Tensor",
)
def nuclear_norm(a: Tensor, *options: Any) -> Tensor:
    return matrix_norm(a, "nuc", options[0] if len(options) == 2 else list(range(a.ndim)), options[-1], None)


@composite(
    "aten::linalg_cond(Tensor self, Scalar? p=None) -> Tensor",
    "aten::linalg_cond.p_str(Tensor self, str p) -> Tensor",
    variants=OUT,
)
def cond(a: Tensor, order: Any) -> Tensor:
    batch, *_ = matrices(a)
    if proved(a.size == 0):
        return aten.zeros(batch, dtype=dtypes.to_real(a.dtype))
    if order is None or (not isinstance(known(order), str) and abs(order) == 2):
        values = aten.linalg_svdvals(a)
        largest, smallest = aten.select(values, -1, 0), aten.select(values, -1, -1)
        return aten.div(largest, smallest) if order is None or order > 0 else aten.div(smallest, largest)
    inverse, info = aten.linalg_inv_ex(a)
    singular = aten.ne(info, 0)
    inverse = aten.where(aten.reshape(singular, [*batch, 1, 1]), 0, inverse)
    return aten.where(singular, math.inf, aten.mul(*(aten.linalg_matrix_norm(each, order) for each in (a, inverse))))


@composite("aten::linalg_matrix_power(Tensor self, int n) -> Tensor", variants=OUT, aliases=["matrix_power"])
def matrix_power(a: Tensor, exponent: int) -> Tensor:
    require(a.ndim >= 2 and a.shape[-1] == a.shape[-2], "expected square matrices, not shape {}", a.shape)
    exponent = int(exponent)
    if exponent == 0:
        return aten.clone(aten.expand(aten.eye(a.shape[-1], dtype=a.dtype), a.shape))
    result = base = a if exponent > 0 else aten.linalg_inv(a)
    for bit in f"{abs(exponent):b}"[1:]:
        result = aten.matmul(result, result)
        result = aten.matmul(result, base) if bit == "1" else result
    return fresh(result, a)


def _exponential_rule(a: Tensor) -> TensorType:
    require(a.ndim >= 2 and a.shape[-1] == a.shape[-2], "expected square matrices, not shape {}", a.shape)
    require_inexact(a.dtype, "matrix_exp")
    return meta(a.dtype, a.shape)


@matrix_kernel(
    "aten::linalg_matrix_exp(Tensor self) -> Tensor", "aten::matrix_exp(Tensor self) -> Tensor", shape=_exponential_rule
)
def matrix_exp(a: Array) -> Array:
    """Halve until Taylor's series converges quickly, then square as many times."""
    if a.shape[-1] <= 1:
        return np.exp(a)
    wide = a.astype(np.result_type(a.dtype, np.float64))
    halvings = np.maximum(np.frexp(abs(wide).sum(-2, keepdims=True).max(-1, keepdims=True))[1], 0)
    small = wide * 0.5**halvings
    result = identity = np.eye(a.shape[-1])
    for term in range(_TAYLOR_TERMS, 0, -1):
        result = identity + small @ result / term
    for done in range(halvings.max(initial=0)):
        result = np.where(done < halvings, result @ result, result)
    return result.astype(a.dtype)


@composite("aten::linalg_diagonal(Tensor(a) A, *, int offset=0, int dim1=-2, int dim2=-1) -> Tensor(a)")
def diagonal(*arguments: Any) -> Tensor:
    return aten.diagonal(*arguments)


@composite("aten::linalg_vander(Tensor x, *, SymInt? N=None) -> Tensor")
def linalg_vander(x: Tensor, count: int | None) -> Tensor:
    x = aten.atleast_1d(x)
    count = x.shape[-1] if count is None else count
    require(count > 1, "vander needs N greater than 1, not {}", count)
    return aten.constant_pad_nd(aten.cumprod(aten.expand(aten.unsqueeze(x, -1), [*x.shape, count - 1]), -1), [1, 0], 1)


@composite("aten::vander(Tensor x, int? N=None, bool increasing=False) -> Tensor")
def vander(x: Tensor, count: int | None, increasing: bool) -> Tensor:
    require(x.ndim == 1, "vander needs a vector, not shape {}", x.shape)
    count = x.shape[0] if count is None else count
    require(count >= 0, "vander needs N of 0 or more, not {}", count)
    powers = aten.slice(linalg_vander(x, count + 2), 1, 0, count)
    return powers if increasing else aten.flip(powers, [1])
