"""Python's compact spellings, recovered from the control flow that they were scripted to."""

from __future__ import annotations

from collections.abc import Sequence

from opscript.codegen.python.tree import (
    Assign,
    Binding,
    Expression,
    If,
    Leave,
    Loop,
    Part,
    Statement,
    is_exit,
    negated,
    pattern,
)
from opscript.ir import Kind, Value


def condition(expression: Expression) -> Expression:
    """The expression for a place where only its truth counts."""
    if expression.kind == "py::bool":
        return condition(expression.operands[0])
    if expression.kind == "py::not_":
        return negated(condition(expression.operands[0]))
    if expression.kind in ("and", "or"):
        return _connected(expression.kind, *map(condition, expression.operands))
    return expression


def choice(test: Expression, then: Expression, otherwise: Expression, repeats_test: Sequence[bool]) -> Expression:
    """`then if test else otherwise`, where the test is a bool."""
    if list(repeats_test) == [False, True] or (otherwise.parts == ["False"] and not any(repeats_test)):
        return _connected("and", test, then)
    if list(repeats_test) == [True, False] or (then.parts == ["True"] and not any(repeats_test)):
        return _connected("or", test, otherwise)
    parts = [then.within(Binding.OR), " if ", condition(test).within(Binding.OR), " else ", otherwise]
    return Expression(parts, Binding.ANY)  # type: ignore[arg-type]


def _connected(word: str, left: Expression, right: Expression) -> Expression:
    binding = Binding[word.upper()]
    return Expression([left.within(binding), f" {word} ", right.within(binding)], binding, None, word, [left, right])


def is_empty_list(statement: Statement) -> bool:
    made = statement.expression
    is_assigned = isinstance(statement, Assign) and len(statement.targets) == 1 and not statement.unpacks
    return is_assigned and made is not None and made.kind == Kind.LIST_CONSTRUCT and not made.operands


def comprehension(before: Statement, loop: Loop) -> Expression | None:
    """The list that `before` makes and the loop fills, if that is all they do."""
    if not is_empty_list(before) or (before.span and loop.span and before.span.line != loop.span.line):
        return None  # what was written as a loop stays one, which is quicker for a few items
    clauses: list[Part] = []
    bound: list[Value] = []
    if (item := _clauses([loop], before.targets[0], clauses, bound)) is None:
        return None
    whole = Expression(["[", item, *clauses, "]"], span=loop.span, bound=bound)
    return None if before.targets[0] in whole.reads() else whole


def _clauses(body: list[Statement], collected: Value, clauses: list[Part], bound: list[Value]) -> Expression | None:
    """Add the `for` and `if` clauses that the statements amount to. Returns the item that they append."""
    match body[:-1] if body and is_exit(body[-1], "continue") else body:
        case [Assign(expression=Expression(kind="list::append", operands=[target, item]), targets=[])]:
            return item if target.variable is collected else None
        case [Loop(expression=Expression() as iterable, bodies=[rest, []], carried=[]) as loop]:
            clauses += [" for ", *pattern(loop.targets, loop.unpacks), " in ", iterable.within(Binding.OR)]
            bound += loop.targets
        case [If(expression=Expression() as test, bodies=[rest, []])]:
            clauses += [" if ", test.within(Binding.OR)]
        case [If(expression=Expression() as test, bodies=[[Leave(keyword="continue")], []]), *rest]:
            clauses += [" if ", negated(test).within(Binding.OR)]
        case _:
            return None
    return _clauses(rest, collected, clauses, bound) if len(clauses) < 100 else None
