"""Tests, what they prove about types, and operations on values that may have one of several types."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from opscript.errors import ScriptError
from opscript.ir import Value
from opscript.jit.frontend import arrays, classes, dialects, flow, type_annotations
from opscript.jit.frontend.inference import is_generic
from opscript.jit.frontend.items import Item, Static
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
    UnionType,
    is_assignable,
    is_subtype,
    join,
    members,
    tuple_class,
    without,
)
from opscript.types.values import TYPE_OF_CLASS

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_CLASS_OF_TYPE: dict[Type, type] = {type_: cls for cls, type_ in TYPE_OF_CLASS.items()}
_CLASS_OF_NAME: dict[str, type] = {"List": list, "Dict": dict, "Set": set, "Tuple": tuple, "ScalarType": np.dtype}
_CLASS_OF_NAME |= dict.fromkeys(("Device", "Layout", "MemoryFormat"), str)
_STAND_INS: dict[Type, tuple[Type, ...]] = {INT: (BOOL,), FLOAT: (INT, BOOL), COMPLEX: (FLOAT, INT, BOOL)}


def python_class(type_: Type) -> type:
    """The class of a type's values, or `object` where they have no one class."""
    match type_:
        case ClassType(_, cls):
            return cls or object
        case TupleType():
            return tuple_class(type_)  # type: ignore[no-any-return]
        case TensorType():
            return np.ndarray
    return _CLASS_OF_TYPE.get(type_) or _CLASS_OF_NAME.get(getattr(type_, "name", ""), object)


def proving(b: FunctionBuilder, test: Value, subject: Value, if_true: Type | None, if_false: Type | None) -> Value:
    """Record what a test's outcomes prove."""
    root = b.root(subject)
    b.tests[test] = ({root: if_true} if if_true else {}, {root: if_false} if if_false else {})
    return test


def negate(b: FunctionBuilder, test: Value) -> Value:
    result = b.constant(not test.constant) if test.is_constant else b.emit("py::not_", [test], BOOL)
    if facts := b.tests.get(b.root(test)):
        b.tests[result] = facts[1], facts[0]
    return result


def is_none(b: FunctionBuilder, value: Value, negated: bool = False) -> Value:
    if value.type is NONE or not is_subtype(NONE, value.type):
        return b.constant((value.type is NONE) != negated)
    test = b.emit("py::is_not" if negated else "py::is_", [value, b.constant(None)], BOOL)
    outcomes = NONE, without(value.type, NONE)
    return proving(b, test, value, *(outcomes[::-1] if negated else outcomes))


def is_member(b: FunctionBuilder, test: Value, subject: Value, member: enum.Enum) -> Value:
    """A comparison with an enum's member. It must hold once all the other members are ruled out."""
    if without(subject.type, NONE) != subject.type or isinstance(member, enum.Flag):
        return proving(b, test, subject, without(subject.type, NONE), None)
    ruled_out = {each: flow.stand_in(b, subject, each, NONE) for each in type(member)}
    if python_class(subject.type) is type(member) and all(
        b.env.get(v) for m, v in ruled_out.items() if m is not member
    ):
        return b.constant(True)
    b.tests[test] = {}, {ruled_out[member]: NONE}
    return test


def truth(b: FunctionBuilder, item: Item) -> Value:
    """`bool(item)`"""
    if isinstance(item, Static):
        return b.constant(item.is_true())
    type_ = item.type
    if type_ is BOOL:
        return item
    if item.is_constant and isinstance(item.constant, int | float | str | tuple):
        return b.constant(bool(item.constant))
    if type_ is NONE or isinstance(type_, TupleType):
        return b.constant(bool(type_.children))
    if arrays.is_array(item):
        return arrays.syntax(b, "truth", item)
    if isinstance(type_, TensorType):
        return b.operator("aten::Bool", item)
    if method := classes.special_method(b, item, "__bool__") or classes.special_method(b, item, "__len__"):
        return truth(b, method())
    if needs_distributing(b, type_, "__bool__", "__len__"):
        return b.value(distribute(b, item, partial(truth, b)))
    if type_ is ANY:
        raise b.unsupported("a value of type Any cannot be tested", "narrow it with isinstance first")
    return proving(b, b.emit("py::bool", [item], BOOL), item, without(type_, NONE), None)


def needs_distributing(b: FunctionBuilder, type_: Type, *methods: str) -> bool:
    """Whether it is a union with an alternative that Python's own operator would not serve."""
    return isinstance(type_, UnionType) and any(
        isinstance(option, TensorType) or any(classes.defines(option, name) for name in methods)
        for option in type_.members
    )


def is_accumulator(b: FunctionBuilder, value: Value) -> bool:
    """Whether it is like `total` after `total = 0` and a loop of `total += tensor`.

    Such a value may be used as a tensor. If it is still a number, that fails at run time, as in Python.
    """
    rest = without(value.type, TENSOR)
    is_mixed = rest is not NEVER and rest != value.type and is_subtype(rest, SCALAR)
    return is_mixed and b.root(value) not in b.instance.graph.parameters


def distribute(
    b: FunctionBuilder, value: Value, action: Callable[[Value], Item], error: type[Exception] = TypeError
) -> Item:
    """Compile an operation once for each type that the value may have."""
    options = list(members(value.type))
    if len(numeric := [option for option in options if is_subtype(option, SCALAR)]) > 1:
        options = [*(option for option in options if option not in numeric), join(*numeric)]
    options.sort(key=lambda option: (option is not NONE, not isinstance(option, TensorType)))
    at, lenient = b.at, is_accumulator(b, value)

    def act(index: int) -> Item:
        b.at, option = at, options[index]
        try:
            return flow.each_round(b, index, lambda: action(b.refine(value, option)))
        except ScriptError as problem:
            if lenient and not isinstance(option, TensorType):
                b.fail(error, problem.message.partition("\n")[0])
            problem.help = problem.help or explain_union(value)
            raise

    def test(option: Type) -> Value:
        subject = b.narrow(value)
        return is_none(b, subject) if option is NONE else has_type(b, subject, option)

    cases = [(partial(test, option), partial(act, index)) for index, option in enumerate(options[:-1])]
    return flow.choose(b, cases, partial(act, len(options) - 1))


def explain_union(value: Value) -> str:
    name = f"'{value.name}'" if value.name else "this value"
    if NONE in members(value.type):
        return f"{name} may be None here: test it with 'is not None' first"
    return f"{name} has the type {value.type} here: narrow it with isinstance first"


def has_type(b: FunctionBuilder, value: Value, type_: Type) -> Value:
    """`jit.isinstance`, which also tells `List[int]` from `List[str]`."""
    if type_ == NDARRAY and NDARRAY in members(value.type):
        return arrays.has_type(b, value)
    wanted = tuple(dict.fromkeys(map(python_class, members(type_))))
    rivals = [o for o in members(value.type) if issubclass(python_class(o), wanted) and not is_assignable(o, type_)]
    if value.type is not ANY and not rivals:
        fitting = join(*(option for option in members(value.type) if is_assignable(option, type_)))
        return _has_class(b, value, wanted if fitting is not NEVER else (), exact=True)
    if not any(option.children for option in members(type_)):
        return _has_class(b, value, wanted)
    kept = type_ if value.type is ANY else join(*(o for o in members(value.type) if is_assignable(o, type_)))
    if kept is NEVER:
        return b.constant(False)
    test = b.operator("py::conforms", value, b.constant(str(type_)))
    return proving(b, test, value, kept, without(value.type, kept))


def is_instance(b: FunctionBuilder, item: Item, wanted: Item) -> Value:
    if isinstance(item, Value) and NDARRAY in members(item.type):
        return arrays.is_instance(b, item, wanted)
    found = type_annotations.classes_named(b, wanted)
    return (
        _has_class(b, item, found)
        if isinstance(item, Value)
        else b.constant(issubclass(item.python_class(), tuple(found)))
    )


def _has_class(b: FunctionBuilder, value: Value, wanted: Sequence[type], exact: bool = False) -> Value:
    wanted = (*wanted, frozenset) if exact and set in wanted else tuple(wanted)
    if value.is_constant and not is_generic(value.type, "Callable"):
        return b.constant(isinstance(value.constant, wanted))
    matching: list[Type] = []
    failing: list[Type] = []
    for option in members(value.type):
        cls = python_class(option)
        (matching if cls is not object and issubclass(cls, wanted) else failing).append(option)
        if option is ANY or isinstance(option, ClassType) or cls is tuple:
            narrower = (_type_of_instances(b, each) for each in wanted if issubclass(each, cls) and each is not cls)
            matching += [each for each in narrower if is_assignable(each, option)]
    # An int may stand where a float is declared, so the declared types do not settle a test that tells them apart.
    hidden = [] if exact else [each for option in members(value.type) for each in _STAND_INS.get(option, ())]
    if_true = join(*(matching or [each for each in hidden if issubclass(python_class(each), wanted)][:1]))
    if_false = join(*(failing or [each for each in hidden if not issubclass(python_class(each), wanted)][:1]))
    if NEVER in (if_true, if_false):
        return b.constant(if_false is NEVER)
    if exact and float in wanted and not {INT, BOOL} & {*failing}:
        wanted = (*wanted, int)
    test = b.emit("py::isinstance", [value, b.constant(wanted[0] if len(wanted) == 1 else wanted, ANY)], BOOL)
    if not failing:
        b.doubtful.add(test)
    return proving(b, test, value, if_true, if_false)


def _type_of_instances(b: FunctionBuilder, cls: type) -> Type:
    if cls in (list, set, tuple, dict):
        return GenericType(cls.__name__.title(), (ANY,) * (2 if cls is dict else 1))
    if cls is np.ndarray:
        return NDARRAY if dialects.uses_numpy(b.definition) else TENSOR
    return SCALAR if cls.__module__ == numbers.__name__ else type_annotations.type_of_annotation(b, cls)
