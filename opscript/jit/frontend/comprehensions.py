"""Comprehensions and generator expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from opscript.ir import Exit, Value
from opscript.jit.frontend import closures, expressions, flow, loops, narrowing, statements, variables
from opscript.jit.frontend.inference import CONSTRUCTORS, noted_or, unify, widen
from opscript.jit.frontend.items import Item, Static
from opscript.jit.frontend.records import record
from opscript.jit.frontend.scopes import Scope, Variable, assigned_names
from opscript.jit.frontend.session import Site
from opscript.types import NEVER, GenericType, Type, is_assignable

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


Comprehension: TypeAlias = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def _iterate(
    b: FunctionBuilder, node: Comprehension, first: Item, innermost: Callable[[], None], breaks: bool = False
) -> Any:
    """The loops and the filters of a comprehension, in a scope of their own."""
    outer, targets = b.scope, [clause.target for clause in node.generators]
    if node not in outer.children:
        outer.children[node] = Scope(outer, [Variable(name, changes=True) for name in assigned_names(targets)], [])
    scope: Scope = outer.children[node]
    names = [name for name in assigned_names([node]) if name not in scope.variables]  # those that `:=` assigns

    def loop(depth: int, items: Item) -> Any:
        clause, is_last = node.generators[depth], depth + 1 == len(node.generators)

        def next_loop() -> None:
            finished = loop(depth + 1, expressions.operand(b, node.generators[depth + 1].iter))
            if breaks:
                flow.branch(b, finished, flow.nothing, lambda: loops.leave(b, Exit.BREAK))

        def iteration(item: Item) -> None:
            statements.assign(b, clause.target, item)
            filters = [partial(expressions.test, b, condition) for condition in clause.ifs]
            passes = flow.short_circuit(b, [lambda: b.constant(True), *filters])
            flow.branch(b, passes, innermost if is_last else next_loop)

        return loops.for_each(b, items, iteration, names, reports=breaks, jumps=breaks)

    b.env.entries.update(dict.fromkeys(scope.variables.values()))
    variables.open_scope(b, scope)
    try:
        return loop(0, first)
    finally:
        b.scope = outer


def build(b: FunctionBuilder, node: Comprehension, expected: Type | None, first: Item | None = None) -> Value:
    """A list, set or dict. Nothing else can see it until it is complete, so its type may grow in place."""
    name, parts = ("Dict", [node.key, node.value]) if isinstance(node, ast.DictComp) else ("List", [node.elt])
    first = first or expressions.operand(b, node.generators[0].iter)
    expected, key = expressions.declared_as(expected, name), b.key("comprehension")
    noted = b.session.notes.get(key)
    result = b.emit(CONSTRUCTORS[name], (), expected or noted_or(noted, GenericType(name, (NEVER,) * len(parts))))
    added = b.session.sources[result] = []

    def add() -> None:
        if expected is None:
            values = [expressions.value(b, part) for part in parts]
            columns = ([*added, *values][index :: len(parts)] for index in range(len(parts)))
            result.type = noted_or(noted, GenericType(name, tuple(unify(v.type for v in each) for each in columns)))
            for value, type_ in zip(values, result.type.children):
                if not is_assignable(value.type, type_):
                    widen(b.session, value, type_)
        else:
            pairs = zip(parts, expected.children)
            values = [b.coerce(expressions.evaluate(b, part, type_), type_, "each item") for part, type_ in pairs]
        added.extend(values)
        kind, overload = ("py::setitem", "dict") if name == "Dict" else ("list::append", "")
        b.add(kind, [result, *values], overload=overload)

    _iterate(b, node, first, add)
    if expected is None:
        b.session.sites[result] = Site(key)
    return b.operator("py::set", result) if isinstance(node, ast.SetComp) else result


@record
class Generator(Static):
    """A generator expression that is a call's argument, until the callee shows how much of it will be read."""

    node: ast.GeneratorExp
    first: Item  # the outermost iterable, which Python evaluates at once

    @classmethod
    def of(cls, b: FunctionBuilder, node: ast.GeneratorExp) -> Generator:
        return cls(node, expressions.operand(b, node.generators[0].iter))

    def as_list(self, b: FunctionBuilder) -> Value:
        at, b.at = b.at, self.node
        result, b.at = build(b, self.node, None, self.first), at
        return result

    def finds(self, b: FunctionBuilder, wanted: bool) -> Value:
        """Whether any item has this truth. It stops at the first that has."""

        def check() -> None:
            arms = lambda: loops.leave(b, Exit.BREAK), flow.nothing
            flow.branch(b, expressions.test(b, self.node.elt), *(arms if wanted else arms[::-1]))

        return narrowing.negate(b, _iterate(b, self.node, self.first, check, breaks=True))

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        """A lazy iterator: `flat_map(lambda item: [element for target in (item,) if ...], iterable)`."""
        head, *rest = self.node.generators
        if head not in b.scope.children:
            once = ast.comprehension(head.target, ast.Tuple([ast.Name("_item", ast.Load())], ast.Load()), head.ifs, 0)
            body = ast.ListComp(ast.GeneratorExp(self.node.elt, rest) if rest else self.node.elt, [once])
            step = ast.Lambda(ast.arguments([], [ast.arg("_item")], None, [], [], None, []), body)
            b.scope.children[head] = ast.fix_missing_locations(ast.copy_location(step, self.node))
        items = b.operator("py::flat_map", closures.define(b, b.scope.children[head]), self.first)
        return b.operator("py::flatten", items) if rest else items
