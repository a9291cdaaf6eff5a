"""The partial evaluator: what it does with errors, with guards, and with Python's operators that hide a loop."""

import numpy as np
import pytest

import opscript
from opscript.errors import VerifyError
from opscript.jit import infer_shapes
from opscript.jit.passes.specialize import specialize
from opscript.ops.core.registry import find_operator

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def scripted(source, backend="native"):
    return opscript.CompilationUnit(source, backend=backend).f


@pytest.mark.parametrize("fault", [TypeError, AttributeError, KeyError, AssertionError, ValueError])
def test_a_fault_in_a_built_in_decomposition_shows(fault, monkeypatch):
    def broken(*_):
        raise fault("ours")

    graph = scripted("def f(x): return torch.nn.functional.glu(x)").graph
    monkeypatch.setattr(find_operator("aten::glu"), "decomposition", broken)
    with pytest.raises(fault, match="ours"):
        infer_shapes(graph, ["Float(n, 4)"])


@pytest.mark.parametrize(
    "call",
    [
        "torch.nn.functional.cosine_similarity(x, x)",
        "torch.split_with_sizes_copy(x, [1, 2])",
        "torch.lu(x, True, True)",
    ],
)
@pytest.mark.parametrize("given", [None, "Float(n, m)"])
def test_too_little_knowledge_is_no_fault(call, given):
    assert infer_shapes(scripted(f"def f(x): return {call}").graph, [given]).outputs


def test_unpacking_the_wrong_number_of_rows():
    f = scripted("def f(x):\n a, b = x.unbind(0)\n return a + b")
    with pytest.raises(VerifyError, match="expected 2 values to unpack, not 3"):
        specialize(f.graph, [opscript.parse_type("Float(3, 4)")])
    with pytest.raises(ValueError, match="unpack"):
        f(X)


@pytest.mark.parametrize(
    "use", ["v.squeeze(-1)", "v.squeeze()", "v + x", "v.expand(3, 4)", "x.clone().copy_(v)", "x[j - 1 : j].squeeze(0)"]
)
def test_a_size_that_is_one_only_at_run_time(use):
    source = f"""
def f(x, j: int):
    t = x.sum()
    for _ in range(3):
        v = x[:, :j]
        if t > 0:
            t = t + ({use}).cumsum(0).sum()
    return t
"""
    f, reference = scripted(source), scripted(source, "interpreter")
    assert "  python" not in f.explain(X, 1)
    for j in (1, 4, 1):
        assert f(X, j) == reference(X, j)


def test_a_question_on_a_path_that_the_example_does_not_take():
    f = scripted("def f(x, j: int):\n if x.sum() < 0:\n  return x[:, : int(4 / j)].squeeze(1).sum()\n return x.sum()")
    assert (f(X, 0), f(-X, 4)) == (78, -15)


@pytest.mark.parametrize(
    "body",
    [
        "return xs[k:], xs[:k], xs[k::-2], xs[:k:-1], xs[1 : -1 : abs(k) + 1]",
        "ys = xs + xs; ys.insert(k, ys[-1]); ys.reverse(); return ys",
        "ys = xs[:]; ys.extend(ys); return ys.pop(k), ys",
        "return sum(xs), min(xs), max(xs), k in xs, k ** len(xs)",
    ],
)
@pytest.mark.parametrize("kind", [int, float])
def test_operators_that_hide_a_loop(body, kind):
    source = f"def f(xs: list[{kind.__name__}], k: int):\n {body}"
    exec(source, scope := {})
    f, numbers = scripted(source), [kind(each) for each in (3, -1, 4, 1, -5, 9, 2, 6, 5, 3, 5)]
    assert "  python" not in f.explain(numbers, 2)
    for length in (11, 9, 2, 1, 0):
        for k in (-30, -3, -1, 0, 1, 4, 30):
            try:
                expected = scope["f"](numbers[:length], k)
            except (IndexError, ValueError) as error:
                with pytest.raises(type(error)):
                    f(numbers[:length], k)
            else:
                assert repr(f(numbers[:length], k)) == repr(expected)
