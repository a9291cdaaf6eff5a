"""Sequences, which are lists that are never written to, and optionals."""

import numpy as np

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import item, items, scalar
from opscript.ops.core.declare import kernel
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import meta, require
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType


def _position(position: Tensor | None, count: int, last: int) -> int:
    index = int(item(position, last))
    require(-count <= index <= last, "position {} is outside a sequence of {}", index, count, error=IndexError)
    return index + count if index < 0 else index


@onnx_op("SequenceEmpty(*, ScalarType? dtype=None) -> Tensor[]")
def empty(_: DType | None) -> Tensor | list[Tensor]:
    return []


@onnx_op("SequenceConstruct(Tensor[] inputs) -> Tensor[]")
def construct(inputs: list[Tensor]) -> list[Tensor]:
    return list(inputs)


@onnx_op("SequenceLength(Tensor[] input_sequence) -> Tensor")
def length(sequence: list[Tensor]) -> Tensor | int:
    return scalar(len(sequence))


@onnx_op("SequenceAt(Tensor[] input_sequence, Tensor position) -> Tensor")
def at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


@onnx_op("SequenceInsert(Tensor[] input_sequence, Tensor tensor, Tensor? position=None) -> Tensor[]")
def insert(sequence: list[Tensor], x: Tensor, position: Tensor | None) -> list[Tensor]:
    index = _position(position, len(sequence), len(sequence))
    return [*sequence[:index], x, *sequence[index:]]


@onnx_op("SequenceErase(Tensor[] input_sequence, Tensor? position=None) -> Tensor[]")
def erase(sequence: list[Tensor], position: Tensor | None) -> list[Tensor]:
    index = _position(position, len(sequence), len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


@onnx_op("SplitToSequence(Tensor input, Tensor? split=None, *, int axis=0, bool keepdims=True) -> Tensor[]")
def split_to_sequence(x: Tensor, lengths: Tensor | None, axis: int, keep: bool) -> list[Tensor]:
    if lengths is None:
        return aten.split(x, 1, axis) if keep else aten.unbind(x, axis)
    return aten.split_with_sizes(x, items(lengths), axis) if lengths.ndim else aten.split(x, item(lengths), axis)


@onnx_op("ConcatFromSequence(Tensor[] input_sequence, *, int axis, bool new_axis=False) -> Tensor")
def concatenate(sequence: list[Tensor], axis: int, new_axis: bool) -> Tensor:
    return (aten.stack if new_axis else aten.cat)(sequence, axis)


@kernel("onnx::OptionalHasElement(Any input=None) -> Tensor", shape=lambda _: meta(dtypes.BOOL, []))
def has_element(held: object) -> Array:
    return np.array(held is not None)


@kernel("onnx::OptionalGetElement(t? input) -> t", shape=None, effects=Effect.ALIASES)
def get_element(held: object) -> object:
    require(held is not None, "the optional is empty")
    return held


@onnx_op("scan_length(Tensor[] sequences) -> int")
def scan_length(sequences: list[Tensor]) -> int:
    """How many steps a Scan takes."""
    lengths = [sequence.shape[0] for sequence in sequences]
    for other in lengths[1:]:
        require(other == lengths[0], "the inputs of Scan differ in length: {}", lengths)
    return lengths[0]


@onnx_op("scan_output(Tensor[] rows, *, int[] shape, ScalarType dtype) -> Tensor")
def scan_output(rows: list[Tensor], shape: list[int], dtype: DType) -> Tensor:
    """What a Loop or a Scan has collected. The shape and dtype of a row matter only if there is none."""
    return aten.stack(rows) if len(rows) else aten.full([0, *shape], 0, dtype=dtype)
