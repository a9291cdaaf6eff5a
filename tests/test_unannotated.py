"""Parameters with no annotation take their types from the call."""

import io
import math
import pickle

import numpy as np
import pytest

import opscript
from opscript import CompilationUnit, ScriptError
from opscript.jit.runtime.function import BACKENDS

ROW = np.arange(6)
AS_ARRAY, AS_TENSOR = pytest.approx(np.std(ROW)), pytest.approx(np.std(ROW, ddof=1))
backends = pytest.mark.parametrize("backend", BACKENDS)


def in_module(tmp_path, source):
    (path := tmp_path / "module.py").write_text(source)
    exec(compile(source, str(path), "exec"), names := {})
    return opscript.script(names["f"], backend="python")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(x): return (x * 1.0).std()", AS_ARRAY),
        ("import opscript\ndef f(x): return (x * 1.0).std()", AS_ARRAY),
        ("from opscript import Tensor\ndef f(x): return (x * 1.0).std()", AS_TENSOR),
        ("import opscript\ndef f(x): return opscript.mul(x, 1.0).std()", AS_TENSOR),
        ("def f(x): return x.float().std()", AS_TENSOR),
        ("def f(x): return (x * 1.0).std(dim=0)", AS_TENSOR),
        ("from opscript import Tensor\nimport numpy as np\ndef f(x): return np.abs(x).std()", AS_ARRAY),
        ("from opscript import Tensor\nfrom numpy import abs\ndef f(x): return abs(x).std()", AS_ARRAY),
    ],
)
def test_the_names_that_a_function_uses_decide_what_an_array_is(tmp_path, source, expected):
    assert in_module(tmp_path, source)(ROW) == expected


def test_a_source_string_means_tensors_unless_it_uses_numpy():
    unit = CompilationUnit("import numpy as np\ndef f(x): return (x * 1.0).std()\ndef g(x): return np.abs(x).std()")
    assert (unit.f(ROW), unit.g(ROW)) == (AS_TENSOR, AS_ARRAY)


@backends
@pytest.mark.parametrize("step", [1, -1])
def test_each_call_has_its_own_types(backend, step):
    def f(x, times=2):
        return x * times

    scripted = opscript.script(f, backend=backend)
    calls = [(3,), (2**70,), (1.5, 2.5), ("ab",), ([1],), ((1, "a"),), (np.float32(2),), (ROW, 0.5), (True, np.int8(3))]
    for arguments in calls[::step] * 2:
        assert repr(scripted(*arguments)) == repr(f(*arguments))
    assert scripted(times=3, x="a") == "aaa"


@backends
@pytest.mark.parametrize("step", [1, -1])
def test_a_tensor_stays_a_tensor(backend, step):
    scripted = opscript.script(lambda x: x.std(), backend=backend)
    for x, expected in [(opscript.from_numpy(ROW * 1.0), AS_TENSOR), (ROW * 1.0, AS_ARRAY)][::step] * 2:
        assert float(scripted(x)) == expected


@backends
def test_a_function_that_suits_no_array_waits_for_its_call(backend):
    @opscript.script(backend=backend)
    def f(words, table, found):
        for word in words.split():
            found.append(table.get(word, 0))

    found = []
    f("a b", {"a": 1}, found)
    f("a", {"a": 2}, found)
    assert found == [1, 0, 2]
    with pytest.raises(ScriptError, match="is called with words: int") as refusal:
        f(1, {}, [])
    assert isinstance(refusal.value, TypeError)


def test_an_error_that_no_types_would_mend_is_raised_at_once():
    with pytest.raises(ScriptError, match="did you mean 'softmax'"):
        CompilationUnit("def f(x, y): return x.sofmax(y)")


@backends
def test_a_function_that_is_passed_is_compiled_in(backend):
    def euler(slope, y, steps):
        for _ in range(steps):
            y = y + 0.5 * slope(y)
        return y

    scripted = opscript.script(euler, backend=backend)
    for slope in (lambda y: -y, np.cos, opscript.script(lambda y: y * y)) * 2:
        np.testing.assert_allclose(scripted(slope, ROW / 8, 3), euler(slope, ROW / 8, 3))
    assert scripted(math.exp, 0.0, 1) == 0.5
    assert backend != "native" or "  python  " not in scripted.explain(np.cos, ROW / 8, 3)


def test_a_script_calls_one_for_the_types_that_it_has():
    double = opscript.script(lambda x: x + x)

    @opscript.script
    def f(a: np.ndarray):
        return double(a[1]), double("a"), double(2)

    assert repr(f(ROW)) == "(np.int64(2), 'aa', 4)"


def test_later_calls_see_the_names_that_the_first_one_saw():
    scale = 2
    scripted = opscript.script(lambda x: x * scale)
    scale = 3
    assert scripted(1.0) == 2


def test_a_file_keeps_the_types_that_were_compiled_and_takes_numbers_for_arrays():
    def f(x, y):
        return x + y

    scripted, file = opscript.script(f), io.BytesIO()
    assert scripted("a", "b") == "ab"
    opscript.save(scripted, file)
    file.seek(0)
    for loaded in (opscript.load(file), pickle.loads(pickle.dumps(scripted))):
        for arguments in [("c", "d"), (ROW, ROW), (ROW, 0.5), (1, 2)]:
            assert repr(loaded(*arguments)) == repr(f(*arguments))
        with pytest.raises(TypeError, match="argument 'x'"):
            loaded([1], [2])
