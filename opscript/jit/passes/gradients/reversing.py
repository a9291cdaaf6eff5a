"""Building the backward blocks. They use the forward blocks' values freely, and `saving.py` then makes that legal."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from attrs import Factory, define

from opscript.ir import Block, Builder, Exit, Graph, Kind, Node, Value
from opscript.ir.flow import carried_inputs, carried_parameters
from opscript.jit.passes.contract.tidying import remove_unused, yielding_blocks
from opscript.jit.passes.effects import operator_of, out_of_place, written_inputs
from opscript.jit.passes.gradients import lists
from opscript.jit.passes.gradients.activity import Activity
from opscript.jit.passes.gradients.preparing import Prepared, counted_range, size_in_bytes
from opscript.jit.passes.gradients.tidying import transpose_products
from opscript.jit.passes.specialize.builtins import is_pythons
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import Undecided
from opscript.ops.derivatives.adjoints import Adjoints, Call
from opscript.ops.derivatives.rules import zeros
from opscript.types import BOOL, INT, RANGE, TensorType, list_of

_COST_OF_A_ROW = 0.25  # the zeros around it fuse with their readers, where those around a slice are written out


@define(eq=False)
class Frame:
    """A forward block, and the one that reverses it. Each run of the first is a *visit*."""

    forward: Block
    backward: Block
    parent: Frame | None = None
    holder: Node | None = None  # the branch or the loop
    index: Value | None = None  # in a backward loop: which pass of the forward one it undoes
    visits: Value | None = None  # a list with an item for each visit so far
    first_visit: Value | None = None  # how many there were before the holder ran
    before: dict[Node, Block] = Factory(lambda: collections.defaultdict(Block))  # nodes to add to the forward block
    after: dict[Node, Block] = Factory(lambda: collections.defaultdict(Block))
    end: Block = Factory(Block)
    start: Block = Factory(Block)  # nodes to add to the backward block

    def count_visits(self, start: Block) -> Value:
        """Keep `visits` and give `first_visit`. `start` is the start of the graph."""
        assert self.parent is not None and self.holder is not None
        if self.first_visit is None:
            self.visits = start.add(Kind.LIST_CONSTRUCT, [], [list_of(BOOL)]).output
            Builder(self.end).add("list::append", [self.visits, True])
            self.first_visit = lists.length(self.parent.before[self.holder], self.visits)
        return self.first_visit


class Reverser(Adjoints):
    def __init__(self, prepared: Prepared, activity: Activity) -> None:
        super().__init__()
        self.graph, self.stager, self.activity = prepared.graph, prepared.stager, activity
        self.frame = Frame(self.graph, Graph(name=f"{self.graph.name}_backward"))
        self.frames = [self.frame]  # each after the one that holds it
        self._literals = _literal_lists(self.graph)
        self._buffered = self._find_buffered()
        for view, root in activity.aliases.roots.items():
            if root in self._buffered and view.node and (operator := operator_of(view.node)):
                arguments = self._arguments(view.node)
                self.views[id(view)] = Call(operator, arguments, [view], list(arguments), [view])

    def is_active(self, tensor: object) -> bool:
        return self.activity.is_active(tensor)

    def run(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self.stager.run(self.frame.backward, function, *arguments)

    def add(self, tensor: object, gradient: Value | None) -> None:
        if gradient is not None and isinstance(tensor, Value) and self.is_active(tensor):
            gradient.type = _checked(tensor).type
            super().add(tensor, gradient)

    def reverse_graph(self, outputs: Sequence[Value], cotangents: Sequence[Value]) -> tuple[Graph, list[int]]:
        """The backward graph, and which inputs its results are the gradients of."""
        backward = self.frame.backward
        assert isinstance(backward, Graph)
        self._allocate(self.graph)
        self._reverse(self.graph.body, outputs, cotangents)
        transpose_products(backward)
        found = {at: gradient for at, value in enumerate(self.graph.inputs) if (gradient := self.take(value))}
        for gradient in found.values():
            operator = operator_of(gradient.node) if gradient.node else None
            if operator is None or operator.may_alias or gradient in backward.results:  # the caller may write to it
                gradient = self.run(functools.partial(aten.clone, memory_format="contiguous_format"), gradient)
            backward.results.append(gradient)
        remove_unused(backward)
        return backward, list(found)

    def _find_buffered(self) -> set[Value]:
        root, found = self.activity.root, self.activity.written_roots()
        homes = {value: block for block in self.graph.walk() for value in _defined_in(block)}
        passes = collections.defaultdict[Value, float](float)  # over a tensor, to add up the gradients of its parts
        for block in self.graph.walk():
            read = [value for node in block.body if node.kind != "aten::size" for value in node.inputs]
            read += block.results if block.exit is not Exit.BREAK else []
            read += [
                value
                for node in block.body[-1:]
                for inner in node.blocks
                if inner.exit is Exit.BREAK
                for value in inner.results
            ]
            found.update(root(value) for value in read if homes.get(root(value), block) is not block)
            for node in filter(self._takes_a_part, block.body):
                passes[root(node.inputs[0])] += _COST_OF_A_ROW if node.kind == "aten::select" else 1
        found.update(value for value, count in passes.items() if count > 1)
        found.update(value for value in homes if lists.is_list(value))
        return {value for value in found if self.is_active(value) and value not in self._literals}

    def _takes_a_part(self, node: Node) -> bool:
        is_view = bool(node.outputs) and node.outputs[0] in self.activity.aliases.roots
        return is_view and self.is_active(node.output) and size_in_bytes(node.output) < size_in_bytes(node.inputs[0])

    def _allocate(self, block: Block) -> None:
        for value in _defined_in(block):
            if value in self._buffered and lists.is_list(value):
                self.buffers[id(value)] = lists.allocate(self, value)
            elif value in self._buffered:
                self.buffers[id(value)] = self.run(zeros, _checked(value))

    @contextmanager
    def _inside(self, forward: Block, holder: Node) -> Iterator[Frame]:
        outer = self.frame
        self.frame = Frame(forward, Block(), outer, holder)
        self.frames.append(self.frame)
        self._allocate(forward)
        yield self.frame
        self.frame = outer

    def _reverse(self, nodes: Sequence[Node], results: Sequence[Value], gradients: Sequence[Value | None]) -> None:
        for result, gradient in zip(results, gradients):
            self.add(result, gradient)
        for node in reversed(nodes):
            mark = len(self.frame.backward.body)
            if self._takes_part(node):
                self._reverse_node(node)
            for made in self.frame.backward.body[mark:]:
                made.span = made.span or node.span

    def _takes_part(self, node: Node) -> bool:
        nodes = Block(body=[node]).nodes()
        return any(self.is_active(value) for each in nodes for value in (*each.outputs, *written_inputs(each)))

    def _reverse_node(self, node: Node) -> None:
        operator = operator_of(node)
        if node.kind == Kind.IF:
            self._reverse_branch(node)
        elif node.blocks:
            self._reverse_loop(node)
        elif node.outputs and (node.outputs[0] in self._literals or id(node.outputs[0]) in self.views):
            pass
        elif any(value in self._buffered and lists.is_list(value) for value in (*node.inputs, *node.outputs)):
            lists.reverse(self, node)
        elif operator is None or is_pythons(operator):
            raise Undecided(f"the tensors that pass through {node.kind}")
        elif written := written_inputs(node):
            twin = out_of_place(node)
            if twin is None or written != node.inputs[:1] or not self._can_write(written[0]):
                raise Undecided(f"what {node.kind} writes to")
            arguments = self._arguments(node)
            self.reverse(Call(twin, arguments, [], self._as_they_were(arguments, node), [], is_write=True))
        else:
            arguments = self._arguments(node)
            results = [self._snapshot(value, node, self.frame.after[node]) for value in node.outputs]
            self.reverse(Call(operator, arguments, node.outputs, self._as_they_were(arguments, node), results))

    def _can_write(self, target: Value) -> bool:
        view = self.views.get(id(target))
        return view is None or (self.can_follow(view) and self._can_write(view.arguments[0]))

    def _arguments(self, node: Node) -> list[object]:
        return [list(value.node.inputs) if value in self._literals and value.node else value for value in node.inputs]

    def _as_they_were(self, arguments: Sequence[Any], node: Node) -> list[object]:
        snapshot = functools.partial(self._snapshot, node=node, block=self.frame.before[node])
        return [list(map(snapshot, each)) if isinstance(each, list) else snapshot(each) for each in arguments]

    def _snapshot(self, value: Value, node: Node, block: Block) -> Value:
        """It is dropped again unless the rule reads its elements."""
        if not self.activity.may_change(value, node):
            return value
        if not isinstance(value.type, TensorType):
            raise Undecided(f"a {value.type} whose tensors are written to")
        return Builder(block).add("aten::clone", [value, None], value.type)[0]

    def _or_zeros(self, gradient: Value | None, like: Value) -> Value:
        found: Value = gradient or self.run(zeros, _checked(like))
        return found

    def _reverse_branch(self, node: Node) -> None:
        gradients, blocks = list(map(self.take, node.outputs)), []
        for block in node.blocks:
            blocks.append(Block())
            if block.exit is Exit.YIELD:
                with self._inside(block, node) as frame:
                    self._reverse(block.body, block.results, gradients)
                blocks[-1] = frame.backward
        self.frame.backward.add(Kind.IF, node.inputs, blocks=blocks)

    def _reverse_loop(self, node: Node) -> None:
        """The backward loop carries the gradients of what the forward one does. Those of all else go to buffers."""
        (body,), outer = node.blocks, self.frame
        parameters = carried_parameters(node)
        if body.exit is not Exit.CONTINUE or self.is_active(body.parameters[0] if node.kind == Kind.FOR else None):
            raise Undecided("the items of a loop")
        moving = [at for at, parameter in enumerate(parameters) if self.is_active(parameter)]
        of_outputs = list(map(self.take, node.outputs))
        if node.kind == Kind.FOR:
            initial = [self._or_zeros(of_outputs[at], node.outputs[at]) for at in moving]
        else:
            initial = [self._or_zeros(None, node.inputs[at]) for at in moving]  # the last pass does not read them
        with self._inside(body, node) as frame:
            step, *carried = frame.backward.parameters = [Value(INT), *(Value(parameters[at].type) for at in moving)]
            count = counted_range(node) or self._count_passes(frame)
            b = Builder(frame.start)
            (left,) = b.add("py::sub", [count, step], INT, overload="int")
            (frame.index,) = b.add("py::sub", [left, 1], INT, overload="int")
            results, nodes = [body.results[at] for at in moving], body.body
            if node.kind == Kind.LOOP:
                results, carried = self._by_ending(node, step, results, carried, of_outputs)
                nodes = body.body[:-1]
            self._reverse(nodes, results, carried)
            passed = [self._or_zeros(self.take(parameters[at]), parameters[at]) for at in moving]
            frame.backward.close(Exit.CONTINUE, passed)
        passes = outer.backward.add("py::range", [count], [RANGE]).output
        types = [carried_inputs(node)[at].type for at in moving]
        loop = outer.backward.add(Kind.FOR, [passes, *initial], types, blocks=[frame.backward])
        for at, gradient in zip(moving, loop.outputs):
            self.add(carried_inputs(node)[at], gradient)

    def _count_passes(self, frame: Frame) -> Value:
        first = frame.count_visits(self.stager.prologue)
        assert frame.parent is not None and frame.holder is not None and frame.visits is not None
        after = frame.parent.after[frame.holder]
        return Builder(after).add("py::sub", [lists.length(after, frame.visits), first], INT, overload="int")[0]

    def _by_ending(
        self, loop: Node, step: Value, staying: list[Value], carried: list[Value], of_outputs: list[Value | None]
    ) -> tuple[list[Value], list[Value]]:
        """The last pass of a `while` hands its values to the outputs, and each other to the next pass."""
        (ending,) = yielding_blocks(loop)
        leaving = {at: ending.results[at] for at, gradient in enumerate(of_outputs) if gradient}
        values, blocks = [*leaving.values(), *staying], [Block(), Block()]
        last, earlier = (
            [*map(of_outputs.__getitem__, leaving), *[None] * len(staying)],
            [*[None] * len(leaving), *carried],
        )
        for block, gradients in zip(blocks, (last, earlier)):
            block.results = [
                gradient or self.stager.run(block, zeros, _checked(like)) for gradient, like in zip(gradients, values)
            ]
        b = Builder(self.frame.backward)
        (is_last,) = b.add("py::eq", [step, 0], BOOL)
        return values, b.add(Kind.IF, [is_last], *(value.type for value in values), blocks=blocks)


def _checked(tensor: Value) -> Value:
    type_ = tensor.type
    if not isinstance(type_, TensorType) or type_.dtype is None or type_.shape is None:
        source = f"the result of {tensor.node.kind}" if tensor.node else "a variable"
        raise Undecided(f"the dtype and the rank of {repr(tensor.name) if tensor.name else source}")
    return tensor


def _defined_in(block: Block) -> list[Value]:
    return [*block.parameters, *(value for node in block.body for value in node.outputs)]


def _literal_lists(graph: Graph) -> set[Value]:
    """The lists that only spell out an argument of tensor operators."""
    found = {node.output for node in graph.nodes() if node.kind == Kind.LIST_CONSTRUCT}
    for block in graph.walk():
        found.difference_update(block.results)
        for node in block.body:
            if (operator := operator_of(node)) is None or is_pythons(operator):
                found.difference_update(node.inputs)
    return found
