"""What a piece of native code expects of its arguments. Its entry checks exactly this."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from attrs import frozen

from opscript.types.dtypes import DType
from opscript.types.sizes import Size

MAX_SIZE = 2**48  # of a dimension whose size is a symbol, so that most arithmetic on it cannot overflow
CHANGES_A_LIST = "it changes a list that the caller has"  # which no signature allows


@frozen
class ArraySpec:
    """An aligned array in native byte order. A symbol stands for the same number wherever it appears."""

    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]  # in elements; those of sizes 0 and 1 mean nothing
    alignment: int = 1  # of its first element, in bytes, where that is more than its dtype asks
    is_scalar: bool = False  # one of NumPy's scalars comes in place of an array of rank 0


@frozen
class NumberSpec:
    cls: type  # int, float or complex, exactly


@frozen
class ListSpec:
    """A list of any length whose items are all exactly of one class."""

    cls: type


@frozen
class ArrayListSpec:
    """A list of one or more contiguous arrays of one dtype and shape."""

    item: ArraySpec


@frozen
class FixedSpec:
    value: Any


@frozen
class SequenceSpec:
    cls: type
    items: tuple[Spec, ...]


Leaf: TypeAlias = ArraySpec | NumberSpec | ListSpec | ArrayListSpec
Spec: TypeAlias = Leaf | FixedSpec | SequenceSpec


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """The strides of an array with no gaps, whose dimensions run in `order`, outermost first."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def leaves(specs: Sequence[Spec]) -> Iterator[Leaf]:
    for spec in specs:
        if isinstance(spec, SequenceSpec):
            yield from leaves(spec.items)
        elif not isinstance(spec, FixedSpec):
            yield spec
