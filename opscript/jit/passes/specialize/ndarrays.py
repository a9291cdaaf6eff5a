"""NumPy's scalars, which are tensors of rank 0 while a graph is specialised, and its iterators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from opscript import types
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known, Rows, StagedList, formula, known_type, tuple_like
from opscript.ops.core.registry import find_operator
from opscript.ops.core.staged import Int, StagedTensor, current, greatest, proved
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
    return isinstance(value, StagedTensor) and not value.type.shape


def rows(array: StagedTensor) -> Rows:
    return Rows(lambda: array.shape[0], lambda index: _item(array, index))


def _item(array: StagedTensor, index: Known) -> Known:
    return current().call(find_operator("numpy::operator_getitem"), [array, index])


def _indices(shape: Known) -> Rows | None:
    sizes = [size for size in shape if formula(size) is not None] if isinstance(shape, tuple) else []
    if not isinstance(shape, tuple) or len(sizes) < len(shape) or not all(proved(size >= 0) for size in sizes):
        return None
    steps = [greatest(math.prod(sizes[dim + 1 :]), 1) for dim in range(len(sizes))]
    return Rows(
        lambda: math.prod(sizes), lambda at: tuple(at // step % greatest(size, 1) for size, step in zip(sizes, steps))
    )


def _elements(with_indices: bool, array: Known) -> Rows | None:
    if not isinstance(array, StagedTensor) or not array.type.shape or (indices := _indices(array.shape)) is None:
        return None

    def item(at: Int) -> Known:
        index = indices.item(at)
        return (index, _item(array, index)) if with_indices else _item(array, index)

    return Rows(indices.length, item)


# How to walk each by index, where that is possible.
ITERATORS: dict[str, Callable[[Known], Rows | None]] = {
    "numpy::ndindex": _indices,
    "numpy::flat_iterate": functools.partial(_elements, False),
    "numpy::ndenumerate": functools.partial(_elements, True),
}
