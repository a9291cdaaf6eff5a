"""The arena: blocks of memory for temporaries, which calls reuse."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from opscript.codegen.native.llvm import NULL, Function, Module, Val, i64

ARENA_BLOCKS = 512
_KEPT_BYTES = 256 << 20  # an arena that has grown past this is freed, not kept for the next call

# An arena is (next spare arena, total bytes), then a (pointer, capacity) for each block.
_ARENA_BYTES = 16 * (ARENA_BLOCKS + 1)


def block_offset(block: int) -> int:
    return 16 * (block + 1)


@contextlib.contextmanager
def _spare_arenas(f: Function, has_lock: bool) -> Iterator[Val]:
    """The head of their list, for one thread at a time."""
    spare = Val("ptr", "@opscript.spare")
    lock = f.offset(spare, 8)
    if not has_lock:
        with f.forever() as end:
            f.jump_if(f.compare("eq", f.op("i64", f"atomicrmw xchg {lock}, i64 1 acquire"), 0), end, "")
            f.call("i32", "sched_yield")
    yield spare
    if not has_lock:
        f.do(f"store atomic i64 0, {lock} release, align 8")


def define_arena(module: Module, has_lock: bool) -> None:
    """If the host `has_lock`, as CPython has the GIL, one thread at a time takes or returns an arena."""
    module.declarations["opscript.spare"] = "@opscript.spare = internal global {ptr, i64} zeroinitializer"
    with module.define("opscript.take_arena", "ptr") as f:
        with _spare_arenas(f, has_lock) as spare, f.when(f.compare("ne", arena := f.load("ptr", spare), NULL)):
            f.store(f.load("ptr", arena), spare)
        with f.when(f.compare("eq", arena, NULL)):
            f.finish(f"ret {f.call('ptr', 'calloc', i64(1), i64(_ARENA_BYTES))}")
        f.finish(f"ret {arena}")

    with module.define("opscript.return_arena") as f:
        arena = f.parameter("ptr")
        with f.when(f.compare("eq", arena, NULL)):
            f.finish("ret void")
        with f.when(f.compare("ule", f.load("i64", arena, 8), _KEPT_BYTES)):
            with _spare_arenas(f, has_lock) as spare:
                f.store(f.load("ptr", spare), arena)
                f.store(arena, spare)
            f.finish("ret void")
        with f.count(i64(1), i64(ARENA_BLOCKS + 1)) as block:
            f.call("void", "free", f.load("ptr", f.offset(arena, block, "{ptr, i64}")))
        f.call("void", "free", arena)

    with module.define("opscript.grow", "i64") as f:
        arena, block, size, keeps = f.parameter("ptr"), f.parameter("ptr"), f.parameter("i64"), f.parameter("i64")
        old, capacity, is_kept = f.load("ptr", block), f.load("i64", block, 8), f.compare("ne", keeps, 0)
        size = f.intrinsic("umax", size, f.select(is_kept, f.binary("shl", capacity, 1), i64(256)))
        place = f.slot("ptr")
        with f.when(f.compare("ne", f.call("i32", "posix_memalign", place, i64(128), size), 0)):
            f.finish("ret i64 0")
        f.copy(f.load("ptr", place), old, f.select(is_kept, capacity, i64(0)))
        f.call("void", "free", old)
        f.store(f.load("ptr", place), block)
        f.store(size, block, 8)
        f.store(f.binary("add", f.load("i64", arena, 8), f.binary("sub", size, capacity)), arena, 8)
        f.finish("ret i64 1")
