"""An operator whose kernel is scripted is inlined, and is held to its schema all the same."""

import itertools

import numpy as np
import pytest

import opscript
from opscript import jit

X = np.arange(6, dtype="f").reshape(2, 3)
NUMBERS = itertools.count()


def define(signature, source, key="CPU"):
    library = opscript.library.Library(f"scripted{next(NUMBERS)}")
    library.define(f"op{signature}")
    library.impl("op", opscript.CompilationUnit(source.replace("NS", library.ns)).kernel, key)
    return f"torch.ops.{library.ns}.op"


def caller(body, backend="native"):
    return opscript.CompilationUnit("def f(x):\n    " + body.replace("; ", "\n    "), backend=backend).f


@pytest.mark.parametrize("key", ["CPU", "Composite"])
def test_loops_keywords_and_named_results_run_as_native_code(key):
    source = """def kernel(x, *, by: float):
        total = torch.zeros_like(x[0])
        for row in x:
            total += row * by
        return total, int(x.size(0))"""
    op = define("(Tensor x, *, float by=2) -> (Tensor total, int count)", source, key)
    f = caller(f"r = {op}(x + 1); return r.total / r.count")
    assert f(X).tolist() == [5, 7, 9] and "python" not in f.explain(X).lower()
    assert "torch.operator" not in jit.to_mlir(f.graph, ["Float(2, 3)"])


def test_a_marked_write_arrives_from_a_kernel_inside_a_kernel():
    inner = define("(Tensor(a!) x) -> ()", "def kernel(x): x.mul_(2)")
    outer = define("(Tensor(a!) out, Tensor x) -> ()", f"def kernel(out, x):\n    out.copy_(x)\n    {inner}(out)")
    f = caller(f"y = torch.empty_like(x); {outer}(y, x); return y + 1")
    assert f(X).tolist() == (X * 2 + 1).tolist() and "python" not in f.explain(X).lower()


@pytest.mark.parametrize("backend", ["interpreter", "native"])
@pytest.mark.parametrize("result", ["x[0]", "x[0] if x.sum() > 0 else -x[0]", "[row for row in x][0]"])
def test_a_result_that_the_schema_calls_new_is_a_copy(backend, result):
    op, x = define("(Tensor x) -> Tensor", f"def kernel(x): return {result}"), X.copy()
    assert caller(f"return {op}(x).add_(1)", backend)(x).tolist() == [1, 2, 3] and x.tolist() == X.tolist()


@pytest.mark.parametrize(
    "write", ["x.t()[0].zero_()", "for row in x: row += 1", "a = [x * 1]; a.append(x); a[1].zero_()"]
)
def test_an_unmarked_write_raises(write):
    op, x = define("(Tensor x) -> ()", f"def kernel(x):\n    {write}"), X.copy()
    with pytest.raises((ValueError, RuntimeError), match="read-only"):
        caller(f"{op}(x); return x * 2")(x)
    assert x.tolist() == X.tolist()


def test_a_wrong_result_is_reported():
    op = define("(Tensor x) -> Tensor", "def kernel(x): return 1")
    with pytest.raises(opscript.library.KernelError, match="must return Tensor"):
        caller(f"return {op}(x) * 2")(X)
