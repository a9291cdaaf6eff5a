"""Keep nesting within what CPython compiles, by moving the deepest nodes into functions of their own.

A graph can nest further than its source did: every `elif` is a level, and so is every inlined loop.
"""

from __future__ import annotations

from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import copy_graph, escaping_blocks, free_values
from opscript.types import ANY, BOOL, STR, TupleType

_MAX_LEVELS = 48  # CPython stops at 100 indents; this also bounds our own recursion
_MAX_FRAMES = 16  # and at 20 loops and handlers
_FRAMES: dict[str, int] = {Kind.IF: 0, Kind.LOOP: 1, Kind.FOR: 1, Kind.TRY: 2, Kind.FINALLY: 2}


class _Part(Graph):
    """A function that was moved out. It is just past our limits, which leave room for that."""


def limit_nesting(graph: Graph) -> Graph:
    if isinstance(graph, _Part) or not _too_deep(graph):
        return graph
    graph = copy_graph(graph)
    for block, nodes in _too_deep(graph).items():
        body, block.body = block.body, []
        for node in body:
            if node in nodes:
                _outline(node, block, graph.name)
            else:
                block.body.append(node)
    return graph


def _too_deep(graph: Graph) -> dict[Block, set[Node]]:
    """The nodes to move, innermost first."""
    found: dict[Block, set[Node]] = {}
    heights: dict[Block, tuple[int, int]] = {}
    for block in reversed(list(graph.walk())):
        most_levels = most_frames = 0
        for node in block.body:
            if node.blocks:
                levels = 1 + max(heights[inner][0] for inner in node.blocks)
                frames = _FRAMES[node.kind] + max(heights[inner][1] for inner in node.blocks)
                if levels > _MAX_LEVELS or frames > _MAX_FRAMES:
                    found.setdefault(block, set()).add(node)
                    levels, frames = 1, 0
                most_levels, most_frames = max(most_levels, levels), max(most_frames, frames)
        heights[block] = most_levels, most_frames
    return found


def _outline(node: Node, block: Block, name: str) -> None:
    """Call a function that holds the node. It returns how it was left, and the values that go with that."""
    arguments = [value for value in free_values(node) if not value.is_constant]
    callee = _Part(arguments, [node], results=node.outputs, exit=Exit.YIELD, name=name)  # sharing their values
    exits = {}
    for leaving in [*escaping_blocks(node), callee]:
        exits[leaving.exit] = types = [value.type for value in leaving.results]
        packed = leaving.add(Kind.TUPLE_CONSTRUCT, leaving.results, [TupleType(tuple(types))]).output
        leaving.close(Exit.RETURN, [leaving.constant(leaving.exit.value), packed], leaving.exit_span)

    how, values = block.add(Kind.CALL_FUNCTION, arguments, [STR, ANY], node.span, callee=callee).outputs
    for exit in sorted(exits.keys() - {Exit.YIELD}):
        taken = Block()
        taken.close(exit, taken.add(Kind.TUPLE_UNPACK, [values], exits[exit]).outputs)
        condition: Value = block.add(Kind.CALL_VALUE, [block.constant(exit.value.__eq__), how], [BOOL]).output
        block.add(Kind.IF, [condition], blocks=[taken, Block()])
    block.add(Kind.TUPLE_UNPACK, [values]).outputs = node.outputs
