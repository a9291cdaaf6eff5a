"""Getting the forward values that the backward blocks use to them: each is computed again, or saved.

Whatever is elementwise is computed again unless that leaves more to hold. A value from inside a branch or a loop is
saved on a *tape*, which has a row for each visit to its block.
"""

from __future__ import annotations

from collections.abc import Sequence

from opscript import types
from opscript.ir import Block, Builder, Kind, Node, Value
from opscript.ir.editing import copy_node, replace_uses, uses
from opscript.jit.passes.effects import operator_of
from opscript.jit.passes.gradients import lists
from opscript.jit.passes.gradients.activity import Activity
from opscript.jit.passes.gradients.preparing import Prepared, counted_range, size_in_bytes
from opscript.jit.passes.gradients.reversing import Frame
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import Undecided
from opscript.types import BOOL, INT, TensorType

_SLACK = 1.1  # where both take about as much, the earlier tensor is saved: other values may follow from it too


class Saver:
    def __init__(self, prepared: Prepared, activity: Activity, frames: Sequence[Frame]) -> None:
        self.graph, self.stager, self.activity, self.frames = prepared.graph, prepared.stager, activity, frames
        self.top = frames[0]
        self.homes: dict[Value, Frame] = {}
        self._written = {
            value
            for node in self.graph.nodes()
            if node.blocks or ((operator := operator_of(node)) and not operator.has_value_lists)
            for value in node.inputs
            if lists.is_list(value)
        }

    def connect(self, joint: bool) -> dict[Value, Value]:
        """Finish both graphs. Returns what must be handed over, each with the value that receives it."""
        self._find_homes()
        self._read_sizes_forwards()
        received: dict[Value, Value] = {}
        for frame in reversed(self.frames):
            self._find_homes()
            if frame is not self.top or not joint:
                received = self._restore(frame)
        for frame in self.frames:
            frame.forward.body = _nodes_of(frame)
        self.graph.body[:0] = self.stager.prologue.body
        return received

    def _find_homes(self) -> None:
        for frame in self.frames:
            self.homes.update((value, frame) for value in self._values_of(frame))

    def _values_of(self, frame: Frame) -> list[Value]:
        nodes = [*(self.stager.prologue.body if frame is self.top else ()), *_nodes_of(frame)]
        return [*frame.forward.parameters, *(value for node in nodes for value in node.outputs)]

    def _read_sizes_forwards(self) -> None:
        """So that no tensor is saved for the sake of its size."""
        replacements = {}
        for block in list(self.top.backward.walk()):
            nodes, block.body = block.body, []
            for node in nodes:
                if node.full_name != "aten::size.int" or (tensor := node.inputs[0]) not in self.homes:
                    block.body.append(node)
                    continue
                assert isinstance(tensor.type, TensorType) and tensor.type.shape is not None
                dim, end = node.inputs[1].constant, Builder(self.homes[tensor].end)
                invariant = self.stager.invariant(tensor.type.shape[dim])
                if tensor.node is not None and tensor.node.kind == "aten::clone":  # it may be a snapshot
                    tensor = tensor.node.inputs[0]
                replacements[node.output] = invariant or end.add(node.kind, [tensor, dim], INT, overload="int")[0]
        replace_uses(self.top.backward, replacements)

    def _restore(self, frame: Frame) -> dict[Value, Value]:
        """Start a backward block with its forward block's values. Returns those that are saved."""
        backward, values = frame.backward, self._values_of(frame)
        needed = {value for value in uses(backward) if self.homes.get(value) is frame}
        held: set[Value] = set()
        again: set[Value] = set()
        for value in values:
            if value in needed:
                self._plan(value, frame, held, again)
        start, restored = frame.start, dict[Value, Value]()
        for value in values:
            if value in held:
                restored[value] = self._fetch(value, frame, start)
            elif value in again and value.node is not None and value.node.kind == "aten::_laid_out":
                restored[value] = restored.get(value.node.inputs[0], value.node.inputs[0])
            elif value in again and value.node is not None:
                start.body.append(copy_node(value.node, restored))
        replace_uses(backward, restored)
        backward.body[:0] = start.body
        return {value: restored[value] for value in values if value in held}

    def _plan(self, value: Value, frame: Frame, held: set[Value], again: set[Value]) -> None:
        if self.homes[value] is not frame or value in held or value in again:
            return
        if (sources := self._sources(value)) is None:
            held.add(value)
            return
        operator = operator_of(value.node) if value.node else None
        if not isinstance(value.type, TensorType) or (
            operator and operator.is_view and size_in_bytes(sources[0]) <= size_in_bytes(value)
        ):
            again.add(value)
            for source in sources:
                self._plan(source, frame, held, again)
            return
        steps, dear, pending = {value}, set[Value](), list(sources)
        while pending:
            if self.homes[source := pending.pop()] is frame and not any(
                source in each for each in (held, again, steps)
            ):
                further = self._sources(source)
                (dear if further is None else steps).add(source)
                pending += further or ()
        extra = sum(size_in_bytes(each) for each in dear if each not in self.graph.inputs)
        is_returned = frame is self.top and value in self.graph.outputs  # so it takes no memory to save
        if extra < (1 if is_returned else size_in_bytes(value) * _SLACK):
            held.update(dear)
            again.update(steps)
        else:
            held.add(value)

    def _sources(self, value: Value) -> list[Value] | None:
        """What it can be computed from at little cost, and at any later time."""
        node = value.node
        if node is None or node.blocks or len(node.outputs) != 1:
            return None
        if node.kind == Kind.CONSTANT or (node.kind == Kind.LIST_CONSTRUCT and not types.contains_tensor(value.type)):
            return node.inputs if value not in self._written else None
        operator = operator_of(node)
        if operator is None or not operator.is_pure or not isinstance(value.type, TensorType):
            return None
        sources = node.inputs[:1] if node.kind == "aten::_laid_out" else node.inputs
        is_view = operator.is_view and not operator.traits & (Trait.OBSERVES_STRIDES | Trait.MAY_FAIL)
        is_cheap = operator.pointwise or is_view or node.kind in _COPIES
        return (
            sources
            if is_cheap and not any(self.activity.may_change(each, node) for each in (value, *sources))
            else None
        )

    def _fetch(self, value: Value, frame: Frame, start: Block) -> Value:
        if frame.holder is None:
            return Value(value.type, value.name)
        count = counted_range(frame.holder)
        if count is not None and frame.index is not None and value is frame.forward.parameters[0]:
            return frame.index
        if not isinstance(value.type, TensorType) and types.contains_tensor(value.type):
            raise Undecided(f"a {value.type} that a loop would have to save")
        shape, stager = self.stager.invariant_shape(value.type), self.stager
        if shape is not None and isinstance(value.type, TensorType) and count is not None and frame.parent is self.top:
            before = self.top.before[frame.holder]
            (rows,) = Builder(before).add("py::max", [count, 0], INT, overload="int")
            tape = stager.run(before, aten.empty, [rows, *shape], dtype=value.type.dtype)
            stager.run(
                frame.end, aten.copy_, stager.run(frame.end, aten.select, tape, 0, frame.forward.parameters[0]), value
            )
            found: Value = stager.run(start, aten.select, tape, 0, frame.index)
            return found
        tape = stager.prologue.add(Kind.LIST_CONSTRUCT, [], [types.list_of(value.type)]).output
        frame.end.add("list::append", [tape, value])
        self._written.add(tape)
        visit = frame.count_visits(stager.prologue)
        if frame.index is not None:
            (visit,) = Builder(start).add("py::add", [visit, frame.index], INT, overload="int")
        if shape is None or not isinstance(value.type, TensorType):
            return start.add("py::getitem", [tape, visit], [value.type], overload="list").output
        return Builder(start).add(
            "aten::select", [self._stacked(tape, value.type, shape), 0, visit], value.type, overload="int"
        )[0]

    def _stacked(self, tape: Value, item: TensorType, shape: Sequence[Value]) -> Value:
        """One tensor leaves native code far faster than a list of them."""
        end, some, none = Builder(self.top.end), Block(), Block()
        type_ = TensorType(item.dtype, (None, *(item.shape or ())))
        some.results = Builder(some).add("aten::stack", [tape, 0], type_)
        none.results = [self.stager.run(none, aten.empty, [0, *shape], dtype=item.dtype)]
        (has_rows,) = end.add("py::gt", [lists.length(end.block, tape), 0], BOOL)
        return end.add(Kind.IF, [has_rows], type_, blocks=[some, none])[0]


_COPIES = ("aten::_laid_out", "aten::_to_copy", "aten::full", "aten::arange")


def _nodes_of(frame: Frame) -> list[Node]:
    """The forward block's nodes, with those that are to be added. A `while` keeps its test for the end."""
    body, nodes, blank = frame.forward.body, list[Node](), Block()
    last = body[-1:] if frame.holder is not None and frame.holder.kind == Kind.LOOP else []
    for node in body[: len(body) - len(last)]:
        nodes += [*frame.before.get(node, blank).body, node, *frame.after.get(node, blank).body]
    return [*nodes, *frame.end.body, *last]
