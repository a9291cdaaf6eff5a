"""Linear systems, inverses and least squares."""

import math

import numpy as np

from opscript.ops.builtin.aten import _elimination as elimination
from opscript.ops.builtin.aten import _small_matrices
from opscript.ops.builtin.aten._matrices import is_stack_of_vectors, matrices, matrix_kernel, squares
from opscript.ops.builtin.aten.factorizations import adjoint, require_pivots, require_success, with_info
from opscript.ops.core.checks import require_all
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.layouts import COLUMN_MAJOR, CONTIGUOUS, Layout
from opscript.ops.core.loops import native_decomposition
from opscript.ops.core.memory import Order, Shape, Strided
from opscript.ops.core.operands import Pair, Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import broadcast_shapes, wrap_dim
from opscript.ops.core.staged import greatest, is_tensor, meta, proved, require
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import INT32, INT64


def _solution_order(shape: Shape, a: Strided, left: bool = True) -> Order:
    """Vectors are contiguous, and so are matrices that LAPACK found as their transposes."""
    return (COLUMN_MAJOR if left and len(shape) >= len(a.shape) else CONTIGUOUS).rule(shape)


def _solution_shape(a: Tensor, b: Tensor, left: bool = True) -> list[int]:
    (batch, size), (others, rows, columns) = squares(a, b), matrices(b)
    require(size == (rows if left else columns), "shapes {} and {} do not form a system", a.shape, b.shape)
    return [*broadcast_shapes(batch, others), rows, columns]


def _writable(a: Array, b: Array, left: bool = True) -> Array:
    return np.broadcast_to(b, _solution_shape(a, b, left)).copy()


@matrix_kernel(
    "aten::linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, bool unitriangular=False)"
    " -> Tensor",
    shape=lambda a, b, upper, left, unit: meta(a.dtype, _solution_shape(a, b, left)),
    layout=COLUMN_MAJOR,
)
def solve_triangular(a: Array, b: Array, upper: bool, left: bool, unit: bool) -> Array:
    x = _writable(a, b, left)
    if x.size:
        elimination.substitute(*((a, x, upper) if left else (a.mT, x.mT, not upper)), unit)
    return x


@composite(
    "aten::triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False, bool unitriangular=False)"
    " -> (Tensor solution, Tensor cloned_coefficient)",
    variants=OUT,
    layout=COLUMN_MAJOR,
)
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Pair:
    system = aten.transpose(a, -1, -2) if transpose else a
    x = aten.linalg_solve_triangular(system, b, upper=bool(upper) != bool(transpose), unitriangular=unit)
    return x, aten.clone(aten.expand(a, [*x.shape[:-2], *a.shape[-2:]]))


@composite(
    "aten::cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor", variants=OUT, layout=COLUMN_MAJOR
)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = adjoint(factor) if upper else factor
    return aten.linalg_solve_triangular(adjoint(lower), aten.linalg_solve_triangular(lower, b, upper=False), upper=True)


@composite("aten::cholesky_inverse(Tensor self, bool upper=False) -> Tensor", variants=OUT, layout=COLUMN_MAJOR)
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    _, size = squares(factor)
    require_all(aten.ne(aten.diagonal(factor, 0, -2, -1), 0), "the factor is singular")
    return cholesky_solve(aten.eye(size, dtype=factor.dtype), factor, upper)


@composite(
    "aten::linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False) -> Tensor",
    variants=OUT,
    layout=Layout(_solution_order, (0, 3), keeps_contiguous=False),
)
def linalg_lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, left: bool, conjugate: bool) -> Tensor:
    _solution_shape(lu, b, left)
    if not left:
        return adjoint(linalg_lu_solve(lu, pivots, adjoint(b), True, not conjugate))
    order, solve = aten.lu_unpack(lu, pivots, False)[0], aten.linalg_solve_triangular
    if conjugate:
        lu = adjoint(lu)
        return aten.matmul(order, solve(lu, solve(lu, b, upper=False), upper=True, unitriangular=True))
    return solve(lu, solve(lu, aten.matmul(adjoint(order), b), upper=False, unitriangular=True), upper=True)


@composite("aten::lu_solve(Tensor self, Tensor LU_data, Tensor LU_pivots) -> Tensor", variants=OUT)
def lu_solve(b: Tensor, lu: Tensor, pivots: Tensor) -> Tensor:
    return aten.linalg_lu_solve(lu, pivots, b)


@matrix_kernel(
    "aten::linalg_ldl_solve(Tensor LD, Tensor pivots, Tensor B, *, bool hermitian=False) -> Tensor",
    shape=lambda factors, pivots, b, _: meta(b.dtype, _solution_shape(factors, b)),
    layout=COLUMN_MAJOR,
)
def ldl_solve(factors: Array, pivots: Array, b: Array, hermitian: bool) -> Array:
    require_pivots(pivots.astype(INT32), factors.shape[:-1])
    require(np.all((pivots != 0) & (abs(pivots) <= pivots.shape[-1])), "a pivot is out of range")
    x = _writable(factors, b)
    factors = np.broadcast_to(factors, (*x.shape[:-1], x.shape[-2]))
    for at in np.ndindex(x.shape[:-2]):
        elimination.ldl_solve(factors[at], np.broadcast_to(pivots, x.shape[:-1])[at], x[at], hermitian)
    return x


def _solve_rule(a: Tensor, b: Tensor, left: bool, _: bool) -> tuple[TensorType, TensorType]:
    batch, size = squares(a, b)
    if not is_stack_of_vectors(a, b):
        return meta(a.dtype, _solution_shape(a, b, left)), meta(INT32, batch)
    require(left, "left=False needs a matrix on the right-hand side, not shape {}", b.shape)
    require(size == b.shape[-1], "shapes {} and {} do not form a system", a.shape, b.shape)
    return meta(a.dtype, [*batch, size]), meta(INT32, batch)


def _solve(a: Array, b: Array, check: bool) -> tuple[Array, Array]:
    try:
        return np.linalg.solve(a, b), np.zeros(a.shape[:-2], INT32)
    except np.linalg.LinAlgError:  # NumPy says neither which matrix is singular, nor what the others give
        lu, pivots, info = map(np.asarray, aten.linalg_lu_factor_ex(a))
        if check:
            require_success(info, "the matrix is singular: pivot {} is zero")
            raise
        return np.asarray(aten.linalg_lu_solve(lu, pivots, b)), info


@matrix_kernel(
    "aten::linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False)"
    " -> (Tensor result, Tensor info)",
    shape=_solve_rule,
    layout=(Layout(_solution_order, (0, 2), keeps_contiguous=False), CONTIGUOUS),
)
def solve_ex(a: Array, b: Array, left: bool, check: bool) -> tuple[Array, Array]:
    if is_stack_of_vectors(a, b):
        x, info = _solve(a, b[..., None], check)
        return x[..., 0], info
    x, info = _solve(a, b, check) if left else _solve(a.mT, b.mT, check)
    return x if left else x.mT, info


@composite("aten::linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor", variants=OUT)
def solve(a: Tensor, b: Tensor, left: bool) -> Tensor:
    return aten.linalg_solve_ex(a, b, left=left, check_errors=True)[0]


native_decomposition("aten::linalg_solve")(_small_matrices.solve)


@composite(
    "aten::_linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False)"
    " -> (Tensor result, Tensor LU, Tensor pivots, Tensor info)"
)
def core_solve(a: Tensor, b: Tensor, left: bool, check: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return aten.linalg_solve_ex(a, b, left=left, check_errors=check)[0], *aten.linalg_lu_factor_ex(a)


@matrix_kernel(
    "aten::linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)",
    shape=with_info,
    layout=(COLUMN_MAJOR, CONTIGUOUS),
)
def inv_ex(a: Array, check: bool) -> tuple[Array, Array]:
    return _solve(a, np.eye(a.shape[-1], dtype=a.dtype), check)


@composite("aten::linalg_inv(Tensor A) -> Tensor", "aten::inverse(Tensor self) -> Tensor", variants=OUT)
def inv(a: Tensor) -> Tensor:
    return aten.linalg_inv_ex(a, check_errors=True)[0]


native_decomposition("aten::linalg_inv", "aten::inverse")(_small_matrices.inverse)


@composite("aten::linalg_tensorinv(Tensor self, int ind=2) -> Tensor", variants=OUT)
def tensorinv(a: Tensor, split: int) -> Tensor:
    require(split > 0, "ind must be positive, not {}", split)
    before, after = a.shape[:split], a.shape[split:]
    return aten.reshape(inv(aten.reshape(a, [math.prod(before), math.prod(after)])), [*after, *before])


@composite("aten::linalg_tensorsolve(Tensor self, Tensor other, int[]? dims=None) -> Tensor", variants=OUT)
def tensorsolve(a: Tensor, b: Tensor, dims: list[int] | None) -> Tensor:
    last = [wrap_dim(dim, a.ndim) for dim in dims or ()]
    a = aten.permute(a, [*(dim for dim in range(a.ndim) if dim not in last), *last])
    shape = a.shape[b.ndim :]
    return aten.reshape(solve(aten.reshape(a, [b.size, math.prod(shape)]), aten.flatten(b), True), shape)


def _significant(a: Tensor, values: Tensor, atol: Tensor | float | None, rtol: Tensor | float | None) -> Tensor:
    """Which singular values, or magnitudes of eigenvalues, count as more than zero."""
    default = float(np.finfo(a.dtype).eps) * greatest(*a.shape[-2:])
    atol = _tolerance(0.0 if atol is None else atol)
    rtol = aten.where(aten.gt(atol, 0), 0.0, _tolerance(default)) if rtol is None else _tolerance(rtol)
    largest = aten.amax(aten.constant_pad_nd(values, [0, 1]), [-1], True)
    return aten.gt(values, aten.maximum(atol, aten.mul(rtol, largest)))


def _tolerance(value: Tensor | float) -> Tensor:
    return aten.unsqueeze(value, -1) if is_tensor(value) else aten.full([1], value, dtype=dtypes.FLOAT64)


def _with_tolerances(name: str) -> list[str]:
    return [
        f"aten::{name}.atol_rtol_{kind.lower()}(Tensor self, *, {kind}? atol=None, {kind}? rtol=None,"
        " bool hermitian=False) -> Tensor"
        for kind in ("float", "Tensor")
    ]


@composite(*_with_tolerances("linalg_pinv"), variants=OUT, layout=CONTIGUOUS)
def pinv(a: Tensor, atol: Tensor | float | None, rtol: Tensor | float | None, hermitian: bool) -> Tensor:
    batch, rows, columns = matrices(a)
    if proved(a.size == 0):
        return aten.new_zeros(a, [*batch, columns, rows])
    if hermitian:
        values, left = aten.linalg_eigh(a)
        right = left
    else:
        left, values, right = aten.svd(a)
    inverses = aten.where(_significant(a, aten.abs(values), atol, rtol), aten.reciprocal(values), 0.0)
    return aten.matmul(aten.mul(right, aten.unsqueeze(inverses, -2)), adjoint(left))


@composite(
    "aten::linalg_pinv(Tensor self, float rcond, bool hermitian=False) -> Tensor",
    "aten::linalg_pinv.rcond_tensor(Tensor self, Tensor rcond, bool hermitian=False) -> Tensor",
    "aten::pinverse(Tensor self, float rcond=1e-15) -> Tensor",
    layout=CONTIGUOUS,
)
def pinv_relative(a: Tensor, rcond: Tensor | float, hermitian: bool = False) -> Tensor:
    return pinv(a, None, rcond, hermitian)


@composite(*_with_tolerances("linalg_matrix_rank"), variants=OUT)
def matrix_rank(a: Tensor, atol: Tensor | float | None, rtol: Tensor | float | None, hermitian: bool) -> Tensor:
    values = aten.abs(aten.linalg_eigvalsh(a)) if hermitian else aten.linalg_svdvals(a)
    return aten.sum(_significant(a, values, atol, rtol), [-1])


@composite(
    "aten::linalg_matrix_rank(Tensor self, float tol, bool hermitian=False) -> Tensor",
    "aten::linalg_matrix_rank.tol_tensor(Tensor input, Tensor tol, bool hermitian=False) -> Tensor",
)
def matrix_rank_absolute(a: Tensor, tol: Tensor | float, hermitian: bool) -> Tensor:
    return matrix_rank(a, tol, 0.0, hermitian)


_DRIVERS = ("gelsy", "gels", "gelsd", "gelss")


@composite(
    "aten::linalg_lstsq(Tensor self, Tensor b, float? rcond=None, *, str? driver=None)"
    " -> (Tensor solution, Tensor residuals, Tensor rank, Tensor singular_values)",
    variants=OUT,
    layout=(Layout(_solution_order, (0,), keeps_contiguous=False), CONTIGUOUS, CONTIGUOUS, CONTIGUOUS),
)
def lstsq(a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Always by singular values; the driver only decides which results are left empty."""
    require(driver in (None, *_DRIVERS), "driver must be one of {}, not {!r}", _DRIVERS, driver)
    _, rows, columns = matrices(a, b)
    vectors = is_stack_of_vectors(a, b)
    b = aten.unsqueeze(b, -1) if vectors else b
    require(a.ndim == b.ndim and rows == b.shape[-2], "shapes {} and {} do not form a system", a.shape, b.shape)
    left, values, right = aten.svd(a)
    kept = _significant(a, values, None, 0.0 if driver == "gels" else None if rcond is None or rcond < 0 else rcond)
    inverses = aten.unsqueeze(aten.where(kept, aten.reciprocal(values), 0.0), -1)
    x = aten.matmul(right, aten.mul(inverses, aten.matmul(adjoint(left), b)))
    residuals = aten.new_zeros(values, [0])
    if driver in _DRIVERS[1:] and rows > columns and aten.item(aten.all(kept)):
        residuals = aten.sum(aten.square(aten.abs(aten.sub(aten.matmul(a, x), b))), [-2])
    rank = aten.zeros([0], dtype=INT64) if driver == "gels" else aten.sum(kept, [-1])
    values = values if driver in _DRIVERS[2:] else aten.new_zeros(values, [0])
    return aten.select(x, -1, 0) if vectors else x, residuals, rank, values
