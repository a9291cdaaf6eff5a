"""`nn.Module` and its containers, and files of weights."""

import copy
import io
import pickle
import runpy
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import opscript as torch
from opscript import Tensor, nn
from opscript.nn.utils import rnn

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True)])
        self.heads = nn.ModuleDict({"tied": nn.Linear(3, 3, bias=False)})
        self.heads["tied"].weight = self.layers[0].weight
        self.gains = nn.ParameterList([torch.ones(3)])
        self.calls = nn.Buffer(torch.zeros(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        for layer in self.layers:
            x = layer(x) * 2 if isinstance(layer, nn.Linear) else layer(x)
        return (self.heads["tied"](x) * self.gains[0]).view(x.size(0), -1)


def test_what_is_assigned_becomes_state():
    model = Model()
    norm = [f"layers.1.{name}" for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")]
    assert list(model.state_dict()) == ["layers.0.weight", "layers.0.bias", *norm, "heads.tied.weight", "gains.0"]
    assert len(list(model.parameters())) == 5 and model.get_buffer("calls") is model.calls
    with pytest.raises(TypeError, match="must be a Parameter"):
        model.layers[0].bias = torch.zeros(3)
    with pytest.raises(AttributeError, match="did you mean 'layers'"):
        model.layer  # noqa: B018
    assert "(0): Linear(in_features=3, out_features=3)" in repr(model)


def test_a_call_gives_the_kind_that_it_took():
    model = Model().eval()
    for each in (model, torch.script(model), torch.jit.freeze(model)):
        assert type(each(X)) is np.ndarray and type(each(x=X)) is np.ndarray and type(each(Tensor(X))) is Tensor


@pytest.mark.parametrize("backend", ["python", "native"])
def test_a_scripted_model_follows_the_plain_one(backend):
    model = Model()
    twin, scripted = copy.deepcopy(model), torch.script(model, backend=backend)
    for mode in (True, False):
        np.testing.assert_allclose(scripted.train(mode)(X), twin.train(mode)(X), atol=1e-5)
        for each in (model, twin):
            each.layers[0].weight.data *= 0.5
    assert model.calls == 2 and model.layers[1].num_batches_tracked == 1
    for each in (reloaded(scripted), pickle.loads(pickle.dumps(scripted)), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(each(X), twin(X), atol=1e-5)
    np.testing.assert_allclose(scripted.double()(X.astype(float)), twin.double()(X.astype(float)), strict=True)


def test_to_converts_only_floats_and_keeps_parameters():
    model = Model()
    weight = model.layers[0].weight
    assert model.to("cpu", torch.float16).heads["tied"].weight is weight and weight.dtype == model.calls.dtype == "f2"
    assert model.to("cpu").layers[1].num_batches_tracked.dtype == torch.int64
    with pytest.raises(TypeError, match="floating-point"):
        model.to(torch.int32)


def test_hooks_run_in_order_eagerly_and_in_scripts():
    inner = nn.Identity()
    inner.register_forward_hook(lambda module, args, result: result + 1)
    inner.register_forward_hook(lambda module, args, result: result * 2, prepend=True)
    for each in (outer := nn.Sequential(inner), torch.script(outer)):
        with inner.register_forward_pre_hook(lambda module, args: -args[0]):
            np.testing.assert_allclose(each(X), -X * 2 + 1)
        np.testing.assert_allclose(each(X), X * 2 + 1)


def test_loading_state_says_all_that_is_wrong():
    model, state = nn.Sequential(nn.Linear(2, 3)), {"0.weight": np.ones((2, 3)), "0.extra": X, "1.bias": X}
    with pytest.raises(
        RuntimeError, match=r"(?s)size mismatch for 0.weight.*Missing.*0.bias.*Unexpected.*1.bias, 0.extra"
    ):
        model.load_state_dict(state)
    assert model.load_state_dict({"0.bias": np.ones(3)}, strict=False) == (["0.weight"], [])
    assert model[0].bias.dtype == torch.float32 and model[0].bias.tolist() == [1, 1, 1]
    model.load_state_dict({"0.bias": (bias := np.zeros(3))}, strict=False, assign=True)
    assert model[0].bias.numpy() is bias and isinstance(model[0].bias, nn.Parameter)


def test_containers_are_edited_like_lists():
    first, second, third = nn.ReLU(), nn.Tanh(), nn.GELU()
    layers = nn.Sequential(OrderedDict(a=first, b=second))
    assert layers.b is second and list(layers[1:]._modules) == ["b"]
    assert list(layers.insert(1, third)) == [first, third, second] and layers.pop(0) is first
    assert dict(layers.named_children()) == {"0": third, "1": second}
    with pytest.raises(IndexError):
        layers[2]


def test_a_lazy_layer_learns_from_an_input_or_from_state():
    def make():
        return nn.Sequential(nn.LazyConv1d(4, 2, groups=2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2))

    model, twin, x = make(), make(), np.ones((2, 6, 3), np.float32)
    weight = model[0].weight
    with pytest.raises(torch.ScriptError, match="no shape yet"):
        torch.script(model[3])
    want = model.eval()(x)
    assert type(model[0]) is nn.Conv1d and model[0].weight is weight and weight.shape == (4, 3, 2)
    twin.load_state_dict(model.state_dict())
    np.testing.assert_allclose(torch.script(twin.eval())(x), want, atol=1e-6)


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2, bidirectional=True)

    def forward(self, x: Tensor, lengths: list[int]):
        output, (hidden, _) = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(output)[0], hidden


def test_a_packed_sequence_runs_as_if_alone():
    model = Packs()
    want, (want_hidden, _) = model.lstm(X[:2])
    for each in (model, torch.script(model)):
        output, hidden = each(np.stack([X, -X], 1), [2, 5])
        np.testing.assert_allclose(output[:, 0], np.pad(want, [(0, 3), (0, 0)]), atol=1e-6)
        np.testing.assert_allclose(hidden[:, 0], want_hidden, atol=1e-6)


def test_a_checkpoint_keeps_its_structure_and_its_ties():
    model = Model().bfloat16()
    loaded = reloaded({"model": model.state_dict(), "history": [(1, 0.5, None)], "x": X.T, "none": torch.ones(0, 2)})
    assert loaded["history"] == [(1, 0.5, None)] and np.array_equal(loaded["x"], X.T) and loaded["none"].shape == (0, 2)
    state = loaded["model"]
    assert state._metadata["layers.1"] == {"version": 2} and state["layers.0.weight"].equal(model.layers[0].weight)
    assert np.shares_memory(state["layers.0.weight"], state["heads.tied.weight"])
    with pytest.raises(TypeError, match="not a Model"):
        reloaded({"model": model})
    with pytest.raises(TypeError, match="state_dict"):
        reloaded(model)


def test_the_resnet_example_runs_on_safetensors(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    block = runpy.run_path(Path(__file__).parents[1] / "examples/resnet18.py")["Block"]
    model, twin, x = block(2, 4).eval(), block(2, 4).eval(), np.ones((1, 2, 6, 6), np.float32)
    save_file({name: tensor.numpy() for name, tensor in model.state_dict().items()}, tmp_path / "weights")
    twin.load_state_dict(torch.load(tmp_path / "weights", map_location="cpu", weights_only=True))
    np.testing.assert_allclose(torch.jit.freeze(twin)(x), model(x), atol=1e-5)
