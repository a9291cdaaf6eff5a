"""What real libraries write: type comments, loose annotations, and code on paths that calls do not take."""

import cmath
import contextlib
import logging
import math
import os
import runpy
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import opscript
from opscript import CompilationUnit, ScriptError, Tensor, jit, script

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LOGGER = logging.getLogger(__name__)


def scripted(tmp_path, text):
    (tmp_path / "module.py").write_text(text)
    return script(runpy.run_path(str(tmp_path / "module.py"))["f"], backend="python")


@pytest.mark.parametrize(
    "text",
    [
        "import os  # type: ignore\ndef f(n: int, k: int):  # type: ignore[misc]\n    return n + k  # type: ignore\n",
        "A = [\n# type: either\n1]\ndef f(n, k):\n    # type: (int, int) -> int\n    return n + k\n",
        "def f(n, k):\n    # type: (int, int)\n    return n + k\n",
        "def f(n, k):  # type: (int, Optional[int]) -> int  # noqa\n    return n + (k or 0)\n",
        "def f(n, k):\n    'Adds.'\n    # type: (int, int) -> int\n    return n + k\n",
        "def f(n,  # type: int\n      k,  # type: int\n      ):\n    # type: (...) -> int\n    return n + k\n",
        "def f(n,  # type: int\n      k   # type: int\n      ):\n    return n + k\n",
        "def f(n: int, k: int):\n    # type: of no concern\n    s = n  # type: a guess\n    return s + k\n",
        "def f(n: int, k: int):\n    s = '# type: (str, str)'\n    t = [n]  # type: List[Any]\n    return n + k\n",
        "def f(n: 'int', k: 'Union[int, Missing]'):\n    return n + k\n",
    ],
)
def test_types_in_comments_and_text(tmp_path, text):
    assert scripted(tmp_path, text)(1, 2) == 3


def test_a_comment_declares_a_variable(tmp_path):
    with pytest.raises(ScriptError, match="must be int"):
        scripted(tmp_path, "def f():\n    xs = []  # type: List[int]\n    xs.append(0.5)\n")


def test_annotations_of_classes_and_globals(tmp_path):
    text = """
import typing
NAMES: list[str] = []
class Pair(typing.NamedTuple):
    count: int
def f(n: int):
    return Pair(n).count + len([name.upper() for name in NAMES])
"""
    assert scripted(tmp_path, text)(2) == 2


@pytest.mark.parametrize("body", ["hash(x)", "hash((x, 1))", "{x}", "{(x, 1): 2}", "{y: 1 for y in [x]}", "set([x])"])
def test_a_tensor_is_not_hashed(body):
    with pytest.raises(ScriptError, match="a tensor cannot be"):
        CompilationUnit(f"def f(x: Tensor): return {body}")


def test_what_no_type_of_argument_mends_is_refused_at_once():
    with pytest.raises(ScriptError, match="attributes of tuples"):
        CompilationUnit("def f(x): return (x, x).nothing")
    with pytest.raises(ScriptError, match="an array cannot be hashed"):
        opscript.script(lambda x: hash(np.abs(x)))
    assert CompilationUnit("def f(make): return make() + 1").f(_three) == 4


def _three():
    return 3


def test_a_callable_whose_parameters_are_no_list_is_left_open():
    assert CompilationUnit("def f(x: int, g: Optional[Callable[int, int]] = None): return x").f(2) == 2


def test_unscriptable_code_fails_only_the_calls_that_reach_it():
    def f(n: int):
        if n < 0:
            return len(os.getcwd())
        return n

    assert script(f)(2) == 2
    with pytest.raises(NotImplementedError, match="(?s)getcwd.*return len"):
        script(f)(-1)


def _maybe_unscriptable(n):
    return os.getpid() if n else 0


def test_a_handler_never_hides_unscriptable_code():
    def f(n: int):
        try:
            return _maybe_unscriptable(n)
        except Exception:
            return -1

    assert script(f)(0) == 0
    with pytest.raises(NotImplementedError, match="getpid"):
        script(f)(1)


def test_a_function_that_could_never_return_is_refused():
    with pytest.raises(ScriptError, match="getpid"):
        script(lambda n=0: os.getpid() if n else os.getppid())


def test_a_message_does_not_change_the_class_of_an_error():
    def f(n: int):
        assert n, os.getcwd()
        if n < 0:
            raise KeyError(f"in {os.getcwd()}")
        return n

    for n, error in ((0, AssertionError), (-1, KeyError)):
        with pytest.raises(error, match="getcwd"):
            script(f)(n)


def _check(holds: bool, message: str | Callable[[], str] | None = None) -> bool:
    if not holds:
        raise ValueError(message() if callable(message) else message)
    return True


def _area(sizes: list[int], border: list[int] = (1, 1), scale: int = 2) -> tuple[int]:
    return tuple((size + extra) * scale for size, extra in zip(sizes, border))


def _first(taps: tuple[int, int] | None = None):
    _check(taps is not None, lambda: f"no taps in {taps}")
    return taps[0]


def _same(*values: Any) -> Any:
    return values[0]


def _twice(x, *, plus=0):
    return 2 * x + plus


def _thrice(x, plus=0):
    return 3 * x + plus


def _quietly():
    return contextlib.nullcontext()


def loose_annotations(n: int):
    return _area((n, 2)), _area(range(n, n + 2)), _same(n) + 1


def check_that_must_fail(n: int):
    return _first((n, 2)) if n else _first()


def correlated_conditions(n: int):
    if n > 1:
        k = n * 2
    return k if n > 0 else 0


def assigned_in_an_earlier_pass(n: int):
    total = 0
    for i in range(n + 1):
        if i > 0 or n == 2:
            total += previous  # noqa: F821
        previous = i + 5  # noqa: F841
    return total


def _size_or_default(value):
    return getattr(value, "real", 7), hasattr(value, "real")


def attributes_of_none(n: int):
    return _size_or_default(None), _size_or_default(n)


def chosen_function(n: int):
    f = _twice if n > 1 else _thrice if n else abs
    return (f is _twice, _twice(n)) if n == 0 else (f == _twice, (_twice if n > 1 else _thrice)(n, plus=1))


def starred_with_defaults(n: int):
    return _thrice(*[n, 5][: n + 1])


def local_imports(n: int):
    import math as m
    from operator import index

    with _quietly():
        LOGGER.debug("%d", n)
        return m.sqrt(index(n)), cmath.sqrt(-n), issubclass(bool, int)


def narrowed_by_type(n: int):
    value = "a" if n else 2.5
    return math.floor(value) if type(value) is float else 0


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize(
    "function",
    [
        loose_annotations,
        check_that_must_fail,
        correlated_conditions,
        assigned_in_an_earlier_pass,
        attributes_of_none,
        chosen_function,
        starred_with_defaults,
        local_imports,
        narrowed_by_type,
    ],
)
def test_same_as_python(function):
    compiled = script(function)
    jit.verify(compiled.graph)
    assert [outcome(compiled, n) for n in range(3)] == [outcome(function, n) for n in range(3)]


def test_untyped_parameters_take_their_types_from_use():
    def ones(*shape, dtype=None, device=None):
        return opscript.ones(2, *shape, dtype=dtype, device=device)

    found = script(ones)(3, 4, dtype=np.dtype("int32"), device="cpu")
    assert (found.shape, found.dtype) == ((2, 3, 4), np.int32)


def test_extra_keywords():
    def f(n: int, **options):
        return _twice(n, **options) + len(options)

    assert script(f)(3) == 6
    with pytest.raises(NotImplementedError, match="keys that are known"):
        script(f)(3, plus=1)
    assert script(lambda **options: sorted(options))(b=1, a="x") == ["a", "b"]


def test_a_dtype_that_no_array_has():
    f = CompilationUnit("def f(x): return x.dtype in [torch.complex32, torch.float32], x.dtype == torch.qint8").f
    assert [f(X), f(X.astype("int8"))] == [(True, False), (False, False)]


def test_writes_to_the_shape_of_a_new_tensor():
    def f(x: Tensor):
        y = x + 1
        y.unsqueeze_(0)
        return y.shape, (x * 2).t_().unsqueeze_(-1).shape

    assert script(f)(X) == ((1, 2, 3), (3, 2, 1))


@pytest.mark.parametrize(
    "body",
    [
        "x.t_()",
        "x.contiguous().t_()",
        "y = x + 1; z = y; y.t_()",
        "y = x + 1; z = [y]; y.t_()",
        "y = x + 1; z = y.add_(1); y.t_()",
        "y = x + 1; return y, y.t_()",
        "y = x + 1; return [y.t_() for _ in range(2)]",
    ],
)
def test_a_write_to_a_shape_that_another_name_could_see_is_refused(body):
    with pytest.raises(ScriptError, match="'t_'"):
        CompilationUnit(f"def f(x): {body}")
