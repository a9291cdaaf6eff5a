"""Awkward input and awkward circumstances, on every backend."""

import functools
import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from leaks import assert_no_leak

import opscript
from opscript import CompilationUnit, ScriptError, script
from opscript.jit.runtime.function import BACKENDS

backends = pytest.mark.parametrize("backend", BACKENDS)


def grid():
    return np.arange(24, dtype=np.float32).reshape(4, 6)


def in_a_record():
    records = np.zeros((4, 6), "i1,f4")
    records["f1"] = grid()
    return records["f1"]


LAYOUTS = {
    "Fortran": lambda: np.asfortranarray(grid()),
    "negative strides": lambda: grid()[::-1, ::-2],
    "unaligned": lambda: np.frombuffer(bytearray(b"\0" + grid().tobytes()), np.float32, offset=1).reshape(4, 6),
    "a field of a record": in_a_record,
    "big-endian": lambda: grid().astype(">f4"),
    "no elements": lambda: grid()[:0],
    "no dimensions": lambda: np.array(3, np.float32),
}


@backends
def test_one_function_reads_and_writes_every_layout(backend):
    f = CompilationUnit("def f(x): return x.mul_(2).sum()", backend).f
    for name, make in LAYOUTS.items():
        assert f(x := make()) == 2 * make().sum() and x.tolist() == (2 * make()).tolist(), name


@backends
@pytest.mark.parametrize("write", ["x.add_(1)", "x[0] = 1", "x.t()[1:].copy_(x.t()[:-1])", "torch.neg(x, out=x)"])
def test_a_read_only_array_is_left_as_it_is(backend, write):
    f, x = CompilationUnit(f"def f(x): {write}", backend).f, grid()
    f(grid())
    x.flags.writeable = False
    with pytest.raises((RuntimeError, ValueError), match="read-only"):
        f(x)
    assert x.tolist() == grid().tolist()


@backends
def test_a_write_to_elements_that_share_memory_is_refused(backend):
    f, row = CompilationUnit("def f(x): x.add_(1)", backend).f, np.zeros(6, np.float32)
    f(grid())
    with pytest.raises(RuntimeError):
        f(np.lib.stride_tricks.as_strided(row, (4, 6), (0, 4)))
    assert not row.any()


@backends
def test_a_masked_array_is_refused_after_a_plain_one_has_run(backend):
    f = CompilationUnit("def f(x): return x.sum()", backend).f
    f(grid())
    with pytest.raises(TypeError, match="masked"):
        f(np.ma.masked_less(grid(), 3))


@backends
def test_indices_divisors_and_large_ints(backend):
    f = CompilationUnit("def f(x, i: int, n: int): return x[i], n * n // n, n * n, 1 / n", backend).f
    assert f(grid(), -4, 2)[1:] == (2, 4, 0.5) and f(grid(), 3, 2**40)[1:3] == (2**40, 2**80)
    for index, n, error in [(4, 1, IndexError), (-5, 1, IndexError), (0, 0, ZeroDivisionError)]:
        with pytest.raises(error):
            f(grid(), index, n)


@backends
def test_a_decorators_wrapper_is_compiled(backend):
    def doubled(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return 2 * function(*args, **kwargs)

        return wrapper

    @doubled
    @doubled
    def f(n: int):
        return n + 1

    assert script(f, backend=backend)(1) == f(1) == 8


@backends
def test_the_deepest_nesting_that_python_compiles(backend):
    heads = [f"for i{depth} in range(n):" if depth % 5 == 0 else f"if n > {-depth}:" for depth in range(98)]
    body = "".join(f"{' ' * depth}{line}\n" for depth, line in enumerate([*heads, "k += 7"], 1))
    assert CompilationUnit(f"def f(n: int, k: int):\n{body} return k", backend).f(1, 0) == 7


@backends
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_leaves_the_function_usable(backend):
    f = CompilationUnit("def f(n: int):\n k = 1\n while k != n: k = k * 5 % 1000003\n return k", backend).f
    assert f(25) == 25 and f(5) == 5
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            f(-1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert f(125) == 125


@backends
def test_eight_threads_script_and_call(backend):
    def work(n):
        return script(lambda x: (x * n).sum() + shared(x), backend=backend)(grid()) + shared(grid())

    shared = script(lambda x: x.max(), backend=backend)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [276 * n + 46 for n in range(8)]
    assert gc.isenabled()


@backends
def test_failing_calls_leak_nothing(backend):
    f, x = CompilationUnit("def f(x, i: int): return x[i] + 1", backend).f, grid()

    def calls():
        for arguments in [(x, 1), (x, 9), (x, "1"), (x,), (opscript.from_numpy(x), 9)] * 300:
            try:  # noqa: SIM105
                f(*arguments)
            except (IndexError, TypeError):
                pass

    assert_no_leak(calls, x)


@pytest.mark.parametrize("was_on", [False, True])
def test_the_cycle_collector_is_left_as_it_was(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        with pytest.raises(ScriptError):
            CompilationUnit("def f(): return missing")
        assert gc.isenabled() == was_on
    finally:
        gc.enable()


def test_a_cache_that_cannot_be_written_is_still_read(tmp_path, monkeypatch):
    from opscript.codegen.native.runtime import cache

    def refuse(*_):
        raise PermissionError

    monkeypatch.setenv("OPSCRIPT_CACHE_DIR", str(tmp_path))
    cache.write("old", b"code")
    for name in ("utime", "replace"):  # permissions would not stop a superuser
        monkeypatch.setattr(os, name, refuse)
    assert CompilationUnit("def f(n: int): return n + 1").f(1) == 2
    assert cache.read("old") == b"code" and len(list(Path(cache.folder()).iterdir())) == 1
