"""The structural rules of a graph: scopes, exits, and the inputs, outputs and types of each structural node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opscript.errors import Span, VerifyError
from opscript.ir.editing import Steps, descend
from opscript.ir.graph import Block, Exit, Graph, Node, Value
from opscript.ir.kinds import LOOPS, UNPACKS, Kind
from opscript.types import (
    ANY,
    BOOL,
    DEVICE,
    INT,
    LAYOUT,
    MEMORY_FORMAT,
    STR,
    GenericType,
    TensorType,
    TupleType,
    Type,
    dict_of,
    is_consistent,
    join,
    list_of,
    members,
    type_of,
)
from opscript.types.values import TYPE_OF_CLASS


def verify_structure(graph: Graph) -> None:
    """Check a graph and its callees, apart from their operators. Raises `VerifyError`."""
    results: dict[Graph, list[Type] | None] = {}
    for each in graph.callees():
        returns = [block for block in each.walk() if block.exit is Exit.RETURN]
        if odd := next((block for block in returns if len(block.results) != len(returns[0].results)), None):
            raise VerifyError("every 'return' of a graph must have the same number of values", odd.exit_span)
        results[each] = each.result_types() if returns else None
    for each in results:
        descend(_Checker(results).block(each, _Targets(), None))


class _Targets(NamedTuple):
    """The values that each exit defines; None where it has nowhere to go."""

    yielded: Sequence[Value] | None = None
    continued: Sequence[Value] | None = None
    broken: Sequence[Value] | None = None


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _match(what: str, given: Sequence[Type], declared: Sequence[Type], span: Span | None) -> None:
    if len(given) != len(declared):
        raise VerifyError(f"{what}: expected {len(declared)} values, found {len(given)}", span)
    for index, (have, want) in enumerate(zip(given, declared)):
        if not is_consistent(have, want):
            raise VerifyError(f"{what}: value {index} is {have}, where {want} is declared", span)


class _Checker:
    def __init__(self, results: dict[Graph, list[Type] | None]) -> None:
        self.results = results
        self.visible: set[Value] = set()
        self.defined: set[Value] = set()

    def block(self, block: Block, targets: _Targets, span: Span | None) -> Steps:
        self.define(block.parameters, None, span)
        for node in block.body:
            self.use(node.inputs, node.full_name, node.span)
            _check_form(node)
            if node.blocks:
                for inner, leads_to in zip(node.blocks, _check_control(node, targets)):
                    yield self.block(inner, leads_to, node.span)
            elif not node.is_operator:
                self.check_types(node)
            self.define(node.outputs, node, node.span)
        self.exit(block, targets, block.exit_span or span)
        self.visible.difference_update(block.parameters, *(node.outputs for node in block.body))

    def define(self, values: Sequence[Value], node: Node | None, span: Span | None) -> None:
        for value in values:
            if value in self.defined or value.node is not node:
                raise VerifyError(f"{value!r} is defined in two places", span)
            self.defined.add(value)
            self.visible.add(value)

    def use(self, values: Sequence[Value], user: str, span: Span | None) -> None:
        for value in values:
            if value not in self.visible:
                where = "outside the block that defines it" if value in self.defined else "before it is defined"
                raise VerifyError(f"{user} uses {value!r} {where}", span)

    def exit(self, block: Block, targets: _Targets, span: Span | None) -> None:
        what, given = f"'{block.exit}'", _types(block.results)
        self.use(block.results, what, span)
        if block.exit in (Exit.RAISE, Exit.UNREACHABLE):
            _match(what, given, [ANY] * (block.exit is Exit.RAISE), span)
        elif block.exit is not Exit.RETURN:
            defined = targets[(Exit.YIELD, Exit.CONTINUE, Exit.BREAK).index(block.exit)]
            if defined is None:
                place = "a graph or a loop's body" if block.exit is Exit.YIELD else "a block outside any loop"
                raise VerifyError(f"{what} cannot end {place}", span)
            _match(what, given, _types(defined), span)

    def check_types(self, node: Node) -> None:
        given, declared, kind = _types(node.inputs), _types(node.outputs), node.kind
        found: Sequence[Type] | None = None
        if kind == Kind.CONSTANT:
            found = _constant_type(node)
        elif kind == Kind.TUPLE_CONSTRUCT:
            found = [TupleType(tuple(given), getattr(declared[0], "fields", None))]
            if not isinstance(declared[0], TupleType):
                raise VerifyError(f"{kind} makes a tuple, not {declared[0]}", node.span)
        elif kind == Kind.LIST_CONSTRUCT:
            found = [list_of(join(*given))]
        elif kind == Kind.DICT_CONSTRUCT:
            if len(given) % 2:
                raise VerifyError(f"{kind} takes a value after each key", node.span)
            found = [dict_of(join(*given[::2]), join(*given[1::2]))]
        elif kind == Kind.TUPLE_INDEX:
            _match(f"inputs of {kind}", given, [GenericType("Tuple", (ANY,)), INT], node.span)
            found = _item_type(node)
        elif kind in UNPACKS:
            if isinstance(given[0], TupleType):
                found = given[0].items
            elif any(isinstance(option, TensorType) or option in (INT, BOOL) for option in members(given[0])):
                raise VerifyError(f"{kind} cannot unpack {given[0]}", node.span)
        elif kind == Kind.CALL_VALUE and not given:
            raise VerifyError(f"{kind} needs something to call", node.span)
        elif "callee" in node.form.attributes:
            callee = node.attributes["callee"]
            expected = _types(callee.inputs)[: len(given) if kind == Kind.CLOSURE else None]
            _match(f"arguments of {callee.name}", given, expected, node.span)
            found = None if kind == Kind.CLOSURE else self.results[callee]
        if found is not None:
            _match(f"outputs of {kind}", found, declared, node.span)


def _check_form(node: Node) -> None:
    form = node.form
    counts = zip(("inputs", "outputs", "blocks"), form[:3], map(len, (node.inputs, node.outputs, node.blocks)))
    for what, expected, found in counts:
        if expected not in (None, found):
            raise VerifyError(f"{node.full_name} has {found} {what}, and must have {expected}", node.span)
    for name in form.attributes:
        if name not in node.attributes:
            raise VerifyError(f"{node.kind} needs the attribute '{name}'", node.span)
    if "name" in form.attributes and not isinstance(node.attributes["name"], str):
        raise VerifyError(f"the name of a {node.kind} must be a string", node.span)


def _check_control(node: Node, outer: _Targets) -> list[_Targets]:
    """Check a node that has blocks. Returns where the exits of each lead."""
    kind, first = node.kind, node.blocks[0]
    if kind in LOOPS:
        heads = int(kind == Kind.FOR)
        if len(node.inputs) < heads or len(first.parameters) < heads:
            raise VerifyError(f"{kind} needs an iterable, and a parameter for its item", node.span)
        carried = first.parameters[heads:]
        _match(f"inputs of {kind}", _types(node.inputs[heads:]), _types(carried), node.span)
        if heads:
            _match(f"outputs of {kind}", _types(carried), _types(node.outputs), node.span)
        return [_Targets(None, carried, node.outputs)]
    _match(f"the condition of {kind}", _types(node.inputs), [BOOL] * len(node.inputs), node.span)
    if first.parameters or len(node.blocks[1].parameters) != (kind == Kind.TRY):
        raise VerifyError(f"the blocks of {kind} have the wrong number of parameters", node.span)
    return [
        outer._replace(yielded=node.outputs),
        outer._replace(yielded=() if kind == Kind.FINALLY else node.outputs),
    ]


def _constant_type(node: Node) -> list[Type] | None:
    """Known for a number, a string or an array. A container is shared, so its contents may have changed."""
    value = node.attributes["value"]
    if isinstance(value, np.ndarray):
        return [TensorType(value.dtype, value.shape)]
    if isinstance(value, str) and any(
        is_consistent(each, node.output.type) for each in (DEVICE, LAYOUT, MEMORY_FORMAT, STR)
    ):
        return None
    return [type_of(value)] if type(value) in TYPE_OF_CLASS else None


def _item_type(node: Node) -> list[Type] | None:
    items, index = node.inputs
    if not isinstance(items.type, TupleType) or not index.is_constant or not isinstance(index.constant, int):
        return None
    if not -len(items.type.items) <= index.constant < len(items.type.items):
        raise VerifyError(f"{node.kind}: {items.type} has no item {index.constant}", node.span)
    return [items.type.items[index.constant]]
