"""Running a program on the interpreter and as native code, and holding the two together."""

import copy
import textwrap

import numpy as np

import opscript
from opscript.jit.runtime.native.report import report


def script(source, backend="native"):
    return opscript.CompilationUnit(textwrap.dedent(source), backend=backend).f


def story(function):
    """What `explain` would say of all the calls so far."""
    return report("f", function._dispatcher, None)


def assert_same(got, want, tolerance=0.0):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair, tolerance)
    elif isinstance(want, np.ndarray) and tolerance and want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)
    elif isinstance(want, np.ndarray):
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert repr(got) == repr(want)


def outcome(function, arguments):
    arguments = copy.deepcopy(arguments)
    try:
        return function(*arguments), arguments
    except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
        return type(error), arguments


def agree(source, *calls, tolerance=0.0, stays_native=True):
    """Results, errors and writes must be the interpreter's. Gives the native function."""
    native, reference = script(source), script(source, "interpreter")
    for arguments in calls:
        assert_same(outcome(native, arguments), outcome(reference, arguments), tolerance)
    assert "native" in story(native) or not stays_native
    assert "python" not in story(native) or not stays_native, story(native)
    return native
