"""Subscripts, unpacking and iteration. A tuple of known length is taken apart while compiling."""

from __future__ import annotations

import ast
import enum
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from opscript.errors import ScriptError
from opscript.ir import Kind, Value
from opscript.jit.frontend import arrays, classes, constants, flow, modules, narrowing, numpy_names, python_objects
from opscript.jit.frontend.environment import Path
from opscript.jit.frontend.inference import deepen, describe, is_generic, unify
from opscript.jit.frontend.items import Group, Item, Spread, Static
from opscript.types import (
    INT,
    NDARRAY,
    NEVER,
    NONE,
    SCALAR,
    SLICE,
    TensorType,
    TupleType,
    Type,
    UnionType,
    is_subtype,
    item_type,
    list_of,
    members,
)

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

ITEMS = "[]"  # the name of the paths to the items of lists and dicts
_UNKNOWN = object()


def known(value: Item) -> object:
    """The int, string or slice that an index is, if that is known while compiling."""
    node = value.node if isinstance(value, Value) else None
    if node is not None and node.kind == Kind.CONSTANT and isinstance(node.attributes["value"], int | str | slice):
        return node.attributes["value"]
    if node is not None and node.kind == "py::slice" and all(bound.is_constant for bound in node.inputs):
        found = slice(*(bound.constant for bound in node.inputs))
        return _UNKNOWN if found.step == 0 else found
    return _UNKNOWN


def tuple_item(b: FunctionBuilder, items: Value, index: int) -> Value:
    return _as_field(b, items, index, b.emit(Kind.TUPLE_INDEX, [items, b.constant(index)], items.type.children[index]))


def _as_field(b: FunctionBuilder, items: Value, index: int, item: Value) -> Value:
    """Every read of a tuple's item is the same value, so what is known of one holds for all."""
    if (first := b.fields.setdefault((b.root(items), index), item)) is not item:
        b.aliases[item] = first
    return b.narrow(item)


def unpack_tuple(b: FunctionBuilder, items: Value) -> list[Value]:
    if items.node is not None and items.node.kind == Kind.TUPLE_CONSTRUCT:
        return [b.narrow(item) for item in items.node.inputs]
    if items.is_constant:
        return list(map(b.constant, items.constant, items.type.children))
    outputs = b.add(Kind.TUPLE_UNPACK, [items], items.type.children).outputs if items.type.children else []
    return [_as_field(b, items, index, item) for index, item in enumerate(outputs)]


def known_items(b: FunctionBuilder, item: Item) -> list[Item] | None:
    """The items of a tuple whose length is known."""
    if isinstance(item, Static):
        return item.elements(b)
    return [*unpack_tuple(b, item)] if isinstance(item.type, TupleType) else None


def tuple_of_items(b: FunctionBuilder, items: list[Item]) -> Item:
    values = [item for item in items if isinstance(item, Value)]
    return b.make_tuple(values) if len(values) == len(items) else Group(tuple(items))


def iterable(b: FunctionBuilder, item: Item) -> tuple[Value, Type]:
    """Something that Python can iterate over, and the type of its items."""
    if isinstance(item, python_objects.PythonObject) and isinstance(item.object, enum.EnumType):
        item = b.make_list([b.constant(member) for member in item.object])  # type: ignore[var-annotated]
    deepen(b.session, value := b.value(item))
    if arrays.is_array(value):
        return b.refine(value, NDARRAY), NDARRAY
    if isinstance(value.type, TensorType):
        value = b.operator("aten::unbind", _with_rows(b, value))
    elif method := classes.special_method(b, value, "__iter__"):
        value = method()
    elif narrowing.needs_distributing(b, value.type) and NONE not in members(value.type):
        value = b.value(narrowing.distribute(b, value, lambda option: iterable(b, option)[0]))
    if (found := item_type(value.type)) is None:
        hint = narrowing.explain_union(value) if isinstance(value.type, UnionType) else None
        raise b.error(f"a value of type {describe(value.type)} cannot be iterated over", hint)
    return value, unify(value.type.children) if isinstance(value.type, TupleType) and found is not NEVER else found


def _with_rows(b: FunctionBuilder, tensor: Value) -> Value:
    b.operator("aten::len", tensor)  # raises Python's TypeError at rank 0
    return tensor


def unpack(b: FunctionBuilder, item: Item, count: int, star: int | None = None) -> list[Any]:
    """Exactly `count` items. The one at position `star` is a list of all that are left over."""
    if (items := known_items(b, item)) is not None:
        if len(items) != count if star is None else len(items) < count - 1:
            name = f" '{item.name}'" if isinstance(item, Value) and item.name else ""
            raise b.error(f"the tuple{name} has {len(items)} items, which cannot be unpacked into {count} targets")
        if star is not None:
            end = len(items) - (count - 1 - star)
            items[star:end] = [b.make_list([b.value(each) for each in items[star:end]])]
        return items
    value, type_ = iterable(b, item)
    if value.type == NDARRAY and star is None:
        value = arrays.syntax(b, "unpack", value, b.constant(count))
    if value.node is not None and value.node.kind == "py::unzip" and star is None:
        return _unpack_columns(b, value, count)
    if star is not None:
        parts = b.operator("py::unpack_starred", value, b.constant(star), b.constant(count - 1 - star))
        before, middle, after = unpack_tuple(b, parts)
        return [*unpack(b, before, star), middle, *unpack(b, after, count - 1 - star)]
    if not is_generic(value.type, "List", "Tuple"):
        value = b.operator("py::list", value)
    return list(b.add(Kind.LIST_UNPACK, [value], [type_] * count).outputs)


def _unpack_columns(b: FunctionBuilder, columns: Value, count: int) -> list[Value]:
    """`a, b = zip(*pairs)`, where each column has a type of its own."""
    assert columns.node is not None
    row, listed = item_type(columns.node.inputs[0].type), b.operator("py::list", columns)
    found = unpack(b, listed, count)
    if isinstance(row, TupleType) and len(row.items) == count:
        return [b.refine(column, column.type.map(lambda _, t=type_: t)) for column, type_ in zip(found, row.items)]
    return found


def _path(b: FunctionBuilder, container: Value, index: Value) -> Path:
    position = known(index)
    return Path(b.root(container), ITEMS, position if isinstance(position, int | str) else b.root(index))


def subscript(b: FunctionBuilder, owner: Item, index: Item) -> Item:
    if isinstance(owner, modules.LiveModule):
        return owner.subscript(b, index)
    position = known(index)
    if isinstance(owner, Group) and position is _UNKNOWN:
        constants.unroll_loops_behind(b, index)
    if isinstance(owner, Group) and (owner.names or position is not _UNKNOWN):
        return _static_item(b, owner, position)
    if isinstance(owner, Static) and not isinstance(owner, Group):
        return owner.subscript(b, index) or python_objects.subscript(b, owner, index)
    container, key = b.value(owner), b.value(index)
    type_ = container.type
    deepen(b.session, container)
    if arrays.is_array(container):
        return arrays.syntax(b, "getitem", container, classes.as_plain(b, key))
    if isinstance(type_, TensorType):
        return b.operator("aten::getitem", container, arrays.as_tensor(b, classes.as_plain(b, key)))
    if method := classes.special_method(b, container, "__getitem__"):
        return method(key)
    if isinstance(type_, TupleType):
        return _index_tuple(b, container, key)
    if isinstance(type_, UnionType) and not is_subtype(type_, SCALAR):
        return narrowing.distribute(b, container, lambda option: subscript(b, option, key))
    found = b.operator("py::getitem", container, classes.as_plain(b, key) if not is_generic(type_, "Dict") else key)
    return found if key.type is SLICE else b.recall(_path(b, container, key), found)


def _static_item(b: FunctionBuilder, group: Group, position: Any) -> Item:
    if isinstance(position, slice):
        return Group(group.items[position])
    try:
        return group.items[position if group.names is None else group.names.index(position)]
    except (IndexError, ValueError, TypeError):
        raise b.error(f"{group} has no such item") from None


def _index_tuple(b: FunctionBuilder, items: Value, index: Value) -> Value:
    position, types = known(index), items.type.children
    name = f"the tuple '{items.name}'" if items.name else "this tuple"
    if isinstance(position, slice):
        return b.make_tuple(unpack_tuple(b, items)[position])
    if isinstance(position, int):
        if not -len(types) <= position < len(types):
            raise b.error(f"index {position} is out of range for {name}, which has {len(types)} items")
        return tuple_item(b, items, position % len(types))
    if index.type is not SLICE and len({*members(unify(types))} - {NONE}) > 1 and len(set(types)) > 1:
        raise b.error(f"{name} mixes types, {items.type}, so its index must be a constant")
    return b.operator("py::getitem", items, classes.as_plain(b, index))


def store_item(b: FunctionBuilder, owner: Item, index: Item, item: Item) -> None:
    if isinstance(owner, numpy_names.Flat):
        return owner.store_item(b, index, item)
    container, key = b.value(owner), b.value(index)
    if arrays.is_array(container):
        arrays.syntax(b, "setitem", b.refine(container, NDARRAY), classes.as_plain(b, key), item)
    elif isinstance(container.type, TensorType):
        b.operator(
            "aten::setitem",
            container,
            *(arrays.as_tensor(b, each) for each in (classes.as_plain(b, key), b.value(item))),
        )
    elif method := classes.special_method(b, container, "__setitem__"):
        method(key, item)
    elif isinstance(container.type, TupleType) or is_generic(container.type, "Tuple"):
        raise b.error("a tuple's items cannot be assigned", "build a new tuple, or use a list")
    else:
        value = b.value(item, container.type.children[-1] if container.type.children else None)
        b.operator("py::setitem", container, key, value)
        if key.type is not SLICE:
            b.record(_path(b, container, key), value)


def delete_item(b: FunctionBuilder, owner: Item, index: Item) -> None:
    if method := classes.special_method(b, b.value(owner), "__delitem__"):
        method(index)
    else:
        b.operator("py::delitem", owner, index)


def length(b: FunctionBuilder, item: Item) -> Value:
    if isinstance(item, Static) and (items := item.elements(b)) is not None:
        return b.constant(len(items))
    value = iterable(b, item)[0] if isinstance(item, Static) else item
    deepen(b.session, value)
    if isinstance(value.type, TupleType):
        return b.constant(len(value.type.items), INT)
    if arrays.is_array(value):
        return arrays.syntax(b, "len", value)
    if method := classes.special_method(b, value, "__len__"):
        return method()
    if narrowing.needs_distributing(b, value.type, "__len__"):
        return b.value(narrowing.distribute(b, value, lambda option: length(b, option)))
    return b.operator("aten::len" if isinstance(value.type, TensorType) else "py::len", value)


def is_starred(node: ast.AST) -> bool:
    return isinstance(node, ast.Starred | ast.MatchStar)


def iterable_or_value(b: FunctionBuilder, item: Static) -> Value:
    is_enum = isinstance(item, python_objects.PythonObject) and isinstance(item.object, enum.EnumType)
    return iterable(b, item)[0] if is_enum else b.value(item)


def concatenate(b: FunctionBuilder, items: Sequence[Item]) -> Value:
    """A new list of some items, among which are starred iterables."""
    result: Value | None = None
    for is_spread, run in itertools.groupby(items, lambda item: isinstance(item, Spread)):
        if is_spread:
            parts = [b.operator("py::list", item.iterable) for item in run if isinstance(item, Spread)]
        else:
            values = [b.value(item) for item in run]
            parts = [b.emit(Kind.LIST_CONSTRUCT, values, list_of(unify(value.type for value in values)))]
        for part in parts:
            result = part if result is None else b.operator("py::add", result, part)
    return result or b.make_list([])


def call_with_each_count(
    b: FunctionBuilder, items: Sequence[Item], counts: Sequence[int], call: Callable[[list[Item]], Item]
) -> Item:
    """A call with starred arguments, compiled for each number of arguments that it can take."""
    spreads = [index for index, item in enumerate(items) if isinstance(item, Spread)]
    before, after = items[: spreads[0]], items[spreads[-1] + 1 :]
    starred = concatenate(b, items[spreads[0] : spreads[-1] + 1])

    def attempt(count: int) -> Item:
        return flow.each_round(b, count, lambda: call(spread_over(b, [*before, Spread(starred), *after], count)))

    def compiles(count: int) -> bool:
        try:
            flow.compile_arm(b, partial(attempt, count))
        except ScriptError:
            return False
        return True

    def has(count: int) -> Value:
        return b.operator("py::eq", length(b, starred), b.constant(count - len(before) - len(after)))

    possible = [count for count in counts if count >= len(before) + len(after)] or [len(before) + len(after)]
    *others, last = (possible[1:] and list(filter(compiles, possible))) or possible[:1]
    cases = [(partial(has, count), partial(attempt, count)) for count in others]
    return flow.choose(b, cases, partial(attempt, last))


def spread_over(b: FunctionBuilder, items: Sequence[Item], count: int) -> list[Item]:
    """Arguments for `count` parameters, of which a starred iterable has to fill those that are left."""
    spreads = [index for index, item in enumerate(items) if isinstance(item, Spread)]
    start, end = spreads[0], spreads[-1] + 1
    missing = count - (len(items) - (end - start))
    given = b.operator("py::arguments", concatenate(b, items[start:end]), b.constant(max(missing, 0)))
    return [*items[:start], *unpack(b, given, max(missing, 0)), *items[end:]]
