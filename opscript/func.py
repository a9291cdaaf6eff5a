"""Gradients of functions that can be scripted, as with `torch.func`. Scripts can call these too."""

from __future__ import annotations

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from opscript.jit.frontend import dialects
from opscript.jit.frontend.assumptions import Assumptions, is_module
from opscript.jit.frontend.definitions import Definition
from opscript.jit.frontend.entry import Application
from opscript.jit.frontend.gradients import Transformed
from opscript.jit.frontend.inference import substitute
from opscript.jit.modules.live import LiveProgram
from opscript.jit.modules.tracking import track_loaded_models
from opscript.jit.runtime.function import ScriptFunction
from opscript.jit.runtime.generic import type_of_argument
from opscript.types import ANY, NDARRAY, TENSOR, Type, contains_ndarray

__all__ = ["grad", "grad_and_value", "vjp"]

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]

_KEPT = 128  # functions that keep their code, so that `grad(f)(x)` in a loop compiles once


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `func`, which returns a tensor of rank 0, for the arguments at `argnums`.

    A gradient comes in the containers that its argument came in. That of a module is a dict, by parameter name.
    With `has_aux`, `func` returns a pair, and so does the new function: the gradient, and the second item as it is.
    """
    return _Derived(func, argnums, has_aux)


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but the new function gives a pair: the gradient, and whatever `func` returns."""
    return _Derived(func, argnums, has_aux, with_value=True)


def vjp(func: Function, *primals: object, has_aux: bool = False) -> Any:
    """The result of `func(*primals)`, and a function from a cotangent of that result to the tuple of all the gradients.

    With `has_aux`, `func` returns a pair, whose second item comes third.
    """
    return _Derived(func, None, has_aux)(*primals)


class _Derived(Transformed):
    """To a script it is a function like any other. A call from Python scripts it, for the types of its arguments."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._scripted(args, kwargs)(*itertools.filterfalse(is_module, args), **kwargs)

    def explain(self, *args: object, **kwargs: object) -> str:
        return self._scripted(args, kwargs).explain(*itertools.filterfalse(is_module, args), **kwargs)

    def _scripted(self, args: Sequence[object], kwargs: Mapping[str, object]) -> ScriptFunction:
        means_arrays = _source_of(self)[1]
        positional: tuple[Any, ...] = tuple(
            each if is_module(each) else type_of_argument(each, means_arrays) or ANY for each in args
        )
        keywords = tuple((name, type_of_argument(each, means_arrays) or ANY) for name, each in kwargs.items())
        return _script(self, positional, keywords)


def _innermost(function: object) -> object:
    return _innermost(function.function) if isinstance(function, Transformed) else function


def _without_source(*arguments: object) -> None:
    """Stands for a function that was loaded or is in a source string, and for a module."""


@functools.lru_cache(_KEPT)
def _source_of(derived: Transformed) -> tuple[types.FunctionType, bool]:
    """The Python function whose annotations hold, and whether it takes arrays for NumPy's."""
    function = _innermost(derived)
    if not callable(function):
        raise TypeError(f"only a function has a gradient, not a {type(function).__name__}")
    if not isinstance(source := inspect.unwrap(function), types.FunctionType):
        graph = getattr(function, "graph", None) if isinstance(function, ScriptFunction) else None
        return cast("types.FunctionType", _without_source), bool(
            graph and any(contains_ndarray(each.type) for each in graph.inputs)
        )
    return source, dialects.means_arrays(Definition.of(source))


@functools.lru_cache(_KEPT)
def _script(
    derived: Transformed, positional: tuple[Any, ...], keywords: tuple[tuple[str, Type], ...]
) -> ScriptFunction:
    source, means_arrays = _source_of(derived)
    if means_arrays and not all(isinstance(each, Type) for each in positional):  # a module takes tensors
        positional = tuple(
            substitute(each, {NDARRAY: TENSOR}) if isinstance(each, Type) else each for each in positional
        )
    application = Application(derived, source, positional, keywords)
    backend = getattr(_innermost(derived), "backend", "native")
    graph, signature = application.compile(assumptions := Assumptions())
    if assumptions.has_modules:
        return LiveProgram([application], backend).functions[0]
    track_loaded_models(function := ScriptFunction(graph, signature, backend))
    return function
