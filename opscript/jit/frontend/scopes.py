"""Which variable a name refers to."""

from __future__ import annotations

import ast
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from attrs import define

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@define(eq=False)
class Variable:
    name: str
    changes: bool = False  # it may be assigned more than once in a call


def _bindings(nodes: Iterable[ast.AST], has_walrus: bool = True) -> Iterator[tuple[str, bool]]:
    """Each name that this code binds in its own scope, and whether it does so in a loop."""
    barren = (ast.Constant, ast.Lambda) if has_walrus else (ast.Constant, ast.Lambda, ast.Call, ast.BinOp)
    pending: list[tuple[Any, bool]] = [(node, False) for node in nodes]
    while pending:
        node, looping = pending.pop()
        kind = type(node)
        if kind is ast.Name:
            if type(node.ctx) is not ast.Load:
                yield node.id, looping
        elif kind is ast.FunctionDef or kind is ast.ClassDef:
            yield node.name, looping
        elif kind is ast.comprehension:
            pending += [(each, True) for each in node.ifs]
        elif kind not in barren:
            if kind in _NAMING and (name := _NAMING[kind](node)):
                yield name, looping
            looping = looping or kind is ast.For or kind is ast.While or kind in COMPREHENSIONS
            for field in node._fields:
                child = getattr(node, field, None)
                if type(child) is list:
                    pending += [(each, looping) for each in child if isinstance(each, ast.AST)]
                elif isinstance(child, ast.AST) and child._fields:
                    pending.append((child, looping))


_NAMING: dict[type, Callable[..., str | None]] = {
    **dict.fromkeys((ast.ExceptHandler, ast.MatchAs, ast.MatchStar), lambda node: node.name),
    ast.MatchMapping: lambda node: node.rest,
    ast.alias: lambda node: node.asname or node.name.partition(".")[0],
}


def assigned_names(nodes: Iterable[ast.AST]) -> list[str]:
    return list(dict.fromkeys(name for name, _ in _bindings(nodes)))[::-1]


def statements_in(body: Iterable[object], into_functions: bool) -> Iterator[Any]:
    pending = list(body)
    while pending:
        yield (node := pending.pop())
        if into_functions or not isinstance(node, ast.FunctionDef):
            for field in ("body", "orelse", "finalbody", "handlers", "cases"):
                pending += getattr(node, field, ())


class Scope:
    """The variables of a function or of a comprehension."""

    def __init__(self, parent: Scope | None, variables: Iterable[Variable], body: list[ast.stmt]) -> None:
        self.parent, self.body = parent, body
        self.variables = {variable.name: variable for variable in variables}
        self.children: dict[ast.AST, Any] = {}  # scopes and definitions inside, kept so that every pass sees the same

    @classmethod
    def of_function(
        cls, parent: Scope | None, parameters: Iterable[str], body: list[ast.stmt], has_walrus: bool
    ) -> Scope:
        counts = Counter(parameters)
        for name, looping in _bindings(body, has_walrus):
            counts[name] += 1 + looping
        for node in statements_in(body, into_functions=False):
            for name in node.names if isinstance(node, ast.Nonlocal | ast.Global) else ():
                del counts[name]
        return cls(parent, (Variable(name, count > 1) for name, count in counts.items()), body)

    def find(self, name: str) -> Variable | None:
        return self.variables.get(name) or (self.parent.find(name) if self.parent else None)

    @functools.cached_property
    def shared(self) -> set[str]:
        """The names that need a cell whatever their use: an inner function or a `finally` block assigns them."""
        names: set[str] = set()
        for node in statements_in(self.body, into_functions=True):
            names.update(
                node.names if isinstance(node, ast.Nonlocal) else assigned_names(getattr(node, "finalbody", ()))
            )
        return names

    @functools.cached_property
    def free(self) -> list[Variable]:
        """The variables of enclosing scopes that this one may use."""
        names: dict[str, None] = {}
        for node in ast.walk(ast.Module(self.body, [])):
            names.update(dict.fromkeys([node.id] if isinstance(node, ast.Name) else ()))
        outer = (self.find(name) for name in names if name not in self.variables)
        return [variable for variable in outer if variable is not None]
