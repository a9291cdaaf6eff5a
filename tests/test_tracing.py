"""`jit.trace` on our own Tensors. Sizes stay free, and whatever else Python learns is guarded."""

import copy
import io
import math
import pickle

import numpy as np
import pytest

import opscript as torch
from opscript import Tensor, nn
from opscript.nn import functional as F


def values(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def by_sizes(x):
    rows, columns = x.shape
    assert isinstance(rows, int)
    weights = torch.arange(1, columns + 1, dtype=x.dtype) / columns**0.5
    padded = F.pad(x[:, : math.ceil(columns / 2)], (0, columns // 2))
    return {"sum": (padded * weights).view(rows * columns).sum(), "rest": [x[1:].max(1).values, x.size(0) - 1]}


def in_place(x):
    y = x.new_zeros(x.shape[0] + 1, x.shape[1])
    y[1:] = x
    y[:, 0] += 2
    x.mul_(2)
    return y.unsqueeze_(0).to(torch.float64)


@pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
@pytest.mark.parametrize("function", [by_sizes, in_place, lambda x: 1 - x[x > 0] * x.min().item()])
def test_other_sizes_give_what_the_function_does(function, backend):
    example = values(3, 4)
    traced = torch.jit.trace(function, example, backend=backend)
    assert np.array_equal(example, values(3, 4))
    for each in (traced, reloaded(traced)):
        given, twin = values(5, 7), Tensor(values(5, 7))
        got, want = each(given), function(twin)
        if isinstance(want, dict):
            assert got["rest"][1] == 4 and np.array_equal(got["rest"][0], want["rest"][0])
            got, want = got["sum"], want["sum"]
        np.testing.assert_allclose(got, want.numpy(), rtol=1e-5, strict=True)
        assert np.array_equal(given, twin)


@pytest.mark.parametrize(
    "function, other",
    [
        (lambda x: x if x.sum() > 0 else -x, -np.ones((2, 3), np.float32)),
        (lambda x: x * float(x.max()), np.full((2, 3), 2, np.float32)),
        (lambda x: sum(x[row] for row in range(x.shape[0])), np.ones((3, 3), np.float32)),
        (lambda x: sum(x), np.ones((3, 3), np.float32)),
        (lambda x: x * len(x), np.ones((3, 3), np.float32)),
        (lambda x: x * math.sqrt(x.size(1)), np.ones((2, 4), np.float32)),
        (lambda x: x * {3: 1, 4: 2}[x.size(1)], np.ones((2, 4), np.float32)),
        (lambda x: x + 1 if x.dim() == 2 else x, np.ones(3, np.float32)),
        (lambda x: x + 1 if x.dtype == torch.float32 else x, np.ones((2, 3))),
    ],
)
def test_what_python_learnt_is_guarded(function, other):
    traced = torch.jit.trace(function, example := np.ones((2, 3), np.float32))
    for each in (traced, reloaded(traced)):
        assert np.array_equal(each(example), function(Tensor(example)))
        with pytest.raises(RuntimeError, match="leaves the traced path.*test_tracing.py"):
            each(other)


def test_numbers_among_the_arguments_stay_free_and_flags_do_not():
    def f(pair, scale, *, flip):
        return (pair[1] if flip else pair[0]) * scale

    traced = torch.jit.trace(f, ([values(2), values(3)], 2.0), example_kwarg_inputs={"flip": True})
    assert np.array_equal(traced([values(1), values(4)], 3.0, flip=True), values(4) * 3)
    with pytest.raises(RuntimeError, match="had True as an argument"):
        traced([values(1), values(4)], 3.0, flip=False)


TOTAL = torch.zeros(2)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda x: torch.from_numpy(np.sin(x.numpy())), "reads the contents"),
        (lambda x: x * x.tolist()[0], "reads the contents"),
        (lambda x: TOTAL[:].add_(x), "a write to a tensor"),
        (lambda x: object(), "returns a object"),
        (Remembers(), "assignment of 'calls'"),
    ],
)
def test_what_cannot_be_recorded_is_refused(function, words):
    with pytest.raises(torch.ScriptError, match=words):
        torch.jit.trace(function, values(2))
    assert not TOTAL.any()


@torch.script
def halve_until_small(x: Tensor) -> Tensor:
    while x.abs().max() > 1:
        x = x / 2
    return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 3), nn.BatchNorm1d(3), torch.script(nn.Linear(3, 2))

    def forward(self, x):
        steps = iter([self.first, self.norm, halve_until_small, self.last])
        while step := next(steps, None):
            x = step(x)
        return x


def test_a_traced_module_shares_its_state_and_its_mode():
    model = Model()
    twin, traced = copy.deepcopy(model), torch.jit.trace(model, values(2, 4))
    for mode, scale in ((True, 1), (False, 100), (True, 3)):
        for each in (model, twin):
            each.train(mode).first.weight.mul_(1.5)
        np.testing.assert_allclose(traced(values(5, 4) * scale), twin(values(5, 4) * scale), atol=1e-5)
    np.testing.assert_allclose(model.norm.running_var, twin.norm.running_var, rtol=1e-5)
    assert model.norm.num_batches_tracked == 2


def test_a_traced_module_nests_copies_freezes_and_saves():
    model, x = Model().eval(), values(5, 4)
    traced = torch.jit.trace(model, values(2, 4))
    outer = torch.script(nn.Sequential(traced, nn.Identity()))
    for each in (outer, reloaded(outer), copy.deepcopy(traced), torch.jit.freeze(traced), loaded := reloaded(traced)):
        np.testing.assert_allclose(each(x), model(x), atol=1e-5)
    assert np.array_equal(pickle.loads(pickle.dumps(traced))(x), traced(x))
    assert list(loaded.state_dict()) == list(model.state_dict())
    with pytest.raises(RuntimeError, match="traced in eval mode"):
        loaded.train()(x)
