"""Checks and shape rules that several families share. All work on arrays and on staged values alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from opscript.ops.core.operands import Tensor
from opscript.ops.core.staged import Staged, Undecided, meta, proved, require, tensor_type
from opscript.types import BOOL, COMPLEX, FLOAT, INT, TensorType, Type, dtypes
from opscript.types.dtypes import Category, DType

T = TypeVar("T")

NUMBER_TYPES: dict[type, Type] = {bool: BOOL, int: INT, float: FLOAT, complex: COMPLEX}
_NUMBER_CLASSES = {type_: cls for cls, type_ in NUMBER_TYPES.items()}


def same_dtype(shape_of: Callable[..., Iterable[int | None]]) -> Callable[..., TensorType]:
    """The shape rule for a result with the dtype of the first argument, which is known even where the shape is not."""

    def rule(x: Tensor, *rest: object) -> TensorType:
        return partly_known(tensor_type(x).dtype, shape_of, x, *rest)

    return rule


def only_dtype(x: Tensor, *_: object) -> TensorType:
    """The shape rule of a composite that keeps the dtype, for when its body needs a rank that is not known."""
    return meta(tensor_type(x).dtype, None)


def partly_known(dtype: DType | None, shape_of: Callable[..., Iterable[int | None]], *arguments: object) -> TensorType:
    try:
        return meta(dtype, shape_of(*arguments))
    except Undecided:
        return meta(dtype, None)


def known(value: T) -> T:
    """An option, such as a dtype, that a rule cannot do without."""
    if isinstance(value, Staged):
        raise Undecided(f"a value of type {value.type}")
    return value


def number_class(number: object) -> type:
    """Which of bool, int, float and complex a number is."""
    if not isinstance(number, Staged):
        return type(number)
    if number.type not in _NUMBER_CLASSES:
        raise Undecided("a number of unknown kind")
    return _NUMBER_CLASSES[number.type]


def require_same_shape(have: Sequence[int], want: Sequence[int], message: str, **how: Any) -> None:
    """`message` has a place for each of the two shapes."""
    require(len(have) == len(want), message, list(have), list(want), **how)
    for one, other in zip(have, want):
        require(one == other, message, list(have), list(want), **how)


def broadcasts(have: int, want: int) -> bool:
    """Whether one size can stand for another. Native code must know whether it is 1, so that is asked if it can be."""
    if proved(have == want):
        return True
    try:
        return bool(have == 1) or have == want
    except Undecided:
        return (have == want) | (have == 1)


def require_broadcasts(have: Sequence[int], want: Sequence[int]) -> None:
    message = "a tensor of shape {} does not broadcast to {}"
    require(len(have) <= len(want), message, list(have), list(want))
    for one, other in zip(reversed(have), reversed(want)):
        require(broadcasts(one, other), message, list(have), list(want))


def require_sizes(shape: Sequence[int]) -> Sequence[int]:
    for size in shape:
        require(size >= 0, "a size cannot be negative, as in {}", shape)
    return shape


def limits(dtype: DType) -> Any:
    """NumPy's `iinfo` or `finfo`, for bfloat16 too."""
    if dtype.kind in "iu":
        return np.iinfo(dtype)
    if dtype.kind in "fc":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


@functools.cache
def _range_of(dtype: DType, cls: type) -> tuple[float, float] | None:
    """The numbers of a class that convert to a dtype; None for all of them."""
    if cls is bool or dtype == dtypes.BOOL:
        return None
    if dtypes.category(dtype) is Category.INTEGER:
        low, high = limits(dtype).min, limits(dtype).max
        return (-high if low == 0 and cls is int else low), high  # torch lets -1 stand for 255
    high = float(limits(dtype).max)
    return None if high > (2.0**64 if cls is int else 1e300) else (-high, high)


def require_fits(number: Any, dtype: DType) -> None:
    """Refuse a number that would overflow a dtype."""
    cls, message = number_class(number), "{} cannot be converted to {} without overflow"
    if cls is complex:
        if dtype.kind not in "cb":
            require(known(number).imag == 0, message, number, dtype)
    elif (span := _range_of(dtype, cls)) and not (isinstance(number, Staged) and cls is int and dtype == dtypes.INT64):
        fits = (number >= span[0]) & (number <= span[1])
        if fits is not True and cls is float and dtypes.is_inexact(dtype):
            fits = fits | (abs(number) == math.inf) | (number != number)
        require(fits, message, number, dtype)


def fitted(number: object, dtype: DType) -> Any:
    """A number as NumPy must be given it, to store what torch would."""
    require_fits(number, dtype)
    if type(number) is complex and dtype.kind not in "cb":
        return number.real
    return number % 2 ** (8 * dtype.itemsize) if dtype.kind == "u" else number
