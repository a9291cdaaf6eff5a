"""NumPy's idioms that native code runs better in another form."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from opscript.ir import Block, Graph, Kind, Node
from opscript.ir.editing import copy_graph, count_uses
from opscript.jit.passes.effects import operator_of
from opscript.ops.core.operator import Effect
from opscript.types import contains_ndarray

_OF_PICKED = {"numpy::sum": "numpy::_sum_of_picked", "numpy::mean": "numpy::_mean_of_picked"}


def rewrite_numpy_idioms(graph: Graph) -> Graph:
    if not any(node.kind == "numpy::where" or node.kind in _OF_PICKED for node in graph.nodes()):
        return graph
    graph = copy_graph(graph)
    for block, picking, reduction in list(_picked_reductions(graph)):  # `a[mask].sum()` need gather nothing
        block.body.remove(picking)
        reduction.kind, reduction.inputs = _OF_PICKED[reduction.kind], picking.inputs
    for node in _choices_that_are_only_read(graph):
        node.kind, node.overload = "numpy::_where_or_scalar", ""
    return graph


def _picked_reductions(graph: Graph) -> Iterator[tuple[Block, Node, Node]]:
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


def _choices_that_are_only_read(graph: Graph) -> list[Node]:
    """`np.where` of scalars is an array of rank 0, for which a scalar will do where it is only an operand."""
    counts = count_uses(graph)
    for node in graph.nodes():
        if node.kind.partition("::")[0] == "numpy" and (operator := operator_of(node)):
            if all(contains_ndarray(value.type) for value in node.outputs) and Effect.ALIASES not in operator.effects:
                pairs = zip(node.inputs, operator.schema.arguments)
                counts.subtract(value for value, argument in pairs if not argument.alias_info)
    return [node for node in graph.nodes() if node.full_name == "numpy::where.choose" and not counts[node.output]]
