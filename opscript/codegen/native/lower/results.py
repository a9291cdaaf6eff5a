"""Lowered values as they leave native code, by a return or at a failure."""

from __future__ import annotations

from collections.abc import Iterator

from opscript.codegen.native.expressions import Expr, Refused, Unsupported
from opscript.codegen.native.lower import layouts, views
from opscript.codegen.native.lower.lists import BorrowedItems, Items, Range
from opscript.codegen.native.lower.lowering import AsScalars, Lowering, Opaque, Packed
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
from opscript.types import TensorType


def storages(result: object) -> Iterator[Storage]:
    if isinstance(result, AsScalars):
        yield from storages(result.value)
    elif isinstance(result, Packed):
        yield from (storage for item in result.items for storage in storages(item))
    elif isinstance(result, View | Items):
        yield result.storage


def returned(r: Lowering, merges: layouts.Merges, value: object, copies: dict[Storage, Storage]) -> Result:
    match value:
        case View():
            return _returned_array(r, merges, value, copies)
        case AsScalars(inner):
            return as_scalars(returned(r, merges, inner, copies))
        case Packed(cls, items):
            return SequenceResult(cls, tuple(returned(r, merges, item, copies) for item in items))
        case Items():
            if value.is_argument or not value.is_flat:
                raise Unsupported("it returns a list that the caller has, or lists within a list")
            shape = value.item_shape if isinstance(value.item_type, TensorType) else None
            return ListResult(value.storage, as_size(value.length), shape)
        case Expr():
            return value
    return ObjectResult(value.value if isinstance(value, Opaque) else value)


def _returned_array(r: Lowering, merges: layouts.Merges, x: View, copies: dict[Storage, Storage]) -> ArrayResult:
    storage = x.storage
    if storage.home is Home.FROZEN:
        x = r.copy(x, r.order_like(x.shape, x))
        storage = x.storage
    if storage.home is Home.MERGED:
        if storage not in copies:
            copies[storage] = r.copy(views.whole(storage), merges.order(storage)).storage
        storage = copies[storage]
    if storage.home is Home.TEMPORARY:
        storage.home = Home.RESULT
    is_new_view = storage.is_external and x.locate is not tuple
    return ArrayResult(storage, x.shape, x.strides, x.address([0] * len(x.shape)), is_new_view)


def captured(value: object, failure: Failure) -> Result:
    """For an interpreter to go on with. It is left where it is."""
    match value:
        case View() if failure.is_bad_index and value.dtype.kind == "f" and value.storage.home is Home.TEMPORARY:
            return BlankResult(value.dtype, value.shape)
        case View():
            start, has_gaps = (
                value.address([0] * len(value.shape)),
                value.locate is tuple and value.shape != value.storage.shape,
            )
            return ArrayResult(
                value.storage,
                value.shape,
                value.strides,
                start,
                has_gaps=has_gaps and value.storage.home is Home.MERGED,
            )
        case Packed(cls, items):
            return SequenceResult(cls, tuple(captured(item, failure) for item in items))
        case AsScalars(inner):
            return as_scalars(captured(inner, failure))
        case Range():
            return RangeResult(*value)
        case Items() if failure.is_bad_index:
            return BlankResult(None, (as_size(value.length),))
        case BorrowedItems():
            return ArrayResult(value.storage, (), (), 0)
        case Items() if value.is_flat:
            shape = value.item_shape if isinstance(value.item_type, TensorType) else None
            return ListResult(value.storage, as_size(value.length), shape)
        case Items():
            raise Refused(failure.place.node, f"a list of lists is in use where {failure.reason}")
        case Expr():
            return value
    return ObjectResult(value.value if isinstance(value, Opaque) else value)
