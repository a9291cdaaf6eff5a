"""Running a program on the interpreter and as native code, and holding the two together."""

import copy
import itertools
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


def traits(value):
    """What a caller sees besides the values: the layouts, which tensors share memory, and which lists are one."""
    arrays, lists, pending = [], [], [value]
    while pending:
        if isinstance(each := pending.pop(), list | tuple):
            pending += each
        (lists if isinstance(each, list) else arrays if isinstance(each, np.ndarray) else []).append(each)
    strides = [[step for size, step in zip(x.shape, x.strides) if size > 1 and x.size] for x in arrays]
    shared = [np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2)]
    return strides, shared, [one is other for one, other in itertools.combinations(lists, 2)]


def agree_wholly(source, *calls, same_layouts=True):
    native, reference = script(source), script(source, "interpreter")
    for arguments in calls:
        got, want = outcome(native, arguments), outcome(reference, arguments)
        assert_same(got, want)
        (layouts, *sharing), (wanted_layouts, *wanted_sharing) = traits(got), traits(want)
        assert sharing == wanted_sharing and (layouts == wanted_layouts or not same_layouts)
    return native
