"""The statements and expressions of a generated function. Its variables are still the graph's values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import TypeAlias

from attrs import Factory, define

from opscript.errors import Span
from opscript.ir import Value


class Binding(IntEnum):
    """How tightly an expression binds, from Python's grammar."""

    ANY = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    BIT_OR = auto()
    BIT_XOR = auto()
    BIT_AND = auto()
    SHIFT = auto()
    SUM = auto()
    PRODUCT = auto()
    SIGN = auto()
    POWER = auto()
    NUMBER = auto()  # `1.real` needs its parentheses
    ATOM = auto()


@define(eq=False)
class Expression:
    parts: Sequence[Part]
    binding: Binding = Binding.ATOM
    span: Span | None = None
    kind: str = ""  # of the node that it stands for
    operands: Sequence[Expression] = ()
    bound: Sequence[Value] = ()  # a comprehension's own variables
    text: str | None = None  # the value of a string literal
    depth: int = 0

    def __attrs_post_init__(self) -> None:
        self.depth = 1 + max((part.depth for part in self.parts if isinstance(part, Expression)), default=0)

    @property
    def variable(self) -> Value | None:
        """The value, if the expression is no more than one."""
        return self.parts[0] if len(self.parts) == 1 and isinstance(self.parts[0], Value) else None

    @property
    def is_leaf(self) -> bool:
        """Whether it is a variable or a constant, which takes no evaluating."""
        return len(self.parts) == 1 and self.depth == 1

    def within(self, binding: Binding) -> Expression:
        """This expression for a place that needs one which binds so tightly."""
        return self if self.binding >= binding else Expression(["(", self, ")"])

    def reads(self) -> list[Value]:
        found: list[Value] = []
        for part in self.parts:
            if not isinstance(part, str):
                found += [part] if isinstance(part, Value) else part.reads()
        return [value for value in found if value not in self.bound] if self.bound else found


Part: TypeAlias = str | Value | Expression


def separated(parts: Sequence[Part], separator: str = ", ") -> list[Part]:
    return [piece for part in parts for piece in (separator, part)][1:]


def pattern(targets: Sequence[Value], unpacks: bool) -> list[Part]:
    """The left side of an assignment, or the target of a `for`."""
    return [*separated(targets), *[","] * (unpacks and len(targets) == 1)] or ["[]"]


@define(eq=False)
class Statement:
    span: Span | None
    expression: Expression | None = None
    targets: Sequence[Value] = ()
    bodies: Sequence[list[Statement]] = ()
    frees: Sequence[Value] = ()  # tensors that are dead once it has run

    def reads(self) -> list[Value]:
        return self.expression.reads() if self.expression else []


@define(eq=False)
class Assign(Statement):
    """With no targets and nothing to unpack, a bare expression."""

    unpacks: bool = False


@define(eq=False)
class Move(Statement):
    """A parallel assignment that carries values along an edge. It vanishes where both sides share a variable."""

    sources: Sequence[Expression] = ()

    def reads(self) -> list[Value]:
        return [value for source in self.sources for value in source.reads()]


@define(eq=False)
class Leave(Statement):
    keyword: str = ""  # empty where control never arrives


@define(eq=False)
class If(Statement):
    """Its bodies are the two branches."""


@define(eq=False)
class Loop(Statement):
    """`for targets in expression`, or `while True` if it has none. Its bodies are the loop's and the `else` clause."""

    unpacks: bool = False
    carried: Sequence[Value] = ()


@define(eq=False)
class Try(Statement):
    """Its second body is the handler, which binds the target, or the cleanup if there is no target."""


@define(eq=False)
class Function:
    name: str
    parameters: Sequence[Value]
    has_cleanup: bool
    body: list[Statement] = Factory(list)


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    pending = list(reversed(body))
    while pending:
        yield (statement := pending.pop())
        for inner in reversed(statement.bodies):
            pending += reversed(inner)


def is_exit(statement: Statement, keyword: str) -> bool:
    return isinstance(statement, Leave) and statement.keyword == keyword


def negated(condition: Expression) -> Expression:
    """For use as a condition only: `not not x` becomes `x`."""
    if condition.kind == "py::not_":
        return condition.operands[0]
    return Expression(["not ", condition.within(Binding.NOT)], Binding.NOT, None, "py::not_", [condition])
