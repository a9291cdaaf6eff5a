"""Describing a call's arguments: exactly at first, and with symbols wherever calls have been seen to differ."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any

import numpy as np

from opscript import types
from opscript.codegen.native.expressions import Unsupported
from opscript.codegen.native.signature import (
    ArrayListSpec,
    ArraySpec,
    FixedSpec,
    ListSpec,
    NumberSpec,
    SequenceSpec,
    Spec,
    dense_strides,
    leaves,
)
from opscript.cuda.arrays import CudaArray
from opscript.jit.runtime.retargetable import FUNCTIONS
from opscript.types import Array, dtypes, sizes
from opscript.types.quantization import quantization_of
from opscript.types.sizes import Size

_MAX_ITEMS = 64
_MAX_LISTED_NUMBERS = 8  # a list this short may well be a shape
_WORTH_FUSING = 1 << 16  # bytes of an item: an unrolled loop over such a list makes one pass through memory
_MAX_SPECULATIONS = 4  # versions of a kind that take only the branches which their first call took
_FIXED = (bool, str, type(None), np.dtype, Enum, *FUNCTIONS)


def kind_of(value: Any) -> object:
    """What calls must share for one to be described as a variation on the other."""
    if type(value) is np.ndarray:
        return value.dtype.names or value.dtype.num, value.ndim, value.flags.aligned
    if type(value) is CudaArray:
        return value.dtype.num, value.ndim, value.device
    if type(value) is list and _holds_like_arrays(value[: _MAX_ITEMS + 1]):  # it may be growing in a loop
        return list, kind_of(value[0]), len(value) > _MAX_ITEMS
    if isinstance(value, tuple | list) and value and type(value[0]) not in (int, float):
        return type(value), *map(kind_of, value[: _MAX_ITEMS + 1])
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return (value,) if isinstance(value, _FIXED) else (type(value),)


def _holds_like_arrays(value: object) -> bool:
    if type(value) is not list or not value or type(first := value[0]) is not np.ndarray:
        return False
    return all(
        type(item) is np.ndarray
        and (item.dtype, item.shape) == (first.dtype, first.shape)
        and item.dtype.num == first.dtype.num
        and item.flags.c_contiguous
        and item.flags.aligned
        for item in value
    )


class History:
    """The sizes, strides and lengths that calls of one kind have had."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, set[int]] = {}
        self.count = 0
        self.keys_tried: set[str | None] = set()  # in the cache
        self.unrolls_lists = False  # the code needs to know how many tensors they hold

    def varies(self, place: Hashable, value: int, tolerated: int = 1) -> bool:
        """Whether a place has now had more than the `tolerated` number of values."""
        self._seen.setdefault(place, set()).add(value)
        return len(self._seen[place]) > tolerated


class Description:
    """The specs of one call, with the symbols' values in it."""

    is_general = False  # whether the code is for every call that fits the specs, and the examples are only typical

    def __init__(self, arguments: Sequence[object], history: History) -> None:
        self.history = history
        self._symbols: dict[int, Size] = {}
        self._leaves = 0
        self.can_unroll = False  # whether a list that is described as one of any length could have its own
        self.examples: dict[Any, Any] = {}
        self.specs = [self.describe(argument, (position,)) for position, argument in enumerate(arguments)]
        self.speculates = history.count < _MAX_SPECULATIONS
        history.count += 1

    def describe(self, value: object, place: tuple[int, ...]) -> Spec:
        if isinstance(value, _FIXED):
            return FixedSpec(value)
        if isinstance(value, tuple) or type(value) is list:
            if _holds_like_arrays(value) and self._is_open_list(place, value):
                item = self.describe(value[0], (*place, 0))
                assert isinstance(item, ArraySpec)
                return ArrayListSpec(item)
            classes = set(map(type, value))
            if type(value) is list and classes in ({int}, {float}, {bool}):
                if self.history.varies(place, len(value)) or len(value) > _MAX_LISTED_NUMBERS:
                    self._leaves += 1
                    return ListSpec(classes.pop())
            if len(value) > _MAX_ITEMS:
                raise Unsupported(f"an argument has more than {_MAX_ITEMS} items")
            return SequenceSpec(type(value), tuple(self.describe(item, (*place, at)) for at, item in enumerate(value)))
        self._leaves += 1
        if type(value) in (float, complex) or (type(value) is int and -(2**63) <= value < 2**63):
            self.examples[self._leaves - 1] = value
            return NumberSpec(type(value))
        if type(value) is not np.ndarray and not isinstance(value, np.number | np.bool):
            raise Unsupported(
                f"an argument is {'an int of over 64 bits' if type(value) is int else f'a {type(value).__name__}'}"
            )
        if value.dtype.kind == "c" and any(stride % value.itemsize for stride in value.strides):
            raise Unsupported(f"an argument is an unaligned array of {value.dtype}")
        is_known = dtypes.is_machine_number(value.dtype) or quantization_of(value.dtype)
        if not is_known or not value.dtype.isnative or not value.flags.aligned:
            raise Unsupported(
                f"an argument is {'an' if value.flags.aligned else 'an unaligned'} array of {value.dtype}"
            )
        return (
            self._array(value, place) if type(value) is np.ndarray else ArraySpec(value.dtype, (), (), is_scalar=True)
        )

    def _is_open_list(self, place: Hashable, arrays: Sequence[Array]) -> bool:
        """Whether a list of like arrays is described as one of any length."""
        if len(arrays) > _MAX_ITEMS:
            return True
        tolerated = 2 if arrays[0].nbytes >= _WORTH_FUSING else 1
        is_open = self.history.varies(place, len(arrays), tolerated) and not self.history.unrolls_lists
        self.can_unroll |= is_open
        return is_open

    def _array(self, array: Any, place: tuple[int, ...]) -> ArraySpec:
        shape = tuple(self._size(size, (place, dim)) for dim, size in enumerate(array.shape))
        steps = [stride // array.itemsize for stride in array.strides]
        order = sorted(range(array.ndim), key=lambda dim: -steps[dim])
        dense = dense_strides(array.shape, order)
        if not array.size or all(size == 1 or step == wanted for size, step, wanted in zip(array.shape, steps, dense)):
            return ArraySpec(array.dtype, shape, dense_strides(shape, None if array.flags.c_contiguous else order))
        strides: list[Size] = []
        for dim, step in enumerate(steps):
            is_open = self.history.varies((place, dim, "stride"), step) and step not in (0, 1) and shape[dim] != 1
            strides.append(self._symbol(step, -math.inf) if is_open else step)
        return ArraySpec(array.dtype, shape, tuple(strides))

    def _size(self, size: int, place: Hashable) -> Size:
        """0 and 1 stay as they are, since they change what operators do. Sizes that are equal now share a symbol."""
        if not self.history.varies(place, size) or size < 2:
            return size
        if size not in self._symbols:
            self._symbols[size] = self._symbol(size, 2)
        return self._symbols[size]

    def _symbol(self, example: int, low: float) -> Size:
        found = sizes.symbol(f"n{len(self.examples)}", low)
        self.examples[sizes.as_symbol(found)] = example
        return found


def check_scalars(spec: Spec, declared: types.Type) -> None:
    """A tensor of rank 0 stands for a scalar where an ndarray is declared, and for itself elsewhere."""
    if isinstance(spec, SequenceSpec) and isinstance(declared, types.TupleType):
        for pair in zip(spec.items, declared.items):
            check_scalars(*pair)
        return
    for leaf in leaves([spec]):
        leaf = leaf.item if isinstance(leaf, ArrayListSpec) else leaf
        if isinstance(leaf, ArraySpec) and not leaf.shape and leaf.is_scalar != types.contains_ndarray(declared):
            raise Unsupported(f"an argument is {'a NumPy scalar' if leaf.is_scalar else 'an ndarray of rank 0'}")
