"""Statements to text, with a note of the user's source behind each line and each expression."""

from __future__ import annotations

from collections.abc import Sequence

from opscript.codegen.python.locations import Places
from opscript.codegen.python.tree import (
    Assign,
    Expression,
    Function,
    If,
    Leave,
    Loop,
    Move,
    Part,
    Statement,
    Try,
    is_exit,
    negated,
    pattern,
    separated,
    walk,
)
from opscript.codegen.python.variables import Variables
from opscript.errors import Span


class Writer:
    variables: Variables

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.places = Places({}, {})
        self.indent = 0

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"

    def function(self, function: Function, variables: Variables) -> None:
        self.variables = variables
        self.lines += ["", ""] * bool(self.lines)
        self.suite([f"def {function.name}(", *separated(function.parameters), ")"], function.body, None)

    def line(self, parts: Sequence[Part], span: Span | None) -> None:
        pieces = ["    " * self.indent]
        self._spell(parts, pieces, len(pieces[0]))
        self.lines.append("".join(pieces))
        if span:
            self.places.lines[len(self.lines)] = span

    def _spell(self, parts: Sequence[Part], pieces: list[str], column: int) -> int:
        for part in parts:
            if isinstance(part, Expression):
                start, column = column, self._spell(part.parts, pieces, column)
                if part.span:
                    self.places.expressions[len(self.lines) + 1, start, column] = part.span
            else:
                pieces.append(text := part if isinstance(part, str) else self.variables[part])
                column += len(text) if text.isascii() else len(text.encode())
        return column

    def suite(self, header: Sequence[Part], body: Sequence[Statement], span: Span | None, last: bool = False) -> None:
        """`last` says that the next turn of a loop follows the body anyway."""
        self.line([*header, ":"], span)
        self.indent += 1
        count, body = len(self.lines), self.needed(body, last)
        for statement in body:
            self.statement(statement, last and statement is body[-1])
        if count == len(self.lines):
            self.line(["pass"], None)
        self.indent -= 1

    def needed(self, body: Sequence[Statement], last: bool = False) -> list[Statement]:
        kept = [each for each in body if not isinstance(each, Move) or self.copies(each) or each.frees]
        return kept[:-1] if last and kept and is_exit(kept[-1], "continue") else kept

    def copies(self, move: Move) -> list[tuple[Part, Part]]:
        pairs = zip(move.targets, move.sources)
        return [(t, s) for t, s in pairs if not s.variable or self.variables[s.variable] != self.variables[t]]

    def statement(self, statement: Statement, last: bool) -> None:
        span = statement.span
        match statement:
            case Assign(_, Expression() as expression, targets, unpacks=unpacks):
                self.line([*pattern(targets, unpacks), " = ", expression] if targets or unpacks else [expression], span)
            case Move() if copies := self.copies(statement):
                left, right = zip(*copies)
                self.line([*separated(left), " = ", *separated(right)], span)
            case Leave(_, result, keyword=keyword) if keyword:
                self.line([f"{keyword} ", result] if result else [keyword], span)
            case If():
                self.branch("if ", statement, last)
            case Loop():
                self.loop(statement)
            case Try(_, _, caught, [body, second]):
                self.suite(["try"], body, span)
                self.suite(["except BaseException as ", *caught] if caught else ["finally"], second, span)
        self.free(statement)

    def free(self, statement: Statement) -> None:
        if not statement.frees:
            return
        dead = set(statement.frees)
        kept = {self.variables[value] for each in walk([statement]) for value in each.targets if value not in dead}
        if names := sorted({self.variables[value] for value in dead} - kept):
            # Inside a compound statement, some paths may have unbound the name already.
            self.line([f"{' = '.join(names)} = None" if statement.bodies else f"del {', '.join(names)}"], None)

    def branch(self, keyword: str, statement: Statement, last: bool) -> None:
        (then, otherwise), condition = (self.needed(body, last) for body in statement.bodies), statement.expression
        assert condition is not None
        if otherwise and not then:
            then, otherwise, condition = otherwise, [], negated(condition)
        self.suite([keyword, condition], then, statement.span, last)
        if len(otherwise) == 1 and isinstance(otherwise[0], If):
            self.branch("elif ", otherwise[0], last)
        elif otherwise:
            self.suite(["else"], otherwise, statement.span, last)

    def loop(self, loop: Loop) -> None:
        (body, ending), span = map(self.needed, loop.bodies), loop.span
        header: list[Part] = ["while True"]
        match body:
            case _ if loop.expression:
                header = ["for ", *pattern(loop.targets, loop.unpacks), " in ", loop.expression]
            case [If(span_, Expression() as stop, bodies=[[*moves, Leave(keyword="break")], []]), *rest]:
                if all(isinstance(each, Move) for each in moves):
                    header, body, ending, span = ["while ", negated(stop)], rest, self.needed(moves), span_
        self.suite(header, body, span, last=True)
        if ending:
            self.suite(["else"], ending, span)
