"""`prepare`: compiling now, for declared types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from opscript.ir import Graph, Value
from opscript.jit.runtime.function import ScriptFunction
from opscript.jit.runtime.generic import GenericFunction
from opscript.jit.runtime.native.inputs import InputType, declared_specs
from opscript.jit.runtime.native.preparing import examples_for
from opscript.types import ANY

Scripted = TypeVar("Scripted")


def prepare(f: Scripted, input_types: Sequence[InputType], typical_sizes: Mapping[str, int] | None = None) -> Scripted:
    """Compile a scripted function or module, or a loaded model, for such inputs. Returns it, and runs nothing.

    A type is such as "Float(n, 3)", None for the one that is declared, or "=VALUE". `typical_sizes` are what the
    symbolic sizes are tuned for.
    """
    function = f if isinstance(f, ScriptFunction) else getattr(f, "forward", None)
    if not isinstance(function, ScriptFunction):
        raise TypeError(f"prepare takes a scripted function or module, or a loaded model, not {type(f).__name__}")
    if isinstance(input_types, str):
        raise TypeError("prepare takes a list with a type for each input, not one string")
    specs = declared_specs(_declared_inputs(function), function.signature, input_types)
    declared, arguments = examples_for(specs, typical_sizes or {})
    bound = function.signature.bind_partial()
    bound.arguments.update(zip(function.signature.parameters, arguments))
    function.prepare_for(declared, *bound.args, **bound.kwargs)
    return f


def _declared_inputs(function: ScriptFunction) -> Graph:
    """A parameter that has no annotation takes any type."""
    if not isinstance(function, GenericFunction):
        return function.graph
    names = list(function.signature.parameters)
    known = dict(zip(names, function.graph.inputs)) if "graph" in vars(function) else {}
    inputs = [known[name] if name in known and name not in function.open_names else Value(ANY, name) for name in names]
    return Graph(inputs, name=function.__name__)
