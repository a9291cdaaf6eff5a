"""NumPy's arguments as staged tensors, ints, axes and dtypes. Whatever is unusual is `Undecided`, and left to NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import numpy as np

from opscript.ops.core.loops import NUMBER_LISTS
from opscript.ops.core.operands import Operand, Scalar, Tensor
from opscript.ops.core.registry import Namespace, aten, find_operator
from opscript.ops.core.rules import known, number_class, require_broadcasts, require_same_shape
from opscript.ops.core.staged import Staged, StagedNumber, Undecided, assume, current, is_tensor, require
from opscript.types import NDARRAY, dtypes, list_of
from opscript.types.containers import leaves
from opscript.types.dtypes import DType

if TYPE_CHECKING:
    from typing_extensions import TypeIs

ArrayLike: TypeAlias = object  # a tensor, a number, or nested lists and tuples of those
Axes: TypeAlias = object  # None, an int, or a sequence of ints

py = Namespace("py")


def is_number(value: object) -> TypeIs[Scalar]:
    return type(value) in dtypes.OF_NUMBER or isinstance(value, StagedNumber)


def is_sequence(value: object) -> TypeIs[Sequence[Any]]:
    return isinstance(value, list | tuple | range)


def only_if(condition: object, otherwise: str) -> None:
    """`otherwise` names what NumPy itself has to see to."""
    if not condition:
        raise Undecided(otherwise)


def as_dtype(spelling: object, default: DType | None = None) -> DType:
    if spelling is None and default is not None:
        return default
    try:
        dtype: DType = np.dtype(cast("Any", known(spelling)))
    except TypeError:
        raise Undecided("a dtype that NumPy does not know") from None
    only_if(dtype.name in dtypes.SPELLINGS and dtype.isnative, f"the dtype {dtype}")
    return dtype


def is_open_list(value: object) -> TypeGuard[Staged]:
    """Whether it is a list of arrays or of numbers whose length shows only at run time."""
    return isinstance(value, Staged) and value.type in (list_of(NDARRAY), *NUMBER_LISTS)


def _stacked(arrays: Staged) -> Tensor:
    assume(py.len(arrays) > 0, "a list that becomes an array is not empty")
    if arrays.type in NUMBER_LISTS:
        return aten.tensor.default(arrays, dtype=dtype_of(py.getitem(arrays, 0)))
    return cast("Tensor", current().call(find_operator("aten::stack"), [arrays, 0]))


def concatenated(arrays: Staged, axis: int) -> Tensor:
    """Of an open list."""
    only_if(arrays.type not in NUMBER_LISTS, "a list of numbers")
    assume(py.len(arrays) > 0, "a list that becomes an array is not empty")
    return cast("Tensor", current().call(find_operator("aten::cat"), [arrays, axis]))


def dtype_of(value: ArrayLike) -> DType:
    """The dtype that `np.asarray` gives it."""
    if is_tensor(value):
        return value.dtype
    if is_number(value):
        only_if(type(value) is not int or -(2**63) <= value < 2**63, "an int of over 64 bits")
        return np.dtype(number_class(value))
    only_if(is_sequence(value), "a value that may be no array")
    items = [0] if isinstance(value, range) else list(leaves(value))
    return np.result_type(*map(dtype_of, items)) if items else dtypes.FLOAT64


def common_dtype(*values: ArrayLike) -> DType:
    """`np.result_type`, in which Python's numbers count only for their kind."""
    return np.result_type(*(number_class(each)() if is_number(each) else dtype_of(each) for each in values))


def converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else aten._to_copy(x, dtype=dtype)


def require_in_range(number: Any, dtype: DType) -> None:
    """NumPy never wraps a Python int."""
    if dtype.kind in "iu" and number_class(number) is int:
        limits, message = np.iinfo(dtype), f"Python integer {{}} out of bounds for {dtype}"
        if not isinstance(number, Staged) or dtype != dtypes.INT64:
            high = min(limits.max, 2**63 - 1) if isinstance(number, Staged) else limits.max
            require((number >= limits.min) & (number <= high), message, number, error=OverflowError)


def weak(number: Operand, dtype: DType) -> Operand:
    """A number that is to become an element. Among floats NumPy takes an int of any size, and torch does not."""
    is_open_int = isinstance(number, Staged) and number_class(number) is int
    return cast(float, py.float(number)) if is_open_int and dtypes.is_inexact(dtype) else number


def from_number(number: Any, dtype: DType) -> Tensor:
    number = weak(number, dtype)
    cls = number_class(number)
    only_if(cls is not complex or dtype.kind == "c", "a complex number where a real one is needed")
    if cls is float and dtype.kind in "iu":
        number, cls = py.int(number), int
    require_in_range(number, dtype)
    own = dtype_of(number)
    if dtype.kind in "iu" or dtype.itemsize >= own.itemsize * (2 if dtype.kind == "c" != own.kind else 1):
        return aten.full([], number, dtype=dtype)
    return converted(aten.full([], number, dtype=own), dtype)  # it may round to infinity, which torch refuses


def as_array(value: ArrayLike, dtype: DType | None = None) -> Tensor:
    """`np.asarray`"""
    if is_open_list(value):
        value = _stacked(value)
    dtype = dtype_of(value) if dtype is None else dtype
    if is_tensor(value):
        return converted(value, dtype)
    if is_number(value):
        return from_number(value, dtype)
    if isinstance(value, range):
        return converted(aten.arange(value.start, value.start + len(value) * value.step, value.step), dtype)
    if not is_sequence(value):
        raise Undecided("a value that may be no array")
    if not value:
        return aten.empty([0], dtype=dtype)
    rows = [as_array(item, dtype) for item in value]
    for row in rows[1:]:
        require_same_shape(row.shape, rows[0].shape, "an array cannot have items of the shapes {} and {}")
    return aten.stack(rows, 0)


def as_arrays(values: Iterable[ArrayLike]) -> list[Tensor]:
    """With the dtype that they have in common. Python's numbers count in full."""
    arrays = [as_array(each) for each in values]
    only_if(arrays, "an empty sequence")
    dtype = np.result_type(*(each.dtype for each in arrays))
    return [converted(each, dtype) for each in arrays]


def is_int(value: object) -> bool:
    if is_tensor(value):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return is_number(value) and number_class(value) is int


def as_int(value: object) -> int:
    only_if(is_int(value), "a value that may be no int")
    return cast("int", aten.item(value) if is_tensor(value) else value)


def as_ints(value: object) -> list[int]:
    """One int or several, as for a shape."""
    return [as_int(each) for each in (value if is_sequence(value) else [value])]


def as_axis(axis: object, rank: int) -> int:
    position = int(as_int(axis))
    only_if(-rank <= position < rank, "an axis that is out of range")
    return position % rank


def as_axes(axes: Axes, rank: int) -> list[int]:
    found = list(range(rank)) if axes is None else [as_axis(each, rank) for each in as_ints(axes)]
    only_if(len(set(found)) == len(found), "an axis that appears twice")
    return found


def flat_or_along(a: ArrayLike, axis: object) -> tuple[Tensor, int]:
    """An array and a dimension of it, for the functions that flatten their argument when `axis` is None."""
    x = as_array(a)
    return (aten.reshape(x, [x.size]), 0) if axis is None else (x, as_axis(axis, x.ndim))


def as_target(target: object) -> Tensor:
    if not is_tensor(target) or not target.ndim:
        raise Undecided("a write to something that may be no array")
    return target


def write_result(out: object, result: object) -> Tensor:
    """Write a ufunc's result, which has to be of the target's kind or a lower one."""
    target, source = as_target(out), as_array(result)
    only_if(np.can_cast(source.dtype, target.dtype, "same_kind"), "a result that cannot be cast")
    require_broadcasts(source.shape, target.shape)
    aten.copy_(target, source)
    return target


def fresh(result: Tensor, *sources: object) -> Tensor:
    """The result, or a copy if no step had anything to do."""
    return aten.clone(result) if any(result is source for source in sources) else result
