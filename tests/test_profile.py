import numpy as np
import pytest
from click.testing import CliRunner

import opscript
from opscript.cli import main

SOURCE = """\
def f(x, w):
    y = (x @ w).relu()
    values = torch.linalg.svdvals(y)
    return values.sum()
"""
X = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


def test_a_profile_has_native_lines_and_python_lines():
    profile = opscript.CompilationUnit(SOURCE).f.profile(X, X)
    texts = [row.text for row in profile.lines]
    assert {"y = (x @ w).relu()", "values = torch.linalg.svdvals(y)"} <= set(texts)
    assert any("product 64x64 over 64" in row.text and row.place.endswith(":2") for row in profile.kernels)
    assert sum(row.seconds for row in profile.lines) == pytest.approx(profile.seconds)
    assert "by kernel:" in str(profile)


def test_only_native_code_has_a_profile():
    with pytest.raises(ValueError, match="the backend is 'python'"):
        opscript.jit.from_graph(opscript.CompilationUnit(SOURCE).f.graph, "python").profile(X, X)


def test_run_prints_a_profile(tmp_path):
    (tmp_path / "code.py").write_text(SOURCE)
    np.save(x := tmp_path / "x.npy", X)
    result = CliRunner().invoke(main, ["run", f"{tmp_path / 'code.py'}:f", str(x), str(x), "--profile"])
    assert "code.py:3" in result.output
