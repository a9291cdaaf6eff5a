"""opscript as a backend of torch.compile."""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from opscript.interop.torch import dynamo


@pytest.fixture
def graphs(monkeypatch):
    """Those that opscript is given to run."""
    torch.compiler.reset()
    torch.manual_seed(0)
    made, from_graph = [], dynamo.from_graph
    monkeypatch.setattr(dynamo, "from_graph", lambda graph: made.append(graph) or from_graph(graph))
    return made


def compiled(function, **options):
    return torch.compile(function, backend=dynamo.backend, **options)


MODELS = {
    "perceptron": lambda: (nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)), (5, 6)),
    "convolutions": lambda: (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)),
        (2, 3, 8, 8),
    ),
    "transformer": lambda: (nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2), (5, 3, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_gives_torchs_results_gradients_and_buffers(graphs, name):
    model, shape = MODELS[name]()
    x, twin, outcomes = torch.randn(shape), copy.deepcopy(model), []
    for module, run in ((model, compiled(model)), (twin, twin)):
        torch.manual_seed(1)
        (y := run(x)).sin().sum().backward()
        outcomes.append((y, [each.grad for each in module.parameters()], module.state_dict()))
    assert_close(*outcomes, atol=1e-4, rtol=1e-4)
    assert len(graphs) >= 2


def test_sizes_may_vary_and_inputs_be_written(graphs):
    def step(x, total):
        first, second = (x.reshape(x.shape[0] * 2, -1) * x.shape[0]).chunk(2, dim=1)
        total += (first * second).sum()
        return first.softmax(0).max(1)

    run = compiled(step, dynamic=True)
    for rows in (3, 5, 8):
        x, totals = torch.randn(rows, 8), torch.zeros(2)
        assert_close(run(x, totals[0]), step(x, totals[1]))
        assert_close(*totals)
    assert len(graphs) == 1


def test_what_has_no_native_form_stays_in_torch(graphs):
    def spectrum(x):
        return torch.fft.rfft(x.sin() + 1).abs().log1p() * torch.tensor([1.0, 2.0, 3.0]), x.bfloat16() * 2

    assert_close(compiled(spectrum)(x := torch.randn(4)), spectrum(x))
    assert graphs and not any("fft" in str(graph) for graph in graphs)


def test_the_examples_in_the_manual_run(graphs, tmp_path):
    page = (Path(__file__).parents[2] / "docs/torch.md").read_text()
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)))
    runpy.run_path(str(tmp_path / "page.py"))
    assert graphs
