"""Calls from Python into a graph: the real signature, and a quick test that the arguments can go in as they are.

Arguments that fail the test take the slow way, through a `Marshaller`, which converts them or says what is wrong.
"""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from opscript.cuda.arrays import CudaArray
from opscript.ir import Graph
from opscript.jit.runtime.arguments import Parameters
from opscript.jit.runtime.foreign import ForeignCalls
from opscript.jit.runtime.retargetable import Function
from opscript.ops.eager.frameworks import hide_from_tracers
from opscript.ops.eager.tensor import CudaTensor, wrap
from opscript.types import NDARRAY, TENSOR, TensorType, TupleType, Type
from opscript.types.checking import leaf_classes
from opscript.types.containers import map_leaves

if TYPE_CHECKING:
    from opscript.jit.tracing.recorder import Recorder

TRACER: ContextVar[Recorder | None] = ContextVar("tracer", default=None)  # what it is given never passes the test


def make_adapter(graph: Graph, signature: inspect.Signature, run: Function, foreign: ForeignCalls) -> Function:
    """A function with this signature that checks and converts its arguments, then passes them to `run` in order."""
    parameters = foreign.parameters
    if parameters.has_tensors:
        run = np.errstate(all="ignore")(run)

    prefix = "_"
    while any(name.startswith(prefix) for name in parameters.names):
        prefix += "_"
    namespace: dict[str, Any] = {}

    def bind(value: object) -> str:
        namespace[name := f"{prefix}{len(namespace)}"] = value
        return name

    def quick_test(name: str, type_: Type) -> str:
        if classes := leaf_classes(type_):
            return f"{bind(type)}({name}) in {bind(classes)}"
        if type_ == NDARRAY:
            return f"({bind(type)}({name}) is {bind(np.ndarray)} or {bind(isinstance)}({name}, {bind(np.generic)}))"
        if type_ == TensorType():
            return f"{bind(type)}({name}) is {bind(np.ndarray)} and {name}.dtype.isnative"
        return f"{bind(parameters.test(type_))}({name})"

    def slow_way(*arguments: object) -> object:
        if foreign.autograd and (result := foreign.autograd.repeat(arguments)) is not NotImplemented:
            return result
        from opscript.jit.runtime.conversion import Marshaller

        if (tracer := TRACER.get()) and tracer.is_recording:
            return tracer.call_script(graph, slow_way, arguments)
        return Marshaller(parameters, foreign).call(run, arguments)

    def own_way(*arguments: object) -> object:
        """For our own Tensors on a GPU."""
        given = {id(each._array): each for each in arguments if isinstance(each, CudaTensor)}
        if TRACER.get() or foreign.captured:
            return slow_way(*arguments)
        runner = foreign.on_gpus[next(iter(given.values()))._array.stream]
        result = runner(*[each._array if isinstance(each, CudaTensor) else each for each in arguments])
        return map_leaves(lambda leaf: given[id(leaf)] if id(leaf) in given else wrap(leaf), result)

    arguments = ", ".join(parameters.names)
    tests = list(map(quick_test, parameters.names, parameters.types))
    if parameters.shared_sizes:
        tests.append(f"not {bind(parameters.size_conflict)}({arguments})")
    otherwise = f"{bind(slow_way)}({arguments})"
    tensors = [name for name, type_ in zip(parameters.names, parameters.types) if type_ == TensorType()]
    if tensors and not foreign.concerns_every_call:
        others = [test for test, name in zip(tests, [*parameters.names, None]) if name not in tensors]
        plain = " and ".join([*(f"{bind(type)}({name}) is {bind(CudaArray)}" for name in tensors), *others])
        runner = f"{bind(foreign)}.on_gpus[{tensors[0]}.stream]"  # native code passes these, for torch's tensors
        if _holds_tensors_plainly(parameters) and not parameters.shared_sizes:
            own = " and ".join([*(f"{bind(isinstance)}({name}, {bind(CudaTensor)})" for name in tensors), *others])
            otherwise = f"{bind(own_way)}({arguments}) if {own} else {otherwise}"
        otherwise = f"{runner}({arguments}) if {plain} else {otherwise}"
    if foreign.concerns_every_call or foreign.uses_a_gpu:
        tests = ["False"]
    declared = list(signature.parameters.values())
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in declared])
    body = f"{bind(run)}({arguments}) if {' and '.join(tests) or True} else {otherwise}"
    exec(compile(f"def adapter{bare}: return {body}", "<opscript call>", "exec"), namespace)

    adapter = hide_from_tracers(namespace.pop("adapter"))
    defaulted = [each for each in declared if each.default is not each.empty]
    adapter.__defaults__ = tuple(each.default for each in defaulted if each.kind is not each.KEYWORD_ONLY)
    adapter.__kwdefaults__ = {each.name: each.default for each in defaulted if each.kind is each.KEYWORD_ONLY}
    adapter.__name__ = adapter.__qualname__ = graph.name
    # A model's input may have a name that Python cannot spell, which a caller can still pass with `**`.
    spelled = {value.name: name for value, name in zip(graph.inputs, parameters.names)}
    spelled = {given: name for given, name in spelled.items() if given and given not in parameters.names}
    if spelled:
        return hide_from_tracers(
            lambda *args, **kwargs: adapter(*args, **{spelled.get(key, key): each for key, each in kwargs.items()})
        )
    return adapter


def _holds_tensors_plainly(parameters: Parameters) -> bool:
    """Whether no argument has a tensor inside it, and the result has them in tuples at most."""

    def is_plain(type_: Type) -> bool:
        return type_ == TENSOR or bool(leaf_classes(type_))

    result = parameters.result
    return all(map(is_plain, (*parameters.types, *(result.items if isinstance(result, TupleType) else [result]))))
