import importlib
import inspect
import itertools
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import opscript
from opscript import SchemaError

LISTING = """\
- func: bounds(Tensor self, int dim=-1, *, bool keepdim=False) -> (Tensor low, Tensor high)
  doc: The least and the greatest.
  variants: function, method
  dispatch:
    CPU, CUDA: bounds
- func: shift.Scalar(Tensor self, Scalar from) -> Tensor
- func: shift.Tensor(Tensor self, Tensor other) -> Tensor
  tags: [pointwise]
- func: absent() -> ()
"""
KERNELS = """\
def bounds(x, dim, *, keepdim): return x.min(dim, keepdims=keepdim), x.max(dim, keepdims=keepdim)
def shift_Scalar(x, amount): return x + amount
def shift(x, other): return x - other
def echo(text, *rest): return text
"""
# Names that Python, C or the generated code itself use, and a default that would end a string or a comment.
AWKWARD = r"""
echo(str text="\"\"\"*/ \\ ??/ é\n", int l=1, float[] call=[1e+20, 2], Scalar result=-1) -> str
int(int default, float class=0.5) -> (int count, Tensor float)
_library(Tensor[] unsigned, ScalarType? dtype=long) -> Tensor[]
Sequence(Tensor(a!) self, int[2] size=1, *, bool? a_rather_long_name=None, Tensor? and_one_more_of_them=None) -> ()
"""
X = np.arange(6.0).reshape(2, 3)
NUMBERS = itertools.count()


@pytest.fixture
def generate(tmp_path):
    def generate(listing=LISTING, target="python", namespace="demo", **options):
        (tmp_path / "ops.yaml").write_bytes(listing if isinstance(listing, bytes) else listing.encode())
        return opscript.generate(tmp_path / "ops.yaml", target, tmp_path / "out", namespace=namespace, **options)

    return generate


@pytest.fixture
def imported(generate, tmp_path, monkeypatch):
    def imported(listing):
        name = f"generated{next(NUMBERS)}"
        generate(listing, namespace=name, kernels=f"{name}_kernels")
        (tmp_path / "out" / f"{name}_kernels.py").write_text(KERNELS)
        monkeypatch.syspath_prepend(tmp_path / "out")
        return importlib.import_module(name)

    return imported


def test_python_bindings(imported):
    demo = imported(LISTING)
    assert f"{demo.__name__}_kernels" not in sys.modules
    assert str(inspect.signature(demo.bounds)) == "(self, dim=-1, *, keepdim=False)"
    assert demo.bounds.__doc__.startswith("The least and the greatest.")
    assert isinstance(demo.bounds(X), demo.LowHighResult) and demo.bounds(X, 0, keepdim=True).low.shape == (1, 3)
    assert demo.shift(X, from_=1)[0, 0] == 1 and not demo.shift(X, X).any()
    assert opscript.from_numpy(X).bounds().high.tolist() == [2, 5]
    assert pickle.loads(pickle.dumps(demo.shift)) is demo.shift
    with pytest.raises(NotImplementedError, match=r"cannot import \w+_kernels.absent, the kernel of \w+::absent"):
        demo.absent()

    def f(x):
        return demo.shift(x.bounds().high, from_=2)

    assert opscript.script(f)(X).tolist() == [4, 7]


def test_text_from_the_listing_stays_data(imported):
    demo = imported(AWKWARD)
    assert demo.echo() == inspect.signature(demo.echo).parameters["text"].default == '"""*/ \\ ??/ é\n'


@pytest.mark.parametrize("listing", [LISTING, AWKWARD], ids=["usual", "awkward"])
def test_output_passes_ruff(generate, tmp_path, listing):
    generate(listing)
    generate(LISTING, "torch", "for_torch")
    for command in (["check", "--select", "E,F,I,B,UP"], ["format", "--diff"]):
        subprocess.run(
            [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", "out"], cwd=tmp_path, check=True
        )


@pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["g++", "-x", "c++"]], ids=["c", "c++"])
def test_c_output_compiles(generate, tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    generate(AWKWARD, "c")
    flags = ["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run([*compiler, *flags, tmp_path / "out/demo_glue.c"], check=True)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff# mine\r\n\r\n" + LISTING.replace("\n", "  \r\n"),
        LISTING.encode("utf-16"),
        "---\n" + LISTING.replace("absent() -> ()", '"absent()  ->  ()"  # later\n  dispatch:'),
        LISTING.replace("func: bounds(Tensor self, ", "func: >\n    bounds(Tensor self,\n    "),
        LISTING.replace("function, method", "[function, method]").replace("- func: absent", "- absent"),
    ],
    ids=["windows", "utf-16", "quoted", "folded", "flow"],
)
def test_a_listing_as_people_save_it(generate, saved):
    assert len(generate()) == 2
    assert generate(saved, check=True) == []


def test_unchanged_output_is_untouched_and_check_writes_nothing(generate, tmp_path):
    assert len(generate(check=True)) == 2 and not (tmp_path / "out").exists()
    module, _ = generate()
    before = module.stat()
    assert generate() == [] and module.stat().st_ino == before.st_ino
    assert generate(kernels="other") == [module]
    assert sorted(path.name for path in module.parent.iterdir()) == ["demo.py", "demo.pyi"]


@pytest.mark.parametrize(
    ("listing", "target", "message"),
    [
        (LISTING.replace("Tensor other", "Tensr other"), "python", r":7:35: error: unknown type 'Tensr'"),
        ("- func: >\n    f(Tensor x,\n      Tensr y) -> ()", "python", ":3:7: error: unknown type"),
        ("# one a line\nf() -> ()\n\nf() -> int", "python", r":4:1: error: f is listed twice: here and at .*:2:1"),
        ("f(int a, int a) -> ()", "python", ":1:1: error: .* two arguments called 'a'"),
        ("from() -> ()\nfrom_() -> ()", "python", ":2:1: error: .* both called from_"),
        ("__getattr__() -> ()", "python", "cannot have a function called __getattr__"),
        ("- func: f() -> ()\n  func: g() -> ()", "python", ":2:3: error: 'func' is given twice"),
        ("- name: f", "python", ":1:3: error: this entry has no 'func'"),
        ("func: f() -> ()", "python", "a listing is a list"),
        ("- func: f() -> ()\n\tvariants: method", "python", ":2:1: error: this is not valid YAML"),
        ("- func: f() -> ()\n  variants: methods", "python", "(?s):2:13: .*did you mean 'method'"),
        ("- func: f() -> ()\n  dispatch: {CPU: 'a\"); b(\"'}", "python", ":2:19: .* is not a dotted path"),
        ("- func: f() -> ()\n  dispatch: {CPU: demo.f}", "python", "take the place of the kernels' module"),
        ("- " * 100_000, "python", "limit of 100"),
        ("# nothing", "python", "lists no operators"),
        (b"f(str s='caf\xe9') -> ()", "python", ":1: this is not UTF-8"),
        ("f(Dict(str, int) table) -> ()", "c", r"argument 'table' of type Dict\(str, int\)"),
        ("f() -> complex", "c", "cannot return type complex"),
        ("f(int[](a!) sizes) -> ()", "c", "can write only to tensors"),
        ("f(int[](a!) sizes) -> ()", "torch", "a write to the container"),
        ("- func: f() -> ()\n  dispach: {CPU: g}", "python", "(?s):2:3: .*did you mean 'dispatch'"),
        ("- fucn: f() -> ()", "python", "(?s):1:3: .*did you mean 'func'"),
        ("- func: f() -> ()\n  dispatch: {CPU: {flaot32: g}}", "c", "(?s):2:.*did you mean 'float32'"),
        ("- func: f() -> ()\n  dispatch: {CPU: {half, float: g}}", "c", "'half' has no kernel"),
        ("- func: f() -> ()\n  dispatch: {CPU: {half: g, float: k.g}}", "c", "both in C and in Python"),
        ("- func: f() -> ()\n  dispatch: {CPU: switch}", "c", "cannot be called switch"),
        ("f() -> ()", ["c", "python"], "--library"),
        ("f.a() -> ()\nf_a() -> ()", "c", ":2:1: .* both need the C name demo_f_a"),
        ("f(SymFloat x) -> ()", "torch", "cannot take the type SymFloat"),
        ("f(float x=inf) -> ()", "torch", "cannot take the default float x=inf"),
        ("f(int in) -> ()", "torch", "cannot take the name 'in'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_names_its_place_and_writes_nothing(generate, tmp_path, listing, target, message):
    with pytest.raises(SchemaError, match=message):
        generate(listing, target)
    assert not (tmp_path / "out").exists()


def test_each_namespace_gets_its_module(generate):
    assert [path.name for path in generate("a::f() -> ()\nb::f() -> ()", "torch", None)] == ["a.py", "b.py"]
    with pytest.raises(SchemaError, match="--namespace"):
        generate("f() -> ()", namespace=None)
