"""Takes the weights out of a serialised model, so that protobuf never makes its own copy of them.

Each large tensor is rewritten as external data with no location, which stands for the model's own bytes.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import IO, NamedTuple

from opscript.errors import FormatError
from opscript.formats.onnx.protos import TensorProto
from opscript.types import Array
from opscript.types.memory import new_block

MAX_DEPTH = 100  # protobuf's own limit
_PIECE = 1 << 17
_LARGE = 4096  # bytes; a smaller message is not worth looking into

# message -> field number -> message, along every path to a tensor
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
# Packed floats and doubles are laid out just as raw data is.
_PAYLOADS = (
    TensorProto.RAW_DATA_FIELD_NUMBER,
    TensorProto.FLOAT_DATA_FIELD_NUMBER,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER,
)
_VARINT, _SIZED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}


class FileBytes:
    """A file's bytes, which are read only where they are sliced."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._size = stream, stream.seek(0, io.SEEK_END)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, where: slice) -> bytes:
        self._stream.seek(where.start)
        if len(found := self._stream.read(where.stop - where.start)) < where.stop - where.start:
            raise _damaged(where.start)
        return found

    def block(self, start: int, length: int) -> Array:
        block = new_block(length)
        for at in range(0, length, _PIECE):
            block.data[at : at + _PIECE] = self[start + at : start + min(at + _PIECE, length)]
        return block


class _Field(NamedTuple):
    number: int
    start: int  # of its tag
    content: int
    end: int

    @property
    def is_large(self) -> bool:
        return self.end - self.content >= _LARGE


def without_weights(data: FileBytes) -> bytes:
    return _rewrite(data, 0, len(data), "model", 0)


def _rewrite(data: FileBytes, start: int, end: int, message: str, depth: int) -> bytes:
    if depth > MAX_DEPTH:
        raise FormatError(f"the ONNX model nests messages past the limit of {MAX_DEPTH} levels")
    if message == "tensor":
        return _detach(data, start, end)
    pieces, copied = [], start
    for field in _fields(data, start, end):
        if field.is_large and field.number in _PATHS[message]:
            inner = _rewrite(data, field.content, field.end, _PATHS[message][field.number], depth + 1)
            pieces += [data[copied : field.start], _varint(field.number << 3 | _SIZED), _varint(len(inner)), inner]
            copied = field.end
    return b"".join([*pieces, data[copied:end]])


def _detach(data: FileBytes, start: int, end: int) -> bytes:
    payloads = (field for field in _fields(data, start, end) if field.number in _PAYLOADS)
    payload = next(payloads, None)
    if payload is None or not payload.is_large or next(payloads, None):
        return data[start:end]
    reference = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in (("location", ""), ("offset", payload.content), ("length", payload.end - payload.content)):
        reference.external_data.add(key=key, value=str(value))
    return b"".join([data[start : payload.start], data[payload.end : end], reference.SerializeToString()])


def _fields(data: FileBytes, at: int, end: int) -> Iterator[_Field]:
    while at < end:
        tag, content = _read_varint(data, at, end)
        if tag & 7 == _SIZED:
            length, content = _read_varint(data, content, end)
            stop = content + length
        elif tag & 7 == _VARINT:
            stop = _read_varint(data, content, end)[1]
        elif tag & 7 in _FIXED_WIDTHS:
            stop = content + _FIXED_WIDTHS[tag & 7]
        else:
            raise _damaged(at)
        if stop > end:
            raise _damaged(at)
        yield _Field(tag >> 3, at, content, stop)
        at = stop


def _read_varint(data: FileBytes, start: int, end: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[start : min(end, start + 10)]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, start + count + 1
    raise _damaged(start)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _damaged(offset: int) -> FormatError:
    return FormatError(
        f"the ONNX model is truncated or damaged: the field at byte {offset} is incomplete",
        help="download or export the model again",
    )
