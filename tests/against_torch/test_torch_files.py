"""Files that torch saves, held against the models that they were saved from."""

import enum
import io
import math
import pickle
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from model_files import unzipped, zipped
from saved_by_torch import SAVERS, arrays, assert_same, load, saved
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import opscript

pytestmark = pytest.mark.filterwarnings("ignore")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
        self.up = nn.ModuleList([nn.ConvTranspose2d(4, 4, 2), nn.GroupNorm(2, 4), nn.Upsample((6, 6), mode="bilinear")])

    def forward(self, x):
        y = self.body(x)
        for layer in self.up:
            y = layer(y)
        y += x
        return F.adaptive_avg_pool2d(y, 1).flatten(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(10, 4), nn.GRU(4, 4, batch_first=True)
        self.heads = nn.ModuleDict({"lstm": nn.LSTM(4, 3, batch_first=True)})

    def forward(self, x):
        y, last = self.gru(self.embed((x.abs() * 3).long().clamp(max=9)))
        best = self.heads["lstm"](y)[0].max(-1)
        return (best.values, best.indices), last


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        batch, length, width = x.shape
        heads = self.decoder(x, self.encoder(x)).view(batch, length, 2, width // 2).transpose(1, 2)
        scores = heads @ heads.transpose(-1, -2) / math.sqrt(width // 2)
        return scores.masked_fill(torch.ones(length, length).tril() == 0, -math.inf).softmax(-1)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("past", torch.zeros(2, 3))
        self.register_buffer("scale", torch.full((3,), 0.5), persistent=False)

    def forward(self, x):
        self.past[0].mul_(self.scale).add_(x.sum(0))
        y = x + self.past
        y.unsqueeze_(0)
        return y


MODELS = {Residual: (2, 4, 6, 6), Recurrent: (2, 3), Attention: (2, 3, 8), Streaming: (2, 3)}


@pytest.mark.parametrize("how", SAVERS)
@pytest.mark.parametrize("make", MODELS)
@torch.no_grad()
def test_models_saved_five_ways(make, how):
    torch.manual_seed(0)
    model = make().eval()
    data = saved(how, model, torch.randn(MODELS[make]))
    loaded = [load(data), pickle.loads(pickle.dumps(load(data, "python")))]
    assert loaded[0].missing_operators == []
    if how in ("script", "trace"):
        assert_same(loaded[0].state_dict(), torch.jit.load(io.BytesIO(data)).state_dict())
    for _ in range(2):
        expected = model(x := torch.randn(MODELS[make]))
        for each in loaded:
            assert_same(each(x.numpy()), expected)


def test_batch_norm_follows_the_mode():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(), torch.randn(4, 3)
    loaded = load(saved("script", model))
    assert_same(loaded(x.numpy()), model(x))
    assert not any(array.flags.writeable for array in loaded.state_dict().values())
    for mode in (True, False):
        assert_same(loaded.train(mode)(x.numpy()), model.train(mode)(x))
    assert_same(loaded.state_dict(), model.state_dict())


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Pair(NamedTuple):
    tensor: Tensor
    number: int


@torch.jit.script
class Tally:
    def __init__(self, count: int):
        self.count = count

    def __enter__(self):
        self.count += 1

    def __exit__(self, kind: Any, value: Any, traceback: Any):
        self.count *= 2


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Restored(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.ones(3)

    @torch.jit.export
    def __getstate__(self):
        return self.shift * 2, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[Tensor, bool]):
        self.shift = state[0] / 2
        self.training = state[1]

    def forward(self, x):
        return x + self.shift


def negate(x):
    return -x


def halve(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output / 2


class Language(nn.Module):
    pair: Pair
    layer: Layer
    either: int | str

    def __init__(self):
        super().__init__()
        self.colour, self.pair, self.tally, self.either = Colour.RED, Pair(torch.ones(3), 2), Tally(1), 3
        self.layer, self.layers, self.restored = nn.Tanh(), nn.ModuleList([nn.ReLU(), nn.Sigmoid()]), Restored()
        self.weights, self.dtype = {"é": 1.5}, torch.float64
        self.restored.register_forward_hook(halve)

    def forward(self, x, n: int = 2, colour: Colour = Colour.BLUE, extra: Any = None):
        if colour == self.colour:
            x = x + self.colour.value
        if isinstance(extra, list[int]):
            n += len(extra)
        either = self.either
        if isinstance(either, int):
            n += either
        numbers: list[int] = (x * 4).long().tolist()
        del numbers[0]
        numbers += [n]
        numbers.sort(reverse=True)
        chosen: Layer = self.layers[n % 2]
        x = chosen.forward(x) + self.layer.forward(x) + self.restored(torch.jit.wait(torch.jit.fork(negate, x)))
        x[x > 1] = self.weights["é"]
        with self.tally, torch.no_grad():
            while n > 0:
                n -= 2
                if n == 1:
                    break
        texts = [f"{n} {n / 3} {numbers}", ["a", "b"][1].upper(), str(float(n)), colour.name]
        return Pair(x.to(self.dtype), self.tally.count), self.pair, {"texts": texts}, numbers[1:], n**2, x.dtype, colour


@pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
def test_the_language_of_archives(backend):
    data = saved("script", Language())
    theirs, ours = torch.jit.load(io.BytesIO(data)), load(data, backend)
    for arguments in [(torch.tensor([1.0, -2, 0.5]),), (torch.tensor([0.1, 2, 3]), 1, Colour.RED, [1, 2])]:
        assert_same(ours(*arrays(arguments)), theirs(*arguments))
        ours = pickle.loads(pickle.dumps(ours))


class Dividing(nn.Module):
    def forward(self, x, n: int):
        in_place = x.clone()
        if not x.is_floating_point():
            in_place = in_place.float()
        return (
            x / 2,
            x / x[:1],
            x / 2.0,
            in_place.div_(2),
            torch.div(x, 2, rounding_mode="floor"),
            n / 2,
            torch.full([2], n),
        )


@pytest.mark.parametrize("version", [3, 4, 5])
def test_old_versions(version):
    members = unzipped(saved("script", Dividing()))
    data = zipped(members | {name: f"{version}\n" for name in members if name.endswith("version")})
    for x in (torch.tensor([7, -7]), torch.tensor([7.0, -7.0])):
        assert_same(load(data)(x.numpy(), 7), torch.jit.load(io.BytesIO(data))(x, 7))


pytree._register_namedtuple(Pair, serialized_type_name="Pair")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, fixed, parts, *, bias):
        with torch.no_grad():
            y = self.linear(x) + bias
        y = torch.cond(x.sum() > 0, torch.sin, lambda value: value.cos(), (y,))
        _, y = torch.while_loop(lambda i, _: i < 3, lambda i, value: (i + 1, value * 2), (torch.tensor(0), y))
        parts["left"][0].add_(1)
        flat = y.view(x.shape[0] * 3) * x.shape[0] ** 0.5
        return {"pair": Pair(flat, fixed), "rest": [x[:, :1] + parts["right"], None, (x.shape[0],)]}


@pytest.mark.parametrize("decomposed", [False, True])
def test_exported_nesting_control_flow_and_dynamic_sizes(decomposed):
    def inputs(size, sign):
        return torch.rand(size, 3) * sign, 4, {"left": [torch.zeros(2)], "right": torch.rand(size, 1)}

    torch.manual_seed(0)
    model, bias, batch = Nested(), torch.rand(3), {0: torch.export.Dim("batch", max=50)}
    shapes = {"x": batch, "fixed": None, "parts": {"left": [None], "right": batch}, "bias": None}
    program = torch.export.export(model, inputs(2, 1), {"bias": bias}, dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decomposed else program, file := io.BytesIO())
    loaded = load(file.getvalue())
    for given in (inputs(5, 1), inputs(3, -1)):
        ours = arrays(given)
        assert_same(loaded(*ours, bias=bias.numpy()), program.module()(*given, bias=bias))
        assert ours[2]["left"][0].tolist() == [1, 1]
    for wrong, words in [
        (inputs(51, 1), "at most 50"),
        ((ours[0], 5, ours[2]), "fixed = 4"),
        ((ours[0][:2], 4, ours[2]), "share"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            loaded(*arrays(wrong), bias=bias.numpy())


def test_an_export_whose_weights_are_pickled_as_in_earlier_releases():
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    members = {name: data for name, data in unzipped(saved("export", model, x)).items() if "data/weights" not in name}
    torch.save(dict(model.named_parameters()), weights := io.BytesIO())
    assert_same(load(zipped(members | {"data/weights/model.pt": weights.getvalue()}))(x.numpy()), model(x))


@pytest.mark.parametrize("how", ["script", "export"])
def test_bfloat16_weights(how):
    model, x = nn.Linear(4, 2).bfloat16(), torch.randn(3, 4).bfloat16()
    loaded = load(saved(how, model, x))
    found = loaded(x.float().numpy().astype(loaded.weight.dtype))
    assert found.dtype.name == "bfloat16"
    np.testing.assert_allclose(found.astype(np.float32), model(x).detach().float().numpy(), atol=0.03)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.eye(3).to_sparse()

    def forward(self, x):
        return self.matrix @ x


def test_what_cannot_be_loaded_is_named():
    files = {"sparse": saved("script", Sparse())}
    for words, is_zip in (("torch.save", True), ("checkpoint", False)):
        torch.save(nn.Linear(2, 2), file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        files[words] = file.getvalue()
    for words, data in files.items():
        with pytest.raises(opscript.FormatError, match=words):
            load(data)


def test_scripted_attention_layers_are_one_native_region():
    loaded = load(saved("script", Attention().eval()))
    report = loaded.explain(np.ones((2, 3, 8), np.float32))
    assert [line.split()[0] for line in report.splitlines()[1:]] == ["native"]


@torch.no_grad()
def test_internal_operators_of_decomposed_programs():
    x, ids = torch.randn(3, 4), torch.tensor([1, 1, 2])
    for model, inputs in [
        (nn.Bilinear(4, 4, 2), (x, -x)),
        (nn.RReLU(), (x,)),
        (nn.Embedding(4, 3, max_norm=0.5), (ids,)),
    ]:
        assert_same(load(saved("core", model.eval(), *inputs), "python")(*arrays(inputs)), model(*inputs))
