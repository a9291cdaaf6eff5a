"""The pool of threads that share a tiled group's tasks."""

from __future__ import annotations

from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.cpu.timing import now
from opscript.codegen.native.llvm import NULL, Function, Module, Val, i32, i64

MAX_THREADS = 256

# The pool's fields, each on cache lines of its own. All zeros is a pool with no threads, which is how a fork resets it.
_STATE, _TASK, _SHARED, _COUNT = 0, 8, 16, 24  # state: bit 0 is "open"; bits 1-15 count guests; the rest number the job
_OWNER, _STARTED, _WORKERS = 128, 136, 144
_SLEEPERS, _MUTEX, _CONDITION = 256, 384, 512
_CURSORS = 640  # for each thread, the next task of its share
OPENMP_PARALLEL = 152  # `GOMP_parallel`, if another library's threads do the work
# After the number of threads, where a fork leaves them: `omp_get_max_threads` and `omp_get_thread_num`, or null.
OPENMP_LIMIT, OPENMP_NUMBER = 8, 16
POOL_BYTES = _CURSORS + 128 * MAX_THREADS
_GUEST, _JOB = 2, 1 << 16
# In nanoseconds, how long a worker may spin for the next job before it sleeps. Waking costs about the shorter time.
_SHORTEST_SPIN, _LONGEST_SPIN = 20_000, 300_000
# A thread claims this part of what is left of a share. Each claim waits for its stores, which may be slow to land.
_CLAIMS = 4
_SPINS_BETWEEN_CLOCKS = 32
_SPINS_BEFORE_YIELD = 1 << 11


def define_pool(module: Module, target: Target) -> None:
    _Pool(module, target).build()


class _Pool:
    """Each thread takes the tasks of its own share, then those that others have left.

    So the caller never waits for a thread to wake: it waits only for tasks that a guest has begun. It wakes one
    worker at most, and each guest wakes two more, so a short job disturbs few threads.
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
            f.call("void", "llvm.aarch64.isb", i32(15))

    def build(self) -> None:
        self._work()
        self._await_job()
        self._worker()
        self._openmp_worker()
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
                cursor = self._cursor(f, share)
                with f.forever() as end:
                    left = f.binary("sub", stop, f.op("i64", f"load atomic i64, {cursor} monotonic, align 8"))
                    f.jump_if(f.compare("sle", left, 0), end, "")
                    count = f.binary("add", f.binary("udiv", left, _CLAIMS), 1)
                    first = f.op("i64", f"atomicrmw add {cursor}, {count} seq_cst")
                    with f.count(first, f.intrinsic("smin", f.binary("add", first, count), stop)) as number:
                        f.call("void", task, shared, number, thread)

    def _job(self, f: Function, state: Val) -> Val:
        return f.binary("and", state, -_JOB)

    def _wake(self, f: Function, count: int) -> None:
        f.call("i32", "pthread_mutex_lock", self.field(f, _MUTEX))
        f.call("i32", "pthread_mutex_unlock", self.field(f, _MUTEX))
        for _ in range(count):
            f.call("i32", "pthread_cond_signal", self.field(f, _CONDITION))

    def _recruit(self, f: Function, thread: Val) -> None:
        """Wake two more workers, unless others have got as far as this one's share, and so are nearly done."""
        with f.when(f.compare("ne", self.read(f, _SLEEPERS), 0)):
            cursor = f.op("i64", f"load atomic i64, {self._cursor(f, thread)} monotonic, align 8")
            with f.when(f.compare("eq", cursor, self._share_start(f, thread))):
                self._wake(f, 2)

    def _await_job(self) -> None:
        """Spin, then sleep, until there is a job after `last`. Returns how long to spin the next time."""
        with self.module.define("opscript.await_job", "i64") as f:
            last, patience, began, arrived = f.parameter("i64"), f.parameter("i64"), now(f), f.label()
            with f.forever() as end:
                with f.count(i64(0), i64(_SPINS_BETWEEN_CLOCKS)):
                    f.jump_if(f.compare("ne", self._job(f, self.read(f, _STATE)), last), arrived, "")
                    self.pause(f)
                f.jump_if(f.compare("sgt", f.binary("sub", now(f), began), patience), end, "")
            mutex, sleepers = self.field(f, _MUTEX), self.field(f, _SLEEPERS)
            f.call("i32", "pthread_mutex_lock", mutex)
            self.change(f, sleepers, "add", 1)
            with f.forever() as end:
                f.jump_if(f.compare("ne", self._job(f, self.read(f, _STATE)), last), end, "")
                f.call("i32", "pthread_cond_wait", self.field(f, _CONDITION), mutex)
            self.change(f, sleepers, "sub", 1)
            f.call("i32", "pthread_mutex_unlock", mutex)
            # Spin for longer if that would have caught this job, and otherwise for less.
            waited = f.binary("sub", now(f), began)
            longer = f.intrinsic("smin", f.binary("shl", waited, 1), i64(_LONGEST_SPIN))
            shorter = f.intrinsic("smax", f.binary("lshr", patience, 1), i64(_SHORTEST_SPIN))
            f.finish(f"ret {f.select(f.compare('slt', waited, _LONGEST_SPIN), longer, shorter)}")
            f.place(arrived)
            f.finish(f"ret {patience}")

    def _worker(self) -> None:
        with self.module.define("opscript.worker", "ptr") as f:
            thread = f.convert("ptrtoint", f.parameter("ptr"), "i64")
            last, patience = f.variable(i64(0)), f.variable(i64(_SHORTEST_SPIN))
            with f.forever():
                patience.set(f.call("i64", "opscript.await_job", last.get(), patience.get()))
                with f.forever() as end:  # until it has been the job's guest, or the job has closed
                    state = self.read(f, _STATE)
                    last.set(self._job(f, state))
                    f.jump_unless(f.convert("trunc", state, "i1"), end, "")
                    joined = f.binary("add", state, _GUEST)
                    swap = f"cmpxchg {self.field(f, _STATE)}, {state}, {joined} seq_cst seq_cst"
                    with f.when(f.op("i1", f"extractvalue {f.op('{i64, i1}', swap)}, 1")):
                        self._recruit(f, thread)
                        f.call("void", "opscript.work", thread)
                        self.change(f, self.field(f, _STATE), "sub", _GUEST)
                        f.jump(end)

    def _openmp_worker(self) -> None:
        """The whole team comes, since one of another size would have to be made anew. Those too many do nothing."""
        with self.module.define("opscript.openmp_worker") as f:
            number = f.call("i32", f.parameter("ptr"))
            thread = f.convert("zext", number, "i64")
            with f.when(f.compare("slt", thread, f.load("i64", self.threads))):
                f.call("void", "opscript.work", thread)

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
                    self.change(f, self.field(f, _WORKERS), "add", 1)

    def _run_tasks(self) -> None:
        with self.module.define("opscript.run_tasks") as f:
            task, shared, count, is_worthwhile = (f.parameter(type_) for type_ in ("ptr", "ptr", "i64", "i64"))
            threads, state = f.load("i64", self.threads), self.field(f, _STATE)
            alone, done = f.label(), f.label()
            f.jump_if(f.compare("eq", is_worthwhile, 0), alone, "")
            f.jump_if(f.compare("slt", f.intrinsic("smin", count, threads), 2), alone, "")
            with f.when(f.compare("ne", limit := f.load("ptr", self.threads, OPENMP_LIMIT), NULL)):
                f.jump_if(f.compare("slt", f.call("i32", limit), 2), alone, "")
            f.jump_if(f.compare("ne", self.change(f, self.field(f, _OWNER), "xchg", 1), 0), alone, "")
            for at, value in ((_TASK, task), (_SHARED, shared), (_COUNT, count)):
                f.store(value, self.pool, at)
            with f.count(i64(0), threads) as share:
                f.store(self._share_start(f, share), self._cursor(f, share))
            with f.when(f.compare("ne", parallel := f.load("ptr", self.pool, OPENMP_PARALLEL), NULL)):
                own_number = f.load("ptr", self.threads, OPENMP_NUMBER)
                f.call("void", parallel, Val("ptr", "@opscript.openmp_worker"), own_number, i32(0), i32(0))
                f.jump(done)
            with f.when(f.compare("eq", f.load("i64", self.pool, _STARTED), 0)):
                f.call("void", "opscript.start")
            self.change(f, state, "add", _JOB + 1)
            with f.when(f.compare("eq", self.read(f, _SLEEPERS), f.load("i64", self.pool, _WORKERS))):
                self._wake(f, 1)
            f.call("void", "opscript.work", i64(0))
            self.change(f, state, "sub", 1)
            spins = f.variable(i64(0))
            with f.forever() as end:
                f.jump_if(f.compare("eq", f.binary("and", self.read(f, _STATE), _JOB - 1), 0), end, "")
                self.pause(f)
                spins.set(f.binary("add", spins.get(), 1))
                with f.when(f.compare("sgt", spins.get(), _SPINS_BEFORE_YIELD)):
                    f.call("i32", "sched_yield")
            f.place(done)
            f.do(f"store atomic i64 0, {self.field(f, _OWNER)} release, align 8")
            f.finish("ret void")
            f.place(alone)
            with f.count(i64(0), count) as number:
                f.call("void", task, shared, number, i64(0))
