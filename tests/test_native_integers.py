"""Products of 8-bit integers are exact, whichever instructions multiply them."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from test_native_process import child

import opscript

RANDOM = np.random.default_rng(0)
MATMUL = "def f(a, b, a_zero, b_zero): return torch._quantized_matmul(a, b, a_zero, b_zero)"


def levels(dtype, *shape):
    """Mostly the extremes, where an instruction that saturates would show."""
    limits = np.iinfo(dtype)
    anywhere = RANDOM.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.where(
        RANDOM.random(shape) < 0.5, anywhere, RANDOM.choice(np.array([limits.min, limits.max], dtype), shape)
    )


def product(a, b, a_zero, b_zero):
    return (a.astype(int) - a_zero) @ (b.astype(int) - b_zero)


def convolution(x, weight, x_zero, weight_zero, stride, padding, groups):
    x = np.pad(x.astype(int) - x_zero, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = sliding_window_view(x, weight.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    filters = weight.astype(int) - weight_zero.reshape(-1, 1, 1, 1)
    pairs = zip(np.split(windows, groups, 1), np.split(filters, groups))
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)


def with_constants(source, *constants):
    """A function of its first argument alone, whose weights can be packed ahead."""
    return opscript.jit.freeze(Holder(opscript.CompilationUnit(source).f, *constants).eval())


class Holder(opscript.nn.Module):
    def __init__(self, function, weight, x_zero, weight_zero):
        super().__init__()
        self.function = function
        for name, value in {"weight": weight, "x_zero": x_zero, "weight_zero": weight_zero}.items():
            self.register_buffer(name, opscript.tensor(value))

    def forward(self, x):
        return self.function(x, self.weight, self.x_zero, self.weight_zero)


def check(function, arguments, expected):
    result = np.asarray(function(*arguments))
    assert "loop nest" in str(function.explain(*arguments))
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, expected)


def check_products(dtypes, rows, depth, columns):
    a, b = levels(dtypes[0], 2, rows, depth), levels(dtypes[1], depth, columns)
    zeros = levels(dtypes[0], rows, 1), levels(dtypes[1], columns)
    check(with_constants(MATMUL, b, *zeros), [a], product(a, b, *zeros))
    b = np.asfortranarray(b) if rows % 2 else b
    check(opscript.CompilationUnit(MATMUL, backend="native").f, [a, b, *zeros], product(a, b, *zeros))


def check_small_weights():
    """Up to 64, a pair of products fits in 16 bits."""
    for reach, (dtype, middle), columns in itertools.product((64, 65), (("int8", 0), ("uint8", 128)), (3, 50)):
        a, b = levels("uint8", 9, 70), (RANDOM.choice([-reach, reach], (70, columns)) + middle).astype(dtype)
        zeros = np.array(7, "uint8"), np.array(middle, dtype)
        check(with_constants(MATMUL, b, *zeros), [a], product(a, b, *zeros))


@pytest.mark.parametrize("disabled", ["avx512vnni", "avx512,avxvnni", "avx,fma,f16c"])
def test_small_weights_never_saturate(disabled):
    child("import test_native_integers as tests; tests.check_small_weights()", OPSCRIPT_DISABLE_FEATURES=disabled)


def check_convolution(dtypes, channels, filters, taps, stride, padding, groups):
    x, weight = levels(dtypes[0], 2, channels, 9, 11), levels(dtypes[1], filters, channels // groups, taps, taps)
    zeros = levels(dtypes[0]), levels(dtypes[1], filters) * np.array(taps % 2, dtypes[1])
    source = (
        f"def f(x, w, a, b): return torch._quantized_convolution(x, w, a, b, [{stride}], [{padding}], [1], {groups})"
    )
    expected = convolution(x, weight, *zeros, stride, padding, groups)
    check(with_constants(source, weight, *zeros), [x], expected)
    np.testing.assert_array_equal(
        opscript.CompilationUnit(source, backend="interpreter").f(x, weight, *zeros), expected
    )


DTYPES = list(itertools.product([np.uint8, np.int8], repeat=2))
PRODUCTS = list(zip(itertools.cycle(DTYPES), *zip((13, 300, 70), (8, 64, 128), (1, 515, 33), (40, 7, 3), (6, 1024, 1))))
CONVOLUTIONS = [
    (DTYPES[1], 3, 20, 3, 2, 1, 1),
    (DTYPES[3], 16, 64, 2, 1, 1, 1),
    (DTYPES[0], 8, 17, 1, 2, 0, 1),
    (DTYPES[2], 12, 32, 3, 1, 1, 2),
    (DTYPES[1], 24, 24, 3, 1, 1, 24),
    (DTYPES[1], 1, 16, 5, 1, 2, 1),
]


@pytest.mark.parametrize("case", PRODUCTS)
def test_a_product_is_exact(case):
    check_products(*case)


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution_is_exact(case):
    check_convolution(*case)


def test_sizes_may_change_from_call_to_call():
    f = opscript.CompilationUnit(MATMUL, backend="native").f
    for rows, depth, columns in [(9, 40, 20), (11, 45, 37), (30, 130, 50), (5, 3, 18), (4, 0, 3)]:
        arguments = levels(np.uint8, rows, depth), levels(np.int8, depth, columns), levels(np.uint8), levels(np.int8)
        np.testing.assert_array_equal(f(*arguments), product(*arguments))


@pytest.mark.parametrize("disabled", ["avx512", "avx512vnni", "avx512,avxvnni", "avx"])
def test_every_instruction_set_is_exact(disabled):
    code = "import test_native_integers as t; t.check_products(*t.PRODUCTS[0]); t.check_convolution(*t.CONVOLUTIONS[0])"
    child(code, OPSCRIPT_DISABLE_FEATURES=disabled)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones((2, 2)), *[np.ones((2, 2), np.int8), np.array(0.0), np.array(0, np.int8)]], "8-bit integers"),
        ([*[np.ones((2, 2), np.int8)] * 2, np.zeros(2, np.int8), np.array(0, np.int8)], "zero point of shape"),
        ([*[np.ones((2, 2), np.int8)] * 2, np.array(0, np.uint8), np.array(0, np.int8)], "zero point of uint8"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        opscript.CompilationUnit(MATMUL).f(*arguments)


MAIN = """#include <stdio.h>
#include "bytes.h"

int main(void) {
    static unsigned char data[ROWS * DEPTH];
    int64_t shape[] = {ROWS, DEPTH};
    DLTensor x = {.data = data, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLUInt, 8, 1}, .shape = shape};
    const DLTensor *y;
    opscript_call *call = opscript_call_new();
    if (!fread(data, sizeof data, 1, stdin)) return 1;
    if (bytes_forward(call, bytes_state_new(), &x, &y)) return puts(call->message), 1;
    return !fwrite(y->data, 4 * y->shape[0] * y->shape[1], 1, stdout);
}
"""


@pytest.mark.skipif(not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])), reason="no emulator for Arm")
@pytest.mark.parametrize("cpu", ["arm64", "arm64-dotprod"])
def test_arm_is_exact(cpu, tmp_path):
    a, b, zeros = levels(np.uint8, 13, 300), levels(np.int8, 300, 70), (levels(np.uint8), levels(np.int8, 70))
    model = Holder(opscript.CompilationUnit(MATMUL).f, b, *zeros).eval()
    opscript.build(model, ["Byte(n, 300)"], namespace="bytes", out=tmp_path, cpu=cpu, static=True)
    (tmp_path / "main.c").write_text(MAIN)
    compiler = "aarch64-linux-gnu-gcc -static -DROWS=13 -DDEPTH=300 main.c libbytes.a -lm -o main"
    subprocess.run(compiler.split(), cwd=tmp_path, check=True)

    def emulate(processor):
        return subprocess.run(
            ["qemu-aarch64", "-cpu", processor, tmp_path / "main"], input=a.tobytes(), capture_output=True
        ).stdout

    expected = product(a, b, *zeros).astype(np.int32).tobytes()
    assert emulate("max") == expected
    assert emulate("cortex-a53") == expected if cpu == "arm64" else b"has no dotprod" in emulate("cortex-a53")
