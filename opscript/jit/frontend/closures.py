"""Nested functions, lambdas, and functions as values.

A nested function that is only called needs no closure: each call passes it the variables that it uses, as they
are at that moment. One that is stored takes them along, and those that may still change are moved to cells.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from opscript.ir import Kind, Value
from opscript.jit.frontend import dispatch, expressions, flow, functions, type_annotations
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.environment import InCell, Unset
from opscript.jit.frontend.inference import is_generic
from opscript.jit.frontend.items import Arguments, Item, Partial, Static, flatten
from opscript.jit.frontend.scopes import Variable
from opscript.jit.frontend.session import Site
from opscript.jit.frontend.source import Function
from opscript.types import NEVER, GenericType, Type

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_UNSET = Unset("may be unset when this function is called")


@frozen
class Local(Static):
    """A nested function. Once it leaves the function that made it, `captured` holds the variables that it uses."""

    definition: Definition
    defaults: tuple[tuple[str, Item], ...] = ()
    captured: tuple[tuple[Variable, Item], ...] | None = None

    def __str__(self) -> str:
        return str(self.definition)

    def holds_values(self) -> bool:
        return bool(self.defaults or self.captured)

    def capture(self, b: FunctionBuilder) -> dict[Variable, Item]:
        """The variables that it uses, and those that the nested functions among them use."""
        if self.captured is not None:
            return dict(self.captured)
        found: dict[Variable, Item] = {}
        pending = list(self.definition.scope.free)
        while pending:
            if (variable := pending.pop()) not in found:
                entry = flow.settled(b.env.get(variable), b.env)
                if isinstance(entry, Local) and entry.captured is None:
                    pending += entry.definition.scope.free
                    entry = _Sibling(entry)
                is_unset = entry is None or isinstance(entry, Unset)
                found[variable] = _UNSET if is_unset else b.narrow(entry) if isinstance(entry, Value) else entry
        return found

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        return functions.call_definition(b, self.definition, arguments, self.capture(b), dict(self.defaults))

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        captured = self.capture(b)
        return (self.definition, *captured), [*(item for _, item in self.defaults), _Captured(captured)]

    def with_parts(self, parts: Sequence[Item]) -> Static:
        captured = parts[-1]
        assert isinstance(captured, _Captured)
        return Local(self.definition, tuple(zip(dict(self.defaults), parts)), tuple(captured.items.items()))


@frozen(eq=False)
class _Captured(Static):
    items: dict[Variable, Item]

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        return _Captured, list(self.items.values())

    def with_parts(self, parts: Sequence[Item]) -> Static:
        return _Captured(dict(zip(self.items, parts)))


@frozen
class _Sibling(Static):
    """A nested function among the captured variables. Its own are captured beside it, so recursion makes no cycle."""

    function: Local

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        return self.function.definition, [item for _, item in self.function.defaults]

    def with_parts(self, parts: Sequence[Item]) -> Static:
        return evolve(self.function, defaults=tuple(zip(dict(self.function.defaults), parts)))


def define(b: FunctionBuilder, node: Function) -> Local:
    if node not in b.scope.children:
        outer = b.definition
        b.scope.children[node] = Definition(node, outer.source, outer.resolve, b.scope, None, outer.class_name)
        b.scope.children[node].globals = outer.globals
    definition: Definition = b.scope.children[node]
    defaults = {
        name: p.default for name, p in definition.signature.parameters.items() if isinstance(p.default, ast.expr)
    }
    return Local(definition, tuple((name, expressions.operand(b, default)) for name, default in defaults.items()))


def is_function(item: Item) -> bool:
    return isinstance(item, Static) and item.is_function()


def is_callable(type_: Type) -> bool:
    return is_generic(type_, "Callable")


def parameters_of(closure: Item) -> list[Value]:
    assert isinstance(closure, Value) and closure.node is not None
    return list(closure.node.attributes["callee"].parameters[len(closure.node.inputs) :])


def closure_of(b: FunctionBuilder, function: Static, expected: Type | None) -> Value:
    """A function as a value. Parameters that nothing gives a type take it from the first call."""
    if declared := expected and expressions.declared_as(expected, "Callable"):
        return closure_for(b, function, declared.children[:-1], declared.children[-1])
    key = b.key("closure", flatten(b, function, [])[0])
    noted = b.session.notes.get(key)
    closure = closure_for(b, function, noted.children[:-1] if noted else _own_parameters(b, function))
    b.session.sites[closure] = Site(key, is_free=True)
    return closure


def _own_parameters(b: FunctionBuilder, function: Static) -> list[Type]:
    if isinstance(function, Partial) and isinstance(function.function, Static):
        return _own_parameters(b, function.function)[len(function.items) - len(function.names) :]
    if isinstance(function, flow.Choice):
        return _own_parameters(b, function.options[0])
    if isinstance(function, dispatch.OperatorName):
        return [NEVER] * min(sum(not a.has_default for a in o.schema.arguments) for o in function.overloads.operators)
    definition = function.definition if isinstance(function, Local) else function
    if not isinstance(definition, Definition):
        return [NEVER]
    required = [
        p for p in definition.signature.parameters.values() if p.kind < p.VAR_POSITIONAL and p.default is p.empty
    ]
    return [type_annotations.parameter_type(b.session, definition, p.name) or NEVER for p in required]


def closure_for(
    b: FunctionBuilder, function: Item, parameters: Sequence[Type], result: Type | None = None, escapes: bool = True
) -> Value:
    values: list[Value] = []
    outline, rebuild = flatten(b, function, values)
    if escapes:
        _share_what_changes(b, function)
    at = b.at

    def body(inner: FunctionBuilder) -> None:
        inner.at, inputs = at, iter(inner.instance.graph.parameters)
        rebuilt = rebuild(inputs)
        if NEVER in parameters:
            inner.fail(TypeError, f"the types of the parameters of {function} are not known: annotate them")
        functions.return_(inner, inner.call(rebuilt, Arguments(list(inputs))))

    types = [*(value.type for value in values), *parameters]
    key = (b.definition, at, outline, result, *types)
    instance = b.session.instances.get(key) or functions.compile_graph(
        b.session, b.definition, "closure", key, types, values, result, body
    )
    type_ = GenericType("Callable", (*parameters, instance.result))
    return b.emit(Kind.CLOSURE, values, type_, callee=instance.graph)


def _share_what_changes(b: FunctionBuilder, function: Item) -> None:
    if isinstance(function, Local):
        for variable, item in function.capture(b).items():
            if not isinstance(item, InCell) and (variable.changes or item is _UNSET):
                b.session.note(("cell", variable), True)
    elif isinstance(function, Static):
        for part in function.parts(b)[1]:
            _share_what_changes(b, part)
