"""Types that come from use: merging them, and widening a container to fit what is put in it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from opscript.ir import Kind, Value
from opscript.jit.frontend.session import Session
from opscript.types import (
    ANY,
    BOOL,
    COMPLEX,
    FLOAT,
    INT,
    NDARRAY,
    NEVER,
    NONE,
    SCALAR,
    TENSOR,
    ClassType,
    GenericType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    UnionType,
    contains,
    is_assignable,
    item_type,
    join,
    list_of,
    members,
    tuple_of,
    without,
)

_TOWER = (BOOL, INT, FLOAT, COMPLEX)
CONSTRUCTORS = {"List": Kind.LIST_CONSTRUCT, "Dict": Kind.DICT_CONSTRUCT}
_WRITABLE = ("List", "Dict", "Set")


def describe(type_: Type) -> str:
    """A type for a message: the user's classes go by their names."""
    if isinstance(type_, TupleType | ClassType) and type_.cls is not None:
        return type_.cls.__name__
    if isinstance(type_, UnionType) and any(getattr(option, "cls", None) for option in type_.members):
        return " | ".join(map(describe, type_.children))
    return str(type_)


def is_generic(type_: Type, *names: str) -> bool:
    return isinstance(type_, GenericType) and type_.name in names


def is_container(type_: Type) -> bool:
    return isinstance(type_, GenericType) and type_.name in _WRITABLE


def has_holes(type_: Type) -> bool:
    """Whether it has a part that nothing is known about yet, as an empty list has."""
    return contains(type_, lambda part: part is NEVER)


def _fill(one: Type, other: Type) -> Type | None:
    """The type that both are, once each has its holes filled from the other."""
    if one is NEVER or other is NEVER or one == other:
        return other if one is NEVER else one
    match one, other:
        case GenericType(name, left), GenericType(same, right) if name == same and len(left) == len(right):
            pass
        case TupleType(left, fields), TupleType(right, same_fields) if (fields, len(left)) == (same_fields, len(right)):
            pass
        case _:
            return None
    parts = list(map(_fill, left, right))
    filled = iter(parts)
    return None if None in parts else one.map(lambda _: next(filled) or NEVER)


def unify(types: Iterable[Type]) -> Type:
    """`join`, except that int and float make float, and an empty container takes the type of its peers."""
    distinct = list(dict.fromkeys(types))
    if len(distinct) == 1:
        return distinct[0]
    options = [option for type_ in distinct for option in members(type_)]
    numbers = [number for number in _TOWER if number in options]
    if len(numbers) > 1 and not any(sum(number in members(type_) for number in numbers) > 1 for type_ in distinct):
        options = [option for option in options if option not in numbers[:-1]]
    merged: list[Type] = []
    for option in options:
        for index, known in enumerate(merged):
            if (both := _unify_pair(known, option)) is not None:
                merged[index] = both
                break
        else:
            merged.append(option)
    return join(*merged)


def _unify_pair(one: Type, other: Type) -> Type | None:
    if isinstance(one, TupleType) and isinstance(other, TupleType) and len(one.items) == len(other.items):
        items = map(unify, zip(one.items, other.items))
        return join(one, other).map(lambda _: next(items))
    if isinstance(one, GenericType) and isinstance(other, GenericType) and one.name == other.name:
        if one.name in ("Tuple", "Iterator", "Iterable"):
            return GenericType(one.name, (unify(one.arguments + other.arguments),))
        if one.name == "Callable" and (both := _fill(_parameters(one), _parameters(other))):
            return GenericType("Callable", (*both.children, unify([one.arguments[-1], other.arguments[-1]])))
    return _fill(one, other)


def _parameters(function: GenericType) -> Type:
    return TupleType(function.arguments[:-1])


def unify_growing(types: Iterable[Type]) -> Type:
    """`unify` for what a loop or a recursion builds up, where tuples of different lengths become one of any length."""
    merged = unify(types)
    tuples = [option for option in members(merged) if isinstance(option, TupleType)]
    return join(merged, tuple_of(unify(item for each in tuples for item in each.items))) if len(tuples) > 1 else merged


def is_gentle(old: Type, new: Type) -> bool:
    """Whether `new` is what the author of an `old` surely meant: not a mix of unrelated types."""
    if old is NEVER or old == new:
        return True
    if isinstance(old, GenericType | TupleType) and type(old) is type(new):
        return all(map(is_gentle, old.children, new.children))

    def families(type_: Type) -> int:
        kinds = {ClassType if isinstance(option, ClassType) else option for option in members(type_)}
        return len({INT if kind in (*_TOWER, TENSOR, NDARRAY) else kind for kind in kinds} - {NONE})

    return families(new) <= max(1, families(old))


def could_hold(given: Type, wanted: Type) -> bool:
    """Assignability if containers were covariant, as a new one is."""
    if is_assignable(given, wanted) or (given == SCALAR and bool({INT, FLOAT, BOOL} & {*members(wanted)})):
        return True
    match given, wanted:
        case UnionType(options), _:
            return all(could_hold(option, wanted) for option in options)
        case _, UnionType(options):
            return any(could_hold(given, option) for option in options)
        case GenericType("Callable", (*have, result)), GenericType("Callable", (*want, needed)):
            takes = len(have) == len(want) and all(h is NEVER or is_assignable(w, h) for h, w in zip(have, want))
            return takes and could_hold(result, needed)
        case GenericType(name, have), GenericType(other, want) if name == other:
            return all(map(could_hold, have, want))
        case TupleType(have, fields), TupleType(want, needed_fields) if len(have) == len(want):
            return needed_fields in (None, fields) and all(map(could_hold, have, want))
        case TupleType(have), GenericType("Tuple", (item,)):
            return all(could_hold(each, item) for each in have)
    return False


def bind(pattern: Type, given: Type, found: dict[Type, list[Type]]) -> None:
    """Collect the types that stand where a schema's type has variables."""
    match pattern, given:
        case TypeVariable(), _:
            found.setdefault(pattern, []).append(given)
        case GenericType("Iterable", (item,)), _:
            bind(item, item_type(given) or NEVER, found)
        case (GenericType(), GenericType()) | (TupleType(), TupleType()):
            for pair in zip(pattern.children, given.children):
                bind(*pair, found)


def substitute(type_: Type, changes: dict[Type, Type]) -> Type:
    return changes.get(type_) or type_.map(lambda child: substitute(child, changes))


def _differences(old: Type, new: Type) -> Iterator[tuple[Type, Type]]:
    """The containers and functions inside `old`, outermost first, that have to change for it to fit `new`."""
    for option in members(old):
        peers = [] if is_assignable(option, new) else [peer for peer in members(new) if could_hold(option, peer)]
        if peers and option.children:
            if is_container(option) or is_generic(option, "Callable"):
                yield option, peers[0]
            inner = peers[0].children * (len(option.children) if is_generic(peers[0], "Tuple") else 1)
            for pair in zip(option.children, inner):
                yield from _differences(*pair)


@functools.lru_cache(maxsize=1024)
def _changes(old: Type, new: Type) -> dict[Type, Type]:
    return dict(_differences(old, new))


def widen(session: Session, value: Value, wanted: Type, freely: bool = True) -> bool:
    """Give the containers in a value the types that they have in `wanted`, wherever they were made.

    That is possible if all were made by scripted code, without an annotation.
    """
    if not could_hold(value.type, wanted):
        return False
    widened: dict[Value, Type] = {}
    pending = [(value, wanted)]
    while pending:
        value, wanted = pending.pop()
        if value in widened or not (changes := _changes(value.type, wanted)):
            continue
        widened[value] = new = substitute(value.type, changes)
        site, node = session.sites.get(value), value.node
        if site is not None:
            if not (freely or site.is_free or is_gentle(value.type, new)):
                return False
            changes = {old: other for old, other in changes.items() if old != value.type}
        if node is not None and node.kind == Kind.TUPLE_CONSTRUCT and isinstance(wanted, TupleType):
            pending += zip(node.inputs, wanted.items)
        elif node is not None and (index := _tuple_position(value)) is not None:
            items = list(node.inputs[0].type.children)
            items[index] = new
            pending.append((node.inputs[0], TupleType(tuple(items))))
        else:
            sources = session.sources.get(value, node.inputs if node else [])
            if site is None and not sources and not (node and node.kind == Kind.UNINITIALIZED):
                return False
            pending += [(source, substitute(source.type, changes)) for source in sources]
    for value, new in widened.items():
        value.type = new
        if site := session.sites.get(value):
            session.note(site.key, new, value.node.span if value.node else None)
    return True


def deepen(session: Session, value: Value) -> None:
    """A value is used as a sequence. If it is a number from `tolist()`, that list has one more level."""
    pending, seen = [value] if value.type == SCALAR else [], set()
    while pending:
        if (value := pending.pop()) in session.listed:
            session.note(session.listed[value], list_of(value.type))
            return
        if value not in seen and contains(value.type, lambda part: part == SCALAR):
            seen.add(value)
            pending += session.sources.get(value, value.node.inputs if value.node else [])


def revise_untyped(session: Session, value: Value, wanted: Iterable[tuple[str, Type]]) -> None:
    """A value fits none of these types. If it comes from an untyped parameter, that takes one in the next pass.

    Each type comes with the name of the argument that wants it. A parameter of that name goes first.
    """
    pending, seen = [value], {value: None}
    while pending:
        value = pending.pop()
        holders = [each for each in value.node.inputs if each.type.children] if value.node else []
        for source in session.sources.get(value, holders):
            if source not in seen:
                seen[source] = None
                pending.append(source)
    suspects = [each for each in map(session.untyped.get, seen) if each and each not in session.notes]
    options = [(name, without(type_, NONE)) for name, type_ in wanted if _is_plain(type_)]
    pairs = [(suspect, name, type_) for suspect in suspects for name, type_ in options if suspect.only in (None, type_)]
    if pairs:
        suspect, _, type_ = max(pairs, key=lambda pair: pair[0].name == pair[1])
        session.note(suspect, (item_type(type_) or type_) if suspect.is_starred else type_)


def _is_plain(type_: Type) -> bool:
    return not contains(type_, lambda part: isinstance(part, TensorType | TypeVariable))


def _tuple_position(value: Value) -> int | None:
    node = value.node
    assert node is not None
    if not node.inputs or not isinstance(node.inputs[0].type, TupleType):
        return None
    if node.kind == Kind.TUPLE_INDEX and node.inputs[1].is_constant:
        return int(node.inputs[1].constant)
    return node.outputs.index(value) if node.kind == Kind.TUPLE_UNPACK else None


def noted_or(noted: Type | None, found: Type) -> Type:
    """The type of a new container: what an earlier pass noted for it, unless its items have outgrown that."""
    if noted is None or not isinstance(found, GenericType) or not is_generic(noted, found.name):
        return found
    pairs = zip(found.arguments, noted.children)
    return GenericType(found.name, tuple(old if _suits(new, old) else unify([new, old]) for new, old in pairs))


def _suits(found: Type, noted: Type) -> bool:
    return noted is ANY or (could_hold(found, noted) and not has_holes(noted))
