"""Matrix factorisations: Cholesky, LU, LDL, QR, eigenvalues and singular values."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opscript.ops.builtin.aten import _elimination as elimination
from opscript.ops.builtin.aten import _small_matrices
from opscript.ops.builtin.aten._matrices import matrices, matrix_kernel, squares
from opscript.ops.builtin.aten.products import conjugated
from opscript.ops.core.checks import require_shape
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.layouts import COLUMN_MAJOR, CONTIGUOUS
from opscript.ops.core.loops import native_decomposition
from opscript.ops.core.operands import Pair, Tensor, Triple
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import least, meta, require
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import INT32


def adjoint(x: Tensor) -> Tensor:
    return conjugated(aten.transpose(x, -1, -2))


def require_success(info: Array, message: str) -> None:
    """`message` has a place for the step that failed."""
    if info.any():
        at = np.flatnonzero(info)[0]
        raise RuntimeError(message.format(info.flat[at]) + (f" (matrix {at} of the batch)" if info.ndim else ""))


def with_info(a: Tensor, *_: object) -> tuple[TensorType, TensorType]:
    """The shape rule for a square matrix like the argument, and an error code."""
    return meta(a.dtype, a.shape), meta(INT32, squares(a)[0])


@matrix_kernel(
    "aten::linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False) -> (Tensor L, Tensor info)",
    shape=with_info,
    layout=(COLUMN_MAJOR, CONTIGUOUS),
)
def cholesky_ex(a: Array, upper: bool, check: bool) -> tuple[Array, Array]:
    a = elimination.adjoint(a) if upper else a
    try:
        lower = np.linalg.cholesky(a)
        info = elimination.first_failure(np.isnan(np.linalg.diagonal(lower)))
    except np.linalg.LinAlgError:
        lower, info = elimination.cholesky_by_columns(a)
    if check:
        require_success(info, "cholesky: the leading minor of order {} is not positive definite")
    return elimination.adjoint(lower) if upper else lower, info


@composite(
    "aten::linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor",
    "aten::cholesky(Tensor self, bool upper=False) -> Tensor",
    variants=OUT,
)
def cholesky(a: Tensor, upper: bool) -> Tensor:
    return aten.linalg_cholesky_ex(a, upper=upper, check_errors=True)[0]


native_decomposition("aten::linalg_cholesky", "aten::cholesky")(_small_matrices.cholesky)


def _pivoted_rule(a: Tensor, *_: object) -> tuple[TensorType, TensorType, TensorType]:
    batch, rows, columns = matrices(a)
    return meta(a.dtype, a.shape), meta(INT32, [*batch, least(rows, columns)]), meta(INT32, batch)


@matrix_kernel(
    "aten::linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False)"
    " -> (Tensor LU, Tensor pivots, Tensor info)",
    shape=_pivoted_rule,
    layout=(COLUMN_MAJOR, CONTIGUOUS, CONTIGUOUS),
)
def lu_factor_ex(a: Array, pivot: bool, check: bool) -> tuple[Array, Array, Array]:
    require(pivot, "LU without pivoting is not implemented on the CPU")
    lu, pivots = elimination.lu_factor(a)
    info = elimination.first_failure(np.linalg.diagonal(lu) == 0)
    if check:
        require_success(info, "lu_factor: pivot {} is zero, so the matrix is singular")
    return lu, pivots, info


@composite("aten::linalg_lu_factor(Tensor A, *, bool pivot=True) -> (Tensor LU, Tensor pivots)", variants=OUT)
def lu_factor(a: Tensor, pivot: bool) -> Pair:
    return aten.linalg_lu_factor_ex(a, pivot=pivot, check_errors=True)[:2]


@composite(
    "aten::_lu_with_info(Tensor self, bool pivot=True, bool check_errors=True)"
    " -> (Tensor LU, Tensor pivots, Tensor info)"
)
def lu_with_info(a: Tensor, pivot: bool, _: bool) -> Triple:
    return aten.linalg_lu_factor_ex(a, pivot=pivot)


def require_pivots(pivots: Tensor, shape: Sequence[int]) -> None:
    require(pivots.dtype == INT32, "pivots must be int32, not {}", pivots.dtype)
    require_shape("pivots", pivots, shape)


def _unpack_rule(lu: Tensor, pivots: Tensor, factors: bool, permutation: bool) -> tuple[TensorType, ...]:
    batch, rows, columns = matrices(lu)
    rank = least(rows, columns)
    if permutation:
        require_pivots(pivots, [*batch, rank])
    parts = (permutation, rows, rows), (factors, rows, rank), (factors, rank, columns)
    return tuple(meta(lu.dtype, [*batch, *sides] if wanted else [0]) for wanted, *sides in parts)


@matrix_kernel(
    "aten::lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool unpack_pivots=True)"
    " -> (Tensor P, Tensor L, Tensor U)",
    shape=_unpack_rule,
)
def lu_unpack(lu: Array, pivots: Array, factors: bool, permutation: bool) -> tuple[Array, Array, Array]:
    rows, rank = lu.shape[-2], min(lu.shape[-2:])
    order, lower, upper = (np.empty(0, lu.dtype) for _ in range(3))
    if permutation:
        require(np.all((pivots >= 1) & (pivots <= rows)), "pivots must be from 1 to {}", rows)
        order = np.eye(rows, dtype=lu.dtype)[elimination.row_order(pivots, rows)].mT
    if factors:
        lower, upper = np.tril(lu[..., :rank], -1) + np.eye(rows, rank, dtype=lu.dtype), np.triu(lu[..., :rank, :])
    return order, lower, upper


@composite("aten::linalg_lu(Tensor A, *, bool pivot=True) -> (Tensor P, Tensor L, Tensor U)", variants=OUT)
def lu(a: Tensor, pivot: bool) -> Triple:
    return aten.lu_unpack(*aten.linalg_lu_factor_ex(a, pivot=pivot)[:2])


@matrix_kernel(
    "aten::linalg_ldl_factor_ex(Tensor self, *, bool hermitian=False, bool check_errors=False)"
    " -> (Tensor LD, Tensor pivots, Tensor info)",
    shape=_pivoted_rule,
    layout=(COLUMN_MAJOR, CONTIGUOUS, CONTIGUOUS),
)
def ldl_factor_ex(a: Array, hermitian: bool, check: bool) -> tuple[Array, Array, Array]:
    batch, _ = squares(a)
    factors, pivots, info = np.empty_like(a), np.empty(a.shape[:-1], INT32), np.empty(batch, INT32)
    for at in np.ndindex(*batch):
        factors[at], pivots[at], info[at] = elimination.ldl_factor(a[at], hermitian)
    if check:
        require_success(info, "ldl_factor: pivot {} is zero, so the matrix is singular")
    return factors, pivots, info


@composite("aten::linalg_ldl_factor(Tensor self, *, bool hermitian=False) -> (Tensor LD, Tensor pivots)", variants=OUT)
def ldl_factor(a: Tensor, hermitian: bool) -> Pair:
    return aten.linalg_ldl_factor_ex(a, hermitian=hermitian, check_errors=True)[:2]


def _qr_rule(a: Tensor, mode: str) -> tuple[TensorType, TensorType]:
    require(mode in ("reduced", "complete", "r"), "mode must be 'reduced', 'complete' or 'r', not {!r}", mode)
    batch, rows, columns = matrices(a)
    inner = rows if mode == "complete" else least(rows, columns)
    return meta(a.dtype, [0] if mode == "r" else [*batch, rows, inner]), meta(a.dtype, [*batch, inner, columns])


@matrix_kernel(
    'aten::linalg_qr(Tensor A, str mode="reduced") -> (Tensor Q, Tensor R)', shape=_qr_rule, layout=COLUMN_MAJOR
)
def linalg_qr(a: Array, mode: Literal["reduced", "complete", "r"]) -> object:
    return (np.empty(0, a.dtype), np.linalg.qr(a, "r")) if mode == "r" else tuple(np.linalg.qr(a, mode))


@composite("aten::qr(Tensor self, bool some=True) -> (Tensor Q, Tensor R)", variants=OUT)
def qr(a: Tensor, some: bool) -> Pair:
    return aten.linalg_qr(a, "reduced" if some else "complete")


@matrix_kernel(
    "aten::geqrf(Tensor self) -> (Tensor a, Tensor tau)",
    shape=lambda a: (meta(a.dtype, a.shape), meta(a.dtype, [*matrices(a)[0], least(*a.shape[-2:])])),
    layout=(COLUMN_MAJOR, CONTIGUOUS),
)
def geqrf(a: Array) -> tuple[Array, Array]:
    reflectors, scales = np.linalg.qr(a, "raw")
    return reflectors.mT, scales


def _reflection_rule(reflectors: Tensor, scales: Tensor) -> TensorType:
    batch, rows, columns = matrices(reflectors, scales)
    require_shape("tau", scales, [*batch, *scales.shape[-1:]])
    fits = (rows >= columns) & (columns >= scales.shape[-1])
    require(fits, "shape {} cannot hold {} reflections", reflectors.shape, scales.shape[-1])
    return meta(reflectors.dtype, reflectors.shape)


@matrix_kernel(
    "aten::linalg_householder_product(Tensor input, Tensor tau) -> Tensor",
    "aten::orgqr(Tensor self, Tensor input2) -> Tensor",
    shape=_reflection_rule,
    layout=COLUMN_MAJOR,
)
def householder_product(reflectors: Array, scales: Array) -> Array:
    return elimination.reflect(reflectors, scales, elimination.identity_like(reflectors, *reflectors.shape[-2:]))


@composite(
    "aten::ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False) -> Tensor",
    variants=OUT,
    layout=COLUMN_MAJOR,
)
def ormqr(reflectors: Tensor, scales: Tensor, other: Tensor, left: bool, transpose: bool) -> Tensor:
    _, rows, columns = matrices(reflectors, scales, other)
    q = aten.orgqr(aten.constant_pad_nd(reflectors, [0, rows - columns]), scales)
    q = adjoint(q) if transpose else q
    return aten.matmul(q, other) if left else aten.matmul(other, q)


def _eigenvalues_rule(a: Tensor, triangle: str | None = None) -> TensorType:
    require(triangle in (None, *"LUlu"), "UPLO must be 'L' or 'U', not {!r}", triangle)
    batch, size = squares(a)
    return meta(dtypes.to_complex(a.dtype) if triangle is None else dtypes.to_real(a.dtype), [*batch, size])


@matrix_kernel(
    "aten::linalg_eig(Tensor self) -> (Tensor eigenvalues, Tensor eigenvectors)",
    shape=lambda a: (_eigenvalues_rule(a), meta(dtypes.to_complex(a.dtype), a.shape)),
    layout=(CONTIGUOUS, COLUMN_MAJOR),
)
def eig(a: Array) -> tuple[Array, ...]:
    return tuple(each.astype(dtypes.to_complex(a.dtype), copy=False) for each in np.linalg.eig(a))


@matrix_kernel("aten::linalg_eigvals(Tensor self) -> Tensor", shape=_eigenvalues_rule)
def eigvals(a: Array) -> Array:
    return np.linalg.eigvals(a).astype(dtypes.to_complex(a.dtype), copy=False)


@matrix_kernel(
    'aten::linalg_eigh(Tensor self, str UPLO="L") -> (Tensor eigenvalues, Tensor eigenvectors)',
    shape=lambda a, triangle: (_eigenvalues_rule(a, triangle), meta(a.dtype, a.shape)),
    layout=(CONTIGUOUS, COLUMN_MAJOR),
)
def eigh(a: Array, triangle: Literal["L", "U"]) -> tuple[Array, ...]:
    return tuple(np.linalg.eigh(a, triangle))


@matrix_kernel('aten::linalg_eigvalsh(Tensor self, str UPLO="L") -> Tensor', shape=_eigenvalues_rule)
def eigvalsh(a: Array, triangle: Literal["L", "U"]) -> Array:
    return np.linalg.eigvalsh(a, triangle)


@composite(
    'aten::_linalg_eigh(Tensor A, str UPLO="L", bool compute_v=True) -> (Tensor eigenvalues, Tensor eigenvectors)'
)
def core_eigh(a: Tensor, triangle: str, vectors: bool) -> Pair:
    return aten.linalg_eigh(a, triangle) if vectors else (aten.linalg_eigvalsh(a, triangle), aten.new_zeros(a, [0]))


def _svd_rule(a: Tensor, full: bool, driver: str | None) -> tuple[TensorType, TensorType, TensorType]:
    require(driver is None, "only CUDA has a choice of drivers")
    batch, rows, columns = matrices(a)
    rank = least(rows, columns)
    left, right = [*batch, rows, rows if full else rank], [*batch, columns if full else rank, columns]
    return meta(a.dtype, left), meta(dtypes.to_real(a.dtype), [*batch, rank]), meta(a.dtype, right)


def _finite(a: Array) -> Array:
    require(np.isfinite(a).all(), "svd needs a matrix without NaNs or infinities")  # LAPACK may never return on them
    return a


@matrix_kernel(
    "aten::linalg_svd(Tensor A, bool full_matrices=True, *, str? driver=None) -> (Tensor U, Tensor S, Tensor Vh)",
    shape=_svd_rule,
    layout=(COLUMN_MAJOR, CONTIGUOUS, COLUMN_MAJOR),
)
def linalg_svd(a: Array, full: bool, _: None) -> tuple[Array, ...]:
    return tuple(np.linalg.svd(_finite(a), bool(full)))


@matrix_kernel(
    "aten::linalg_svdvals(Tensor A, *, str? driver=None) -> Tensor",
    shape=lambda a, driver: _svd_rule(a, False, driver)[1],
)
def svdvals(a: Array, _: None) -> Array:
    return np.linalg.svdvals(_finite(a))


@composite(
    "aten::_linalg_svd(Tensor A, bool full_matrices=False, bool compute_uv=True, *, str? driver=None)"
    " -> (Tensor U, Tensor S, Tensor Vh)"
)
def core_svd(a: Tensor, full: bool, vectors: bool, driver: str | None) -> Triple:
    if vectors:
        return aten.linalg_svd(a, full, driver=driver)
    return aten.new_zeros(a, [0]), aten.linalg_svdvals(a, driver=driver), aten.new_zeros(a, [0])


@composite(
    "aten::svd(Tensor self, bool some=True, bool compute_uv=True) -> (Tensor U, Tensor S, Tensor V)", variants=OUT
)
def svd(a: Tensor, some: bool, vectors: bool) -> Triple:
    if vectors:
        left, values, right = aten.linalg_svd(a, not some)
        return left, values, adjoint(right)
    batch, rows, columns = matrices(a)
    return (
        aten.new_zeros(a, [*batch, rows, rows]),
        aten.linalg_svdvals(a),
        aten.new_zeros(a, [*batch, columns, columns]),
    )
