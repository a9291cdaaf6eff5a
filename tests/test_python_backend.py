"""Generated Python: what it computes, how it reads, and where its tracebacks point."""

import itertools
import traceback
import weakref

import numpy as np
import pytest
from programs import Programs, outcome

import opscript
from opscript import jit, types
from opscript.codegen.python import compile_graph
from opscript.ir import Block, Exit, Graph, Value


def scripted(source):
    return opscript.CompilationUnit(source, backend="python").f


def plain(source):
    exec(source, namespace := {})
    return namespace["f"]


@pytest.mark.parametrize("handlers", [False, True])
def test_random_programs_do_what_python_does(handlers):
    for seed in range(40):
        source = Programs(seed, handlers).source()
        ours, theirs = scripted(source), plain(source)
        for arguments in itertools.product(range(4), repeat=2):
            assert outcome(ours, *arguments) == outcome(theirs, *arguments), source


READS_BACK = [
    "def f(n: int):\n    k = 0\n    while n > 1 and k < 9:\n        n = n // 2\n        k = k + 1\n    return k",
    "def f(n: int):\n    return [(i, j) for i in range(n) if i % 2 for j in range(i)]",
    "def f(n: int):\n    return f'{n:>4} {{{str(n)[::-1]!r}}}\\n'",
    "def f(n: int):\n    return (-n) ** 2 - (n - 1) * -(n + 1) + (n << 1 if not n else min(n, 2, n + 1))",
    "def f(n: int):\n    d = {n: 'a'}\n    d[n + 1] = 'b'\n    del d[n]\n    return d.get(n) is None",
    "def f(n: int):\n    if n < 0:\n        return 1\n    if n < 5:\n        return 2\n    return f(n - 5)",
]


@pytest.mark.parametrize("source", READS_BACK)
def test_the_code_reads_like_its_source(source):
    function = scripted(source)
    assert function.code.strip() == source.replace("n: int", "n")
    assert function(7) == plain(source)(7)


@pytest.mark.parametrize(
    "statement",
    [
        "r = note(log, 1) in [note(log, 2)]",
        "r = [0, 0]; r[note(log, 1)] = note(log, 2)",
        "r = {note(log, 1): note(log, 2), note(log, 3): note(log, 4)}",
        "r = min(min(note(log, 3), note(log, 2)), note(log, 1))",
        "r = note(log, 0) < note(log, 0) < note(log, 2)",
        "r = len(log) + note(log, 1) + len(log)",
    ],
)
def test_folding_keeps_the_order_of_evaluation(statement):
    source = "def note(log: list[int], n: int):\n    log.append(n)\n    return n\n"
    source += f"def f(log: list[int]):\n    {statement}\n    return r, log"
    assert scripted(source)([]) == plain(source)([])


def divide(items: list[int], n: int):
    é = "é"
    return [
        len(é) + n // item  # here
        for item in items
    ]


def test_a_traceback_shows_the_line_and_the_expression():
    with pytest.raises(ZeroDivisionError) as caught:
        opscript.script(divide, backend="python")([1, 0], 3)
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.filename, frame.name) == (__file__, "divide") and frame.line.endswith("# here")
    assert frame.line.encode()[frame.colno - 8 : frame.end_colno - 8] == b"n // item"


def test_a_tensor_is_freed_after_its_last_use():
    made, alive = [], []

    def step(x):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(result := x + 1))
        return result

    graph = Graph([Value(types.TENSOR, "x")])
    graph.results = graph.inputs
    for index in range(5):
        graph.results = graph.add("prim::CallValue", [graph.constant(step), *graph.results], [types.TENSOR]).outputs
        graph.outputs[0].name = f"y{index}"
    assert compile_graph(graph)(np.zeros(1)) == 5 and alive == [0, 1, 1, 1, 1]


def test_loops_nest_further_than_python_allows():
    graph = Graph([Value(types.INT, "n")])
    block, once = graph, graph.constant(range(1))
    for _ in range(60):
        inner = Block([Value(types.INT)], exit=Exit.CONTINUE)
        block.add("prim::For", [once], blocks=[inner])
        block = inner
    leaving = Block(exit=Exit.RETURN, results=graph.inputs)
    block.add("prim::If", [block.add("py::bool", graph.inputs, [types.BOOL]).output], blocks=[leaving, Block()])
    graph.results = [graph.constant(-1)]
    jit.verify(graph)
    assert list(map(compile_graph(graph), (0, 7))) == [-1, 7]


def test_a_long_chain_of_branches_inside_a_loop():
    arms = "".join(
        f"        elif i == {k}: {['t += i', 'continue', 'break', 'return -t'][k % 4]}\n" for k in range(150)
    )
    source = "def f(a: int):\n    t = 1\n    for i in range(a, a + 3):\n        if i < 0: t = 0\n"
    source += f"{arms}        t *= 2\n    return t"
    assert list(map(scripted(source), range(-1, 152))) == list(map(plain(source), range(-1, 152)))


def test_names_and_text_stay_data():
    odd = "x); import os; ('\"\n{0}"

    class Holder:
        pass

    graph = Graph([Value(types.ANY, "len"), Value(types.STR, odd), Value(types.STR, "class")], name=odd)
    graph.add("prim::SetAttr", [graph.inputs[0], graph.constant(odd)], name=odd)
    text = graph.add("prim::GetAttr", graph.inputs[:1], [types.STR], name=odd).output
    graph.results = [text, graph.add("py::len", [graph.inputs[2]], [types.INT], overload="str").output]
    assert compile_graph(graph)(holder := Holder(), "", "abc") == (odd, 3)
    assert vars(holder) == {odd: odd}
