"""A graph that reads live modules, as one that takes their state as its first inputs.

Whatever a call does for an argument is then done for the state too: converting it, choosing code for its dtype and
shape, and telling its library of writes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from opscript.ir import Graph, Kind, Node, Value
from opscript.ir.editing import copy_graph
from opscript.jit.frontend.assumptions import Slot, is_module, slot_of
from opscript.types import ANY, Type, join, list_of


class Input(NamedTuple):
    slot: Slot
    type: Type
    is_assigned: bool  # then the graph takes a list of the one value, and leaves the last one there


def _accesses(graphs: list[Graph]) -> Iterator[tuple[Slot, Node]]:
    return ((slot, node) for graph in graphs for node in graph.nodes() if (slot := slot_of(node)))


def state_of(graphs: list[Graph]) -> dict[Slot, Input]:
    state: dict[Slot, Input] = {}
    for slot, node in _accesses(graphs):
        is_assigned = node.kind == Kind.SET_ATTR
        type_ = node.inputs[1].type if is_assigned else node.output.type
        known = state.get(slot, Input(slot, type_, is_assigned))
        state[slot] = Input(slot, join(known.type, type_), is_assigned or known.is_assigned)
    return state


def lift_state(graph: Graph, constants: Mapping[Slot, object]) -> tuple[Graph, list[Input]]:
    """A new graph, and what its first inputs are. The attributes in `constants` are compiled in."""
    originals = graph.callees()
    state = {slot: each for slot, each in state_of(originals).items() if slot not in constants}
    for slot in state.keys() - {slot for slot, node in _accesses(originals) if node.kind == Kind.GET_ATTR}:
        state[slot] = state[slot]._replace(type=join(state[slot].type, ANY))  # it may hold anything until then
    own = {each: [slot for slot, _ in _accesses([each])] for each in originals}
    reached = {each: dict.fromkeys(slot for callee in each.callees() for slot in own[callee]) for each in originals}
    needed = {each: [state[slot] for slot in slots if slot in state] for each, slots in reached.items()}
    copies = {each: copy_graph(each) if reached[each] or each is graph else each for each in originals}
    for original, copy in copies.items():
        if copy is original:
            continue
        copy.providers = original.providers
        inputs = {
            each.slot: Value(list_of(each.type) if each.is_assigned else each.type, each.slot.name)
            for each in needed[original]
        }
        copy.parameters[:0] = inputs.values()
        for node in copy.nodes():
            if (callee := node.attributes.get("callee")) is not None:
                node.attributes["callee"] = copies[callee]
                node.inputs[:0] = [inputs[each.slot] for each in needed[callee]]
            elif (accessed := slot_of(node)) is None:
                continue
            elif accessed in constants:
                _become(node, Kind.CONSTANT, [], value=constants[accessed], frozen=True)
            elif node.kind == Kind.SET_ATTR:
                _become(node, "py::store", [inputs[accessed], node.inputs[1]])
            else:
                _become(node, "py::load" if state[accessed].is_assigned else Kind.REFINE, [inputs[accessed]])
        for block in copy.walk():
            block.body = [node for node in block.body if not is_module_constant(node)]
    return copies[graph], needed[graph]


def is_module_constant(node: Node) -> bool:
    return node.kind == Kind.CONSTANT and is_module(node.attributes["value"])


def _become(node: Node, kind: str, inputs: list[Value], **attributes: object) -> None:
    node.kind, node.inputs, node.attributes = kind, inputs, attributes
