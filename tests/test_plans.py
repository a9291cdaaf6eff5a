"""Following a match plan gives the same call in a graph as at run time."""

import numpy as np
import pytest

from opscript import jit
from opscript.ir import Builder, Graph, Value
from opscript.ops.core.registry import get_overloads
from opscript.types import type_of

X = np.arange(6).reshape(2, 3)
TWO, THREE = np.array(2), np.array(3)


def in_a_graph(name, *values, **keywords):
    given = [*values, *keywords.values()]
    graph = Graph([Value(type_of(value)) for value in given])
    _, plan = get_overloads(name).match_values(given, tuple(keywords))
    graph.results = Builder(graph).follow(plan, graph.inputs)
    jit.verify(graph)
    return jit.from_graph(graph, "python")(*given)


def at_run_time(name, *values, **keywords):
    return get_overloads(name)(*values, **keywords)


both_ways = pytest.mark.parametrize("call", [in_a_graph, at_run_time])


@both_ways
@pytest.mark.parametrize("sizes", [(3, 2), ((3, 2),), (range(3, 1, -1),), (THREE, 2), ((THREE, 2),), ([THREE, TWO],)])
def test_sizes_come_in_many_forms(call, sizes):
    assert call("aten::reshape", X, *sizes).tolist() == X.reshape(3, 2).tolist()


@both_ways
def test_an_integer_tensor_stays_an_integer_as_a_scalar(call):
    result = call("aten::add", X, X, alpha=TWO)
    assert result.dtype == X.dtype and result.tolist() == (3 * X).tolist()


@both_ways
def test_a_floating_tensor_is_no_int(call):
    with pytest.raises(TypeError, match="integer"):
        call("aten::unsqueeze", X, np.array(1.0))


@both_ways
def test_defaults_and_repeats(call):
    assert call("aten::max_pool2d", np.arange(4.0).reshape(1, 2, 2), 2).tolist() == [[[3.0]]]
