"""Storing a block of vectors. Strided ones that land side by side are rearranged in registers, and not scattered."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opscript.codegen.native import llvm
from opscript.codegen.native.cpu.vectors import VectorEmitter
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.expressions import Access
from opscript.codegen.native.llvm import Val
from opscript.codegen.native.plan import stride_along
from opscript.types import sizes


class Write(NamedTuple):
    target: Access
    value: Val
    point: Point


def store_all(emitter: VectorEmitter, writes: Sequence[Write]) -> None:
    for run in _runs(writes):
        target, _, point = run[0]
        if len(run) == 1:
            emitter.store(*run[0])
            continue
        assert point.axis is not None and isinstance(point.active, int)
        f, element = emitter.f, llvm.memory_type(target.storage.element)
        rows = [f.splat(f.convert("zext", write.value, element), point.lanes) for write in run]
        if stride_along(target.address, point.axis) == len(run):
            order = [row * point.lanes + lane for lane in range(point.active) for row in range(len(run))]
            pieces = [(point, f.shuffle(_joined(emitter, rows), None, order))]
        else:
            columns = emitter.transpose([*rows, *[Val(rows[0].type, "poison")] * (point.lanes - len(run))])
            pieces = [
                (point.at(point.axis, point.indices[point.axis] + lane), f.shuffle(column, None, range(len(run))))
                for lane, column in enumerate(columns[: point.active])
            ]
        for place, value in pieces:
            f.store(value, emitter.address(target, place), align=target.storage.element.itemsize)


def _runs(writes: Sequence[Write]) -> Iterator[list[Write]]:
    """The writes, with the strided ones grouped where their addresses are consecutive."""
    strided: dict[Any, dict[int, Write]] = {}
    for write in writes:
        (storage, address), _, point = write
        stride = stride_along(address, point.axis) if point.axis else 1
        if stride == 1 or not isinstance(point.active, int):
            yield [write]
            continue
        assert point.axis is not None
        place = sizes.substitute(address, point.indices)
        fixed = sizes.terms(place).get((), 0)
        strided.setdefault((storage, stride, place - fixed, point.indices[point.axis]), {})[fixed] = write
    for group in strided.values():
        for _, pairs in itertools.groupby(enumerate(sorted(group)), lambda pair: pair[1] - pair[0]):
            run = [group[fixed] for _, fixed in pairs]
            lanes = run[0].point.lanes
            yield from (run[at : at + lanes] for at in range(0, len(run), lanes))


def _joined(emitter: VectorEmitter, vectors: list[Val]) -> Val:
    while len(vectors) > 1:
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
        vectors = [emitter.f.shuffle(low, high, range(2 * low.lanes)) for low, high in pairs]
    return vectors[0]
