"""The pool of threads that share a tiled group's tasks."""

from __future__ import annotations

from opscript.codegen.native.llvm import NULL, Function, Module, Val, i32, i64
from opscript.codegen.native.target import Target

MAX_THREADS = 256

# The pool's fields, each on cache lines of its own. All zeros is a pool with no threads, which is how a fork resets it.
_STATE, _TASK, _SHARED, _COUNT = 0, 8, 16, 24  # state: bit 0 is "open"; bits 1-15 count guests; the rest number the job
_OWNER, _STARTED = 128, 136
_SLEEPERS, _MUTEX, _CONDITION = 256, 384, 512
_CURSORS = 640  # for each thread, the next task of its share
POOL_BYTES = _CURSORS + 128 * MAX_THREADS
_GUEST, _JOB = 2, 1 << 16
_SPINS_BEFORE_SLEEP = 1 << 13
_SPINS_BEFORE_YIELD = 1 << 11


def define_pool(module: Module, target: Target) -> None:
    _Pool(module, target).build()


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
        with self.module.define("opscript.work") as f:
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
        with self.module.define("opscript.worker", "ptr") as f:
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
        with self.module.define("opscript.start") as f:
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
        with self.module.define("opscript.run_tasks") as f:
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
