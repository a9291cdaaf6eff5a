"""The library that all native functions share."""

from __future__ import annotations

from opscript.codegen.native.llvm import NULL, Module, Val
from opscript.codegen.native.runtime.allocator import define_handler
from opscript.codegen.native.runtime.arena import define_arena
from opscript.codegen.native.runtime.threads import define_pool
from opscript.codegen.native.target import Target


def build(target: Target) -> Module:
    module = Module()
    define_arena(module)
    _journal(module)
    define_handler(module)
    define_pool(module, target)
    return module


def _journal(module: Module) -> None:
    """A list of (previous, place, size, bytes), newest first."""
    with module.define("opscript.record", "i64") as f:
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

    with module.define("opscript.close_journal") as f:
        cursor, undoes = f.variable(f.parameter("ptr")), f.compare("ne", f.parameter("i64"), 0)
        with f.forever() as end:
            f.jump_if(f.compare("eq", entry := cursor.get(), NULL), end, "")
            with f.when(undoes):
                f.copy(f.load("ptr", entry, 8), f.offset(entry, 24), f.load("i64", entry, 16))
            cursor.set(f.load("ptr", entry))
            f.call("void", "free", entry)
