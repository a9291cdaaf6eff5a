"""Functions written against the real torch, however they reach its names."""

import typing
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, float64, linalg, nn
from torch.linalg import norm
from torch.nn.functional import gelu, logsigmoid, relu
from torch.nn.utils.rnn import pad_sequence

import opscript

X = torch.tensor([[3.0, -1.0, 7.5], [0.5, 9.0, -4.0]])
TABLE = {"a": torch.ones(3), "b": torch.arange(3.0)}
LAYERS = [torch.eye(3), torch.ones(3, 3)]
DTYPE, DEVICE, SHAPE = torch.float16, torch.device("cpu"), X.shape
WEIGHT = nn.Parameter(torch.ones(3))
ADD, ADD_TENSOR = torch.ops.aten.add, torch.ops.aten.add.Tensor


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class Scaler:
    def __init__(self):
        self.gain = torch.full([3], 2.0)

    def apply(self, x):
        return x * self.gain


AFFINE, SCALER = Affine(torch.ones(3)), Scaler()


def imported_functions(x):
    return gelu(x) + relu(x) + logsigmoid(x) + norm(x) + linalg.norm(x) + nn.functional.silu(x) + F.softmax(x, dim=0)


def qualified_names(x):
    return ADD(x, x) + ADD_TENSOR(x, x) + torch.ops.aten.mul.Tensor(x, x) + Tensor.sum(x) + torch.special.expit(x)


def global_data(x):
    for layer in LAYERS:
        x = x @ layer
    return x * TABLE["b"] * WEIGHT + AFFINE.weight + SCALER.apply(x) + torch.pi


def global_options(x):
    y = torch.ones(SHAPE, dtype=DTYPE, device=DEVICE).to(float64) + x.to(torch.device("cpu"))
    return y.contiguous(memory_format=torch.contiguous_format) * x.dtype.is_floating_point * len(str(x.dtype))


@torch.no_grad()
def decorated(x, bias: Tensor = TABLE["a"]):
    with torch.inference_mode():
        return x + bias


@torch.jit.ignore
def _in_python(x: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(x.numpy()))


with pytest.warns(DeprecationWarning):

    @torch.jit.script
    def _by_torch(x):
        return x + 1


def torch_jit_names(x):
    parts = torch.jit.annotate(typing.List[Tensor], [])  # noqa: UP006
    if torch.jit.isinstance(x, Tensor) and isinstance(x, torch.Tensor) and torch.is_tensor(x):
        parts.append(_in_python(_by_torch(decorated(x))))
    return torch.cat(parts).view([x.argmin() + 1, -1])


def asks_how_it_runs(x):
    if torch._C._get_tracing_state() or torch.onnx.is_in_onnx_export() or torch.compiler.is_compiling():
        return x
    with torch.profiler.record_function("padding"):
        padded = nn.utils.rnn.pad_sequence([x[0], x[1, :1]], batch_first=True) + pad_sequence([x[0]]).t()
    return padded * torch.is_autocast_enabled() + padded


@pytest.mark.parametrize(
    "f",
    [asks_how_it_runs, imported_functions, qualified_names, global_data, global_options, decorated, torch_jit_names],
)
def test_same_as_eager_torch(f):
    np.testing.assert_allclose(opscript.script(f)(X.numpy()), f(X).detach().numpy(), rtol=1e-5, strict=True)
