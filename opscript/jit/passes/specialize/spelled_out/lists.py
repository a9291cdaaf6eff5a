"""Python's loops over lists of numbers. `T` stands for the type of the items."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

from opscript import types
from opscript.jit.passes.specialize.values import StagedList, is_number, known_type
from opscript.ops.core.operator import Operator
from opscript.ops.core.staged import Staged, StagedTensor
from opscript.types import Type, dtypes

_SLICE = """
def f(items: List[T], start: Optional[int], stop: Optional[int], step: Optional[int]):
    length, stride = len(items), 1 if step is None else step
    low, high = (0, length) if stride > 0 else (-1, length - 1)
    first, last = (low, high) if stride > 0 else (high, low)
    if start is not None:
        first = min(max(start + length if start < 0 else start, low), high)
    if stop is not None:
        last = min(max(stop + length if stop < 0 else stop, low), high)
    return [items[at] for at in range(first, last, stride)]
"""
_ADD = """
def f(first: List[T], second: List[T]):
    joined = [item for item in first]
    joined.extend(second)
    return joined
"""
_EXTEND = """
def f(items: List[T], more: List[T]):
    for at in range(len(more)):
        items.append(more[at])
    return items
"""
_INSERT = """
def f(items: List[T], index: int, item: T):
    place = min(max(index + len(items) if index < 0 else index, 0), len(items))
    items.append(item)
    for at in range(len(items) - 1, place, -1):
        items[at] = items[at - 1]
    items[place] = item
"""
_POP = """
def f(items: List[T], index: int):
    item = items[index]
    for at in range(index + len(items) if index < 0 else index, len(items) - 1):
        items[at] = items[at + 1]
    items.pop()
    return item
"""
_REVERSE = """
def f(items: List[T]):
    for at in range(len(items) // 2):
        items[at], items[-1 - at] = items[-1 - at], items[at]
"""
_CONTAINS = """
def f(items: List[T], wanted: T):
    assert wanted == wanted  # a NaN is found by its identity
    for item in items:
        if item == wanted:
            return True
    return False
"""
_BEST = """
def f(items: List[T]):
    best = items[0]
    for item in items:
        best = {}(best, item)
    return best
"""
_SUM = """
def f(items: List[T], total: T):
    for item in items:
        total += item
    return total
"""
_COMPENSATED_SUM = """
def f(items: List[float], start: float):
    total, lost = start + items[0], 0.0
    assert start == 0
    for at in range(1, len(items)):
        item = items[at]
        rounded = total + item
        lost += total - rounded + item if abs(total) >= abs(item) else item - rounded + total
        total = rounded
    return total + lost if lost != 0 and math.isfinite(lost) else total
"""
_POWER = """
def f(base: int, exponent: int):
    assert exponent >= 0
    result = 1
    while exponent > 0:
        result *= base if exponent & 1 else 1
        exponent >>= 1
        base *= base if exponent else 1
    return result
"""
_TENSOR = """
def f(items: List[T], dtype: torch.dtype):
    assert len(items) > 0
    made = torch.empty([len(items)], dtype=dtype)
    for at in range(len(items)):
        made[at] = items[at]
    return made
"""
_TO_LIST = """
def f(x: Tensor):
    return [T(x[at].item()) for at in range(x.size(0))]
"""
_ON_LISTS = {
    "py::add.list": _ADD,
    "py::iadd.list": _EXTEND,
    "list::extend": _EXTEND,
    "list::insert": _INSERT,
    "list::pop": _POP,
    "list::reverse": _REVERSE,
    "py::contains.list": _CONTAINS,
    "py::min.items": _BEST.format("min"),
    "py::max.items": _BEST.format("max"),
    "py::sum.int": _SUM,
    "py::sum.float": _SUM,
}
_DTYPES: dict[Type, Any] = {types.BOOL: dtypes.BOOL, types.INT: dtypes.INT64, types.FLOAT: dtypes.FLOAT32}
_ITEM_TYPES: dict[str, Type] = {"b": types.BOOL, "i": types.INT, "u": types.INT, "f": types.FLOAT}


def find(operator: Operator, arguments: Sequence[Any]) -> tuple[str, Sequence[Any]] | None:
    name, first = operator.full_name, arguments[0] if arguments else None
    if name == "py::pow.int" and isinstance(arguments[1], Staged) and {*map(known_type, arguments)} == {types.INT}:
        return _typed(_POWER, types.INT), arguments
    if name == "aten::tolist" and isinstance(first, StagedTensor) and len(first.type.shape or ()) == 1:
        kind = _ITEM_TYPES.get(getattr(first.type.dtype, "kind", ""))
        return (_typed(_TO_LIST, kind), arguments) if kind else None
    if not isinstance(first, StagedList) or (item := first.type.arguments[0]) not in _DTYPES:
        return None
    if operator.name in ("aten::tensor", "aten::as_tensor") and first.items is None and arguments[2] in (None, "cpu"):
        dtype = _DTYPES[item] if arguments[1] is None else arguments[1]
        if first.item_type is item and dtype in (_DTYPES[item], dtypes.FLOAT32, dtypes.FLOAT64):
            return _typed(_TENSOR, item), [first, dtype]
    if name == "py::getitem.list_slice" and isinstance(part := arguments[1], slice):
        return _typed(_SLICE, item), [first, part.start, part.stop, part.step]
    if name in _ON_LISTS and all(isinstance(each, StagedList) or is_number(each) for each in arguments):
        is_compensated = name == "py::sum.float" and sys.version_info >= (3, 12)
        return _typed(_COMPENSATED_SUM if is_compensated else _ON_LISTS[name], item), arguments
    return None


def _typed(source: str, item: Type) -> str:
    return re.sub(r"\bT\b", str(item), source)
