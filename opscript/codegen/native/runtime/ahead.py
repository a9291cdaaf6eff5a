"""Filling a plan's frozen storages, a few at a time, so that a mapped weight is in memory only while it is read."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Callable, Sequence

from opscript.codegen.native.cpu.ahead import Step, emit_steps
from opscript.codegen.native.cpu.device import Cpu, frozen_array
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.llvm import Binary
from opscript.codegen.native.plan import Storage
from opscript.codegen.native.runtime import cache, engine, keys, objects, weights
from opscript.codegen.native.runtime.parallel import parallel_map
from opscript.types import Array, sizes

# It is told of an array that has been filled, and of an equal one to use in its place.
Replace = Callable[[Array, Array], None]


class Packing:
    """`machine` is this one, whichever the plan is for."""

    def __init__(self, cpu: Cpu, machine: Target) -> None:
        self.module, self._steps = emit_steps(cpu.schedule.once, machine)
        self._used, self._machine = cpu.used, machine

    def compile_and_run(self) -> None:
        self.run(objects.build([self.module], self._machine)[0], lambda *_: None)

    def run(self, binary: Binary, replace: Replace) -> None:
        if self._steps:
            library = engine.link(binary, self._machine, {step.function for step in self._steps})
            # A weight is in memory twice while it is packed, so the largest go before the others take their room.
            chains = sorted(_chains(self._steps), key=_written_bytes, reverse=True)
            parallel_map(lambda chain: self._run_chain(chain, library, replace), chains)

    def _run_chain(self, steps: Sequence[Step], library: engine.Library, replace: Replace) -> None:
        last_use = {storage: step for step in steps for storage in step.storages}
        made = {storage for step in steps for storage in step.written}
        names: dict[Storage, str] = {}
        for step in steps:
            arrays = {storage: frozen_array(storage) for storage in step.storages}
            _call(library[step.function], [array.ctypes.data for array in arrays.values()])
            for source in arrays.keys() - made:
                names[source] = weights.name_of(arrays[source], cache.settle(arrays[source]))
            recipe = keys.digest(step.text, [names.get(each) for each in step.storages])
            for position, (storage, array) in enumerate(arrays.items()):
                if storage in step.written:
                    names[storage] = keys.digest(recipe, position, array.size)
                if storage in made and last_use[storage] is step:
                    storage.array = weights.shared(names[storage], array) if storage in self._used else None
                    if storage.array is not None:
                        replace(array, storage.array)


def _chains(steps: Sequence[Step]) -> list[list[Step]]:
    """The steps in their order, parted so that no chain reads or writes what another writes."""
    made = {storage for step in steps for storage in step.written}
    leaders: dict[Storage, Storage] = {storage: storage for storage in made}

    def leader(storage: Storage) -> Storage:
        while leaders[storage] is not storage:
            leaders[storage] = leaders[leaders[storage]]
            storage = leaders[storage]
        return storage

    for step in steps:
        first, *others = (leader(storage) for storage in (*step.written, *step.storages) if storage in made)
        leaders.update(dict.fromkeys(others, first))
    chains = collections.defaultdict(list)
    for step in steps:
        chains[leader(next(iter(step.written)))].append(step)
    return list(chains.values())


def _written_bytes(chain: Sequence[Step]) -> int:
    return sum(sizes.evaluate(each.count, {}) * each.dtype.itemsize for step in chain for each in step.written)


def _call(function: int, addresses: Sequence[int]) -> None:
    ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * len(addresses))(function)(*addresses)
