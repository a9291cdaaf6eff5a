"""The vectorised elementary functions, against NumPy in a wider dtype."""

import ctypes
import math

import numpy as np
import pytest
from native_programs import script, story

lgamma = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("lgamma", ctypes.CDLL(None)))

# torch's name -> (NumPy's function, the greatest error in units of the last place)
UNARY = {
    "exp": (np.exp, 2), "exp2": (np.exp2, 2), "expm1": (np.expm1, 6), "log": (np.log, 2), "log2": (np.log2, 3),
    "log10": (np.log10, 3), "log1p": (np.log1p, 4), "sin": (np.sin, 3), "cos": (np.cos, 3), "tan": (np.tan, 5),
    "tanh": (np.tanh, 6), "sinh": (np.sinh, 6), "cosh": (np.cosh, 3), "asin": (np.arcsin, 5), "acos": (np.arccos, 5),
    "atan": (np.arctan, 4), "atanh": (np.arctanh, 5), "erf": (np.vectorize(math.erf), 8),
    "erfc": (np.vectorize(math.erfc), 8), "asinh": (np.arcsinh, 5), "acosh": (np.arccosh, 5),
    "lgamma": (np.vectorize(lgamma), 32),
}  # fmt: skip
BINARY = {"atan2": (np.arctan2, 4), "hypot": (np.hypot, 2), "pow": (np.power, 64), "fmod": (np.fmod, 0)}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 1e3, -1e3, 88.7, -103.0, 709.7, 1e-40, 1e-310, 1e30, np.inf, -np.inf, np.nan]
dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


def samples(dtype, seed):
    random = np.random.default_rng(seed)
    spread = random.standard_normal(3000) * 10 ** random.uniform(-12, 8, 3000)
    return np.concatenate([random.uniform(-1, 1, 3000), random.uniform(-12, 12, 3000), spread]).astype(dtype)


def assert_close(name, reference, most, *operands):
    function = script(
        f"def f({', '.join('xy'[: len(operands)])}): return torch.{name}({', '.join('xy'[: len(operands)])})"
    )
    got = function(*operands)
    assert "python" not in story(function)
    with np.errstate(all="ignore"):
        exact = reference(*(operand.astype(np.longdouble) for operand in operands))
        want = exact.astype(got.dtype)
        is_number = np.isfinite(want) & (want != 0)
        errors = np.abs(got - exact)[is_number] / np.spacing(np.abs(want[is_number]))
    np.testing.assert_array_equal(got[~is_number], want[~is_number])
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
    assert errors.max() <= most


@dtypes
@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_argument(name, dtype):
    assert_close(name, *UNARY[name], np.concatenate([samples(dtype, 0), np.array(SPECIAL, dtype)]))


@dtypes
@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_arguments(name, dtype):
    pairs = np.meshgrid(*[np.array(SPECIAL, dtype)] * 2)
    assert_close(name, *BINARY[name], *(np.concatenate([samples(dtype, i), pairs[i].ravel()]) for i in (0, 1)))


@dtypes
def test_whole_results_are_whole(dtype):
    powers = np.arange(10, dtype=dtype)
    function = script(
        "def f(tens, twos, powers): return tens.log10(), twos.log2(), powers.exp2(), torch.pow(10.0, powers)"
    )
    found = function(10**powers, 2**powers, powers)
    np.testing.assert_array_equal(found, [powers, powers, 2**powers, 10**powers])
