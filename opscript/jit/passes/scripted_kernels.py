"""Making a call of a user's operator whose kernel is scripted a call of that kernel's graph, which can be inlined.

A kernel that might break its schema stays an operator, and so is checked when it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from opscript import types
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import copy_graph, replace_uses
from opscript.ir.flow import exits, merges
from opscript.ir.kinds import DIRECT_CALLS
from opscript.jit.passes.effects import operator_of, shared_inputs, written_inputs
from opscript.jit.passes.specialize import inline
from opscript.ops.core.operator import Operator
from opscript.ops.library.conformance import is_mutable
from opscript.types import TensorType, TupleType, Type


def call_scripted_kernels(graph: Graph, keep: Callable[[Operator], bool] = lambda _: False) -> Graph:
    """A graph that does the same, or the graph itself if it uses no such operator. `keep` names those that stay."""
    return _Rewriter(keep).rewrite(graph)


class _Rewriter:
    def __init__(self, keep: Callable[[Operator], bool]) -> None:
        self.keep = keep
        self.copies: dict[Graph, Graph] = {}

    def kernel_of(self, node: Node) -> Graph | None:
        operator = operator_of(node)
        return None if operator is None or self.keep(operator) else operator.kernel_graph

    def rewrite(self, graph: Graph) -> Graph:
        if graph in self.copies:
            return self.copies[graph]
        distinct = {node.full_name: node for callee in graph.callees() for node in callee.nodes()}
        if not any(map(self.kernel_of, distinct.values())):
            return graph
        copy = self.copies[graph] = copy_graph(graph)
        replacements: dict[Value, Value] = {}
        for block in list(copy.walk()):
            nodes, block.body = block.body, []
            for node in nodes:
                if "callee" in node.attributes:
                    node.attributes = {**node.attributes, "callee": self.rewrite(node.attributes["callee"])}
                if (results := self.call_kernel(node, block)) is None:
                    block.body.append(node)
                else:
                    replacements.update(zip(node.outputs, results))
        replace_uses(copy, replacements)
        return copy

    def call_kernel(self, node: Node, block: Block) -> list[Value] | None:
        """Append what stands for the node, if anything can."""
        operator, kernel = operator_of(node), self.kernel_of(node)
        if operator is None or kernel is None or not _has_the_types(kernel, node):
            return None
        schema, body, result_type = operator.schema, inline(kernel), kernel.result_types()[0]
        read_only = [value for argument, value in zip(schema.arguments, body.inputs) if not argument.is_write]
        shared = _sharing_with(body, read_only)
        if any(_may_write(each, shared) for each in body.nodes()):
            return None
        # A result that the schema calls new must be a copy, if it may be part of an argument.
        returned = [each.results[0] for each in body.walk() if each.exit is Exit.RETURN]
        needs_copy = [
            item.alias_info is None and any(_item(value, index, len(node.outputs)) in shared for value in returned)
            for index, item in enumerate(schema.returns)
        ]
        result_types = _split(result_type, len(node.outputs)) or ()
        if any(
            copied and _holds_mutables(t) and not isinstance(t, TensorType)
            for copied, t in zip(needs_copy, result_types)
        ):
            return None
        results = block.add(
            Kind.CALL_FUNCTION, node.inputs, [result_type], node.span, callee=self.rewrite(kernel)
        ).outputs
        if len(node.outputs) > 1:
            results = block.add(Kind.TUPLE_UNPACK, results, result_types, node.span).outputs
        return [
            block.add("aten::clone", [value, block.constant(None)], [value.type], node.span).output
            if copied and isinstance(value.type, TensorType)
            else value
            for value, copied in zip(results, needs_copy)
        ]


def _split(result: Type, count: int) -> Sequence[Type] | None:
    """The type of each of a schema's returns, in a function's one result."""
    if count == 0:
        return () if result is types.NONE else None
    if count == 1:
        return [result]
    return result.items if isinstance(result, TupleType) and len(result.items) == count else None


def _item(result: Value, index: int, count: int) -> Value:
    """The value that one of the returns is, or else one that holds it."""
    is_packed_here = count > 1 and result.node is not None and result.node.kind == Kind.TUPLE_CONSTRUCT
    return result.node.inputs[index] if is_packed_here and result.node else result


def _has_the_types(kernel: Graph, node: Node) -> bool:
    results = [_split(type_, len(node.outputs)) for type_ in kernel.result_types()]
    return (
        len(results) == 1
        and results[0] is not None
        and all(types.is_subtype(have, value.type) for have, value in zip(results[0], node.outputs))
        and all(types.is_assignable(given.type, taken.type) for given, taken in zip(node.inputs, kernel.inputs))
    )


def _holds_mutables(type_: Type) -> bool:
    return types.contains(type_, is_mutable)


def _sharing_with(graph: Graph, values: Sequence[Value]) -> set[Value]:
    """The values that may be, hold, or be a part of one of these."""
    flows = [(target, source) for target, source in _flows(graph) if _holds_mutables(target.type)]
    shared = {value for value in values if _holds_mutables(value.type)}
    while found := {target for target, source in flows if source in shared} - shared:
        shared |= found
    return shared


def _flows(graph: Graph) -> Iterator[tuple[Value, Value]]:
    yield from merges(exits(graph))
    for node in graph.nodes():
        if node.kind == Kind.FOR:
            yield node.blocks[0].parameters[0], node.inputs[0]
        for index, output in enumerate(() if node.blocks else node.outputs):
            yield from ((output, source) for source in shared_inputs(node, index))


def _may_write(node: Node, shared: set[Value]) -> bool:
    """Whether it may write to one of the values, or put one where it could be written unseen."""
    written = written_inputs(node)
    is_opaque = node.form.acts or node.kind in DIRECT_CALLS or node.kind == Kind.CLOSURE
    if is_opaque or any(not isinstance(value.type, TensorType) for value in written):
        written = node.inputs
    return not shared.isdisjoint(written)
