"""The library that all native functions share."""

from __future__ import annotations

from opscript.codegen.native.cpu.arena import define_arena
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.cpu.threads import define_pool
from opscript.codegen.native.hosts.cpython.allocator import define_handler
from opscript.codegen.native.llvm import Effort, Module


def build(target: Target, method: str) -> Module:
    module = Module()
    module.effort = Effort.LIGHT  # the first call waits for it
    define_arena(module, has_lock=True)
    define_handler(module)
    define_pool(module, target)
    _define_method(module, method)
    return module


def _define_method(module: Module, name: str) -> None:
    """What every builtin runs: it calls an entry, and holds on to that code and its context until it returns."""
    with module.define(name, "ptr") as f:
        owner, *call = map(f.parameter, ("ptr", "ptr", "i64", "ptr"))
        context, address = (f.load("ptr", owner, tuple.__basicsize__ + at) for at in (0, 8))
        f.call("void", "Py_IncRef", owner)
        result = f.call("ptr", f.load("ptr", address, bytes.__basicsize__ - 1), context, *call)
        f.call("void", "Py_DecRef", owner)
        f.finish(f"ret {result}")
