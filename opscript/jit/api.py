"""`script`, `CompilationUnit`, and the markers that scripts can use."""

from __future__ import annotations

import builtins
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from opscript.errors import ScriptError, did_you_mean
from opscript.ir import Graph
from opscript.ir.collector import collector_paused
from opscript.jit import frontend
from opscript.jit.frontend.assumptions import EXPORTED, Live, is_module
from opscript.jit.frontend.callbacks import MARK
from opscript.jit.frontend.unit import Unit
from opscript.jit.modules.tracking import track_loaded_models
from opscript.jit.runtime.function import ScriptFunction
from opscript.jit.runtime.generic import GenericFunction

T = TypeVar("T")
Class = TypeVar("Class", bound=type)
Module = TypeVar("Module", bound="Live")
P = ParamSpec("P")

if TYPE_CHECKING:
    from opscript.types import Array

    Arrays: TypeAlias = Array | list[Any] | tuple[Any, ...] | dict[Any, Any]

    class Scripted(ScriptFunction, Generic[P, T]):
        """What a type checker sees: the function's own signature, or arrays in place of its Tensors."""

        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T: ...
        @overload
        def __call__(self, first: Arrays, /, *args: Any, **kwargs: Any) -> Any: ...
        @overload
        def __call__(self, first: Any, second: Arrays, /, *args: Any, **kwargs: Any) -> Any: ...
        @overload
        def __call__(self, **kwargs: Any) -> Any: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    class Decorator(Protocol):
        @overload
        def __call__(self, target: Class, /) -> Class: ...  # type: ignore[overload-overlap]
        @overload
        def __call__(self, target: Callable[P, T], /) -> Scripted[P, T]: ...


@overload
def script(target: Class, *, backend: str = ...) -> Class: ...  # type: ignore[overload-overlap]
@overload
def script(target: Module, *, backend: str = ...) -> Module: ...
@overload
def script(target: Callable[P, T], *, backend: str = ...) -> Scripted[P, T]: ...
@overload
def script(*, backend: str = ...) -> Decorator: ...


def script(target: Any = None, *, backend: str = "native") -> Any:
    """Compile a function or a module now. A class has its methods checked, and is returned as it is."""
    if target is None:
        return lambda target: script(target, backend=backend)
    if builtins.isinstance(target, type):
        frontend.check_class(target)
        return target
    if is_module(target):
        from opscript.jit.modules.scripted import script_module

        return script_module(target, backend)
    target = getattr(target, "source", target) if builtins.isinstance(target, ScriptFunction) else target
    if builtins.isinstance(target, types.MethodType) and is_module(target.__self__):
        target = frontend.Method(target.__self__, target.__name__)
    if builtins.isinstance(target, GenericFunction):
        return target.with_backend(backend)
    if builtins.isinstance(target, ScriptFunction):
        return ScriptFunction(target.graph, target.signature, backend, getattr(target, "__wrapped__", None))
    if not builtins.isinstance(target, frontend.Method):
        with collector_paused():
            template = frontend.template_of(target, session := frontend.Session())
            graph = template.compile_unprompted(session)
        if not session.assumptions.has_modules:
            return _callable(template, graph, backend, target)
    from opscript.jit.modules.live import LiveProgram

    return LiveProgram([target], backend).functions[0]


def _callable(
    template: frontend.Template, graph: Graph | ScriptError, backend: str, wrapped: Callable[..., object] | None = None
) -> ScriptFunction:
    """An error stands for a graph that only a call can give the types of."""
    signature, name = frontend.python_signature(template.definition), template.definition.name
    refusal = graph if builtins.isinstance(graph, ScriptError) else None
    function = ScriptFunction(
        graph if builtins.isinstance(graph, Graph) else Graph(name=name), signature, backend, wrapped
    )
    if template.open.names:
        function = GenericFunction.of(function, *template.open, template.compile_for_call, refusal)
    if refusal is None:
        track_loaded_models(function)
    return function


class CompilationUnit:
    """The functions and classes of a source string, as attributes. `torch` and `typing`'s names are predeclared."""

    def __init__(self, source: str = "", backend: str = "native", filename: str = "<string>") -> None:
        self._unit, self._backend = Unit(filename, ScriptFunction), backend
        self._functions: dict[str, ScriptFunction] = {}
        self.define(source)

    def define(self, source: str) -> None:
        """Add more source. It can use what is already defined."""
        definitions = self._unit.read(source)
        templates = [frontend.template_of(definition, frontend.Session()) for definition in definitions.values()]
        graphs: list[Graph | ScriptError]
        try:
            graphs = [graph for graph, _ in frontend.compile_functions([(each.definition, None) for each in templates])]
        except ScriptError:  # one at a time is slower, and shows which of them only needs a call
            graphs = [template.compile_unprompted(frontend.Session()) for template in templates]
        for name, template, graph in zip(definitions, templates, graphs):
            self._functions[name] = _callable(template, graph, self._backend)

    def get_functions(self) -> list[ScriptFunction]:
        return list(self._functions.values())

    def find_function(self, name: str) -> ScriptFunction | None:
        return self._functions.get(name)

    def __getattr__(self, name: str) -> Any:
        known = self._unit.names | self._functions if "_functions" in vars(self) else {}
        if name not in known:
            hint = did_you_mean(name, known)
            raise AttributeError(f"the source defines no '{name}'" + (f"; {hint}" if hint else ""))
        return known[name]

    def __dir__(self) -> list[str]:
        return [*self._functions, "define", "find_function", "get_functions"]


def _marking(mark: str, function: T) -> T:
    setattr(getattr(function, "fget", function), MARK, mark)
    return function


@overload
def ignore(function: Callable[P, T], *, drop: bool = ...) -> Callable[P, T]: ...
@overload
def ignore(function: bool | None = ..., *, drop: bool = ...) -> Callable[[T], T]: ...
def ignore(function: Any = None, *, drop: bool = False) -> Any:
    """Leave a function to Python: scripts call it as it is. Annotate its result, or it must be a Tensor."""
    if not callable(function):
        return lambda function: _marking("unused" if drop else "ignore", function)
    return _marking("ignore", function)


def unused(function: T) -> T:
    """Keep a function out of scripts. One that reaches a call to it raises a RuntimeError."""
    return _marking("unused", function)


def export(function: T) -> T:
    """Have a module's method scripted along with its `forward`. Every method of a scripted class is."""
    setattr(function, EXPORTED, True)
    return function


def is_scripting() -> bool:
    """True in a script, where the other branch is not compiled."""
    return False


def is_tracing() -> bool:
    from opscript.jit.runtime.adapter import TRACER

    return TRACER.get() is not None


def annotate(the_type: Any, the_value: T) -> T:
    """Give a value a type, as in `annotate(list[int], [])`."""
    return the_value


def isinstance(obj: Any, target_type: Any) -> bool:
    """`isinstance` that takes types such as `list[int]`, and looks inside containers."""
    return frontend.has_type(obj, target_type)
