"""The native way in for another library's tensors, which a function gets once it has been called on them."""

from __future__ import annotations

import functools

import numpy as np

from opscript import types
from opscript.codegen.native.hosts.cpython import exchange
from opscript.codegen.native.runtime import engine, processor
from opscript.codegen.native.runtime.lifetime import immortal
from opscript.cuda.arrays import CudaArray
from opscript.jit.runtime.foreign import ForeignCalls
from opscript.jit.runtime.retargetable import Function
from opscript.ops.eager.frameworks import Exchange, Framework, hide_from_tracers
from opscript.ops.eager.tensor import CudaTensor
from opscript.types import ANY, GENERATOR, ClassType, GenericType, Type, contains_tensor
from opscript.types.containers import map_leaves


class Bridge:
    """Calling `entry` converts the arguments, calls the target with arrays, and converts the result."""

    def __init__(self, foreign: ForeignCalls, framework: Framework, how: Exchange) -> None:
        code, constants = _compiled(how)
        wrap = hide_from_tracers(lambda result: _wrap(framework, result))
        footprint, around = foreign.footprint, None
        if footprint.conduct.is_random or footprint.runs_unknown_code:
            unchecked = footprint.conduct._replace(makes_tensors=False)  # the bridge has seen to modes and gradients
            around = hide_from_tracers(
                lambda run, /, *given, **named: framework.call(functools.partial(run, *given, **named), unchecked, ())
            )
        written, captured = footprint.written_inputs, foreign.captured_tensors(framework)
        self._context = exchange.make_context(constants, around, wrap, written, captured)
        self.entry = code.bind(self._context)

    def retarget(self, target: Function) -> None:
        self._context[exchange.TARGET] = target


def make_bridge(foreign: ForeignCalls, framework: Framework) -> Bridge | None:
    """None for a function whose calls need more than their tensors converted."""
    engine.share_threads(framework.library())
    footprint, parameters = foreign.footprint, foreign.parameters.types
    if foreign.concerns_every_call or len(parameters) > exchange.MAX_ARGUMENTS:
        return None
    if any(types.contains(type_, _needs_python) for type_ in parameters):
        return None
    if any(
        types.contains(type_, lambda part: _needs_python(part) and not _is_dict(part))
        for type_ in footprint.result_types
    ):
        return None
    if any(types.contains(parameters[index], _is_list_of_tensors) for index in footprint.changed_inputs):
        return None
    how = framework.exchange()
    return Bridge(foreign, framework, how) if how else None


def _needs_python(type_: Type) -> bool:
    """The bridge looks only for tensors, and only in lists and tuples."""
    if isinstance(type_, GenericType):
        return type_.name not in ("List", "Tuple") and contains_tensor(type_)
    return type_ in (ANY, GENERATOR, types.NDARRAY) or (isinstance(type_, ClassType) and not type_.is_enum)


def _is_dict(type_: Type) -> bool:
    return isinstance(type_, GenericType) and type_.name == "Dict" and not contains_tensor(type_.children[0])


def _is_list_of_tensors(type_: Type) -> bool:
    return isinstance(type_, GenericType) and type_.name == "List" and contains_tensor(type_)


@functools.cache
def _compiled(how: Exchange) -> tuple[engine.Code, list[object]]:
    module, constants = exchange.emit_bridge(how)
    return immortal(engine.Code.of(module, processor.host())), constants


def _wrap(framework: Framework, result: object) -> object:
    wrap = framework.wrapper()

    def convert(leaf: object) -> object:
        if isinstance(leaf, np.dtype):
            return framework.wrap_dtype(leaf)
        leaf = leaf._array if isinstance(leaf, CudaTensor) else leaf  # a call with nothing on a GPU made it
        return wrap(leaf) if isinstance(leaf, np.ndarray | CudaArray) else leaf

    return map_leaves(convert, result)
