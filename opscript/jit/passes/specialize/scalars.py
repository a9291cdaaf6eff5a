"""NumPy's scalars, which are tensors of rank 0 while a graph is specialised."""

from __future__ import annotations

from opscript import types
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known, StagedList, known_type, tuple_like
from opscript.ops.core.staged import StagedTensor
from opscript.types import ArrayType, TensorType, TupleType, Type
from opscript.types.containers import leaves


def as_declared(type_: Type, declared: Type) -> Type:
    """An inferred type, in which a tensor of rank 0 is a scalar if an ndarray is declared."""
    if isinstance(type_, TensorType) and types.NDARRAY in types.members(declared):
        return ArrayType(type_.dtype, ()) if type_.shape == () and type_.dtype is not None else type_
    return type_


def boxed(residual: Residual, result: Known, declared: Type) -> Known:
    """A result of native code, with scalars where the program has them."""
    if not types.contains_ndarray(declared) or not any(map(_may_be_scalar, leaves(result))):
        return result
    if isinstance(result, tuple) and isinstance(declared, TupleType):
        return tuple_like(result, (boxed(residual, *pair) for pair in zip(result, declared.items)))
    node = residual.emit_safe(
        "numpy::_as_scalars", [residual.materialize(result)], [types.erase_shapes(known_type(result))]
    )
    return residual.lift(node.output)


def _may_be_scalar(value: Known) -> bool:
    if isinstance(value, StagedList):
        return types.contains_tensor(value.type)
    return isinstance(value, StagedTensor) and value.type.shape == ()
