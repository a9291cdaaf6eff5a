"""Complex numbers in native code: tensors, and Python's own."""

import cmath
import itertools

import numpy as np
import pytest
from native_programs import agree, outcome, script, story

rng = np.random.default_rng(0)
SPECIAL = [0.0, -0.0, 1.0, -2.5, 1e-310, 800.0, 1e308, np.inf, -np.inf, np.nan]


def numbers(*shape, dtype=np.complex128):
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(dtype)


def assert_close(source, *arguments):
    native = script(source)
    (got, written), (want, expected) = (outcome(f, arguments) for f in (native, script(source, "interpreter")))
    for one, other in zip((got, *written), (want, *expected)):
        tolerance = 50 * np.finfo(arguments[0].dtype).eps
        np.testing.assert_allclose(one, other, tolerance, tolerance, strict=True)
    assert "python" not in story(native), story(native)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(
    "formula",
    [
        "(z * w - 2) / (w + 0.5j) + z**3 * -z",
        "z.abs() + z.angle() * w.imag - z.real",
        "z.exp() + w.log() * z.sqrt() - z.sin() * w.cosh()",
        "torch.where(z.abs() < 1, z.conj(), w) * (z != w)",
        "torch.complex(z.imag, w.real).t().flip(0) + 1",
        "z.sum(0) + w.mean() + z.cumsum(1)[0]",
        "z @ w.t()",
        "torch.cat([z[:, ::2], w[:, 1:]], 1)[(z[:, 0].real > 0).long()]",
        "torch.view_as_real(z * w) * 2",
        "z.to(torch.complex128) * w.real + z.isfinite()",
    ],
)
def test_operators(formula, dtype):
    assert_close(f"def f(z, w): return {formula}", numbers(5, 19, dtype=dtype), numbers(5, 19, dtype=dtype))


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sin", "cos", "sinh", "cosh", "abs", "angle", "isinf", "isnan"])
def test_infinities_and_nans(name):
    z = np.array([complex(*parts) for parts in itertools.product(SPECIAL, repeat=2)])
    got, want = (script(f"def f(z): return z.{name}()", backend)(z) for backend in ("native", "interpreter"))
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(got), part(want), 1e-14, 1e-320)


def test_writes():
    source = """
        def f(z, w, at):
            z[1:] += z[:-1] * 2
            w *= w
            w[at] = z[:2]
            for i in range(len(z)):
                z[i] = z[i] * w[i] + i
            return z[0] - w[0]
    """
    assert_close(source, numbers(900), numbers(900), np.array([4, -1]))


def test_a_write_to_a_part_reaches_the_tensor():
    agree("def f(z):\n  z.real.mul_(2)\n  return z.imag", (numbers(7),), stays_native=False)


def test_a_stride_that_is_no_whole_number_of_elements():
    f = script("def f(z): return z + 1")
    spaced, packed = numbers(8)[::2], np.zeros(4, [("z", "c16"), ("x", "f8")])["z"]
    packed[:] = numbers(4)
    for z in (numbers(4), spaced, packed):
        np.testing.assert_array_equal(f(z), z + 1)


@pytest.mark.parametrize(
    "formula",
    ["z * w - x + 1", "z / w", "x / z", "z**5", "z**-2", "-z.conjugate()", "complex(z.imag, x)", "z == x"],
)
def test_pythons_numbers_have_cpythons_bits(formula):
    source = f"def f(z: complex, w: complex, x: float):\n  for _ in range(int(x)):\n    w += 1\n  return {formula}"
    calls = [(complex(z), complex(w), 2.5) for z, w in numbers(20, 2)]
    agree(source, *calls)
    agree(source, (0j, -2 + 0j, 2.0), (1.7e308 + 1.7e308j, complex(np.inf, 1), 0.0), stays_native=False)


@pytest.mark.parametrize("formula", ["abs(z)", "cmath.phase(z)", "cmath.exp(z)", "cmath.log(z) + cmath.sqrt(z)"])
def test_cmath(formula):
    f = script(f"import cmath\ndef f(z: complex):\n  for _ in range(int(z.real)):\n    z += 1\n  return {formula}")
    for z in [*numbers(20).tolist(), -4 + 0j, complex(-4, -0.0)]:
        moved = z + max(int(z.real), 0) if z.real >= 1 else z
        assert f(z) == pytest.approx(eval(formula, {"cmath": cmath, "z": moved}), rel=1e-14)
    assert "python" not in story(f)


def test_an_escape_time_loop_is_vectorised():
    source = """
        def f(c, out, limit: int):
            for i in range(len(c)):
                z, count = 0j, 0
                while z.real * z.real + z.imag * z.imag < 4 and count < limit:
                    z, count = z * z + complex(c[i]), count + 1
                out[i] = count
    """
    assert "0 vectorised" not in story(agree(source, (numbers(50) / 2, np.zeros(50, int), 20)))
