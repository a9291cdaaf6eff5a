"""Graphs as pictures."""

import shutil
from xml.etree import ElementTree

import pytest

import opscript
from opscript import jit

UNIT = """
def halves(x):
    a, b = x.split(4, 1)
    return a + b

def f(x, n: int):
    y = halves(x)
    for _ in range(n):
        y = y.relu()
    return y.max(1), '<b>"&\\\\N\\0'

def field(x):
    return x.max(1).indices
"""
needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")


def words(svg):
    return [element.text.strip() for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@needs_dot
def test_a_picture_shows_shapes_fields_and_fused_regions():
    unit = opscript.CompilationUnit(UNIT)
    graph = jit.fuse_by_pattern(unit.f.graph, {"<fused>": unit.halves})
    shown = words(jit.to_svg(jit.infer_shapes(graph, ["Float(n, 8)", None])))
    assert {"<fused>", "body", "x: Float(n, 8)", "(Float(n) values, Long(n) indices)"} <= set(shown)
    assert '·, "<b>\\"&\\\\N\\u0000"' in shown


@needs_dot
def test_a_notebook_gets_the_picture():
    assert ".indices" in words(opscript.CompilationUnit(UNIT).field.graph._repr_svg_())


def test_without_graphviz_there_is_still_dot_text(monkeypatch):
    monkeypatch.setenv("PATH", "")
    graph = opscript.CompilationUnit(UNIT).f.graph
    assert "call halves" in jit.to_dot(graph) and graph._repr_svg_() is None
    with pytest.raises(opscript.Error, match="install graphviz"):
        jit.to_svg(graph)
