"""`opscript.build`: libraries are loaded back as operators, and called from C."""

import itertools
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import opscript
from opscript import nn
from opscript.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs a C compiler")
_serial = itertools.count()

SOURCE = """\
def best(x: Tensor, row: int):
    if row < 0:
        raise ValueError(f"row {row} is negative, 100% of {x.size(0)} times")
    return (x - x[row]).abs().max(dim=1)

def attend(q: Tensor, k: Tensor, scale: float, causal: bool):
    scores = q @ k.t() * scale
    return (scores.tril() if causal else scores).softmax(-1).sin().t()

def mixed(x: Tensor, steps: list[int], pair: tuple[Tensor, int]):
    rows = [x * step for step in steps]
    found = None if pair[1] < 0 else pair[1] * 2
    return rows, [step + 1 for step in steps], (pair[0], "text"), found, x[x > 1]

def bump(x: Tensor, y: Tensor, at: Tensor) -> None:
    x[at] += y[0]

def along(x: Tensor, dim: int):
    return x.sum(dim)

def cube(n: int, name: str = "unused"):
    return n * n * n
"""
UNIT = opscript.CompilationUnit(SOURCE, filename="functions.py")
INPUTS = {
    "best": ["Float(n, m)"],
    "attend": ["Float(n, d)", "Float(m, d)"],
    "mixed": ["Double(n)", None, "(Long(2), int)"],
    "bump": ["Float(n)", "Float(k)", "Long(k)"],
    "along": ["Float(a, b)"],
    "cube": [],
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


def built(folder, source, inputs, **options):
    name = f"built{next(_serial)}"
    opscript.build(source, inputs, namespace=name, out=folder, **options)
    return opscript.library.load_library(folder / f"lib{name}.so")


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return built(tmp_path_factory.mktemp("library"), UNIT, INPUTS)


@pytest.mark.parametrize("n, m, d", [(1, 1, 1), (3, 1, 5), (17, 40, 9), (300, 500, 64)])
def test_symbolic_sizes_take_any_value(library, n, m, d):
    found = library.best(normal(n, m), n - 1)
    np.testing.assert_equal((found.values, found.indices), tuple(UNIT.best(normal(n, m), n - 1)))
    for causal in (False, True):
        arguments = normal(n, d), normal(m, d) + 1, 0.5, causal
        np.testing.assert_allclose(library.attend(*arguments), UNIT.attend(*arguments), atol=1e-5)


@pytest.mark.parametrize("steps, number", [([2, 3, 4], 5), ([], -1)])
def test_lists_tuples_and_optionals_cross(library, steps, number):
    arguments = np.arange(4.0), steps, (np.array([7, 8]), number)
    np.testing.assert_equal(tuple(library.mixed(*arguments)), UNIT.mixed(*arguments))


def test_an_argument_is_written_where_the_schema_says(library):
    x = np.zeros(4, "f")
    assert library.bump(x, np.array([2, 9], "f"), np.array([0, -1])) is None
    assert x.tolist() == [2, 0, 0, 2]


@pytest.mark.parametrize("dim", [0, 1, -1, -2])
def test_an_int_that_chooses_the_code_gets_a_version_for_each_value(library, dim):
    np.testing.assert_allclose(library.along(normal(3, 4), dim), normal(3, 4).sum(dim), atol=1e-5)


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("best", (normal(3, 4), -2), "functions.py:3: ValueError: row -2 is negative, 100% of 3 times"),
        ("best", (normal(3, 4), 3), "functions.py:4: IndexError: index 3 .* size 3"),
        ("best", (np.ones((3, 4)), 0), "'x' must have the dtype float32"),
        ("best", (normal(3), 0), "'x' must have rank 2, not 1"),
        ("best", (normal(0, 2), 0), "size 0 of 'x' must be at least 1, not 0"),
        ("attend", (normal(2, 3), normal(2, 4), 1.0, True), "size 1 of 'k' must be d = 3, not 4"),
        ("bump", (normal(3), normal(1), np.array([3])), "functions.py:16: an index is out of range"),
        ("bump", (*[normal(1)] * 2, np.array([0])), "'x' and 'y' overlap"),
        ("along", (normal(3, 4), 7), "the library was not built for them"),
        ("cube", (2**30,), "functions.py:22: the library cannot go on, because an int outgrows 64 bits"),
    ],
)
def test_a_failure_is_a_status_with_its_place(library, name, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(library, name)(*arguments)


def test_threads_call_at_once(library):
    calls = [(normal(n, 64), normal(200, 64), 0.1, False) for n in range(100, 164)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda call: library.attend(*call), calls))
    np.testing.assert_equal(found, [library.attend(*call) for call in calls])


def test_all_that_is_refused_is_listed_and_nothing_is_written(tmp_path):
    source = "def f(x):\n    print(x)\n    return x\ndef g(x):\n    return torch.linalg.svdvals(x)\n"
    unit = opscript.CompilationUnit(source, filename="f.py")
    with pytest.raises(opscript.VerifyError, match="(?s)f.py:2.*print.*f.py:5.*svdvals"):
        opscript.build(unit, {"f": ["Float(n)"], "g": ["Float(n, n)"]}, namespace="no", out=tmp_path / "new")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        ([], {}, "'x' of best cannot be compiled"),
        (["Float(n, m)", "='a'"], {}, "declared as int"),
        (["Float(n)"], {}, "can only fail"),
        (["Float(n, m)"], {"namespace": "a;b"}, "no identifier"),
        (["Float(n, m)"], {"cpu": "arm"}, "did you mean 'arm64'"),
    ],
)
def test_mistakes_are_named(tmp_path, inputs, options, message):
    with pytest.raises(opscript.Error, match=message):
        opscript.build(UNIT.best, inputs, out=tmp_path, **{"namespace": "no", **options})


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.register_buffer("total", opscript.zeros(8))
        self.register_buffer("history", opscript.zeros(0, 8))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.total += x.sum(0)
        self.history = opscript.cat([self.history, self.mix(x)])[-5:]
        return self.history.mean(0) + self.total / self.calls

    @opscript.jit.export
    def forget(self) -> int:
        self.history = opscript.zeros(0, 8)
        return self.calls


def test_chunks_of_differing_lengths_are_joined(tmp_path):
    unit = opscript.CompilationUnit(
        "def f(x): return torch.cat([x[:, i : i + 4].cumsum(1) for i in range(0, x.size(1), 4)], 1)"
    )
    library = built(tmp_path, unit, {"f": ["Float(n, m)"]})
    for shape in (3, 18), (1, 3), (2, 8):
        np.testing.assert_allclose(library.f(normal(*shape)), unit.f(normal(*shape)), atol=1e-6)


def test_a_model_keeps_its_state_from_call_to_call(tmp_path):
    model = opscript.script(Smoother())
    library = built(tmp_path, model, {"forward": ["Float(n, 8)"], "forget": []})
    for n in (2, 1, 7, 0, 3, 3):
        if n:
            np.testing.assert_allclose(library.forward(normal(n, 8)), model(normal(n, 8)), atol=1e-5)
        else:
            assert library.forget() == model.forget() == 3


MAIN = r"""
#include "counter.h"
#include "demo.h"

int main(void) {
    float data[] = {1, 2, 3, 9, 2, 3, 1, 2};
    int64_t shape[] = {1, 8}, strides[] = {8, 2};
    DLTensor x = {.data = data, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
    opscript_call *call = opscript_call_new();
    counter_state *one = counter_state_new(), *other = counter_state_new();
    const DLTensor *y;
    int64_t calls[2];
    demo_best_result best;
    if (counter_forward(call, one, &x, &y) || counter_forward(call, one, &x, &y) || counter_forget(call, one, calls)
        || counter_forget(call, other, calls + 1) || demo_best(call, &x, 0, &best)) return puts(call->message), 1;
    printf("%d %d %d\n", (int)calls[0], (int)calls[1], (int)best.indices->shape[0]);
    x.strides = strides;
    if (demo_best(call, &x, 0, &best)) puts(call->message);
    if (counter_forget(call, NULL, calls)) puts(call->message);
    counter_state_free(one), counter_state_free(other), opscript_call_free(call);
    return 0;
}
"""


def test_a_program_in_c_links_two_archives_and_has_a_state_for_each_handle(tmp_path):
    opscript.build(UNIT.best, ["Float(n, m)"], namespace="demo", out=tmp_path, static=True, cmake=True)
    inputs = {"forward": ["Float(1, 8)"], "forget": []}
    opscript.build(Smoother(), inputs, namespace="counter", out=tmp_path, static=True)
    (tmp_path / "main.c").write_text(MAIN)
    run(tmp_path, "cc", "-Wall", "-Werror", "main.c", "libdemo.a", "libcounter.a", "-lm", "-lpthread", "-o", "main")
    assert run(tmp_path, "./main").splitlines() == [
        "2 0 1",
        "demo::best: 'x' must be contiguous",
        "counter::forget: the state is NULL",
    ]
    assert "libdemo.a" in (tmp_path / "demoConfig.cmake").read_text()


@pytest.mark.parametrize("is_linked", [True, False])
def test_the_users_kernels_are_called(tmp_path, is_linked):
    name = f"own{next(_serial)}"
    (tmp_path / "ops.txt").write_text(f"{name}::half(int n) -> int\n")
    (tmp_path / "k.c").write_text(
        f'#include "{name}.h"\nint {name}_half(opscript_call *call, int64_t n, int64_t *result) {{\n'
        '    *result = n / 2;\n    return n % 2 ? opscript_fail(call, "%d is odd", (int)n) : 0;\n}\n'
    )
    opscript.generate(tmp_path / "ops.txt", target="c", out=tmp_path)
    sources = [tmp_path / "k.c", tmp_path / f"{name}_glue.c"]
    run(tmp_path, "cc", "-shared", "-fPIC", *sources, "-o", f"lib{name}.so")
    opscript.library.load_library(tmp_path / f"lib{name}.so")
    opscript.library.register_fake(f"{name}::half")(lambda n: n // 2)
    f = opscript.CompilationUnit(f"def f(n: int): return torch.ops.{name}.half(n) + 1").f
    library = built(tmp_path, f, [], link=sources * is_linked)
    assert library.f(8) == 5
    with pytest.raises(RuntimeError, match=f"<string>:1: {name}::half: 7 is odd"):
        library.f(7)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's")
@pytest.mark.parametrize("cpu", ["x86-64", "native"])
def test_other_families_give_the_same(tmp_path, cpu):
    layer = opscript.script(nn.Linear(96, 200))
    found = built(tmp_path, layer, ["Float(n, 96)"], cpu=cpu).forward(normal(30, 96))
    np.testing.assert_allclose(found, layer(normal(30, 96)), atol=1e-5)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("for_c.py").write_text(SOURCE)
    words = [
        "for_c.py:best,along",
        "-i",
        "Float(n, 3)",
        "-i",
        "along:Double(2, n)",
        "-i",
        "along:=1",
        "--typical",
        "n=9",
    ]
    result = CliRunner().invoke(main, ["build", *words, "--namespace", "by_command", "-o", "out"])
    assert result.output.split() == ["out/by_command.h", "out/libby_command.so"]
    assert opscript.library.load_library("out/libby_command.so").along(np.ones((2, 5))).tolist() == [5, 5]
