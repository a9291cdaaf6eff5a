"""What Python's objects are in a script: data becomes a constant, and everything else a static."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import sys
import types
import typing
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import field

from opscript.errors import ScriptError, did_you_mean
from opscript.ir import Value
from opscript.jit.frontend import (
    callbacks,
    classes,
    closures,
    dialects,
    dispatch,
    expressions,
    intrinsics,
    modules,
    named_tuples,
    numpy_names,
    torch_intrinsics,
    torch_names,
    type_annotations,
)
from opscript.jit.frontend.assumptions import is_module
from opscript.jit.frontend.definitions import Definition, global_annotations
from opscript.jit.frontend.inference import has_holes, is_container, noted_or, substitute, unify
from opscript.jit.frontend.items import Arguments, Group, Intrinsic, Item, Partial, Static
from opscript.jit.frontend.records import record
from opscript.jit.frontend.session import Site
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import Namespace, find_overloads
from opscript.ops.eager import grad_modes
from opscript.types import ANY, NDARRAY, NEVER, TENSOR, GenericType, TupleType, Type, optional, type_of
from opscript.types.containers import leaves
from opscript.types.values import TYPE_OF_CLASS

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


def _is_logger(thing: object) -> bool:
    return "logging" in sys.modules and isinstance(thing, sys.modules["logging"].Logger)


class _NotData(Exception):
    pass


def as_data(thing: object) -> Any:
    """An object as the run-time value that it is. It is the same object unless it holds torch's."""
    if type(thing) in TYPE_OF_CLASS or isinstance(thing, enum.Enum | np.dtype | np.random.Generator):
        return thing
    if isinstance(thing, np.generic | np.ndarray) and not isinstance(thing, np.ma.MaskedArray):
        return thing.item() if isinstance(thing, np.generic) else np.asarray(thing)
    if converted := torch_names.as_data(thing):
        return converted[0]
    if isinstance(thing, dict):
        items = dict(zip(map(as_data, thing), map(as_data, thing.values())))
        return thing if all(items.get(key, items) is item for key, item in thing.items()) else items
    if isinstance(thing, tuple | list | set | frozenset):
        parts = list(map(as_data, thing))
        if all(map(operator.is_, parts, thing)):
            return thing
        return tuple.__new__(type(thing), parts) if isinstance(thing, tuple) else type(thing)(parts)
    # Each namespace has attributes of its own, so its class says nothing about them.
    is_instance = type(thing).__module__.partition(".")[0] not in (*_LIBRARIES, *torch_names.PACKAGES)
    if (
        is_instance
        and not isinstance(thing, type)
        and not any(map(_is_from_library, (thing, *_attributes(thing).values())))
    ):
        return thing
    raise _NotData


_LIBRARIES = (
    "builtins",
    "types",
    "typing",
    "functools",
    "argparse",
    "numpy",
    "collections",
    "logging",
    "re",
    "contextlib",
)


def _is_from_library(thing: object) -> bool:
    return is_module(thing) or torch_names.as_data(thing) is not None


def _attributes(instance: object) -> dict[str, object]:
    return dict(getattr(instance, "__dict__", {}))


def _is_numpys(b: FunctionBuilder, thing: object) -> bool:
    """Whether it is an ndarray here. In a function of tensors an array is a tensor."""
    is_array = type(thing) is np.ndarray or isinstance(thing, np.generic)
    return is_array and dialects.array_type(b.session) == NDARRAY


def type_of_data(b: FunctionBuilder, data: object) -> Type:
    """`type_of`, with the types that classes declare, and with ints among floats as floats."""
    if _is_numpys(b, data):
        return NDARRAY
    if isinstance(data, tuple):
        declared = type_annotations.field_types(b.session, type(data))
        found = type_of(data)
        assert isinstance(found, TupleType)
        items = (
            declared.get(name) or type_of_data(b, item) for name, item in zip(found.fields or " " * len(data), data)
        )
        return found.map(lambda _: next(items))
    if isinstance(data, list | set | frozenset | dict):
        columns = (data, data.values()) if isinstance(data, dict) else (data,)
        name = "Dict" if isinstance(data, dict) else "List" if isinstance(data, list) else "Set"
        return GenericType(name, tuple(unify(type_of_data(b, item) for item in column) for column in columns))
    if not isinstance(data, enum.Enum) and (id(data), "seen") not in b.session.consulted and _attributes(data):
        b.session.consulted.add((id(data), "seen"))
        for name, item in _attributes(data).items():
            classes.learn(b, type(data), name, type_of_data(b, item))
    return type_of(data)


def lift(b: FunctionBuilder, thing: object, name: str = "") -> Item:
    if _is_numpys(b, thing) and (array := numpy_names.constant(b, thing)):
        return array
    if type(thing) in TYPE_OF_CLASS:
        return b.constant(thing)
    if isinstance(thing, Static):
        return thing.resolved(b) if isinstance(thing, torch_names.TorchName) else thing
    if is_module(thing):
        b.session.assumptions.has_modules = True
        return modules.LiveModule(thing)
    if isinstance(thing, types.ModuleType):
        return torch_names.lift(b, thing) or PythonObject(thing)
    if converted := torch_names.as_data(thing):
        return b.constant(*converted)
    if not isinstance(thing, type) and (path := numpy_names.path_of(thing)):
        return numpy_names.Function(path)
    if not isinstance(thing, type) and (function := _as_function(b, thing)):
        return function
    try:
        data = as_data(thing)
        if data is thing or dialects.array_type(b.session) == TENSOR:
            return _shared(b, data, name)
        if not any(map(torch_names.as_data, leaves(thing))):  # NumPy's scalars stay as they are
            return _shared(b, thing, name)
        return b.constant(data)
    except _NotData:
        pass
    if isinstance(thing, tuple | list):
        return Group(tuple(lift(b, item) for item in thing))
    if isinstance(thing, dict):
        keys, items = ([lift(b, each) for each in column] for column in (thing, thing.values()))
        return b.make_dict(expressions.as_values(b, keys), expressions.as_values(b, items))
    return torch_names.lift(b, thing) or PythonObject(thing)


def _shared(b: FunctionBuilder, data: object, name: str) -> Value:
    """A constant. An empty container takes its type from its annotation, or else from what scripts put in it."""
    type_, session = type_of_data(b, data), b.session
    if not is_container(type_):
        return b.constant(data, type_)
    names = b.definition.globals or {}
    if names.get(name) is data and name in (annotated := global_annotations(names)):
        if declared := type_annotations.declared_type(b, annotated[name]):
            return b.constant(data, declared)
    key = ("global", id(data))
    value = b.constant(data, noted_or(session.notes.get(key), type_))
    session.sites[value] = Site(key)
    if has_holes(value.type):
        session.at_end.append(lambda: session.note(key, substitute(value.type, {NEVER: ANY})))
    return value


def _as_function(b: FunctionBuilder, thing: object) -> Item | None:
    if isinstance(overloads := getattr(thing, "__opscript_overloads__", thing), Overloads):
        return dispatch.OperatorName(overloads)
    if isinstance(thing, Namespace):
        return torch_names.TorchName(f"ops.{vars(thing)['_Namespace__name']}")
    if not callable(thing):
        return None
    if found := intrinsics.builtin(thing) or torch_names.lift(b, thing):
        return found
    if isinstance(thing, types.FunctionType) or hasattr(thing, "for_types") or hasattr(thing, "graph"):
        return function_of(b, thing)
    if isinstance(thing, types.MethodType):
        return Partial(lift(b, thing.__func__), (lift(b, thing.__self__),))
    if isinstance(thing, functools.partial) and type(thing).__module__ == "functools":
        items = [lift(b, item) for item in (*thing.args, *thing.keywords.values())]
        return Partial(lift(b, thing.func), tuple(items), tuple(thing.keywords))
    return None


def without_grad_modes(function: Any) -> Any:
    """Look through decorators such as `@torch.no_grad()`, which change at most what is recorded for gradients."""
    while True:
        if (
            getattr(getattr(function, "__code__", None), "co_qualname", "")
            == "context_decorator.<locals>.decorate_context"
        ):
            factory = inspect.getclosurevars(function).nonlocals.get("ctx_factory")
            manager = getattr(factory, "__self__", None)
            if (make := getattr(grad_modes, type(manager).__name__, None)) not in grad_modes.MODES:
                return function
            arguments = [manager.mode] if hasattr(manager, "mode") else []  # type: ignore[union-attr]
            return make(*arguments)(without_grad_modes(function.__wrapped__))
        elif getattr(function, "_torchdynamo_disable", False) and hasattr(function, "_torchdynamo_orig_callable"):
            function = function._torchdynamo_orig_callable
        elif original := type(function).__module__.startswith("torch") and getattr(
            function, "_torchdynamo_inline", None
        ):
            function = original
        else:
            return function


def from_torch(b: FunctionBuilder, thing: object) -> Item:
    """Something of torch's that is no operator of ours. A function that is written in Python is scripted."""
    if isinstance(thing, types.FunctionType):
        return function_of(b, thing)
    return PythonObject(thing) if callable(thing) or isinstance(thing, types.ModuleType) else lift(b, thing)


def function_of(b: FunctionBuilder, function: object, owner: type | None = None) -> Static:
    function = without_grad_modes(function)
    if isinstance(function, Static):
        return function
    if hasattr(type(function), "source"):  # it reads live modules: what it assumes of them must be assumed here too
        source = function.source
        return function_of(b, source) if callable(source) else source.static(b)
    if found := callbacks.static_for(function):
        return found
    if not isinstance(function, types.FunctionType) or function.__module__.partition(".")[0] in _LIBRARIES:
        return PythonObject(function)
    package, _, path = f"{function.__module__}.{function.__qualname__}".partition(".")
    if package == "torch" and path in torch_intrinsics.TORCH:
        return torch_intrinsics.TORCH[path]
    if (package, path) == ("torchvision", "extension._assert_has_ops"):  # a script has ours, whether or not those load
        return Intrinsic(lambda b, _: b.constant(None))
    try:
        return b.session.definition(function, owner)
    except ScriptError as error:
        raise b.unsupported(error.message, error.help) from None


@record
class PythonObject(Static):
    """A module, a class or another object of which a script can only read attributes, when it is compiled."""

    object: Any = field(eq=id)

    def __str__(self) -> str:
        name = getattr(self.object, "__name__", None)
        return f"'{name}'" if isinstance(name, str) else f"this {type(self.object).__name__}"

    def is_true(self) -> bool:
        return bool(self.object)

    def python_class(self) -> type:
        return type(self.object)

    def is_function(self) -> bool:
        is_dtype = numpy_names.scalar_dtype(self.object) is not None
        return callable(self.object) and not isinstance(self.object, enum.EnumType) and not is_dtype

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        if (dtype := numpy_names.scalar_dtype(self.object)) is not None:
            return b.constant(dtype)
        if isinstance(self.object, type) and not (expected and closures.is_callable(expected)):
            return b.constant(self.object, type_annotations.CLASS)
        return super().as_value(b, expected)

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        thing = self.object
        if isinstance(thing, type) and thing.__module__ == "builtins":
            if overloads := find_overloads(f"{thing.__name__}::{name}"):
                return dispatch.OperatorName(overloads)
        elif isinstance(thing, type):
            if name == "apply":
                from opscript.jit.frontend import autograd_functions

                if autograd_functions.is_one(thing):
                    return autograd_functions.Apply(thing)
            return classes.member(b, thing, name, None)
        elif _is_logger(thing) and name in ("debug", "info", "warning", "error", "critical"):
            return callbacks.Logs(getattr(thing, name))
        elif not isinstance(thing, types.ModuleType) and name not in _attributes(thing) and hasattr(type(thing), name):
            return classes.member(b, type(thing), name, self)
        if not hasattr(thing, name):
            raise b.error(f"{self} has no attribute '{name}'", did_you_mean(name, dir(thing)))
        return lift(b, getattr(thing, name), name)

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        thing = self.object
        if intrinsic := intrinsics.builtin(thing):
            return intrinsic.call(b, arguments)
        module = (getattr(thing, "__module__", None) or type(thing).__module__).partition(".")[0]
        if module == "numpy" and not (isinstance(thing, type) and issubclass(thing, BaseException)):
            if made := numpy_names.call_class(b, thing, arguments):
                return made
        is_plain = module not in (*_LIBRARIES, "torch") or named_tuples.is_named_tuple(thing)
        if isinstance(thing, type) and (is_plain or issubclass(thing, BaseException)):
            return classes.construct(b, thing, arguments)
        hint = "call it from a function marked with @opscript.jit.ignore"
        raise b.unsupported(f"{self} cannot be called in a script", hint)


def subscript(b: FunctionBuilder, owner: Static, index: Item) -> Item:
    if isinstance(owner, PythonObject) and isinstance(owner.object, enum.EnumType):
        members = dict(owner.object.__members__)  # type: ignore[var-annotated]
        return b.operator("py::getitem", b.constant(members), index)
    arguments = type_annotations.annotation_in(b, index)
    return type_annotations.Applied(owner, arguments if isinstance(arguments, tuple) else (arguments,))


def union_of(b: FunctionBuilder, left: Item, right: Item) -> Static:
    return type_annotations.Applied(
        typing.Union, (type_annotations.annotation_in(b, left), type_annotations.annotation_in(b, right))
    )


def default_of(b: FunctionBuilder, definition: Definition, parameter: inspect.Parameter) -> Item:
    return lift(b, definition.default(parameter.name))


def default_object(definition: Definition, parameter: inspect.Parameter) -> object:
    try:
        return as_data(default := definition.default(parameter.name))
    except _NotData:
        return default


def type_of_default(definition: Definition, parameter: inspect.Parameter) -> Type:
    """The type of a parameter that has no annotation."""
    if parameter.default is parameter.empty:
        return TENSOR
    if (default := definition.default(parameter.name)) is None:
        return optional(TENSOR)
    _, known = torch_names.as_data(default) or (None, None)
    return known or type_of(default_object(definition, parameter))
