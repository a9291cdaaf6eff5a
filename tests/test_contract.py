"""The backend contract: lowered graphs keep their results, and what cannot be proved is refused at its line."""

import itertools

import numpy as np
import pytest
from programs import Programs

import opscript
from opscript import VerifyError, jit
from opscript.ir import Exit

SEEDS = 16
X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


def scripted(body, parameters="x"):
    source = f"def f({parameters}):\n" + "".join(f"    {line}\n" for line in body.split("; "))
    return opscript.CompilationUnit(source, backend="python").f


def lowered(function, *types):
    """The function, run through the contract."""
    before, contract = str(function.graph), jit.lower_to_contract(function.graph, types)
    graph = contract.graph
    jit.verify(graph)
    assert str(function.graph) == before
    assert not any(node.kind.startswith("aten") and node.kind.endswith("_") for node in graph.nodes())
    assert not any("Tuple" in node.kind or "Call" in node.kind for node in graph.nodes())
    exits = [block.exit for block in graph.walk()]
    assert exits.count(Exit.RETURN) == 1 and Exit.RAISE not in exits and Exit.UNREACHABLE not in exits
    assert exits.count(Exit.BREAK) <= sum(node.kind == "prim::Loop" for node in graph.nodes())
    run = jit.from_graph(graph, backend="python")
    return lambda *arguments: contract.unflatten(run(*contract.flatten(*arguments)))


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif want is not None:
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("type_", ["Float(4, 6)", "Float(n, 6)"])
@pytest.mark.parametrize(
    "body",
    [
        "return (x.tanh(),), (), None, [x.max(1), x.min(1)], x.size(0)",
        "if x.sum() > 0: return x, (1,); else: return -x, (2,)",
        "y = x.clone(); y[:, :5].mul_(2); a, b = y.split(4, 1); a += 1; return b, y",
        "y = x * 1; v = y.t()[1:, 0]; z = v + 0; y += 1; v.neg_(); return y, v, z",
        "y = x * 1; y.view(-1)[::5] = 0; y.unsqueeze(0).permute(2, 0, 1)[2] = 1; y.diagonal().zero_(); return y",
        "y = x * 1; y.reshape(-1, 2)[:, 0] = 7; y[x > 1] = 3; y[[0, 1], [2, 3]] += 1; return y",
        "y = x.long(); y[0] = x[1] * 3; y[1:] = y[:-1].clone(); return y",
        "y = x * 1; v = y[0]; if x.sum() > 0: y += 1; y *= 2; return v",
        "y = torch.zeros_like(x); s = x[0]; for t in range(x.size(0)):;   s = s * 0.5 + x[t];   y[t] = s; return y",
        "y = x * 1; v = y[1]; for _ in range(3): y += v.sum(); return v",
        "h = x; for _ in range(3):;   new = h * 2;   new += 1;   new += h;   h = new; return h",
        "y = x.abs(); while y.sum() > 1:;   y[0] /= 4;   if y[0, 0] < 0.001: break;   y /= 2; return y",
        "for row in x:;   if row.sum() > 0: return row; return x[0] * 0",
        "def g(y, k: int):;   if y.sum() > k: return y, k;   return -y, 0; return g(x, 1), g(x, -9)",
        "parts = [x[:, i] * i for i in range(3)]; parts[1] += 1; return torch.stack(parts)",
        "assert x.size(0) > 1, 'too short'; return torch.softmax(x, 1)",
    ],
)
def test_a_lowered_graph_gives_the_same(body, type_):
    function = scripted(body)
    run = lowered(function, type_)
    for x in (X, -X):
        assert_same(run(x), function(x))


def test_inputs_are_flattened():
    function = scripted(
        "return p[1][0] * p[0] + xs[1], m", "p: Tuple[int, Tuple[Tensor]], xs: List[Tensor], m: Optional[int]"
    )
    run = lowered(function, "(int, (Float(n, 6)))", "(Float(6), Float(6))", "None")
    assert_same(run((2, (X,)), [X[0], X[1]], None), function((2, (X,)), [X[0], X[1]], None))


def test_a_raise_becomes_a_check():
    run = lowered(scripted("if x.sum() > 0: raise ValueError('positive'); return x"), "Float(n)")
    assert run(np.float32([-1])) == -1
    with pytest.raises(ValueError, match="positive"):
        run(np.float32([1]))


class Writes(Programs):
    start = ["c = 1", "y = x * 1", "z = x + 1", "v = y[1:].t()"]
    result = "a, c, y, z, v"

    def step(self):
        writes = [
            "y += 1",
            "v *= 0.5",
            f"y[{self.name()} % 4] = z[0]",
            "z[:, 0] += v[0].sum()",
            "z = z - y",
            "z[1:] -= 1",
        ]
        return self.rng.choice([super().step(), self.rng.choice(writes)])


@pytest.mark.parametrize("family", [Programs, Writes])
def test_random_programs(family):
    refused = 0
    for seed in range(SEEDS):
        source = family(seed).source("x, a: int, b: int")
        function = opscript.CompilationUnit(source, backend="python").f
        try:
            run = lowered(function, "Float(4, 6)", None, None)
        except VerifyError as error:
            assert "cannot prove whether the write" in str(error), source
            refused += 1
            continue
        for a, b in itertools.product(range(3), repeat=2):
            assert_same(run(X, a, b), function(X, a, b))
    assert refused <= SEEDS // 2 * (family is Writes)  # it may refuse, but it is never wrong


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        ("y = x[0]; y += 1; return y", 3, "writes to parameter 'x'"),
        ("y = x * 1 if x.sum() > 0 else x; y += 1; return y", 3, "may write to parameter 'x'"),
        ("y = x * 1; z = y.t().reshape(-1); z += 1; return y", 5, "the write on line 4 changes 'y'"),
        ("y, z = x * 1, x * 2; w = y if x.sum() > 0 else z; y += 1; return w", 5, "changes 'w'"),
        ("p = x * 1; q = x * 2; for _ in range(3):;   p += 1;   s = q.sum();   q = p; return q", 6, "changes 'q'"),
        ("y = x[0] * 1; y.expand(2, 6).fill_(0); return y", 3, "aten::expand"),
        ("y = x; if x.sum() > 0: y = x[0]; return y * 2", 3, "rank of 'y'"),
        ("if x.sum() > 0: return x; return x, x", 3, "another structure"),
        ("y = x * 2; print(y); return y", 3, "effect"),
        ("ys = [row * 2 for row in x]; return torch.stack(ys)", 2, "container"),
        ("try: return x[9]; except IndexError: return x[0]", 2, "'try'"),
        ("return x, (x, 'text')", 2, r"'result\[1\]\[1\]', a str"),
    ],
)
def test_what_is_refused(body, line, words):
    with pytest.raises(VerifyError, match=words) as caught:
        jit.lower_to_contract(scripted(body).graph, ["Float(n, 6)"])
    assert caught.value.span.line == line


@pytest.mark.parametrize(
    ("annotation", "given", "words"),
    [
        ("Tensor", "Float(...)", "(?s)parameter 'p'.*dtype and rank"),
        ("Tuple[int, Dict[str, int]]", None, r"parameter 'p\[1\]'.*Dict"),
        ("List[Tensor]", None, "one type for each item"),
        ("Optional[Tensor]", None, "one of its alternatives"),
    ],
)
def test_the_signature_is_checked_first(annotation, given, words):
    with pytest.raises(VerifyError, match=words):
        jit.lower_to_contract(scripted("print(1)", f"p: {annotation}").graph, [given])


def test_mlir_text():
    text = jit.to_mlir(scripted("return x.tanh(), x.size(0)").graph, ["Float(n, 6)"])
    assert "func.func @main(%0: !torch.vtensor<[?,6],f32>) -> (!torch.vtensor<[?,6],f32>, !torch.int)" in text
    assert "torch.aten.tanh %0 : !torch.vtensor<[?,6],f32> -> !torch.vtensor<[?,6],f32>" in text
