"""The few builtins that are more than an operator, because their typing needs the compiler."""

from __future__ import annotations

import bisect
import builtins
import cmath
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
    constants,
    dispatch,
    flow,
    handlers,
    iterables,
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
from opscript.jit.frontend.unsupported import NeedsAnnotation, Unsupported
from opscript.ops.core.registry import find_overloads
from opscript.types import (
    ANY,
    BOOL,
    NONE,
    SCALAR,
    TENSOR,
    ClassType,
    TensorType,
    TupleType,
    Type,
    UnionType,
    contains,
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
    if isinstance(thing, typing.Hashable) and (found := PYTHON.get(thing) or iterables.PYTHON.get(thing)):
        return found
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
            if name == "hash" and arrays.is_array(value):
                raise NeedsAnnotation("an array cannot be hashed", b.span, "if it is no array, annotate or convert it")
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


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and_", "or_", "xor")
for _name in (*_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"):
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


@intrinsic(METHODS, "dict::update")
def _update(b: FunctionBuilder, owner: Item, /, *items: Item, **keywords: Item) -> Value:
    for other in [*items, *([iterables.PYTHON[dict].call(b, Arguments([], keywords))] if keywords else [])]:
        b.operator("dict::update", owner, other)
    return b.constant(None)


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
