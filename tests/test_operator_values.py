"""Every aten operator is in some test that runs without torch. Those with no test of their own are in a table."""

import re
from pathlib import Path

import numpy as np
import pytest
from operator_values import algebra, elementwise, layers, shapes

from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.registry import aten, names_in

ROWS = [*elementwise.ROWS, *shapes.ROWS, *algebra.ROWS, *layers.ROWS]
CASES = [(name, arguments, expected) for names, arguments, expected in ROWS for name in names.split()]


def call(name, arguments):
    """Arrays are copied, since some operators write to them; those whose place in memory is asked for are not."""
    *given, keywords = arguments if isinstance(arguments[-1], dict) else (*arguments, {})
    given = [each.copy("K") if isinstance(each, np.ndarray) and each.any() else each for each in given]
    return aten[name](*given, **keywords), given[0]


def assert_close(got, expected):
    if isinstance(expected, tuple):
        assert isinstance(got, tuple) and len(got) >= len(expected)
        for pair in zip(got, expected):
            assert_close(*pair)
    elif expected is None or isinstance(expected, np.dtype):
        assert got == expected
    else:
        got, expected = np.asarray(got), np.asarray(expected)
        assert (got.shape, got.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12 if got.dtype == np.float64 else 0)


@pytest.mark.parametrize("name, arguments, expected", CASES, ids=[name for name, *_ in CASES])
def test_value(name, arguments, expected):
    result, first = call(name, arguments)
    assert_close(result, expected)
    if f"{name}_" in names_in("aten") and np.shape(first) == result.shape and first.dtype == result.dtype:
        assert_close(call(f"{name}_", arguments)[1], expected)


def test_uninitialised_tensors_have_the_strides_asked_for():
    like = np.zeros(1, np.float32)
    made = aten.empty_permuted([2, 3], [1, 0]), aten.empty_strided([2, 3], [1, 2])
    for each in (*made, aten.new_empty_strided(like, [2, 3], [1, 2])):
        assert (each.shape, each.strides) == ((2, 3), (4, 8))


def test_operators_that_only_act(capsys):
    aten._print("100%")
    assert capsys.readouterr().out == "100%\n"
    aten._linalg_check_errors(np.array([0, 0]), "inv", is_matrix=False)
    with pytest.raises(RuntimeError, match="inv: the input is singular"):
        aten._linalg_check_errors(np.array([0, 2]), "inv", is_matrix=False)


def test_a_declared_layout_is_applied():
    result = aten._laid_out(np.arange(4).reshape(2, 2).T, CONTIGUOUS)
    assert result.flags.c_contiguous and result.tolist() == [[0, 2], [1, 3]]


def test_randn_like_follows_the_seed():
    aten.manual_seed(3)
    drawn = aten.randn_like(np.zeros(10_000))
    assert aten.initial_seed() == 3 and abs(drawn.mean()) < 0.05 and abs(drawn.std() - 1) < 0.05


def test_no_operator_is_left_out():
    """An in-place variant is derived from its operator, and so is tested with it."""
    sources = [
        path.read_text("utf-8") for path in Path(__file__).parent.rglob("*.py") if path.parent.name != "against_torch"
    ]
    tested = {name for name, *_ in CASES}.union(*(re.findall(r"""(?:\.|::|["'])(\w+)""", text) for text in sources))
    assert [name for name in names_in("aten") if not {name, name.removesuffix("_")} & tested] == []
