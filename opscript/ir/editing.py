"""What passes share: copying graphs, and finding and replacing uses. None of it recurses on nesting."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from attrs import evolve

from opscript.ir.graph import Block, Exit, Graph, Node, Value
from opscript.ir.kinds import GRAD_MODE, LOOPS

Steps: TypeAlias = Iterator["Steps"]


def descend(steps: Steps) -> None:
    """Run a generator that yields another wherever it would recurse. Blocks nest further than Python's stack does."""
    stack = [steps]
    while stack:
        if (inner := next(stack[-1], None)) is None:
            stack.pop()
        else:
            stack.append(inner)


def copy_node(node: Node, copies: dict[Value, Value]) -> Node:
    """A copy with new outputs and blocks, which go into `copies`. Values that are not in `copies` stay as they are."""
    holder = Block()
    _copy_contents(Block(body=[node]), holder, copies)
    return holder.body[0]


def copy_graph(graph: Graph) -> Graph:
    """A copy that can be edited. It calls the same callees."""
    copied = Graph(name=graph.name)
    _copy_contents(graph, copied, {})
    return copied


def copy_with_callees(graph: Graph) -> list[Graph]:
    """Copies of the graph and of all that it calls, which call each other."""
    copies = {each: copy_graph(each) for each in graph.callees()}
    for original, copy in copies.items():
        copy.providers = original.providers
        for node in copy.nodes():
            if "callee" in node.attributes:
                node.attributes["callee"] = copies[node.attributes["callee"]]
    return list(copies.values())


def _copy_contents(source: Block, target: Block, copies: dict[Value, Value]) -> None:
    pending = [(source, target)]
    while pending:
        old, new = pending.pop()
        new.parameters = [evolve(value) for value in old.parameters]
        copies.update(zip(old.parameters, new.parameters))
        for node in old.body:
            inputs, blocks = [copies.get(value, value) for value in node.inputs], [Block() for _ in node.blocks]
            twin = Node(node.kind, inputs, [], node.span, node.overload, dict(node.attributes), blocks)
            twin.outputs = [Value(value.type, value.name, twin) for value in node.outputs]
            copies.update(zip(node.outputs, twin.outputs))
            new.body.append(twin)
            pending += zip(node.blocks, blocks)
        new.close(old.exit, [copies.get(value, value) for value in old.results], old.exit_span)


@contextlib.contextmanager
def in_grad_mode(block: Block, mode: bool | str | None) -> Iterator[None]:
    """Give a mode to the nodes that are added to the block meanwhile. One that was set further inside stays."""
    start = len(block.body)
    try:
        yield
    finally:
        for node in Block(body=block.body[start:]).nodes() if mode is not None else ():
            if not node.blocks and not node.form.is_inert:
                node.attributes.setdefault(GRAD_MODE, mode)


def uses(block: Block) -> Iterator[Value]:
    """Every use of a value in the block or inside it."""
    for inner in block.walk():
        for node in inner.body:
            yield from node.inputs
        yield from inner.results


def count_uses(block: Block) -> Counter[Value]:
    return Counter(uses(block))


def replace_uses(block: Block, replacements: Mapping[Value, Value]) -> None:
    for inner in block.walk():
        for node in inner.body:
            node.inputs = [replacements.get(value, value) for value in node.inputs]
        inner.results = [replacements.get(value, value) for value in inner.results]


def free_values(node: Node) -> list[Value]:
    """The values from outside that a node reads, itself or in its blocks."""
    blocks = [block for outer in node.blocks for block in outer.walk()]
    inside = {value for block in blocks for value in block.parameters}
    inside.update(value for block in blocks for inner in block.body for value in inner.outputs)
    return [value for value in dict.fromkeys(node.reads()) if value not in inside]


def escaping_blocks(node: Node) -> Iterator[Block]:
    """The blocks whose `return`, `break` or `continue` leaves the node."""
    pending = [(block, node.kind in LOOPS) for block in node.blocks]
    while pending:
        block, in_loop = pending.pop()
        if block.exit is Exit.RETURN or (block.exit in (Exit.BREAK, Exit.CONTINUE) and not in_loop):
            yield block
        pending += [(each, in_loop or inner.kind in LOOPS) for inner in block.body for each in inner.blocks]
