"""From definitions to graphs."""

from __future__ import annotations

import inspect
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opscript.errors import ScriptError
from opscript.ir import Graph
from opscript.jit.frontend import calls, classes, functions, python_objects, type_annotations
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.items import Arguments, Item, Spread
from opscript.jit.frontend.session import Instance, Session
from opscript.types import Type, checking

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

Compiled = tuple[Graph, inspect.Signature]


def compile_functions(entries: Sequence[tuple[Definition, Type | None]]) -> list[Compiled]:
    """Compile some functions, which share what they call. A method comes with the type of its `self`."""
    session = Session()
    instances = session.run(lambda: [functions.entry(session, *entry) for entry in entries])
    return [(each.graph, functions.python_signature(definition)) for each, (definition, _) in zip(instances, entries)]


def compile_function(definition: Definition, self_type: Type | None = None) -> Compiled:
    return compile_functions([(definition, self_type)])[0]


def compile_python_function(function: object) -> Compiled:
    function = python_objects.without_grad_modes(function)
    if not isinstance(function, types.FunctionType):
        hint = "script a plain function that calls it" if callable(function) else None
        raise ScriptError(f"only functions and classes can be scripted, not a {type(function).__name__}", help=hint)
    session = Session()
    outer = session.definition(function)
    inner = session.definition(inspect.unwrap(function)) if _forwards_anything(function) else outer
    work = _through_wrapper if inner is not outer else lambda *_: functions.entry(session, outer)
    return session.run(lambda: work(session, outer, inner)).graph, functions.python_signature(inner)


def _forwards_anything(function: types.FunctionType) -> bool:
    is_variadic = function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return bool(is_variadic) and isinstance(inspect.unwrap(function), types.FunctionType)


def _through_wrapper(session: Session, wrapper: Definition, wrapped: Definition) -> Instance:
    """A decorator's `wrapper(*args, **kwargs)` is compiled for the parameters of the function that it wraps."""

    def body(b: FunctionBuilder) -> None:
        positional: list[Item] = []
        keywords: dict[str, Item] = {}
        for (name, parameter), value in zip(wrapped.signature.parameters.items(), b.instance.graph.parameters):
            value.name = name
            if parameter.kind is parameter.KEYWORD_ONLY:
                keywords[name] = value
            elif parameter.kind is parameter.VAR_KEYWORD:
                calls.keywords_in(b, value)
            else:
                positional.append(Spread(value) if parameter.kind is parameter.VAR_POSITIONAL else value)
        functions.return_(b, wrapper.call(b, Arguments(positional, keywords)))

    types_ = functions.entry_types(session, wrapped)
    return functions.compile_graph(session, wrapped, wrapped.name, (wrapper, wrapped), types_, (), None, body)


def check_class(cls: type) -> None:
    """Compile every method of a class, for the sake of the errors."""
    session = Session()
    session.run(lambda: classes.study(session, cls, strictly=True))


def has_type(value: object, annotation: object) -> bool:
    """`jit.isinstance` outside a script."""
    options = annotation if isinstance(annotation, tuple) else (annotation,)
    return any(
        checking.has_type(python_objects.as_data(value), type_annotations.standalone_type(option)) for option in options
    )
