"""`x[index]` and `x[index] = value`, for Python's own index objects.

As in torch, integers and slices are applied first and give a view. Tensors and lists then index that view.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import INDEXED, follow
from opscript.ops.core.memory import assign, require_writable
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import fitted, known, number_class, only_dtype, require_same_shape
from opscript.ops.core.staged import StagedNumber, is_tensor, require
from opscript.ops.primitives import copies, gathering
from opscript.types import Array, dtypes

_SEQUENCES = (list, tuple, range)


def _items(index: Any) -> list[Any]:
    """The parts of an index. Each is None, `...`, a slice, an int, a bool, or a tensor of rank 1 or more."""
    # A short list of anything but numbers stands for a tuple, as it once did in NumPy.
    nested = isinstance(index, list) and len(index) < 32 and not all(map(_is_number, index))
    return [_item(item) for item in (index if nested or isinstance(index, tuple) else [index])]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | StagedNumber)


def _item(item: object) -> object:
    if isinstance(item, _SEQUENCES):
        item = aten.tensor(item)
        return item if item.dtype == dtypes.BOOL else aten.to(item, dtypes.INT64)
    if is_tensor(item):
        if item.ndim or item.dtype.kind not in "iub":
            return item
        return aten.Bool(item) if gathering.is_mask(item) else aten.item(item)
    if isinstance(item, slice):
        return slice(*map(_bound, (item.start, item.stop, item.step)))
    if _is_number(item) and number_class(item) in (int, bool):
        return item
    if known(item) is None or item is ...:
        return item
    raise IndexError(
        f"a tensor's index is made of ints, slices, None, ..., lists and tensors, not {type(item).__name__}"
    )


def _bound(bound: int | None) -> int | None:
    bound = aten.item(bound) if is_tensor(bound) else bound
    require(bound is None or number_class(bound) in (int, bool), "a slice's bounds must be ints", error=TypeError)
    return bound


def _width(item: object) -> int:
    """How many of the tensor's dimensions a part of an index takes."""
    if is_tensor(item):
        return item.ndim if gathering.is_mask(item) else 1
    return int(isinstance(item, slice) or (_is_number(item) and number_class(item) is int))


def _locate(x: Tensor, index: object) -> tuple[Tensor, list[Tensor | None]]:
    """The view that the basic parts of an index give, and the tensors that index it, as `aten::index` takes them."""
    items = _items(index)
    require(sum(item is ... for item in items) < 2, "an index can have only one '...'", error=IndexError)
    spare = x.ndim - sum(map(_width, items))
    require(spare >= 0, "too many indices for a tensor of rank {}", x.ndim, error=IndexError)
    dim, indices, covered = 0, list[Any](), 0
    for item in items:
        if item is ...:
            dim += spare
        elif item is None:
            x, dim = aten.unsqueeze(x, dim), dim + 1
        elif isinstance(item, slice):
            x, dim = _slice(x, dim, item), dim + 1
        elif _is_number(item) and number_class(item) is int:
            x = aten.select(x, dim, item)
        else:
            if not is_tensor(item):  # True and False add a dimension, and then mask it
                x, item = aten.unsqueeze(x, dim), aten.full([1], item)
            indices += [None] * (dim - covered) + [item]
            dim = covered = dim + _width(item)
    return x, indices


def _slice(x: Tensor, dim: int, part: slice) -> Tensor:
    if part.start is None and part.stop is None and part.step is None:
        return x
    step = 1 if part.step is None else part.step
    require(step > 0, "a slice's step must be positive; use flip to reverse a tensor", error=ValueError)
    return aten.slice(x, dim, part.start, part.stop, step)


def _basic(index: Any) -> Any:
    """An index for which NumPy gives the view that torch does, or None."""
    cls = type(index)
    if cls is int:
        return index, ...
    if cls is not tuple:
        index = (index,)
    closed = False
    for item in index:
        cls = type(item)
        if cls is slice:
            if item.step is not None and item.step <= 0:
                return None
        elif item is ...:
            closed = True
        elif cls is not int and item is not None:
            return None
    return index if closed else (*index, ...)  # without `...`, one element would come as a NumPy scalar


def _is_numpy_advanced(index: object) -> bool:
    """Whether an index has tensors, and means the same to NumPy. They differ where ints and tensors stand apart."""
    runs, in_run, has_tensor = 0, False, False
    for item in index if type(index) is tuple else (index,):
        cls = type(item)
        if cls is np.ndarray and item.ndim and (item.dtype is dtypes.INT64 or item.dtype is dtypes.BOOL):
            has_tensor = True
        elif cls is not int:
            if not (item is None or item is ... or (cls is slice and item.step is None)):
                return False
            in_run = False
            continue
        runs, in_run = runs + (not in_run), True
    return has_tensor and runs == 1


def _getitem(x: Array, index: Any) -> object:
    if type(index) is np.ndarray and index.ndim:
        found = gathering.index(x, [index])
        return found if index.ndim == 1 and x.flags.c_contiguous else follow(INDEXED, found, (x, [index]))
    if (basic := _basic(index)) is not None:
        return x[basic]
    return np.ascontiguousarray(x[index]) if x.flags.c_contiguous and _is_numpy_advanced(index) else getitem(x, index)


@composite(
    "aten::getitem(Tensor(a) self, Any index) -> Tensor(a)", fast=_getitem, shape=only_dtype, traits=Trait.MAY_COPY
)
def getitem(x: Tensor, index: object) -> Tensor:
    view, indices = _locate(x, index)
    if indices:
        return aten.index.Tensor(view, indices)
    return aten.alias(x) if view is x else view


def _setitem(x: Array, index: Any, value: Any) -> None:
    basic, is_array = _basic(index), type(value) is np.ndarray
    if type(value) in dtypes.OF_NUMBER and (basic is not None or _is_numpy_advanced(index)):
        require_writable(x, expanded_too=True)
        x[index] = fitted(value, x.dtype)
    elif is_array and basic is not None and value.ndim <= (view := x[basic]).ndim:
        copies.copy_(view, value)
    elif is_array and value.dtype is x.dtype and 0 not in x.strides and _is_numpy_advanced(index):
        require_writable(x)
        assign(x, index, value)
    else:
        setitem(x, index, value)


@composite("aten::setitem(Tensor(a!) self, Any index, Any value) -> ()", fast=_setitem, traits=Trait.CROSSES_DEVICES)
def setitem(x: Tensor, index: object, value: Any) -> None:
    if not is_tensor(value):
        number = isinstance(value, StagedNumber) or type(known(value)) in dtypes.OF_NUMBER
        require(number, "a {} cannot be assigned to a tensor", type(value).__name__, error=TypeError)
        value = aten.full([], value, dtype=x.dtype)
    view, indices = _locate(x, index)
    if not indices:
        aten.copy_(view, _without_leading_ones(value, view.ndim))
    elif value.ndim == 0 and (mask := _only_mask(view, indices)) is not None:
        aten.masked_fill_(view, mask, aten.to(value, x.dtype))
    else:
        aten.index_put_(view, indices, value)


def _without_leading_ones(value: Tensor, rank: int) -> Tensor:
    while value.ndim > rank and value.shape[0] == 1:
        value = aten.select(value, 0, 0)
    return value


def _only_mask(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """The mask, made to broadcast against `x`, if it is the only index."""
    *before, mask = indices
    if mask is None or mask.dtype != dtypes.BOOL or any(index is not None for index in before):
        return None
    end = len(before) + mask.ndim
    message = "a mask of shape {} does not match the sizes {} that it indexes"
    require_same_shape(mask.shape, x.shape[len(before) : end], message, error=IndexError)
    for _ in range(x.ndim - end):
        mask = aten.unsqueeze(mask, -1)
    return mask
