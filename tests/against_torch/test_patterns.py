"""One pattern finds the same layers in a model, whichever way torch wrote it."""

import numpy as np
import pytest
import torch

import opscript
from opscript import Tensor, jit
from opscript.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore")


def conv_bn_relu(x, w, b: Tensor | None, stride: list[int], padding: list[int], mean, var, gamma, beta):
    return F.relu(F.batch_norm(F.conv2d(x, w, b, stride, padding), mean, var, gamma, beta))


def linear_relu(x, w, b):
    return F.relu(F.linear(x, w, b))


def pool(x, kernel: list[int], stride: list[int]):
    return F.max_pool2d(x, kernel, stride)


WRITERS = {
    "scripted.pt": lambda model, x, path: torch.jit.script(model).save(path),
    "traced.pt": lambda model, x, path: torch.jit.trace(model, x).save(path),
    "exported.pt2": lambda model, x, path: torch.export.save(torch.export.export(model, (x,)), path),
    "core.pt2": lambda model, x, path: torch.export.save(torch.export.export(model, (x,)).run_decompositions(), path),
    "model.onnx": lambda model, x, path: torch.onnx.export(model, (x,), path, dynamo=False, do_constant_folding=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_layers_match_in_every_format(name, tmp_path):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(2, 3, 8, 8)
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16, 5), nn.Dropout(), nn.ReLU()),
    )
    model(x)  # gives the batch norm statistics of its own
    WRITERS[name](model.eval(), x, path := str(tmp_path / name))
    graph = opscript.load(path).graph

    strided = jit.Pattern(conv_bn_relu, where=lambda x, w, b, stride, *_: stride == [2, 2] and w.any() and b is None)
    fused = jit.fuse_by_pattern(graph, {"conv": strided, "linear": linear_relu, "pool": pool})
    names = [node.attributes["name"] for node in fused.nodes() if node.kind == "prim::Composite"]
    assert names == ["conv", "pool", "linear"]

    kept = ["aten::conv2d", "aten::batch_norm", "aten::max_pool2d", "aten::linear"]
    lowered = jit.lower_to_contract(graph, ["Float(2, 3, 8, 8)"], keep=kept).graph
    assert [node.kind for node in lowered.nodes() if node.kind in kept] == kept

    for each in (fused, lowered, jit.replace_pattern(graph, conv_bn_relu, conv_bn_relu)):
        jit.verify(each)
        np.testing.assert_allclose(jit.from_graph(each, "python")(x.numpy()), model(x).detach(), atol=1e-5)
