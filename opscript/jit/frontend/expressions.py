"""Expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from opscript.ir import Value
from opscript.jit.frontend import calls, closures, comprehensions, flow, narrowing, operators, sequences, variables
from opscript.jit.frontend.inference import is_generic
from opscript.jit.frontend.items import Group, Item, Spread
from opscript.jit.frontend.scopes import Variable
from opscript.jit.frontend.unsupported import refuse
from opscript.types import STR, TupleType, Type, members

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


def evaluate(b: FunctionBuilder, node: Any, expected: Type | None = None) -> Item:
    """`expected` is the type declared for the result. It gives a literal its type, and is not checked here."""
    links = []
    while (head := _HEADS.get(type(node))) is not None:  # `a + b + c` and `a.f().g()` may be very long
        links.append(node)
        node = getattr(node, head)
    b.at, kind = node, type(node)
    if kind is ast.Name:
        item = variables.load(b, node.id)
    elif kind is ast.Constant:
        item = refuse(b, node) if isinstance(node.value, bytes) else b.constant(node.value)
    else:
        item = b.session.descend(_OTHERS.get(kind, refuse), b, node, None if links else expected)
    while links:
        node = b.at = links.pop()
        b.called = node if links and type(links[-1]) is ast.Call else None
        item = _LINKS[type(node)](b, node, item, None if links else expected)
    b.at = node
    return item


def operand(b: FunctionBuilder, node: ast.expr, expected: Type | None = None) -> Item:
    """Evaluate a part of the current construct, and come back to that."""
    at = b.at
    item, b.at = evaluate(b, node, expected), at
    return item


def value(b: FunctionBuilder, node: ast.expr, expected: Type | None = None) -> Value:
    at = b.at
    found, b.at = b.value(evaluate(b, node, expected), expected), at
    return found


def test(b: FunctionBuilder, node: ast.expr) -> Value:
    """An expression of which only the truth matters, so the operands of `and` and `or` may be of any types."""
    at, b.at = b.at, node
    if isinstance(node, ast.BoolOp):
        found = flow.short_circuit(b, [partial(test, b, each) for each in node.values], isinstance(node.op, ast.And))
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        found = narrowing.negate(b, b.session.descend(test, b, node.operand))
    else:
        found = narrowing.truth(b, evaluate(b, node))
    b.at = at
    return found


def spread(b: FunctionBuilder, nodes: Sequence[ast.expr], expected: Sequence[Type | None] = ()) -> list[Item]:
    """The items of a display or the arguments of a call. A starred tuple is taken apart here."""
    items: list[Item] = []
    for index, node in enumerate(nodes):
        if isinstance(node, ast.Starred):
            starred = operand(b, node.value)
            if (known := sequences.known_items(b, starred)) is None:
                iterable = sequences.iterable(b, starred)[0]
                # Later items may change a list, so it is read now.
                known = [Spread(b.operator("py::tuple", iterable) if nodes[index + 1 :] else iterable)]
            items += known
        else:
            items.append(operand(b, node, expected[index] if index < len(expected) else None))
    return items


def declared_as(expected: Type | None, name: str) -> Type | None:
    """The one list, dict or set among the alternatives of a declared type."""
    found = [option for option in members(expected) if is_generic(option, name)] if expected else []
    return found[0] if len(found) == 1 else None


def _list(b: FunctionBuilder, node: ast.List | ast.Set, expected: Type | None) -> Value:
    expected = declared_as(expected, "List")
    wanted = expected.children[0] if expected else None
    items = spread(b, node.elts, [wanted] * len(node.elts))
    if any(isinstance(item, Spread) for item in items):
        return sequences.concatenate(b, items)
    if wanted is not None:
        return b.make_list([b.coerce(item, wanted, "an item of this list") for item in items], expected)
    return b.make_list(as_values(b, items))


def as_values(b: FunctionBuilder, items: Sequence[Item]) -> list[Value]:
    return [i if isinstance(i, Value) else flow.each_round(b, n, partial(b.value, i)) for n, i in enumerate(items)]


def _set(b: FunctionBuilder, node: ast.Set, expected: Type | None) -> Value:
    return b.operator("py::set", _list(b, node, None))


def _tuple(b: FunctionBuilder, node: ast.Tuple, expected: Type | None) -> Item:
    options = [option for option in members(expected) if isinstance(option, TupleType)] if expected else []
    is_plain = len(options) == 1 and not any(map(sequences.is_starred, node.elts))
    items = spread(b, node.elts, options[0].items if is_plain else ())
    if any(isinstance(item, Spread) for item in items):
        return b.operator("py::tuple", sequences.concatenate(b, items))
    if is_plain and len(items) == len(options[0].items):
        items = list(map(b.value, items, options[0].items))
    return sequences.tuple_of_items(b, items)


def _dict(b: FunctionBuilder, node: ast.Dict, expected: Type | None) -> Value:
    expected = declared_as(expected, "Dict")
    parts: list[Value] = []
    keys: list[Item] = []
    items: list[Item] = []

    def flush() -> None:
        if expected is None:
            parts.append(flow.each_round(b, len(parts), lambda: b.make_dict(as_values(b, keys), as_values(b, items))))
        else:
            pairs = zip((keys, items), expected.children, ("a key of this dict", "a value of this dict"))
            columns = [[b.coerce(item, type_, what) for item in column] for column, type_, what in pairs]
            parts.append(b.make_dict(columns[0], columns[1], expected))
        del keys[:], items[:]

    for key, item in zip(node.keys, node.values):
        if key is None:
            flush()
            parts.append(value(b, item))
        else:
            keys.append(operand(b, key))
            items.append(operand(b, item, expected and expected.children[1]))
    flush()
    result = parts[0]
    for part in parts[1:]:
        result = b.operator("py::or_", result, part)
    return result


def _slice(b: FunctionBuilder, node: ast.Slice, expected: Type | None) -> Value:
    bounds = [b.constant(None) if each is None else operand(b, each) for each in (node.lower, node.upper, node.step)]
    return b.operator("py::slice", *bounds)


def _conditional(b: FunctionBuilder, node: ast.expr, expected: Type | None) -> Item:
    cases = []
    while isinstance(node, ast.IfExp):
        cases.append((partial(test, b, node.test), partial(operand, b, node.body, expected)))
        node = node.orelse
    return flow.choose(b, cases, partial(operand, b, node, expected))


def _boolean(b: FunctionBuilder, node: ast.BoolOp, expected: Type | None) -> Item:
    result = operand(b, node.values[0], expected)
    for each in node.values[1:]:
        result = operators.pick(b, result, partial(operand, b, each, expected), isinstance(node.op, ast.And))
    return result


def _searched(b: FunctionBuilder, node: ast.List | ast.Set) -> Item:
    """The display in `x in [a, b]`, which may hold statics."""
    items = spread(b, node.elts)
    if any(isinstance(item, Spread) for item in items):
        return sequences.concatenate(b, items)
    values = [item for item in items if isinstance(item, Value)]
    return b.make_list(values) if len(values) == len(items) else Group(tuple(items))


def _compare(b: FunctionBuilder, node: ast.Compare, expected: Type | None) -> Item:
    previous = Variable("operand")  # each operand is evaluated once, and only if the comparisons before it hold

    def step(op: ast.cmpop, right: ast.expr, left: Item | None = None) -> Item:
        left = left or flow.settled(b.env.get(previous), b.env)
        if isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Set):
            item = _searched(b, right)
        else:
            item = operand(b, right)
        if right is not node.comparators[-1]:
            b.env.entries[previous] = item
        return operators.compare(b, op, left, item)

    result = step(node.ops[0], node.comparators[0], operand(b, node.left))
    for pair in zip(node.ops[1:], node.comparators[1:]):
        result = operators.pick(b, result, partial(step, *pair), True)
    return result


def _named(b: FunctionBuilder, node: ast.NamedExpr, expected: Type | None) -> Item:
    item = operand(b, node.value, expected)
    variables.store(b, node.target.id, item)
    return item


def _formatted(b: FunctionBuilder, node: ast.FormattedValue, expected: Type | None) -> Value:
    shown = value(b, node.value)
    if node.conversion >= 0:
        shown = b.operator({"s": "py::str", "r": "py::repr", "a": "py::ascii"}[chr(node.conversion)], shown)
    if node.format_spec is None:
        return shown if shown.type is STR else b.operator("py::format", shown)
    return b.operator("py::format", shown, value(b, node.format_spec))


def _joined(b: FunctionBuilder, node: ast.JoinedStr, expected: Type | None) -> Value:
    parts = [value(b, part) for part in node.values]
    return parts[0] if len(parts) == 1 else b.operator("str::join", b.constant(""), b.make_tuple(parts))


def _unary(b: FunctionBuilder, node: ast.UnaryOp, expected: Type | None) -> Value:
    if isinstance(node.op, ast.Not):
        return test(b, node)
    return operators.unary(b, operators.OPERATORS[type(node.op)][0], operand(b, node.operand))


def _binary(b: FunctionBuilder, node: ast.BinOp, left: Item, expected: Type | None) -> Item:
    return operators.binary(b, operators.OPERATORS[type(node.op)][0], left, operand(b, node.right))


def index(b: FunctionBuilder, node: ast.Subscript, owner: Item) -> Item:
    """What is between the brackets. In `Callable[[int], int]` a list holds types."""
    if isinstance(owner, Value) or not isinstance(node.slice, ast.Tuple):
        return operand(b, node.slice)
    parts = [Group(tuple(spread(b, e.elts))) if isinstance(e, ast.List) else operand(b, e) for e in node.slice.elts]
    return Group(tuple(parts))


# Expressions that start with another: the field that holds it, and how to go on from its item.
_HEADS: dict[type, str] = {ast.BinOp: "left", ast.Attribute: "value", ast.Subscript: "value", ast.Call: "func"}
_LINKS: dict[type, Callable[[FunctionBuilder, Any, Item, Type | None], Item]] = {
    ast.BinOp: _binary,
    ast.Attribute: lambda b, node, owner, _: b.attribute(owner, b.definition.mangle(node.attr)),
    ast.Subscript: lambda b, node, owner, _: sequences.subscript(b, owner, index(b, node, owner)),
    ast.Call: lambda b, node, function, expected: calls.call(b, node, function, expected),
}
_OTHERS: dict[type, Callable[[FunctionBuilder, Any, Type | None], Item]] = {
    ast.List: _list,
    ast.Set: _set,
    ast.Tuple: _tuple,
    ast.Dict: _dict,
    ast.Slice: _slice,
    ast.IfExp: _conditional,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.UnaryOp: _unary,
    ast.NamedExpr: _named,
    ast.JoinedStr: _joined,
    ast.FormattedValue: _formatted,
    ast.Lambda: lambda b, node, _: closures.define(b, node),
    ast.GeneratorExp: lambda b, node, _: comprehensions.Generator.of(b, node).as_value(b, None),
    **dict.fromkeys(
        (ast.ListComp, ast.SetComp, ast.DictComp), lambda b, node, expected: comprehensions.build(b, node, expected)
    ),
}
