"""The items of constant and of small tensors, so that sizes which travel in tensors stay known."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from opscript.ir import Value
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known, fold, formula, is_constant, is_frozen
from opscript.ops.core.operator import Operator
from opscript.ops.core.staged import Staged, StagedTensor, Undecided, proved
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType

_SMALL = 64

# These only move items about, so they can run on the items' numbers in a table.
_MOVES = {
    *("aten::permute", "aten::expand", "aten::select", "aten::slice", "aten::unsqueeze", "aten::squeeze"),
    *("aten::view", "aten::reshape", "aten::alias", "aten::clone", "aten::contiguous", "aten::flip"),
    *("aten::cat", "aten::stack", "aten::index_select", "aten::_to_copy"),
}
_FORMULAS: dict[str, Callable[..., Known]] = {
    "aten::add": lambda x, y, alpha: x + y * alpha,
    "aten::sub": lambda x, y, alpha: x - y * alpha,
    "aten::mul": lambda x, y: x * y,
    "aten::neg": lambda x: -x,
    "aten::floor_divide": lambda x, y: x // y,
    "aten::remainder": lambda x, y: x % y,
    "aten::div": lambda x, y, mode: x // y if mode == "floor" or (x >= 0 and y > 0) else -(-x // y),
    "aten::where": lambda condition, x, y: x if condition else y,
    "aten::eq": lambda x, y: bool(x == y),
    "aten::ne": lambda x, y: bool(x != y),
    "aten::lt": lambda x, y: bool(x < y),
    "aten::le": lambda x, y: bool(x <= y),
    "aten::gt": lambda x, y: bool(x > y),
    "aten::ge": lambda x, y: bool(x >= y),
}


class Contents:
    def __init__(self, residual: Residual) -> None:
        self.scopes, self.is_native = residual.scopes, residual.mode is Mode.NATIVE
        self._arrays: dict[Value, Array] = {}  # of dtype object where some items are formulas

    def of(self, tensor: StagedTensor) -> Array | None:
        if tensor.value is None:
            return None
        found: Array | None = tensor.value.constant if is_frozen(tensor.value) else self._arrays.get(tensor.value)
        return found

    def remember(self, tensor: Value, contents: Array) -> None:
        self._arrays[tensor] = contents

    def forget(self) -> None:
        """After a write to any tensor, since all of them may overlap."""
        self.scopes.revised += [self.scopes.homes[value] for value in self._arrays]
        self._arrays.clear()

    def compute(self, operator: Operator, arguments: Sequence[Known], result: TensorType) -> Array | None:
        """The items of a pure operator's one result, if those of its arguments are known."""
        leaves = [leaf for each in arguments for leaf in (each if isinstance(each, list) else [each])]
        if result.shape is None or result.dtype is None or not all(map(self._is_known, leaves)):
            return None
        shape = [size for size in result.shape if isinstance(size, int)]
        arrays = [array for array in map(self._plain, leaves) if isinstance(array, np.ndarray)]
        # Only native code keeps what is worked out, so only there is it worth the memory.
        largest = max(_SMALL, sum(array.size for array in arrays) if self.is_native else 0)
        if len(shape) < len(result.shape) or math.prod(shape) > largest:
            return None
        values = [self._plain(argument) for argument in arguments]
        try:
            if not any(map(_has_formulas, values)):
                with np.errstate(all="ignore"):
                    found: Array = fold(operator, values)
                return found
            if result.dtype not in (dtypes.INT64, dtypes.INT32, dtypes.BOOL) or any(a.size > _SMALL for a in arrays):
                return None
            found = self._on_formulas(operator, values, result.dtype, shape)
            return found if any(isinstance(item, Staged) for item in found.flat) else found.astype(result.dtype)
        except (Undecided, ZeroDivisionError, OverflowError):
            return None

    def _is_known(self, leaf: Known) -> bool:
        if isinstance(leaf, StagedTensor):
            return self.of(leaf) is not None
        return formula(leaf) is not None or is_constant(leaf)

    def _plain(self, argument: Known) -> Known:
        if isinstance(argument, list):
            return [self._plain(item) for item in argument]
        return self.of(argument) if isinstance(argument, StagedTensor) else argument

    def _on_formulas(self, operator: Operator, values: Sequence[Known], dtype: DType, shape: list[int]) -> Array:
        if operator.name == "aten::full" and formula(values[1]) is not None:
            return _boxed([values[1]] * math.prod(shape)).reshape(shape)
        if operator.name == "aten::_to_copy" and dtype != dtypes.INT64:
            is_kept = bool if self.is_native else proved  # native code may settle it with a guard
            items = _as_objects(values[0]).flat
            if dtype != dtypes.INT32 or not all(is_kept((n >= -(2**31)) & (n < 2**31)) for n in items):
                raise Undecided("a conversion that may change a formula")
        if operator.name in _MOVES and operator.overload_name != "dtype" and not any(map(_has_formulas, values[1:])):
            return _moved(operator, values)
        if operator.name not in _FORMULAS:
            raise Undecided("an operator that has no formula")
        spread = np.broadcast(*map(_as_objects, values))
        return _boxed([_FORMULAS[operator.name](*items) for items in spread]).reshape(spread.shape)


def _has_formulas(value: Known) -> bool:
    if isinstance(value, list):
        return any(map(_has_formulas, value))
    return isinstance(value, Staged) or (isinstance(value, np.ndarray) and value.dtype == object)


def _moved(operator: Operator, values: Sequence[Known]) -> Array:
    table: list[Known] = []

    def numbered(tensor: Known) -> Array:
        array = _as_objects(tensor)
        table.extend(array.flat)
        return np.arange(len(table) - array.size, len(table)).reshape(array.shape)

    source = [numbered(each) for each in values[0]] if isinstance(values[0], list) else numbered(values[0])
    places = fold(operator, [source, *values[1:]])
    return _boxed([table[place] for place in places.flat]).reshape(places.shape)


def _as_objects(value: Known) -> Array:
    return value.astype(object) if isinstance(value, np.ndarray) else _boxed([value]).reshape(())


def _boxed(items: Sequence[Known]) -> Array:
    return np.fromiter(items, object, len(items))
