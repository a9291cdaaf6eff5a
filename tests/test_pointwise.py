import math
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opscript
from opscript.ops import aten
from opscript.ops.core import registry
from opscript.types import dtypes

inf, nan = math.inf, math.nan


def floats(*values):
    return np.array(values, "float32")


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (np.ones(2, "int64"), np.ones(2, "float16"), "float16"),
        (np.ones(2, "uint8"), np.ones(2, "int8"), "int16"),
        (np.ones(2, "float32"), np.ones((), "float64"), "float32"),
        (np.ones((), "float32"), np.ones((), "float64"), "float64"),
        (np.ones(2, "int8"), np.ones((), "float64"), "float64"),
        (np.ones(2, "int64"), 1.5, "float32"),
        (np.ones(2, "bool"), 2, "int64"),
        (np.ones(2, "float64"), 1j, "complex128"),
        (np.ones(2, dtypes.named("bfloat16")), 2.5, "bfloat16"),
        (2, 1.5, "float32"),
    ],
)
def test_promotion(left, right, expected):
    for result in (aten.mul(left, right), aten.mul(right, left)):
        assert type(result) is np.ndarray
        assert result.dtype.name == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: aten.add(np.array([200], "uint8"), 300), [244]),
        (lambda: aten.gt(np.array([1, 200], "uint8"), 300), [False, True]),
        (lambda: aten.sub(floats(5), floats(1), alpha=2), [3]),
        (lambda: aten.div(np.array([7, -7]), 2, rounding_mode="trunc"), [3, -3]),
        (lambda: aten.div(np.array([7, -7]), 2, rounding_mode="floor"), [3, -4]),
        (lambda: aten.remainder(np.array([7, -7]), -3), [-2, -1]),
        (lambda: aten.fmod(np.array([7, -7]), -3), [1, -1]),
        (lambda: aten.pow(np.array([2, 1, -1, -1]), np.array([-1, -5, -3, -2])), [0, 1, -1, 1]),
        (lambda: aten.pow(floats(4), -0.5), [0.5]),
        (lambda: aten.round(floats(0.5, 1.5, -2.5)), [0, 2, -2]),
        (lambda: aten.sign(floats(-3, 0, nan)), [-1, 0, 0]),
        (lambda: aten.relu(floats(-1, 2, nan)), [0, 2, nan]),
        (lambda: aten.clamp(floats(0, 5, nan), 3, 1), [1, 1, nan]),
        (lambda: aten.fmax(floats(1, nan), floats(nan, 2)), [1, 2]),
        (lambda: aten.lerp(floats(1e8), floats(1), 1.0), [1]),
        (lambda: aten.logaddexp(floats(-inf, inf, -inf), floats(-inf, inf, 3)), [-inf, inf, 3]),
        (lambda: aten.xlogy(floats(0, 0), floats(0, nan)), [0, nan]),
        (lambda: aten.sigmoid(floats(-200, 200)), [0, 1]),
        (lambda: aten.softplus(floats(-200, 200)), [0, 200]),
        (lambda: aten.nan_to_num(np.array([nan, inf, -inf], "float16"), posinf=1), [0, 1, -65504]),
        (lambda: aten.isclose(floats(inf, 1, nan), floats(inf, inf, nan)), [True, False, False]),
        (lambda: aten.ldexp(floats(2.0**-100), np.array([200])), [2.0**100]),
        (lambda: aten.bitwise_left_shift(np.array([1, 1], "int8"), np.array([3, 8], "int8")), [8, 0]),
        (lambda: aten.where(np.array([2, 0], "uint8"), 1, 2), [1, 2]),
        (lambda: opscript.tensor([True, True]).where(opscript.tensor([True, False]), False), [True, False]),
        (lambda: aten.hardtanh(np.array([-3, 3]), -1.5, 2.5), [-1, 2]),
        (lambda: aten.lgamma(floats(-inf, 1)), [inf, 0]),
    ],
)
def test_values(call, expected):
    assert_array_equal(call(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aten.add(np.ones(2), np.ones(3)), r"\[2\] and \[3\] do not broadcast"),
        (lambda: aten.addcmul(np.ones(10**5), np.ones(3), np.ones(1)), "do not broadcast"),
        (lambda: aten.add(np.ones(2, int), 1, alpha=0.5), "alpha"),
        (lambda: aten.sub(np.ones(2, bool), 1), "bools cannot be subtracted"),
        (lambda: aten.floor_divide(np.ones(2, int), np.arange(2)), "ZeroDivisionError"),
        (lambda: aten.pow(np.ones(2, int), -1), "negative integer power"),
        (lambda: aten.bitwise_and(np.ones(2), 1), "float64"),
        (lambda: aten.clamp(np.ones(2)), "at least one"),
        (lambda: aten.clamp_max(np.ones(2, "uint8"), 300), "overflow"),
        (lambda: aten.clamp_max(floats(1), 1e300), "overflow"),
        (lambda: aten.masked_fill(np.ones(2, "float16"), np.ones(2, bool), -1e9), "overflow"),
        (lambda: aten.masked_fill(np.ones(2), np.ones(2), 0), "mask of dtype bool"),
        (lambda: aten.gelu(np.ones(2), approximate="fast"), "'none' or 'tanh'"),
        (lambda: aten.div_(np.ones(2, int), 2), "cannot be written to int64"),
        (lambda: aten.add_(np.ones(1), np.ones(3)), r"shape \[3\] cannot be written"),
        (lambda: aten.add_(np.broadcast_to(np.ones(2), (2,)), 1.0), "read-only"),
        (lambda: aten.add_(aten.expand(np.ones(1), [3]), np.ones(3)), "expanded"),
        (lambda: aten.exp(np.ones(2), out=np.ones(0)), "never resized"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_a_shortcut_for_default_parameters_is_not_taken_for_others():
    x = floats(1, 2)
    assert [aten.add(x, x, alpha=alpha).tolist() for alpha in (1, 3, 1)] == [[2, 4], [4, 8], [2, 4]]


@pytest.mark.parametrize("shape", [(), (3,), (10**4,), (10**6,)])
def test_a_result_never_shares_memory_with_an_argument(shape):
    x, never = np.ones(shape, int), np.zeros(shape, bool)
    for result in (aten.floor(x), aten.pow(x, 1), aten.masked_fill(x, never, 0), aten._conj_physical(x)):
        assert type(result) is np.ndarray
        assert not np.shares_memory(result, x)


def test_writing_reads_overlapping_memory_first():
    x = np.arange(4.0)
    tail = x[1:]
    assert aten.add_(tail, x[:-1]) is tail
    assert x.tolist() == [0, 1, 3, 5]


def test_out():
    x, out, where = floats(3, 1), np.zeros(2), np.zeros(2, int)
    assert aten.neg(x, out=out) is out
    assert out.tolist() == [-3, -1]
    assert aten.neg(x, out=None).tolist() == [-3, -1]
    assert aten.sort(x, out=(out, where)).indices is where
    assert (out.tolist(), where.tolist()) == ([1, 3], [1, 0])


LARGE = {
    "relu": lambda x, y: aten.relu(x),
    "clamp": lambda x, y: aten.clamp(x, -1, 2),
    "where": lambda x, y: aten.where(aten.gt(x, 0), x, y),
    "hardshrink": lambda x, y: aten.hardshrink(x),
    "nan_to_num": lambda x, y: aten.nan_to_num(x),
    "gelu": lambda x, y: np.errstate(all="ignore")(registry.aten.gelu)(x),  # eagerly it would be native
    "lerp": lambda x, y: aten.lerp(x, y, 0.7),
    "mixed": lambda x, y: aten.add(x, aten.gt(y, 0), alpha=2),
    "remainder": aten.remainder,
    "floor_divide": aten.floor_divide,
    "remainder by a number": lambda x, y: aten.remainder(x, -0.3),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("name", LARGE)
def test_large_arrays_give_what_their_rows_do(name, dtype):
    x = (np.random.default_rng(0).standard_normal((700, 300)) * 4).astype(dtypes.named(dtype)).T
    x[0, :5] = [nan, inf, -inf, 0, 1e30]
    y = aten.add(aten.abs(x[1]), 0.25)
    whole = LARGE[name](x, y)
    assert whole.flags.f_contiguous
    assert_array_equal(whole.astype(float), np.array([LARGE[name](row, y) for row in x], float))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-7), ("float64", 1e-15)])
def test_erf(dtype, tolerance):
    x = np.concatenate([np.linspace(-7, 7, 5001), [1e-20, inf, -inf, nan]]).astype(dtype)
    assert_allclose(aten.erf(x), [math.erf(each) for each in x], rtol=tolerance)


def test_scipy_is_imported_only_by_what_needs_it():
    script = """
import sys, opscript
x = opscript.eye(2)
opscript.nn.functional.gelu(x), opscript.linalg.inv(x), opscript.fft.fftshift(x)
assert "scipy" not in sys.modules
assert opscript.digamma(x + 1)[0, 0] > 0.42
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
def test_scripted(backend):
    source = """
def f(x, n):
    y = torch.where(x > 0, x.sqrt(), x.clamp(min=-2) ** 2)
    y += n // 2
    return y, n % 3
"""
    y, rest = opscript.CompilationUnit(source, backend=backend).f(floats(4, -3), np.array([5, -5]))
    assert (y.dtype, y.tolist(), rest.tolist()) == (np.float32, [4, 1], [2, 1])
