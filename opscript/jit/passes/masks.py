"""`a[mask].sum()` and `a[mask].mean()` as one operator, which native code runs without gathering the elements."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from opscript.ir import Block, Graph, Kind, Node
from opscript.ir.editing import copy_graph, count_uses
from opscript.jit.passes.effects import operator_of

_OF_PICKED = {"numpy::sum": "numpy::_sum_of_picked", "numpy::mean": "numpy::_mean_of_picked"}


def fuse_picked_reductions(graph: Graph) -> Graph:
    if not any(_pairs(graph)):
        return graph
    graph = copy_graph(graph)
    for block, picking, reduction in list(_pairs(graph)):
        block.body.remove(picking)
        reduction.kind, reduction.inputs = _OF_PICKED[reduction.kind], picking.inputs
    return graph


def _pairs(graph: Graph) -> Iterator[tuple[Block, Node, Node]]:
    """A subscript, and the reduction of all its elements that follows at once and is its only use."""
    counts = count_uses(graph)
    for block in graph.walk():
        for first, second in itertools.pairwise(node for node in block.body if node.kind != Kind.CONSTANT):
            if first.kind == "numpy::operator_getitem" and second.kind in _OF_PICKED and _has_only_defaults(second):
                if second.inputs[0] is first.output and counts[first.output] == 1:
                    yield block, first, second


def _has_only_defaults(node: Node) -> bool:
    operator = operator_of(node)
    assert operator is not None
    options = zip(node.inputs[1:], operator.schema.arguments[1:])
    return all(value.is_constant and value.constant is argument.default_value for value, argument in options)
