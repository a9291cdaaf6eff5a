"""Layers of torch.nn, exported to ONNX with a dynamic batch, and run at another batch size."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import opscript

pytestmark = pytest.mark.filterwarnings("ignore")


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(4, 6, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        return self.layers(x)[0]


class Encoder(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x)


class Indexing(nn.Module):
    def forward(self, x):
        y = x.clone()
        y[:, 1] = x[:, -1].flip(1)
        chosen = y.topk(2, dim=-1).indices
        return torch.cat([y.gather(2, chosen), y.masked_fill(y > 0, 2)[..., ::2], y.cumsum(1).roll(1, 2)], 2)


class Looping(nn.Module):
    def forward(self, x):
        rows = []
        total = torch.zeros_like(x[0])
        for i in range(x.size(0)):
            total = total + x[i] if bool(x[i].sum() > 0) else total * 0.5
            rows.append(total)
        return torch.stack(rows)


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.ReLU6()),
        *(nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, groups=8, padding=1), nn.Hardswish(), nn.GroupNorm(2, 8)),
        *(nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.PReLU(4), nn.AvgPool2d(3, 2, 1), nn.Upsample(scale_factor=2)),
        *(nn.PixelShuffle(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 3), nn.LogSoftmax(1)),
    )


def activations():
    return nn.Sequential(nn.GELU(), nn.LayerNorm(6), nn.SiLU(), nn.ELU(), nn.GLU(), nn.Softplus(), nn.Softmax(1))


MODELS = {
    "convolutions": (convolutions, (3, 8, 8), [9, 11, 17]),
    "activations": (activations, (5, 6), [9, 13, 20]),
    "bilinear": (lambda: nn.Upsample(size=(7, 5), mode="bilinear"), (2, 4, 4), [11, 18]),
    "lstm": (lambda: Recurrent(nn.LSTM), (5, 4), [9, 17]),
    "gru": (lambda: Recurrent(nn.GRU), (5, 4), [11]),
    "encoder": (lambda: Encoder(8, 2, 16, batch_first=True), (5, 8), [14, 20]),
    "indexing": (Indexing, (3, 4), [11, 17]),
    "looping": (lambda: torch.jit.script(Looping()), (4,), [13, 17]),
}


@pytest.mark.parametrize(("name", "opset"), [(name, opset) for name, entry in MODELS.items() for opset in entry[2]])
def test_exported_layers(name, opset):
    torch.manual_seed(0)
    make, shape, _ = MODELS[name]
    module, file, other = make().eval(), io.BytesIO(), torch.randn(3, *shape)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": opset, "dynamo": False}
    torch.onnx.export(module, (torch.randn(2, *shape),), file, **options)
    for backend in ("python", "native"):
        result = opscript.load(io.BytesIO(file.getvalue()), backend=backend)(x=other.numpy())
        np.testing.assert_allclose(result, module(other).detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)
