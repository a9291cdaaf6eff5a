"""Keeping strings out of native code, where each distinct one needs a version of its own."""

from __future__ import annotations

from collections.abc import Iterable

from opscript import types
from opscript.ir import Exit, Graph, Kind, Node, Value
from opscript.ir.editing import copy_graph
from opscript.jit.passes.effects import operator_of
from opscript.jit.runtime.native.outcomes import Reasons
from opscript.types import ANY, BOOL, NONE, STR, contains_tensor, members


def strings_in_python(graph: Graph) -> tuple[Graph, Reasons]:
    """A graph that does the same, and the nodes to leave to Python so that regions get only what tests on strings gave.

    An operator on tensors still gets its string, since only a few can be right.
    """
    graph = copy_graph(graph)
    _hoist_tests(graph)
    return graph, {node: "it has been given many different strings" for node in graph.nodes() if _handles_text(node)}


def has_text(values: Iterable[Value]) -> bool:
    return any(
        not value.is_constant and types.contains(value.type, lambda part: part in (STR, ANY)) for value in values
    )


def _handles_text(node: Node) -> bool:
    if node.blocks:  # a region would take in the strings that a message is made of
        raising = (block for block in node.blocks if block.exit is Exit.RAISE)
        return has_text([*node.inputs, *node.outputs, *(v for block in raising for n in block.body for v in n.reads())])
    operator = operator_of(node)
    is_on_tensors = operator is not None and any(contains_tensor(each.type) for each in operator.schema.returns)
    return not is_on_tensors and has_text([*node.inputs, *node.outputs])


def _hoist_tests(graph: Graph) -> None:
    """Move the tests of string arguments to the top, so that the loops around them can stay native."""
    known = {value for value in graph.inputs if set(members(value.type)) <= {STR, NONE}}
    hoisted: dict[Node, None] = {}
    for node in graph.nodes():
        if _is_text_literal(node) or (_is_test(node) and known.issuperset(node.inputs)):
            hoisted[node] = None
            known.update(node.outputs)
    for block in list(graph.walk()):
        block.body = [node for node in block.body if node not in hoisted]
    graph.body[:0] = hoisted


def _is_text_literal(node: Node) -> bool:
    """A string or None, or a tuple of such constants."""
    if node.kind == Kind.TUPLE_CONSTRUCT:
        return all(value.node and _is_text_literal(value.node) for value in node.inputs)
    if node.kind != Kind.CONSTANT:
        return False
    constant = node.output.constant
    return all(isinstance(item, str | None) for item in (constant if isinstance(constant, tuple) else [constant]))


def _is_test(node: Node) -> bool:
    """On strings, no such operator can raise."""
    operator = operator_of(node)
    return operator is not None and operator.is_pure and [value.type for value in node.outputs] == [BOOL]
