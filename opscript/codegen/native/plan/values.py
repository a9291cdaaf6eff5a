"""Values on their way out of native code: results, and what a failure hands over."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.plan.storage import Storage
from opscript.ir import Value
from opscript.types.dtypes import DType
from opscript.types.sizes import Size


class ArrayResult(NamedTuple):
    storage: Storage
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    is_new_view: bool = False  # of the caller's tensor, so another object even if it covers the whole, as from `detach`
    is_scalar: bool = False  # it has rank 0, and is one of NumPy's scalars
    has_gaps: bool = False  # that Python's tensor does not have, so it is handed over as a dense copy

    @property
    def is_whole(self) -> bool:
        steps = zip(self.shape, self.strides, self.storage.strides)
        return self.shape == self.storage.shape and self.offset == 0 and all(n == 1 or a == b for n, a, b in steps)


class BlankResult(NamedTuple):
    """A tensor, or with no dtype a list, whose items do not matter, so that they need not be computed."""

    dtype: DType | None
    shape: tuple[Size, ...]


class ListResult(NamedTuple):
    """A list of numbers, or of new arrays, from the items in a storage."""

    storage: Storage
    length: Size
    item_shape: tuple[Size, ...] | None
    holds_scalars: bool = False  # NumPy's, in place of arrays of rank 0
    joined_along: int | None = None  # if so, `item_shape` is that of all the items joined, with this dimension first


class RangeResult(NamedTuple):
    start: Size
    stop: Size
    step: Size


class SequenceResult(NamedTuple):
    cls: type  # list, or a class of tuples
    items: tuple[Result, ...]
    identity: Value | None = None  # of a list, which is one object wherever it appears


class ObjectResult(NamedTuple):
    value: object


Result: TypeAlias = Expr | ArrayResult | BlankResult | ListResult | RangeResult | SequenceResult | ObjectResult


def leaves(result: Result) -> Iterator[Result]:
    if isinstance(result, SequenceResult):
        for item in result.items:
            yield from leaves(item)
    else:
        yield result


def as_scalars(result: Result) -> Result:
    match result:
        case ArrayResult(shape=()):
            return result._replace(is_scalar=True)
        case ListResult(item_shape=()):
            return result._replace(holds_scalars=True)
        case SequenceResult(_, items):
            return result._replace(items=tuple(map(as_scalars, items)))
    return result


def storages_in(result: Result) -> list[Storage]:
    return [leaf.storage for leaf in leaves(result) if isinstance(leaf, ArrayResult | ListResult)]


def sizes_in(result: Result) -> list[Size]:
    match result:
        case ArrayResult(storage, shape, strides, offset):
            return [*shape, *strides, offset, *storage.shape, *storage.strides]
        case RangeResult():
            return list(result)
        case BlankResult(_, shape):
            return list(shape)
        case ListResult(_, length, item_shape):
            return [length, *(item_shape or ())]
    return []
