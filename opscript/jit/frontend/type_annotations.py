"""Annotations, as objects, as syntax or as text, to types. Nothing is evaluated."""

from __future__ import annotations

import ast
import builtins
import collections.abc as abc
import dataclasses
import inspect
import numbers
import re
import sys
import types
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opscript.errors import ScriptError, Span
from opscript.ir import Kind, Value
from opscript.jit.frontend import dialects, named_tuples, narrowing, python_objects, torch_names
from opscript.jit.frontend.definitions import Definition, Resolver, annotations_of
from opscript.jit.frontend.inference import unify
from opscript.jit.frontend.items import Group, Item, Static
from opscript.jit.frontend.session import Session
from opscript.types import (
    ANY,
    DEVICE,
    DTYPE,
    GENERATOR,
    NDARRAY,
    NEVER,
    NONE,
    SCALAR,
    STR,
    TENSOR,
    GenericType,
    TupleType,
    Type,
    class_type,
    dict_of,
    join,
    list_of,
    optional,
    tuple_of,
    type_of,
)
from opscript.types.kinds import ATOMIC_TYPES
from opscript.types.values import TYPE_OF_CLASS

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

CLASS = ATOMIC_TYPES["AnyClassType"]
_PLAIN: dict[Any, Type] = {**TYPE_OF_CLASS, None: NONE, Any: ANY, object: ANY, type: CLASS, np.dtype: DTYPE}
_PLAIN |= {typing.NoReturn: NEVER, typing.Never: NEVER, numbers.Number: SCALAR, np.ndarray: NDARRAY}
_GENERIC: dict[object, tuple[str, int]] = {
    **dict.fromkeys((list, abc.MutableSequence), ("List", 1)),
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), ("Dict", 2)),
    **dict.fromkeys((set, frozenset, abc.Set, abc.MutableSet), ("Set", 1)),
    **dict.fromkeys((abc.Iterator, abc.Generator), ("Iterator", 1)),
    **dict.fromkeys((abc.Iterable, abc.Collection), ("Iterable", 1)),
}
_WRAPPERS = (typing.Final, typing.ClassVar, typing.Annotated, dataclasses.InitVar)
_BROADCASTING_LIST = re.compile(r"BroadcastingList\d")  # TorchScript's own: a number, or one for each dimension
_TYPE_ALIAS = getattr(typing, "TypeAliasType", ())  # what a `type` statement makes, since Python 3.12

# As in TorchScript, a type that is only text, such as one in a comment, can use these without importing them.
PREDECLARED_TYPES: dict[str, object] = {
    **{name: getattr(typing, name) for name in typing.__all__ if name != "ByteString"},  # reading that one warns
    "Tensor": TENSOR,
    "Device": DEVICE,
    "number": SCALAR,
    "typing": typing,
}


class _Open(Exception):
    """The annotation leaves part of the type open, as a TypeVar or a bare `list` does."""


class _Reader:
    """With `concrete`, what is open is Any. Otherwise the whole type is left to the argument or the value."""

    def __init__(self, session: Session, resolve: Resolver, span: Span | None, concrete: bool = False) -> None:
        self.session, self.resolve, self.span, self.concrete = session, resolve, span, concrete

    def declared(self, annotation: object) -> Type | None:
        try:
            return None if annotation is inspect.Parameter.empty else self.read(annotation)
        except _Open:
            return None
        except ScriptError:
            if self.concrete:
                raise
            return None  # Python does not mind what it says, and the value has a type of its own

    def _union(self, annotations: Sequence[object]) -> Type:
        """Alternatives that no script can be given, such as a PIL image, are left out."""
        found, errors = [], []
        for annotation in annotations:
            try:
                found.append(self.read(annotation))
            except ScriptError as error:
                errors.append(error)
        if errors and (not found or not self.concrete):
            raise errors[0]
        return join(*found)

    def _open(self, fallback: Type = ANY) -> Type:
        if not self.concrete:
            raise _Open
        return fallback

    def read(self, annotation: object) -> Type:
        match annotation:
            case Type():
                return annotation
            case _ if annotation is getattr(sys.modules.get("numpy.typing"), "ArrayLike", self):
                return self._open(join(NDARRAY, SCALAR))
            case str(text) | typing.ForwardRef(__forward_arg__=text):
                return self.read(self._parse(text))
            case ast.BinOp(left, ast.BitOr(), right):
                return self._union([left, right])
            case ast.Subscript(ast.Name(name) | ast.Attribute(attr=name), index) if _BROADCASTING_LIST.fullmatch(name):
                return self._open(join(item := self.read(index), list_of(item), tuple_of(item)))
            case ast.Subscript(origin, index):
                return self._apply(self._object(origin), list(index.elts) if isinstance(index, ast.Tuple) else [index])
            case ast.AST():
                return self.read(self._object(annotation))
            case python_objects.PythonObject():
                return self.read(annotation.object)
            case Applied(origin, arguments):
                return self._apply(origin, list(arguments))
            case Static() if (type_ := annotation.as_type()) is not None:
                return type_
            case typing.TypeVar() | typing.ParamSpecArgs() | typing.ParamSpecKwargs():
                return self._open()
            case typing.NewType():
                return self.read(annotation.__supertype__)
            case _ if isinstance(annotation, _TYPE_ALIAS):
                return self.read(annotation.__value__)
            case dataclasses.InitVar():
                return self.read(annotation.type)
        if (origin := typing.get_origin(annotation)) is not None and hasattr(annotation, "__args__"):
            return self._apply(origin, list(typing.get_args(annotation)))
        return self._plain(origin or annotation)

    def _plain(self, annotation: object) -> Type:
        if isinstance(annotation, abc.Hashable) and annotation in _PLAIN:
            return _PLAIN[annotation]
        if (name := torch_names.identify(annotation)) and (type_ := name.as_type()):
            return type_
        if annotation is getattr(sys.modules.get("numpy.random"), "Generator", ...):
            return GENERATOR
        if isinstance(annotation, type) and issubclass(annotation, np.generic):  # Python's numbers pass for NumPy's
            return self._open(join(NDARRAY, SCALAR))
        if annotation in (*_WRAPPERS, abc.Callable, typing.Self):
            raise _Open
        if annotation in (tuple, abc.Sequence, *_GENERIC):
            arguments = (
                [self._open(), ...] if annotation is tuple else [self._open()] * _GENERIC.get(annotation, ("", 1))[1]
            )
            return self._apply(annotation, arguments)
        if isinstance(annotation, type) and annotation.__module__ not in ("collections", "numpy", "torch"):
            if vars(annotation).get("_is_protocol") and not getattr(annotation, "_is_runtime_protocol", False):
                return self._open()  # nothing can be tested against it
            type_ = type_of_class(self.session, annotation)
            return self._open(type_) if _is_open(annotation) else type_
        raise ScriptError(f"{annotation} is not a type that a script can use", self.span)

    def _apply(self, origin: object, arguments: list[Any]) -> Type:
        origin = origin.object if isinstance(origin, python_objects.PythonObject) else origin
        origin = typing.get_origin(origin) or origin if origin is not typing.Annotated else origin
        if origin in (typing.Union, types.UnionType, typing.Optional):
            return optional(self.read(arguments[0])) if origin is typing.Optional else self._union(arguments)
        if origin in _WRAPPERS:
            return self.read(arguments[0])
        if getattr(origin, "__name__", "") == "Future" and origin is torch_names.in_torch(
            "jit.Future"
        ):  # `fork` gives its result at once
            return self.read(arguments[0])
        if origin is typing.Unpack:
            return self._open()
        if origin is typing.Literal:
            return join(*(type_of(self._object(each)) for each in arguments))
        if origin is tuple:
            if len(arguments) == 2 and self._is_ellipsis(arguments[1]):
                return tuple_of(self.read(arguments[0]))
            return TupleType(tuple(self.read(each) for each in arguments if each != ()))
        if origin is abc.Callable and len(arguments) == 2:
            parameters = getattr(arguments[0], "elts", arguments[0])
            if not isinstance(parameters, list | tuple):  # `...`, a ParamSpec, or a slip that Python lets pass
                raise _Open
            return GenericType("Callable", tuple(map(self.read, [*parameters, arguments[1]])))
        if origin is abc.Sequence:
            return self._open(join(list_of(item := self.read(arguments[0])), tuple_of(item)))
        if origin in _GENERIC:
            name, count = _GENERIC[origin]
            if len(arguments) != count and origin is not abc.Generator:
                raise ScriptError(f"{name} takes {count} type{'s' * (count > 1)}, not {len(arguments)}", self.span)
            type_ = GenericType(name, tuple(map(self.read, arguments[:count])))
            if name in ("Dict", "Set") and type_.arguments[0] == TENSOR:
                raise ScriptError("a tensor cannot be a key or be in a set", self.span, "use its index in a list")
            return self._open(type_) if name in ("Iterable", "Iterator") else type_
        return self._plain(origin)

    def _is_ellipsis(self, annotation: object) -> bool:
        return getattr(annotation, "value", annotation) is ...

    def _parse(self, text: str) -> ast.expr:
        try:
            return ast.parse(text.strip(), mode="eval").body
        except SyntaxError:
            raise ScriptError(f"cannot read the annotation {text!r}", self.span) from None

    def _object(self, node: object) -> object:
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() as value)):
                return -value
            case ast.Name(name):
                try:
                    return self.resolve(name)
                except KeyError:
                    if name in torch_names.PACKAGES:
                        return torch_names.TorchName()
                    if name in PREDECLARED_TYPES:
                        return PREDECLARED_TYPES[name]
                    hint = "an annotation that is kept as text can use only the module's global names"
                    raise ScriptError(f"the type '{name}' is not defined", self.span, hint) from None
            case ast.Attribute(value, name):
                owner = self._object(value)
                try:
                    if isinstance(owner, torch_names.TorchName):
                        return owner.child(name)
                    return owner.attribute(None, name) if isinstance(owner, Static) else getattr(owner, name)  # type: ignore[arg-type]
                except AttributeError:
                    raise ScriptError(f"the type '{ast.unparse(node)}' is not defined", self.span) from None
            case ast.AST():
                raise ScriptError(f"'{ast.unparse(node)}' is not a type", self.span)
        return node


@dataclasses.dataclass(frozen=True)
class Applied(Static):
    """`List[int]` or `int | None`, written as an expression."""

    origin: object
    arguments: tuple[object, ...]


def _is_open(cls: type) -> bool:
    """Whether a class says too little about its instances: a protocol, or a named tuple with no annotations."""
    is_bare = named_tuples.is_named_tuple(cls) and not any(annotations_of(base) for base in cls.__mro__)
    return is_bare or cls.__module__ == "contextlib" or bool(vars(cls).get("_is_protocol"))


def type_of_class(session: Session, cls: Any) -> Type:
    if typing.is_typeddict(cls):
        return dict_of(STR, unify(field_types(session, cls).values()))
    if not named_tuples.is_named_tuple(cls):
        return class_type(cls)
    declared = field_types(session, cls)
    return TupleType(
        tuple(declared.get(name) or dialects.array_type(session) for name in cls._fields), cls._fields, cls
    )


def field_types(session: Session, cls: type) -> dict[str, Type]:
    """What the annotations in a class's body declare."""
    if (known := session.fields.get(cls, ())) is None:
        raise ScriptError(f"the named tuple {cls.__name__} contains itself", help="use a class or a dataclass")
    if known != ():
        return dict(known)
    session.fields[cls], found = None, {}
    try:
        for base in reversed(cls.__mro__):
            reader = _Reader(session, _class_resolver(base), None, concrete=named_tuples.is_named_tuple(cls))
            for name, annotation in annotations_of(base).items():
                if "ClassVar" not in str(annotation) and (type_ := reader.declared(annotation)):
                    found[name] = type_
    finally:
        del session.fields[cls]
    session.fields[cls] = found
    return found


def _class_resolver(cls: type) -> Resolver:
    if resolve := vars(cls).get("__script_resolver__"):
        return typing.cast(Resolver, resolve)
    names = {**vars(builtins), **getattr(sys.modules.get(cls.__module__), "__dict__", {})}
    return (names | {cls.__name__: cls}).__getitem__


def parameter_type(session: Session, definition: Definition, name: str, concrete: bool = False) -> Type | None:
    """What a function declares for a parameter, or for "return"."""
    key, signature = (definition, name, concrete), definition.signature
    if key not in session.annotations:
        annotation = signature.return_annotation if name == "return" else signature.parameters[name].annotation
        where = next((node for node in ast.walk(definition.node.args) if getattr(node, "arg", None) == name), None)
        span = definition.source.span(where or getattr(definition.node, "returns", None) or definition.node)
        session.annotations[key] = _Reader(session, definition.resolve, span, concrete).declared(annotation)
    return session.annotations[key]


def type_with(b: FunctionBuilder, resolve: Resolver, annotation: object) -> Type | None:
    return _Reader(b.session, resolve, b.span, concrete=True).declared(annotation)


def standalone_type(annotation: object) -> Type:
    return _Reader(Session(), vars(builtins).__getitem__, None, concrete=True).declared(annotation) or ANY


def declared_type(b: FunctionBuilder, annotation: object) -> Type | None:
    return _Reader(b.session, b.definition.resolve, b.span).declared(annotation)


def type_of_annotation(b: FunctionBuilder, annotation: object) -> Type:
    return _Reader(b.session, b.definition.resolve, b.span, concrete=True).declared(annotation) or ANY


def annotation_in(b: FunctionBuilder, item: Item) -> object:
    """An evaluated expression, as the annotation that it would be."""
    if isinstance(item, Group):
        return tuple(annotation_in(b, each) for each in item.items)
    if isinstance(item, Value):
        if item.node is not None and item.node.kind == Kind.TUPLE_CONSTRUCT:
            return tuple(annotation_in(b, each) for each in item.node.inputs)
        if not item.is_constant:
            raise b.error(f"a type is needed here, not a value of type {item.type}")
        return item.constant
    return item


def type_of_item(b: FunctionBuilder, item: Item) -> Type:
    annotation = annotation_in(b, item)
    return type_of_annotation(b, Applied(typing.Union, annotation) if isinstance(annotation, tuple) else annotation)


def _takes_tensors(definition: Definition) -> bool:
    """Whether a function declares tensors. They are arrays only in how they are stored."""
    annotations = [parameter.annotation for parameter in definition.signature.parameters.values()]
    texts = [ast.unparse(each) if isinstance(each, ast.AST) else str(each) for each in annotations]
    return any("Tensor" in text for text in texts) and all(
        "Tensor" in text for text in texts if "ndarray" in text.lower()
    )


def classes_named(b: FunctionBuilder, item: object) -> list[type]:
    """The classes that the second argument of `isinstance` stands for."""
    match annotation_in(b, item) if isinstance(item, Value | Group) else item:
        case (tuple() as items) | Applied(typing.Union, items):
            return [cls for each in items for cls in classes_named(b, each)]
        case python_objects.PythonObject(types.UnionType() as union):
            return classes_named(b, typing.get_args(union))
        case python_objects.PythonObject(found) | (type() | None as found):
            if (name := torch_names.identify(found)) and name.as_type():
                return classes_named(b, name)
            if found is np.ndarray and _takes_tensors(b.definition):
                return []
            if torch_names.in_torch("Tensor") in getattr(found, "__mro__", ()):
                raise b.unsupported("a script cannot tell the subclasses of Tensor apart")
            if isinstance(cls := type(None) if found is None else typing.get_origin(found) or found, type):
                if not typing.get_args(found):
                    return [cls]
        case Static() as static if (type_ := static.as_type()) is not None:
            return [narrowing.python_class(type_)]
    raise b.error("this is not a class that isinstance can test for", "jit.isinstance takes types such as List[int]")
