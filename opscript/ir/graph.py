"""Structured SSA. A block is a list of nodes and one exit; control flow is nodes that hold blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any

from attrs import Factory, define

from opscript.errors import Span
from opscript.ir.kinds import FORMS, OPERATOR_FORM, Form, Kind
from opscript.types import Type, join, type_of


class Exit(StrEnum):
    YIELD = "yield"  # to the node that holds the block
    BREAK = "break"  # out of the innermost loop
    CONTINUE = "continue"
    RETURN = "return"
    RAISE = "raise"  # its one result is the exception
    UNREACHABLE = "unreachable"  # the block's last node never completes


@define(eq=False, repr=False)
class Value:
    type: Type
    name: str = ""  # a hint for printing, not unique
    node: Node | None = None  # None for a block's parameter

    def __repr__(self) -> str:
        return f"%{self.name or hex(id(self))} : {self.type}"

    @property
    def is_constant(self) -> bool:
        return self.node is not None and self.node.kind == Kind.CONSTANT

    @property
    def constant(self) -> Any:
        assert self.node is not None
        return self.node.attributes["value"]


@define(eq=False, repr=False)
class Node:
    kind: str  # a `Kind`, or an operator's name
    inputs: list[Value]
    outputs: list[Value]
    span: Span | None = None
    overload: str = ""
    attributes: dict[str, Any] = Factory(dict)
    blocks: Sequence[Block] = ()

    def __repr__(self) -> str:
        return f"<{self.full_name} at {self.span}>"

    @property
    def full_name(self) -> str:
        return f"{self.kind}.{self.overload}" if self.overload else self.kind

    @property
    def is_operator(self) -> bool:
        return self.kind not in FORMS

    @property
    def form(self) -> Form:
        return FORMS.get(self.kind, OPERATOR_FORM)

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def reads(self) -> Iterator[Value]:
        """Every use of a value by this node, or by anything inside its blocks."""
        yield from self.inputs
        for outer in self.blocks:
            for block in outer.walk():
                for node in block.body:
                    yield from node.inputs
                yield from block.results


@define(eq=False, repr=False)
class Block:
    parameters: list[Value] = Factory(list)
    body: list[Node] = Factory(list)
    exit: Exit = Exit.YIELD
    results: list[Value] = Factory(list)
    exit_span: Span | None = None

    def add(
        self,
        kind: str,
        inputs: Sequence[Value] = (),
        types: Sequence[Type] = (),
        span: Span | None = None,
        overload: str = "",
        blocks: Sequence[Block] = (),
        **attributes: object,
    ) -> Node:
        """Append a node that has one output for each of `types`."""
        node = Node(kind, list(inputs), [], span, overload, attributes, blocks)
        node.outputs = [Value(type_, "", node) for type_ in types]
        self.body.append(node)
        return node

    def constant(self, value: object, type_: Type | None = None, span: Span | None = None) -> Value:
        return self.add(Kind.CONSTANT, (), [type_ or type_of(value)], span, value=value).outputs[0]

    def close(self, exit: Exit, results: Sequence[Value] = (), span: Span | None = None) -> None:
        self.exit, self.results, self.exit_span = exit, list(results), span

    def nodes(self) -> Iterator[Node]:
        """Every node in program order, those in nested blocks too."""
        pending = self.body[::-1]
        while pending:
            node = pending.pop()
            yield node
            for block in reversed(node.blocks):
                pending += block.body[::-1]

    def walk(self) -> Iterator[Block]:
        """This block and every block inside it."""
        yield self
        for node in self.nodes():
            yield from node.blocks


@define(eq=False, repr=False)
class Graph(Block):
    """A function. A scripted one returns one value; others, such as a lowered one, may return any number."""

    exit: Exit = Exit.RETURN
    name: str = "graph"
    # For each member that is looked up on instances of a class, the classes whose versions of it were compiled.
    providers: dict[tuple[type, str], frozenset[type]] = Factory(dict)

    @property
    def inputs(self) -> list[Value]:
        return self.parameters

    @property
    def outputs(self) -> list[Value]:
        return self.results

    def result_types(self) -> list[Type]:
        """The types of the results, over every `return`."""
        returns = [[value.type for value in block.results] for block in self.walk() if block.exit is Exit.RETURN]
        return [join(*types) for types in zip(*returns)]

    def callees(self) -> list[Graph]:
        """This graph, then each graph that it calls, directly or not."""
        found: dict[Graph, None] = {self: None}
        pending = [self]
        while pending:
            for node in pending.pop().nodes():
                if (callee := node.attributes.get("callee")) is not None and callee not in found:
                    found[callee] = None
                    pending.append(callee)
        return list(found)

    def __str__(self) -> str:
        from opscript.ir.printer import print_graph

        return print_graph(self)

    __repr__ = __str__

    def _repr_svg_(self) -> str | None:
        from opscript.ir.picture import notebook_svg

        return notebook_svg(self)
