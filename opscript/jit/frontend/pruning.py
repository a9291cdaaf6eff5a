"""Drop what the front end emits in case it is needed: merged and carried variables, cells, constants."""

from __future__ import annotations

from collections import defaultdict

from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.kinds import LOOPS

# These can neither raise nor be seen.
_OPTIONAL = {Kind.CONSTANT, Kind.UNINITIALIZED, Kind.REFINE, Kind.CLOSURE, Kind.LIST_CONSTRUCT, Kind.TUPLE_CONSTRUCT}


def prune(graph: Graph) -> None:
    pruner = _Pruner()
    pruner.trace(graph, None, None)
    pruner.mark()
    pruner.sweep(graph, None, None)


def _is_optional(node: Node) -> bool:
    return node.kind in _OPTIONAL or (node.kind == "py::load" and _is_mirror(node.inputs[0]))


def _is_mirror(cell: Value) -> bool:
    """Whether a cell starts out with a value, as those do that only keep a copy for an exception handler."""
    return cell.node is not None and cell.node.kind == Kind.LIST_CONSTRUCT and bool(cell.node.inputs)


def _receivers(block: Block, holder: Node | None, loop: Node | None) -> list[Value] | None:
    """The values that a block's results become."""
    if block.exit is Exit.YIELD and holder is not None:
        return holder.outputs
    if loop is None or block.exit not in (Exit.BREAK, Exit.CONTINUE):
        return None
    is_carried = loop.kind == Kind.LOOP and block.exit is Exit.CONTINUE
    return loop.blocks[0].parameters if is_carried else loop.outputs


class _Pruner:
    def __init__(self) -> None:
        self.needs: defaultdict[Value, list[Value]] = defaultdict(list)
        self.pending: list[Value] = []
        self.live: set[Value] = set()

    def trace(self, block: Block, holder: Node | None, loop: Node | None) -> None:
        needs = self.needs
        for node in block.body:
            if node.blocks:
                self._trace_control(node, loop)
            elif _is_optional(node):
                if node.inputs:
                    needs[node.outputs[0]] += node.inputs
            elif node.kind == "py::store" and _is_mirror(node.inputs[0]):
                needs[node.inputs[0]].append(node.inputs[1])
            else:
                self.pending += node.inputs
        if (receivers := _receivers(block, holder, loop)) is None:
            self.pending += block.results
        for receiver, result in zip(receivers or (), block.results):
            needs[receiver].append(result)

    def _trace_control(self, node: Node, loop: Node | None) -> None:
        fixed = len(node.inputs)
        if node.kind in LOOPS:
            loop, fixed = node, int(node.kind == Kind.FOR)
            carried = node.blocks[0].parameters[fixed:]
            for parameter, initial in zip(carried, node.inputs[fixed:]):
                self.needs[parameter].append(initial)
            for parameter, output in zip(carried, node.outputs if fixed else ()):
                self.needs[parameter].append(output)
                self.needs[output].append(parameter)
        self.pending += node.inputs[:fixed]
        for inner in node.blocks:
            self.trace(inner, node, loop)

    def mark(self) -> None:
        while self.pending:
            if (value := self.pending.pop()) not in self.live:
                self.live.add(value)
                self.pending += self.needs.get(value, ())

    def _keep(self, values: list[Value], receivers: list[Value]) -> list[Value]:
        return [value for value, receiver in zip(values, receivers) if receiver in self.live]

    def _is_needed(self, node: Node) -> bool:
        if node.kind == "py::store" and _is_mirror(node.inputs[0]):
            return node.inputs[0] in self.live
        return not _is_optional(node) or node.outputs[0] in self.live

    def sweep(self, block: Block, holder: Node | None, loop: Node | None) -> None:
        block.body = list(filter(self._is_needed, block.body))
        for node in block.body:
            if node.blocks:
                is_loop = node.kind in LOOPS
                for inner in node.blocks:
                    self.sweep(inner, node, node if is_loop else loop)
                node.outputs = self._keep(node.outputs, node.outputs)
                if is_loop:
                    fixed, parameters = int(node.kind == Kind.FOR), node.blocks[0].parameters
                    node.inputs[fixed:] = self._keep(node.inputs[fixed:], parameters[fixed:])
                    parameters[fixed:] = self._keep(parameters[fixed:], parameters[fixed:])
        if (receivers := _receivers(block, holder, loop)) is not None:
            block.results = self._keep(block.results, receivers)
