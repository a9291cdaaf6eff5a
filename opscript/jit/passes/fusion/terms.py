"""The form in which patterns and graphs are compared, where the many ways to write one thing are one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from attrs import define, evolve

from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.ir.editing import replace_uses
from opscript.ir.kinds import UNPACKS
from opscript.jit.passes.effects import acts_itself, operator_of, returns_first_input
from opscript.jit.passes.fusion.literals import Literals
from opscript.jit.passes.fusion.spellings import keeps_dtype, spellings

_INDEXING = (Kind.TUPLE_INDEX, "py::getitem.list", "py::getitem.tuple")


@define(eq=False)
class Term:
    """One spelling of a node, or one item of a tuple or a list, be it taken by index, by field or by unpacking."""

    key: Hashable
    call: Node  # whose inputs and outputs the term has
    nodes: tuple[Node, ...]  # the graph's nodes that it stands for, in order
    is_item: bool = False
    may_change_dtype: bool = False  # it stands for an in-place node, which keeps the dtype of its first input

    @property
    def node(self) -> Node:
        return self.nodes[-1]

    @property
    def operands(self) -> list[Value]:
        return self.call.inputs

    @property
    def outputs(self) -> list[Value]:
        return self.call.outputs

    def __str__(self) -> str:
        return f"item {self.key}" if self.is_item else self.call.full_name


class Terms:
    """The terms of a block's nodes. Each node has its own first, and its canonical one last."""

    def __init__(self, block: Block, literals: Literals, respell: bool = True) -> None:
        self.literals = literals
        self.of_node: dict[Node, list[Term]] = {}
        self.producing: dict[Value, list[Term]] = {}
        self.harmless: set[Node] = set()  # nodes that seem to have an effect, but have a spelling with none
        for node in block.body:
            terms = self.of_node[node] = list(self._terms(node, respell))
            for term in terms:
                for value in term.outputs:
                    self.producing.setdefault(value, []).append(term)

    def _terms(self, node: Node, respell: bool) -> Iterator[Term]:
        if node.kind in UNPACKS:
            for index, value in enumerate(node.outputs):
                yield Term(index, Node(node.kind, node.inputs, [value]), (node,), is_item=True)
        elif node.full_name in _INDEXING and node.inputs[1].is_constant:
            yield Term(node.inputs[1].constant, Node(node.kind, node.inputs[:1], node.outputs), (node,), is_item=True)
        elif node.kind != Kind.CONSTANT and not node.blocks and "callee" not in node.attributes:
            yield Term(_key(node), node, (node,))
            if respell and node.is_operator:
                yield from self._respelled(node)

    def _respelled(self, node: Node) -> Iterator[Term]:
        _, *others = spellings(node, self.literals)
        if not others:
            return
        calls = [each.call for each in others if each.call is not None]
        for call, nodes, is_in_place in others:
            if is_in_place and not self._is_temporary(node.inputs[0]):
                return
            if call is None or not acts_itself(call):
                self.harmless.add(node)
            if call is not None:
                yield Term(_key(call), call, nodes, may_change_dtype=is_in_place and not keeps_dtype(calls[-1]))
            elif self._is_temporary(source := node.inputs[0]):
                for term in self.producing.get(source, ()):
                    outputs = [node.output if value is source else value for value in term.outputs]
                    yield evolve(term, call=evolve(term.call, outputs=outputs), nodes=(*term.nodes, node))

    def _is_temporary(self, tensor: Value) -> bool:
        """Whether it is a new tensor that only one node sees, so that a write to it shows nowhere else."""
        operators = (operator_of(term.call) for term in self.producing.get(tensor, ()))
        return self.literals.uses[tensor] == 1 and any(each and not each.may_alias for each in operators)


def _key(call: Node) -> Hashable:
    return call.full_name, len(call.inputs), call.attributes.get("name")


def use_results_of_writes(graph: Graph) -> None:
    """After `y.relu_()`, have the graph read that call's result in place of `y`, so that its edges show the order."""
    for block in graph.walk():
        if any(map(returns_first_input, block.body)):
            _use_results_in(block)


def _use_results_in(block: Block) -> None:
    first: dict[Value, Value] = {}  # for a write's result, the value that was written to before any other
    latest: dict[Value, Value] = {}  # by that first value

    def renewed(values: Iterable[Value]) -> dict[Value, Value]:
        return {value: latest.get(first.get(value, value), value) for value in values}

    for node in block.body:
        replace_uses(Block(body=[node]), renewed(node.reads()))
        if returns_first_input(node):
            first[node.output] = first.get(node.inputs[0], node.inputs[0])
            latest[first[node.output]] = node.output
    block.results = list(map(renewed(block.results).__getitem__, block.results))
