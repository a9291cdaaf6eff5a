"""ONNX's types and tensors as ours. Every size is checked against the file before anything is allocated."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from opscript.errors import FormatError
from opscript.formats.onnx.protos import TensorProto, TensorShapeProto, TypeProto
from opscript.formats.onnx.wire import FileBytes
from opscript.types import TENSOR, Array, TensorType, Type, dtypes, erase_shapes, list_of, optional, sizes
from opscript.types.dtypes import DType

MAX_RANK = 64  # NumPy's
_DTYPES = {name.upper().replace("_", ""): name for name in dtypes.SPELLINGS} | {"FLOAT": "float32", "DOUBLE": "float64"}
# Where the usual dtypes have their elements, if those are not raw.
_FIELDS = {
    dtypes.FLOAT32: ("float_data", np.float32),
    dtypes.INT64: ("int64_data", np.int64),
    **dict.fromkeys(map(dtypes.named, ("int8", "uint8", "int32")), ("int32_data", np.int32)),
}


def dtype_of(code: int) -> DType:
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise FormatError(f"there is no element type {code}")
    if (name := TensorProto.DataType.Name(code)) not in _DTYPES:
        raise FormatError(f"the element type {name} is not supported")
    return dtypes.named(_DTYPES[name])


def _inline_data(tensor: TensorProto, dtype: DType) -> Array:
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype).copy()
    if dtype in _FIELDS:
        field, held_as = _FIELDS[dtype]
        return np.array(getattr(tensor, field), held_as).astype(dtype)
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def declared_type(declared: TypeProto) -> Type:
    match declared.WhichOneof("value"):
        case "tensor_type":
            tensor = declared.tensor_type
            shape = tuple(map(_declared_size, tensor.shape.dim)) if tensor.HasField("shape") else None
            return TensorType(dtype_of(tensor.elem_type) if tensor.elem_type else None, shape)
        case "sequence_type":
            return list_of(erase_shapes(declared_type(declared.sequence_type.elem_type)))
        case "optional_type":
            return optional(declared_type(declared.optional_type.elem_type))
        case None:
            return TENSOR
        case other:
            raise FormatError(f"values of {other} are not supported")


def _declared_size(size: TensorShapeProto.Dimension) -> sizes.Size | None:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    # Exporters also write formulas, and placeholders that say nothing about which sizes are equal.
    name = size.dim_param
    is_name = isinstance(name, str) and name.isascii() and name.isidentifier()
    return sizes.symbol(name) if is_name and name not in ("None", "unk", *sizes.FUNCTIONS) else None


class Weights:
    """Reads the tensors of one model as read-only arrays."""

    def __init__(self, data: FileBytes, find: Callable[[str], Path]) -> None:
        self._data, self._find = data, find
        self._ranges: dict[tuple[Path | None, int, int], Array] = {}
        self._taken: Counter[Path | None] = Counter()

    def read(self, tensor: TensorProto) -> Array:
        try:
            dtype, shape = dtype_of(tensor.data_type), list(tensor.dims)
            if len(shape) > MAX_RANK or any(size < 0 for size in shape) or tensor.HasField("segment"):
                raise FormatError("its shape is not valid")
            if tensor.data_location == TensorProto.EXTERNAL:
                stored = self._external(tensor, math.prod(shape) * dtype.itemsize)
                array = stored.view(dtype).reshape(shape)
            else:
                array = _inline_data(tensor, dtype).reshape(shape)
        except (FormatError, ValueError, OSError) as error:
            raise FormatError(f"tensor {tensor.name!r} cannot be read: {error}") from None
        if dtype == dtypes.BOOL:
            array = np.asarray(array.view(np.uint8) != 0)  # native code relies on bools being 0 or 1
        array.flags.writeable = False
        return array

    def _external(self, tensor: TensorProto, length: int) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = self._find(entries["location"]) if entries.get("location") else None
        offset, available = int(entries.get("offset", 0)), path.stat().st_size if path else len(self._data)
        if "location" not in entries or int(entries.get("length", length)) != length:
            raise FormatError(f"its shape needs {length} bytes, which is not what its data has")
        if not 0 <= offset <= available - length:
            raise FormatError(f"bytes {offset} to {offset + length} lie outside {path}, which may be truncated")
        key = (path, offset, length)
        if key not in self._ranges:
            self._taken[path] += length
            if self._taken[path] > available:
                raise FormatError("its data overlaps that of other tensors")
            if path is None:
                self._ranges[key] = self._data.block(offset, length)
            else:
                self._ranges[key] = np.fromfile(path, np.uint8, length, offset=offset)
        return self._ranges[key]
