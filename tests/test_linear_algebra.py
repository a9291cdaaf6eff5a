"""Factorisations multiply back to their matrix, solutions solve, and transforms invert."""

import numpy as np
import pytest

from opscript.ops import aten


@pytest.fixture(params=["float64", "complex128"])
def normal(request):
    generator = np.random.default_rng(0)
    parts = np.array([1, 1j if request.param == "complex128" else 0])
    return lambda *shape: generator.standard_normal((*shape, 2)) @ parts


def close(got, want):
    np.testing.assert_allclose(got, np.broadcast_to(want, got.shape), atol=1e-9)


@pytest.mark.parametrize("shape", [(2, 7, 7), (9, 4), (3, 2, 5), (0, 3, 3), (2, 0, 3)])
def test_factors_multiply_back(normal, shape):
    a = normal(*shape)
    lu, qr, svd = aten.linalg_lu(a), aten.linalg_qr(a), aten.linalg_svd(a, False)
    close(lu.P @ lu.L @ lu.U, a)
    close(qr.Q @ qr.R, a)
    close(svd.U * svd.S[..., None, :] @ svd.Vh, a)
    reflectors, scales = aten.geqrf(a)
    close(aten.ormqr(reflectors, scales, np.triu(reflectors)), a)
    close(a @ aten.linalg_pinv(a) @ a, a)


def test_eigenvectors(normal):
    a = normal(2, 5, 5)
    for matrix, decompose in ((a, aten.linalg_eig), (a + a.mT.conj(), aten.linalg_eigh)):
        found = decompose(matrix)
        close(matrix @ found.eigenvectors, found.eigenvectors * found.eigenvalues[..., None, :])


def test_solvers(normal):
    a, b = normal(2, 9, 9), normal(9, 3)
    positive, indefinite = a @ a.mT.conj(), a + a.mT.conj()
    close(a @ aten.linalg_solve(a, b[None]), b)
    close(aten.linalg_solve(a, b.T, left=False) @ a, b.T)
    close(a.mT.conj() @ aten.linalg_lu_solve(*aten.linalg_lu_factor(a), b, adjoint=True), b)
    close(np.triu(a) @ aten.linalg_solve_triangular(a, b, upper=True), b)
    close(positive @ aten.cholesky_solve(b, aten.linalg_cholesky(positive)), b)
    factors = aten.linalg_ldl_factor(indefinite, hermitian=True)
    assert (factors.pivots < 0).any()
    close(indefinite @ aten.linalg_ldl_solve(*factors, b, hermitian=True), b)


def test_least_squares(normal):
    a, b = normal(8, 3), normal(8, 2)
    for got, want in zip(aten.linalg_lstsq(a, b, driver="gelsd"), np.linalg.lstsq(a, b), strict=True):
        close(got, want)


def test_failures_name_the_matrix_or_become_codes():
    stack = np.array([np.eye(2), np.ones((2, 2))])
    assert aten.linalg_inv_ex(stack).info.tolist() == aten.linalg_cholesky_ex(stack).info.tolist() == [0, 2]
    assert aten.linalg_matrix_rank(stack).tolist() == [2, 1]
    with pytest.raises(RuntimeError, match="singular.*matrix 1 of the batch"):
        aten.linalg_inv(stack)
    with pytest.raises(RuntimeError, match="not positive definite"):
        aten.linalg_cholesky(stack)
    with pytest.raises(RuntimeError, match="NaNs or infinities"):
        aten.linalg_svd(np.full((3, 3), np.inf))


@pytest.mark.parametrize("order", ["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf])
def test_matrix_norms(normal, order):
    a = normal(3, 2, 4)
    close(aten.linalg_matrix_norm(a, order, [2, 0], True), np.linalg.norm(a, order, (2, 0), True))


def test_powers_and_the_exponential(normal):
    a = normal(4, 4)
    close(aten.linalg_matrix_power(a, -5), np.linalg.matrix_power(a, -5))
    close(aten.linalg_matrix_exp(np.array([[0, -20.0], [20, 0]]))[1], [np.sin(20), np.cos(20)])


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
@pytest.mark.parametrize("name", ["fft", "ifft", "irfft", "hfft"])
def test_transforms(normal, name, norm):
    x = normal(6, 2)
    for size in (None, 3, 13):
        close(getattr(aten, f"fft_{name}")(x, size, 0, norm), getattr(np.fft, name)(x, size, 0, norm))


def test_a_spectrogram_inverts(normal):
    x, window = normal(2, 64), np.hanning(12)
    spectra = aten.stft.center(x, 16, 4, 12, window, return_complex=True)
    close(aten.istft(spectra, 16, 4, 12, window, return_complex=x.dtype.kind == "c"), x)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shape", [(40, 3, 3), (5, 9, 4, 2), (30, 2, 5)])
def test_many_small_matrices_are_factored_as_each_is_alone(shape, dtype):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *shape))
    a = real + 1j * imaginary if dtype == "complex128" else real
    a[0] = 0
    together = aten.linalg_lu_factor_ex(a)
    for at in np.ndindex(shape[:-2]):
        for part, alone in zip(together, aten.linalg_lu_factor_ex(a[at])):
            np.testing.assert_allclose(part[at], alone, atol=1e-12)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("unit", [False, True])
def test_a_triangular_system_reads_only_its_triangle(count, upper, unit):
    a, b = np.random.default_rng(0).normal(size=(2, count, 4, 4)) + 3 * np.eye(4)
    is_read = np.tri(4, k=-unit, dtype=bool).T if upper else np.tri(4, k=-unit, dtype=bool)
    x = aten.linalg_solve_triangular(np.where(is_read, a, np.nan), b, upper=upper, unitriangular=unit)
    np.testing.assert_allclose((a * is_read + unit * np.eye(4)) @ x, b, atol=1e-10)


def test_a_subnormal_pivot_is_divided_by():
    factors = aten.linalg_lu_factor_ex(np.float32([[1e-39, 1], [1e-40, 1]]))[0]
    np.testing.assert_allclose(factors[1], [0.1, 0.9], 1e-4)
    tiny = np.float32([[1e-40, 0], [0, 1e-40]])
    assert aten.linalg_solve_triangular(tiny, tiny, upper=True).tolist() == [[1, 0], [0, 1]]
