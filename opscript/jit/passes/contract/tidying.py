"""Remove what a graph without exits does not need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import replace_uses
from opscript.jit.passes.effects import Effects


def carried(loop: Node) -> list[tuple[Value, Value, Value]]:
    """For each value that a loop carries: its parameter, its first value and its next one."""
    (body,), heads = loop.blocks, loop.kind == Kind.FOR
    return list(zip(body.parameters[heads:], loop.inputs[heads:], body.results))


def yielding_blocks(node: Node) -> Sequence[Block]:
    """The blocks whose results become the outputs of a `prim::If` or a `prim::Loop`."""
    if node.kind == Kind.IF:
        return node.blocks
    return [block for last in node.blocks[0].body[-1:] for block in last.blocks if block.exit is Exit.BREAK]


def incoming(node: Node) -> list[tuple[Value, list[Value]]]:
    """Each value that control flow merges, with the values that it may be."""
    merges = [] if node.kind == Kind.IF else [(value, [first, later]) for value, first, later in carried(node)]
    if node.kind == Kind.FOR:
        return merges + [(output, [value]) for output, (value, _) in zip(node.outputs, merges)]
    return merges + [
        (value, [block.results[i] for block in yielding_blocks(node)]) for i, value in enumerate(node.outputs)
    ]


def remove_trivial_merges(graph: Graph) -> None:
    """Where every path brings the same value, use that value. A write gives back the tensor that it wrote to."""
    same: dict[Value, Value] = {}

    def resolve(value: Value) -> Value:
        while value in same:
            value = same[value]
        return value

    def visit(block: Block) -> None:
        for node in block.body:
            if node.kind.startswith("aten::") and node.kind.endswith("_") and not node.kind.endswith("__"):
                same.update(zip(node.outputs, map(resolve, node.inputs[:1])))
            for inner in node.blocks:
                visit(inner)
            inside = {v for inner in node.blocks for each in inner.body for v in each.outputs}
            inside.update(value for inner in node.blocks for value in inner.parameters)
            for value, sources in incoming(node) if node.blocks else ():
                value.name = value.name or next((each.name for each in sources if each.name), "")
                found = {each for each in map(resolve, sources) if each is not value}
                found = {each for each in found if not each.node or each.node.kind != Kind.UNINITIALIZED}
                if len(found) == 1 and inside.isdisjoint(found):
                    same[value] = found.pop()

    visit(graph)
    replace_uses(graph, {value: resolve(value) for value in same})


def remove_unused(graph: Graph) -> None:
    """Keep only what the results and the effects depend on."""
    needs: dict[Node | Value | None, list[Node | Value | None]] = defaultdict(list)
    pending: list[Node | Value | None] = [*graph.outputs]
    parents: dict[Block, Node | None] = {graph: None}
    effects = Effects()
    for block in graph.walk():
        for node in block.body:
            parents.update(dict.fromkeys(node.blocks, node))
            needs[node] += [parents[block], *(node.inputs[: node.kind != Kind.LOOP] if node.blocks else node.inputs)]
            if node.kind == Kind.LOOP and yielding_blocks(node):
                needs[node].append(node.blocks[0].body[-1])
            for value in node.outputs:
                needs[value].append(node)
            for value, sources in incoming(node) if node.blocks else ():
                needs[value] += sources
            if not node.blocks and effects(node):
                pending.append(node)
    needed: set[Node | Value | None] = set()
    while pending:
        if (item := pending.pop()) not in needed:
            needed.add(item)
            pending += needs[item]

    for block in graph.walk():
        block.body = [node for node in block.body if node in needed]
    for node in graph.nodes():
        if node.blocks and (node.outputs or node.kind != Kind.IF):
            _drop_unused_merges(node, needed)


def _drop_unused_merges(node: Node, needed: Collection[object]) -> None:
    def kept(values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        return [value for value, model in zip(values, like) if model in needed]

    if node.kind != Kind.IF:
        (body,), heads = node.blocks, node.kind == Kind.FOR
        parameters = body.parameters[heads:]
        node.inputs[heads:], body.results = kept(node.inputs[heads:], parameters), kept(body.results, parameters)
        body.parameters[heads:] = kept(parameters, parameters)
        if heads:
            node.outputs = kept(node.outputs, parameters)
            return
    for block in yielding_blocks(node):
        block.results = kept(block.results, node.outputs)
    node.outputs = kept(node.outputs, node.outputs)
