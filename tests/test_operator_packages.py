"""One listing, with kernels in C++ and in Python, as a package of its own."""

import importlib
import shutil
import subprocess

import numpy as np
import pytest
from operator_package import build_package

import opscript

pytestmark = pytest.mark.skipif(not (shutil.which("gcc") and shutil.which("g++")), reason="needs gcc and g++")
X = np.arange(6, dtype="f").reshape(2, 3)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    build_package(folder, "mixed", ["c", "python"])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("mixed.mixed")


def test_the_dtype_picks_a_kernel_in_c_or_in_python(mixed):
    assert mixed.twice.__doc__.startswith("Each element, doubled.")
    for dtype in ("float32", "float64", "int16"):
        assert mixed.twice(X.astype(dtype).T).tolist() == (X.T * 2).tolist()
    assert [mixed.width(None, [np.ones(1, dtype)]) for dtype in ("e", opscript.bfloat16, "f")] == [16, 16, 32]
    assert mixed.width(X, [X.astype("e")]) == 32 and mixed.bounds(X).high == 5
    with pytest.raises(RuntimeError, match="no kernel for this dtype, only for float16, bfloat16, float32"):
        mixed.width(None, [])


def test_lists_tuples_and_optionals_nest(mixed):
    assert mixed.schedules((2, 3), [None, X], [[1], [4, 5]]) == (["a", "bc"], (5, "bc"), 6)
    assert mixed.schedules(None, [X, None], []) == (["a", "bc"], None, None)


@pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_crosses(mixed, backend, dtype):
    source = f"""def f(x):
        out = torch.empty_like(x, dtype=torch.{dtype})
        torch.ops.mixed.negate8(out, x.to(torch.{dtype}))
        return out, out.float() + 1"""
    out, shifted = opscript.CompilationUnit(source, backend=backend).f(X)
    assert out.dtype == dtype and shifted.tolist() == (1 - X).tolist()


def test_an_exception_of_cpp_is_a_runtime_error(mixed):
    f = opscript.CompilationUnit("def f(x, how: int): return torch.ops.mixed.step(x + 1, how) * 2").f
    assert f(X, 0)[0, 0] == 2 and "python" not in f.explain(X, 0)
    for call in (mixed.step, f):
        with pytest.raises(RuntimeError, match="mixed::step: out of bounds"):
            call(X, 1)
        with pytest.raises(RuntimeError, match="threw a C"):
            call(X, 2)
        assert call(X, 0).shape == X.shape


def test_a_library_of_another_listing_is_refused(tmp_path, monkeypatch):
    build_package(tmp_path, "stale", ["c", "python"])
    module = tmp_path / "stale/stale.py"
    module.write_text(module.read_text().replace("int how", "float how"))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(opscript.Error, match="has no kernel for stale::step"):
        importlib.import_module("stale.stale")


def test_the_glue_is_strict_c_and_strict_cpp(mixed):
    glue = mixed.__file__.replace(".py", "_glue.c")
    for compiler in (["gcc", "-std=c99"], ["g++"], ["g++", "-fno-exceptions"]):
        subprocess.run([*compiler, "-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", glue], check=True)
