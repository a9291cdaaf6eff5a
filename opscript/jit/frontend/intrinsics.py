"""The few builtins that are more than an operator, because their typing needs the compiler."""

from __future__ import annotations

import ast
import bisect
import builtins
import cmath
import collections
import contextlib
import copy
import dataclasses
import functools
import heapq
import itertools
import math
import operator
import types
import typing
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from opscript.errors import ScriptError
from opscript.ir import Value
from opscript.jit.frontend import (
    arrays,
    attributes,
    classes,
    comprehensions,
    constants,
    dispatch,
    flow,
    handlers,
    loops,
    modules,
    named_tuples,
    narrowing,
    operators,
    python_objects,
    sequences,
    torch_names,
    type_annotations,
    variables,
)
from opscript.jit.frontend.inference import is_generic
from opscript.jit.frontend.items import Arguments, Group, Intrinsic, Item, Partial, Spread, Static, intrinsic
from opscript.jit.frontend.scopes import Scope, Variable
from opscript.jit.frontend.unsupported import Unsupported
from opscript.ops.core.registry import find_overloads
from opscript.types import (
    ANY,
    BOOL,
    NDARRAY,
    NONE,
    SCALAR,
    TENSOR,
    ClassType,
    TensorType,
    TupleType,
    Type,
    UnionType,
    contains,
    is_subtype,
    list_of,
)

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


PYTHON: dict[object, Static] = {}  # by the object
METHODS: dict[str, Static] = {}  # by "namespace::name"

# The modules whose other functions are operators of the same name, and the namespace of those.
_NAMESPACES = {
    math: "math",
    cmath: "cmath",
    **dict.fromkeys((builtins, itertools, heapq, bisect, copy, warnings), "py"),
}


def builtin(thing: object) -> Static | None:
    """What a function or a class of the standard library is in a script."""
    if not isinstance(name := getattr(thing, "__name__", None), str):
        return None
    if isinstance(thing, typing.Hashable) and thing in PYTHON:
        return PYTHON[thing]
    for module, namespace in _NAMESPACES.items():
        if vars(module).get(name) is thing and (overloads := find_overloads(f"{namespace}::{name}")):
            return dispatch.OperatorName(overloads)
    return None


def _is_tensor(item: Item) -> bool:
    return isinstance(item, Value) and type(item.type) is TensorType


def _converter(name: str, on_tensor: str | None) -> Callable[..., Value]:
    """`int`, `float` and their like: an operator, unless the argument is a tensor or has a method for it."""

    def convert(b: FunctionBuilder, /, *items: Item, **keywords: Item) -> Value:
        if len(items) == 1 and isinstance(value := items[0], Value) and not keywords:
            if method := classes.special_method(b, value, f"__{name}__"):
                return method()
            if name == "hash" and contains(value.type, lambda part: part == TENSOR):
                raise b.error("a tensor cannot be hashed in a script", "compare tensors with 'is', or number them")
            if on_tensor and arrays.is_array(value):
                return arrays.syntax(b, name, value)
            if on_tensor and _is_tensor(value):
                return b.operator(on_tensor, value)
            if on_tensor and narrowing.needs_distributing(b, value.type):
                return b.value(narrowing.distribute(b, value, lambda option: convert(b, option)))
            if name == "float" and sequences.known(value) in ("inf", "-inf", "nan"):
                return b.constant(float(value.constant))
        return b.operator(f"py::{name}", *items, **keywords)

    convert.__name__ = name
    return convert


for _class, _on_tensor in {int: "aten::Int", float: "aten::Float", str: None, repr: None, hash: None}.items():
    intrinsic(PYTHON, _class)(_converter(_class.__name__, _on_tensor))  # type: ignore[attr-defined]


def _is_callable(item: Item) -> bool:
    if isinstance(item, Static):
        return item.is_function() or issubclass(item.python_class(), type)
    return is_generic(item.type, "Callable", "AnyClassType") or classes.defines(item.type, "__call__")


def _binary(name: str) -> Callable[..., Item]:
    return lambda b, left, right, /: operators.binary(b, name, left, right)


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and_",
    "or_",
    "xor",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
]:
    intrinsic(PYTHON, getattr(operator, _name))(_binary(_name))
intrinsic(PYTHON, abs, operator.abs)(lambda b, x, /: operators.unary(b, "abs", x))
intrinsic(PYTHON, operator.neg)(lambda b, x, /: operators.unary(b, "neg", x))
intrinsic(PYTHON, operator.index)(lambda b, x, /: b.operator("py::index", x))
intrinsic(PYTHON, operator.getitem)(lambda b, items, key, /: sequences.subscript(b, items, key))
intrinsic(PYTHON, operator.not_)(lambda b, x, /: narrowing.negate(b, narrowing.truth(b, x)))
intrinsic(PYTHON, contextlib.nullcontext)(lambda b: handlers.Inert())
intrinsic(PYTHON, len)(lambda b, items, /: sequences.length(b, items))
intrinsic(PYTHON, bool)(lambda b, x=None, /: b.constant(False) if x is None else narrowing.truth(b, x))
intrinsic(PYTHON, isinstance)(lambda b, x, cls, /: narrowing.is_instance(b, x, cls))
intrinsic(PYTHON, callable)(lambda b, x, /: b.constant(_is_callable(x)))
intrinsic(PYTHON, typing.cast)(lambda b, type_, x: b.refine(b.value(x), b.type_named(type_)))
intrinsic(PYTHON, functools.partial)(lambda b, f, /, *a, **k: Partial(f, (*a, *k.values()), tuple(k)))


@functools.cache
def _getter(key: int | str, is_item: bool) -> Intrinsic:
    if is_item:
        return intrinsic(PYTHON)(lambda b, items, /: sequences.subscript(b, items, b.constant(key)))
    return intrinsic(PYTHON)(lambda b, owner, /: b.attribute(owner, key))


@intrinsic(PYTHON, operator.itemgetter)
def _itemgetter(b: FunctionBuilder, key: Item, /) -> Intrinsic:
    if not isinstance(position := sequences.known(key), int | str):
        raise b.error("itemgetter needs a constant in a script", "use a lambda")
    return _getter(position, True)


intrinsic(PYTHON, operator.attrgetter)(lambda b, name, /: _getter(_constant_name(b, name), False))


@intrinsic(PYTHON, pow)
def _pow(b: FunctionBuilder, base: Item, exp: Item, mod: Item | None = None) -> Item:
    return operators.binary(b, "pow", base, exp) if mod is None else b.operator("py::pow", base, exp, mod)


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


@intrinsic(METHODS, "dict::update")
def _update(b: FunctionBuilder, owner: Item, /, *items: Item, **keywords: Item) -> Value:
    for other in [*items, *([_dict.call(b, Arguments([], keywords))] if keywords else [])]:
        b.operator("dict::update", owner, other)
    return b.constant(None)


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


def _sequence(b: FunctionBuilder, items: tuple[Item, ...]) -> Value:
    if any(isinstance(item, Spread) for item in items):
        return sequences.concatenate(b, items)
    return b.make_tuple(list(map(b.value, items)))


@intrinsic(PYTHON, print)
def _print(
    b: FunctionBuilder, *items: Item, sep: Item | None = None, end: Item | None = None, flush: Item | None = None
) -> Value:
    options = sep or b.constant(None), end or b.constant(None), flush or b.constant(False)
    return b.operator("py::print", *options, _sequence(b, items))


@intrinsic(PYTHON, type)
def _type(b: FunctionBuilder, item: Item, /) -> Item:
    if isinstance(item, modules.LiveModule):
        return item.member(b, "__class__")
    type_ = b.value(item).type
    if isinstance(type_, ClassType | TupleType) and type_.cls is not None and not type.__subclasses__(type_.cls):
        if not issubclass(type_.cls, BaseException):
            return python_objects.PythonObject(type_.cls)
    return b.operator("py::type", item)


@intrinsic(PYTHON, issubclass)
def _issubclass(b: FunctionBuilder, cls: Item, bases: Item, /) -> Value:
    found = tuple(type_annotations.classes_named(b, bases))
    if isinstance(cls, Static):
        return b.constant(all(issubclass(each, found) for each in type_annotations.classes_named(b, cls)))
    return b.emit("py::call", [b.constant(issubclass, ANY), b.constant(()), cls, b.constant(found, ANY)], BOOL)


@intrinsic(PYTHON, super)
def _super(b: FunctionBuilder, cls: Item | None = None, owner: Item | None = None, /) -> Item:
    owner = owner or variables.load(b, next(iter(b.definition.signature.parameters), "self"))
    cls = cls or variables.load(b, "__class__")
    if isinstance(owner, python_objects.PythonObject) and named_tuples.is_named_tuple(owner.object):
        return python_objects.PythonObject(types.SimpleNamespace(__new__=Intrinsic(named_tuples.generated_new)))
    if not isinstance(cls, python_objects.PythonObject) or not isinstance(owner, Value | modules.LiveModule):
        raise b.error("super() needs a class and an instance")
    return classes.Super(owner, cls.object)


def _constant_name(b: FunctionBuilder, item: Item) -> str:
    if not isinstance(name := constants.evaluated(item), str):
        constants.unroll_loops_behind(b, item)
        raise b.error("the name of an attribute must be a constant in a script")
    return name


@intrinsic(PYTHON, hasattr)
def _hasattr(b: FunctionBuilder, owner: Item, name: Item, /) -> Value:
    if isinstance(owner, Value) and isinstance(owner.type, ClassType):
        return b.operator("py::hasattr", owner, name)
    if isinstance(owner, Value) and isinstance(owner.type, UnionType):
        return b.value(narrowing.distribute(b, owner, lambda option: _hasattr.call(b, Arguments([option, name]))))
    spelling = _constant_name(b, name)
    if isinstance(owner, Value) and owner.type is NONE:
        return b.constant(hasattr(None, spelling))
    if _is_tensor(owner) and torch_names.in_torch(f"Tensor.{spelling}") is not None:
        return b.constant(True)
    if isinstance(owner, Static) and (answer := owner.has_attribute(b, spelling)):
        return answer
    try:
        flow.compile_arm(b, lambda: b.attribute(owner, spelling))
    except ScriptError:
        return b.constant(False)
    return b.constant(True)


@intrinsic(PYTHON, getattr)
def _getattr(b: FunctionBuilder, owner: Item, name: Item, default: Item | None = None, /) -> Item:
    spelling = _constant_name(b, name)
    if default is None:
        return b.attribute(owner, spelling)
    try:
        present = b.value(_hasattr.call(b, Arguments([owner, name])))
        return flow.branch(b, present, lambda: b.attribute(owner, spelling), lambda: default)
    except Unsupported:
        raise
    except ScriptError:
        return default


@intrinsic(PYTHON, setattr)
def _setattr(b: FunctionBuilder, owner: Item, name: Item, item: Item, /) -> Value:
    attributes.store(b, owner, _constant_name(b, name), item)
    return b.constant(None)


@intrinsic(PYTHON, dataclasses.replace)
def _replace(b: FunctionBuilder, owner: Item, /, **changes: Item) -> Item:
    cls = narrowing.python_class(b.value(owner).type)
    if not dataclasses.is_dataclass(cls):
        raise b.error("replace needs an instance of a dataclass")
    kept = {f.name: b.attribute(owner, f.name) for f in dataclasses.fields(cls) if f.init and f.name not in changes}
    return classes.construct(b, cls, Arguments([], kept | changes))


def _tolist(b: FunctionBuilder, arguments: Arguments) -> Value:
    return listed(b, dispatch.call_operator(b, "aten::tolist", arguments), arguments.expected)


def listed(b: FunctionBuilder, result: Value, expected: Type | None) -> Value:
    """What `tolist()` gives has the type declared for it, wherever that is. With none, it is as deep as it is used."""
    key = b.key("tolist")
    result = b.refine(result, expected or b.session.notes.get(key, list_of(SCALAR)))
    if expected is None:
        b.session.listed[result] = key
        if key not in b.session.notes:
            b.session.guesses[b.root(result)] = key
    return result


intrinsic(METHODS, "list::__getitem__", "dict::__getitem__")(
    lambda b, items, key, /: sequences.subscript(b, items, key)
)
intrinsic(METHODS, "tensor::is_pinned")(lambda b, x, /: b.constant(False))
intrinsic(METHODS, "tensor::numpy")(lambda b, x, /, *, force=None: b.operator("numpy::from_tensor", x))
METHODS["tensor::tolist"] = Intrinsic(_tolist)
intrinsic(METHODS, "tuple::numel")(lambda b, sizes: b.operator("math::prod", sizes))


@intrinsic(METHODS, "str::format")
def _format(b: FunctionBuilder, text: Item, /, *items: Item, **keywords: Item) -> Value:
    return b.operator("str::format", text, _sequence(b, items), Group(tuple(keywords.values()), tuple(keywords)))
