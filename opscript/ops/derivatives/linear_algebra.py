"""The derivatives of solvers, factorisations and functions of matrices."""

from __future__ import annotations

import functools

from opscript.ops.core.operands import Pair, Tensor, Triple
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import least, require
from opscript.ops.derivatives.rules import Gradients, adjoint, conjugate, derivative, of_first_result, zeros

Optional = Tensor | None


def _product(*matrices: Tensor) -> Tensor:
    return functools.reduce(aten.matmul, matrices)


def _diagonal(x: Tensor) -> Tensor:
    return aten.diagonal(x, 0, -2, -1)


def _as_row(x: Tensor) -> Tensor:
    return aten.unsqueeze(x, -2)


def _as_matrices(x: Tensor) -> Tensor:
    return aten.unsqueeze(aten.unsqueeze(x, -1), -1)


def _identity(size: int, like: Tensor) -> Tensor:
    return aten.eye(size, dtype=like.dtype)


def _given(g: Optional, result: Tensor) -> Tensor:
    return zeros(result) if g is None else g


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """Element (i, j) over `values[j] - values[i]`. The diagonal stays as it is."""
    gaps = aten.sub(_as_row(values), aten.unsqueeze(values, -1))
    return aten.div(x, aten.add(gaps, _identity(values.shape[-1], values)))


def _skew(x: Tensor) -> Tensor:
    return aten.sub(x, adjoint(x))


def _off_diagonal(x: Tensor) -> Tensor:
    return aten.add(aten.tril(x, -1), aten.triu(x, 1))


@derivative("linalg_inv_ex")
@of_first_result
def _inverse(g: Tensor, results: Pair, *_: object) -> Gradients:
    return [aten.neg(_product(adjoint(results[0]), g, adjoint(results[0])))]


def _of_coefficients(of_right_side: Tensor, solution: Tensor, left: bool) -> Tensor:
    factors = (of_right_side, adjoint(solution)) if left else (adjoint(solution), of_right_side)
    return aten.neg(_product(*factors))


@derivative("linalg_solve_ex")
@of_first_result
def _solve(g: Tensor, results: Pair, a: Tensor, b: Tensor, left: bool, check: bool) -> Gradients:
    solution, is_vector = results[0], results[0].ndim < a.ndim
    if is_vector:
        g, solution = aten.unsqueeze(g, -1), aten.unsqueeze(solution, -1)
    coefficients = aten.expand(adjoint(a), [*g.shape[:-2], *a.shape[-2:]])
    found = aten.linalg_solve_ex(coefficients, g, left=left)[0]
    return (lambda: _of_coefficients(found, solution, left)), aten.squeeze(found, [-1]) if is_vector else found


@derivative("linalg_solve_triangular")
def _solve_triangular(g: Tensor, out: Tensor, a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Gradients:
    found = aten.linalg_solve_triangular(adjoint(a), g, upper=not upper, left=left, unitriangular=unit)

    def of_triangle() -> Tensor:
        whole = _of_coefficients(found, out, left)
        return aten.triu(whole, int(unit)) if upper else aten.tril(whole, -int(unit))

    return of_triangle, found


@derivative("linalg_det", "det")
def _det(g: Tensor, out: Tensor, a: Tensor) -> Gradients:
    """The cofactors: from the inverse, or for a singular matrix from its singular values."""
    size, is_singular = a.shape[-1], _as_matrices(aten.eq(out, 0))
    if size < 2:
        return [aten.expand(_as_matrices(g), a.shape)]
    harmless = aten.diag_embed(aten.arange(1, size + 1, dtype=aten.real(a).dtype))
    inverse = aten.linalg_inv_ex(aten.where(is_singular, harmless, a))[0]
    u, values, vh = aten.linalg_svd(aten.where(is_singular, a, harmless))
    others = aten.prod(aten.where(aten.eye(size, dtype=is_singular.dtype), 1, _as_row(values)), -1)
    sign = _as_matrices(conjugate(aten.mul(aten.linalg_det(u), aten.linalg_det(vh))))
    singular = aten.mul(sign, _product(aten.mul(u, _as_row(others)), vh))
    regular = aten.mul(_as_matrices(conjugate(out)), adjoint(inverse))
    return [aten.mul(_as_matrices(g), aten.where(is_singular, singular, regular))]


@derivative("linalg_pinv.*", "pinverse")
def _pseudo_inverse(g: Tensor, out: Tensor, a: Tensor, *tolerances: object) -> Gradients:
    """Through the singular vectors it would be undefined wherever two singular values are equal."""
    turned, across = adjoint(out), adjoint(g)
    left, right = _product(across, out, turned), _product(turned, out, across)
    outside = aten.add(aten.sub(left, _product(a, out, left)), aten.sub(right, _product(right, out, a)))
    return aten.sub(outside, _product(turned, g, turned)), *[None] * len(tolerances)


def _of_cholesky_factor(of_matrix: Tensor, factor: Tensor, upper: bool) -> Tensor:
    """As in torch, the triangle that is never read gets a gradient too."""
    both = aten.neg(aten.add(of_matrix, adjoint(of_matrix)))
    return _product(factor, both) if upper else _product(both, factor)


@derivative("cholesky_solve")
def _cholesky_solve(g: Tensor, out: Tensor, b: Tensor, factor: Tensor, upper: bool) -> Gradients:
    found = aten.cholesky_solve(g, factor, upper)
    return found, lambda: _of_cholesky_factor(_product(found, adjoint(out)), factor, upper)


@derivative("cholesky_inverse")
def _cholesky_inverse(g: Tensor, out: Tensor, factor: Tensor, upper: bool) -> Gradients:
    return [_of_cholesky_factor(_product(out, g, out), factor, upper)]


@derivative("linalg_slogdet", "slogdet")
def _slogdet(g: tuple[Optional, Optional], results: Pair, a: Tensor) -> Gradients:
    scale = _given(g[1], results[1])
    if g[0] is not None and a.dtype.kind == "c":
        scale = aten.complex(scale, aten.imag(aten.mul(g[0], conjugate(results[0]))))
    return [aten.mul(_as_matrices(scale), adjoint(aten.linalg_inv_ex(a)[0]))]


@derivative("linalg_cholesky_ex")
@of_first_result
def _cholesky(g: Tensor, results: Pair, a: Tensor, upper: bool, check: bool) -> Gradients:
    g, lower = (adjoint(g), adjoint(results[0])) if upper else (g, results[0])
    half = aten.tril(_product(adjoint(lower), g))
    middle = aten.mul(aten.add(half, adjoint(aten.tril(half, -1))), 0.5)
    middle = aten.linalg_solve_triangular(adjoint(lower), middle, upper=True)
    return [aten.linalg_solve_triangular(lower, middle, upper=False, left=False)]


@derivative("linalg_eigh")
def _eigh(g: tuple[Optional, Optional], results: Pair, a: Tensor, triangle: str) -> Gradients:
    values, vectors = results
    middle = aten.mul(_identity(a.shape[-1], a), _as_row(_given(g[0], values)))
    if g[1] is not None:
        turns = aten.mul(_skew(_product(adjoint(vectors), g[1])), 0.5)
        middle = aten.add(middle, _off_diagonal(_over_gaps(turns, values)))
    return [_product(vectors, middle, adjoint(vectors))]


derivative("linalg_eigvalsh")(lambda g, _, a, triangle: _eigh((g, None), aten.linalg_eigh(a, triangle), a, triangle))


@derivative("linalg_eig")
def _eig(g: tuple[Optional, Optional], results: Pair, a: Tensor) -> Gradients:
    values, vectors = results
    middle = aten.diag_embed(_given(g[0], values))
    if g[1] is not None:
        turns = _product(adjoint(vectors), g[1])
        turns = aten.sub(turns, _product(adjoint(vectors), aten.mul(vectors, _as_row(aten.real(_diagonal(turns))))))
        middle = aten.add(middle, _off_diagonal(_over_gaps(turns, conjugate(values))))
    return [aten.linalg_solve(adjoint(vectors), _product(middle, adjoint(vectors)))]


derivative("linalg_eigvals")(lambda g, _, a: _eig((g, None), aten["linalg_eig"](a), a))  # type: ignore[arg-type]


@derivative("linalg_svd")
def _svd(g: tuple[Optional, Optional, Optional], results: Triple, a: Tensor, *_: object) -> Gradients:
    rank, values = least(*a.shape[-2:]), results[1]
    u, v = aten.narrow(results[0], -1, 0, rank), aten.narrow(adjoint(results[2]), -1, 0, rank)
    middle = aten.mul(_identity(rank, a), _as_row(_given(g[1], values)))
    if g[0] is None and g[2] is None:
        return [_product(u, middle, adjoint(v))]
    of_u = aten.narrow(_given(g[0], results[0]), -1, 0, rank)
    of_v = aten.narrow(adjoint(_given(g[2], results[2])), -1, 0, rank)
    u_turns, v_turns = _skew(_product(adjoint(u), of_u)), _skew(_product(adjoint(v), of_v))
    turns = aten.add(aten.mul(u_turns, _as_row(values)), aten.mul(aten.unsqueeze(values, -1), v_turns))
    middle = aten.add(middle, _off_diagonal(_over_gaps(turns, aten.square(values))))
    if a.dtype.kind == "c":
        middle = aten.add(middle, aten.diag_embed(aten.div(_diagonal(u_turns), aten.mul(values, 2))))

    def outside(vectors: Tensor, gradient: Tensor) -> Tensor:
        scaled = aten.div(gradient, _as_row(values))
        return aten.sub(scaled, _product(vectors, _product(adjoint(vectors), scaled)))

    left = _product(u, middle)
    found = _product(aten.add(left, outside(u, of_u)) if a.shape[-2] > rank else left, adjoint(v))
    return [aten.add(found, _product(u, adjoint(outside(v, of_v)))) if a.shape[-1] > rank else found]


derivative("linalg_svdvals")(lambda g, _, a, driver: _svd((None, g, None), aten.linalg_svd(a, False), a))


@derivative("linalg_qr")
def _qr(g: tuple[Optional, Optional], results: Pair, a: Tensor, mode: str) -> Gradients:
    (q, r), (rows, columns) = results, a.shape[-2:]
    is_unique = mode == "reduced" or (mode == "complete" and rows <= columns)
    require(is_unique, "the derivative of a QR factorisation needs the mode 'reduced'")
    of_q, of_r = _given(g[0], q), _given(g[1], r)
    if rows < columns:  # the columns past the square are Q times their part of R
        of_rest, square = aten.slice(of_r, -1, rows), aten.slice(r, -1, 0, rows)
        of_q = aten.add(of_q, _product(aten.slice(a, -1, rows), adjoint(of_rest)))
        return [aten.cat([_tall_qr(of_q, aten.slice(of_r, -1, 0, rows), q, square), _product(q, of_rest)], -1)]
    return [_tall_qr(of_q, of_r, q, r)]


def _tall_qr(of_q: Tensor, of_r: Tensor, q: Tensor, r: Tensor) -> Tensor:
    mixed = aten.sub(_product(of_r, adjoint(r)), _product(adjoint(q), of_q))
    above = aten.triu(mixed, 1)
    hermitian = aten.add(aten.add(above, adjoint(above)), aten.diag_embed(aten.real(_diagonal(mixed))))
    return aten.linalg_solve_triangular(adjoint(r), aten.add(of_q, _product(q, hermitian)), upper=False, left=False)


@derivative("linalg_lu_factor_ex")
@of_first_result
def _lu_factor(g: Tensor, results: Triple, a: Tensor, *_: object) -> Gradients:
    """Square factors L and U first; the rows or the columns past those are products with one of them."""
    permutation, lower, upper = aten.lu_unpack(results[0], results[1])
    rank = least(*a.shape[-2:])
    square_lower, square_upper = aten.narrow(lower, -2, 0, rank), aten.narrow(upper, -1, 0, rank)

    def undo_lower(x: Tensor) -> Tensor:
        return aten.linalg_solve_triangular(adjoint(square_lower), x, upper=True, unitriangular=True)

    def undo_upper(x: Tensor) -> Tensor:
        return aten.linalg_solve_triangular(adjoint(square_upper), x, upper=False, left=False)

    top, bottom = aten.narrow(g, -2, 0, rank), aten.slice(g, -2, rank)
    of_right, of_bottom = undo_lower(aten.slice(top, -1, rank)), undo_upper(aten.narrow(bottom, -1, 0, rank))
    corner = aten.narrow(top, -1, 0, rank)
    of_lower = aten.tril(aten.sub(corner, _product(of_right, adjoint(aten.slice(upper, -1, rank)))), -1)
    of_upper = aten.triu(aten.sub(corner, _product(adjoint(aten.slice(lower, -2, rank)), of_bottom)))
    middle = aten.add(
        aten.tril(_product(adjoint(square_lower), of_lower), -1), aten.triu(_product(of_upper, adjoint(square_upper)))
    )
    found = undo_upper(undo_lower(middle))
    found = aten.cat([found, of_right], -1) if a.shape[-1] > rank else aten.cat([found, of_bottom], -2)
    return [_product(permutation, found)]


@derivative("lu_unpack")
def _lu_unpack(g: tuple[Optional, Optional, Optional], results: Triple, packed: Tensor, *_: object) -> Gradients:
    (rows, columns), lower, upper = packed.shape[-2:], _given(g[1], results[1]), _given(g[2], results[2])
    if lower.ndim < 2:
        return [None]
    lower = aten.constant_pad_nd(aten.tril(lower, -1), [0, columns - lower.shape[-1]])
    return [aten.add(lower, aten.constant_pad_nd(aten.triu(upper), [0, 0, 0, rows - upper.shape[-2]]))]


@derivative("linalg_matrix_exp", "matrix_exp")
def _matrix_exp(g: Tensor, _: Tensor, a: Tensor) -> Gradients:
    """A corner of the exponential of a block matrix."""
    size, turned = a.shape[-1], adjoint(a)
    blocks = aten.cat([aten.cat([turned, g], -1), aten.cat([zeros(a), turned], -1)], -2)
    return [aten.slice(aten.slice(aten.linalg_matrix_exp(blocks), -2, 0, size), -1, size)]


@derivative("linalg_householder_product", "orgqr")
def _householder_product(g: Tensor, out: Tensor, packed: Tensor, scales: Tensor) -> Gradients:
    """Apply the reflections from the last to the first, then go back over what each was applied to."""
    (rows, columns), count = packed.shape[-2:], scales.shape[-1]
    basis = aten.eye(rows, columns, dtype=packed.dtype)
    vectors = aten.add(aten.tril(packed, -1), basis)
    steps = [(aten.narrow(vectors, -1, at, 1), _as_row(aten.narrow(scales, -1, at, 1))) for at in range(count)]

    def reflected(x: Tensor, vector: Tensor, scale: Tensor) -> Tensor:
        return aten.sub(x, _product(aten.mul(vector, scale), _product(adjoint(vector), x)))

    states = [basis]
    for step in steps[:0:-1]:
        states.append(reflected(states[-1], *step))
    of_vectors, of_scales = [], []
    for (vector, scale), state in zip(steps, states[::-1]):
        forwards, backwards = (_product(x, _product(adjoint(y), vector)) for x, y in ((g, state), (state, g)))
        of_vectors.append(aten.neg(aten.add(aten.mul(forwards, conjugate(scale)), aten.mul(backwards, scale))))
        of_scales.append(aten.neg(aten.squeeze(_product(adjoint(vector), forwards), [-1])))
        g = reflected(g, vector, conjugate(scale))
    if not steps:
        return None, None
    return aten.tril(aten.constant_pad_nd(aten.cat(of_vectors, -1), [0, columns - count]), -1), aten.cat(of_scales, -1)
