"""Scripted and frozen torch modules, held against the modules themselves."""

import copy
import io
import pickle
from typing import Final

import pytest
import torch
import torch.nn.functional as F
from saved_by_torch import arrays, assert_same, load, saved
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize, prune, rnn
from torch.testing import assert_close

import opscript

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def script(target):
    return opscript.script(target, backend="python")


def reloaded(scripted):
    scripted.save(file := io.BytesIO())
    return load(file.getvalue(), "python")


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.LayerNorm(3))
        self.steps = nn.ModuleList([nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3, bias=False)])
        self.heads = nn.ModuleDict({"a": nn.Linear(3, 1), "b": nn.Linear(3, 2)})
        self.gains = nn.ParameterList([torch.randn(3), torch.randn(3)])
        self.shifts = nn.ParameterDict({"low": torch.randn(3)})
        self.extra0, self.extra1, self.absent = nn.GELU(), nn.Linear(3, 3), None
        self.sizes, self.activation = [1, 2], F.silu

    def forward(self, x, which: int = 2, head: str = "b"):
        x, seen = self.body[:2](x) + self.body[-1](x), []
        for index, step in enumerate(self.steps):
            seen.append(step(x) * index)
        for step, earlier in zip(reversed(self.steps), seen):
            x = x + step(earlier)
        for index in range(0, len(self.steps), 2):
            x = x @ self.steps[index].weight + getattr(self, f"extra{index // 2}")(x)
        for gain in self.gains:
            x = self.activation(x * gain) + self.shifts["low"] + self.gains[which - 1]
        if self.absent is not None or hasattr(self, "nothing") or "c" in self.heads:
            x = self.absent(x)
        x = self.steps[which](x).to(next(self.parameters()).dtype)
        named = {name: each(x) for name, each in self.heads.items() if isinstance(each, nn.Linear)}
        return named, self.heads[head](x), x.split(self.sizes, 1)[1], sum(p.sum() for p in self.body.parameters())


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.factor

    @property
    def factor(self):
        return self.out_features - 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("mean", torch.zeros(3), persistent=False)
        self.calls, self.last, self.history = 0, None, []

    def forward(self, x):
        self.calls += 1
        self.total += x.sum(0)
        self.mean = self.total / self.calls
        if not hasattr(self, "first"):
            self.first = x * 1
        if self.last is not None:
            x = x + self.last
        self.last = self.norm(x)
        self.history.append(float(x.max()))
        return self.last + self.mean + self.first * len(self.history)

    @torch.jit.export
    def reset(self):
        self.last = None

    @opscript.jit.export
    def count(self) -> int:
        return self.calls


class Packed(nn.GRU):
    def forward(self, x):
        packed = rnn.pack_padded_sequence(x.view(2, 2, 3), torch.tensor([1, 2]), enforce_sorted=False)
        return rnn.pad_packed_sequence(super().forward(packed)[0])[0]


def scale_input(module, inputs):
    return inputs[0] * module.out_features


def hooked():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    model[0].register_forward_pre_hook(scale_input)
    model[0].register_forward_hook(lambda module, inputs, output: output + inputs[0])
    model[1].register_forward_pre_hook(lambda module, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True)
    model[1].register_forward_hook(lambda module, inputs, output: None)
    model.register_forward_hook(lambda module, inputs, output: -output)
    return model


def tied():
    model = nn.Sequential(first := nn.Linear(3, 3), nn.Linear(3, 3), first)
    model[1].weight = first.weight
    return model


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def inside(change, *arguments, **keywords):
    def make():
        change(layer := nn.Linear(3, 3), *arguments, **keywords)
        return nn.Sequential(layer)

    return make


MODELS = {
    "containers": Containers,
    "inheritance": lambda: Doubled(3, 3),
    "state": Stateful,
    "hooks": hooked,
    "tied": tied,
    "lstm": lambda: nn.LSTM(3, 2, num_layers=2, bidirectional=True),
    "packed": lambda: Packed(3, 2),
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(3, 1, 4, dropout=0.0), 2),
    "parametrisation": inside(parametrize.register_parametrization, "weight", Symmetric()),
    "weight_norm": inside(parametrizations.weight_norm),
    "spectral_norm": inside(parametrizations.spectral_norm),
    "orthogonal": inside(parametrizations.orthogonal),
    "old_weight_norm": inside(nn.utils.weight_norm),
    "old_spectral_norm": inside(nn.utils.spectral_norm),
    "pruned": inside(prune.l1_unstructured, "weight", 0.5),
}


def twins(make):
    """Built twice, since a module that recomputes a weight cannot always be copied."""
    for _ in range(2):
        torch.manual_seed(0)
        yield make()


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_module_does_what_its_twin_does_live_frozen_and_saved(make):
    module, twin = twins(make)
    scripted = script(module)
    for mode in (True, False, True, False):
        assert_close(scripted.train(mode)(X), twin.train(mode)(X))
    assert_close(module.state_dict(), twin.state_dict())
    frozen, loaded, expected = opscript.jit.freeze(scripted), reloaded(scripted), twin(X)
    assert list(loaded.state_dict()) == list(twin.state_dict())
    assert_same(reloaded(frozen)(arrays(X)), expected)
    assert_close(frozen(X), expected)
    assert_same(loaded(arrays(X)), expected)
    assert_same(loaded.train()(arrays(X)), twin.train()(X))


def test_a_child_may_be_chosen_at_run_time():
    scripted = script(module := Containers())
    assert_close(scripted(X, 1, "a"), module(X, 1, "a"))
    with pytest.raises(KeyError):
        scripted(X, head="c")
    with pytest.raises(IndexError):
        scripted(X, 3)


def test_what_a_method_assigns_reaches_the_original_and_the_other_methods():
    scripted = script(module := Stateful())
    scripted(X), scripted(X)
    assert scripted.count() == module.calls == len(module.history) == 2 and type(module.last) is Tensor
    loaded = reloaded(scripted)
    scripted.reset(), loaded(arrays(X)), loaded.reset()
    assert module.last is None and loaded.last is None and loaded.count() == 3


class Settings(nn.Module):
    __constants__ = ["power"]
    floor: Final[float]

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3)])
        self.scale, self.power, self.floor, self.dim, self.mode, self.order = 2.0, 2.0, 0.1, 0, "sum", [0, 1]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = (x.permute(self.order) * self.scale).abs().clamp(self.floor) ** self.power
        return x.sum(self.dim) if self.mode == "sum" else x.mean(self.dim)


def test_every_change_to_the_original_is_seen():
    scripted = script(module := Settings())
    changes = [
        lambda: module.layers[0].weight.data.mul_(2),
        lambda: setattr(module.layers[0], "weight", nn.Parameter(torch.ones(3, 3))),
        lambda: setattr(module.layers[0], "bias", None),
        lambda: setattr(module, "scale", 3.0),
        lambda: setattr(scripted, "scale", 4.0),
        lambda: setattr(module, "scale", torch.tensor(5.0)),
        lambda: setattr(module, "dim", 1),
        lambda: setattr(module, "mode", "mean"),
        lambda: module.order.reverse(),
        lambda: module.layers.append(nn.Tanh()),
        lambda: module.layers.__setitem__(1, nn.Sigmoid()),
        lambda: module.layers[0].register_forward_hook(lambda module, inputs, output: output * 2),
        lambda: prune.l1_unstructured(module.layers[0], "weight", 0.5),
        lambda: module.layers.pop(0),
    ]
    for change in changes:
        scripted(X), change()
        assert_close(scripted(X), module(X))


def test_settings_that_keep_changing_are_not_scripted_again():
    scripted = script(module := Settings())
    graphs = []
    for step in range(3):
        module.scale = step + 0.5
        module.order.reverse()
        assert_close(scripted(X), module(X))
        graphs.append(scripted.graph)
    assert graphs[0] is graphs[2]


def test_a_saved_module_keeps_its_settings_and_runs_its_children():
    loaded = reloaded(script(module := Settings()))
    loaded.scale = module.scale = 7.0
    assert_same(loaded(arrays(X)), module(X))
    assert_same(getattr(loaded.layers, "0")(arrays(X)), module.layers[0](X))
    for name in ("power", "floor", "dim"):
        assert getattr(loaded, name) == getattr(module, name)
        with pytest.raises(AttributeError):
            setattr(loaded, name, 1.0)


def test_a_hook_that_keeps_what_it_sees_gets_torchs_tensors():
    module, features = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), {}
    module[0].register_forward_hook(lambda layer, inputs, output: features.update(first=output.detach()))
    result = (scripted := script(module))(X)
    assert_close(features.pop("first").relu(), result)
    with pytest.raises(opscript.FormatError, match="Python"):
        reloaded(scripted)


class Marked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return self.while_training(x) if self.training else self.in_python(x) + 1

    @torch.jit.ignore
    def in_python(self, x: Tensor) -> Tensor:
        return eval("self.layer(x)")

    @torch.jit.unused
    def while_training(self, x):
        yield x


def test_ignored_methods_run_in_python_and_unused_ones_raise():
    scripted = script(module := Marked())
    with pytest.raises(RuntimeError, match="unused"):
        scripted(X)
    assert_close(scripted.eval()(X), module(X))


def test_a_function_may_hold_a_module():
    layer = nn.Linear(3, 3)
    inner = script(lambda x: layer(x).relu())
    outer = script(lambda x: inner(x) + layer.bias)
    method = script(layer.forward)
    for _ in range(2):
        layer.bias = nn.Parameter(torch.randn(3))
        assert_close(outer(X), layer(X).relu() + layer.bias)
        assert_close(method(X), layer(X))
    for each in (reloaded(outer), pickle.loads(pickle.dumps(outer))):
        assert_same(each(arrays(X)), outer(X))


def test_scripted_frozen_and_loaded_modules_nest_in_one_that_is_scripted():
    layers = [nn.Linear(3, 3).eval() for _ in range(3)]

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(script(layers[0]), opscript.jit.freeze(layers[1]))
            self.loaded = load(saved("script", layers[2]))

        def forward(self, x):
            return self.loaded(self.inner(x))

    scripted = opscript.script(Outer())
    for _ in range(2):
        assert_close(scripted(X), nn.Sequential(*layers)(X))
        layers[2].weight.mul_(2)
        scripted.loaded.load_state_dict(layers[2].state_dict())
    assert_same(reloaded(scripted)(arrays(X)), nn.Sequential(*layers)(X))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_has_state_of_its_own(duplicate):
    scripted = script(module := Doubled(3, 3).eval())
    copied, frozen, expected = duplicate(scripted), duplicate(opscript.jit.freeze(scripted)), module(X)
    module.weight.zero_()
    assert isinstance(copied, opscript.jit.ScriptModule) and isinstance(copied, Doubled)
    assert_close(copied.double()(X.double()).float(), expected)
    assert_close(frozen(X), expected)
    assert module.weight.dtype == torch.float32


def test_a_gradient_is_never_silently_dropped():
    with torch.enable_grad():
        try:
            result = script(nn.Linear(3, 3))(X)
        except TypeError as error:
            assert "grad" in str(error)
        else:
            assert result.requires_grad


def test_errors_name_the_place():
    class Misspelt(nn.Linear):
        def forward(self, x):
            return x @ self.wieght

    with pytest.raises(opscript.ScriptError, match=r"(?s)Misspelt has no attribute 'wieght'.*self\.wieght.*'weight'"):
        script(nn.Sequential(Misspelt(3, 3)))
    with pytest.raises(opscript.ScriptError, match="call a lazy module once"):
        script(nn.LazyLinear(3))


def test_torch_compile_passes_over_a_scripted_module():
    scripted = script(module := nn.Linear(3, 3))
    assert_close(torch.compile(lambda x: scripted(x + 1) * 2, backend="eager")(X), module(X + 1) * 2)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_transformer_layer_is_one_native_region(freeze):
    module, x = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).eval(), torch.randn(2, 3, 4)
    scripted = (opscript.jit.freeze if freeze else opscript.script)(module)
    assert [line.split()[0] for line in scripted.explain(x).splitlines()[1:]] == ["native"], scripted.explain(x)
    assert_close(scripted(x), module(x))


def test_only_a_layer_that_is_in_place_counts_as_a_write():
    x = X.clone()
    script(nn.Sequential(nn.Dropout(), nn.ReLU()).eval())(x)
    assert x._version == 0
    assert script(nn.ReLU(inplace=True))(x) is x and x._version > 0


@torch.jit.interface
class Head(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class WrittenForTorchScript(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"a": nn.Linear(3, 1), "b": nn.Linear(3, 2)})
        self.names = torch.jit.Attribute([], list[str])

    def forward(self, x, name: str):
        head: Head = self.heads[name]
        self.names.append(name)
        return head.forward(x), len(self.names)


def test_interfaces_and_declared_attributes():
    expected, scripted = torch.jit.script(module := WrittenForTorchScript()), script(module)
    for name in "ba":
        assert_close(scripted(X, name), expected(X, name))
