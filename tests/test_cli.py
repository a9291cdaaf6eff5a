import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from opscript.cli import main

SOURCE = """\
def best(x: Tensor, dim: int = 0):
    return (x * 2).max(dim)

def nested(xs: List[Tensor], word: str, scale: Optional[float] = None):
    return {"sum": xs[0] + xs[1], "rest": (word, scale)}

def fails(x):
    return x[10]
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    def cli(*arguments, status=0):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output and "\x1b" not in result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("functions.py").write_text(SOURCE)
    np.save("x.npy", np.array([[1, 5], [3, 2]], np.float32))
    before = set(sys.modules)
    yield cli
    for name in sys.modules.keys() - before:
        if name.partition(".")[0] in ("torch", "functions"):
            del sys.modules[name]


def test_help_has_examples_and_loads_no_numpy(cli):
    assert all("Examples:" in cli(command, "--help") for command in main.commands)
    said = subprocess.run([sys.executable, "-X", "importtime", "-m", "opscript", "-h"], capture_output=True, text=True)
    assert "Usage: opscript" in said.stdout and "numpy" not in said.stderr


def test_schema_explains_checks_and_looks_up(cli):
    assert cli("schema", "a::f(Tensor(a!) x, *, int[2] n=1) -> (Tensor(a!) out, int k)").splitlines()[1:] == [
        "arguments:",
        "  x    Tensor  written",
        "  n    int[]   default 1, keyword-only, one value stands for 2",
        "returns:",
        "  out  Tensor  shares memory with x",
        "  k    int",
        "The result is a named tuple: out, k.",
    ]
    Path("ops.txt").write_text("f() -> ()\nf.n(int n) -> ()\n")
    assert cli("schema", "ops.txt") == "ops.txt: 2 schemas of 1 operator\n"
    assert cli("schema", "aten::max.dim") == cli("schema", "torch.ops.aten.max.dim") == cli("schema", "max.dim")
    assert "::gelu(" in cli("schema", "torch.nn.functional.gelu") and "aten::add\n" in cli("schema", "aten::")


def test_gen_and_check(cli):
    Path("ops.txt").write_text("demo::f() -> ()\n")
    assert cli("gen", "ops.txt", "--target", "torch", "--check", status=1) == "demo.py is stale\n"
    assert cli("gen", "ops.txt", "--target", "torch") == "wrote demo.py\n"
    assert cli("gen", "ops.txt", "--target", "torch", "--check") == ""


def test_run_prints_and_saves_named_results(cli):
    want = "values: float32[2] = [10.,  6.]\nindices: int64[2] = [1, 0]\n"
    np.savez("inputs.npz", x=np.load("x.npy"), dim=1)
    for inputs in (["x.npy", "-1"], ["dim=1", "x=[[1.0, 5], [3, 2]]"], ["inputs.npz"]):
        assert cli("run", "functions.py:best", *inputs) == want
    cli("run", "functions.py:nested", "[x.npy, x.npy]", "12", "--out", "out.npz", "--backend", "python")
    with np.load("out.npz") as saved:
        assert list(saved) == ["sum", "rest.0"] and saved["sum"][0, 1] == 10 and saved["rest.0"] == "12"


def test_graph_formats(cli):
    assert "Float(m)" in cli("graph", "functions.py:fails", "-i", "Float(n, m)")
    assert cli("graph", "functions.py:best", "--format", "dot").startswith("digraph")
    assert "def best(" in cli("graph", "functions.py:best", "--format", "python")
    cli("graph", "functions.py:best", "-o", "best.ir")
    assert cli("run", "best.ir", "x.npy", "1") == cli("run", "functions.py:best", "x.npy", "1")


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graph_as_a_picture(cli):
    cli("graph", "functions.py:best", "-o", "best.svg")
    assert "aten::max" in "".join(ElementTree.parse("best.svg").getroot().itertext())


def test_gen_takes_several_targets(cli):
    Path("listing.txt").write_text("_C::f(Tensor x) -> Tensor")
    said = cli("gen", "listing.txt", "--target", "c", "--target", "python", "--target", "torch", "--library", "lib.so")
    assert said.split()[1::2] == ["_C.h", "_C_glue.c", "_C.py", "_C.pyi", "_C_torch.py"]


def test_convert(cli):
    cli("convert", "functions.py:best", "best.opscript")
    assert cli("run", "best.opscript", "x.npy") == cli("run", "functions.py:best", "x.npy")
    cli("convert", "functions.py:fails", "fails.mlir", "-i", "Float(20, n)")
    assert "@main" in Path("fails.mlir").read_text()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["schema", "f(Tensr x) -> ()"], 1, "did you mean 'Tensor'"),
        (["schema", "aten::sofmax"], 1, "did you mean 'softmax'"),
        (["schema", "ops.yaml"], 1, "there is no file ops.yaml"),
        (["gen", "ops.yaml"], 2, "does not exist"),
        (["graph", "model.pt"], 1, "model.pt: No such file"),
        (["graph", "x.npy"], 1, "error: x.npy"),
        (["graph", "functions.py"], 1, "3 functions: best, nested, fails"),
        (["graph", "functions.py:bset"], 1, "did you mean 'best'"),
        (["graph", "functions.py:best", "-o", "nowhere/best.dot"], 1, "nowhere: No such file"),
        (["graph", "functions.py:best", "-o", "best.png"], 2, "add --format"),
        (["graph", "functions.py:best", "-o", "functions.py"], 2, "would overwrite"),
        (["graph", "functions.py:best", "-i", "Flot(n, 3)"], 1, "did you mean 'Float'"),
        (["run", "functions.py:best"], 1, "missing a required argument: 'x'"),
        (["run", "functions.py:best", "x.npy", "dims=1"], 1, "did you mean 'dim'"),
        (["run", "functions.py:best", "x.csv"], 1, "neither a .npy or .npz file nor a Python literal"),
        (["run", "functions.py:best", "x.npy", "-o", "out.npy"], 1, "there are 2 results"),
        (["run", "functions.py:best", "x.npy", "--bakend"], 2, "--bakend"),
        (["run", "functions.py:fails", "x.npy"], 1, "functions.py:8: error: IndexError"),
        (["convert", "functions.py:best", "best.onnx"], 2, "not .onnx"),
    ],
)
def test_mistakes(cli, arguments, status, message):
    assert message in cli(*arguments, status=status)
