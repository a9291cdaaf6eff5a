"""Giving each `func.grad` in a graph the object that differentiates its function."""

from __future__ import annotations

from collections.abc import Callable

from opscript.errors import GradientError
from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.ir.editing import copy_with_callees
from opscript.ir.kinds import DERIVATIVES
from opscript.types import ANY, TupleType


def bind_derivatives(graph: Graph, make: Callable[[Graph], object]) -> Graph:
    """A graph that can be run: the graph itself, unless it differentiates."""
    if not any(node.kind in DERIVATIVES and _is_unbound(node) for each in graph.callees() for node in each.nodes()):
        return graph
    copies = copy_with_callees(graph)
    for block in (block for copy in copies for block in copy.walk()):
        closures = {node.inputs[0].node for node in block.body if node.kind in DERIVATIVES and _is_unbound(node)}
        nodes, block.body = block.body, []
        for node in nodes:
            if node.kind in DERIVATIVES and _is_unbound(node):
                _bind(node, block, make)
            if node not in closures:
                block.body.append(node)
    return copies[0]


def _is_unbound(node: Node) -> bool:
    return not node.inputs[0].is_constant


def _bind(node: Node, block: Block, make: Callable[[Graph], object]) -> None:
    """What the closure has captured goes last. Arguments past its own are a module's parameters, which it captures."""
    closure, packed = node.inputs[0].node, node.inputs[1].node
    assert closure is not None and packed is not None
    callee: Graph = closure.attributes["callee"]
    values = [*packed.inputs, *closure.inputs]
    function = Graph([Value(value.type, value.name) for value in values], name=callee.name)
    count = len(callee.inputs) - len(closure.inputs)
    parameters = {_source(value, node): given for value, given in zip(packed.inputs[count:], function.inputs[count:])}
    captured = map(parameters.get, closure.inputs, function.inputs[len(packed.inputs) :])
    inputs = [*captured, *function.inputs[:count]]
    function.results = function.add(Kind.CALL_FUNCTION, inputs, callee.result_types(), node.span, callee=callee).outputs
    arguments = block.add(Kind.TUPLE_CONSTRUCT, values, [TupleType(tuple(each.type for each in values))], node.span)
    node.inputs[:2] = block.constant(make(function), ANY), arguments.output


def _source(parameter: Value, node: Node) -> Value:
    while parameter.node is not None:
        if parameter.node.kind != Kind.REFINE:
            raise GradientError(
                "only the parameters of a live module, which no script assigns, have gradients", node.span
            )
        parameter = parameter.node.inputs[0]
    return parameter
