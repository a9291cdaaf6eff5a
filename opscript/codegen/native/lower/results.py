"""Lowered values as they leave native code, by a return or at a failure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from opscript.codegen.native.expressions import Expr, Refused, Unsupported
from opscript.codegen.native.lower import layouts, views
from opscript.codegen.native.lower.lists import BorrowedItems, Items, Range
from opscript.codegen.native.lower.lowering import AsScalars, Lowering, Opaque, Packed
from opscript.codegen.native.lower.pieces import Pieces
from opscript.codegen.native.lower.views import View
from opscript.codegen.native.plan import (
    ArrayResult,
    BlankResult,
    Failure,
    Home,
    ListResult,
    ObjectResult,
    RangeResult,
    Result,
    SequenceResult,
    Storage,
    as_size,
)
from opscript.codegen.native.plan.values import as_scalars
from opscript.types import Array, TensorType
from opscript.types.memory import address_of, overlapping_groups


def storages(result: object) -> Iterator[Storage]:
    if isinstance(result, AsScalars):
        yield from storages(result.value)
    elif isinstance(result, Packed):
        yield from (storage for item in result.items for storage in storages(item))
    elif isinstance(result, View | Items):
        yield result.storage


class Returner:
    """For one `return`. Results that share memory in Python do so here, even if they are copies."""

    def __init__(self, r: Lowering, merges: layouts.Merges, values: Sequence[object]) -> None:
        self.r, self._merges = r, merges
        self._copies: dict[Storage, tuple[Storage, int]] = {}  # and where in its copy each begins
        given = [storage for value in values for storage in storages(value)]
        for group in _overlapping([storage for storage in given if storage.home is Home.FROZEN]):
            self._copy_together(group)

    def _copy_together(self, constants: Sequence[Storage]) -> None:
        arrays, dtype = [_array(each) for each in constants], constants[0].dtype
        start, end = min(byte_bounds(each)[0] for each in arrays), max(byte_bounds(each)[1] for each in arrays)
        first = min(arrays, key=byte_bounds)
        lowest = np.flip(first[None], tuple(dim for dim, step in enumerate(first.strides, 1) if step < 0))
        span = as_strided(lowest, [(end - start) // dtype.itemsize], [dtype.itemsize])
        copy = self.r.copy(self.r.constant(span, frozen=True)).storage
        for storage, array in zip(constants, arrays):
            self._copies[storage] = copy, (address_of(array) - start) // dtype.itemsize

    def result(self, value: object) -> Result:
        match value:
            case View():
                return self._array(value)
            case AsScalars(inner):
                return as_scalars(self.result(inner))
            case Packed(cls, items, identity):
                return SequenceResult(cls, tuple(map(self.result, items)), identity)
            case Items():
                if value.is_argument or not value.is_flat:
                    raise Unsupported("it returns a list that the caller has, or lists within a list")
                return _listed(value)
            case Expr():
                return value
        return ObjectResult(value.value if isinstance(value, Opaque) else value)

    def _array(self, x: View) -> ArrayResult:
        r = self.r
        if x.storage.home is Home.FROZEN and x.storage not in self._copies:
            x = r.copy(x, r.order_like(x.shape, x))
        if x.storage.home is Home.MERGED and x.storage not in self._copies:
            self._copies[x.storage] = r.copy(views.whole(x.storage), self._merges.order(x.storage)).storage, 0
        storage, start = self._copies.get(x.storage, (x.storage, 0))
        if storage.home is Home.TEMPORARY:
            storage.home = Home.RESULT
        is_new_view = storage.is_external and x.locate is not tuple
        return ArrayResult(storage, x.shape, x.strides, start + x.address([0] * len(x.shape)), is_new_view)


def _listed(items: Items) -> ListResult:
    shape = items.item_shape if isinstance(items.item_type, TensorType) else None
    return ListResult(items.storage, as_size(items.length), shape)


def _array(constant: Storage) -> Array:
    assert constant.array is not None
    return constant.array


def _overlapping(constants: Sequence[Storage]) -> Iterator[list[Storage]]:
    """The groups of two or more that share memory, as `z` and `z[0]` do once both are folded."""
    for dtype in dict.fromkeys(each.dtype for each in constants):
        alike = [each for each in constants if each.dtype == dtype]
        groups = overlapping_groups([_array(each) for each in alike])
        yield from ([alike[at] for at in group] for group in groups if len(group) > 1)


def captured(value: object, failure: Failure) -> Result:
    """For an interpreter to go on with. It is left where it is."""
    match value:
        case View() if failure.is_bad_index and value.dtype.kind == "f" and value.storage.home is Home.TEMPORARY:
            return BlankResult(value.dtype, value.shape)
        case View(storage, shape):
            has_grown = storage.home is Home.MERGED and value.locate is tuple and shape != storage.shape
            return ArrayResult(storage, shape, value.strides, value.address([0] * len(shape)), has_gaps=has_grown)
        case Packed(cls, items, identity):
            return SequenceResult(cls, tuple(captured(item, failure) for item in items), identity)
        case AsScalars(inner):
            return as_scalars(captured(inner, failure))
        case Range():
            return RangeResult(*value)
        case Items() if failure.is_bad_index:
            return BlankResult(None, (as_size(value.length),))
        case BorrowedItems():
            return ArrayResult(value.storage, (), (), 0)
        case Pieces():
            return _listed(value)._replace(joined_along=value.dim)
        case Items() if value.is_flat:
            return _listed(value)
        case Items():
            raise Refused(failure.place.node, f"a list of lists is in use where {failure.reason}")
        case Expr():
            return value
    return ObjectResult(value.value if isinstance(value, Opaque) else value)
