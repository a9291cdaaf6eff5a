import importlib
import subprocess
import sys

import pytest
import torch

import opscript

LISTING = """\
- func: bounds(Tensor self, int dim=-1, *, bool keepdim=False) -> (Tensor low, Tensor high)
  dispatch: {Meta: bounds_shape}
- func: shift.Scalar(Tensor self, Scalar from) -> Tensor
- func: shift.Tensor(Tensor self, Tensor other) -> Tensor
- func: fill_(Tensor(a!) self, int[2] values=3) -> Tensor(a!)
- func: make(int n, ScalarType? dtype=None) -> Tensor[]
- func: careless(Tensor x) -> (Tensor, Tensor)
"""
KERNELS = """\
import numpy as np
def bounds(x, dim, *, keepdim): return x.min(dim, keepdims=keepdim), x.max(dim, keepdims=keepdim)
def bounds_shape(x, dim, *, keepdim): return [x.sum(dim, keepdim=keepdim)] * 2
def shift(x, other): return x + other
def fill_(x, values): x[...] = sum(values); return x
def make(n, dtype): return [np.arange(n).astype(dtype or "int8")[::-1]]
def careless(x): return x + 1, x + 2, x + 3
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bindings")
    (folder / "ops.yaml").write_text(LISTING)
    (folder / "for_torch_kernels.py").write_text(KERNELS)
    opscript.generate(folder / "ops.yaml", "torch", folder, namespace="for_torch", kernels="for_torch_kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("for_torch")


def test_calls_go_through_torch_and_keep_their_field_names(demo):
    x = torch.arange(6.0).reshape(2, 3)
    assert demo.bounds(x, keepdim=True).high.tolist() == [[2], [5]] and type(torch.ops.for_torch.bounds(x)) is tuple
    assert demo.shift(x, from_=1)[0, 0] == 1 and demo.shift(x.bfloat16(), x.bfloat16()).dtype == torch.bfloat16
    assert demo.fill_(x) is x and x[0, 0] == 6
    assert torch.equal(demo.make(2, torch.float64)[0], torch.tensor([1.0, 0.0], dtype=torch.float64))
    assert demo.bounds(x.to("meta")).low.shape == (2,)
    torch.library.opcheck(torch.ops.for_torch.bounds.default, (x,), test_utils=("test_schema", "test_faketensor"))


def test_a_wrong_count_is_an_error_and_no_crash(demo):
    with pytest.raises(RuntimeError, match="for_torch::careless must return 2 values"):
        demo.careless(torch.ones(1))


@pytest.mark.parametrize(
    "argument",
    """int in | int from | int lambda | int class | int None | int assert | int yield | int Tensor | int try | int del
    | float x=inf | float x=-0.5 | str[] x=["a"] | int[]? x=[1] | int[2]? x=1 | str x="café" | str x="a\\n" | int x=0x10
    | SymFloat x | SymBool x | Dimname x | Scalar x=2j | (int, Tensor) x | (int a, int b) x | Dict(str, Tensor) x
    | Union(int, str) x | Float(2, n) x | ScalarType x=long | ScalarType x=float32 | ScalarType x=int8 | Device x="cpu"
    | MemoryFormat x=contiguous_format | MemoryFormat x=channels_last | Layout x=strided | bool[2] x=True
    | float[] x=[1.5] | Generator? x=None | Tensor?[] x | int[][] x | Any x | complex x | Tensor! x""".split("|"),  # noqa: SIM905
    ids=str.strip,
)
def test_the_torch_target_writes_only_what_torch_can_read(argument, tmp_path):
    (tmp_path / "ops.txt").write_text(schema := f"a::f({argument.strip()}) -> ()", "utf-8")
    try:
        opscript.generate(tmp_path / "ops.txt", "torch", tmp_path)
    except opscript.SchemaError as error:
        assert "the torch target cannot take" in str(error)
    else:
        torch._C.parse_schema(str(opscript.parse_schema(schema)))


def test_torch_tensors_are_taken_through_dlpack():
    x = torch.zeros(2)
    opscript.ops.aten.add_(x, 1)
    assert x.tolist() == [1, 1] and type(opscript.neg(x)) is torch.Tensor
    assert torch.from_dlpack(opscript.ones(2)).tolist() == [1, 1]


def test_a_type_checker_sees_fields_methods_and_misspellings(tmp_path):
    (tmp_path / "ops.txt").write_text("demo::bounds(Tensor x, int dim=-1) -> (Tensor low, Tensor high)")
    opscript.generate(tmp_path / "ops.txt", "python", tmp_path)
    lines = [
        "import demo, numpy, opscript, opscript.nn.functional as F",
        "x = opscript.zeros(2, 3, dtype=opscript.float32)",
        "a: opscript.Tensor = F.gelu(1 - x.view(3, 2)).max(dim=1).indices + demo.bounds(x).low.softmax(0)",
        "b: int = demo.bounds(numpy.ones(3)).high.nbytes + x.shape.numel()",
        "x.max(dim=1).index_",
        "demo.bounds(x).middle",
        "x.sofmax",
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    said = subprocess.run(
        [sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    assert [line.split(":")[1] for line in said.splitlines() if ": error" in line] == ["5", "6", "7"], said


def test_the_command_line_lists_missing_operators_and_imports_them(demo, tmp_path):
    def cli(*arguments):
        command = [sys.executable, "-m", "opscript", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.ops.for_torch.shift(x, 2)

    torch.jit.script(Model()).save(tmp_path / "model.pt")
    (tmp_path / "mine.py").write_text(
        "import opscript\nopscript.op('for_torch::shift(Tensor x, Scalar n) -> Tensor')(lambda x, n: x + n)"
    )
    assert cli("graph", "model.pt").stderr.endswith("\n  for_torch::shift\n")
    assert cli("run", "model.pt", "[1]", "--import", "mine.py").stdout == "result: int64[1] = [3]\n"
