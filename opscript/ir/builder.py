"""Appending nodes to a block, calls of operators above all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opscript.errors import Span
from opscript.ir.graph import Block, Exit, Value
from opscript.ir.kinds import Kind
from opscript.schema import Argument, Match
from opscript.schema.plans import list_item_type
from opscript.types import (
    ANY,
    FLOAT,
    INT,
    SCALAR,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    class_type,
    contains,
    is_subtype,
    item_type,
    join,
    list_of,
    members,
    type_of,
)


class Builder:
    """Wherever it takes a value, it also takes a constant or a list of either."""

    def __init__(self, block: Block, span: Span | None = None) -> None:
        self.block, self.span = block, span

    def add(self, kind: str, inputs: Sequence[object], *types: Type, **attributes: Any) -> list[Value]:
        return self.block.add(kind, [self.value(item) for item in inputs], types, self.span, **attributes).outputs

    def value(self, item: object, type_: Type | None = None) -> Value:
        if isinstance(item, Value):
            return item
        if isinstance(item, list):
            items = [self.value(each) for each in item]
            return self.add(Kind.LIST_CONSTRUCT, items, list_of(join(*{each.type for each in items})))[0]
        return self.block.constant(item, type_, self.span)

    def follow(self, plan: Match, given: Sequence[Value]) -> list[Value]:
        """Call an overload as matching has planned. Gives every result."""
        inputs = plan.arguments(given, self)
        return self.block.add(plan.schema.name, inputs, plan.returns, self.span, plan.schema.overload_name).outputs

    def fail(self, error: Exception) -> None:
        """End the block by raising."""
        cls = type(error)
        made = self.add("py::construct", [self.value(cls, ANY), str(error)], class_type(cls))
        self.block.close(Exit.RAISE, made, self.span)

    def check(self, condition: Value, error: Exception) -> None:
        failing = Builder(Block(), self.span)
        failing.fail(error)
        self.add(Kind.IF, [condition], blocks=[Block(), failing.block])

    # The steps of a plan

    def default(self, argument: Argument) -> Value:
        default = argument.default_value
        if isinstance(default, list):  # a constant list may change, so nothing could be read from it
            return self.new_list([self.value(item) for item in default], list_item_type(argument.type))
        type_ = type_of(default)
        return self.value(default, type_ if is_subtype(type_, argument.type) else argument.type)

    def number(self, value: Value, wanted: Type) -> Value:
        if not isinstance(value.type, TensorType):
            return value
        if FLOAT not in members(wanted):
            return self.add("py::index", [value], INT)[0]
        (item,) = self.add("aten::item", [value], SCALAR)
        return item if is_subtype(SCALAR, wanted) else self.refine(item, FLOAT)

    def new_list(self, items: Sequence[Value], wanted: Type) -> Value:
        if wanted in (INT, FLOAT):  # which number a Scalar is shows only at run time
            items = [self.refine(item, wanted) if item.type == SCALAR else item for item in items]
        elif contains(wanted, lambda part: isinstance(part, TypeVariable)):
            wanted = self.common_type([item.type for item in items])
        return self.add(Kind.LIST_CONSTRUCT, items, list_of(wanted))[0]

    def list_from(self, sequence: Value, wanted: Type, as_numbers: bool) -> Value:
        if (items := self.known_items(sequence)) is not None:
            return self.new_list([self.number(item, wanted) for item in items] if as_numbers else items, wanted)
        if as_numbers:
            return self.add("py::numbers", [sequence], list_of(SCALAR))[0]
        return self.add("py::list", [sequence], list_of(item_type(sequence.type) or wanted))[0]

    # What a builder that knows more about its values may do better

    def known_items(self, sequence: Value) -> list[Value] | None:
        if not isinstance(sequence.type, TupleType):
            return None
        if sequence.node is not None and sequence.node.kind == Kind.TUPLE_CONSTRUCT:
            return sequence.node.inputs
        return self.add(Kind.TUPLE_UNPACK, [sequence], *sequence.type.items)

    def refine(self, value: Value, type_: Type) -> Value:
        return self.add(Kind.REFINE, [value], type_)[0]

    def common_type(self, types: Sequence[Type]) -> Type:
        return join(*types)
