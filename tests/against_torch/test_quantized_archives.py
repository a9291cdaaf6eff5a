"""Quantized TorchScript archives give torch's results, in Python and in native code."""

import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.ao.quantization import quantize_fx

import opscript

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def saved(model, how, *arguments):
    module = torch.jit.trace(model, arguments, check_trace=False) if how == "trace" else torch.jit.script(model)
    torch.jit.save(torch.jit.freeze(module.eval()) if how == "freeze" else module, file := io.BytesIO())
    return file.getvalue()


def check(model, how, *arguments, step=0.0):
    """A float that differs in its last bit may round to the next level, so a few results may be a `step` away."""
    data, expected, arrays = saved(model, how, *arguments), model(*arguments).numpy(), [x.numpy() for x in arguments]
    for backend in ("interpreter", "native"):
        loaded = opscript.load(io.BytesIO(data), backend=backend)
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            errors = np.abs(loaded(*arrays) - expected)
        assert errors.max() <= 1.01 * step + 1e-5
        assert (errors > 1e-5).mean() <= 0.02
    assert "python" not in (explanation := str(loaded.explain(*arrays))), explanation
    return loaded


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *arguments):
        return self.function(self, *arguments)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(8, 16, 2, bidirectional=True, batch_first=True), nn.GRU(32, 8)
        self.cells, self.last = nn.ModuleList([nn.GRUCell(8, 8), nn.RNNCell(8, 8)]), nn.LSTMCell(8, 5)

    def forward(self, x):
        x = self.gru(self.lstm(x)[0])[0][-1]
        for cell in self.cells:
            x = cell(x)
        return self.last(x)[0]


@pytest.mark.parametrize("how", ["script", "trace", "freeze"])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamic_recurrent_layers(how, dtype):
    check(quantization.quantize_dynamic(Recurrent().eval(), dtype=dtype), how, torch.randn(3, 5, 8))


@pytest.mark.parametrize("x", [torch.randn(2, 9, 33), torch.rand(33) * 1e-4, torch.zeros(2, 33), -torch.rand(4, 33)])
def test_dynamic_linear_layers_with_a_scale_for_each_output(x):
    model = nn.Sequential(nn.Linear(33, 40, bias=False), nn.ReLU(), nn.Linear(40, 7)).eval()
    x = x if x.ndim > 1 else x[None]
    check(quantization.quantize_dynamic(model, {nn.Linear: quantization.per_channel_dynamic_qconfig}), "script", x)


def test_a_packed_sequence():
    def run(self, x, lengths):
        return self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths))[1][0]

    model = quantization.quantize_dynamic(Lambda(run, lstm=nn.LSTM(8, 6)).eval())
    x, lengths = torch.randn(5, 3, 8), torch.tensor([5, 3, 2])
    loaded = opscript.load(io.BytesIO(saved(model, "trace", x, lengths)))
    np.testing.assert_allclose(loaded(x.numpy(), lengths.numpy()), model(x, lengths), atol=5e-3)


def test_embeddings():
    def run(self, words):
        return self.table(words).sum(1) + self.bags(words.flatten(), torch.tensor([0, 4]))

    model = Lambda(run, table=nn.Embedding(20, 12), bags=nn.EmbeddingBag(20, 12, mode="sum")).eval()
    settings = dict.fromkeys([nn.Embedding, nn.EmbeddingBag], quantization.float_qparams_weight_only_qconfig)
    check(quantization.quantize_dynamic(model, settings), "trace", torch.randint(20, (2, 5)))


def statically(layer, x, per_channel=True):
    model = nn.Sequential(quantization.QuantStub(), layer, quantization.DeQuantStub()).eval()
    weight = quantization.default_per_channel_weight_observer if per_channel else quantization.default_weight_observer
    model.qconfig = quantization.QConfig(quantization.MinMaxObserver.with_args(reduce_range=True), weight)
    quantization.prepare(model, inplace=True)(x)
    return quantization.convert(model)


def check_static(layer, how, x, **options):
    model = statically(layer, x, **options)
    check(model, how, x, step=model[:2](x).q_scale())


IMAGE = (2, 6, 9, 8)
LAYERS = {
    "linear": (lambda: nn.Linear(8, 20), IMAGE),
    "conv1d": (lambda: nn.Conv1d(6, 20, 3, 2, 1), IMAGE[:3]),
    "conv2d": (lambda: nn.Conv2d(6, 20, (3, 2), (2, 1), (1, 0), (1, 2), bias=False), IMAGE),
    "grouped": (lambda: nn.Conv2d(6, 20, 3, groups=2, padding=1, padding_mode="reflect"), IMAGE),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, groups=6, padding=1), IMAGE),
    "conv3d": (lambda: nn.Conv3d(6, 4, 2), (*IMAGE, 3)),
    "norms": (lambda: nn.Sequential(nn.BatchNorm2d(6), nn.GroupNorm(2, 6), nn.LayerNorm(8)), IMAGE),
    "instance_norm": (lambda: nn.InstanceNorm2d(6, affine=True), IMAGE),
    "rectifiers": (lambda: nn.Sequential(nn.LeakyReLU(0.3), nn.ELU(), nn.Hardswish(), nn.ReLU6(), nn.Dropout()), IMAGE),
    "in_place": (lambda: nn.Sequential(nn.Hardtanh(inplace=True), nn.ReLU(True), nn.Hardsigmoid(True)), IMAGE),
    "bounded": (lambda: nn.Sequential(nn.Tanh(), nn.Sigmoid()), IMAGE),
    "pools": (
        lambda: nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
        IMAGE,
    ),
    "resizing": (lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.ZeroPad2d(1), nn.ChannelShuffle(2)), IMAGE),
}


@pytest.mark.parametrize("how", ["script", "freeze"])
@pytest.mark.parametrize("name", LAYERS)
def test_static_layers(name, how):
    make, shape = LAYERS[name]
    check_static(make(), how, torch.randn(shape))


@pytest.mark.parametrize("how", ["script", "freeze"])
def test_a_transposed_convolution(how):
    check_static(nn.ConvTranspose2d(6, 4, 3, 2, 1, 1), how, torch.randn(IMAGE), per_channel=False)


Q = torch.ops.quantized
FUNCTIONS = {
    "add": lambda a, b: Q.add_relu(a, b, 0.07, 100),
    "mul": lambda a, b: Q.mul(a, b, 0.07, 100),
    "cat": lambda a, b: Q.cat([a, b], 1, 0.07, 100),
    "plain_cat": lambda a, b: torch.cat(a.chunk(2, 1)[::-1], 2),
    "matmul": lambda a, b: Q.matmul(a, b.transpose(2, 3), 0.2, 120),
    "add_number": lambda a, b: Q.add_scalar(Q.add_scalar(Q.add_scalar(a, 0.5), 20.0), -70.0),
    "mul_number": lambda a, b: Q.mul_scalar(Q.mul_scalar(a, -0.5), 3.0),
    "softmax": lambda a, b: Q.softmax(a, 1, 1 / 256, 0),
    "mean": lambda a, b: a.mean([2, 3]),
    "bilinear": lambda a, b: F.interpolate(a, scale_factor=2.0, mode="bilinear"),
    "views": lambda a, b: a.permute(0, 2, 3, 1).contiguous().view(2, -1)[:, 3::2].unsqueeze(0).clone(),
    "largest": lambda a, b: a.max(1)[0].clamp(-1, 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    def quantized_result(x, y):
        pairs = (x, 0.031, 120), (y, 0.052, 90)
        return FUNCTIONS[name](*(torch.quantize_per_tensor(*each, torch.quint8) for each in pairs))

    x, y = torch.randn(2, *IMAGE)
    model = Lambda(lambda _, x, y: quantized_result(x, y).dequantize())
    check(model, "trace", x, y, step=quantized_result(x, y).q_scale())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(6, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        return self.head(torch.cat([x, (x + self.second(x)).relu()], 1).mean([2, 3]))


def test_a_model_from_fx_takes_any_size_and_can_be_saved_again():
    x = torch.randn(IMAGE)
    prepared = quantize_fx.prepare_fx(Residual().eval(), quantization.get_default_qconfig_mapping("x86"), (x,))
    prepared(x)
    model = quantize_fx.convert_fx(prepared)
    step = 2 * model.head.scale
    loaded = check(model, "script", x, step=step)
    opscript.save(loaded, file := io.BytesIO())
    again = opscript.load(io.BytesIO(file.getvalue()))
    for shape in [(1, 6, 5, 7), (3, 6, 12, 4), (4, 6, 7, 9)]:
        x = torch.randn(shape)
        np.testing.assert_allclose(loaded(x.numpy()), model(x), atol=step)
        np.testing.assert_array_equal(again(x.numpy()), loaded(x.numpy()))


def test_quantized_tensors_pass_between_native_regions():
    class Noisy(nn.Module):
        def forward(self, x, scale: float):
            levels = torch.quantize_per_tensor(x, scale, 100, torch.quint8)
            print(scale)
            return levels.relu().dequantize()

    loaded, x = opscript.load(io.BytesIO(saved(Noisy(), "script"))), torch.randn(50, 40)
    for scale in (0.1, 0.03, 0.1):
        np.testing.assert_array_equal(loaded(x.numpy(), scale), Noisy()(x, scale))
    assert "an argument is" not in str(loaded.explain(x.numpy(), 0.1))


def test_a_quantized_result_has_its_levels_and_is_taken_for_no_number():
    model, x = quantized.Quantize(0.1, 7, torch.quint8), torch.randn(40)
    result = opscript.load(io.BytesIO(saved(model, "script")))(x.numpy())
    np.testing.assert_array_equal(result["level"], model(x).int_repr())
    with pytest.raises(RuntimeError, match="quantized"):
        opscript.CompilationUnit("def f(x): return torch.exp(x)").f(result)
