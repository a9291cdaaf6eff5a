"""Patterns match whatever the spelling, say why they do not, and keep what the graph computes."""

import numpy as np
import pytest
from test_fusion import MATMUL_RELU, X, fused, scripted

import opscript
from opscript import VerifyError, jit
from opscript.ir import Builder, Graph, Value
from opscript.jit.passes.fusion.literals import Literals
from opscript.jit.passes.fusion.spellings import spellings
from opscript.jit.passes.fusion.synonyms import SYNONYMS
from opscript.ops.core.registry import BUILTIN_NAMESPACES, get_overloads, names_in
from opscript.types import TENSOR, TensorType

F = "torch.nn.functional"
LINEAR_RELU = scripted(f"return {F}.relu({F}.linear(x, w))", "x, w")
ADD_RELU = scripted("return (x.exp() + y).relu()", "x, y")
IMAGE = "x.reshape(1, 1, 4, 4), x[:3, :3].reshape(1, 1, 3, 3)"
STATISTICS = "x[0, :1], x[1, :1].exp()"
CONV_NORM = scripted(f"return {F}.batch_norm({F}.conv2d(x, w, None, s), m, v)", "x, w, s: List[int], m, v")


def kinds(graph):
    return [node.kind for node in graph.nodes() if node.is_operator]


@pytest.mark.parametrize(
    ("pattern", "body", "count"),
    [
        (LINEAR_RELU, f"return {F}.linear(x, x).relu()", 1),
        (LINEAR_RELU, f"return {F}.linear(x, x).relu_()", 1),
        (LINEAR_RELU, f"return {F}.relu({F}.linear(x, x), inplace=True)", 1),
        (LINEAR_RELU, f"y = {F}.linear(x, x); y.relu_(); return y, y + 1", 1),
        (LINEAR_RELU, f"y = {F}.linear(x, x); v = y[0]; y.relu_(); return v", 0),
        (LINEAR_RELU, f"return {F}.dropout({F}.linear(x, x), 0.5, False).clone().relu()", 1),
        (LINEAR_RELU, f"return {F}.dropout({F}.linear(x, x), 1.0, True).relu()", 0),
        (LINEAR_RELU, f"y = {F}.linear(x, x); assert y.dim() == 2; return y.relu()", 1),
        (LINEAR_RELU, f"y = {F}.linear(x, x); assert x.dim() == 2; return y.relu()", 1),
        (LINEAR_RELU, f"y = {F}.linear(x, x); return y.relu() * y.dim()", 0),
        (scripted("return x.relu()"), "return x.relu_()", 0),
        (scripted("return x.relu()"), "return x[0].relu_(), x", 0),
        (scripted("return x.t().clone()"), "return x.t()", 0),
        (scripted("x.add_(1); return x * 2"), "y = x.exp(); y.add_(1); return y * 2, y", 0),
        (scripted("x.add_(1); return x * 2"), "y = x.exp(); y.add_(1); return y * 2", 1),
        (scripted(f"return {F}.relu(x, flag)", "x, flag: bool"), f"return {F}.relu(x + 1, False)", 1),
        (scripted(f"return {F}.leaky_relu(x)"), f"return {F}.leaky_relu(x, 0.009999999776482582)", 1),
        (scripted(f"return {F}.leaky_relu(x)"), f"return {F}.leaky_relu(x, 0.0100001)", 0),
        (ADD_RELU, "y = x.exp(); y += x; return y.relu_()", 1),
        (
            CONV_NORM,
            f"m, v = {STATISTICS}; s = [1, 1]; y = torch.convolution({IMAGE}, None, s, [0, 0], s, False, [0, 0], 1);"
            " return torch.native_batch_norm(y, None, None, m, v, False, 0.3, 1e-5)[0]",
            1,
        ),
        (CONV_NORM, f"m, v = {STATISTICS}; return {F}.batch_norm({F}.conv2d({IMAGE}), m, v, training=True)", 0),
    ],
)
def test_what_matches(pattern, body, count):
    assert fused(body, {"p": pattern}) == ["p"] * count


def test_a_composite_keeps_the_checks_that_it_takes_in():
    graph = jit.fuse_by_pattern(scripted("y = x @ x; assert y.dim() == 3; return y.relu()").graph, {"p": MATMUL_RELU})
    assert [node.kind for node in graph.nodes()] == ["prim::Composite"]
    with pytest.raises(AssertionError):
        jit.from_graph(graph, "python")(X)


def test_an_in_place_step_is_replaced_only_if_it_keeps_its_dtype():
    graph = scripted("z = x.exp(); z += y; return z.relu()", "x, y").graph
    replacement = scripted("return (y + x.exp()).clamp_min(0)", "x, y")

    def is_replaced(*types):
        return "aten::clamp_min" in kinds(jit.replace_pattern(jit.infer_shapes(graph, types), ADD_RELU, replacement))

    assert is_replaced("Float(n)", "Float(n)")
    assert not is_replaced("Float(n)", "Double(n)") and not is_replaced(None, None)


@pytest.mark.parametrize("body", ["return (w.t() @ x.t()).t().relu()", "if x.dim(): return (x @ w).relu(); return x"])
def test_a_function_takes_the_place_of_a_match(body):
    function = scripted("return (x @ x.t()).relu() + 1")
    graph = jit.replace_pattern(function.graph, MATMUL_RELU, scripted(body, "x, w"))
    jit.verify(graph)
    assert kinds(graph) != kinds(function.graph)
    np.testing.assert_allclose(jit.from_graph(graph, "python")(X), function(X), rtol=1e-5)
    with pytest.raises(VerifyError, match="cannot stand for"):
        jit.replace_pattern(function.graph, MATMUL_RELU, scripted("return x + 1"))


def test_where_reads_constants_and_otherwise_types():
    seen = []
    pattern = jit.Pattern(
        scripted("return x.sum(dims) * k", "x, dims: List[int], k: float"), where=lambda *given: seen.append(given)
    )
    graph = jit.infer_shapes(scripted("return x.sum([0, 1]) * 0.5").graph, ["Float(2, 3)"])
    assert [miss.reason for miss in jit.explain_pattern(graph, pattern)] == ["its 'where' said no"]
    ((x, dims, k),) = seen
    assert (x.shape, dims, k) == ((2, 3), [0, 1], 0.5)


@pytest.mark.parametrize(
    ("body", "line", "reason"),
    [
        ("y = x + x; return y.relu()", 3, "'self' of aten::relu comes from aten::add.Tensor, not from aten::matmul"),
        ("y = x @ x; return y.relu(), y", 3, "the result of aten::matmul is also used outside the match"),
        ("y = x @ x; x.zero_(); return y.relu()", 4, "aten::zero_, which has an effect, lies between its nodes"),
        ("return x @ x", None, "no node does the pattern's last step, aten::relu"),
    ],
)
def test_a_miss_is_explained(body, line, reason):
    (miss,) = jit.explain_pattern(scripted(body).graph, MATMUL_RELU)
    assert (miss.span and miss.span.line, miss.reason) == (line, reason)


def test_a_match_needs_no_explanation():
    assert jit.explain_pattern(scripted("return (x @ x).relu()").graph, MATMUL_RELU) == []


def test_the_contract_keeps_named_operators_whole():
    function = scripted(f"y = {F}.layer_norm(x, [4]); {F}.hardswish(y, inplace=True); return {F}.softmax(y, 1)")
    names = ["aten::layer_norm", "aten::hardswish", "aten::softmax"]
    graph = jit.lower_to_contract(function.graph, ["Float(n, 4)"], keep=[*names[:2], opscript.softmax]).graph
    jit.verify(graph)
    assert kinds(graph) == names
    np.testing.assert_allclose(jit.from_graph(graph, "python")(X), function(X), rtol=1e-5)
    with pytest.raises(AttributeError, match="layer_norm"):
        jit.lower_to_contract(function.graph, ["Float(n, 4)"], keep=["aten::layernorm"])


def test_a_write_through_a_kept_view_is_not_lost():
    function = scripted("y = x.clone(); y.t().add_(x); return y")
    with pytest.raises(VerifyError, match="cannot prove"):
        jit.lower_to_contract(function.graph, ["Float(4, 4)"], keep=["aten::t"])


@pytest.mark.parametrize("tensor", [TENSOR, TensorType(X.dtype, (2, 3, 4, 4))])
def test_every_operator_can_be_spelled_whatever_its_arguments(tensor):
    respelled = set()
    for name in (f"{namespace}::{name}" for namespace in BUILTIN_NAMESPACES for name in names_in(namespace)):
        for operator in get_overloads(name).operators:
            graph, schema = Graph(), operator.schema
            inputs = [
                Builder(graph).default(each)
                if each.has_default
                else Value(tensor if each.type == TENSOR else each.type)
                for each in schema.arguments
            ]
            node = graph.add(name, inputs, [each.type for each in schema.returns], overload=operator.overload_name)
            if len(spellings(node, Literals(graph))) > 1:
                respelled.add(operator.full_name)
    assert {"functional::relu", "onnx::Relu", "aten::relu_"} <= respelled
    assert all(get_overloads(name).operators for name in SYNONYMS)
