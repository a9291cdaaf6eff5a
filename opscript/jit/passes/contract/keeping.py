"""The operators that a backend takes whole."""

from __future__ import annotations

from collections.abc import Iterable

from opscript.ir import Graph, Node, Value
from opscript.jit.passes.effects import operator_of
from opscript.jit.passes.fusion.literals import Literals, is_literal
from opscript.jit.passes.fusion.patterns import overloads_of
from opscript.jit.passes.fusion.spellings import spellings
from opscript.jit.passes.specialize import inline
from opscript.ops.core.operator import Operator


def kept_operators(names: Iterable[object]) -> set[Operator]:
    """The overloads that give new values. An in-place one still decomposes, into such a one and a write."""
    operators = (
        operator for name in ([names] if isinstance(names, str) else names) for operator in overloads_of(name).operators
    )
    return {operator for operator in operators if not any(argument.is_write for argument in operator.schema.arguments)}


def respelled_as(graph: Graph, kept: set[Operator]) -> Graph:
    """The graph, with a call of a kept operator in place of each node that amounts to one."""
    if not kept:
        return graph
    graph = inline(graph)
    literals = Literals(graph)
    present = set(graph.nodes())
    for block in graph.walk():
        block.body = [new for node in block.body for new in _respelled(node, kept, literals, present)]
    return graph


def _respelled(node: Node, kept: set[Operator], literals: Literals, present: set[Node]) -> list[Node]:
    used = {value for value in node.outputs if literals.uses[value]}
    for call, _, is_in_place in spellings(node, literals):
        if call is not None and not is_in_place and operator_of(call) in kept and used.issubset(call.outputs):
            for value in call.outputs:
                value.node = call
            return [*_new_literals(call.inputs, present), call]
    return [node]


def _new_literals(values: list[Value], present: set[Node]) -> list[Node]:
    nodes = []
    for value in values:
        if value.node is not None and value.node not in present and is_literal(value.node):
            present.add(value.node)
            nodes += [*_new_literals(value.node.inputs, present), value.node]
    return nodes
