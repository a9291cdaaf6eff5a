"""The library that all native functions share."""

from __future__ import annotations

from opscript.codegen.native.cpu.arena import define_arena
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.cpu.threads import define_pool
from opscript.codegen.native.hosts.cpython.allocator import define_handler
from opscript.codegen.native.llvm import Module


def build(target: Target) -> Module:
    module = Module()
    define_arena(module, has_lock=True)
    define_handler(module)
    define_pool(module, target)
    return module
