"""Sharing the indices of some loops among threads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opscript.codegen.native.cuda.frames import KernelFrame
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.llvm import TRUE, Function, Val, i64
from opscript.codegen.native.plan import Loop
from opscript.types import sizes
from opscript.types.sizes import Size


class Pass(NamedTuple):
    """What a thread takes at once. Where it is not active, the points are valid but another thread's."""

    points: list[Point]
    is_active: Val = TRUE


@contextlib.contextmanager
def only_if(f: Function, condition: Val) -> Iterator[None]:
    with contextlib.nullcontext() if condition == TRUE else f.when(condition):
        yield


@contextlib.contextmanager
def stepping(f: Function, start: Val, stop: Val, step: int, unrolls: bool = False) -> Iterator[Val]:
    counter = f.variable(start)
    with f.forever(unrolls) as end:
        f.jump_if(f.compare("sge", index := counter.get(), stop), end, "")
        yield index
        counter.set(f.binary("add nsw nuw", index, step))


def extents_at(loops: Sequence[Loop], point: Point, width: int = 1) -> list[Size]:
    """The last counts in vectors."""
    extents = [sizes.substitute(loop.extent, point.indices) for loop in loops]
    return [*extents[:-1], extents[-1] // width] if loops else []


def points_at(frame: KernelFrame, loops: Sequence[Loop], outer: Point, flat: Val, width: int = 1) -> list[Point]:
    """The points of the vector that has this number, in row-major order."""
    f, emitter, point = frame.f, frame.emitter(), outer
    for loop, extent in reversed(list(zip(loops, extents_at(loops, outer, width)))):
        index = flat
        if loop != loops[0]:
            divisor = emitter.size(sizes.maximum(extent, 1))
            index, flat = f.binary("urem", flat, divisor), f.binary("udiv", flat, divisor)
        point = point.at(loop.index, frame.bind(index))
    if width == 1:
        return [point]
    last = loops[-1].index
    return [point.at(last, point.indices[last] * width + lane) for lane in range(width)]


def spread(
    frame: KernelFrame,
    loops: Sequence[Loop],
    outer: Point,
    lane: Val,
    threads: int,
    width: int = 1,
    unrolled: int = 1,
    in_step: bool = False,
) -> Iterator[Pass]:
    """Emit the passes of one of so many threads, and yield inside each. A few are written out with no branch.

    Threads that are `in_step` all make the last pass, whether or not they have anything to do in it.
    """
    f, count = frame.f, sizes.product(extents_at(loops, outer, width))
    if isinstance(count, int) and count <= unrolled * threads:
        for start in range(0, count, threads):
            flat, is_active = i64(start) if threads == 1 else f.binary("add nsw nuw", lane, start), TRUE
            if start + threads > count:
                flat, is_active = f.intrinsic("umin", flat, i64(count - 1)), f.compare("ult", flat, count)
            yield Pass(points_at(frame, loops, outer, flat, width), is_active)
        return
    stop, is_even = frame.emitter().size(count), isinstance(count, int) and count % threads == 0
    if not (is_even or in_step):
        with stepping(f, lane, stop, threads, unrolls=True) as flat:
            yield Pass(points_at(frame, loops, outer, flat, width))
        return
    with stepping(f, i64(0), stop, threads, unrolls=True) as first:  # LLVM can tell how many passes there are
        flat = f.binary("add nsw nuw", lane, first)
        is_active = TRUE if is_even else f.compare("slt", flat, stop)
        yield Pass(
            points_at(frame, loops, outer, flat if is_even else f.select(is_active, flat, first), width), is_active
        )
