"""Every backend lays results out as torch does. The expected orders, outermost first, are torch's."""

import numpy as np
import pytest

import opscript

BACKENDS = ["interpreter", "python", "native"]
ORDERS = {
    "t + c": "10",
    "c + t": "01",
    "c[0] + t": "10",
    "torch.addcmul(t, c[:, :1], c[:1])": "10",
    "torch.rsub(c, t)": "10",
    "F.gelu(t)": "10",
    "t.masked_fill(t > 0, 0)": "01",
    "t[None].clone()[0]": "10",
    "t[:, ::2].float()": "10",
    "torch.zeros_like(t)": "10",
    "torch.ones_like(t, memory_format=torch.contiguous_format)": "01",
    "torch.ones(4, 5).t()": "10",
    "t.softmax(1)": "01",
    "t.cumsum(0)": "01",
    "t.sort(0)[1]": "10",
    "t.flip(0)": "10",
    "t @ t": "01",
    "torch.addmm(t, t, t)": "01",
    "F.layer_norm(t, [4])": "01",
    "torch.linalg.inv(c)": "10",
    "image.sum(0)": "012",
    "image[torch.tensor([1, 0])]": "0231",
    "torch.cat([image, image], 1)": "0231",
    "torch.cat([image, image.contiguous()], 1)": "0123",
    "torch.stack([image[0], image[1]])": "0231",
    "F.conv2d(image, image.contiguous()[:, :, :2, :2])": "0231",
    "F.conv2d(image.contiguous(), image[:, :, :2, :2])": "0231",
    "F.max_pool2d(image, 2)": "0231",
    "F.group_norm(image, 1)": "0231",
    "F.instance_norm(image)": "0123",
    "F.pad(image, [1, 1])": "0231",
    "F.pad(image, [1, 1, 1, 1], mode='reflect')": "0231",
    "F.interpolate(image, scale_factor=2.0)": "0231",
    "F.pad(image.transpose(0, 2), [1, 1])": "0123",
    "F.scaled_dot_product_attention(heads, heads, heads)": "0213",
}


def script(body, backend):
    source = "import torch.nn.functional as F\ndef f(c, t, image, heads):\n    " + body.replace("\n", "\n    ")
    return opscript.CompilationUnit(source, backend=backend).f


def arguments():
    c, t, image, heads = (np.random.default_rng(0).random(shape) for shape in [(4, 4)] * 2 + [(2, 4, 5, 3)] * 2)
    return c, t.T, image.transpose(0, 3, 1, 2), heads.transpose(0, 2, 1, 3)


def order(array):
    assert array.transpose(dims := np.argsort(array.strides)[::-1]).flags.c_contiguous
    return "".join(map(str, dims))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("expression", ORDERS)
def test_a_script_lays_its_result_out(expression, backend):
    assert order(script(f"return {expression}", backend)(*arguments())) == ORDERS[expression]


@pytest.mark.parametrize("expression", ORDERS)
def test_an_eager_call_lays_its_result_out(expression):
    tensors = dict(zip(("c", "t", "image", "heads"), map(opscript.from_numpy, arguments())))
    result = eval(expression, {"torch": opscript, "F": opscript.nn.functional, **tensors})
    assert order(result.numpy()) == ORDERS[expression]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("made", "arrives"), [("t + c", False), ("c + t", True), ("t.softmax(0)", True)])
def test_the_layout_decides_whether_a_write_through_reshape_arrives(made, arrives, backend):
    total = script(f"y = {made}\ny.reshape(-1).zero_()\nreturn y.sum()", backend)(*arguments())
    assert (total == 0) == arrives


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for i in range(int(c[0, 0]) + 3):\n    t = t * 2 + c", "10"),
        ("for i in range(int(c[0, 0]) + 3):\n    t = t @ c", "01"),
        ("while t.sum() < 100:\n    t = t + t", "10"),
        ("t = t + 1 if c.sum() > 0 else t - c", "10"),
    ],
)
def test_a_layout_passes_through_branches_and_loops(body, expected, backend):
    function = script(f"{body}\nreturn t", backend)
    result = function(*arguments())
    assert order(result) == expected
    np.testing.assert_allclose(result, script(f"{body}\nreturn t", "interpreter")(*arguments()))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sign", [1, -1])
def test_branches_that_differ_in_layout_keep_their_writes_apart(sign, backend):
    body = "y = t + c if c.sum() > 0 else c + t\ny.reshape(-1).zero_()\nreturn y.sum()"
    c, *rest = arguments()
    assert (script(body, backend)(sign * c, *rest) == 0) == (sign < 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_layout_decides_whether_view_works(backend):
    assert script("return F.layer_norm(t, [4]).view(-1).sum()", backend)(*arguments()) == pytest.approx(0)
    with pytest.raises(RuntimeError, match="allow no view"):
        script("return torch.ones_like(t).view(-1).sum()", backend)(*arguments())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("view", ["x.conj()", "x.mH", "x.H[0]", "x.adjoint()"])
def test_a_write_to_a_conjugate_is_refused_and_not_lost(view, backend):
    x = np.full((2, 2), 1 + 1j)
    with pytest.raises(RuntimeError, match="read-only"):
        opscript.CompilationUnit(f"def f(x): {view}.mul_(2)", backend=backend).f(x)
    resolved = opscript.CompilationUnit(f"def f(x): return {view}.resolve_conj().mul_(2)", backend=backend).f(x)
    assert (resolved == 2 - 2j).all() and (x == 1 + 1j).all()


def test_native_code_for_varying_strides_follows_each_call():
    function, base = opscript.CompilationUnit("def f(x): return x + 1", backend="native").f, np.zeros((40, 40))
    for step in (2, 3, 4, 5):
        x = base[::step, ::step][:4, :4]
        assert order(function(x)) == "01"
    assert order(function(x.T)) == "10"
