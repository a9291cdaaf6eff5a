"""Our layers beside torch's: signatures, first weights, results, and files of weights."""

import inspect
import io
import random

import numpy as np
import pytest
import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import opscript
from opscript import nn

X, IMAGES = torch.randn(4, 6), torch.randn(2, 4, 6, 6)
TOKENS, PAIR = torch.tensor([[1, 0, 3], [2, 2, 1]]), (torch.randn(4, 6), torch.randn(4, 6))


def arrays(value):
    value = tree_map_only(torch.dtype, lambda dtype: torch.empty(0, dtype=dtype).numpy().dtype, value)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().numpy().copy(), value)


def assert_same(got, want):
    for one, other in zip(tree_leaves(got), tree_leaves(arrays(want)), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-4, strict=True) if other is not None else None


def check(theirs, ours, args, kwargs):
    assert [(name, *each.shape) for name, each in ours.state_dict().items()] == [
        (name, *each.shape) for name, each in theirs.state_dict().items()
    ]
    ours.train(theirs.training).load_state_dict(theirs.state_dict())
    for each in (ours, opscript.script(ours, backend="python")):
        assert_same(
            each(*arrays(args), **arrays(kwargs)), theirs(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs)
        )
    assert_same([each.numpy() for each in ours.state_dict().values()], list(theirs.state_dict().values()))


@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_the_samples_of_torch(info):
    torch.manual_seed(0)
    training = "Norm" in info.name  # the others would only add dropout, whose masks differ
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=training)
    for sample in random.Random(0).sample(samples, min(len(samples), 3)):
        made, call = sample.constructor_input, sample.forward_input
        if any(callable(each) for each in tree_leaves([made.args, made.kwargs])):
            continue
        made.kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, made.kwargs)
        theirs = info.module_cls(*made.args, **made.kwargs).train(training)
        ours = getattr(nn, info.module_cls.__name__)(*arrays(made.args), **arrays(made.kwargs))
        if info.is_lazy:
            theirs(*call.args, **call.kwargs), ours(*arrays(call.args), **arrays(call.kwargs))
        check(theirs, ours, call.args, call.kwargs)


OTHERS = {
    "Flatten(0, 2)": (IMAGES,),
    "Unflatten(1, (2, 3))": (X,),
    "PixelShuffle(2)": (IMAGES,),
    "PixelUnshuffle(2)": (IMAGES,),
    "ChannelShuffle(2)": (IMAGES,),
    "Upsample(scale_factor=2, mode='bicubic')": (IMAGES,),
    "UpsamplingBilinear2d((3, 9))": (IMAGES,),
    "UpsamplingNearest2d(scale_factor=(1.5, 2))": (IMAGES,),
    "Unfold(2, stride=2)": (IMAGES,),
    "Fold((3, 4), 2)": (X,),
    "Hardsigmoid()": (X,),
    "RReLU().eval()": (X,),
    "Dropout2d(0.3).eval()": (IMAGES,),
    "AlphaDropout().eval()": (X,),
    "CosineSimilarity()": PAIR,
    "PairwiseDistance(1)": PAIR,
    "TripletMarginLoss(swap=True)": (X, *PAIR),
    "TripletMarginWithDistanceLoss(margin=2, swap=True)": (X, *PAIR),
    "L1Loss(size_average=False)": PAIR,
    "EmbeddingBag(4, 3, mode='max')": (TOKENS,),
    "Embedding(4, 3, padding_idx=-1, max_norm=1.0)": (TOKENS,),
    "MaxUnpool1d(2)": (X, torch.arange(0, 12, 2).repeat(4, 1)),
    "MaxPool2d(2, return_indices=True)": (IMAGES,),
    "Conv2d(4, 2, (2, 3), padding='same', dilation=(1, 2), padding_mode='reflect')": (IMAGES,),
    "ConvTranspose2d(4, 2, 3, stride=2)": (IMAGES, [14, 13]),
    "BatchNorm2d(4, momentum=None)": (IMAGES,),
    "LSTM(6, 5, 2, proj_size=3, batch_first=True)": (IMAGES[0],),
    "TransformerDecoder(nn.TransformerDecoderLayer(6, 2, 8, norm_first=True), 2).eval()": PAIR,
}


@pytest.mark.parametrize("spelling", OTHERS)
def test_the_layers_that_it_has_no_samples_of(spelling):
    check(*(eval(f"nn.{spelling}", {"nn": each}) for each in (torch.nn, nn)), OTHERS[spelling], {})


def test_arguments_have_the_same_names_and_order():
    def names(function):
        parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "settings"]
        return (
            None if any(each.kind is each.VAR_POSITIONAL for each in parameters) else [each.name for each in parameters]
        )

    for name in set(torch.nn.modules.__all__) & set(dir(nn)) - {"RNNCellBase", "Hardtanh", "AvgPool1d"}:
        for method in ("__init__", "forward"):
            ours, theirs = (names(getattr(getattr(each, name), method)) for each in (nn, torch.nn))
            assert ours == theirs or None in (ours, theirs), name


@pytest.mark.parametrize(
    "spelling",
    [
        *("Linear(50, 2000)", "Bilinear(20, 3, 2000)", "Conv2d(8, 2000, 3, groups=2)", "ConvTranspose1d(6, 2000, 2)"),
        *("LSTM(9, 500)", "GRUCell(9, 700)", "Embedding(90, 30, 0)", "GroupNorm(2, 4)", "PReLU(3)", "RMSNorm(3)"),
        *("MultiheadAttention(1000, 2, add_bias_kv=True, kdim=9)", "Transformer(800, 2, 1, 1, 900)"),
    ],
)
def test_first_weights_have_the_same_distribution(spelling):
    torch.manual_seed(0), opscript.manual_seed(0)
    theirs, ours = (eval(f"nn.{spelling}", {"nn": each}).state_dict() for each in (torch.nn, nn))
    for name, want in arrays(dict(theirs)).items():
        quantiles = [np.quantile(each, [0.05, 0.3, 0.7, 0.95]) for each in (ours[name].numpy(), want)]
        np.testing.assert_allclose(*quantiles, atol=0.3 * want.std(), err_msg=name)


@pytest.mark.parametrize(
    "call",
    [
        *("xavier_normal_(x, 2)", "kaiming_normal_(x, mode='fan_out', nonlinearity='relu')", "kaiming_uniform_(x, 3)"),
        *("trunc_normal_(x, std=0.02)", "trunc_normal_(x, 1, 2, 2, 3)", "trunc_normal_(x)", "orthogonal_(x, 2)"),
        *("dirac_(x, 2)", "eye_(x.view(60, -1))", "sparse_(x.view(60, -1), 0.2)"),
    ],
)
def test_init(call):
    torch.manual_seed(0), opscript.manual_seed(0)
    want, got = (
        eval(f"init.{call}", {"init": each.nn.init, "x": each.empty(60, 50, 3)}).numpy() for each in (torch, opscript)
    )
    levels = [0.01, 0.2, 0.5, 0.8, 0.99]
    np.testing.assert_allclose(np.quantile(got, levels), np.quantile(want, levels), atol=0.2 * want.std())
    assert np.array_equal(got, want) or not call.startswith(("dirac", "eye"))


def contents():
    base, model = torch.arange(12.0).view(3, 4), torch.nn.BatchNorm1d(2).bfloat16()
    views = [base, base.t()[1:], torch.tensor([1j]).conj(), torch.zeros(0, 3), torch.tensor(True)]
    return {"model": model.state_dict(), "views": views, "weight": torch.nn.Parameter(X), 3: (0.5, "text", None, 2**70)}


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_checkpoints_go_both_ways(is_zip, protocol):
    want = contents()
    got = opscript.load(io.BytesIO(saved(want, _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol)))
    assert type(got["weight"]) is nn.Parameter and got[3] == want[3] and np.shares_memory(*got["views"][:2])
    opscript.save(got, file := io.BytesIO())
    back = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert back.pop(3) == want.pop(3) and back["model"]._metadata == want["model"]._metadata
    torch.testing.assert_close(back, want)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_damaged_checkpoint_gives_only_format_errors(is_zip):
    whole, chance = saved(contents(), _use_new_zipfile_serialization=is_zip), random.Random(0)
    for _ in range(1000):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        with pytest.raises(opscript.FormatError):
            opscript.load(io.BytesIO(damaged))
            opscript.load(io.BytesIO(whole[: chance.randrange(len(whole))]))


def test_safetensors_of_every_dtype():
    save = pytest.importorskip("safetensors.torch").save
    want = {name: X.abs().to(getattr(torch, name)) for name in ("bfloat16", "half", "double", "uint8", "long", "bool")}
    got = opscript.load(io.BytesIO(save(want)))
    torch.testing.assert_close({name: torch.from_dlpack(each) for name, each in got.items()}, want)
    with pytest.raises(opscript.FormatError, match="F8_E4M3"):
        opscript.load(io.BytesIO(save({"small": X.to(torch.float8_e4m3fn)})))
