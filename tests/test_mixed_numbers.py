"""Values whose class depends on the data: powers, `max` of an int and a float, numbers beside tensors of rank 0."""

import itertools
import math

import numpy as np
import pytest

import opscript
from opscript import Tensor  # noqa: F401 (it makes unannotated arrays tensors)
from opscript.jit.runtime.function import BACKENDS
from opscript.platforms import HAS_NATIVE_CODE

INTS, FLOATS = [-2, 0, 3, True], [-8.0, 2.5, 3, math.nan]
COUNTS = [np.arange(3)]
ROWS = [np.array([-1.5, 2.25, 0.5, -3], "float32"), -np.ones(4, "float32"), np.arange(4)]
CASES, NATIVE = {}, []


def case(*values, native=False):
    def add(function):
        CASES[function] = list(itertools.product(*values))
        if native:
            NATIVE.append(function)
        return function

    return add


@case(COUNTS, INTS, INTS)
def int_power(x, a: int, b: int):
    return isinstance(a**b, int), isinstance(a**b, float), x * a**b


@case(FLOATS, FLOATS)
def float_power(a: float, b: float):
    return isinstance(a**b, complex), isinstance(a**b, float)


@case([0, 3])
def power_as_a_size(k: int):
    n = 2**k
    return len([0] * n), sum(range(n // 2)), n.bit_length(), opscript.zeros(n, 2).shape[0], n & 1


@case(COUNTS, INTS, FLOATS)
def winners_keep_their_class(x, a: int, b: float):
    return x * max(a, b), x + min([a, b]), x * (a or b), x * (a if a > b else b), isinstance(min(a, b), bool)


@case(INTS, FLOATS, native=True)
def numbers_alone(a: int, b: float):
    return max(a, b), min(b, a), abs(a and b) + 1


@case(ROWS[:1], INTS[:3], native=True)
def floats_take_either(x, a: int):
    return x / max(a, 1.5)


@case([20], [2.5, -1.0], native=True)
def scalar_loop(n: int, v: float):
    total, best, whole = 0.0, 0, 0
    for i in range(n):
        total += max(0, v * i) + (v + i) ** 2 + (v * v + i) ** -1.5
        best = max(best, v * i)
        whole += i ** (n - 18)
    return total, best, whole


@case(ROWS, native=True)
def clipped_sum(x):
    total = x[0] * 0
    for i in range(x.shape[0]):
        total = total + max(0.0, x[i])
    return total


@case(ROWS, native=True)
def conditional_sum(x):
    total = 0
    for i in range(x.shape[0]):
        if x[i] > 0:
            total += abs(x[i])
    return total


@case(ROWS)
def sum_with_a_second_name(x):
    total, first = 0, None
    for i in range(x.shape[0]):
        total += x[i]
        if first is None:
            first = total
    return total, first


@case(ROWS, native=True)
def overlaps(x):
    y = opscript.zeros_like(x)
    for i in range(x.shape[0]):
        width, height = max(0.0, x[i] - 0.5), min(x[i], 1)
        y[i] = width * height if width > 0 else 0
    return y


@case(ROWS, native=True)
def best_starts_as_none(x):
    best, where, i = None, -1, 0
    while i < x.shape[0]:
        if best is None or x[i] > best:
            best, where = x[i], i
        i += 1
    return where


def shown(value):
    if isinstance(value, np.ndarray | opscript.Tensor):
        return f"{np.asarray(value).dtype} {value.tolist()}"
    return [shown(each) for each in value] if isinstance(value, tuple) else repr(value)


def outcome(function, arguments):
    try:
        return shown(function(*arguments))
    except ArithmeticError as error:
        return type(error)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_same_as_python(function, backend):
    scripted = opscript.script(function, backend=backend)
    for arguments in CASES[function]:
        eager = [opscript.from_numpy(each) if isinstance(each, np.ndarray) else each for each in arguments]
        assert outcome(scripted, arguments) == outcome(function, eager), arguments


@pytest.mark.skipif(not HAS_NATIVE_CODE, reason="there is no native code here")
@pytest.mark.parametrize("function", NATIVE, ids=lambda function: function.__name__)
def test_stays_native(function):
    scripted = opscript.script(function)
    for arguments in CASES[function]:
        assert "  python  " not in scripted.explain(*arguments), arguments


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [("x * (k ** -0.5 + 1)", 4, -4), ("x * (2 ** k + 1)", 3, -1), ("x * (k ** 0.5) ** 0.5 * k ** (k / 8)", 16, -1)],
)
def test_the_contract_checks_that_a_power_has_its_usual_class(body, good, bad):
    f = opscript.CompilationUnit(f"def f(x, k: int): return {body}", backend="interpreter").f
    graph = opscript.jit.lower_to_contract(f.graph, ["Float(n)", None]).graph
    lowered = opscript.jit.from_graph(graph, backend="interpreter")
    assert shown(lowered(ROWS[0], good)) == shown(f(ROWS[0], good))
    with pytest.raises(ValueError, match="power"):
        lowered(ROWS[0], bad)
    assert "pow" in opscript.jit.to_mlir(f.graph, ["Float(n)", None])
