"""What a model keeps from call to call: each function takes it last, and returns it after its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opscript import types
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import copy_graph, replace_uses
from opscript.ir.kinds import LOOPS
from opscript.jit.runtime.footprint import Footprint
from opscript.types import Array, Type

Held = Array | float | None  # what a handle can hold
Key = tuple[int, str]  # an object's identity, and an attribute's name or "" for an array itself


class Slot(NamedTuple):
    type: Type
    initial: Held


def _attribute(node: Node) -> Key | None:
    if node.kind in (Kind.GET_ATTR, Kind.SET_ATTR) and node.inputs[0].is_constant:
        return id(node.inputs[0].constant), node.attributes["name"]
    return None


def find_state(graphs: Sequence[Graph]) -> dict[Key, Slot]:
    """The attributes that inlined graphs assign, and the arrays that they write to in place."""
    slots: dict[Key, Slot] = {}
    for graph in graphs:
        for node in graph.nodes():
            if (key := _attribute(node)) is not None:
                initial = getattr(node.inputs[0].constant, key[1])
                type_ = node.output.type if node.outputs else node.inputs[1].type
                if initial is None or isinstance(initial, np.ndarray | int | float):
                    slots[key] = Slot(types.join(type_, slots.get(key, Slot(type_, None)).type), initial)
        written = (each for each in Footprint(graph).written_constants if isinstance(each, np.ndarray))
        slots |= {(id(array), ""): Slot(types.TENSOR, array) for array in written}
    return slots


def with_explicit_state(graph: Graph, slots: dict[Key, Slot], returns: int) -> Graph:
    """It returns one flat tuple. Before, it gave several `returns` as a tuple, and none as None."""
    graph = copy_graph(graph)
    inputs = {key: Value(slot.type, key[1]) for key, slot in slots.items()}
    graph.parameters += inputs.values()
    threader = _Threader(slots, returns)
    threader.thread(graph, inputs)
    replace_uses(graph, threader.replacements)
    return graph


class _Threader:
    """All the state goes through every branch and loop. Specialising leaves out what does not change there."""

    def __init__(self, slots: dict[Key, Slot], returns: int) -> None:
        self.slots, self.returns = slots, returns
        self.replacements: dict[Value, Value] = {}

    def _new_values(self, node: Node | None) -> dict[Key, Value]:
        return {key: Value(slot.type, key[1], node) for key, slot in self.slots.items()}

    def thread(self, block: Block, state: dict[Key, Value]) -> None:
        nodes, block.body, state = block.body, [], dict(state)
        for node in nodes:
            key = (id(node.attributes["value"]), "") if node.kind == Kind.CONSTANT else _attribute(node)
            if key in state and node.outputs:
                self.replacements[node.output] = state[key]
            elif key in state:
                state[key] = self.replacements.get(node.inputs[1], node.inputs[1])
            else:
                block.body.append(node)
                if node.kind == Kind.CONSTANT:
                    node.attributes["frozen"] = True  # the library has its own copy, which nothing changes
                elif node.kind == Kind.IF or node.kind in LOOPS:
                    state = self._through(node, state)
        if block.exit is Exit.RETURN:
            items = [*self._returned(block), *state.values()]
            flat = types.TupleType(tuple(item.type for item in items))
            block.results = block.add(Kind.TUPLE_CONSTRUCT, items, [flat], block.exit_span).outputs[:]
        elif block.exit in (Exit.YIELD, Exit.BREAK, Exit.CONTINUE):
            block.results += state.values()

    def _through(self, node: Node, state: dict[Key, Value]) -> dict[Key, Value]:
        if node.kind in LOOPS:
            node.inputs += state.values()
            state = self._new_values(None)
            node.blocks[0].parameters += state.values()
        for block in node.blocks:
            self.thread(block, state)
        after = self._new_values(node)
        node.outputs += after.values()
        return after

    def _returned(self, block: Block) -> list[Value]:
        if self.returns < 2 or len(block.results) > 1:
            return block.results[: self.returns]
        (result,) = block.results
        return block.add(Kind.TUPLE_UNPACK, [result], result.type.children, block.exit_span).outputs
