"""Eager calls that go to native code: when they do, and that nobody can tell."""

import collections
import subprocess
import sys

import numpy as np
import pytest

import opscript as torch
from opscript.jit.runtime.native.eager import Versions
from opscript.ops.core import naming
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import get_overloads, names_in
from opscript.ops.eager import tiers
from opscript.ops.eager.calls import eager

pytestmark = pytest.mark.filterwarnings("error::opscript.jit.runtime.native.versions.NativeFault")

# Arguments, and the operators that take them. x, y and z are matrices, i holds indices, and image has rank 4.
CALLS = {
    "x,": """neg abs square sqrt rsqrt reciprocal sign floor ceil trunc frac isnan isinf isfinite nan_to_num logical_not
        relu relu_ relu6 leaky_relu hardtanh hardsigmoid hardswish hardshrink softshrink softsign max min argmax any
        all count_nonzero diff tril triu zeros_like ones_like aminmax""",
    "x, y": """add add_ sub rsub mul div floor_divide remainder eq ne lt le gt ge isclose maximum minimum logical_and
        logical_or logical_xor""",
    "x * 0, y * 0": "maximum minimum",
    "x, 0.3": "add mul_ div lt clamp_min clamp_max leaky_relu full_like",
    "x, y[0]": "mul prelu",
    "x, i": "add",
    "x, y, z": "addcmul addcdiv lerp",
    "x, 0.0, 2": "clamp clip threshold",
    "x, 1": "max min amax amin argmax argmin any all cummax cummin roll sort argsort median",
    "x, 3": "topk kthvalue",
    "x, [1]": "flip",
    "x, [2, 1]": "repeat tile pad new_zeros new_ones",
    "x, [2, 1], 3": "new_full",
    "x > 0, x, y": "where",
    "x, y > 0, 2": "masked_fill",
    "i, i + 2": "bitwise_and bitwise_or bitwise_xor",
    "i,": "bitwise_not",
    "i, x": "embedding",
    "x, 1, i": "gather",
    "x, i, 1": "take_along_dim",
    "x, 1, i, y": "scatter",
    "x, 0, i[0]": "index_select",
    "x[0], y[0]": "outer",
    "[x, y],": "cat concat stack hstack vstack",
    "image, 2": "pixel_shuffle pixel_unshuffle max_pool2d max_pool3d adaptive_max_pool2d unfold channel_shuffle",
    "image, 3": "adaptive_max_pool3d",
    "x, 2": "max_pool1d adaptive_max_pool1d repeat_interleave",
    "image, (1, 2, 0, 1), 'reflect'": "pad",
    "x[:, :3].copy(), y[:, :3].copy(), 1": "cross",
    "x[:, :3].copy(), y[:, :3].copy()": "linalg_cross",
    "image, None, 1.5": "interpolate",
    "image, None, 1.5, 'bilinear'": "interpolate",
    "image, (4, 5), None, 'bicubic'": "interpolate",
    "image, x.reshape(1, 6, 3, 2) / 4, 'bilinear', 'reflection', False": "grid_sample",
    "image, 2, 2, 0, 1, False, True": "max_pool2d",
    "i, 7": "one_hot",
    "x, y[0], abs(y[1]), z[0], z[1]": "batch_norm",
    "x, y[0], abs(y[1])": "batch_norm",
    "np.sort(x), y": "searchsorted",
    "np.sort(x[0]), y": "searchsorted",
    "x, np.sort(y[0])": "bucketize isin",
    "x, 1, i[0] - 3, 2": "index_fill index_fill_",
    "x, y > 0, z": "masked_scatter",
    "2, 3": "zeros ones eye",
    "[2, 3], 0.1": "full",
}
CASES = [(name, arguments) for arguments, names in CALLS.items() for name in names.split()]


def fresh(name):
    """The function, with no calls behind it."""
    return eager(naming.find_member("nn.functional", name) or naming.find_member("", name), makes_tensors=True)


@pytest.fixture
def compiled(monkeypatch):
    """The names of the operators that have been compiled."""
    names, add = [], Versions.add

    def record(self, values):
        names.extend([self.overloads.name] * (is_new := add(self, values)))
        return is_new

    monkeypatch.setattr(Versions, "add", record)
    monkeypatch.setattr(tiers.Tiering, "is_compiler_loaded", True)
    return names


def operands(dtype, order):
    random = np.random.default_rng(0)
    values = random.standard_normal((7, 6, 6)) * 3
    special = [0.0, 1.0, -1.0, 1e-40, *[np.inf, -np.inf, np.nan, -0.0] * (dtype[0] == "f")]
    values = np.where(random.random(values.shape) < 0.3, random.choice(special, values.shape), values)
    values = values.astype(dtype) if dtype[0] == "f" else values.astype(dtype) | 1
    arrays = dict(zip("xyz", values), image=values[None, 3:], i=random.integers(6, size=(6, 6)))
    return {name: array.copy(order) for name, array in arrays.items()}


def outcome(function, arguments, dtype, order):
    try:
        found = function(*eval(arguments, globals(), operands(dtype, order)))
    except (RuntimeError, NotImplementedError) as error:
        return repr(error)
    arrays = map(np.asarray, found if isinstance(found, tuple) else [found])
    return [(a.dtype, a.shape, a.squeeze().strides, repr(a.tolist())) for a in arrays]


def test_every_exact_operator_is_checked():
    names = [f"{space}::{name}" for space in ("aten", "torch", "tensor", "functional") for name in names_in(space)]
    names_of_body = collections.defaultdict(set)  # aliases share a body
    for operator in (operator for name in names for operator in get_overloads(name).operators):
        if Trait.SAME_BITS in operator.traits and not operator.writes:
            body = operator.pointwise.formula if operator.pointwise else operator.decomposition or operator.kernel
            names_of_body[getattr(body, "__code__", body)].add(operator.name.partition("::")[2])
    checked = {name for name, _ in CASES}
    assert [names for names in names_of_body.values() if not names & checked] == []


@pytest.mark.parametrize(("name", "arguments"), CASES)
@pytest.mark.filterwarnings("ignore:invalid value")  # some operands are inf * 0
def test_a_hot_operator_gives_what_it_gave_before(name, arguments, compiled, monkeypatch):
    monkeypatch.setattr(tiers, "HOT", 0)
    for kind in [("float32", "C"), ("float32", "F"), ("float16", "C"), ("int32", "C")]:
        function = fresh(name)
        assert outcome(function, arguments, *kind) == outcome(function, arguments, *kind), kind
    assert compiled


@pytest.mark.parametrize("options", [{"mode": "area"}, {"mode": "bilinear", "antialias": True}])
def test_a_mode_that_sums_floats_never_changes_over(options, compiled, monkeypatch):
    monkeypatch.setattr(tiers, "HOT", 0)
    image, interpolate = np.random.default_rng(0).random((1, 2, 64, 64), np.float32), fresh("interpolate")
    assert len({interpolate(image, (2, 3), **options).tobytes() for _ in range(3)}) == 1
    assert not compiled


def test_small_calls_change_over_only_when_hot_and_exact(compiled):
    x, add, softmax = torch.ones(3), fresh("add"), fresh("softmax")
    for _ in range(tiers.HOT - 1):
        add(x, x)
    assert not compiled
    for _ in range(tiers.HOT + 200):
        assert add(x, x).tolist() == [2] * 3
        softmax(x, 0)
    assert compiled == ["aten::add"]
    assert add(x.long(), x[:1].long()).tolist() == [2] * 3 and compiled == ["aten::add"]
    with pytest.raises(RuntimeError, match="do not broadcast"):
        add(x, x[:2])


def test_only_the_size_decides_for_an_inexact_operator(compiled):
    large, gelu = torch.linspace(-4, 4, tiers.LARGE), fresh("gelu")
    small = gelu(large[1:]).numpy()
    assert not compiled
    first = gelu(large).numpy()
    for size in (2, 3, 4):
        gelu(large.repeat(size))
    assert len(compiled) == 2
    assert np.array_equal(gelu(large[1:]), small) and np.array_equal(gelu(large), first)
    np.testing.assert_allclose(first[1:], small, atol=1e-6)


def test_large_calls_that_native_code_cannot_make_run_in_numpy(compiled):
    x, product = torch.ones(tiers.LARGE, dtype=torch.complex64), fresh("prod")
    assert product(x).item() == product(x).item() == 1
    with pytest.raises(IndexError, match="out of range"):
        product(x.real, 3)
    assert not compiled


def test_a_short_program_does_not_load_the_compiler():
    code = """
import sys, opscript as torch
x = torch.ones(8, 8)
for _ in range(2000):
    (x + x).softmax(1).relu()
sys.exit("llvmlite" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
