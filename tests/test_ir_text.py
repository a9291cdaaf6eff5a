"""The text form of graphs, and the verifier."""

import collections
import math
import textwrap

import numpy as np
import pytest
from fuzzing import mutations

from opscript import VerifyError, jit, types
from opscript.ir import Block, Exit, Graph, Value
from opscript.ir.printer import print_graph

CONTROL = """\
graph(%x : Float(n, 3), %"odd name" : int, %pair : (Tensor low, int high)?):
  %zero : int = prim::Constant[value=0]()
  %0 : Range = py::range(%"odd name")
  %total : int = prim::For(%0, %zero)
    block(%i : int, %total.1 : int):
      %1 : bool = py::lt(%i, %zero)
      prim::If(%1)
        block():
          break (%total.1)
        block():
          yield ()
      %total.2 : int = prim::CallFunction[callee=@plus](%total.1, %i)
      continue (%total.2)
  %y : Float(n, 3) = prim::Try()
    block():
      %2 : Float(n, 3) = aten::mul.Scalar(%x, %total)
      yield (%2)
    block(%error : builtins.BaseException):
      raise (%error)
  %3 : (Tensor, int) = prim::TupleConstruct(%y, %total)
  return (%3)

graph @plus(%a : int, %b : int):
  %0 : int = py::add.int(%a, %b)
  return (%0)"""
LITERALS = """\
graph():
  %0 : Any = prim::Constant[value=(None, ..., -inf, -0.0, "é", complex(1.0, nan), slice(1, None, 2), range(0, 3, 1))]()
  %1 : Any = prim::Constant[value={"a": [dtype("int8"), class("builtins.KeyError")]}]()
  %2 : Float(2) = prim::Constant[value=array("float32", [2], [0.1, 2.0]), frozen=True]()
  return (%0, %1, %2)"""


@pytest.mark.parametrize("text", [CONTROL, LITERALS])
def test_text_parses_back(text):
    graph = jit.parse_ir(text)
    jit.verify(graph)
    assert str(graph) == text
    assert str(jit.parse_ir(textwrap.indent(text, "\t").replace("\n", "  # note\r\n"))) == text


@pytest.mark.parametrize("backend", ["interpreter", "python", "native"])
def test_a_parsed_graph_runs(backend):
    y, total = jit.from_graph(jit.parse_ir(CONTROL), backend=backend)(np.ones((1, 3), np.float32), 4, None)
    assert (y.tolist(), total) == ([[6, 6, 6]], 6)


def returning(*constants):
    graph = Graph()
    graph.results = [graph.constant(each) for each in constants]
    return graph


@pytest.mark.parametrize(
    "constant",
    [10**5000, -(2**70), 5e-324, math.nan, '\0\ud800"\\\u2028', ((),), np.array(True), np.zeros((0, 2), np.uint8)]
    + [np.array([1 / 3, np.inf], name) for name in ("float16", "float32", "float64", "complex64")],
    ids=lambda constant: type(constant).__name__,
)
def test_constants_are_exact(constant):
    found = jit.parse_ir(str(returning(constant))).outputs[0].constant
    assert type(found) is type(constant)
    np.testing.assert_array_equal(found, constant, strict=True)


Point = collections.namedtuple("Point", "x y")


class Thing:
    pass


def test_a_table_carries_objects_and_classes():
    constants = [np.ones(2), [Point(1, Thing())], Thing, Thing()]
    graph, objects = returning(*constants, constants[0]), []
    parsed = jit.parse_ir(print_graph(graph, objects), objects)
    assert all(new.constant is old.constant for new, old in zip(parsed.outputs, graph.outputs, strict=True))
    assert [value.type for value in parsed.outputs] == [value.type for value in graph.outputs]
    assert len(objects) == len(set(map(id, objects)))


def test_a_described_object_reads_back_but_does_not_run():
    text = str(returning(np.zeros((100, 100)), Thing()))
    graph = jit.parse_ir(text)
    jit.verify(graph)
    assert str(graph) == text and len(text) < 400
    with pytest.raises(VerifyError, match=r"float64 array of shape \[100, 100\]"):
        jit.from_graph(graph)()


def test_names_are_only_hints():
    graph = Graph([Value(types.INT, name) for name in ("x", "x", "x.1", "0", "", 'a")\n')])
    graph.results = graph.inputs[::-1]
    parsed = jit.parse_ir(str(graph))
    assert [value.name for value in parsed.inputs] == [value.name for value in graph.inputs]
    assert jit.from_graph(parsed, backend="python")(*range(6)) == (5, 4, 3, 2, 1, 0)


def test_nesting_needs_no_recursion():
    graph = block = Graph([Value(types.BOOL)])
    for _ in range(1500):
        block = block.add("prim::If", graph.inputs, blocks=[Block(), Block()]).blocks[1]
    block.close(Exit.RETURN, [block.constant(1)])
    graph.results = [graph.constant(2)]
    parsed = jit.parse_ir(text := str(graph))
    jit.verify(parsed)
    assert str(parsed) == text and len(text) < 1500 * 500
    assert list(map(jit.from_graph(parsed, backend="python"), (False, True))) == [1, 2]
    assert jit.to_dot(parsed).count("prim::If") == 1500


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("py::lt(%i, %zero)", "py::lt(%i, %zeor)", 6, "did you mean '%zero'"),
        ("%1 : bool", "%zero : bool", 6, "defined twice"),
        ("%1 : bool", "%1 : Bol", 6, "unknown type 'Bol'"),
        ("@plus]", "@minus]", 12, "@minus is not defined"),
        ("value=0", 'value=class("os.system")', 2, "not a class that text can name"),
        ("value=0", "value=object(0)", 2, "table of 0 objects"),
        ("value=0", f"value={'(' * 5000}{')' * 5000}", 2, "limit"),
        ("  return (%0)", "", 24, "an exit"),
        ("(%y, %total)", "(%y, %i)", 20, "outside the block that defines it"),
        ('range(%"odd name")', "range(%x)", 3, "must be int"),
        ("break (%total.1)", "break ()", 9, "expected 1 values, found 0"),
        ("continue (%total.2)", "yield (%total.2)", 13, "cannot end a graph or a loop's body"),
        ("yield (%2)", "continue (%2)", 17, "outside any loop"),
        ("prim::If(%1)", "prim::If(%i)", 7, "int, where bool is declared"),
        ("(%total.1, %i)", "(%total.1)", 12, "arguments of plus"),
        ("%zero : int", "%zero : str", 2, "int, where str is declared"),
        ("mul.Scalar", "mul.Scaler", 16, "did you mean 'Scalar'"),
        ("mul.Scalar", "add.Scalar", 16, "has 2 inputs, and must have 3"),
        ("%1 : bool = py::lt", "%1 : bool = py::add.str", 6, "must be str"),
        ("%2 : Float(n, 3)", "%2 : Float(n + 1, *)", 17, "where Float(n, 3) is declared"),
        ("%x : Float(n, 3)", "%x : Double(n, 3)", 16, "gives Double(n, 3)"),
        ("%x : Float(n, 3)", "%x : Float(n, 4)", 16, "gives Float(n, 4)"),
    ],
    ids=lambda part: str(part)[:20],
)
def test_a_fault_is_reported_at_its_line(old, new, line, words):
    with pytest.raises(VerifyError) as caught:
        jit.verify(jit.parse_ir(CONTROL.replace(old, new)))
    assert caught.value.span.line == line and words in str(caught.value)


def test_damaged_text_raises_only_our_error():
    accepted = 0
    for text in mutations([CONTROL, LITERALS], 500):
        try:
            graph = jit.parse_ir(text)
            assert str(jit.parse_ir(str(graph))) == str(graph), text
            jit.verify(graph)
            accepted += 1
        except VerifyError as error:
            assert str(error)
    assert accepted > 10
