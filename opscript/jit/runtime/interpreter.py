"""The reference backend: it walks the graph, one node at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate

from opscript.errors import Span
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ops.core.registry import find_operator
from opscript.ops.core.staged import CURRENT
from opscript.types import TupleType, tuple_class

Outcome = tuple[Exit, Sequence[Any]]


def interpret(graph: Graph, *arguments: object) -> Any:
    """Run a graph. Several results come back as a tuple."""
    results = _Frame().run(graph, arguments)[1]
    return results[0] if len(results) == 1 else tuple(results)


def run_node(node: Node, values: Mapping[Value, object]) -> None:
    _Frame(values).run(Block(body=[node]))


def resume(graph: Graph, block: Block, start: int, values: Mapping[Value, object]) -> Any:
    """Run the rest of a graph, from a node of one of its blocks. A counted loop around it must count from 0 by 1."""
    holders = {
        inner: (outer, at) for outer in graph.walk() for at, node in enumerate(outer.body) for inner in node.blocks
    }
    frame = _Frame(values)
    exit, results = frame.run(block, start=start)
    while block is not graph:
        block, at = holders[block]
        exit, results = frame.complete(block.body[at], exit, results)
        if exit is Exit.YIELD:
            frame.values.update(zip(block.body[at].outputs, results))
            exit, results = frame.run(block, start=at + 1)
    return results[0] if len(results) == 1 else tuple(results)


def unpack(sequence: Iterable[object], count: int) -> Sequence[Any]:
    items = list(sequence)
    if len(items) != count:
        problem = "too many" if len(items) > count else "not enough"
        raise ValueError(f"{problem} values to unpack (expected {count}, got {len(items)})")
    return items


def _construct_tuple(node: Node, *items: object) -> list[object]:
    assert isinstance(node.output.type, TupleType)
    return [tuple.__new__(tuple_class(node.output.type), items)]


def _set_attribute(node: Node, owner: object, value: object) -> list[object]:
    setattr(owner, node.attributes["name"], value)
    return []


def _call(node: Node, *arguments: object) -> Sequence[object]:
    return _Frame().run(node.attributes["callee"], arguments)[1]


STRUCTURAL: dict[str, Callable[..., Sequence[Any]]] = {
    Kind.CONSTANT: lambda node: [node.attributes["value"]],
    Kind.UNINITIALIZED: lambda node: [None],
    Kind.REFINE: lambda node, value: [value],
    Kind.TUPLE_CONSTRUCT: _construct_tuple,
    Kind.LIST_CONSTRUCT: lambda node, *items: [list(items)],
    Kind.LIST_ARGUMENT: lambda node, *items: [list(items)],
    Kind.DICT_CONSTRUCT: lambda node, *items: [dict(zip(items[::2], items[1::2]))],
    Kind.TUPLE_INDEX: lambda node, items, index: [items[index]],
    Kind.TUPLE_UNPACK: lambda node, items: unpack(items, len(node.outputs)),
    Kind.LIST_UNPACK: lambda node, items: unpack(items, len(node.outputs)),
    Kind.GET_ATTR: lambda node, owner: [getattr(owner, node.attributes["name"])],
    Kind.SET_ATTR: _set_attribute,
    Kind.CALL_FUNCTION: _call,
    Kind.COMPOSITE: _call,
    Kind.CLOSURE: lambda node, *captured: [functools.partial(interpret, node.attributes["callee"], *captured)],
    Kind.CALL_VALUE: lambda node, function, *arguments: [function(*arguments)],
}


def evaluate(node: Node, arguments: Sequence[object]) -> Sequence[Any]:
    """The outputs of a node that has no blocks."""
    if node.kind in STRUCTURAL:
        return STRUCTURAL[node.kind](node, *arguments)
    result = find_operator(node.kind, node.overload).kernel(*arguments)
    return [result] if len(node.outputs) == 1 else result if node.outputs else ()


class _Values(dict[Value, Any]):
    def __missing__(self, value: Value) -> Any:
        """A constant whose node lies before the place where the run began."""
        return value.constant


class _Frame:
    def __init__(self, values: Mapping[Value, object] | None = None) -> None:
        self.values = _Values(values or {})
        self.evaluate = getattr(CURRENT.get(), "evaluate", evaluate)  # a tape sees each node

    def run(self, block: Block, arguments: Sequence[object] = (), start: int = 0) -> Outcome:
        values = self.values
        values.update(zip(block.parameters, arguments))
        for node in block.body[start:]:
            inputs = [values[value] for value in node.inputs]
            if node.blocks:
                exit, outputs = _CONTROL[node.kind](self, node, *inputs)
                if exit is not Exit.YIELD:
                    return exit, outputs
            else:
                try:
                    outputs = self.evaluate(node, inputs)
                except Exception as error:
                    _raise_at(node.span, error)
            values.update(zip(node.outputs, outputs))
        results = [values[value] for value in block.results]
        if block.exit is Exit.RAISE:
            _raise_at(block.exit_span, results[0])
        return block.exit, results

    def branch(self, node: Node, condition: bool) -> Outcome:
        return self.run(node.blocks[0 if condition else 1])

    def iterate(self, node: Node, heads: Iterable[tuple[object, ...]], carried: Sequence[object]) -> Outcome:
        for head in heads:
            exit, carried = self.run(node.blocks[0], (*head, *carried))
            if exit is Exit.RETURN:
                return exit, carried
            if exit is Exit.BREAK:
                break
        return Exit.YIELD, carried

    def loop(self, node: Node, *carried: object) -> Outcome:
        return self.iterate(node, itertools.repeat(()), carried)

    def for_each(self, node: Node, iterable: Iterable[object], *carried: object) -> Outcome:
        return self.iterate(node, zip(iterable), carried)

    def scope(self, node: Node) -> Outcome:
        return self.complete(node, *self.run(node.blocks[0]))

    def complete(self, node: Node, exit: Exit, results: Sequence[object]) -> Outcome:
        """The rest of a node, one of whose blocks has ended so."""
        match node.kind, exit:
            case (Kind.SCOPE, Exit.RETURN) | (Kind.LOOP | Kind.FOR, Exit.BREAK):
                return Exit.YIELD, results
            case Kind.LOOP, Exit.CONTINUE:
                return self.loop(node, *results)
            case Kind.FOR, Exit.CONTINUE:
                indices, index = self.values[node.inputs[0]], self.values[node.blocks[0].parameters[0]]
                return self.for_each(node, indices[index + 1 :], *results)
        return exit, results

    def attempt(self, node: Node) -> Outcome:
        try:
            return self.run(node.blocks[0])
        except BaseException as error:
            return self.run(node.blocks[1], [error])

    def finish(self, node: Node) -> Outcome:
        try:
            outcome = self.run(node.blocks[0])
        except BaseException:
            if (cleanup := self.run(node.blocks[1]))[0] is Exit.YIELD:
                raise
            return cleanup
        cleanup = self.run(node.blocks[1])
        return outcome if cleanup[0] is Exit.YIELD else cleanup


_Handler = Callable[Concatenate[_Frame, Node, ...], Outcome]
_CONTROL: dict[str, _Handler] = {
    Kind.IF: _Frame.branch,
    Kind.LOOP: _Frame.loop,
    Kind.FOR: _Frame.for_each,
    Kind.SCOPE: _Frame.scope,
    Kind.TRY: _Frame.attempt,
    Kind.FINALLY: _Frame.finish,
}


def _raise_at(span: Span | None, error: BaseException) -> None:
    """Raise from a frame that sits on the user's line, so that the traceback shows it."""
    if span is None:
        raise error
    code = compile("raise error", span.filename, "exec").replace(co_firstlineno=span.line, co_name="<script>")
    exec(code, {"error": error})
