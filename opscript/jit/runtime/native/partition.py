"""Cutting a graph into the regions that may run natively, and the Python code between them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from opscript import types
from opscript.codegen.native.lower import numbers
from opscript.codegen.native.lower.failures import native_length
from opscript.codegen.native.lower.lowering import has_native_form
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.kinds import DIRECT_CALLS, LOOPS, UNPACKS
from opscript.jit.passes.effects import operator_of
from opscript.jit.passes.specialize import has_rule
from opscript.jit.passes.specialize.builtins import is_pythons
from opscript.jit.runtime.native.outcomes import Obstacle, size
from opscript.ops.core.operator import Trait
from opscript.types import GenericType, TupleType, Type, UnionType, contains_tensor

MAX_NODES = 6_000
_MAX_DEPTH = 24
Region = TypeVar("Region")
_ITERATORS = ("Iterator", "Iterable")


def _is_native_type(type_: Type) -> bool:
    if isinstance(type_, GenericType):
        return type_.name in ("List", "Tuple", *_ITERATORS) and all(map(_is_native_type, type_.children))
    if isinstance(type_, TupleType | UnionType):
        return all(map(_is_native_type, type_.children))
    return not isinstance(type_, types.ClassType) or type_.is_enum


def _can_be_passed(type_: Type) -> bool:
    """Whether native code can receive such a value, and hand one back."""

    def lives_only_inside(part: Type) -> bool:
        return part in (types.RANGE, types.SLICE) or (isinstance(part, GenericType) and part.name in _ITERATORS)

    return not types.contains(type_, lives_only_inside)


def _may_be_native(node: Node) -> bool:
    """Whether it is lowered, or may be gone once the graph is specialised, for some arguments at least."""
    if (operator := operator_of(node)) is None:
        return has_native_form(node) or node.kind in UNPACKS or node.kind == Kind.TUPLE_INDEX
    if not is_pythons(operator):
        return has_native_form(node) or has_rule(operator)
    # Each version has its strings and dtypes as constants. Of text, only tests are worth that.
    if any(types.contains(value.type, lambda part: part is types.STR) for value in (*node.inputs, *node.outputs)):
        return has_rule(operator) and [value.type for value in node.outputs] == [types.BOOL]
    is_about_dtypes = operator.is_pure and bool(node.inputs) and all(v.type is types.DTYPE for v in node.inputs)
    return has_native_form(node) or has_rule(operator) or is_about_dtypes


class Partitioner:
    def __init__(self, refused: Mapping[Node | None, str]) -> None:
        self.refused = refused
        self._obstacles: dict[Node, str | None] = {}
        self._active: set[Graph] = set()

    def obstacle(self, node: Node, depth: int = 0) -> str | None:
        """Why a node cannot be native, whatever the arguments are. "" if the reason is something inside it."""
        if node not in self._obstacles:
            self._obstacles[node] = self.refused.get(node) or self._find_obstacle(node, depth)
        return self._obstacles[node]

    def _find_obstacle(self, node: Node, depth: int) -> str | None:
        if node.kind == Kind.CONSTANT:
            return None
        if reasons := [self.refused[v.node] for v in node.inputs if v.is_constant and v.node in self.refused]:
            return reasons[0]
        if node.kind in DIRECT_CALLS:
            if (callee := node.attributes["callee"]) in self._active:
                return "it is recursive"
            self._active.add(callee)
            is_clear = self.is_clear(callee, depth + 1)
            self._active.remove(callee)
            return None if is_clear else ""
        if (reason := self._own_obstacle(node)) is not None:
            return reason
        if depth > _MAX_DEPTH:
            return f"it is nested more than {_MAX_DEPTH} deep"
        return None if all(self.is_clear(block, depth + 1) for block in node.blocks) else ""

    def _own_obstacle(self, node: Node) -> str | None:
        if node.is_operator and operator_of(node) is None:
            return "there is no such operator"
        values = (*node.inputs, *node.outputs)
        if foreign := next((v.type for v in values if not v.is_constant and not _is_native_type(v.type)), None):
            return f"native code has no {foreign}"
        return None if _may_be_native(node) else "it has no native form"

    def is_clear(self, block: Block, depth: int = 0) -> bool:
        return all(self.obstacle(node, depth) is None for node in block.body[: native_length(block)])


def _leaves(node: Node, in_loop: bool = False) -> bool:
    """Whether control can go from inside a node to anywhere but the next one."""
    in_loop = in_loop or node.kind in LOOPS
    exits = (Exit.RETURN,) if in_loop else (Exit.RETURN, Exit.BREAK, Exit.CONTINUE)
    return any(block.exit in exits or any(_leaves(each, in_loop) for each in block.body) for block in node.blocks)


def is_worthwhile(nodes: Sequence[Node]) -> bool:
    """Whether a native call would save more than it costs."""
    scalar_operations = 0
    for node in Block(body=list(nodes)).nodes():
        if node.kind in (Kind.LOOP, Kind.FOR, Kind.CALL_FUNCTION, Kind.COMPOSITE):
            return True
        scalar_operations += node.kind in numbers.RULES
        operator = operator_of(node)
        if operator and not is_pythons(operator) and any(contains_tensor(value.type) for value in node.outputs):
            if not operator.is_view or Trait.MAY_COPY in operator.traits:
                return True
            scalar_operations += 4
    return scalar_operations >= 12


class Splitter(Partitioner, Generic[Region]):
    """Builds the graph that Python runs, in which each region is a call of what `make_region` gives for it."""

    def __init__(
        self,
        refused: Mapping[Node | None, str],
        make_region: Callable[[Graph], Region],
        is_worthwhile: Callable[[Sequence[Node]], bool],
    ) -> None:
        super().__init__(refused)
        self.make_region, self.is_worthwhile = make_region, is_worthwhile
        self.parts: list[Region | Obstacle] = []  # in program order
        self._split: dict[Graph, Graph] = {}

    def split(self, graph: Graph) -> Graph:
        if graph not in self._split:
            result = self._split[graph] = Graph(name=graph.name)
            uses = collections.Counter(value for node in graph.nodes() for value in node.inputs)
            uses.update(value for block in graph.walk() for value in block.results)
            self._fill(result, graph, uses)
        return self._split[graph]

    def has_taken_out_refused(self) -> bool:
        return any(isinstance(part, Obstacle) and part.reason in self.refused.values() for part in self.parts)

    def _fill(self, target: Block, source: Block, uses: Mapping[Value, int]) -> Block:
        """The new graph shares its values with the old one, which backends only read."""
        target.parameters = source.parameters
        target.close(source.exit, source.results, source.exit_span)
        if source.exit is Exit.RAISE and not isinstance(source, Graph):
            target.body = source.body
            return target
        run: list[Node] = []
        for node in source.body:
            reason = self.obstacle(node)
            if node.kind == Kind.CONSTANT:
                target.body.append(node)
            elif reason is None and not _leaves(node):
                run.append(node)
            else:
                target.body += self._place(run, uses)
                run = []
                target.body.append(self._opened(node, uses))
                if reason:
                    self.parts.append(Obstacle(node, reason))
        target.body += self._place(run, uses)
        return target

    def _opened(self, node: Node, uses: Mapping[Value, int]) -> Node:
        blocks = [self._fill(Block(), block, uses) for block in node.blocks]
        attributes = {key: self.split(value) if key == "callee" else value for key, value in node.attributes.items()}
        return Node(node.kind, node.inputs, node.outputs, node.span, node.overload, attributes, blocks)

    def _place(self, run: list[Node], uses: Mapping[Value, int]) -> Iterator[Node]:
        """A run of nodes as regions. Those that make what cannot be passed stay outside, and cut the run."""
        inside = collections.Counter(value for node in run for value in node.reads())
        stays: set[Node] = set()
        for node in reversed(run):
            if any(uses[v] > inside[v] and not _can_be_passed(v.type) for v in node.outputs):
                stays.add(node)
                inside.subtract(node.reads())
        piece: list[Node] = []
        for node in run:
            if node in stays:
                yield from self._region(piece, uses)
                piece = []
                yield node
            else:
                piece.append(node)
        yield from self._region(piece, uses)

    def _region(self, nodes: list[Node], uses: Mapping[Value, int]) -> list[Node]:
        if not self.is_worthwhile(nodes):
            return nodes
        if size(nodes) > MAX_NODES:
            self.parts.append(Obstacle(nodes[0], f"it begins a stretch of more than {MAX_NODES:,} operations"))
            return nodes
        body = Block(body=nodes)
        defined = {value for block in body.walk() for value in block.parameters}
        defined.update(value for node in body.nodes() for value in node.outputs)
        reads = collections.Counter(value for node in nodes for value in node.reads())
        free = [value for value in reads if value not in defined]
        inputs = [value for value in free if not value.is_constant]
        outputs = [value for node in nodes for value in node.outputs if uses[value] > reads[value]]
        constants = [value.node for value in free if value.is_constant and value.node]
        region = Graph(inputs, [*constants, *nodes], results=outputs, name="region")
        self.parts.append(callable_ := self.make_region(region))
        call = Block()
        function = call.constant(callable_, types.ANY)
        return [*call.body, Node(Kind.CALL_VALUE, [function, *inputs], outputs, nodes[0].span)]
