"""Instances of the user's classes, dataclasses, enums and exceptions. At run time they are Python's own objects."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from opscript.errors import ScriptError, did_you_mean
from opscript.ir import Kind, Value
from opscript.jit.frontend import (
    callbacks,
    flow,
    functions,
    modules,
    named_tuples,
    narrowing,
    python_objects,
    type_annotations,
)
from opscript.jit.frontend.definitions import Definition, signature_of
from opscript.jit.frontend.environment import Path
from opscript.jit.frontend.inference import has_holes, unify, widen
from opscript.jit.frontend.items import Arguments, Intrinsic, Item, Partial, Static
from opscript.jit.frontend.records import record
from opscript.jit.frontend.session import Session, Site
from opscript.types import ANY, BOOL, NONE, ClassType, TupleType, Type, class_type, is_assignable, tuple_of, type_of

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_MISSING = object()


def _find(cls: type, name: str, after: type | None = None) -> tuple[type, object]:
    """The class that provides a member, and the member as it is written there."""
    bases = cls.__mro__[cls.__mro__.index(after) + 1 if after else 0 :]
    return next(((base, vars(base)[name]) for base in bases if name in vars(base)), (cls, _MISSING))


def _is_written(function: object) -> bool:
    """Whether the user wrote it. What `dataclass` or `enum` supplies is left to Python."""
    if isinstance(function, types.FunctionType):
        code = inspect.unwrap(function).__code__
        return code.co_filename != "<string>" and function.__globals__.get("__name__") not in ("enum", "functools")
    return isinstance(function, Static) or hasattr(function, "graph")


def defines(type_: Type, name: str) -> bool:
    cls = type_.cls if isinstance(type_, ClassType | TupleType) else None
    return cls is not None and _is_written(_find(cls, name)[1])


def special_method(b: FunctionBuilder, value: Value, name: str) -> Callable[..., Value] | None:
    """`value.__add__` and the like, where the user has written one."""
    if not defines(value.type, name):
        return None
    return lambda *items: b.value(b.call(_dispatched(b, value, name), Arguments(list(items))))


def generated_operator(b: FunctionBuilder, name: str, left: Value, right: Value) -> Value | None:
    """An operator that `dataclass`, `total_ordering` or `Flag` has given a class."""
    cls = left.type.cls if isinstance(left.type, ClassType) else None
    if cls is None or not isinstance(_find(cls, f"__{name.rstrip('_')}__")[1], types.FunctionType):
        return None
    function, type_ = b.constant(getattr(operator, name), ANY), BOOL if name in ("lt", "le", "gt", "ge") else left.type
    return b.emit("py::call", [function, b.constant(()), left, right], type_)


def as_plain(b: FunctionBuilder, value: Value) -> Value:
    """The int or the string that a member of an `IntEnum` or a `StrEnum` also is."""
    cls = value.type.cls if isinstance(value.type, ClassType) else None
    is_mixed = isinstance(cls, enum.EnumType) and issubclass(cls, int | float | str)
    return b.value(instance_attribute(b, value, "value")) if is_mixed else value


def member(b: FunctionBuilder, cls: type, name: str, owner: Item | None, after: type | None = None) -> Item:
    """A method, a property or a constant of a class. `owner` is the instance, if it is read through one."""
    base, found = _find(cls, name, after)
    if name == "_make" and named_tuples.is_named_tuple(cls):
        return Partial(Intrinsic(named_tuples.make_from_iterable), (python_objects.PythonObject(cls),))
    if isinstance(found, property | functools.cached_property) and owner is not None:
        if isinstance(found, functools.cached_property):
            raise b.error(f"'{name}' is a cached_property, which cannot be scripted", "use a plain property")
        return b.call(python_objects.function_of(b, found.fget, base), Arguments([owner]))
    if isinstance(found, staticmethod | classmethod):
        function = python_objects.function_of(b, found.__func__, base)
        return function if isinstance(found, staticmethod) else Partial(function, (python_objects.PythonObject(cls),))
    if _is_written(found):
        function = python_objects.function_of(b, found, base)
        return function if owner is None else Partial(function, (owner,))
    if name == "__init__" and found is not _MISSING:
        initialise = Partial(Intrinsic(_initialise), (python_objects.PythonObject(base),))
        return initialise if owner is None else Partial(initialise, (owner,))
    if found is _MISSING and not hasattr(cls, name):
        known = [*getattr(cls, "__members__", dir(cls)), *type_annotations.field_types(b.session, cls)]
        known += [key[2] for key in b.session.notes if isinstance(key, tuple) and key[:2] == _key(cls, "")[:2]]
        raise b.error(f"{cls.__name__} has no attribute '{name}'", did_you_mean(name, known))
    return python_objects.lift(b, getattr(base if after else cls, name), name)


def _subclasses(cls: type) -> Iterator[type]:
    each: type
    for each in type.__subclasses__(cls):
        yield from _subclasses(each)
        yield each


@record
class _Virtual(Static):
    """A member that subclasses override, so the instance's class decides."""

    name: str
    overriding: tuple[type, ...]
    is_called: bool = True

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        owner, at = b.value(arguments.positional[0]), b.at

        def use(cls: type) -> Item:
            b.at = at
            found = member(b, cls, self.name, b.refine(owner, class_type(cls)))
            rest = Arguments(arguments.positional[1:], arguments.keywords)
            return b.value(b.call(found, rest) if self.is_called else found)

        def is_a(cls: type) -> Value:
            return b.emit("py::isinstance", [owner, b.constant(cls, ANY)], BOOL)

        base = narrowing.python_class(owner.type)
        cases = [(functools.partial(is_a, cls), functools.partial(use, cls)) for cls in self.overriding]
        if getattr(_find(base, self.name)[1], "__isabstractmethod__", False):
            return b.value(flow.choose(b, cases, lambda: b.fail(TypeError, f"'{self.name}' is abstract")))
        return b.value(flow.choose(b, cases, lambda: use(base)))


def _dispatched(b: FunctionBuilder, owner: Value, name: str) -> Item:
    cls = narrowing.python_class(owner.type)
    found = _find(cls, name)[1]
    is_exact = owner.node is not None and owner.node.kind in ("py::new", Kind.CONSTANT)
    subclasses = () if is_exact or not isinstance(owner.type, ClassType) else _subclasses(cls)
    overriding = tuple(dict.fromkeys(each for each in subclasses if _find(each, name)[1] is not found))
    if found is not _MISSING and not is_exact and isinstance(owner.type, ClassType):
        b.instance.graph.providers[cls, name] = frozenset(_find(each, name)[0] for each in (cls, *overriding))
    if found is _MISSING or not overriding or name == "__init__":
        return member(b, cls, name, owner)
    if _is_written(found) or isinstance(found, staticmethod | classmethod):
        return Partial(_Virtual(name, overriding), (owner,))
    return _Virtual(name, overriding, is_called=False).call(b, Arguments([owner]))


def _key(cls: type, name: str) -> tuple[str, type, str]:
    """Classes that share a base share its attributes, since any of them may stand for it."""
    own = [base for base in cls.__mro__ if base.__module__ not in ("builtins", "abc", "typing", "enum")]
    return "attribute", (own or [cls])[-1], name


def _declared(session: Session, cls: type, name: str) -> Type | None:
    return type_annotations.field_types(session, cls).get(name) or session.notes.get((*_key(cls, name), "declared"))


def learn(b: FunctionBuilder, cls: type, name: str, value: Value | Type) -> None:
    """An attribute with no annotation has the type of all that is stored in it."""
    session, key = b.session, _key(cls, name)
    known, type_ = session.notes.get(key), value.type if isinstance(value, Value) else value
    if known and (is_assignable(type_, known) or (isinstance(value, Value) and widen(session, value, known))):
        return
    wider = unify([known, type_]) if known else type_
    if key in session.consulted:
        session.note(key, wider, b.span)
    session.notes[key] = wider


def study(session: Session, cls: type, strictly: bool = False) -> None:
    """Compile a class's methods for their own sake, to learn about instances that come from Python."""
    if cls in session.consulted:
        return
    session.consulted.add(cls)
    names = dict.fromkeys(["__init__", *(name for base in cls.__mro__ for name in vars(base))])
    for name in names:
        base, found = _find(cls, name)
        self_type = None if isinstance(found, staticmethod) else type_annotations.type_of_class(session, cls)
        methods: list[object] = [found.fget, found.fset] if isinstance(found, property) else [found]
        for method in [found.__func__] if isinstance(found, staticmethod) else methods:
            if isinstance(method, types.FunctionType | Definition) and _is_written(method):
                with contextlib.nullcontext() if strictly or name == "__init__" else contextlib.suppress(ScriptError):
                    _compile_method(session, method, base, self_type)


def _compile_method(
    session: Session, method: types.FunctionType | Definition, base: type, self_type: Type | None
) -> None:
    if not callbacks.marked(method):
        functions.entry(
            session, method if isinstance(method, Definition) else session.definition(method, base), self_type
        )


def _stored_type(b: FunctionBuilder, cls: type, name: str) -> Type | None:
    session, key = b.session, _key(cls, name)
    if declared := _declared(session, cls, name):
        return declared
    if (
        key not in session.notes
        and _find(cls, name)[1] is _MISSING
        or isinstance(_find(cls, name)[1], types.MemberDescriptorType)
    ):
        if ("made", cls) not in session.consulted:
            study(session, cls)
        if declared := _declared(session, cls, name):
            return declared
    session.consulted.add(key)
    found: Type | None = session.notes.get(key)
    if found and cls in session.consulted and (found is NONE or has_holes(found)):
        # Only Python gives it a real value, if anything does.
        session.at_end.append(lambda: session.note(key, ANY))
    return found


def instance_attribute(b: FunctionBuilder, owner: Value, name: str) -> Item:
    cls = narrowing.python_class(owner.type)
    found = _find(cls, name)[1]
    if isinstance(cls, enum.EnumType) and name in ("name", "value"):
        if owner.is_constant:
            return python_objects.lift(b, getattr(owner.constant, name))
        return b.emit(Kind.GET_ATTR, [owner], unify(type_of(getattr(each, name)) for each in cls), name=name)  # type: ignore[var-annotated]
    if name == "__class__":
        return b.operator("py::type", owner)
    if issubclass(cls, BaseException) and name == "args":
        return b.emit(Kind.GET_ATTR, [owner], tuple_of(ANY), name=name)
    if _is_written(found) or isinstance(found, property | staticmethod | classmethod):
        return _dispatched(b, owner, name)
    if (type_ := _stored_type(b, cls, name)) is None:
        return _dispatched(b, owner, name)
    loaded = b.emit(Kind.GET_ATTR, [owner], type_, name=name)
    if _declared(b.session, cls, name) is None:
        b.session.sites[loaded] = Site(_key(cls, name))
    return b.recall(Path(b.root(owner), name), loaded)


def store_attribute(b: FunctionBuilder, owner: Value, name: str, item: Item, declared: Type | None = None) -> None:
    cls = narrowing.python_class(owner.type)
    base, found = _find(cls, name)
    if isinstance(found, property):
        if found.fset is None:
            raise b.error(f"the property '{name}' of {cls.__name__} has no setter")
        b.call(python_objects.function_of(b, found.fset, base), Arguments([owner, item]))
        return
    value = _fit_attribute(b, cls, name, item, declared)
    b.add(Kind.SET_ATTR, [owner, value], name=name)
    b.forget(name)
    b.record(Path(b.root(owner), name), value)


def _fit_attribute(b: FunctionBuilder, cls: type, name: str, item: Item, declared: Type | None = None) -> Value:
    if declared is not None:
        b.session.notes[*_key(cls, name), "declared"] = declared
    if type_ := _declared(b.session, cls, name):
        return b.coerce(item, type_, f"the attribute '{name}' of {cls.__name__}")
    if isinstance(shared := _find(cls, name)[1], int | float | str | None):
        learn(b, cls, name, type_of(shared))
    learn(b, cls, name, value := b.value(item))
    return value


def construct(b: FunctionBuilder, cls: type, arguments: Arguments) -> Value:
    if named_tuples.is_named_tuple(cls):
        return named_tuples.construct(b, cls, arguments)
    if isinstance(cls, enum.EnumType) or (issubclass(cls, BaseException) and not defines(class_type(cls), "__init__")):
        if arguments.keywords:
            raise b.error(f"{cls.__name__} takes its arguments by position in a script")
        return b.construct(cls, *map(b.value, arguments.positional))
    has_own_new = _find(cls, "__new__")[0] is not object and not issubclass(cls, BaseException)
    if has_own_new or inspect.isabstract(cls) or defines(class_type(cls), "__setattr__"):
        raise b.unsupported(f"the class {cls.__name__} cannot be instantiated in a script", "use @opscript.jit.ignore")
    b.session.consulted.add(("made", cls))
    instance = b.emit("py::new", [b.constant(cls, ANY)], class_type(cls))
    if issubclass(cls, BaseException):
        _set_args(b, instance, arguments.positional)
    b.call(member(b, cls, "__init__", instance), arguments)
    return instance


def _set_args(b: FunctionBuilder, error: Value, items: list[Item]) -> None:
    b.add(Kind.SET_ATTR, [error, b.make_tuple(list(map(b.value, items)))], name="args")


def _initialise(b: FunctionBuilder, arguments: Arguments) -> Value:
    """An `__init__` that the user did not write: that of `object`, of an exception or of a dataclass."""
    known, first, *positional = arguments.positional
    assert isinstance(known, python_objects.PythonObject)
    cls, instance = known.object, b.value(first)
    if dataclasses.is_dataclass(cls):
        _initialise_fields(b, cls, instance, Arguments(positional, arguments.keywords))
    elif issubclass(cls, BaseException):
        _set_args(b, instance, positional)
    elif cls is not object or positional or arguments.keywords:
        raise b.error(f"{narrowing.python_class(instance.type).__name__} has no __init__ that takes these arguments")
    return b.constant(None)


def _initialise_fields(b: FunctionBuilder, cls: Any, instance: Value, arguments: Arguments) -> None:
    try:
        given = signature_of(cls.__init__).bind(instance, *arguments.positional, **arguments.keywords).arguments
    except TypeError as error:
        raise b.error(f"{cls.__name__} cannot take these arguments: {error}") from None
    for index, field in enumerate(dataclasses.fields(cls)):
        if field.name in given or field.default is not dataclasses.MISSING:
            item = given.get(field.name) or python_objects.lift(b, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            make = functools.partial(b.call, python_objects.lift(b, field.default_factory), Arguments([]))
            item = flow.each_round(b, index, make)
        else:
            continue
        value = _fit_attribute(b, cls, field.name, item)
        if cls.__dataclass_params__.frozen:
            b.operator("py::initialise", instance, b.constant(field.name), value)
        else:
            b.add(Kind.SET_ATTR, [instance, value], name=field.name)
    if hasattr(cls, "__post_init__"):
        fields = {field.name for field in dataclasses.fields(cls)}
        extra = [item for name, item in given.items() if name not in fields][1:]
        b.call(member(b, narrowing.python_class(instance.type), "__post_init__", instance), Arguments(extra))


@record
class Super(Static):
    owner: Value | modules.LiveModule
    after: type

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        if not isinstance(self.owner, Value):
            return self.owner.member(b, name, self.after)
        return member(b, narrowing.python_class(self.owner.type), name, self.owner, self.after)
