"""Which values an interpreter needs to go on from where native code has failed."""

from __future__ import annotations

from collections.abc import Iterator

from opscript.codegen.native.plan.checks import Place
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import escaping_blocks, uses
from opscript.ir.kinds import LOOPS


def native_length(block: Block) -> int:
    """How many of a block's nodes run natively. Those from which it can only go on to raise are left to the host."""
    if block.exit is not Exit.RAISE:
        return len(block.body)
    return max((index + 1 for index, node in enumerate(block.body) if any(escaping_blocks(node))), default=0)


def native_nodes(block: Block) -> Iterator[Node]:
    for node in block.body[: native_length(block)]:
        yield node
        for inner in node.blocks:
            yield from native_nodes(inner)


def needed_to_raise(place: Place) -> list[Value]:
    block, index = place
    if index >= native_length(block):
        return _free_values(Block(body=block.body[index:], results=block.results))
    return _free_values(Block(body=[block.body[index]]))


class Liveness:
    def __init__(self, graph: Graph) -> None:
        self._holders = {
            inner: Place(block, index)
            for block in graph.walk()
            for index, node in enumerate(block.body)
            for inner in node.blocks
        }

    def needed_to_finish(self, place: Place) -> list[Value]:
        """The values that exist at a place, and that the rest of the call may read."""
        block, index = place
        needed = _free_values(Block(body=block.body[index:], results=block.results))
        while block in self._holders:
            outer, index = self._holders[block]
            holder = outer.body[index]
            if holder.kind in LOOPS:
                needed += _free_values(block)
            if holder.kind == Kind.FOR:  # its range, and how far it has got
                needed += [holder.inputs[0], block.parameters[0]]
            needed += _free_values(Block(holder.outputs, outer.body[index + 1 :], results=outer.results))
            block = outer
        return list(dict.fromkeys(needed))


def _free_values(block: Block) -> list[Value]:
    inside = {value for each in block.walk() for value in each.parameters}
    inside.update(value for node in block.nodes() for value in node.outputs)
    return [value for value in dict.fromkeys(uses(block)) if value not in inside and not value.is_constant]
