"""The work that depends only on frozen weights, such as packing them, as code that runs before the first call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opscript.codegen.native.cpu.blocking import BlockedNest
from opscript.codegen.native.cpu.reuse import kernel_for
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.llvm import Module
from opscript.codegen.native.plan import Storage


class Step(NamedTuple):
    function: str  # it takes an array with the address of each storage
    text: str  # of its kernel
    storages: list[Storage]
    written: set[Storage]


def emit_steps(members: Sequence[BlockedNest], machine: Target) -> tuple[Module, list[Step]]:
    module, steps = Module(), list[Step]()
    for member in members:
        kernel = kernel_for(module, member, machine)
        storages, name = [each for each in kernel.parameters if isinstance(each, Storage)], f"run_{kernel.name}"
        if name not in module.declarations:
            with module.define(name) as f:
                table = f.parameter("ptr")
                f.call("i1", kernel.name, *(f.load("ptr", table, 8 * at) for at in range(len(storages))))
        text = module.declarations[kernel.name].partition("(")[2]
        steps.append(Step(name, text, storages, member.nest.writes()))
    return module, steps
