"""Each kind of nest on a GPU, against the interpreter."""

import contextlib
import textwrap

import numpy as np
import on_gpu
import pytest
import random_nests
import random_programs
from test_native_integers import levels

import opscript
from opscript.codegen.native.runtime import ptx


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def whole(*shape, below=5, dtype="int64"):
    return np.random.default_rng(sum(shape)).integers(0, below, shape).astype(dtype)


def with_ties_and_nans(*shape):
    x = whole(*shape, below=40, dtype="float32") - 20
    x.flat[::97], x.flat[5::89] = np.nan, -np.inf
    return x


def function(body, count, backend="native"):
    lines = textwrap.dedent(body).strip() if "return" in body else f"return {body}"
    source = f"def f({', '.join('xyzw'[:count])}):\n    F = torch.nn.functional\n{textwrap.indent(lines, '    ')}"
    return opscript.CompilationUnit(source, backend=backend).f


def agree(body, *arguments, tolerance=2e-5):
    """Returns how it ran."""
    want = function(body, len(arguments), "interpreter")(*(np.copy(x, "K") if np.ndim(x) else x for x in arguments))
    native = function(body, len(arguments))
    got = on_gpu.down(native(*on_gpu.up(arguments)))
    for mine, theirs in zip(*(each if isinstance(each, tuple | list) else [each] for each in (got, want)), strict=True):
        np.testing.assert_allclose(mine, theirs, tolerance, tolerance, strict=True)
    report = native.explain(*on_gpu.up(arguments))
    assert "host" not in report, report
    return report


ROWS = {
    "a row to a few lanes": ("x.sum(1), x.min(1).indices", normal(70, 37)),
    "a row to a block": ("x.softmax(1)", normal(3, 2052)),
    "a norm": ("F.layer_norm(x, [96], y, y)", normal(5, 7, 96), normal(96)),
    "columns": ("x.log_softmax(0)", normal(9, 300)),
    "ties": ("x.max(1).values, x.max(1).indices, x.argmin(1)", with_ties_and_nans(6, 300)),
    "a scan": ("x.cumsum(1), x.cummax(1).indices", with_ties_and_nans(3, 700)),
    "a scan of short rows": ("x.cumprod(1), x.cummin(0).values", normal(40, 11)),
    "the best few": ("x.topk(4).indices, x.topk(3, largest=False).indices", with_ties_and_nans(3, 400)),
    "a sort": ("x.sort(1, True).values, x.argsort(1)", with_ties_and_nans(3, 300)),
    "a sort of wide keys": ("x.sort(0).indices", normal(21, 6, dtype="float64")),
    "a transpose": ("x.transpose(1, 2).contiguous() + y", normal(3, 48, 40), normal(48)),
    "bfloat16": ("(x * x + 1).float(), x.max(1).values.float()", normal(64, 128, dtype=opscript.bfloat16)),
    "complex numbers": ("(x * x.conj() + 1j).sum(1), x * x", normal(64, 128, dtype="complex64") * (1 + 2j)),
    "halves": ("(x * x + 1).sum(1), x.t() * 3", normal(64, 128, dtype="float16")),
    "bytes and bools": ("(x + x > 3) & y, (x > 3).any(1)", whole(64, 128, dtype="uint8"), whole(128) > 1),
}
SPLIT = {
    "a long row": ("x.sum(), x.argmax()", whole(9001, below=3000, dtype="float32")),
    "long columns": ("x.mean(0), x.min(0).indices", whole(301, 40, below=200, dtype="float32")),
    "a long scan": ("x.cumsum(1), y.cumsum(0)", whole(2, 5000), whole(300, 40)),
    "a mask": ("x[x > 0], (x > 1).nonzero()", normal(50, 111)),
    "a long sort": ("x.sort(1).indices, y.argsort()", with_ties_and_nans(2, 300), whole(77, below=30)),
    "sums that meet": ("x.index_add(0, y, z)", normal(5, 8), whole(100), normal(100, 8)),
    "writes that meet": ("x.scatter(1, y, z)", normal(3, 5), whole(3, 50), normal(3, 50)),
    "counts": ("x.bincount()", whole(500, below=17)),
    "a product": ("F.linear(x, y, z).relu()", normal(2, 9, 16), normal(12, 16), normal(12)),
    "a batch of products": ("x.transpose(1, 2) @ y[:, :, ::2]", normal(3, 16, 9), normal(3, 16, 20)),
    "a convolution": ("F.conv2d(x, y, z, padding=1, groups=2)", normal(2, 4, 6, 7), normal(6, 2, 3, 3), normal(6)),
}


@pytest.mark.parametrize("name", ROWS)
def test_teams_of_threads(name):
    agree(*ROWS[name])


@pytest.mark.parametrize("name", SPLIT)
def test_what_is_split_or_left_to_cublas(name):
    with on_gpu.small_machine():
        report = agree(*SPLIT[name])
    assert ("cuBLAS" in report) == ("product" in name or "convolution" in name)


def test_a_product_of_halves_sums_in_float32():
    with on_gpu.small_machine():
        x, y = normal(20, 64, dtype="float16"), normal(64, 24, dtype="float16")
        assert "2 cuBLAS calls" in agree("x @ y, x @ y * 2", x, y, tolerance=2e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rare_arguments_need_no_c_library(dtype):
    big, least = np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal
    edges = [
        0.0,
        -0.0,
        1,
        -1,
        2,
        -2,
        3,
        0.5,
        -2.5,
        10,
        1000,
        89,
        710,
        1e7,
        -3e12,
        1e30,
        big,
        least,
        np.inf,
        -np.inf,
        np.nan,
    ]
    x, y = np.array(edges, dtype)[:, None], np.array(edges, dtype)
    names = ("sin", "cos", "sinh", "cosh", "asinh", "acosh", "log10", "lgamma")
    calls = [f"x.{name}()" for name in names] + [
        f"x.{name}(y)" for name in ("pow", "fmod", "hypot", "atan2", "nextafter")
    ]
    body = ", ".join(calls)
    want, got = function(body, 2)(x, y), on_gpu.down(function(body, 2)(*on_gpu.up([x, y])))
    for call, mine, theirs in zip(calls, got, want):
        is_exact = "fmod" in call or "nextafter" in call
        margin = 0 if is_exact else np.finfo(dtype).eps * (64 if "lgamma" in call or "pow" in call else 8)
        np.testing.assert_allclose(
            mine, theirs, margin, margin * ("lgamma" in call) + least * (not is_exact), err_msg=call
        )
        assert (np.signbit(mine) == np.signbit(theirs))[theirs == 0].all(), call


def test_arithmetic_has_the_bits_that_it_has_on_the_cpu():
    f, x = function("(x * x + x / 3 - 0.1).abs().sqrt()", 1), normal(8192)
    assert on_gpu.down(f(on_gpu.up(x))).tobytes() == f(x).tobytes()


def test_sizes_and_addresses_that_spoil_alignment():
    f, data = function("x * 2, x.sum(1)", 1), on_gpu.up(whole(20_000, dtype="float32"))
    for start, length in [(0, 64), (0, 128), (0, 130), (1, 128), (4, 132)]:
        x = data[start : start + 100 * length].view(100, length)
        doubled, sums = on_gpu.down(f(x))
        assert (doubled == on_gpu.down(x) * 2).all() and (sums == on_gpu.down(x).sum(1)).all()


LOOPS = {
    "a thread to each column": """
        out, s = torch.empty_like(x), x[0]
        for t in range(x.size(0)):
            s = 0.9 * s + x[t]
            out[t] = s
        return out
    """,
    "a block for it all": """
        s = x[0]
        for t in range(1, x.size(0)):
            s = (s.unsqueeze(1) + y).max(0).values + x[t] if t % 3 else s.flip(0)
        return s
    """,
    "a team to each row, and a list": """
        h, outs = x, []
        for t in range(x.size(0)):
            h = (h @ y + t).softmax(1)
            outs.append(h)
        return torch.stack(outs)
    """,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_one_kernel(name):
    assert "1 loop in one kernel" in agree(LOOPS[name], normal(30, 40), normal(40, 40))


def test_a_loop_that_fails_on_the_way_keeps_its_writes():
    source = "def f(x, n: int):\n    for t in range(n):\n        x[t * t % 11] += 1\n    return x"
    f, x = opscript.CompilationUnit(source).f, on_gpu.up(np.zeros((6, 3), "float32"))
    assert "loop in one kernel" in f.explain(x, 3)
    with pytest.raises(IndexError):
        f(x, 5)
    assert on_gpu.down(x)[:, 0].tolist() == [2, 2, 0, 0, 2, 0]


def test_values_and_lists_on_the_host():
    body = """
        counts = [0] * 3
        while x.numel() > 3 and x.std() > 0.01:
            x = x[x > x.mean()]
            counts[x.numel() % 3] += int(x.argmax())
        return x, counts
    """
    agree(body, normal(200))


def test_the_kernels_suit_each_architecture(monkeypatch):
    texts, usual = [], ptx.to_ptx
    monkeypatch.setattr(ptx, "to_ptx", lambda text, architecture: usual(texts.append(text) or text, architecture))
    function("(x * 2).softmax(1)", 1)(on_gpu.up(normal(512, 256)))
    for architecture, name in [(75, b"sm_75"), (86, b"sm_80"), (120, b"sm_90")]:
        code = usual(texts[0], architecture)
        assert b".target " + name in code and b"ld.global.nc.v4" in code and b"st.global.v4" in code


@pytest.mark.parametrize("seed", range(3))
def test_random_nests(seed):
    random_nests.check(seed, "cuda")


@pytest.mark.parametrize("seed", range(3))
def test_random_programs(seed):
    with on_gpu.small_machine() if seed % 2 else contextlib.nullcontext():
        report = random_programs.check(seed, ["cuda"])
    assert report is None, report


def test_a_quantized_product_is_exact():
    arguments = levels(np.uint8, 2, 13, 70), levels(np.int8, 70, 33), levels(np.uint8, 13, 1), levels(np.int8, 33)
    agree("torch._quantized_matmul(x, y, z, w)", *arguments, tolerance=0)


def test_a_quantized_convolution_is_exact():
    for weight, groups in ((levels(np.int8, 8, 6, 3, 3), 1), (levels(np.int8, 6, 1, 3, 3), 6)):
        arguments = levels(np.uint8, 2, 6, 7, 7), weight, levels(np.uint8), levels(np.int8, len(weight))
        agree(f"torch._quantized_convolution(x, y, z, w, [2], [1], [1], {groups})", *arguments, tolerance=0)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers_are_carried_split_and_read(dtype):
    x = (normal(9, 40) + 1j * normal(9, 41)[:, 1:]).astype(dtype) / 2
    recurrence = "h = x[0] * 1\nfor i in range(x.size(0)):\n    h = h * x[i] + {}\nreturn h"
    for term in ("1j", "h.mean()"):
        assert "loop in one kernel" in agree(recurrence.format(term), x)
    agree("torch.view_as_real(x.repeat(20, 1)) * 2, x[0, 1].item()", x)
    with on_gpu.small_machine():
        agree("x.sum(), x.flatten().cumsum(0), x[y], x.index_add(0, y, x[y]), x @ x.t()", x, whole(20), tolerance=1e-4)
