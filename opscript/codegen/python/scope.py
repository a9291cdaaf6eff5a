"""The globals of the generated module. Objects get there by reference, and text only as a string literal."""

from __future__ import annotations

import builtins
import math
from collections import deque
from collections.abc import Iterable
from typing import Any

from opscript.codegen.python.tree import Binding, Expression, separated
from opscript.ir import Exit, Graph, Kind, Node
from opscript.ir.names import Names

_LONGEST_LITERAL = 1000


class Scope:
    def __init__(self) -> None:
        self.globals: dict[str, Any] = {"math": math}
        self.taken: set[str] = {"BaseException"}  # the global and built-in names in use
        self.functions: dict[Graph, str] = {}
        self.unwritten: deque[Graph] = deque()
        self._names = Names([*dir(builtins), "__builtins__", *self.globals])
        self._references: dict[int, str] = {}

    def reserve(self, names: Iterable[str]) -> None:
        self.taken.update(names)

    def _fresh(self, hint: str) -> str:
        self.taken.add(name := self._names.fresh(hint))
        return name

    def function(self, graph: Graph) -> str:
        if self.functions:  # the entry keeps its name
            graph = _forwarded(graph)
        if graph not in self.functions:
            self.functions[graph] = self._fresh(graph.name)
            self.unwritten.append(graph)
        return self.functions[graph]

    def reference(self, value: object, hint: str) -> str:
        if id(value) not in self._references:
            name = self._references[id(value)] = self._fresh(hint)
            self.globals[name] = value
        return self._references[id(value)]

    def constant(self, value: object, hint: str = "") -> Expression:
        if type(value) is str:
            return Expression([repr(value)], text=value)
        if type(value) is slice:
            bounds = [self.constant(each) for each in (value.start, value.stop, value.step)]
            self.reserve(["slice"])
            return Expression(["slice(", *separated(bounds), ")"], kind="py::slice", operands=bounds)
        if isinstance(value, type) and vars(builtins).get(name := value.__name__) is value:
            self.reserve([name])
            return Expression([name])
        if _has_literal(value):
            text = "..." if value is ... else repr(value)
            is_number = type(value) in (int, float)
            return Expression([text], Binding.SIGN if text[0] == "-" else Binding.NUMBER if is_number else Binding.ATOM)
        return Expression([self.reference(value, hint or _describe(value))])


def _forwarded(graph: Graph) -> Graph:
    """The callee of a function that only passes its arguments on."""
    match graph.body:
        case [Node(Kind.CALL_FUNCTION, inputs, outputs) as call] if (inputs, outputs) == (
            graph.inputs,
            graph.outputs,
        ):
            return call.attributes["callee"] if graph.exit is Exit.RETURN else graph
    return graph


def _has_literal(value: Any, is_item: bool = False) -> bool:
    cls = type(value)
    if cls is tuple:
        return not is_item and len(value) <= _LONGEST_LITERAL and all(_has_literal(item, True) for item in value)
    if cls is int:
        return bool(value.bit_length() <= _LONGEST_LITERAL)
    if cls is float:
        return math.isfinite(value)
    return cls in (str, bool, type(None)) or (value is ... and not is_item)


def _describe(value: object) -> str:
    if isinstance(value, type):
        return value.__name__
    if type(value).__module__ == "numpy.dtypes":
        return str(value)
    if type(value) is float:
        return str(value).replace("-", "minus_")
    return f"{type(value).__name__}_constant"
