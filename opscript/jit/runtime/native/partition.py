"""Cutting a graph into the regions that may run natively, and the Python code between them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from opscript import types
from opscript.codegen.native.lower import numbers
from opscript.codegen.native.lower.failures import native_length
from opscript.codegen.native.lower.lowering import has_native_form
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.kinds import DIRECT_CALLS, LOOPS
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import BUILTIN_NAMESPACES, find_operator
from opscript.types import GenericType, TupleType, Type, UnionType, contains_tensor

MAX_NODES = 6_000
_MAX_DEPTH = 24
Region = TypeVar("Region")

_STRUCTURAL = {
    f"prim::{name}"
    for name in ("Constant", "Uninitialized", "Refine", "TupleConstruct", "TupleIndex", "TupleUnpack", "ListConstruct")
} | {Kind.LIST_UNPACK, Kind.IF, Kind.LOOP, Kind.FOR}
# Python's operators that the partial evaluator or native code handles, at least for some arguments.
_PYTHON = {
    *numbers.RULES,
    *(f"py::{name}" for name in ("getitem", "setitem", "len", "list", "tuple", "range", "slice", "enumerate", "zip")),
    *(f"py::{name}" for name in ("reversed", "is_", "is_not", "isinstance", "divmod", "sum", "contains", "iadd")),
    *(f"list::{name}" for name in ("append", "extend", "insert", "pop", "reverse", "copy")),
    *("math::prod", "py::finfo", "py::iinfo", "dtype::get_is_floating_point"),
}
_ON_STRINGS = {"py::eq", "py::ne", "py::contains", "py::is_", "py::is_not"}


def _is_native_type(type_: Type) -> bool:
    if isinstance(type_, GenericType):
        return type_.name in ("List", "Tuple", "Iterator", "Iterable") and all(map(_is_native_type, type_.children))
    if isinstance(type_, TupleType | UnionType):
        return all(map(_is_native_type, type_.children))
    return not isinstance(type_, types.ClassType) or _is_enum(type_)


def _is_enum(type_: types.ClassType) -> bool:
    return hasattr(type_.cls, "__members__")


def _can_cross(type_: Type) -> bool:
    """Whether native code can receive such a value, and hand one back."""
    is_awkward = lambda each: each in (types.RANGE, types.SLICE) or getattr(each, "name", "")[:4] == "Iter"  # noqa: E731
    return not types.contains(type_, is_awkward)


class Obstacle(NamedTuple):
    """What stays in Python, and why. With no node, it is the whole graph."""

    node: Node | None
    reason: str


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
        values = (*node.inputs, *node.outputs)
        if node.kind.startswith("prim::") and node.kind not in _STRUCTURAL and node.overload == "":
            is_operator = node.kind[6:7].islower()
            if not is_operator:
                return "it has no native form"
        if foreign := next((v.type for v in values if not v.is_constant and not _is_native_type(v.type)), None):
            return f"native code has no {foreign}"
        if node.kind in _STRUCTURAL:
            return None
        if BUILTIN_NAMESPACES.get(node.kind.partition("::")[0]) == "python":
            has_text = any(types.contains(value.type, lambda each: each is types.STR) for value in values)
            is_native = node.kind in _PYTHON and (not has_text or node.kind in _ON_STRINGS)
            return None if is_native else "it has no native form"
        try:
            operator = find_operator(node.kind, node.overload)
        except AttributeError:
            return "there is no such operator"
        is_native = (
            bool(operator.decomposition or operator.native_decomposition)
            or has_native_form(node)
            or node.kind in ("aten::unbind", "aten::split")
        )
        return None if is_native else "it has no native form"

    def is_clear(self, block: Block, depth: int = 0) -> bool:
        return all(self.obstacle(node, depth) is None for node in block.body[: native_length(block)])


def _leaves(node: Node, in_loop: bool = False) -> bool:
    """Whether control can go from inside a node to anywhere but the next one."""
    in_loop = in_loop or node.kind in LOOPS
    exits = (Exit.RETURN,) if in_loop else (Exit.RETURN, Exit.BREAK, Exit.CONTINUE)
    return any(block.exit in exits or any(_leaves(each, in_loop) for each in block.body) for block in node.blocks)


def size(nodes: Sequence[Node]) -> int:
    return sum(each.kind != Kind.CONSTANT for each in Block(body=list(nodes)).nodes())


def is_worthwhile(nodes: Sequence[Node]) -> bool:
    """Whether a native call would save more than it costs."""
    scalar_operations = 0
    for node in Block(body=list(nodes)).nodes():
        if node.kind in (Kind.LOOP, Kind.FOR, Kind.CALL_FUNCTION, Kind.COMPOSITE):
            return True
        scalar_operations += node.kind in numbers.RULES
        if not node.kind.startswith(("prim::", "py::", "list::")) and any(
            contains_tensor(v.type) for v in node.outputs
        ):
            if not _is_plain_view(node):
                return True
            scalar_operations += 4
    return scalar_operations >= 12


def _is_plain_view(node: Node) -> bool:
    operator = find_operator(node.kind, node.overload)
    return operator.is_view and Trait.MAY_COPY not in operator.traits


class Splitter(Partitioner, Generic[Region]):
    """Builds the graph that Python runs, in which each region is a call of what `make_region` gives for it."""

    def __init__(self, refused: Mapping[Node | None, str], make_region: Callable[[Graph], Region]) -> None:
        super().__init__(refused)
        self.make_region = make_region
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
        """A run of nodes as regions. Those that make what cannot cross stay outside, and cut the run."""
        inside = collections.Counter(value for node in run for value in node.reads())
        stays: set[Node] = set()
        for node in reversed(run):
            if any(uses[v] > inside[v] and not _can_cross(v.type) for v in node.outputs):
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
        if not is_worthwhile(nodes):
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
