"""Subtyping, and the least upper and greatest lower bounds that go with it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from opscript.types.kinds import (
    ANY,
    BOOL,
    COMPLEX,
    DEVICE,
    FLOAT,
    INT,
    NDARRAY,
    NEVER,
    NONE,
    RANGE,
    STR,
    TENSOR,
    ArrayType,
    AtomicType,
    ClassType,
    GenericType,
    TensorType,
    TupleType,
    Type,
    UnionType,
    erase_shapes,
    members,
    tuple_of,
)

T = TypeVar("T")

# What Python's annotations let through besides subtypes. The value is not converted: an int stays an int.
_STANDS_IN_FOR: dict[Type, tuple[Type, ...]] = {
    BOOL: (INT, FLOAT, COMPLEX),
    INT: (FLOAT, COMPLEX),
    FLOAT: (COMPLEX,),
    STR: (DEVICE,),
}


def is_subtype(sub: Type, sup: Type) -> bool:
    return sub is sup or _relates(sub, sup, is_subtype)


def is_assignable(given: Type, declared: Type) -> bool:
    """Subtyping, widened by Python's numeric tower and blind to the shapes of tensors in containers."""
    match given, declared:
        case GenericType(name), GenericType(other) if name == other and name not in ("Tuple", "Iterable"):
            return erase_shapes(given) == erase_shapes(declared)
        case TupleType(), TupleType(items, fields, cls) if cls is not None and given.cls is None:
            return is_assignable(given, TupleType(items, fields))
    return declared in _STANDS_IN_FOR.get(given, ()) or _relates(given, declared, is_assignable)


def is_consistent(given: Type, declared: Type) -> bool:
    """Whether a value of one type may be declared to have the other.

    Two tensor types are consistent unless they contradict each other, since a declaration may hold what inference
    proved from further away. Text does not carry classes, so a class that is only named is consistent with any.
    """
    match given, declared:
        case TensorType(), TensorType():
            return not _contradict(given, declared)
        case TupleType(), TupleType(items, fields, type()):
            return is_consistent(given, TupleType(items, fields))
        case GenericType(name, have), GenericType(other, want) if name == other:
            return len(have) == len(want) and (name == "Callable" or all(map(is_consistent, have, want)))
        case ClassType(_, child), ClassType(_, parent) if child is None or parent is None:
            return True
    return _relates(given, declared, is_consistent) or declared in _STANDS_IN_FOR.get(given, ())


def _contradict(one: TensorType, other: TensorType) -> bool:
    if one.dtype is not None and other.dtype is not None and one.dtype != other.dtype:
        return True
    if one.device and other.device and one.device != other.device:
        return True
    if one.shape is None or other.shape is None:
        return False
    gaps = (a - b for a, b in zip(one.shape, other.shape) if a is not None and b is not None)
    return len(one.shape) != len(other.shape) or any(isinstance(gap, int) and gap for gap in gaps)


def _relates(sub: Type, sup: Type, inner: Callable[[Type, Type], bool]) -> bool:
    if sub is sup or sub is NEVER or sup is ANY:
        return True
    match sub, sup:
        case UnionType(options), _:
            return all(inner(option, sup) for option in options)
        case _, UnionType(options):
            return any(inner(sub, option) for option in options)
        case (ArrayType(), TensorType()) | (TensorType(), ArrayType()):
            return sub == sup or (sup == NDARRAY and sub != TENSOR)  # only inference knows more than `Tensor`
        case TensorType(), TensorType():
            return _join_tensors(sub, sup) == sup
        case TupleType(have), TupleType(want, fields, cls) if len(have) == len(want):
            return fields in (None, sub.fields) and cls in (None, sub.cls) and all(map(inner, have, want))
        case ((TupleType(have) | GenericType("Tuple", have)), GenericType("Tuple", (item,))):
            return all(inner(each, item) for each in have)
        case _, GenericType("Iterable", (item,)):
            return (found := item_type(sub)) is not None and inner(found, item)
        case ClassType(_, type() as child), ClassType(_, type() as parent):
            return issubclass(child, parent)
        case _:
            return sub == sup  # lists and dicts can be written to, so they are invariant


def join(*types: Type) -> Type:
    """The least type that holds them all. Tensors merge with tensors, and tuples with tuples of their length."""
    if len(types) == 2 and types[0] == types[1]:
        return types[0]
    options = [option for type_ in types for option in members(type_)]
    if ANY in options:
        return ANY
    if any(map(_is_any_length, options)):
        options = [tuple_of(join(*each.items)) if isinstance(each, TupleType) else each for each in options]
    merged: dict[Hashable, Type] = {}
    for option in options:
        family = _family(option)
        merged[family] = _join_family(merged[family], option) if family in merged else option
    classes = [each for each in merged.values() if isinstance(each, ClassType)]
    covered = {each for each in classes for other in classes if each != other and is_subtype(each, other)}
    kept = frozenset(merged.values()) - covered
    return UnionType(kept) if len(kept) > 1 else next(iter(kept), NEVER)


def optional(type_: Type) -> Type:
    return join(type_, NONE)


def without(type_: Type, removed: Type) -> Type:
    """`type_` less its alternatives that are subtypes of `removed`."""
    return join(*(option for option in members(type_) if not is_subtype(option, removed)))


def item_type(type_: Type) -> Type | None:
    """What a loop over a value of this type gives, or None if it is no Python iterable."""
    match type_:
        case GenericType("List" | "Tuple" | "Set" | "Dict" | "Iterator" | "Iterable", (item, *_)):
            return item
        case TupleType(items):
            return join(*items)
        case ArrayType():
            return NDARRAY
        case UnionType(options):
            found = [each for each in map(item_type, options) if each is not None]
            return join(*found) if len(found) == len(options) else None
    return {RANGE: INT, STR: STR}.get(type_) if isinstance(type_, AtomicType) else None


def _is_any_length(type_: Type) -> bool:
    return isinstance(type_, GenericType) and type_.name == "Tuple"


def _family(type_: Type) -> Hashable:
    if isinstance(type_, TupleType):
        return len(type_.items)
    return type(type_).__name__ if isinstance(type_, TensorType) else "Tuple" if _is_any_length(type_) else type_


def _common(left: T | None, right: T | None) -> T | None:
    return left if left is not None and right is not None and left == right else None


def _join_family(left: Type, right: Type) -> Type:
    match left, right:
        case ArrayType(), ArrayType():
            return left if left == right else NDARRAY
        case TensorType(), TensorType():
            return _join_tensors(left, right)
        case TupleType(), TupleType():
            items = tuple(map(join, left.items, right.items))
            return TupleType(items, _common(left.fields, right.fields), _common(left.cls, right.cls))
        case GenericType("Tuple", (one,)), GenericType("Tuple", (other,)):
            return tuple_of(join(one, other))
        case _:
            return left


def _join_tensors(left: TensorType, right: TensorType) -> TensorType:
    dtype, device = _common(left.dtype, right.dtype), _common(left.device, right.device)
    if left.shape is None or right.shape is None or len(left.shape) != len(right.shape):
        return TensorType(dtype, None, device)
    return TensorType(dtype, tuple(map(_common, left.shape, right.shape)), device)


class _Conflict(Exception):
    pass


def _either(left: T | None, right: T | None) -> T | None:
    if left is not None and right is not None and left != right:
        raise _Conflict
    return right if left is None else left


def meet(left: Type, right: Type) -> Type:
    """The greatest type that both hold."""
    if is_subtype(left, right):
        return left
    if is_subtype(right, left):
        return right
    try:
        match left, right:
            case (UnionType(options), other) | (other, UnionType(options)):
                return join(*(meet(option, other) for option in options))
            case (ArrayType(), _) | (_, ArrayType()):
                return NEVER
            case TensorType(_, None), TensorType(_, shape):
                return TensorType(_either(left.dtype, right.dtype), shape, _either(left.device, right.device))
            case TensorType(_, tuple() as one), TensorType(_, two) if two is None or len(one) == len(two):
                shape = tuple(map(_either, one, two or one))
                return TensorType(_either(left.dtype, right.dtype), shape, _either(left.device, right.device))
            case TupleType(have), TupleType(want) if len(have) == len(want):
                items = tuple(map(meet, have, want))
                tuple_ = TupleType(items, _either(left.fields, right.fields), _either(left.cls, right.cls))
                return NEVER if NEVER in items else tuple_
            case GenericType("Tuple", (first,)), GenericType("Tuple", (second,)):
                return tuple_of(meet(first, second))
            case (TupleType() as fixed, GenericType("Tuple", (item,))) | (
                GenericType("Tuple", (item,)),
                TupleType() as fixed,
            ):
                return meet(fixed, TupleType((item,) * len(fixed.items)))
    except _Conflict:
        pass
    return NEVER
