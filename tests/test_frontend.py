"""Where source comes from, what is refused and how, the shape of graphs, and large programs."""

import ast
import enum
import linecache
import runpy
import sys
import traceback
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import opscript
from opscript import CompilationUnit, ScriptError, Tensor, jit, script
from opscript.jit.frontend.records import record
from opscript.jit.runtime.function import BACKENDS

X = np.arange(6, dtype=np.float32).reshape(2, 3)
backends = pytest.mark.parametrize("backend", BACKENDS)


def load(tmp_path, text, name="module.py"):
    path = tmp_path / name
    path.write_bytes(text.encode())
    return runpy.run_path(str(path))


def kinds(function):
    return [node.kind for node in function.graph.nodes() if node.kind != "prim::Constant"]


@pytest.mark.parametrize(
    "edited",
    [
        "def f(n: int):\n    return n + 1000\n",
        "def f(n: int):\n    return n - 1\n",
        "def g(n: int):\n    return n + 1\n",
        "\n\ndef f(n: int):\n    return -7\n",
        "def f(n: int:\n",
    ],
)
def test_an_edited_file_is_refused(tmp_path, edited):
    f = load(tmp_path, "def f(n: int):\n    return n + 1\n")["f"]
    (tmp_path / "module.py").write_text(edited)
    with pytest.raises(ScriptError, match="changed"):
        script(f)


def test_a_file_that_is_loaded_again_is_read_again(tmp_path):
    assert script(load(tmp_path, "def f(n: int):\n    return n + 1\n")["f"])(1) == 2
    assert script(load(tmp_path, "def f(n: int):\n    return n + 100\n")["f"])(1) == 101


@pytest.mark.parametrize("lines", [[], ["print('the text of python -c')\n"]])
def test_a_function_with_no_source_points_to_strings(monkeypatch, lines):
    monkeypatch.setitem(linecache.cache, "<string>", (0, None, lines, "<string>"))
    namespace = {}
    exec("def f(x): return x", namespace)
    with pytest.raises(ScriptError, match="CompilationUnit"):
        script(namespace["f"])


def test_a_cell_compiled_one_statement_at_a_time(monkeypatch):
    text, name, namespace = "import math\ndef f(v: float):\n    return math.sqrt(v) if v else 0.0\n", "<cell-1>", {}
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    assert script(namespace["f"])(9.0) == 3.0


def test_asserts_that_pytest_has_rewritten():
    def positive(n: int):
        assert n > 0, "must be positive"
        return n

    assert script(positive)(2) == 2
    with pytest.raises(AssertionError, match="must be positive"):
        script(positive)(0)


def test_lambdas_that_share_a_line():
    double, negate, nested = lambda x: x * 2, lambda x: -x, lambda: lambda x: x + 1
    assert [script(f)(X)[0, 1] for f in (double, negate, nested())] == [2, -1, 2]


def test_a_string_keeps_its_indentation():
    def text():
        return """a
        b"""

    assert script(text)() == text()
    assert CompilationUnit('\n    def f():\n        return """a\n    b"""\n').f() == "a\n    b"


def test_other_encodings_of_a_file(tmp_path):
    f = load(tmp_path, "\ufeffdef f(α: int):\r\n\treturn len('café') + α\r\n")["f"]
    assert script(f)(α=1) == 5


def test_columns_count_characters():
    with pytest.raises(ScriptError) as caught:
        CompilationUnit("def f():\n    return 'ééé' + missing\n")
    assert str(caught.value).splitlines()[:3] == [
        "<string>:2:20: error: 'missing' is not defined",
        "    2 |     return 'ééé' + missing",
        "      |                    ^^^^^^^",
    ]


def test_a_local_alias_in_a_postponed_annotation_is_named(tmp_path):
    text = "from __future__ import annotations\ndef make():\n Count = int\n def f(n: Count): return n\n return f\n"
    with pytest.raises(ScriptError, match="'Count'"):
        script(load(tmp_path, text)["make"]())


def test_decorators_see_the_names_that_they_are_defining():
    @script
    def factorial(n: int) -> int:
        return 1 if n < 2 else n * factorial(n - 1)

    @script
    class Counter:
        def __init__(self, count: int):
            self.count = count

        def following(self) -> "Counter":
            return Counter(self.count + 1)

    assert factorial(21) == 51090942171709440000
    assert script(lambda: Counter(1).following().count)() == 2


def test_scripting_a_class_checks_its_methods():
    class Broken:
        def get(self, n: int):
            return n.upper()

    with pytest.raises(ScriptError, match="upper"):
        script(Broken)


LOG, WEIGHTS = [], np.ones(3, np.float32)


@backends
def test_globals_are_shared(backend):
    def f(x):
        LOG.append(len(LOG))
        return x * WEIGHTS

    LOG.clear()
    WEIGHTS[:] = 1
    scripted = script(f, backend=backend)
    assert scripted(X).sum() == 15
    WEIGHTS[:] = 2
    assert scripted(X).sum() == 30 and LOG == [0, 1]


@backends
def test_a_traceback_shows_the_line(backend):
    def pick(xs: list[int], i: int):
        return xs[i] + 1

    with pytest.raises(IndexError) as caught:
        script(pick, backend=backend)([1], 4)
    assert "xs[i] + 1" in "".join(traceback.format_exception(caught.value))


def test_a_callback_is_held_to_its_annotation():
    @jit.ignore
    def liar(x: np.ndarray) -> int:
        return str(type(x))

    with pytest.raises(TypeError, match="'liar' returned str"):
        script(lambda x: liar(x))(X)


def test_print(capsys):
    CompilationUnit("def f(n: int): print('n', n, [n], sep='|', end='!')").f(3)
    assert capsys.readouterr().out == "n|3|[3]!"


@backends
def test_warn(backend):
    with pytest.warns(FutureWarning, match="3 is odd"):
        script(lambda n=3: warnings.warn(f"{n} is odd", FutureWarning, stacklevel=2), backend=backend)()


def test_a_source_string_has_classes_constants_and_imports():
    unit = CompilationUnit("""
        import torch.nn.functional as G
        from torch import relu
        from functools import reduce
        GAIN = 2 * math.pi

        class Span(NamedTuple):
            start: int
            stop: int = 4
            def length(self): return self.stop - self.start

        class Mode(Enum):
            A = 1
            B = 2

        @dataclass(frozen=True)
        class Options:
            mode: Mode
            span: Optional[Span] = None

        class Box:
            def __init__(self, n: int): self.n = n
            def __lt__(self, other: "Box"): return self.n < other.n
            @property
            def double(self): return self.n * 2

        def f(x, k: float = -GAIN, dtype: torch.dtype = torch.int32):
            options = Options(Mode.B, Span(1))
            assert options.span is not None
            return g(relu(G.relu(x))).to(dtype), options.span.length(), sorted([Box(3), Box(1)])[0].double, k

        def g(x): return x * GAIN
    """)
    result = unit.f(X)
    assert result[0].tolist() == [[0, 6, 12], [18, 25, 31]] and result[1:] == (3, 2, -2 * np.pi)
    unit.define("def h(s: Span): return s._replace(start=0)")
    assert unit.h(unit.Span(2)) == unit.Span(0, 4) and unit.Box(2).double == 4


class Span(NamedTuple):
    start: int
    stop: int


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


def _needs_int(n: int):
    return n.upper()


REFUSED = [
    ("n: int", "yield n", "'yield' is not supported.*append"),
    ("n: int", "import antigravity", "cannot import.*top of the module"),
    ("n: int", "class C: pass", "class inside a function"),
    ("n: int", "global G; G = n", "global 'G'"),
    ("n: int", "return b'x'", "bytes"),
    ("x: Tensor", "return np.tanh(x)", "takes arrays, not tensors"),
    ("x: Tensor", "return np.concatenate([x, x])", "annotate it as np.ndarray"),
    ("x", "return open('f')", "'open' cannot be called.*ignore"),
    ("x", "return opscript.sofmax(x, 0)", "did you mean 'softmax'"),
    ("n: int", "return _needs_int(n)", "no attribute 'upper'.*called from"),
    ("n: int", "return n + 'a'", "'\\+' cannot take int and str"),
    ("n: int", "return n < 'a'", "'<' cannot take int and str"),
    ("n: int | None", "return -n", "may be None"),
    ("n: int | None", "return [1][n]", "may be None"),
    ("x: Tensor | None", "return x + 1", "'x' may be None"),
    ("x: Tensor | None", "return x[0]", "'x' may be None"),
    ("x: Tensor | None", "return x.shape", "'x' may be None"),
    ("x: Tensor | int", "return x.sum()", "isinstance"),
    ("xs: list[int] | None", "return len(xs)", "may be None"),
    ("xs: list[int] | None", "for v in xs: pass", "may be None"),
    ("n: int", "xs = [n]; xs.append('a')", "must be int, not str"),
    ("n: int", "xs = []; xs.append(n); xs.append('a')", "must be int, not str"),
    ("xs: list[int]", "xs.append(0.5)", "must be int, not float"),
    ("xs: list[int]", "xs[0] = None", "must be int"),
    ("d: dict[str, int]", "return d[0]", "must be str"),
    ("xs: list[int]", "ys: list[int | None] = xs", "'ys' must be"),
    ("n: int", "k: int = 0; k = 'a'", "'k' must be int, not str"),
    ("n: int", "xs: list[int] = [n, 0.5]", "must be int, not float"),
    ("n: int", "if n: k = 1\n    return k", "'k' may be unset.*before the 'if' on line"),
    ("n: int", "while n: k = n = 0\n    return k", "'k' may be unset"),
    ("n: int", "try: k = 1 // n\n    except Exception: return k", "'k' may be unset"),
    ("n: int", "k = 0\n    for _ in range(n): print(k); del k", "'k' may be unset"),
    ("n: int", "t = ()\n    for _ in range(n): t = [t]\n    return t", "limit"),
    ("n: int", "return n(1)", "cannot be called"),
    ("n: int", "raise n", "only an exception"),
    ("n: int", "return math", "cannot be used as a value"),
    ("n: int", "a, b = n", "cannot be iterated"),
    ("n: int", "return len(n)", "len"),
    ("x", "return x.item()[0]", "cannot take .Scalar"),
    ("n: int", "return getattr(n, str(n))", "constant"),
    ("n: int", "return f(**{str(n): 1})", "keys that are known"),
    ("n: int", "d = {'n': 1}; d['n'] = 2; return f(**d)", "keys that are known"),
    ("s: Span", "s[0] = 1", "cannot be assigned"),
    ("s: Span", "return s._replace(end=1)", "'end'"),
    ("s: Span", "return Span('a', 1)", "'start' must be int"),
    ("s: Span | None", "return s.start", "may be None"),
    ("m: Mode", "return m.title", "no attribute 'title'"),
    ("v: object", "return v + 1", "Any"),
    ("t: dict[Tensor, int]", "pass", "cannot be a key"),
    ("x: Tensor", "return {x: 1}", "cannot be a key"),
    ("n: int = 'a'", "pass", "default of 'n' must be int"),
]


@pytest.mark.parametrize(("parameters", "body", "message"), REFUSED, ids=[f"{p}: {body}" for p, body, _ in REFUSED])
def test_refused(tmp_path, parameters, body, message):
    path = tmp_path / "refused.py"
    path.write_text(f"import math\ndef f({parameters}):\n    {body}\n")
    names = {"np": np, "opscript": opscript, "Tensor": Tensor, "Span": Span, "Mode": Mode, "_needs_int": _needs_int}
    with pytest.raises(ScriptError, match=f"(?s)refused.py:\\d+:\\d+.*{message}|{message}.*refused.py:\\d+:\\d+"):
        script(runpy.run_path(str(path), names)["f"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(n: int) -> int:\n    if n: return 1", "without returning int"),
        ("def f(x: Tensr): pass", "'Tensr' is not defined"),
        ("def f(x):\n    return (", "<string>:2:12"),
        ("import os", "cannot import 'os'"),
        ("print(1)", "only functions, classes"),
        ("def f(n: int): return g(n)\ndef g(t):\n    return g((t, t))", "limit"),
        ("def f(): break", "not inside a loop"),
    ],
)
def test_refused_source(source, message):
    with pytest.raises(ScriptError, match=message):
        CompilationUnit(source)


def test_a_loop_carries_only_what_is_needed():
    f = CompilationUnit("""
        def f(x, n: int):
            scratch, k = x, 2
            for i in range(n):
                scratch = x * k
                x = scratch + i
            return x
    """).f
    (loop,) = [node for node in f.graph.nodes() if node.blocks]
    assert kinds(f) == ["py::range", "prim::For", "aten::mul", "aten::add"]
    assert [value.name for value in loop.blocks[0].parameters] == ["i", "x"]


def test_cells_appear_only_where_they_are_needed():
    unit = CompilationUnit("""
        def unread(n: int):
            try:
                n = 1 // n
            except ZeroDivisionError:
                return -1
            return n
        def called(n: int):
            g = lambda: n
            n += 1
            return g()
    """)
    assert not {"py::store", "prim::Closure"} & {*kinds(unit.unread), *kinds(unit.called)}


def depth(block):
    return 1 + max((depth(inner) for node in block.body for inner in node.blocks), default=0)


def nested_ifs(count):
    return "".join(f"{' ' * (i + 1)}if n > {i}:\n" for i in range(count)) + f"{' ' * (count + 1)}n = -n\n return n"


LARGE = {
    "statements": (" n = n + 1\n" * 3000 + " return n", 0, 3000),
    "returns": ("".join(f" if n == {i}: return {-i}\n" for i in range(1000)) + " return 1", 999, -999),
    "elifs": (
        " if n < 0: k = 0\n" + "".join(f" elif n == {i}: k = {-i}\n" for i in range(2000)) + " else: k = 1\n return k",
        1999,
        -1999,
    ),
    "cases": (" match n:\n" + "".join(f"  case {i}: n = {-i}\n" for i in range(1000)) + " return n", 999, -999),
    "terms": (" return " + " + ".join(["n"] * 2900), 2, 5800),
    "conditions": (" return " + " and ".join(["n"] * 1000), 2, 2),
    "methods": (" return str(n)" + ".strip()" * 1000, 2, "2"),
    "signs": (" return " + "-" * 1000 + "n", 2, 2),
    "empty lists": ("".join(f" x{i} = []; x{i}.append(n)\n" for i in range(500)) + " return x499", 2, [2]),
    "nesting": (nested_ifs(98), 200, -200),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_programs(name):
    body, argument, expected = LARGE[name]
    limit = sys.getrecursionlimit()
    f = CompilationUnit(f"def f(n: int):\n{body}", backend="interpreter").f
    assert f(argument) == expected and sys.getrecursionlimit() == limit
    assert name == "nesting" or depth(f.graph) < 12


def test_a_long_chain_of_calls():
    source = "".join(f"def f{i}(n: int): return f{i + 1}(n) + 1\n" for i in range(150)) + "def f150(n: int): return n"
    assert CompilationUnit(source, backend="python").f0(0) == 150


def test_an_expression_beyond_pythons_limit():
    with pytest.raises(ScriptError, match="limit"):
        CompilationUnit("def f(n: int): return " + " + ".join(["n"] * 100_000))


def test_a_record_is_frozen_and_compared_by_its_fields_from_its_first_instance():
    @record
    class Point:
        x: int
        y: int = 2

    first = Point(1)
    assert (first, hash(first)) == (Point(1, y=2), hash(Point(1, 2)))
    assert first != Point(1, 3)
    with pytest.raises(AttributeError):
        first.x = 3


def test_a_name_that_is_declared_a_list_may_be_given_to_the_joined_tensor():
    source = "def f(x: Tensor):\n    rows: list[Tensor] = [x, x]\n    rows = torch.cat(rows)\n    return rows + 1"
    assert opscript.CompilationUnit(source).f(np.zeros(1)).tolist() == [1, 1]
