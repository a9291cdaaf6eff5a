"""What native functions share: the arena of temporaries, the journal of writes, and the thread pool."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from opscript.codegen.native.llvm import NULL, Function, Module, Val, i32, i64
from opscript.codegen.native.runtime.allocator import define_handler
from opscript.codegen.native.schedule.memory import ARENA_BLOCKS
from opscript.codegen.native.target import Target

MAX_THREADS = 256
_KEPT_BYTES = 256 << 20  # an arena that has grown past this is freed, not kept for the next call

# An arena is (next spare arena, total bytes), then a (pointer, capacity) for each block.
_ARENA_BYTES = 16 * (ARENA_BLOCKS + 1)

# The pool's fields, each on cache lines of its own. All zeros is a pool with no threads, which is how a fork resets it.
_STATE, _TASK, _SHARED, _COUNT = 0, 8, 16, 24  # state: bit 0 is "open"; bits 1-15 count guests; the rest number the job
_OWNER, _STARTED = 128, 136
_SLEEPERS, _MUTEX, _CONDITION = 256, 384, 512
_CURSORS = 640  # for each thread, the next task of its share
POOL_BYTES = _CURSORS + 128 * MAX_THREADS
_GUEST, _JOB = 2, 1 << 16
_SPINS_BEFORE_SLEEP = 1 << 13
_SPINS_BEFORE_YIELD = 1 << 11


def block_offset(block: int) -> int:
    return 16 * (block + 1)


def build(target: Target) -> Module:
    module = Module()
    module.declarations["opscript.spare"] = "@opscript.spare = internal global ptr null"
    _arena(module)
    _journal(module)
    define_handler(module)
    _Pool(module, target).build()
    return module


@contextlib.contextmanager
def _function(module: Module, name: str, result: str = "void") -> Iterator[Function]:
    f = Function(module, result)
    yield f
    f.do("ret void" if result == "void" else "unreachable")
    module.add(f, f"opscript.{name}")


def _arena(module: Module) -> None:
    spare = Val("ptr", "@opscript.spare")  # guarded by the GIL
    with _function(module, "take_arena", "ptr") as f:
        arena = f.load("ptr", spare)
        with f.when(f.compare("eq", arena, NULL)):
            f.finish(f"ret {f.call('ptr', 'calloc', i64(1), i64(_ARENA_BYTES))}")
        f.store(f.load("ptr", arena), spare)
        f.finish(f"ret {arena}")

    with _function(module, "return_arena") as f:
        arena = f.parameter("ptr")
        with f.when(f.compare("eq", arena, NULL)):
            f.finish("ret void")
        with f.when(f.compare("ule", f.load("i64", arena, 8), _KEPT_BYTES)):
            f.store(f.load("ptr", spare), arena)
            f.store(arena, spare)
            f.finish("ret void")
        with f.count(i64(1), i64(ARENA_BLOCKS + 1)) as block:
            f.call("void", "free", f.load("ptr", f.offset(arena, block, "{ptr, i64}")))
        f.call("void", "free", arena)

    with _function(module, "grow", "i64") as f:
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


def _journal(module: Module) -> None:
    """A list of (previous, place, size, bytes), newest first."""
    with _function(module, "record", "i64") as f:
        head, saved, low, high, whole_low, whole_high = (f.parameter("ptr") for _ in range(6))

        def distance(start: Val, end: Val) -> Val:
            return f.binary("sub", f.convert("ptrtoint", end, "i64"), f.convert("ptrtoint", start, "i64"))

        # Once the parts add up to the whole array, save that instead, and nothing after it.
        part, whole, before = distance(low, high), distance(whole_low, whole_high), f.load("i64", saved)
        with f.when(f.compare("sge", before, whole)):
            f.finish("ret i64 1")
        f.store(after := f.binary("add", before, f.binary("add", part, 64)), saved)
        is_outside = f.binary("or", f.compare("ult", low, whole_low), f.compare("ugt", high, whole_high))
        takes_all = f.binary("or", f.compare("sge", after, whole), is_outside)
        place, size = f.select(takes_all, whole_low, low), f.select(takes_all, whole, part)
        entry = f.call("ptr", "malloc", f.binary("add", size, 24))
        with f.when(f.compare("eq", entry, NULL)):
            f.finish("ret i64 0")
        for at, value in enumerate((f.load("ptr", head), place, size)):
            f.store(value, entry, 8 * at)
        f.copy(f.offset(entry, 24), place, size)
        f.store(entry, head)
        f.finish("ret i64 1")

    with _function(module, "close_journal") as f:
        cursor, undoes = f.variable(f.parameter("ptr")), f.compare("ne", f.parameter("i64"), 0)
        with f.forever() as end:
            f.jump_if(f.compare("eq", entry := cursor.get(), NULL), end, "")
            with f.when(undoes):
                f.copy(f.load("ptr", entry, 8), f.offset(entry, 24), f.load("i64", entry, 16))
            cursor.set(f.load("ptr", entry))
            f.call("void", "free", entry)


class _Pool:
    """Each thread takes the tasks of its own share, then those that others have left.

    So the caller never waits for a thread to wake: it waits only for tasks that a guest has begun.
    """

    def __init__(self, module: Module, target: Target) -> None:
        self.module, self.target = module, target
        self.pool, self.threads = module.external("opscript.pool"), module.external("opscript.threads")

    def field(self, f: Function, at: int) -> Val:
        return f.offset(self.pool, at)

    def read(self, f: Function, at: int) -> Val:
        return f.op("i64", f"load atomic i64, {self.field(f, at)} seq_cst, align 8")

    def change(self, f: Function, place: Val, how: str, amount: int) -> Val:
        return f.op("i64", f"atomicrmw {how} {place}, i64 {amount} seq_cst")

    def pause(self, f: Function) -> None:
        if self.target.has("sse2"):
            f.call("void", "llvm.x86.sse2.pause")
        elif self.target.has("neon"):
            f.do('call void asm sideeffect "isb", ""()')

    def build(self) -> None:
        self._work()
        self._worker()
        self._start()
        self._run_tasks()

    def _share_start(self, f: Function, share: Val) -> Val:
        return f.binary("udiv", f.binary("mul", share, f.load("i64", self.pool, _COUNT)), f.load("i64", self.threads))

    def _cursor(self, f: Function, share: Val) -> Val:
        return f.offset(self.field(f, _CURSORS), f.binary("mul", share, 128))

    def _work(self) -> None:
        with _function(self.module, "work") as f:
            thread, threads = f.parameter("i64"), f.load("i64", self.threads)
            task, shared = f.load("ptr", self.pool, _TASK), f.load("ptr", self.pool, _SHARED)
            with f.count(i64(0), threads) as turn:
                share = f.binary("urem", f.binary("add", thread, turn), threads)
                stop = self._share_start(f, f.binary("add", share, 1))
                with f.forever() as end:
                    number = self.change(f, self._cursor(f, share), "add", 1)
                    f.jump_if(f.compare("sge", number, stop), end, "")
                    f.call("void", task, shared, number, thread)

    def _worker(self) -> None:
        with _function(self.module, "worker", "ptr") as f:
            thread, last, spins = (
                f.convert("ptrtoint", f.parameter("ptr"), "i64"),
                f.variable(i64(0)),
                f.variable(i64(0)),
            )
            mutex, condition, sleepers = (self.field(f, at) for at in (_MUTEX, _CONDITION, _SLEEPERS))
            with f.forever():
                state = self.read(f, _STATE)
                job = f.binary("and", state, -_JOB)
                with f.when(f.compare("ne", job, last.get())):
                    spins.set(i64(0))
                    with f.when(f.convert("trunc", state, "i1")):
                        joined = f.binary("add", state, _GUEST)
                        swap = f"cmpxchg {self.field(f, _STATE)}, {state}, {joined} seq_cst seq_cst"
                        with f.when(f.op("i1", f"extractvalue {f.op('{i64, i1}', swap)}, 1")):
                            f.call("void", "opscript.work", thread)
                            self.change(f, self.field(f, _STATE), "sub", _GUEST)
                            last.set(job)
                    with f.when(f.compare("eq", f.binary("and", state, 1), 0)):
                        last.set(job)
                self.pause(f)
                spins.set(f.binary("add", spins.get(), 1))
                with f.when(f.compare("sgt", spins.get(), _SPINS_BEFORE_SLEEP)):
                    f.call("i32", "pthread_mutex_lock", mutex)
                    self.change(f, sleepers, "add", 1)
                    with f.when(f.compare("eq", f.binary("and", self.read(f, _STATE), -_JOB), last.get())):
                        f.call("i32", "pthread_cond_wait", condition, mutex)
                    self.change(f, sleepers, "sub", 1)
                    f.call("i32", "pthread_mutex_unlock", mutex)

    def _start(self) -> None:
        with _function(self.module, "start") as f:
            f.store(i64(1), self.pool, _STARTED)
            f.call("i32", "pthread_mutex_init", self.field(f, _MUTEX), NULL)
            f.call("i32", "pthread_cond_init", self.field(f, _CONDITION), NULL)
            handle = f.slot("ptr")
            with f.count(i64(1), f.load("i64", self.threads)) as thread:
                # If a thread cannot be had, the others take its share.
                worker, number = Val("ptr", "@opscript.worker"), f.convert("inttoptr", thread, "ptr")
                with f.when(f.compare("eq", f.call("i32", "pthread_create", handle, NULL, worker, number), i32(0))):
                    f.call("i32", "pthread_detach", f.load("ptr", handle))

    def _run_tasks(self) -> None:
        with _function(self.module, "run_tasks") as f:
            task, shared, count, is_worthwhile = (f.parameter(type_) for type_ in ("ptr", "ptr", "i64", "i64"))
            threads, alone, state = f.load("i64", self.threads), f.label(), self.field(f, _STATE)
            f.jump_if(f.compare("eq", is_worthwhile, 0), alone, "")
            f.jump_if(f.compare("slt", f.intrinsic("smin", count, threads), 2), alone, "")
            f.jump_if(f.compare("ne", self.change(f, self.field(f, _OWNER), "xchg", 1), 0), alone, "")
            with f.when(f.compare("eq", f.load("i64", self.pool, _STARTED), 0)):
                f.call("void", "opscript.start")
            for at, value in ((_TASK, task), (_SHARED, shared), (_COUNT, count)):
                f.store(value, self.pool, at)
            with f.count(i64(0), threads) as share:
                f.store(self._share_start(f, share), self._cursor(f, share))
            self.change(f, state, "add", _JOB + 1)
            with f.when(f.compare("ne", self.read(f, _SLEEPERS), 0)):
                f.call("i32", "pthread_mutex_lock", self.field(f, _MUTEX))
                f.call("i32", "pthread_mutex_unlock", self.field(f, _MUTEX))
                f.call("i32", "pthread_cond_broadcast", self.field(f, _CONDITION))
            f.call("void", "opscript.work", i64(0))
            self.change(f, state, "sub", 1)
            spins = f.variable(i64(0))
            with f.forever() as end:
                f.jump_if(f.compare("eq", f.binary("and", self.read(f, _STATE), _JOB - 1), 0), end, "")
                self.pause(f)
                spins.set(f.binary("add", spins.get(), 1))
                with f.when(f.compare("sgt", spins.get(), _SPINS_BEFORE_YIELD)):
                    f.call("i32", "sched_yield")
            f.do(f"store atomic i64 0, {self.field(f, _OWNER)} release, align 8")
            f.finish("ret void")
            f.place(alone)
            with f.count(i64(0), count) as number:
                f.call("void", task, shared, number, i64(0))
