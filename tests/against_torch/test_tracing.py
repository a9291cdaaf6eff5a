"""`jit.trace` on torch's tensors and modules."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import opscript

GLOBAL = torch.ones(())


def reloaded(model):
    opscript.save(model, file := io.BytesIO())
    return opscript.load(io.BytesIO(file.getvalue()))


@opscript.script
def folded(x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    return x.view(sizes) if x.sum() > 0 else -x.view(sizes)


def written(x):
    total = torch.from_numpy(np.zeros(1, np.float32))
    total += x.sum()
    y = x.clone()
    y[0, ::2] = 0
    y[y < 0] *= x.size(0)
    y.unsqueeze_(0)
    return y + total


def converted(x):
    same = x.float()
    return same.dtype == torch.float32 and (same, x)


FUNCTIONS = [
    written,
    converted,
    lambda x: (2 - x) / x.shape[1] ** 0.5 + 2 ** x[..., None, : x.size(-1)].squeeze(1) - x.shape[1:].numel() * GLOBAL,
    lambda x: torch.arange(x.size(0), device=x.device)[:, None] * torch.ones_like(x) @ x.T,
    lambda x: F.interpolate(x[None], size=x.shape[1] * 2, mode="linear").max(-1).indices,
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 1)[~(x > 0)].sum().item() + torch.tensor([x.size(0), 1]),
    lambda x: F.pad(x, (0, math.ceil(x.size(1) / 4) * 4 - x.size(1))).reshape(x.shape[:1] + (-1, 4)),
    lambda x: torch.einsum("ij,kj->ik", x, x).softmax(-1) + torch.linalg.norm(x) + torch.ops.aten.amax.default(x),
    lambda x: F.max_pool1d(x, 2, return_indices=True),
    lambda x: folded(x, [-1, x.size(0)]),
    lambda x: x * torch.sym_max(x.size(0), 4) * x[0, :2].tolist()[1],
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_other_sizes_give_what_the_function_does(function):
    torch.manual_seed(0)
    traced = opscript.jit.trace(function, torch.rand(3, 4))
    for x in (torch.randn(5, 7), -torch.rand(2, 6), torch.randn(1, 2)):
        assert_close(traced(x), function(x))
    assert_close(reloaded(traced)(x), function(x))


def test_a_conversion_that_did_nothing_is_kept_apart():
    same, given = opscript.jit.trace(converted, torch.ones(2))(torch.ones(2, dtype=torch.int64))
    assert (same.dtype, given.dtype) == (torch.float32, torch.int64)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * int(x[0]),
        lambda x: x * len(x),
        lambda x: sum(x),
        lambda x: x + 1 if torch.equal(x, torch.ones_like(x)) else x,
        lambda x: x * np.sqrt(x.size(0)),
        lambda x: x * [1, 2, 3, 4][x.size(0)],
        lambda x: x * sum(x.tolist()),
        lambda x: x + 1 if x.shape == (2,) else x,
    ],
)
def test_what_python_learnt_is_guarded(function):
    traced = opscript.jit.trace(function, torch.ones(2))
    assert_close(traced(torch.ones(2)), function(torch.ones(2)))
    with pytest.raises(RuntimeError, match="leaves the traced path"):
        traced(-torch.ones(3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_recorded_is_refused():
    by_torch = torch.jit.CompilationUnit("def f(x):\n  return x + 1\n").f
    functions = {"NumPy": lambda x: torch.from_numpy(x.numpy() + 1), r"from C\+\+": lambda x: by_torch(x) * x}
    functions |= {"autocast": torch.autocast("cpu")(lambda x: x @ x), "vmap": torch.vmap(torch.sin)}
    functions |= {"came from": lambda x: nn.Parameter(x * 2, False) + 1, "of a size": lambda x: torch.Tensor(x.size(0))}
    for words, function in functions.items():
        with pytest.raises(opscript.ScriptError, match=words):
            opscript.jit.trace(function, torch.ones(2))
    assert not torch.compiler.is_compiling() and torch.is_grad_enabled()
    assert not torch._C._are_functorch_transforms_active()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_module_shares_its_state_and_its_mode():
    layers = nn.utils.weight_norm(nn.Linear(4, 6)), nn.BatchNorm1d(6), nn.TransformerEncoderLayer(6, 2, 8, 0.0)
    model = nn.Sequential(*layers, opscript.script(nn.Linear(6, 2)))
    with torch.no_grad():
        model(torch.randn(3, 4))  # after which its weight can be copied
        twin, traced = copy.deepcopy(model), opscript.jit.trace(model, torch.randn(3, 4))
        for mode in (True, False):
            x = torch.randn(5, 4)
            for each in (model, twin):
                each.train(mode)[0].weight_g.mul_(2)
            assert_close(traced(x), twin(x))
        assert_close(model.state_dict(), twin.state_dict())
        assert_close(reloaded(traced)(x), twin(x))
