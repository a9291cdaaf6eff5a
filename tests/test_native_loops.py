"""The script's own loops: checks that leave them, and loops that become nests, change nothing that can be seen."""

import numpy as np
import pytest
import random_loops
from native_programs import agree, script, story

from opscript.codegen.native.passes import loops

rng = np.random.default_rng(0)


@pytest.fixture
def any_loop_is_worth_a_nest(monkeypatch):
    monkeypatch.setattr(loops, "_WORTH_A_NEST", 0)
    monkeypatch.setattr(loops, "_WORTH_A_GATHER", 0)


@pytest.mark.usefixtures("any_loop_is_worth_a_nest")
@pytest.mark.parametrize("seed", range(25))
def test_random_loops_agree_with_the_interpreter(seed):
    agree(random_loops.program(seed), *random_loops.calls(seed), stays_native=False)


def nests(function):
    return story(function).partition(" operations as ")[2]


PRODUCT = """
    def f(a, b, out):
        for {} in range({}):
            for {} in range({}):
                for {} in range({}):
                    out[i, j] += a[i, k] * b[k, j]
"""


@pytest.mark.parametrize("order", ["ijk", "ikj", "kij", "jki"])
def test_a_triple_loop_is_vectorised_and_adds_in_order(order):
    extents = {"i": "len(a)", "j": "b.shape[1]", "k": "len(b)"}
    source = PRODUCT.format(*(part for name in order for part in (name, extents[name])))
    calls = [tuple(rng.standard_normal(shape, np.float32) for shape in ((n, 13), (13, 17), (n, 17))) for n in (9, 10)]
    assert "(0 vectorised" not in nests(agree(source, calls[0]))
    agree(source, *calls)


@pytest.mark.parametrize("bad", [None, 0, 700, 999])
def test_an_error_leaves_just_the_writes_before_it(bad):
    source = """
        import math
        def f(x, out):
            for i in range(len(x)):
                out[i] += math.sqrt(float(x[i])) * 2 + 1
    """
    x = rng.random(1000)
    x[bad or 0] = 1.0 if bad is None else -1.0
    assert "(0 vectorised" not in nests(agree(source, (x, np.ones(1000)), stays_native=False))


def test_an_index_that_leaves_the_range_only_in_a_later_call():
    source = """
        def f(x, out, first: int, last: int):
            for i in range(first, last):
                out[i] = x[i] * 2 + x[i - 1]
    """
    bounds = (1, 900), (2, 1000), (0, 1000), (-5, 40), (990, 1001), (-1000, 0), (5, 2), (2**62, 2**62 + 5)
    agree(source, *((rng.random(1000), np.zeros(1000), *each) for each in bounds), stays_native=False)


def test_bounds_that_come_from_the_data():
    source = """
        def f(starts, columns, x, y):
            for row in range(len(y)):
                for k in range(int(starts[row]), int(starts[row + 1])):
                    y[row] += x[int(columns[k])]
    """
    columns, x = rng.integers(-6, 6, 12), rng.random(6)
    starts = [0, 3, 3, 12], [-4, 2, 1, 5], [0, 5, 14, 15], [0, -(2**63), 2**63 - 1, 0]
    agree(source, *((np.array(each), columns, x, np.zeros(3)) for each in starts), stays_native=False)
    agree(source, (np.array(starts[0]), np.arange(12), x, np.zeros(3)), stays_native=False)


def test_a_while_loop_that_outlasts_its_nest():
    source = """
        def f(limits, out):
            for i in range(len(limits)):
                x, limit = 0.0, float(limits[i])
                while x < limit:
                    x += 1.0
                out[i] = x
    """
    f, out = script(source), np.zeros(20)
    for limits in (np.arange(20.0), np.arange(20.0) * 10_000):
        f(limits, out)
        np.testing.assert_array_equal(out, limits)
    assert "(0 vectorised" not in nests(f)


def test_only_small_steps_spare_a_counter_its_check():
    source = """
        def f(start: int, n: int):
            near, doubled = start, 1
            for _ in range(n):
                near += 1
                doubled += doubled
            return near, doubled
    """
    agree(source, (0, 10), (2**63 - 5, 10), (0, 70), stays_native=False)


def test_an_edit_distance():
    source = """
        def f(cost, table):
            for i in range(1, len(table)):
                for j in range(1, table.shape[1]):
                    nearest = torch.minimum(table[i, j - 1] + 1, table[i - 1, j] + 1)
                    table[i, j] = torch.minimum(nearest, table[i - 1, j - 1] + cost[i, j])
    """
    agree(source, (rng.integers(0, 3, (12, 14)), rng.integers(-9, 9, (12, 14))))


@pytest.mark.parametrize(
    "formula",
    [
        "round(x, 2) + round(x / 8, 0) + round(n, 1)",
        "math.hypot(x, n), math.ldexp(x, n % 2000 - 1000), math.remainder(x, 0.3), math.isclose(x, n, abs_tol=0.5)",
        "math.isqrt(n), math.lcm(n, 12), math.comb(n % 70, n % 9), math.comb(n % 5, 3)",
        "math.factorial(n % 25), n.bit_length(), n.bit_count(), x.is_integer(), n in (0, 7, 2.0)",
        "pow(n, n % 50, 1009), [each for each in range(n % 9, 0, -(abs(n) % 3 + 1))]",
    ],
)
def test_functions_of_numbers_stay_native(formula):
    source = f"import math\ndef f(x: float, n: int):\n  for _ in range(n % 1):\n    x += 1\n  return {formula}"
    agree(source, (2.675, 1007), (0.125, 1002), (-0.004, 1000), (20.0, 1019))
    hard = (1e300, -1), (np.inf, 0), (np.nan, 2**63 - 1), (1.005, -(2**63)), (0.5, 3037000499**2 - 1), (2.5, 24)
    agree(source, *hard, stays_native=False)


def test_a_power_of_integer_tensors():
    agree("def f(x, y): return x**y", (rng.integers(-9, 9, 37), rng.integers(0, 70, 37)))


def test_an_unsigned_element_as_an_int():
    source = "def f(x):\n  total = 0\n  for i in range(len(x)):\n    total += int(x[i]) // 4\n  return total"
    agree(source, (np.array([1, 2**62], np.uint64),))
    agree(source, (np.array([1, 2**64 - 1], np.uint64),), stays_native=False)


def test_a_raise_after_a_loop_that_returns():
    source = """
        def f(x, level: float):
            for i in range(len(x)):
                if x[i] > level:
                    return i
            raise ValueError(f"nothing is above {level}")
    """
    agree(source, (np.arange(9.0), 3.5), (np.arange(9.0), 9.5))


@pytest.mark.parametrize("level", [-9.0, 0.0, 2.0, 9.0])
def test_a_total_whose_class_changes_on_some_pass(level):
    source = """
        def f(x, level: float):
            total, mode, was = 0.0, 0, 5
            for i in range(len(x)):
                if x[i] > level:
                    total = total + x[i]
                if mode == 0 and x[i] > level + 1:
                    mode = 3
                elif mode == 3 and x[i] < level:
                    mode, was = was, 3
            return total, mode
    """
    agree(source, (rng.standard_normal(300), level), stays_native=False)


def test_a_remainder_of_elements_by_zero():
    source = "def f(x, y, out):\n  for i in range(len(x)):\n    out[i] = x[i] % y[i] + x[i] % 7"
    x, y = rng.integers(-99, 99, 500), rng.integers(1, 9, 500)
    agree(source, (x, y, x * 0), (x, y * (np.arange(500) != 321), x * 0), stays_native=False)
