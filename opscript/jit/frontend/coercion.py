"""Putting a value where a type is declared."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opscript.ir import Value
from opscript.jit.frontend import arrays, flow, narrowing, sequences
from opscript.jit.frontend.inference import could_hold, describe, is_generic, revise_untyped, widen
from opscript.jit.frontend.items import Item
from opscript.ops.core.registry import maker_of
from opscript.types import (
    ANY,
    BOOL,
    DEVICE,
    DTYPE,
    FLOAT,
    INT,
    LAYOUT,
    MEMORY_FORMAT,
    NDARRAY,
    NEVER,
    RANGE,
    SCALAR,
    STR,
    TENSOR,
    GenericType,
    TupleType,
    Type,
    contains,
    is_assignable,
    is_subtype,
    item_type,
    members,
)

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


def coerce(b: FunctionBuilder, item: Item, declared: Type, what: str) -> Value:
    """The value, under a type that fits the declared one. `what` names the place for an error."""
    value = b.value(item, declared)
    if (fitted := fit(b, value, declared)) is None:
        revise_untyped(b.session, value, [(value.name, declared)])
        hint = narrowing.explain_union(value) if any(is_assignable(o, declared) for o in members(value.type)) else None
        raise b.error(f"{what} must be {describe(declared)}, not {describe(value.type)}", hint)
    return fitted


def fit(b: FunctionBuilder, value: Value, declared: Type) -> Value | None:
    if is_assignable(value.type, declared):
        return value
    if value.type == NDARRAY and TENSOR in members(declared):
        return arrays.as_tensor(b, value)
    if key := b.session.guesses.get(b.root(value)):
        b.session.note(key, declared)
        return b.refine(value, declared)
    if widen(b.session, value, declared) and is_assignable(value.type, declared):
        return value
    for option in members(declared):
        if (converted := _convert(b, value, option)) is not None:
            return converted
    if value.type is ANY and not contains(declared, lambda part: is_generic(part, "Callable", "Iterable", "Iterator")):
        message = f"a value of type Any must be {describe(declared)} here"
        flow.branch(b, narrowing.has_type(b, value, declared), flow.nothing, lambda: b.fail(TypeError, message))
        return b.refine(value, declared)
    if narrowing.is_accumulator(b, value) and is_assignable(TENSOR, declared):
        return b.value(narrowing.distribute(b, value, lambda each: coerce(b, each, declared, "this value")))
    return None


def fit_loosely(b: FunctionBuilder, value: Value, declared: Type) -> Value | None:
    """`fit` for a parameter or a result. A tuple keeps its length: `Tuple[int]` is often written for any length."""
    keeps_length = (
        is_generic(value.type, "Tuple") and isinstance(declared, TupleType) and is_other_sequence(value.type, declared)
    )
    return None if keeps_length else fit(b, value, declared)


def is_near(given: Type, declared: Type) -> bool:
    """Whether a helper's parameter or result may differ so from its annotation, as it often does in working code.

    A tuple passes for a list, a tensor for a number, a function for a message. The value keeps its own type.
    """
    return all(any(_is_near(option, wanted) for wanted in members(declared)) for option in members(given))


def is_other_sequence(given: Type, declared: Type) -> bool:
    """Whether the two differ only as a list differs from a tuple."""
    if not is_near(given, declared) or not _is_sequence(given) or not _is_sequence(declared):
        return False
    are_fixed = isinstance(given, TupleType) and isinstance(declared, TupleType)
    return not are_fixed and could_hold(item_type(given) or NEVER, item_type(declared) or NEVER)


def _is_near(given: Type, declared: Type) -> bool:
    if could_hold(given, declared) or is_generic(given, "Callable") or arrays.passes_for_number(given, declared):
        return True
    if declared == NDARRAY:  # helpers are often given numbers, lists or tensors all the same
        return given == TENSOR or is_subtype(given, SCALAR) or _is_sequence(given)
    if (declared is INT and given in (DTYPE, LAYOUT, MEMORY_FORMAT)) or (given, declared) == (
        DEVICE,
        STR,
    ):  # as TorchScript has them
        return True
    if TENSOR in (given, declared):
        return is_subtype(given, SCALAR) or is_subtype(declared, SCALAR)
    if is_subtype(given, SCALAR) and _is_sequence(declared):  # one size for all dimensions
        return could_hold(given, item_type(declared) or NEVER)
    if not _is_sequence(given) or not _is_sequence(declared) or getattr(declared, "fields", None):
        return False
    if isinstance(given, TupleType) and isinstance(declared, TupleType):
        return len(given.items) == len(declared.items) and all(map(is_near, given.items, declared.items))
    return is_near(item_type(given) or NEVER, item_type(declared) or NEVER)


def _is_sequence(type_: Type) -> bool:
    return type_ is RANGE or isinstance(type_, TupleType) or is_generic(type_, "List", "Tuple")


def _claimed(type_: Type, declared: Type) -> bool:
    """Whether the two differ only in that a Scalar, such as `x.item()`, is declared to be some one kind of number."""
    if type_ == SCALAR:
        return bool({BOOL, INT, FLOAT} & {*members(declared)})
    parts = type_.children, declared.children
    same_kind = getattr(type_, "name", None) == getattr(declared, "name", None) and len(parts[0]) == len(parts[1]) > 0
    return type_ == declared or (same_kind and all(map(_claimed, *parts)) and could_hold(type_, declared))


def is_torch_result(value: Value) -> bool:
    """If so and it is a list, eager torch gives a tuple."""
    operator = maker_of(value)
    return operator is not None and operator.has_value_lists


def _convert(b: FunctionBuilder, value: Value, declared: Type) -> Value | None:
    given = value.type
    if _claimed(given, declared) or (is_generic(given, "Callable", "Iterator") and could_hold(given, declared)):
        return b.refine(value, declared)
    # What torch gives as a tuple, a schema may give as a list, and TorchScript's users declare as either.
    is_torch_sequence = is_generic(given, "Tuple") or is_torch_result(value)
    match given, declared:
        case GenericType("Tuple" | "List", (item,)), GenericType("Tuple" | "List" as name, (wanted,)):
            if is_torch_sequence and name != given.name and could_hold(item, wanted):
                return b.refine(b.operator(f"py::{name.lower()}", value), declared)
        case GenericType("Tuple" | "List", (item,)), TupleType(items, None) if is_torch_sequence:
            if all(could_hold(item, wanted) for wanted in items):
                return fit(b, b.make_tuple(sequences.unpack(b, value, len(items))), declared)
        case TupleType(have, fields), TupleType(want, needed) if len(have) == len(want) and needed in (None, fields):
            parts = [fit(b, part, wanted) for part, wanted in zip(sequences.unpack_tuple(b, value), want)]
            if len(fitted := [part for part in parts if part]) == len(parts) and declared.cls in (None, given.cls):
                return b.make_tuple(fitted, TupleType(tuple(part.type for part in fitted), fields, given.cls))
    return None
