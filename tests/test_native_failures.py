"""Native code stops where it fails. What it has written stays, and nothing is undone or written twice."""

import re
import sys
import threading
import traceback

import numpy as np
import pytest

import opscript


def outcome(source, backend, arguments):
    function = opscript.CompilationUnit(source, backend=backend, filename="program.py").f
    arguments = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
    try:
        result = function(*arguments)
    except (ArithmeticError, LookupError, RuntimeError, ValueError, AssertionError) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "program.py"]
        result = type(error), re.findall(r"-?[\d.]+", str(error)), lines[-1]  # the numbers in the message
    return result, arguments, function


def check(source, *arguments):
    """Returns the result, once native code has done just what the interpreter does."""
    expected, got = (outcome(source, backend, arguments) for backend in ("interpreter", "native"))
    np.testing.assert_equal(got[:2], expected[:2])
    dispatcher = got[2]._dispatcher
    assert len(dispatcher.versions) == 1 and not dispatcher.splits
    assert not dispatcher.failures, "the call began again"
    return got[0]


ERRORS = {
    "a bad index": ("y = x[k]", IndexError),
    "a bad index in a tensor": ("y = (x * 2)[at + k]", IndexError),
    "a bad index in a write": ("x[at + k] = 5.0", IndexError),
    "a bad index into a list": ("y = x * [i * 2 for i in range(i + 1)][k]", IndexError),
    "a division of ints": ("y = x + 10 // (k - 9)", ZeroDivisionError),
    "a division of tensors": ("y = at // (at * (k - 9))", RuntimeError),
    "a function of math": ("y = x + math.sqrt(8 - k)", ValueError),
    "a raise": ("if k > 8: raise ValueError(f'{k} is too much for {x.sum().item()} in pass {i}')", ValueError),
    "an assert": ("assert k < 9, 'too much'", AssertionError),
    "a range past the end": ("y = x.narrow(0, 1, k)", RuntimeError),
}


@pytest.mark.parametrize(("statement", "error"), ERRORS.values(), ids=ERRORS)
def test_an_error_keeps_the_writes_before_it_and_has_pythons_numbers_and_line(statement, error):
    source = f"""import math
def f(x, at, steps):
    for i in range(steps.size(0)):
        x += 1
        k = int(steps[i])
        {statement}
        x *= 2
"""
    cls, _, line = check(source, np.arange(4.0), np.array([1, 2]), np.array([0, 0, 9, 0]))
    assert (cls, line) == (error, 6)


def test_an_error_after_a_long_loop_does_not_run_it_again():
    source = "def f(n: int):\n    t = 0.0\n    for i in range(n):\n        t += i\n    return 1 / (t - t)"
    assert check(source, 1000)[0] is ZeroDivisionError


def test_a_loop_that_returns_or_else_raises_is_native():
    source = """
def f(x, v: float):
    for i in range(x.size(0)):
        if x[i] == v:
            return i
        if i == x.size(0) - 1:
            raise LookupError(f"no {v}")
    return -1
"""
    assert check(source, np.arange(20.0), 12.0) == 12
    assert check(source, np.arange(20.0), 0.5)[:2] == (LookupError, ["0.5"])


OVERFLOWS = {
    "in a counted loop": """
def f(x, n: int):
    a = 1
    for i in range(n):
        x[i % 4] += 1
        a = a * 1000003 + i
        x[3] *= 1.5
    return a
""",
    "in a while loop within a branch of a loop": """
def f(x, n: int):
    a, seen, y = 3, [0], x * 2
    for i in range(n):
        if i % 2:
            j = 0
            while j < 3:
                x += y
                a *= 97
                j += 1
                if a % 5 == 0:
                    break
            seen.append(a % 11)
        y = y + 1
    return a, seen, y
""",
    "in a function that returns early": """
def grow(a: int, x):
    if a % 2:
        return a * 1001
    x.neg_()
    return a * 7 + 1

def f(x, n: int):
    a, view = 2, x[1:3]
    for i in range(n):
        view += 1
        a = grow(a, view) + i
    return a, view
""",
    "with a temporary that has two views": """
def f(x, n: int):
    t = torch.zeros(2, 2)
    row = t[0]
    x += 1
    a = int(x[3]) << 61
    row += a % 7
    return t, a
""",
}


@pytest.mark.parametrize("source", OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_int_that_outgrows_64_bits_goes_on_from_where_it_was(source):
    result = check(source, np.arange(4.0), 24)
    assert max(each for each in (result if isinstance(result, tuple) else [result]) if type(each) is int) >= 2**63


def test_explain_says_where_python_took_over():
    report = opscript.CompilationUnit(OVERFLOWS["in a counted loop"]).f.explain(np.zeros(4), 24)
    assert "<string>:6:13: the rest of the call, because an int outgrows 64 bits" in report


def test_a_failure_leaves_what_another_thread_wrote():
    source = "def f(t, rows, m, k):\n    t[rows] = 1.0\n    return m.flatten()[(m @ m).argmax() + k]"
    f, table = opscript.CompilationUnit(source).f, np.zeros((10, 4), "f")
    arguments = np.array([5]), np.ones((500, 500), "f")
    f(table.copy(), *arguments, np.array(0))
    thread = threading.Thread(target=lambda: pytest.raises(IndexError, f, table, *arguments, np.array(10**9)))
    thread.start()
    while thread.is_alive() and not table[5, 0]:
        pass
    table[9] = 2
    thread.join()
    assert table[:, 0].tolist() == [0, 0, 0, 0, 0, 1, 0, 0, 0, 2]


HUGE = [2**62 + 1, sys.maxsize - 1500, sys.maxsize, 2**61, 2**32 * 3]


@pytest.mark.parametrize(
    "expression",
    [
        "F.pad(x, (k, k))",
        "F.pad(x, (k, k, k, k))",
        "x.repeat_interleave(k, 1).repeat(1, k)",
        "x.repeat_interleave(torch.full((4,), k), 1).repeat(1, k)",
        "x.repeat(k, k)",
        "x[None, None].expand(k, k, 3, 4) + 1",
        "torch.zeros(k, k, 4)",
        "torch.cat([x[:1, :1].expand(1, k)] * 4, 1).repeat(k, 1)",
        "F.conv1d(x[None].expand(k, 3, 4), x[None], padding=k)",
        "F.interpolate(x[None, None], size=(k, k))",
    ],
)
def test_a_size_that_overflows_is_an_error(expression):
    f, x = opscript.CompilationUnit(f"def f(x, k: int): return {expression}").f, np.ones((3, 4), "f")
    for k in (2, 3, 4):  # the size becomes a variable
        f(x, k)
    for k in HUGE[: 4 if expression == "F.pad(x, (k, k))" else None]:
        with pytest.raises((RuntimeError, MemoryError)):
            f(x, k)


def test_an_int_that_has_outgrown_64_bits_still_joins_numpys_floats():
    def grow(x: np.ndarray, passes: int):
        n = 1
        for _ in range(passes):
            x[0] += 1
            n *= 1000003
        return x * n, np.maximum(x, n), x < n, np.full(2, n, np.float64)

    np.testing.assert_equal(opscript.script(grow, backend="native")(np.ones(3), 9), grow(np.ones(3), 9))
