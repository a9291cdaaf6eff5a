"""Statements."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from opscript.ir import Exit, Value
from opscript.jit.frontend import (
    accumulators,
    attributes,
    closures,
    comprehensions,
    dialects,
    expressions,
    flow,
    functions,
    handlers,
    loops,
    operators,
    patterns,
    python_objects,
    sequences,
    type_annotations,
    variables,
)
from opscript.jit.frontend.items import Arguments, Item
from opscript.jit.frontend.scopes import assigned_names, statements_in
from opscript.jit.frontend.unsupported import refuse
from opscript.types import SCALAR, TENSOR, Type, is_subtype, join

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


def run(b: FunctionBuilder, body: list[ast.stmt]) -> None:
    at = b.at
    for node in body:
        b.at = b.statement = node
        compile_statement: Callable[[FunctionBuilder, Any], object] = _STATEMENTS.get(type(node), refuse)
        compile_statement(b, node)
    b.at = at


def assign(b: FunctionBuilder, target: ast.expr, item: Item, declared: Type | None = None) -> None:
    at, b.at = b.at, target
    match target:
        case ast.Name(name):
            variables.store(b, name, item)
        case ast.Attribute(owner, name):
            attributes.store(b, expressions.operand(b, owner), b.definition.mangle(name), item, declared)
        case ast.Subscript(owner, index):
            sequences.store_item(b, expressions.operand(b, owner), expressions.operand(b, index), item)
        case ast.Tuple(targets) | ast.List(targets):
            star = next((index for index, each in enumerate(targets) if sequences.is_starred(each)), None)
            for each, part in zip(targets, sequences.unpack(b, item, len(targets), star)):
                assign(b, each.value if isinstance(each, ast.Starred) else each, part)
    b.at = at


def _declared_type(b: FunctionBuilder, target: ast.expr) -> Type | None:
    variable = b.scope.find(target.id) if isinstance(target, ast.Name) else None
    return b.declared.get(variable) if variable else None


def _assign(b: FunctionBuilder, node: ast.Assign) -> None:
    comment = b.definition.type_comments.get(node.end_lineno or 0)
    if comment and len(node.targets) == 1:
        return _declare(b, node.targets[0], comment, node.value)
    match node:
        case ast.Assign([ast.Tuple() as targets], ast.GeneratorExp() as generator):  # all its items are read at once
            return assign(b, targets, comprehensions.Generator.of(b, generator).as_list(b))
        # `rows = [cat(row) for row in rows]` gives a declared name to something else.
        case ast.Assign([ast.Name(name)], ast.ListComp(_, [ast.comprehension(_, ast.Name(source))])) if source == name:
            b.declared.pop(b.scope.find(name), None)  # type: ignore[arg-type]
    item = expressions.operand(b, node.value, _declared_type(b, node.targets[0]))
    for target in node.targets:
        assign(b, target, item)


def _declare(b: FunctionBuilder, target: ast.expr, annotation: ast.expr | str, initial: ast.expr | None) -> None:
    declared = dialects.binding(b.definition, type_annotations.declared_type(b, annotation))
    if declared and isinstance(target, ast.Name) and (variable := b.scope.find(target.id)):
        b.declared[variable] = declared
    if initial is not None:
        assign(b, target, expressions.operand(b, initial, declared), declared)


def _augmented(b: FunctionBuilder, node: ast.AugAssign) -> None:
    def updated(current: Item) -> Item:
        operator, operand = operators.OPERATORS[type(node.op)][0], expressions.operand(b, node.value)
        if isinstance(node.target, ast.Name) and isinstance(current, Value) and isinstance(operand, Value):
            if is_subtype(operand.type, join(TENSOR, SCALAR)) and accumulators.is_private(b, node.target.id, current):
                return accumulators.update(b, operator, current, operand)
        return operators.binary(b, operator, current, operand, in_place=True)

    match node.target:
        case ast.Name(name):
            variables.store(b, name, updated(expressions.operand(b, node.target)))
        case ast.Attribute(value, name):
            owner, name = expressions.operand(b, value), b.definition.mangle(name)
            attributes.store(b, owner, name, updated(b.attribute(owner, name)))
        case ast.Subscript(value, position):
            owner, index = expressions.operand(b, value), expressions.operand(b, position)
            sequences.store_item(b, owner, index, updated(sequences.subscript(b, owner, index)))


def _delete(b: FunctionBuilder, targets: list[ast.expr]) -> None:
    for target in targets:
        b.at = target
        match target:
            case ast.Name(name):
                variables.delete(b, name)
            case ast.Subscript(owner, index):
                sequences.delete_item(b, expressions.operand(b, owner), expressions.operand(b, index))
            case ast.Tuple(inner) | ast.List(inner):
                _delete(b, inner)
            case _:
                raise b.unsupported("an attribute cannot be deleted in a script", "set it to None")


def _if(b: FunctionBuilder, node: ast.If) -> None:
    cases: list[tuple[flow.Test, flow.Body]] = []
    rest: list[ast.stmt] = [node]
    while len(rest) == 1 and isinstance(clause := rest[0], ast.If):
        cases.append((partial(expressions.test, b, clause.test), partial(run, b, clause.body)))
        rest = clause.orelse
    flow.choose(b, cases, partial(run, b, rest))


def _while(b: FunctionBuilder, node: ast.While) -> None:
    loop = loops.Loop(b, assigned_names([node.test, *node.body]), reports=bool(node.orelse))

    def iteration() -> None:
        flow.branch(b, expressions.test(b, node.test), flow.nothing, lambda: loop.leave(Exit.BREAK, finished=True))
        run(b, node.body)

    _otherwise(b, loops.repeat(b, loop, iteration), node.orelse)


def _for(b: FunctionBuilder, node: ast.For) -> None:
    def iteration(item: Item) -> None:
        assign(b, node.target, item)
        run(b, node.body)

    items, names = expressions.operand(b, node.iter), assigned_names([node.target, *node.body])
    jumps = any(isinstance(each, ast.Break | ast.Continue) for each in statements_in(node.body, into_functions=False))
    _otherwise(b, loops.for_each(b, items, iteration, names, bool(node.orelse), jumps), node.orelse)


def _otherwise(b: FunctionBuilder, finished: Value, body: list[ast.stmt]) -> None:
    if body:
        flow.branch(b, finished, partial(run, b, body))


def _import(b: FunctionBuilder, node: ast.Import | ast.ImportFrom) -> None:
    """Names are resolved while scripting, so this can only name a module that is loaded by then."""

    def module(name: str) -> Item:
        names = b.definition.globals
        loaded = None if names is None else sys.modules.get(importlib.util.resolve_name(name, names.get("__package__")))
        if loaded is None:
            raise b.unsupported(f"a script cannot import '{name}'", "import it at the top of the module")
        return python_objects.lift(b, loaded)

    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            found = b.attribute(module("." * node.level + (node.module or "")), alias.name)
        else:
            found = module(alias.name)
            found = found if alias.asname else module(alias.name.partition(".")[0])
        variables.store(b, alias.asname or alias.name.partition(".")[0], found)


def _return(b: FunctionBuilder, node: ast.Return) -> None:
    item = b.constant(None) if node.value is None else expressions.evaluate(b, node.value, b.declared_result)
    functions.return_(b, item)


def _define(b: FunctionBuilder, node: ast.FunctionDef) -> None:
    decorators = [expressions.operand(b, each) for each in node.decorator_list]
    function: Item = closures.define(b, node)
    for decorator in reversed(decorators):
        function = b.call(decorator, Arguments([function]))
    variables.store(b, node.name, function)


def _expression(b: FunctionBuilder, node: ast.Expr) -> None:
    if not isinstance(node.value, ast.Constant):
        expressions.evaluate(b, node.value)


_STATEMENTS: dict[type, Callable[[FunctionBuilder, Any], object]] = {
    ast.Assign: _assign,
    ast.AnnAssign: lambda b, node: _declare(b, node.target, node.annotation, node.value),
    ast.AugAssign: _augmented,
    ast.Delete: lambda b, node: _delete(b, node.targets),
    ast.Expr: _expression,
    ast.If: _if,
    ast.While: _while,
    ast.For: _for,
    ast.Break: lambda b, node: loops.leave(b, Exit.BREAK),
    ast.Continue: lambda b, node: loops.leave(b, Exit.CONTINUE),
    ast.Return: _return,
    ast.Assert: lambda b, node: handlers.assert_(b, node),
    ast.Import: _import,
    ast.ImportFrom: _import,
    ast.Raise: lambda b, node: handlers.raise_(b, node),
    ast.Try: lambda b, node: handlers.try_(b, node),
    ast.With: lambda b, node: handlers.with_(b, node),
    ast.Match: lambda b, node: patterns.match_(b, node),
    ast.FunctionDef: _define,
    **dict.fromkeys((ast.Pass, ast.Nonlocal, ast.Global), lambda b, node: None),
}
