"""Sizes that a file or `jit.prepare` declares to vary need one compilation."""

import io
import json

import numpy as np
import pytest
from model_files import exported, zipped
from onnx import parser

import opscript
from opscript import jit, nn
from opscript.jit.runtime.native.versions import Versions


@pytest.fixture
def compiled(monkeypatch):
    seen, keep = [], Versions._keep
    monkeypatch.setattr(Versions, "_keep", lambda *each: seen.append(each[0]._name) or keep(*each))
    return seen


def script(source):
    return opscript.CompilationUnit(source).f


def ones(*shape):
    return np.ones(shape, np.float32)


def test_an_onnx_files_open_sizes_vary_from_the_first_call(compiled):
    text = "g (float[n, ?, 3] x) => (float[n, ?, 3] y) { t = Tanh(x)  y = Add(t, x) }"
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')
    function = opscript.load(io.BytesIO(model.SerializeToString()))
    for x in ones(4, 4, 3), ones(2, 9, 3), ones(50, 3, 3):
        np.testing.assert_allclose(function(x), np.tanh(x) + x, rtol=1e-6)
    assert len(compiled) == 1


def test_an_exported_programs_dynamic_sizes_vary_from_the_first_call(compiled):
    members = exported(ones(1))
    dynamic = json.dumps([{"as_expr": {"expr_str": "Symbol('s0', positive=True, integer=True)"}}])
    members["models/model.json"] = members["models/model.json"].replace('[{"as_int": 1}]', dynamic, 1)
    module = opscript.load(io.BytesIO(zipped(members)))
    assert [module(ones(n)).sum() for n in (3, 9)] == [3, 9] and len(compiled) == 1


def test_prepare_compiles_one_version_for_all_sizes(compiled):
    f = script("def f(x, w, scale: float, n: int = 2): return (x @ w).softmax(1) * scale + n")
    assert jit.prepare(f, ["Float(n, 3)", "Float(3, m)", None]) is f and len(compiled) == 1
    jit.prepare(f, ["Float(n, 3)", "Float(3, m)", None])
    for n, m in (1, 1), (1, 5), (300, 2), (7, 40_000):
        np.testing.assert_allclose(f(ones(n, 3), ones(3, m), 2.0, 3), np.full((n, m), 2 / m + 3), rtol=1e-6)
    assert len(compiled) == 1
    assert f(ones(2, 4), ones(4, 1), 1.0).tolist() == [[3], [3]]


def test_prepare_runs_nothing(compiled, capsys):
    total = np.zeros(3, np.float32)

    @opscript.script
    def f(x: opscript.Tensor):
        y = x * 2 + 1
        print("called")
        return opscript.from_numpy(total).add_(y.sum(0))

    jit.prepare(f, ["Float(n, 3)"])
    count = len(compiled)
    assert count == 2 and not total.any() and not capsys.readouterr().out
    assert f(ones(2, 3)).tolist() == [6] * 3 and f(ones(5, 3)).tolist() == [21] * 3 and len(compiled) == count


def test_prepare_falls_back_on_the_typical_sizes(compiled):
    f = script("def f(x): return x.squeeze() * 2")
    jit.prepare(f, ["Float(n, m)"], {"n": 3})
    assert f(ones(4, 5)).shape == (4, 5) and len(compiled) == 1
    assert f(ones(1, 5)).shape == (5,)


def test_prepare_takes_plain_numpy_and_modules(compiled):
    @opscript.script
    def f(x, times):
        return np.sum(x * times, axis=0)

    module = opscript.script(nn.Sequential(nn.Linear(3, 4), nn.ReLU()).eval())
    frozen = jit.freeze(module)
    jit.prepare(f, ["Double(n, 2)", "int"])
    for each in module, frozen:
        jit.prepare(each, ["Float(batch, 3)"])
    assert len(compiled) == 3
    assert f(np.ones((5, 2)), 3).tolist() == [15, 15]
    np.testing.assert_allclose(module(ones(6, 3)), frozen(ones(6, 3)), rtol=1e-5)
    assert len(compiled) == 3


@pytest.mark.parametrize(
    ("types", "error", "message"),
    [
        (["Float(n, 3)", "Float(4, 5)"], opscript.VerifyError, "x @ w"),
        (["Float(n, 3)"], opscript.Error, "'w' of f cannot be compiled ahead"),
        (["Float(n, 3)"] * 3, opscript.Error, "there are 3 input types"),
        ("Float(n, 3)", TypeError, "a list"),
    ],
)
def test_prepare_says_what_is_wrong(types, error, message):
    with pytest.raises(error, match=message):
        jit.prepare(script("def f(x, w): return x @ w"), types)


def test_explain_tells_of_a_function_that_has_run_out_of_versions(monkeypatch):
    monkeypatch.setattr("opscript.jit.runtime.native.versions.MAX_VERSIONS", 2)
    f = script("def f(x): return x + 1")
    f(ones(2)), f(ones(2, 2))
    assert "it has had the 2 versions" in f.explain(ones(2, 2, 2))
