"""Batches of sequences that differ in length."""

from __future__ import annotations

from typing import NamedTuple

import opscript
from opscript.ops.eager.tensor import Tensor


class PackedSequence(NamedTuple):
    """The steps of all the sequences, longest first, with how many of them last to each step."""

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None


def pad_sequence(
    sequences: list[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    return opscript.ops.aten.pad_sequence(sequences, batch_first, padding_value, padding_side)


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | list[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    counts = opscript.tensor(lengths) if isinstance(lengths, list) else lengths.long()
    if enforce_sorted:
        return PackedSequence(*opscript.ops.aten._pack_padded_sequence(input, counts, batch_first))
    counts, order = opscript.sort(counts, descending=True, stable=True)
    input = opscript.index_select(input, 0 if batch_first else 1, order)
    data, batch_sizes = opscript.ops.aten._pack_padded_sequence(input, counts, batch_first)
    return PackedSequence(data, batch_sizes, order, order.argsort())


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    data, batch_sizes, _, order = sequence
    length = len(batch_sizes) if total_length is None else total_length
    if length < len(batch_sizes):
        raise ValueError(f"total_length is {length}, and the longest sequence has {len(batch_sizes)} steps")
    padded, lengths = opscript.ops.aten._pad_packed_sequence(data, batch_sizes, batch_first, padding_value, length)
    if order is None:
        return padded, lengths
    return opscript.index_select(padded, 0 if batch_first else 1, order), lengths[order]


def pack_sequence(sequences: list[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    return pack_padded_sequence(pad_sequence(sequences), [len(each) for each in sequences], False, enforce_sorted)
