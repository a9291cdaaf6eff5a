"""The builtins that take an iterable and need the compiler, to unroll a loop or to type an empty container."""

from __future__ import annotations

import ast
import collections
import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from opscript.ir import Value
from opscript.jit.frontend import (
    arrays,
    comprehensions,
    constants,
    flow,
    loops,
    modules,
    narrowing,
    operators,
    sequences,
)
from opscript.jit.frontend.items import Arguments, Group, Item, Spread, Static, intrinsic
from opscript.jit.frontend.scopes import Scope, Variable
from opscript.types import (
    NDARRAY,
    SCALAR,
    is_subtype,
)

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


PYTHON: dict[object, Static] = {}  # by the object


def _statics_in(b: FunctionBuilder, items: Item | None) -> list[Item] | None:
    """The items of something that cannot be a value, because it is or holds a live module."""
    if isinstance(items, Group) and not any(map(_holds_module, items.items)):
        return None
    return items.elements(b) if isinstance(items, Static) else None


def _holds_module(item: Item) -> bool:
    return any(map(_holds_module, item.items)) if isinstance(item, Group) else isinstance(item, modules.LiveModule)


@intrinsic(PYTHON, next)
def _next(b: FunctionBuilder, items: Item, /, *default: Item) -> Item:
    if not isinstance(items, modules.Listed):
        return b.operator("py::next", items, *default)
    if not (isinstance(b.at, ast.Call) and isinstance(b.at.args[0], ast.Call)):
        raise b.unsupported("a script cannot step through this iterator", "use a 'for' loop")
    if not items.things and not default:
        b.fail(StopIteration, "")
    return items.owner.item_for(b, items.things[0]) if items.things else default[0]


@intrinsic(PYTHON, enumerate)
def _enumerate(b: FunctionBuilder, iterable: Item, start: Item | None = None) -> Item:
    start = start or b.constant(0)
    if (items := _statics_in(b, iterable)) is None:
        return b.operator("py::enumerate", iterable, start)
    counted = ((operators.binary(b, "add", start, b.constant(index)), item) for index, item in enumerate(items))
    return Group(tuple(map(Group, counted)))


@intrinsic(PYTHON, reversed)
def _reversed(b: FunctionBuilder, items: Item, /) -> Item:
    return b.operator("py::reversed", items) if (statics := _statics_in(b, items)) is None else Group((*statics[::-1],))


@intrinsic(PYTHON, list)
def _list(b: FunctionBuilder, items: Item | None = None, /) -> Item:
    if (statics := _statics_in(b, items)) is not None:
        return Group(tuple(statics)) if any(map(_holds_module, statics)) else b.make_list(list(map(b.value, statics)))
    return b.make_list([]) if items is None else b.operator("py::list", items)


@intrinsic(PYTHON, tuple)
def _tuple(b: FunctionBuilder, items: Item | None = None, /) -> Item:
    known = [] if items is None else sequences.known_items(b, items)
    return b.operator("py::tuple", items) if known is None and items else sequences.tuple_of_items(b, known or [])


@intrinsic(PYTHON, set)
def _set(b: FunctionBuilder, items: Item | None = None, /) -> Value:
    return b.operator("py::set", items or b.make_tuple([]))


@intrinsic(PYTHON, dict)
def _dict(b: FunctionBuilder, items: Item | None = None, /, **keywords: Item) -> Value:
    named = b.make_dict(list(map(b.constant, keywords)), list(map(b.value, keywords.values())))
    if items is None:
        return named
    return b.operator("py::or_", b.operator("py::dict", items), named) if keywords else b.operator("py::dict", items)


@intrinsic(PYTHON, collections.OrderedDict)
def _ordered_dict(b: FunctionBuilder, /, *items: Item, **keywords: Item) -> Value:
    return b.operator("py::ordered", _dict.call(b, Arguments([*items], keywords)))


intrinsic(PYTHON, itertools.chain.from_iterable)(lambda b, items, /: b.operator("py::flatten", items))


def _extreme(name: str) -> Callable[..., Value]:
    def pick(b: FunctionBuilder, first: Item, /, *rest: Item, **keywords: Item) -> Value:
        if any(isinstance(item, Spread) for item in (first, *rest)) or (rest and keywords):
            return b.operator(f"py::{name}", sequences.concatenate(b, [first, *rest]), **keywords)
        if not rest:
            return b.operator(f"py::{name}", first, **keywords)
        return b.value(functools.reduce(lambda best, item: better(b, best, item), rest, first))

    def better(b: FunctionBuilder, best: Item, item: Item) -> Item:
        left, right = b.value(best), b.value(item)
        if all(is_subtype(each.type, SCALAR) for each in (left, right)):
            return b.operator(f"py::{name}", left, right)
        comparison = b.value(operators.binary(b, "lt" if name == "min" else "gt", right, left))
        if left.type == right.type == NDARRAY:
            return arrays.extreme(b, comparison, left, right)
        wins = narrowing.truth(b, comparison)
        return b.value(flow.branch(b, wins, lambda: right, lambda: left))

    pick.__name__ = name
    return pick


intrinsic(PYTHON, min)(_extreme("min"))
intrinsic(PYTHON, max)(_extreme("max"))


@intrinsic(PYTHON, any)
def _any(b: FunctionBuilder, items: Item, /) -> Value:
    return items.finds(b, True) if isinstance(items, comprehensions.Generator) else b.operator("py::any", items)


@intrinsic(PYTHON, all)
def _all(b: FunctionBuilder, items: Item, /) -> Value:
    if isinstance(items, comprehensions.Generator):
        return narrowing.negate(b, items.finds(b, False))
    return b.operator("py::all", items)


@intrinsic(PYTHON, zip)
def _zip(b: FunctionBuilder, *items: Item, **keywords: Item) -> Item:
    if len(items) == 1 and isinstance(items[0], Spread):
        return b.operator("py::unzip", items[0].iterable)
    known = [sequences.known_items(b, each) for each in items] if any(_statics_in(b, each) for each in items) else []
    if not known:
        return b.operator("py::zip", *items, **keywords)
    lengths = {len(each) for each in known if each is not None}
    is_strict = "strict" in keywords and constants.evaluated(keywords["strict"]) is not False
    if is_strict and len(lengths) > 1:
        b.fail(ValueError, "zip() has arguments of different lengths")
    count = min(lengths)
    columns = [each or _first_items(b, iterable, count, is_strict) for iterable, each in zip(items, known)]
    return Group(tuple(map(Group, zip(*columns))))


def _first_items(b: FunctionBuilder, iterable: Item, count: int, is_all: bool) -> list[Item]:
    """What goes with each of so many statics. A loop over those is unrolled, and so cannot end early."""
    taken = iterable if is_all else b.operator("py::islice", sequences.iterable(b, iterable)[0], b.constant(count))
    return sequences.unpack(b, taken, count)


@intrinsic(PYTHON, functools.reduce)
def _reduce(b: FunctionBuilder, function: Item, items: Item, initial: Item | None = None, /) -> Item:
    if initial is None:
        items = b.operator("py::iter", items)
        initial = b.operator("py::first_to_reduce", items)
    outer, total = b.scope, Variable("total")
    scope = b.scope = outer.children.setdefault(b.at, Scope(outer, [total], []))
    (total,) = scope.variables.values()

    def step(item: Item) -> None:
        b.env.entries[total] = b.call(function, Arguments([b.narrow(b.env.get(total)), item]))

    try:
        b.env.entries[total] = b.value(initial)
        loops.for_each(b, items, step, [total.name], reports=False, jumps=False)
        return b.narrow(b.env.get(total))
    finally:
        b.scope = outer
