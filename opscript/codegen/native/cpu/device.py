"""Running a scheduled plan on the CPU: memory for its storages, and launching its kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable

from opscript.codegen.native import llvm
from opscript.codegen.native.cpu import memory, tasks, timing
from opscript.codegen.native.cpu.arena import block_offset
from opscript.codegen.native.cpu.blocking import BlockedNest
from opscript.codegen.native.cpu.grouping import Group
from opscript.codegen.native.cpu.kernels import Kernel
from opscript.codegen.native.cpu.launches import only_launches
from opscript.codegen.native.cpu.reuse import kernel_for
from opscript.codegen.native.cpu.scheduler import schedule
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.emit.frame import Frame, Host
from opscript.codegen.native.llvm import NULL, UNLIKELY, Val, i64
from opscript.codegen.native.plan import Compute, Home, Move, Nest, Plan, Storage
from opscript.types import Array, sizes
from opscript.types.memory import CACHE_LINE, new_block
from opscript.types.sizes import Size


class Cpu:
    """Whoever makes one runs `schedule.once` before the code that it emits is called."""

    def __init__(self, plan: Plan, target: Target, frame: Frame, host: Host, may_hurry: bool = False) -> None:
        """If it `may_hurry`, someone is waiting for the compiler, and the module may ask for less effort."""
        self.f, self.target, self.frame, self.host = frame.f, target, frame, host
        self.schedule, self._example = schedule(plan, target), plan.example
        self.layout = memory.lay_out(plan, self.schedule)
        self.used = self.layout.used
        self.only_launches = may_hurry and only_launches(plan, self.schedule, target.tuning)
        if self.only_launches:
            self.f.module.effort = llvm.Effort.NONE
        apart = target._replace(tuning=target.tuning._replace(inlined_elements=-1))  # so that layers share them
        self._for_kernels = apart if self.only_launches else target
        self._arena = self.f.slot("ptr", "null")
        self._on_stack: dict[Storage, Val] = {}
        for storage in self.used:
            if storage.home is Home.FROZEN:
                frame.pin(storage, functools.partial(self._frozen, storage))
            elif storage in self.layout.on_stack:
                frame.pin(storage, functools.partial(self._stack_slot, storage))

    def _frozen(self, storage: Storage) -> Val:
        return self.host.constant(frozen_array(storage))

    def _stack_slot(self, storage: Storage) -> Val:
        if storage not in self._on_stack:
            type_ = f"[{max(_fixed_count(storage), 1)} x {llvm.memory_type(storage.dtype)}]"
            self._on_stack[storage] = self.f.slot(type_, None, CACHE_LINE)
        return self._on_stack[storage]

    def open(self) -> None:
        f = self.f
        if self.layout.block:
            f.store(arena := f.call("ptr", "opscript.take_arena"), self._arena)
            f.jump_if(f.compare("eq", arena, NULL), self.frame.out_of_memory)

    def close(self) -> None:
        if self.layout.block:
            self.f.call("void", "opscript.return_arena", self.f.load("ptr", self._arena))

    def _block(self, storage: Storage) -> Val:
        return self.f.offset(self.f.load("ptr", self._arena), block_offset(self.layout.block[storage]))

    def reserve(self, storage: Storage, size: Val, keep: bool = False) -> None:
        f, block = self.f, self._block(storage)
        with f.when(f.compare("ugt", size, f.load("i64", block, 8)), UNLIKELY):
            grown = f.call("i64", "opscript.grow", f.load("ptr", self._arena), block, size, i64(keep))
            f.jump_if(f.compare("eq", grown, 0), self.frame.out_of_memory)
        self.frame.set(storage, f.load("ptr", block))

    def move(self, step: Move) -> None:
        f, frame, (target, source) = self.f, self.frame, step
        if target in self.layout.on_stack:
            size = frame.byte_count([target.count, target.dtype.itemsize])
            f.copy(frame.pointer(target), frame.pointer(source), size)
            return
        blocks = self._block(target), self._block(source)
        for block, contents in zip(blocks, [f.load("{ptr, i64}", block) for block in blocks[::-1]]):
            f.store(contents, block)
        frame.set(target, frame.pointer(source))

    def cycles(self, step: Compute) -> Size:
        return sum(sizes.maximum(group.cycles, 0) for group in self.schedule.groups[step])

    def compute(self, step: Compute) -> None:
        fresh = [storage for storage in step.fresh if storage in self.used]
        for storage in fresh:
            if storage.home is Home.RESULT:  # first, since the host lets go of its lock for long work
                self.host.create_result(storage)
        if self.only_launches:
            self.host.before_work(self.cycles(step))
        waiting = {storage: None for storage in fresh if storage in self.layout.block}
        # The launches follow one another, so that each size and each count of bytes need be worked out only once.
        size, byte_count = self.frame.emitter().size, functools.cache(self.frame.byte_count)

        def reserve(storage: Storage, group: Group | None) -> None:
            if group is None or storage not in group.private:
                return self.reserve(storage, byte_count((*storage.shape, storage.dtype.itemsize)))
            threads = self.f.load("i64", self.f.module.external("opscript.threads"))
            self.reserve(storage, self.f.binary("mul", size(tasks.tile_bytes(group, storage)), threads))

        for group in self.schedule.groups[step]:
            for storage in group.storages():
                if storage in waiting:
                    del waiting[storage]
                    reserve(storage, group)
            with timing.timed(self.f, self.host, group, self._example):
                if not self.only_launches:
                    self.host.before_work(group.cycles)
                self._launch(group, size)
        for storage in waiting:
            reserve(storage, None)

    def _launch(self, group: Group, size: Callable[[Size], Val]) -> None:
        f = self.f
        if not group.loops:
            for member in group.members:
                self._call_kernel(member)
            return
        task = tasks.emit_task(f.module, group, self._for_kernels)
        shared = self.frame.words([i64(0), *self._arguments(task)])
        is_long = f.compare("sge", size(group.cycles), self.target.tuning.parallel_cycles)
        count, is_parallel = size(tasks.task_count(group)), f.convert("zext", is_long, "i64")
        f.call("void", "opscript.run_tasks", Val("ptr", f"@{task.name}"), shared, count, is_parallel)
        self._fail_if(f.compare("ne", f.load("i64", shared), 0), group.nests)

    def _call_kernel(self, member: BlockedNest) -> None:
        kernel = kernel_for(self.f.module, member, self._for_kernels)
        self._fail_if(self.f.call("i1", kernel.name, *self._arguments(kernel)), [member.nest])

    def _arguments(self, kernel: Kernel) -> list[Val]:
        frame = self.frame
        return [frame.pointer(each) if isinstance(each, Storage) else frame.symbol(*each) for each in kernel.parameters]

    def _fail_if(self, has_failed: Val, nests: list[Nest]) -> None:
        if failures := list(dict.fromkeys(check.failure for nest in nests for check in nest.checks)):
            with self.f.when(has_failed, UNLIKELY):
                self.host.fail(failures)

    def summary(self) -> str:
        groups = self.schedule.all_groups()
        members = [member for group in groups for member in group.members]
        if not members:
            return "scalar code"
        vectorised = sum(member.blocking.vector is not None for member in members)
        threaded = sum(len(group.members) for group in groups if group.loops)
        nests = f"{len(members)} loop nest{'s' * (len(members) > 1)}"
        return f"{nests} ({vectorised} vectorised, {threaded} tiled for threads)"


def frozen_array(storage: Storage) -> Array:
    if storage.array is None:
        storage.array = new_block(_fixed_count(storage) * storage.dtype.itemsize)
    return storage.array


def _fixed_count(storage: Storage) -> int:
    assert isinstance(storage.count, int)
    return storage.count
