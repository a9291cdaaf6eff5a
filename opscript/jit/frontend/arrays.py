"""Python's syntax and builtins on NumPy's arrays and scalars, which share the type `ndarray`.

A value that is a number on some paths and an ndarray on others takes the same operators, which suit both.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from opscript.ir import Kind, Value
from opscript.jit.frontend import flow, intrinsics, iterables, narrowing, operators, sequences, type_annotations
from opscript.jit.frontend.inference import is_generic, substitute
from opscript.jit.frontend.items import Arguments, Group, Item, Static
from opscript.types import (
    ANY,
    BOOL,
    FLOAT,
    INT,
    NDARRAY,
    NEVER,
    RANGE,
    SCALAR,
    TENSOR,
    TupleType,
    Type,
    contains,
    contains_ndarray,
    is_subtype,
    join,
    members,
    without,
)

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

# Operators that are given an array in order to make a tensor.
_MAKE_TENSORS = {"torch::from_numpy", "aten::as_tensor", "torch::as_tensor", "torch::asarray"}


def _is_array_like(type_: Type) -> bool:
    is_sequence = type_ is RANGE or isinstance(type_, TupleType) or is_generic(type_, "List", "Tuple")
    return is_sequence or type_ in (NDARRAY, ANY) or is_subtype(type_, SCALAR)


def may_be_array(type_: Type) -> bool:
    """Whether it is `ndarray`, or a union of that with what NumPy would take for one."""
    return type_ is not TENSOR and NDARRAY in members(type_) and all(map(_is_array_like, members(type_)))


def is_array(item: Item) -> bool:
    return isinstance(item, Value) and may_be_array(item.type)


def passes_for_number(given: Type, declared: Type) -> bool:
    """Annotations seldom tell NumPy's scalars from Python's numbers. The value keeps its own type."""
    either = join(NDARRAY, SCALAR)
    is_numeric = is_subtype(given, either) and any(is_subtype(option, either) for option in members(declared))
    return is_numeric and NDARRAY in members(given)


def syntax(b: FunctionBuilder, name: str, *operands: Item) -> Value:
    """The operator that stands for a piece of syntax, or for a builtin."""
    return b.operator(f"numpy::operator_{name}", *operands)


def _or_number(b: FunctionBuilder, result: Value, operands: Sequence[Value], is_test: bool = False) -> Value:
    """Where no operand need be NumPy's, the result may be Python's own number."""
    if not any(each.type == NDARRAY for each in operands):
        result.type = join(NDARRAY, BOOL if is_test else SCALAR)
    return result


def unary(b: FunctionBuilder, name: str, value: Value) -> Value:
    return _or_number(b, syntax(b, name, value), [value])


def binary(b: FunctionBuilder, name: str, left: Value, right: Value, in_place: bool) -> Item | None:
    """None unless the operation is NumPy's."""
    if not is_array(left) and not is_array(right):
        return None
    if TENSOR in (left.type, right.type):
        return operators.binary(b, name, as_tensor(b, left), as_tensor(b, right), in_place)
    if not all(_is_array_like(option) for side in (left, right) for option in members(side.type)):
        return None
    if name == "mul" and left.node is not None and left.node.kind == Kind.LIST_CONSTRUCT and len(left.node.inputs) == 1:
        return operators.binary(b, name, left, syntax(b, "index", right))  # `[0] * counts[i]`
    if in_place and is_array(left) and is_subtype(left.type, join(NDARRAY, SCALAR)):
        return _or_number(b, syntax(b, f"i{name.rstrip('_')}", left, right), [left, right])
    if in_place and not is_subtype(left.type, SCALAR):
        return None
    return _or_number(b, syntax(b, name, left, right), [left, right], name in operators.COMPARISONS)


def as_tensor(b: FunctionBuilder, value: Value) -> Value:
    return b.operator("numpy::to_tensor", value) if value.type == NDARRAY else value


def as_arrays(b: FunctionBuilder, value: Value) -> Value:
    """The result of a function of tensors that was given arrays."""
    if isinstance(value.type, TupleType):
        items = [as_arrays(b, item) for item in sequences.unpack_tuple(b, value)]
        return b.make_tuple(items, substitute(value.type, {TENSOR: NDARRAY}))
    if value.type == TENSOR:
        return b.operator("numpy::from_tensor", value)
    return b.refine(value, substitute(value.type, {TENSOR: NDARRAY}))


def extreme(b: FunctionBuilder, wins: Value, best: Value, other: Value) -> Item:
    """`other if wins else best`, for `min` and `max`."""

    def branch() -> Item:
        return flow.branch(b, narrowing.truth(b, wins), lambda: other, lambda: best)

    return flow.branch(b, syntax(b, "are_alike", best, other), lambda: syntax(b, "choose", wins, other, best), branch)


def has_type(b: FunctionBuilder, value: Value) -> Value:
    """Tell an ndarray from the other members of a union. `np.float64` is a `float`, so no class would do."""
    if value.type == NDARRAY:
        return b.constant(True)
    return narrowing.proving(b, syntax(b, "is_numpys", value), value, NDARRAY, without(value.type, NDARRAY))


def is_instance(b: FunctionBuilder, value: Value, wanted: Item) -> Value:
    """`isinstance`, where the value may be an ndarray. Whether that is a scalar shows only at run time."""
    options = wanted.items if isinstance(wanted, Group) else (wanted,)
    named = [each for each in options if not isinstance(each, Static) or each.as_type() != TENSOR]
    classes = tuple(cls for each in named for cls in type_annotations.classes_named(b, each))
    may_match = issubclass(np.ndarray, classes) or any(issubclass(own, classes) for own in np.sctypeDict.values())
    others = members(without(value.type, NDARRAY))
    matching = [each for each in others if issubclass(narrowing.python_class(each), classes)]
    failing = [each for each in others if each not in matching]
    # Beside a list or None, an ndarray is taken to be an array.
    may_fail = np.ndarray not in classes or all(is_subtype(each, SCALAR) for each in others)
    if_true, if_false = join(*matching, NDARRAY if may_match else NEVER), join(*failing, NDARRAY if may_fail else NEVER)
    if if_true is NEVER:
        return b.constant(False)
    test = syntax(b, "isinstance", value, b.constant(classes, ANY))
    return narrowing.proving(b, test, value, if_true, None if if_false is NEVER else if_false)


def builtin(b: FunctionBuilder, name: str, values: Sequence[Value]) -> Value | None:
    """A builtin that no overload of its operator serves, because it is given ndarrays."""
    match name, values:
        case "py::sum", [items, *start] if contains_ndarray(items.type) or any(map(is_array, start)):
            arguments = Arguments([intrinsics.PYTHON[operator.add], items, *(start or [b.constant(0)])])
            return b.value(iterables.PYTHON[functools.reduce].call(b, arguments))
        case ("py::round" | "py::divmod", _) | ("py::complex", [_]) if any(map(is_array, values)):
            return syntax(b, name.partition("::")[2], *values)
        case "py::getitem" | "dict::get", [table, key, *rest] if is_array(key) and _has_int_keys(table.type):
            return b.operator(name, table, syntax(b, "index", key), *rest)
    return None


def _has_int_keys(type_: Type) -> bool:
    return is_generic(type_, "Dict") and type_.children[0] is INT


def converted(b: FunctionBuilder, value: Value, wanted: Sequence[Type]) -> Value | None:
    """An ndarray for an operator that takes none, as Python or torch would read it."""
    options = {option for type_ in wanted for option in members(type_)}
    if is_array(value) and value.type != NDARRAY and NDARRAY in options:
        return b.refine(value, NDARRAY)  # if it is still a number, NumPy says so
    if value.type == NDARRAY and TENSOR in options:
        return as_tensor(b, value)
    if is_array(value) and {FLOAT, INT} & options:
        return syntax(b, "float" if FLOAT in options else "index", value)
    if contains_ndarray(value.type) and substitute(value.type, {NDARRAY: TENSOR}) in options:
        return b.refine(value, substitute(value.type, {NDARRAY: TENSOR}))
    return None


def gives_arrays(name: str, values: Sequence[Value]) -> bool:
    """Whether a call of an operator on tensors gives arrays, as it does outside a script if it is given only those."""
    has_tensors = any(contains(value.type, lambda part: part == TENSOR) for value in values)
    return name not in _MAKE_TENSORS and not has_tensors and any(contains_ndarray(value.type) for value in values)
