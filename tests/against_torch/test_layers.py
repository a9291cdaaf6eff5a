"""Layers that torch's operator database leaves out, beside eager torch."""

import itertools

import numpy as np
import pytest
import torch

import opscript

BACKENDS = ("interpreter", "native")


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def arrays(value):
    if isinstance(value, list | tuple):
        return [arrays(item) for item in value]
    return value.detach().clone().numpy() if isinstance(value, torch.Tensor) else value


def assert_same(got, want):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif want is not None:
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, strict=True)


def check(call, backends=BACKENDS, **inputs):
    """The call gives torch's results, and leaves its inputs as torch does."""
    parameters = ", ".join(f"{name}: {'List[Tensor]' if type(x) is list else 'Tensor'}" for name, x in inputs.items())
    given = [arrays([*inputs.values()]) for _ in backends]
    call = call.replace("F.", "torch.nn.functional.")
    want = arrays(eval(call, {"torch": torch}, inputs))
    for backend, arguments in zip(backends, given):
        function = opscript.CompilationUnit(f"def f({parameters}):\n    return {call}", backend=backend).f
        assert_same(function(*arguments), want)
        assert_same(arguments, arrays([*inputs.values()]))


def recurrent(name, batch, **options):
    if name.startswith("rnn"):
        layer = torch.nn.RNN(3, 5, nonlinearity=name[4:], **options)
    else:
        layer = getattr(torch.nn, name.upper())(3, 5, **options)
    count = layer.num_layers * (1 + layer.bidirectional)
    state = torch.randn(count, batch, layer.proj_size or 5)
    state = [state, torch.randn(count, batch, 5)] if name == "lstm" else state
    flags = f"{layer.bias}, {layer.num_layers}, 0.5, False, {layer.bidirectional}"
    return flags, {"state": state, "weights": list(layer.parameters())}


CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *itertools.product(CELLS, [{"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}]),
        ("lstm", {"proj_size": 2, "num_layers": 2, "bidirectional": True}),
    ],
)
def test_recurrent_layers(name, options):
    batch_first = options.get("batch_first", False)
    flags, inputs = recurrent(name, 40 if batch_first else 2, **options)
    check(f"torch.{name}(x, state, weights, {flags}, {batch_first})", x=torch.randn(40, 2, 3), **inputs)


@pytest.mark.parametrize("name", CELLS)
def test_packed_sequences(name):
    flags, inputs = recurrent(name, 3, num_layers=2, bidirectional=True)
    x, lengths = torch.randn(6, 3, 3), torch.tensor([5, 2, 2])
    data, sizes = torch._pack_padded_sequence(x, lengths, False)
    check("torch._pack_padded_sequence(x, lengths, False)", x=x, lengths=lengths)
    check("torch._pad_packed_sequence(data, sizes, True, -1.0, 7)", data=data, sizes=sizes)
    check(f"torch.{name}(data, sizes, state, weights, {flags})", data=data, sizes=sizes, **inputs)


@pytest.mark.parametrize("name", CELLS)
def test_cells(name):
    _, inputs = recurrent(name, 2)
    state = [each[0] for each in inputs["state"]] if name == "lstm" else inputs["state"][0]
    weights = dict(zip("abcd", inputs["weights"]))
    check(f"torch.{name}_cell(x, state, a, b, c, d)", x=torch.randn(2, 3), state=state, **weights)


MASKS = {0: (4, 4), 1: (4, 4), 2: (4, 2, 4, 4)}  # a batch as long as the sequence: only mask_type tells them apart


def encoder_inputs(mask_type):
    shapes = [(24, 8), (24,), (8, 8), (8,), (8,), (8,), (8,), (8,), (6, 8), (6,), (8, 6), (8,)]
    mask = torch.rand(MASKS[mask_type or 0]) < 0.4
    mask[..., 0] = False
    return {"x": torch.randn(4, 4, 8), "mask": mask, **{f"p{at}": torch.randn(s) / 3 for at, s in enumerate(shapes)}}


@pytest.mark.parametrize("mask_type", [None, 0, 1, 2])
def test_fused_transformer_layers(mask_type):
    mask, flag, inputs = "None" if mask_type is None else "mask", mask_type in (0, 1), encoder_inputs(mask_type)
    rest = f"{flag}, {flag}, 1e-5, p4, p5, p6, p7, p8, p9, p10, p11, {mask}, {mask_type}"
    check(f"torch._transformer_encoder_layer_fwd(x, 8, 2, p0, p1, p2, p3, {rest})", **inputs)
    rest = f"{mask}, True, {flag}, {mask_type}"
    check(f"torch._native_multi_head_attention(x, x + 1, x * 2, 8, 2, p0, p1, p2, p3, {rest})", **inputs)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention_forward(need_weights):
    call = (
        "F.multi_head_attention_forward(x, x + 1, x * 2, 8, 2, p0, p1, p4.view(1, 1, 8), p5.view(1, 1, 8), True, 0.5,"
    )
    options = f"training=False, key_padding_mask=mask.flip(0), need_weights={need_weights}, attn_mask=mask"
    check(f"{call} p2, p3, {options})", **encoder_inputs(0))


@pytest.mark.parametrize(
    "call",
    [
        "F.batch_norm(x, mean, var, mean * 2, None, True, 0.3)",
        "F.instance_norm(x, mean, var, None, mean * 2, True, 0.3)",
        "F.relu(x, inplace=True)",
        "F.dropout(x, 0.5, False).add_(1)",
        "F.embedding(torch.tensor([1, 1, 0]), x[0, 0], max_norm=1.0)",
        "torch._weight_norm(x, mean.view(1, 3, 1, 1), 1)",
        "F.conv2d(x, x[:, :, :2, :4].clone(), padding='same', dilation=(2, 1))",
        "F.scaled_dot_product_attention(x, x[:, :1], x[:, 1:2], x[0, 0, :, :1] > 0, enable_gqa=True)",
        "F.max_pool2d(torch.where(x > 1, float('nan'), x.round()), 3, 2, 1, ceil_mode=True, return_indices=True)",
        "F.max_pool2d(torch.full_like(x, -float('inf')), 3, 2, 1, return_indices=True)",
        "F.adaptive_max_pool2d(x.round(), (4, None), True)",
        "F.avg_pool2d(x, 3, 2, 1, True, False) + F.avg_pool2d(x, 3, 2, 1, True)",
        "F.avg_pool1d(x.flatten(2), 20, 7, 3)",
        "F.interpolate(x, (3, 4), mode='bilinear', antialias=True)",
        "F.interpolate(x, scale_factor=(0.4, 1.7), mode='bicubic', antialias=True)",
        "F.interpolate(x, (4, 13), mode='lanczos', antialias=True)",
        "F.interpolate(x, scale_factor=1.1, mode='bilinear')",
        "F.interpolate(x, scale_factor=(1.1, 1.3), mode='nearest')",
        "F.interpolate(x, scale_factor=(1.1, 2.05), mode='nearest-exact')",
        "F.interpolate(x[0], scale_factor=1.05, mode='nearest')",
        "F.interpolate(x, scale_factor=1.1, mode='bicubic')",
        "F.interpolate((x * 40).abs().byte(), (4, 13), mode='bicubic', antialias=True)",
        "F.interpolate((x * 40).abs().byte(), (11, 5), mode='bilinear')",
        "F.grid_sample(x, F.affine_grid(x[:, 0, :2, :3], [2, 3, 4, 5], True), 'bicubic', 'reflection', True)",
        "F.fold(F.unfold(x, (2, 3), 2, 1, (1, 2)), (7, 9), (2, 3), 2, 1, (1, 2))",
        "F.pad(x, (3, -2, -1, 4), 'reflect') + F.pad(x, (3, -2, -1, 4), 'circular')",
        "F.gaussian_nll_loss(x, x * x, 0.5, True)",
        "F.mse_loss(x, x * x, weight=x.abs()) + F.l1_loss(x, x * x, weight=x.abs())",
        "torch.einsum(x, [0, 1, 2, 3], x, [0, 4, 2, 5], [5, 1])",
        "torch.einsum('...ii,j->j...', x[..., :7], mean)",
        "torch.istft(torch.stft(x[0].flatten(1), 8, 2, 6, var.repeat(2), return_complex=True), 8, 2, 6, var.repeat(2))",
        "torch.fft.fftfreq(5, 0.1) + torch.fft.rfftfreq(9)",
        "torch.linalg.lstsq(x[0].mT, x[1].mT, driver='gelsd')",
        "torch.linalg.cholesky_ex(x[..., :7] @ x[..., :7].mT - 1).info",
        "torch.linalg.inv_ex(x[0, :, :3, :3] * torch.eye(3)[1]).info",
        "torch.linalg.ldl_factor(x[..., :7].double() + x[..., :7].mT)",
        "torch.vander(mean, 4)",
    ],
)
def test_call(call):
    check(call, x=torch.randn(2, 3, 7, 9), mean=torch.randn(3), var=torch.rand(3) + 0.5)


@pytest.mark.parametrize(("channels", "groups", "side"), [(24, 1, 70), (48, 48, 60), (32, 2, 6)])
def test_convolutions_too_large_to_unfold_at_once(channels, groups, side):
    x, weight = torch.randn(3, channels, side, side), torch.randn(48, channels // groups, 3, 3) / 20
    check(f"F.conv2d(x, weight, None, 1, 1, 1, {groups})", x=x, weight=weight)
