"""The nodes that are neither operators nor control flow: constants, tuples, lists and attributes."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum

from opscript import types
from opscript.ir import Kind, Node
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known, Rows, StagedList, Unset, is_constant
from opscript.ops.core.staged import Staged, require
from opscript.types import TupleType, tuple_class

Outputs = list[Known] | None  # None if nothing is learnt


def _constant(residual: Residual, node: Node) -> Outputs:
    return [residual.constant(node.attributes["value"], node.output.type, node.attributes.get("frozen", False))]


def _refine(residual: Residual, node: Node, value: Known) -> Outputs:
    if not isinstance(value, Staged) or types.is_subtype(value.type, node.output.type):
        return [value]
    narrowed = types.meet(value.type, node.output.type) if residual.mode.infers else node.output.type
    if narrowed is types.NEVER and residual.mode.infers:
        return [value]  # what was inferred outranks what was claimed
    return residual.lift_outputs(residual.emit_safe(Kind.REFINE, [residual.materialize(value)], [narrowed]))


def _tuple(residual: Residual, node: Node, *items: Known) -> Outputs:
    assert isinstance(node.output.type, TupleType)
    return [tuple.__new__(tuple_class(node.output.type), items)]


def _list(residual: Residual, node: Node, *items: Known) -> Outputs:
    return [residual.new_list(node.output.type, list(items))] if residual.mode.infers else None


def _index(residual: Residual, node: Node, sequence: Known, index: Known) -> Outputs:
    if isinstance(sequence, Unset):
        return [Unset(None, node.output.type)]
    if not isinstance(index, int):
        return None
    items = residual.items_of(sequence)
    return [items[index]] if items is not None and -len(items) <= index < len(items) else None


def _unpack(residual: Residual, node: Node, sequence: Known) -> Outputs:
    count = len(node.outputs)
    if isinstance(sequence, StagedList) and (rows := sequence.items) is not None:
        length = rows.length() if isinstance(rows, Rows) else len(rows)
        require(length == count, "expected {} values to unpack, not {}", count, length, error=ValueError)
        return [rows.item(index) for index in range(count)] if isinstance(rows, Rows) else list(rows)
    items = residual.items_of(sequence)
    return items if items is not None and len(items) == count else None


def _attribute(residual: Residual, node: Node, owner: Known) -> Outputs:
    name = node.attributes["name"]
    if isinstance(owner, Staged) and owner.value is not None and owner.value.is_constant:
        instance = owner.value.constant
        if name in getattr(type(instance), "__frozen_attributes__", ()):
            return [residual.constant(getattr(instance, name), None, frozen=True)]
    if isinstance(owner, Enum) and name in ("name", "value") and is_constant(field := getattr(owner, name)):
        return [field]
    return None


RULES: dict[str, Callable[..., Outputs]] = {
    Kind.CONSTANT: _constant,
    Kind.UNINITIALIZED: lambda _, node: [Unset(None, node.output.type)],
    Kind.REFINE: _refine,
    Kind.TUPLE_CONSTRUCT: _tuple,
    Kind.LIST_CONSTRUCT: _list,
    Kind.TUPLE_INDEX: _index,
    Kind.TUPLE_UNPACK: _unpack,
    Kind.LIST_UNPACK: _unpack,
    Kind.GET_ATTR: _attribute,
    Kind.SET_ATTR: lambda *_: None,
    Kind.DICT_CONSTRUCT: lambda *_: None,
}
