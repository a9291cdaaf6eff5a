"""What comes of compiling a graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from opscript.codegen.native.hosts.cpython.context import BROKEN_ASSUMPTIONS
from opscript.errors import Span
from opscript.ir import Block, Kind, Node

if TYPE_CHECKING:
    from opscript.codegen.native.plan import Failure
    from opscript.codegen.native.runtime.engine import Code

Reasons: TypeAlias = dict[Node | None, str]


class Compiled(NamedTuple):
    code: Code
    objects: list[object]  # a template for the builtin's `self`
    summary: str
    limits: Collection[Failure]  # those that calls have gone past

    def broken_assumptions(self) -> Collection[tuple[Span | None, str]]:
        return cast("Collection[tuple[Span | None, str]]", self.objects[BROKEN_ASSUMPTIONS])


class Obstacle(NamedTuple):
    """What stays in Python, and why. With no node, it is the whole graph."""

    node: Node | None
    reason: str


class Obstacles(Exception):
    """The nodes that have to stay in Python, with the reasons. None stands for the graph as a whole."""

    def __init__(self, reasons: Reasons) -> None:
        self.reasons = reasons


class AlwaysRaises(Exception):
    """With arguments like these, the graph can only end in an error."""


def size(nodes: Sequence[Node]) -> int:
    return sum(each.kind != Kind.CONSTANT for each in Block(body=list(nodes)).nodes())
