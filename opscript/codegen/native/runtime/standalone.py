"""What a library holds in place of the Python process: threads, arenas, calls and the C library's mathematics."""

from __future__ import annotations

import re
from collections.abc import Iterable

from opscript.codegen.native.cpu.arena import define_arena
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.cpu.threads import MAX_THREADS, POOL_BYTES, define_pool
from opscript.codegen.native.emit import dlpack
from opscript.codegen.native.llvm import FALSE, NULL, Function, Module, Val, i32, i64

_MASK_WORDS = 16  # of a `cpu_set_t`


def support(target: Target, users: Iterable[Module]) -> Module:
    """Its definitions are weak, so that several static archives can be linked into one program."""
    module = Module()
    module.declarations["opscript.pool"] = (
        f"@opscript.pool = weak global [{POOL_BYTES} x i8] zeroinitializer, align 128"
    )
    module.declarations["opscript.threads"] = "@opscript.threads = weak global [4 x i64] zeroinitializer"
    define_arena(module, has_lock=False)
    define_pool(module, target)
    _define_start(module)
    _define_calls(module)
    for user in users:
        _define_aliases(module, user)
    for name, line in module.declarations.items():
        module.declarations[name] = re.sub("^define (?!internal)", "define weak ", line)
    return module


def _define_calls(module: Module) -> None:
    with module.define("opscript_call_new", "ptr") as f:
        with f.when(f.compare("ne", call := f.call("ptr", "malloc", i64(dlpack.CALL_BYTES)), NULL)):
            dlpack.start_call(f, call)
        f.finish(f"ret {call}")
    with module.define("opscript_call_free") as f, f.when(f.compare("ne", call := f.parameter("ptr"), NULL)):
        dlpack.free_allocations(f, call)
        f.call("void", "free", call)


def _define_aliases(module: Module, user: Module) -> None:
    """`opscript.sin` is the C library's `sin`, under a name that LLVM does not know."""
    for line in user.declarations.values():
        found = re.fullmatch(r"declare (float|double) @(opscript\.(\w+))\((.*)\)", line)
        if found and found[2] not in module.declarations:
            with module.define(found[2], found[1]) as f:
                result = f.call(found[1], found[3], *map(f.parameter, found[4].split(", ")))
                f.finish(f"ret {result}")


def _define_start(module: Module) -> None:
    with module.define("opscript.after_fork") as f:  # the child has none of the parent's threads, and holds no lock
        f.call("void", "llvm.memset.p0.i64", module.external("opscript.pool"), Val("i8", "0"), i64(POOL_BYTES), FALSE)
        f.store(i64(0), Val("ptr", "@opscript.spare"), 8)
    with module.define("opscript_start") as f:
        wanted = f.variable(f.intrinsic("smin", _cores(f), _quota(f)))
        setting = f.call("ptr", "getenv", module.string("OPSCRIPT_NUM_THREADS"))
        with f.when(f.compare("ne", setting, NULL)):
            number = f.call("i64", "atoll", setting)
            wanted.set(f.select(f.compare("sgt", number, 0), number, wanted.get()))
        count = f.intrinsic("smax", f.intrinsic("smin", wanted.get(), i64(MAX_THREADS)), i64(1))
        f.op("i64", f"cmpxchg ptr @opscript.threads, i64 0, {count} seq_cst seq_cst")  # another archive may be first
        f.call("i32", "pthread_atfork", NULL, NULL, Val("ptr", "@opscript.after_fork"))


def _cores(f: Function) -> Val:
    mask, total = f.slot(f"[{_MASK_WORDS} x i64]", "zeroinitializer"), i64(0)
    f.call("i32", "sched_getaffinity", i32(0), i64(8 * _MASK_WORDS), mask)
    for word in range(_MASK_WORDS):
        total = f.binary("add", total, f.intrinsic("ctpop", f.load("i64", mask, 8 * word)))
    return total


def _quota(f: Function) -> Val:
    """The cores' worth of time that a container grants, in version 2 of control groups."""
    string, found = f.module.string, f.variable(i64(MAX_THREADS))
    with f.when(f.compare("ne", file := f.call("ptr", "fopen", string("/sys/fs/cgroup/cpu.max"), string("re")), NULL)):
        slots = f.slot("i64"), f.slot("i64")
        with f.when(f.compare("eq", f.call_variadic("fscanf", [file, string("%lld %lld")], slots), 2)):
            time, period = (f.load("i64", slot) for slot in slots)
            found.set(f.binary("udiv", f.binary("add", time, f.binary("sub", period, 1)), period))
        f.call("i32", "fclose", file)
    return found.get()
