"""Tensors as files describe them: a view of a storage."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence

import numpy as np

from opscript.errors import FormatError
from opscript.formats.archive import Archive, damaged
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType


def view_of(storage: Array, dtype: DType, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """A view whose offset and strides count bytes, and every element of which lies inside the storage."""
    if len(shape) != len(strides) or any(type(number) is not int for number in (offset, *shape, *strides)):
        raise damaged("a tensor's sizes and strides are not lists of as many integers")
    if min(shape, default=0) < 0:
        raise damaged(f"a tensor has the shape {list(shape)}")
    if 0 in shape:
        return np.empty(shape, dtype)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
    first = offset + sum(reach for reach in reaches if reach < 0)
    last = offset + sum(reach for reach in reaches if reach > 0)
    if first < 0 or last + dtype.itemsize > storage.size:
        raise damaged(f"a tensor of shape {list(shape)} does not fit in its storage of {storage.size} bytes")
    return np.ndarray(shape, dtype, storage, offset, strides)


class TorchTensors:
    """Makes the tensors of a file that torch wrote, where offsets and strides count elements."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive

    @functools.cached_property
    def _is_swapped(self) -> bool:
        order = self.archive.text("byteorder").strip() if "byteorder" in self.archive else "little"
        if order not in ("little", "big"):
            raise damaged(f"its byte order is {order[:20]!r}")
        return order != sys.byteorder

    def declare(self, member: str, dtype: DType, count: int) -> None:
        """A pickle has named a storage. In a zip, the member's own size is what counts."""

    def storage(self, member: str, dtype: DType) -> Array:
        return self.archive.storage(member, dtypes.to_real(dtype).itemsize if self._is_swapped else 1)

    def view(self, member: str, dtype: DType, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
        if any(type(number) is not int for number in (offset, *strides)):
            raise damaged("a tensor's offset and strides are not integers")
        storage = self.storage(member, dtype)
        return view_of(storage, dtype, offset * dtype.itemsize, shape, [step * dtype.itemsize for step in strides])


def quantized(container: str) -> FormatError:
    return FormatError(
        f"the model is quantized, which opscript cannot read from {container}",
        help="save it with torch.jit.save, or export it to ONNX",
    )


def sparse() -> FormatError:
    return FormatError(
        "the model holds sparse tensors, and opscript has only dense ones",
        help="in torch, replace each with its .to_dense() and save the model again",
    )
