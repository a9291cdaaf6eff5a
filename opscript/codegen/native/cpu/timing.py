"""Kernels that time themselves, for a profile."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opscript.codegen.native.llvm import Function, Val, i32
from opscript.errors import Span
from opscript.types import Array
from opscript.types.sizes import Size

if TYPE_CHECKING:
    from opscript.codegen.native.cpu.grouping import Group
    from opscript.codegen.native.emit.frame import Host
    from opscript.codegen.native.plan import Nest


class Timer(NamedTuple):
    kernel: str
    shares: list[tuple[Span | None, float]]  # of its time, by an estimate for each nest
    nanoseconds: Array  # one number, which every launch adds to


# While this is set, what is compiled has timers, and lists them here.
TIMERS: ContextVar[list[Timer] | None] = ContextVar("timers", default=None)


def now(f: Function) -> Val:
    """In nanoseconds."""
    clock = f.slot("{i64, i64}")
    f.call("i32", "clock_gettime", i32(time.CLOCK_MONOTONIC), clock)
    return f.binary("add", f.binary("mul", f.load("i64", clock), 10**9), f.load("i64", clock, 8))


@contextlib.contextmanager
def timed(f: Function, host: Host, group: Group, example: Callable[[Size], int]) -> Iterator[None]:
    if (timers := TIMERS.get()) is None:
        yield
        return
    shares = [(nest.span, weight / sum(group.weights)) for nest, weight in zip(group.nests, group.weights)]
    timers.append(Timer(", ".join(_described(nest, example) for nest in group.nests), shares, np.zeros(1, np.int64)))
    total, start = host.constant(timers[-1].nanoseconds), now(f)
    yield
    f.store(f.binary("add", f.load("i64", total), f.binary("sub", now(f), start)), total)


def _described(nest: Nest, example: Callable[[Size], int]) -> str:
    from opscript.codegen.native.passes.fusion import is_contraction  # cached code needs this module, and no passes

    outer, inner = ("x".join(str(example(loop.extent)) for loop in loops) for loops in (nest.loops, nest.inner))
    kind = "product" if is_contraction(nest) else type(nest).__name__.lower()
    return f"{kind} {outer or 1}" + f" over {inner}" * bool(inner)
