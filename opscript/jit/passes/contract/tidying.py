"""Remove what a graph without exits does not need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.dead_code import remove_dead_code
from opscript.ir.editing import replace_uses
from opscript.ir.flow import exits, merges
from opscript.jit.passes.effects import Effects, returns_first_input


def yielding_blocks(node: Node) -> Sequence[Block]:
    """The blocks whose results become the outputs of a `prim::If` or a `prim::Loop`."""
    if node.kind == Kind.IF:
        return node.blocks
    return [block for last in node.blocks[0].body[-1:] for block in last.blocks if block.exit is Exit.BREAK]


def remove_trivial_merges(graph: Graph) -> None:
    """Where every path brings the same value, use that value. A write gives back the tensor that it wrote to."""
    same: dict[Value, Value] = {}
    incoming: defaultdict[Value, list[Value]] = defaultdict(list)
    for merged, source in merges(exits(graph)):
        incoming[merged].append(source)

    def resolve(value: Value) -> Value:
        while value in same:
            value = same[value]
        return value

    def visit(block: Block) -> None:
        for node in block.body:
            if returns_first_input(node):
                same.update(zip(node.outputs, map(resolve, node.inputs[:1])))
            for inner in node.blocks:
                visit(inner)
            inside = {v for inner in node.blocks for each in inner.body for v in each.outputs}
            inside.update(value for inner in node.blocks for value in inner.parameters)
            for value in (*(each for inner in node.blocks for each in inner.parameters), *node.outputs):
                sources = incoming.get(value, [])
                value.name = value.name or next((each.name for each in sources if each.name), "")
                found = {each for each in map(resolve, sources) if each is not value}
                found = {each for each in found if not each.node or each.node.kind != Kind.UNINITIALIZED}
                if len(found) == 1 and inside.isdisjoint(found):
                    same[value] = found.pop()

    visit(graph)
    replace_uses(graph, {value: resolve(value) for value in same})


def remove_unused(graph: Graph) -> None:
    """Keep only what the results and the effects depend on."""
    effects = Effects()
    remove_dead_code(graph, lambda node: bool(node.blocks) or not effects(node))
