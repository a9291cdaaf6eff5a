"""Statistics under a large mean and near the ends of float32, powers that are exact, and edges of scalar arithmetic."""

import numpy as np
import pytest

import opscript

pytestmark = pytest.mark.parametrize("backend", ["python", "native"])
NOISE = np.random.default_rng(0).standard_normal((2, 4, 40, 48))
F = "torch.nn.functional"


def script(expression, backend, parameters="x"):
    return opscript.CompilationUnit(f"def f({parameters}): return {expression}", backend=backend).f


@pytest.mark.parametrize("dim", [None, 0, -1])
def test_a_deviation_is_right_at_any_scale(backend, dim):
    f = script(f"torch.std_mean(x, {dim})", backend)
    for scale, mean in [(0.02, 200), (1, 1e6), (1e25, 0), (1e-25, 0), (1e36, 2e38), (0, 3e38), (0, 200.3)]:
        x = (NOISE * scale + mean).astype(np.float32)
        np.testing.assert_allclose(f(x), [x.astype(float).std(dim, ddof=1), x.astype(float).mean(dim)], rtol=2e-7)


def test_equal_doubles_have_no_variance(backend):
    f = script("x.var(-1)", backend)
    assert not f(np.full((3, 1001), 200.3)).any()
    assert f(np.array([[1e300, -1e300, 1e299]])) == np.inf


@pytest.mark.parametrize(
    "call",
    ["layer_norm(x, [48])", "layer_norm(x, [40, 48])", "group_norm(x, 2)", "instance_norm(x)"]
    + ["batch_norm(x, None, None, training=True)", "batch_norm(x, x[0, :, 0, 0], torch.ones(4) / 77)"],
)
def test_a_flat_image_is_normalised_to_zero(backend, call):
    f = script(f"{F}.{call}", backend)
    for value in (200.3, 1e7 / 3, 1e36):
        assert not f(np.full(NOISE.shape, value, np.float32)).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_exact_power_is_exact(backend, dtype):
    f, roots = script("x ** y", backend, "x, y"), np.arange(1, 60)
    for degree, power in [(1, 2), (1, 4), (2, 1), (2, 3), (4, 1), (4, 3)]:
        for unit in (1, 0.25):
            x, y = ((roots * unit) ** degree).astype(dtype), np.full(len(roots), power / degree, dtype)
            assert f(x, y).tolist() == ((roots * unit) ** power).tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.int64])
def test_integer_powers_wrap(backend, dtype):
    x, y = (each.ravel() for each in np.meshgrid([0, 1, 2, 3, 7, 127], [0, 1, 5, 39, 64, 127]))
    expected = np.array([pow(int(a), int(b), 2**64) for a, b in zip(x, y)], np.uint64).astype(dtype)
    assert script("x ** y", backend, "x, y")(x.astype(dtype), y.astype(dtype)).tolist() == expected.tolist()
    assert script("x ** 39", backend)(x.astype(dtype))[y == 39].tolist() == expected[y == 39].tolist()


@pytest.mark.parametrize("dtype, exponent", [(np.uint8, -1), (np.uint8, 256), (np.int8, 200), (np.int64, -1)])
def test_an_exponent_never_wraps(backend, dtype, exponent):
    f, x = script("x ** k", backend, "x, k: int"), np.array([2, 3], dtype)
    assert f(x, 4).tolist() == [16, 81]
    with pytest.raises(RuntimeError):
        f(x, exponent)


def test_a_remainder_of_zero_has_the_sign_of_the_dividend(backend):
    x, y = np.array([-4, 4, -0.0, -3], np.float32), np.array([2, -2, 1, 2], np.float32)
    assert script("1 / (x % y)", backend, "x, y")(x, y).tolist() == [-np.inf, np.inf, -np.inf, 1]


def test_einsum_promotes_where_it_has_no_matrix_product(backend):
    f = script("torch.einsum('i,i->', x, y)", backend, "x, y")
    assert f(np.ones(2, np.int64), np.ones(1, np.uint8)) == 2
    assert f(np.full(3, 100, np.uint8), np.ones(1, np.uint8)) == 300
