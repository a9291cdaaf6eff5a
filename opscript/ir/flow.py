"""Where control flow takes values: from each block's results to the values that they become."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opscript.ir.graph import Block, Exit, Node, Value
from opscript.ir.kinds import LOOPS, Kind


class BlockExit(NamedTuple):
    block: Block
    holder: Node | None  # the node that holds the block
    loop: Node | None  # the innermost loop around it
    receivers: Sequence[Value] | None  # what its results become; None if they leave the block that was walked


def carried_inputs(node: Node) -> list[Value]:
    """The first values of what a loop carries. Other nodes have none."""
    return node.inputs[node.kind == Kind.FOR :] if node.kind in LOOPS else []


def carried_parameters(loop: Node) -> list[Value]:
    return loop.blocks[0].parameters[loop.kind == Kind.FOR :]


def exits(outermost: Block) -> Iterator[BlockExit]:
    """The block and every block inside it, each after the one that holds it."""
    pending: list[tuple[Block, Node | None, Node | None]] = [(outermost, None, None)]
    while pending:
        block, holder, loop = pending.pop()
        receivers = None
        if block.exit is Exit.YIELD and holder is not None:
            receivers = holder.outputs
        elif block.exit is Exit.BREAK and loop is not None:
            receivers = loop.outputs
        elif block.exit is Exit.CONTINUE and loop is not None:
            receivers = carried_parameters(loop)
        yield BlockExit(block, holder, loop, receivers)
        for node in block.body:
            if node.blocks:
                pending += [(inner, node, node if node.kind in LOOPS else loop) for inner in node.blocks]


def merges(blocks: Iterable[BlockExit]) -> Iterator[tuple[Value, Value]]:
    """Each value that control flow merges, with one of the values that it may be, for each of those."""
    for block, holder, loop, receivers in blocks:
        if loop is not None and holder is loop:
            yield from zip(carried_parameters(loop), carried_inputs(loop))
            if loop.kind == Kind.FOR:
                yield from zip(loop.outputs, carried_parameters(loop))
        if receivers is not None:
            yield from zip(receivers, block.results)
