"""Filling a plan's frozen storages, one at a time, so that a mapped weight is in memory only while it is read."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Sequence

from opscript.codegen.native.cpu.ahead import Step, emit_steps
from opscript.codegen.native.cpu.device import Cpu, frozen_array
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.plan import Storage
from opscript.codegen.native.runtime import cache, engine, keys, weights
from opscript.types import sizes


def run_ahead(cpu: Cpu, machine: Target) -> None:
    """Before the plan is emitted. `machine` is this one, whichever the plan is for."""
    module, steps = emit_steps(cpu.schedule.once, machine)
    if not steps:
        return
    steps = _largest_first(steps)
    last_use = {storage: step for step in steps for storage in step.storages}
    made = {storage for step in steps for storage in step.written}
    names: dict[Storage, str] = {}
    with engine.loaded(module, machine, {step.function for step in steps}) as library:
        for step in steps:
            for source in set(step.storages).difference(made, names):
                names[source] = weights.name_of(array := frozen_array(source), cache.settle(array))
            addresses = [frozen_array(storage).ctypes.data for storage in step.storages]
            _call(library[step.function], addresses)
            recipe = keys.digest(step.text, [names.get(each) for each in step.storages])
            for position, storage in enumerate(step.storages):
                array = frozen_array(storage)
                if storage in step.written:
                    names[storage] = keys.digest(recipe, position, array.size)
                if last_use[storage] is not step:
                    continue
                if storage not in made:
                    cache.settle(array)
                elif storage in cpu.used:
                    storage.array = weights.shared(names[storage], array)
                else:
                    storage.array = None


def _largest_first(steps: list[Step]) -> list[Step]:
    """A weight is in memory twice while it is packed, so the largest goes before the others have taken their room."""
    writers = collections.Counter(storage for step in steps for storage in step.written)
    free = [step for step in steps if all(writers[each] == (each in step.written) for each in step.storages)]
    first = max(free, key=lambda step: sum(map(_bytes, step.written)), default=None)
    return sorted(steps, key=lambda step: step is not first)


def _bytes(storage: Storage) -> int:
    return sizes.evaluate(storage.count, {}) * storage.dtype.itemsize


def _call(function: int, addresses: Sequence[int]) -> None:
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)((ctypes.c_void_p * len(addresses))(*addresses))
