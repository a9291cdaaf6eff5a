"""From definitions to graphs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opscript.errors import ScriptError
from opscript.ir import Graph
from opscript.ir.editing import copy_graph
from opscript.jit.frontend import callbacks, calls, classes, functions, modules, python_objects, type_annotations
from opscript.jit.frontend.assumptions import Assumptions, Live
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.generic import Template
from opscript.jit.frontend.items import Arguments, Item, Spread, Static
from opscript.jit.frontend.session import Instance, Session
from opscript.types import ANY, Type, checking

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

Compiled = tuple[Graph, inspect.Signature]


def compile_functions(entries: Sequence[tuple[Definition, Type | None]]) -> list[Compiled]:
    """Compile some functions, which share what they call. A method comes with the type of its `self`."""
    session = Session()
    session.given = {definition: {} for definition, self_type in entries if self_type is None}
    instances = session.run(lambda: [functions.entry(session, *entry) for entry in entries])
    return [(each.graph, functions.python_signature(definition)) for each, (definition, _) in zip(instances, entries)]


def compile_function(definition: Definition, self_type: Type | None = None) -> Compiled:
    return compile_functions([(definition, self_type)])[0]


def compile_python_function(function: object, assumptions: Assumptions | None = None) -> Compiled:
    template = template_of(function, session := Session(assumptions))
    return template.compile({}, session), functions.python_signature(template.definition)


def template_of(function: object, session: Session) -> Template:
    if isinstance(function, Definition):
        return Template(function, session, functools.partial(_compile_entry, function, function))
    function = python_objects.without_grad_modes(function)
    if not isinstance(function, types.FunctionType):
        hint = "script a plain function that calls it" if callable(function) else None
        raise ScriptError(
            f"only functions, classes and modules can be scripted, not a {type(function).__name__}", help=hint
        )
    outer = session.definition(function)
    inner = session.definition(inspect.unwrap(function)) if _forwards_anything(function) else outer
    return Template(inner, session, functools.partial(_compile_entry, outer, inner))


def _compile_entry(outer: Definition, inner: Definition, session: Session) -> Graph:
    """`outer` is a decorator's wrapper, where it is not `inner` itself."""
    work = functools.partial(_forwarding, session, inner, lambda _: outer) if inner is not outer else None
    return session.run(work or (lambda: functions.entry(session, outer))).graph


class Application(NamedTuple):
    """A call from Python of something that only scripts can call, such as the gradient of `declared`.

    Each argument is given by its type, or is a module. An annotation of `declared` outranks a type.
    """

    function: Static
    declared: types.FunctionType
    positional: tuple[Type | Live, ...]
    keywords: tuple[tuple[str, Type], ...]

    def compile(self, assumptions: Assumptions) -> Compiled:
        session = Session(assumptions)
        definition = session.definition(self.declared)  # type: ignore[arg-type]  # mypy binds it as a method
        plain = [name for name, each in definition.signature.parameters.items() if each.kind < each.VAR_POSITIONAL]
        given = [*itertools.zip_longest(plain[: len(self.positional)], self.positional, fillvalue=""), *self.keywords]
        inputs = [(name, each) for name, each in given if isinstance(each, Type)]

        def body(b: FunctionBuilder) -> None:
            values = iter(b.instance.graph.parameters)
            items = [
                next(values) if isinstance(each, Type) else python_objects.lift(b, each) for each in self.positional
            ]
            functions.return_(b, self.function.call(b, Arguments(items, dict(zip(dict(self.keywords), values)))))

        def work() -> Instance:
            annotated = (name for name, _ in inputs if name in plain)
            declared = {name: type_annotations.parameter_type(session, definition, name) for name in annotated}
            types_ = [declared.get(name) or type_ for name, type_ in inputs]
            return functions.compile_graph(session, definition, definition.name, Application, types_, (), None, body)

        names = dict.fromkeys(name or f"argument_{at}" for at, (name, _) in enumerate(inputs))
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        return session.run(work).graph, inspect.Signature(parameters)


class Method(NamedTuple):
    """A method of a live module. `__call__` is its `forward` with its hooks."""

    module: Live
    name: str

    def static(self, b: FunctionBuilder) -> Static:
        found = b.attribute(python_objects.lift(b, self.module), self.name)
        if not isinstance(found, Static):
            raise b.error(f"'{self.name}' of {type(self.module).__name__} is not a method")
        return found


def compile_methods(
    needed: Sequence[Method], wanted: Sequence[Method] = (), assumptions: Assumptions | None = None
) -> list[Compiled | None]:
    """All at once, so that each knows what the others assign. One that is only wanted is None if it is refused."""
    session = Session(assumptions)

    def attempt(method: Method) -> Compiled | None:
        with contextlib.suppress(ScriptError):
            return _compile_method(session, method)
        return None

    return session.run(lambda: [*(_compile_method(session, each) for each in needed), *map(attempt, wanted)])


def _compile_method(session: Session, method: Method) -> Compiled:
    module, name = method.module, "forward" if method.name == "__call__" else method.name
    provider, found = modules.find_member(module, name)
    if isinstance(found, modules.Traced):
        return found.compile(module, method.name, session.assumptions)
    is_bound = name not in vars(module) or isinstance(vars(module)[name], types.MethodType)
    found = vars(module).get(name, found)
    function = python_objects.without_grad_modes(getattr(found, "__func__", found))
    if hasattr(function, "graph"):  # it is scripted already
        return copy_graph(function.graph), function.signature
    declared = inspect.unwrap(function) if _forwards_anything(function) else function
    if not isinstance(declared, types.FunctionType):
        raise ScriptError(f"'{name}' of {type(module).__name__} is not written in Python, and so cannot be scripted")
    is_bound &= not isinstance(found, staticmethod)
    # Python calls one body for all of a method's overloads. A script takes the types of the first.
    definition = session.definition([*modules.overloads_of(declared), declared][0], provider)
    definition.means_arrays = False  # a module takes tensors, even if it works out a constant with NumPy
    is_plain = definition.function is found and name == method.name and is_bound and not callbacks.marked(found)
    if is_plain:
        instance = functions.bound_entry(session, definition, modules.LiveModule(module))
    else:
        instance = _forwarding(session, definition, method.static, is_bound, (id(module), method.name))
    signature = functions.python_signature(definition)
    return instance.graph, signature.replace(parameters=list(signature.parameters.values())[is_bound:])


def _forwards_anything(function: object) -> bool:
    if not isinstance(function, types.FunctionType):
        return False
    is_variadic = function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return bool(is_variadic) and isinstance(inspect.unwrap(function), types.FunctionType)


def _forwarding(
    session: Session,
    declared: Definition,
    callee: Callable[[FunctionBuilder], Static],
    is_bound: bool = False,
    key: Hashable = None,
) -> Instance:
    """A graph that has the parameters of one function and passes them to another, such as a decorator's wrapper."""
    parameters = list(declared.signature.parameters.values())[is_bound:]

    def body(b: FunctionBuilder) -> None:
        positional: list[Item] = []
        keywords: dict[str, Item] = {}
        for parameter, value in zip(parameters, b.instance.graph.parameters):
            value.name = parameter.name
            if parameter.kind is parameter.KEYWORD_ONLY:
                keywords[parameter.name] = value
            elif parameter.kind is parameter.VAR_KEYWORD:
                calls.keywords_in(b, value)
            else:
                positional.append(Spread(value) if parameter.kind is parameter.VAR_POSITIONAL else value)
        functions.return_(b, callee(b).call(b, Arguments(positional, keywords)))

    types_ = functions.entry_types(session, declared, ANY if is_bound else None)[is_bound:]
    return functions.compile_graph(session, declared, declared.name, (declared, key), types_, (), None, body)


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
