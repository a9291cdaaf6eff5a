"""`match`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from opscript.ir import Value
from opscript.jit.frontend import (
    expressions,
    flow,
    narrowing,
    operators,
    python_objects,
    sequences,
    statements,
    variables,
)
from opscript.jit.frontend.items import Item
from opscript.jit.frontend.scopes import Variable, assigned_names
from opscript.types import BOOL, NONE, TupleType, UnionType, members

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_MATCH_THEMSELVES = (bool, int, float, str, list, tuple, dict, set)


def match_(b: FunctionBuilder, node: ast.Match) -> None:
    subject = expressions.value(b, node.subject)

    def applies(case: ast.match_case) -> Value:
        matcher = _Matcher(b, assigned_names([case.pattern]))
        guard = [partial(expressions.test, b, case.guard)] if case.guard else []
        return flow.short_circuit(b, [partial(matcher.test, case.pattern, subject), matcher.bind, *guard])

    flow.choose(b, [(partial(applies, case), partial(statements.run, b, case.body)) for case in node.cases])


class _Matcher:
    """One case's pattern. What it captures is held back until all of it has matched."""

    def __init__(self, b: FunctionBuilder, names: list[str]) -> None:
        self.b, self.captured = b, {name: Variable(name) for name in names}

    def bind(self) -> Value:
        b = self.b
        for name, variable in self.captured.items():
            variables.store(b, name, b.narrow(flow.settled(b.env.get(variable), b.env)))
        return b.constant(True)

    def capture(self, name: str | None, value: Value) -> Value:
        if name is not None:
            self.b.env.entries[self.captured[name]] = self.b.narrow(value)
        return self.b.constant(True)

    def test(self, pattern: ast.pattern, subject: Value) -> Value:
        b = self.b
        b.at, subject = pattern, b.narrow(subject)
        match pattern:
            case ast.MatchValue(value):
                return narrowing.truth(b, operators.binary(b, "eq", subject, expressions.operand(b, value)))
            case ast.MatchSingleton(value):
                return self._singleton(subject, value)
            case ast.MatchAs(inner, name):
                tests = [partial(self.test, inner, subject)] if inner else []
                return flow.short_circuit(b, [*tests, partial(self.capture, name, subject)])
            case ast.MatchStar(name):
                return self.capture(name, subject)
            case ast.MatchOr(options):
                return flow.short_circuit(b, [partial(self.test, option, subject) for option in options], False)
            case ast.MatchSequence(parts):
                return self._of_class(subject, (list, tuple, range), partial(self._sequence, parts))
            case ast.MatchMapping():
                return self._of_class(subject, (dict,), partial(self._mapping, pattern))
        assert isinstance(pattern, ast.MatchClass)
        cls = expressions.operand(b, pattern.cls)
        is_instance = partial(narrowing.is_instance, b, subject, cls)
        return flow.short_circuit(b, [is_instance, lambda: self._fields(pattern, cls, b.narrow(subject))])

    def _singleton(self, subject: Value, value: bool | None) -> Value:
        b = self.b
        if subject.type is BOOL and value is not None:  # the second of True and False must match
            other = flow.stand_in(b, subject, not value, NONE)
            if b.env.get(other):
                return b.constant(True)
            test = operators.identical(b, subject, b.constant(value), False)
            b.tests[test] = {}, {flow.stand_in(b, subject, value, NONE): NONE}
            return test
        return operators.identical(b, subject, b.constant(value), False)

    def _of_class(self, subject: Value, classes: tuple[type, ...], rest: Callable[[Value], Value]) -> Value:
        b = self.b
        if isinstance(subject.type, UnionType) and len(members(subject.type)) > 1:
            if any(issubclass(narrowing.python_class(option), classes) for option in subject.type.members):
                return b.value(narrowing.distribute(b, subject, lambda option: self._of_class(option, classes, rest)))
        return rest(subject) if issubclass(narrowing.python_class(subject.type), classes) else b.constant(False)

    def _all(self, patterns: Sequence[ast.pattern], parts: Sequence[Value]) -> Value:
        tests = [partial(self.test, *pair) for pair in zip(patterns, parts)]
        return flow.short_circuit(self.b, [lambda: self.b.constant(True), *tests])

    def _sequence(self, patterns: list[ast.pattern], subject: Value) -> Value:
        b = self.b
        star = next((index for index, each in enumerate(patterns) if sequences.is_starred(each)), None)
        least = b.constant(len(patterns) - (star is not None))
        fits = operators.binary(b, "eq" if star is None else "ge", sequences.length(b, subject), least)

        def parts() -> list[Value]:
            if star is None and isinstance(subject.type, TupleType):
                return [sequences.tuple_item(b, subject, index) for index in range(len(patterns))]
            return sequences.unpack(b, subject, len(patterns), star)

        return flow.short_circuit(b, [lambda: b.value(fits), lambda: self._all(patterns, parts())])

    def _mapping(self, pattern: ast.MatchMapping, subject: Value) -> Value:
        b = self.b
        keys = [expressions.value(b, key) for key in pattern.keys]

        def items_match() -> Value:
            if pattern.rest is not None:
                rest = b.operator("dict::copy", subject)
                for key in keys:
                    b.operator("py::delitem", rest, key)
                self.capture(pattern.rest, rest)
            return self._all(pattern.patterns, [b.value(sequences.subscript(b, subject, key)) for key in keys])

        return flow.short_circuit(b, [*(partial(operators.contains, b, subject, key) for key in keys), items_match])

    def _fields(self, pattern: ast.MatchClass, named: Item, subject: Value) -> Value:
        b, cls = self.b, named.object if isinstance(named, python_objects.PythonObject) else None
        if cls in _MATCH_THEMSELVES and len(pattern.patterns) == 1:
            return self.test(pattern.patterns[0], subject)
        positional = getattr(cls, "__match_args__", ())
        if len(pattern.patterns) > len(positional):
            raise b.error(f"{named} takes {len(positional)} positional patterns, not {len(pattern.patterns)}")
        names = [*positional[: len(pattern.patterns)], *pattern.kwd_attrs]
        return self._all([*pattern.patterns, *pattern.kwd_patterns], [b.value(b.attribute(subject, n)) for n in names])
