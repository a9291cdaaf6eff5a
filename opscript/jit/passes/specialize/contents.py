"""The items of constant and of small tensors, so that sizes which travel in tensors stay known."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.jit.passes.specialize.numbers import NumberStage
from opscript.jit.passes.specialize.values import formula, is_constant
from opscript.ops.core.operator import Operator
from opscript.ops.core.staged import CURRENT, Staged, StagedNumber, StagedTensor, proved
from opscript.types import Array, TensorType, dtypes

SMALL = 64

# These only move items about, so they can run on the items' numbers in a table.
_MOVES = {
    *("aten::permute", "aten::expand", "aten::select", "aten::slice", "aten::unsqueeze", "aten::squeeze"),
    *("aten::view", "aten::reshape", "aten::alias", "aten::clone", "aten::contiguous", "aten::flip"),
    *("aten::cat", "aten::stack", "aten::index_select", "aten::_to_copy"),
}
_FORMULAS: dict[str, Callable[..., Any]] = {
    "aten::add": lambda x, y, alpha: x + y * alpha,
    "aten::sub": lambda x, y, alpha: x - y * alpha,
    "aten::mul": lambda x, y: x * y,
    "aten::neg": lambda x: -x,
    "aten::floor_divide": lambda x, y: x // y,
    "aten::remainder": lambda x, y: x % y,
    "aten::div": lambda x, y, mode: x // y if mode == "floor" or (x >= 0 and y > 0) else -(-x // y),
    "aten::where": lambda condition, x, y: x if condition else y,
    **{
        f"aten::{name}": lambda x, y, name=name: bool(CURRENT.get().scalar(name, x, y))  # type: ignore[union-attr]
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
}


class _Unknown(Exception):
    pass


class ContentStage(NumberStage):
    def contents_of(self, tensor: Any) -> Array | None:
        found = self.contents.get(tensor.value)
        return self.frozen.get(tensor.value) if found is None else found

    def forget_contents(self) -> None:
        """After a write to any tensor, since all of them may overlap."""
        self.revised += [self.home(value) for value in self.contents]
        self.contents.clear()

    def compute_contents(self, operator: Operator, arguments: Sequence[Any], result: TensorType) -> Array | None:
        """The items of a pure operator's one result, if those of its arguments are known."""
        if result.shape is None or result.dtype is None or not all(isinstance(size, int) for size in result.shape):
            return None
        arrays: list[Array] = []
        numbers: list[Staged] = []

        def plain(argument: Any) -> Any:
            if isinstance(argument, list):
                return [plain(item) for item in argument]
            if isinstance(argument, StagedTensor) and (found := self.contents_of(argument)) is not None:
                arrays.append(found)
                return found
            if isinstance(argument, StagedNumber) and argument.size is not None:
                numbers.append(argument)
            elif not is_constant(argument):
                raise _Unknown
            return argument

        try:
            values = [plain(argument) for argument in arguments]
            # Only native code keeps what is worked out, so only there is it worth the memory.
            largest = max(SMALL, self.is_exact * sum(array.size for array in arrays))
            if math.prod(result.shape) > largest:  # type: ignore[arg-type]
                return None
            if not numbers and all(array.dtype != object for array in arrays):
                return self._run(operator, values)
            if result.dtype not in (dtypes.INT64, dtypes.INT32, dtypes.BOOL) or any(a.size > SMALL for a in arrays):
                return None
            found = self._run_on_formulas(operator, values, result)
            return found if any(isinstance(item, Staged) for item in found.flat) else found.astype(result.dtype)
        except Exception:  # whatever goes wrong here goes wrong again at run time, where it is reported
            return None

    def _run(self, operator: Operator, values: Sequence[Any]) -> Array:
        token = CURRENT.set(None)
        try:
            with np.errstate(all="ignore"):
                result: Array = operator.kernel(*values)
        finally:
            CURRENT.reset(token)
        return result

    def _run_on_formulas(self, operator: Operator, values: list[Any], result: TensorType) -> Array:
        if operator.name == "aten::full" and formula(values[1]) is not None:
            return _boxed([values[1]]).reshape(()).repeat(math.prod(values[0])).reshape(values[0])
        if operator.name == "aten::_to_copy" and result.dtype != dtypes.INT64:
            is_kept = bool if self.is_exact else proved  # native code may settle it with a guard
            if result.dtype != dtypes.INT32 or not all(is_kept((n >= -(2**31)) & (n < 2**31)) for n in values[0].flat):
                raise _Unknown
        if operator.name in _MOVES and operator.overload_name != "dtype":
            table: list[Any] = []

            def numbered(array: Array) -> Array:
                table.extend(array.ravel().tolist())
                return np.arange(len(table) - array.size, len(table)).reshape(array.shape)

            moved = [numbered(each) for each in values[0]] if isinstance(values[0], list) else numbered(values[0])
            places = self._run(operator, [moved, *values[1:]])
            return _boxed([table[place] for place in places.flat]).reshape(places.shape)
        operands = [v.astype(object) if isinstance(v, np.ndarray) else _boxed([v]).reshape(()) for v in values]
        spread = np.broadcast(*operands)
        return _boxed([_FORMULAS[operator.name](*items) for items in spread]).reshape(spread.shape)


def _boxed(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))
