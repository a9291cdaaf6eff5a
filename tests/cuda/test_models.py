"""Modules and model files on a GPU."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from on_gpu import down, up

import opscript
from opscript import nn
from opscript.cli import main

X = np.linspace(-1, 1, 2 * 3 * 6 * 6, dtype="float32").reshape(2, 3, 6, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))
        self.register_buffer("calls", opscript.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return self.body(x) + opscript.arange(5, device=x.device)


def assert_close(got, want):
    np.testing.assert_allclose(down(got), want, 1e-4, 1e-5)


@pytest.fixture
def net():
    opscript.manual_seed(0)
    return Net().eval()


@pytest.fixture
def file(net, tmp_path):
    opscript.save(opscript.script(net), tmp_path / "net.opscript")
    return tmp_path / "net.opscript"


def test_a_module_runs_eagerly_and_scripted(net):
    want = np.asarray(net(opscript.from_numpy(X)))
    assert net.cuda() is net and all(each.is_cuda for each in net.state_dict().values())
    assert_close(net(up(X)), want)
    assert_close(opscript.script(net)(up(X)), want)


def test_a_scripted_module_moves_after_it_has_run(net):
    want = (scripted := opscript.script(net))(X)
    with pytest.raises(RuntimeError, match=r"cuda.* cpu"):
        scripted(up(X))
    assert_close(scripted.to("cuda")(up(X)), want)
    np.testing.assert_allclose(scripted.cpu()(X), want)
    assert scripted.calls.item() == 4


def test_a_loaded_model_keeps_its_state_there(file):
    want, model = opscript.load(file)(X), opscript.load(file, map_location="cuda")
    assert_close(model(up(X)), want)
    state = model.state_dict()
    assert state["calls"].is_cuda and state["calls"].item() == 1
    model.load_state_dict(state | {"body.4.bias": state["body.4.bias"] + 1})
    assert_close(model(up(X)), want + 1)
    assert_close(copy.deepcopy(model)(up(X)), want + 1)
    opscript.save(model, saved := io.BytesIO())
    np.testing.assert_allclose(opscript.load(io.BytesIO(saved.getvalue()))(X), want + 1, 1e-4, 1e-5)


def test_the_command_line_runs_on_a_device(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    np.save("x.npy", X)
    Path("f.ir").write_text(str(opscript.CompilationUnit("def f(x): return x.is_cuda, x + 1").f.graph))

    def run(*arguments):
        return CliRunner().invoke(main, ["run", *arguments], catch_exceptions=False).output

    run(file.name, "x.npy", "--device", "cuda", "--out", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), opscript.load(file)(X), 1e-4, 1e-5)
    assert run("f.ir", "[1.0]", "--device", "cuda") == "0 = True\n1: float32[1] = [2.]\n"
    assert "no device 'tpu'" in run("f.ir", "[1.0]", "--device", "tpu")
