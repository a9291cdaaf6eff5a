"""`jit.trace`: a graph of the operators that one call runs, with a guard for whatever Python learnt on the way."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from attrs import Factory, define

from opscript.ir import Graph
from opscript.ir.editing import copy_graph
from opscript.jit.frontend.assumptions import Assumptions, Live, Slot, is_module, named_modules
from opscript.jit.frontend.modules import Traced
from opscript.jit.modules.scripted import ScriptModule, script_module, sharing
from opscript.jit.modules.tracking import track_loaded_models
from opscript.jit.runtime.function import ScriptFunction, check_backend
from opscript.jit.tracing.own import OwnRecorder
from opscript.jit.tracing.recorder import Recorder
from opscript.ops.eager.frameworks import framework_of
from opscript.types.containers import leaves


def trace(
    func: Any,
    example_inputs: object = (),
    *,
    example_kwarg_inputs: Mapping[str, object] | None = None,
    backend: str = "native",
    strict: bool = True,
    check_trace: bool = True,
) -> Any:
    """Record what a function or a module does with these arguments, for code that cannot be scripted.

    Sizes stay free. A call that would take another path raises RuntimeError, which leaves `strict` and `check_trace`
    nothing to do.
    """
    check_backend(backend)
    if isinstance(func, ScriptFunction | ScriptModule):
        return func
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    kwargs = dict(example_kwarg_inputs or {})
    if isinstance(func, types.MethodType) and is_module(func.__self__) and func.__name__ == "forward":
        func = func.__self__
    if not is_module(func):
        graph, signature = _record(func, func, args, kwargs)
        track_loaded_models(function := ScriptFunction(graph, signature, backend))
        return function
    return script_module(sharing(_traced_class(type(func), args, kwargs), func), backend)


def _traced_class(original: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Stored pickles name this function."""
    members = {"forward": _TracedForward(original, args, kwargs), "__pickled_as__": _Recipe((original, args, kwargs))}
    return type(original)(
        original.__name__, (original,), members | {"__module__": original.__module__, "__slots__": ()}
    )


@define
class _Recipe:
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[object, ...]:
        return _traced_class, self.arguments


@define(eq=False)
class _TracedForward(Traced):
    """It is traced again when the mode, a submodule or a setting has changed."""

    original: type
    args: tuple[object, ...]
    kwargs: dict[str, object]
    _made: dict[tuple[int, str], tuple[Graph, inspect.Signature, Assumptions, Callable[[], bool]]] = Factory(dict)

    def __get__(self, module: object, cls: type | None = None) -> Any:
        return self if module is None else sharing(self.original, module).forward

    def compile(self, module: Live, name: str, assumptions: Assumptions) -> tuple[Graph, inspect.Signature]:
        if (key := (id(module), name)) not in self._made or not self._made[key][-1]():
            plain = sharing(self.original, module)
            recorded = _record(getattr(plain, name), plain.forward, self.args, self.kwargs, module)
            self._made[key] = *recorded, (settings := _settings_of(module)), settings.guard()
        graph, signature, settings, _ = self._made[key]
        assumptions.fixed |= settings.fixed
        assumptions.contents |= settings.contents
        return copy_graph(graph), signature


def _settings_of(root: Live) -> Assumptions:
    """Whatever the code may have read of the modules, besides their tensors."""
    settings = Assumptions()
    for _, module in named_modules(root):
        own = vars(module)
        settings.fix_contents(module._modules)
        for name in ("_forward_pre_hooks", "_forward_hooks") if module is not root else ():
            settings.fix_contents(own.get(name, {}))
        for name, value in (own | module._parameters | module._buffers).items():
            if not name.startswith("_") and (value is None or isinstance(value, int | float | str | tuple)):
                settings.fix(Slot(module, name))
    return settings


def _record(
    function: Callable[..., object],
    declared: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    module: Live | None = None,
) -> tuple[Graph, inspect.Signature]:
    framework = next(filter(None, map(framework_of, leaves((module, args, kwargs)))), None)
    recorder: Recorder = (framework.recorder() if framework else OwnRecorder)(module)
    parameters = _parameters(declared, len(args), list(kwargs))
    name = getattr(declared, "__name__", "")
    recorder.graph.name = name if name.isidentifier() else "traced"
    recorder.run(function, [each.name for each in parameters], args, kwargs)
    return recorder.graph, inspect.Signature(parameters)


def _parameters(function: Callable[..., object], count: int, keywords: list[str]) -> list[inspect.Parameter]:
    """One for each example, under the function's own name for it. They can all be given in order."""
    try:
        declared = list(inspect.signature(function).parameters.values())
    except ValueError:  # it is written in C
        declared = []
    names = [each.name for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)][:count]
    names += [f"input_{index}" for index in range(len(names), count)]
    return [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names + keywords]
