"""Fusion by pattern."""

import numpy as np
import pytest

import opscript
from opscript import ScriptError, VerifyError, jit

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def scripted(body, parameters="x"):
    source = f"def f({parameters}):\n" + "".join(f"    {line}\n" for line in body.split("; "))
    return opscript.CompilationUnit(source, backend="interpreter").f


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, tuple | list) else [value]


def fused(body, patterns, backends=("python",)):
    """The names of the matches, once the new graph has been shown to do what the old one does."""
    function = scripted(body)
    before, graph = str(function.graph), jit.fuse_by_pattern(function.graph, patterns)
    jit.verify(graph)
    assert str(function.graph) == before and str(parsed := jit.parse_ir(str(graph))) == str(graph)
    for backend in backends:
        for got, want in zip(flat(jit.from_graph(parsed, backend)(X.copy())), flat(function(X.copy())), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    nodes = (node for callee in graph.callees() for node in callee.nodes())
    return [node.attributes.get("name", node.kind) for node in nodes if node.kind.startswith(("prim::Comp", "fusing"))]


SPLIT_ADD = scripted("p = x.split(size, dim); return p[0] + p[1]", "x, size: int, dim: int")
HALF_ADD = scripted("return x.split(2, 1)[0] + y", "x, y")
MATMUL_RELU = scripted("return (x @ w).relu()", "x, w")
IN_PLACE = scripted("y = x @ w; y.relu_(); return y", "x, w")
NESTED = scripted("return x.max(0), (x.tanh().exp(),)")
FIELD = scripted("return x.max(1).indices * 2")
SQUARE = scripted("return x * x")
RESHAPE = scripted("return x.reshape([2, 8]).sum(0)")


@pytest.mark.parametrize(
    ("pattern", "body", "count"),
    [
        (SPLIT_ADD, "p = x.split(2, 1); return p[0] + p[1]", 1),
        (SPLIT_ADD, "a, b = x.split(2, 0); return a + b", 1),
        (SPLIT_ADD, "a, b = x.split(x.size(0) // 2, 0); return a + b", 1),
        (SPLIT_ADD, "a, b = x.split(2, 0); return b + a", 0),
        (SPLIT_ADD, "a, b = x.split(2, 0); return a + b, a", 0),
        (SPLIT_ADD, "a, b = x.split(2, 0); return torch.add(a, b, alpha=2)", 0),
        (SPLIT_ADD, "return x.split(2, 0)[0] + x.t().split(2, 0)[1]", 0),
        (HALF_ADD, "p = x.split(2, 1); return p[0] + p[1]", 0),
        (HALF_ADD, "return x.split(2, 1)[0] + x[:, :2]", 1),
        (MATMUL_RELU, "return ((x @ x).relu() @ x).relu()", 2),
        (MATMUL_RELU, "y = x @ x; return y.relu(), y", 0),
        (MATMUL_RELU, "y = x @ x; x.add_(1); return y.relu()", 0),
        (MATMUL_RELU, "y = x @ x; if x.sum() > 0: return x; return y.relu()", 0),
        (MATMUL_RELU, "y = x @ x; for _ in range(2): x = x + y.relu(); return x", 0),
        (MATMUL_RELU, "for _ in range(2): x = (x @ x).relu(); return x", 1),
        (MATMUL_RELU, "def g(y): return y.relu(); return g(x @ x)", 1),
        (IN_PLACE, "y = x @ x; y.relu_(); return y + 1", 1),
        (IN_PLACE, "y = x @ x; z = y * 2; y.relu_(); return y + z", 0),
        (NESTED, "m = x.max(0); u = m.values * 2; return u + x.tanh().exp(), m", 1),
        (NESTED, "t = x.tanh().exp(); a, b = x.max(0); c, d = x.max(0); return t, b, c, x.tanh().exp()", 2),
        (scripted("return x.neg(), y.exp()", "x, y"), "return (x.neg() + 1).exp()", 0),  # it would feed itself
        (FIELD, "return x.max(1)[1] * 2", 1),
        (FIELD, "_, i = x.max(1); return i * 2", 1),
        (FIELD, "return x.max(1).values * 2, x.max(1).indices * 2.0", 0),
        (SQUARE, "y = x + 1; return y * y + x * y", 1),
        (RESHAPE, "return x.reshape(2, 8).sum(0), x.reshape((2, 8)).sum(0), x.reshape(8, 2).sum(0)", 2),
    ],
)
def test_what_matches(pattern, body, count):
    assert fused(body, {"p": pattern}) == ["p"] * count


def test_earlier_patterns_go_first_and_run_on_every_backend():
    relu, body = scripted("return x.relu()"), "return (x.relu() @ x).relu()"
    assert fused(body, {"a": MATMUL_RELU, "b": relu}, ("interpreter", "python", "native")) == ["b", "a"]
    assert fused(body, {"b": relu, "a": MATMUL_RELU}) == ["b", "b"]


def test_a_check_sees_the_types_of_the_wildcards():
    graph = jit.infer_shapes(scripted("y = x.double(); return x * x, y * y").graph, ["Float(n)"])
    pattern = jit.Pattern(SQUARE, check=lambda x: x.dtype == np.float64)
    (node,) = [node for node in jit.fuse_by_pattern(graph, {"p": pattern}).nodes() if node.kind == "prim::Composite"]
    assert str(node.output.type) == "Double(n)"


def test_a_split_still_matches_once_shapes_are_inferred():
    graph = jit.infer_shapes(scripted("p = x.split(3, 1); return p[0] + p[1]").graph, ["Float(n, 7)"])
    fused = jit.fuse_by_pattern(graph, {"p": jit.Pattern(SPLIT_ADD, check=lambda x, size, dim: x.shape[1] == 7)})
    assert [node.kind for node in fused.nodes() if node.kind != "prim::Constant"] == ["prim::Composite"]


@opscript.op("fusing::split_add(Tensor x, int size, int dim, float scale=1.0) -> Tensor")
def split_add(x, size, dim, scale):
    return sum(np.split(x, [size], dim)) * scale


@opscript.op("fusing::nested(Tensor x) -> ((Tensor, Tensor), Tensor)")
def nested(x):
    return (x.max(0), x.argmax(0)), np.exp(np.tanh(x))


def test_an_operator_takes_the_place_of_a_match():
    patterns = {"a": jit.Pattern(SPLIT_ADD, operator=split_add), "b": jit.Pattern(NESTED, operator="fusing::nested")}
    body = "a, b = x.split(2, 1); return a + b, x.max(0), x.tanh().exp()"
    assert fused(body, patterns, ("interpreter", "python", "native")) == ["fusing::split_add", "fusing::nested"]
    with pytest.raises(VerifyError, match="fusing::nested.* cannot stand for the pattern 'p'"):
        fused("return x * x", {"p": jit.Pattern(SQUARE, operator=nested)})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return x.relu()", "never uses 'y'"),
        ("return x + y, x", "compute each"),
        ("return x + y if x else y", "straight"),
    ],
)
def test_a_bad_pattern_is_refused(body, words):
    with pytest.raises(ScriptError, match=words):
        fused("return x", {"p": scripted(body, "x, y")})
