"""How native code fails: it stops at a check, and tells its host which one. Nothing is undone."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from attrs import define

from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.plan.storage import Storage
from opscript.codegen.native.plan.values import Result, storages_in
from opscript.errors import Span
from opscript.ir import Block, Node, Value


class Cause(Enum):
    ERROR = auto()  # the program raises here
    LIMIT = auto()  # the graph goes on, past what native code can do: an int outgrows 64 bits
    ASSUMPTION = auto()  # the graph was specialised on something that is not so


class Place(NamedTuple):
    """A node of the specialised graph, or with an index past the last node, its block's exit."""

    block: Block
    index: int  # type: ignore[assignment]

    @property
    def node(self) -> Node | None:
        return self.block.body[self.index] if self.index < len(self.block.body) else None

    @property
    def span(self) -> Span | None:
        return self.node.span if self.node else self.block.exit_span


@define(eq=False)
class Failure:
    """A host that has an interpreter runs the graph from `place`, which raises the error or goes past the limit.

    `state` holds the values that this takes. It is None where the caller can have seen nothing of the call so far, so
    that the interpreter may as well begin at the beginning.
    """

    cause: Cause
    reason: str
    place: Place
    state: dict[Value, Result] | None = None
    is_bad_index: bool = False  # so floats, and the items of lists, are not to blame

    def storages(self) -> list[Storage]:
        return [storage for result in (self.state or {}).values() for storage in storages_in(result)]


class Check(NamedTuple):
    condition: Expr
    failure: Failure
