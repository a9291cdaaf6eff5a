"""The work that depends only on frozen weights, such as packing them, as code that runs before the first call."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from opscript.codegen.native.cpu.blocking import BlockedNest
from opscript.codegen.native.cpu.reuse import kernel_for
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.llvm import Effort, Module
from opscript.codegen.native.plan import Storage
from opscript.types import sizes


class Step(NamedTuple):
    function: str  # it takes the address of each storage
    text: str  # of its kernel
    storages: list[Storage]
    written: set[Storage]


def emit_steps(members: Sequence[BlockedNest], machine: Target) -> tuple[Module, list[Step]]:
    module, steps, work = Module(), list[Step](), collections.Counter[str]()
    for member in members:
        kernel = kernel_for(module, member, machine)
        storages, name = [each for each in kernel.parameters if isinstance(each, Storage)], kernel.name
        module.export(name)
        work[name] += sizes.evaluate(sum(storage.count for storage in member.nest.writes()), {})
        text = module.declarations[kernel.name].partition("(")[2]
        steps.append(Step(name, text, storages, member.nest.writes()))
    # What runs once is worth no more effort, whatever its kernel asks for.
    module.effort, few = Effort.NONE, machine.tuning.unoptimised_elements
    module.efforts = {name: Effort.NONE if elements < few else Effort.LIGHT for name, elements in work.items()}
    return module, steps
