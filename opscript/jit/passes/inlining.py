"""Inlining that also reaches into the calls that have to stay, such as those of a function that returns early."""

from __future__ import annotations

from opscript.ir import Graph, Kind
from opscript.jit.passes.specialize import inline


def inline_everywhere(graph: Graph) -> list[Graph]:
    """The inlined graph, then the inlined forms of the functions that it still calls."""
    inlined = {graph: inline(graph)}
    graphs = [inlined[graph]]
    for current in graphs:
        for node in current.nodes():
            if node.kind in (Kind.CALL_FUNCTION, Kind.CLOSURE):
                if (callee := node.attributes["callee"]) not in inlined:
                    graphs.append(inlined.setdefault(callee, inline(callee)))
                node.attributes = {**node.attributes, "callee": inlined[callee]}
    return graphs
