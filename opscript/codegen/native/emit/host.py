"""A plan's steps as the body of the entry function: memory, control flow, and launching the kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opscript.codegen.native import llvm
from opscript.codegen.native.emit import cpython as py
from opscript.codegen.native.emit import foreign, tasks
from opscript.codegen.native.emit.emitter import Emitter, Point
from opscript.codegen.native.emit.kernels import emit_kernel
from opscript.codegen.native.expressions import Refused
from opscript.codegen.native.llvm import NULL, UNLIKELY, Function, Module, Val, i64
from opscript.codegen.native.plan import (
    Assign,
    Branch,
    Check,
    Compute,
    Foreign,
    Group,
    Grow,
    Home,
    Jump,
    Label,
    Move,
    Nest,
    Plan,
    Put,
    Return,
    Scope,
    Step,
    Storage,
    all_steps,
    bodies,
    dense_strides,
    stride_along,
)
from opscript.codegen.native.runtime.allocator import LARGE_BYTES
from opscript.codegen.native.runtime.arena import block_offset
from opscript.codegen.native.schedule import memory
from opscript.codegen.native.schedule.grouping import PARALLEL_CYCLES
from opscript.codegen.native.target import Target
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_CYCLES_BETWEEN_POLLS = 1 << 24  # for Ctrl-C and for other threads
_CYCLES_OF_A_PASS = 8
_SHORT_LOOP = 1024
_CYCLES_WORTH_THE_GIL = 200_000


class Host:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        f = self.f = Function(Module(), "ptr")
        self.frame = py.Frame(f, f.parameter("ptr"))
        self.failure, self.out_of_memory = f.label(), f.label()
        self.layout = memory.lay_out(plan)
        self._labels: dict[Label, str] = {}
        self._slots: dict[Any, Val] = {}
        self._arena = f.slot("ptr", "null")
        self._thread_state = f.slot("ptr", "null")  # set while the GIL is released
        self._journal = f.slot("ptr", "null")
        self._budget = f.slot("i64", str(_CYCLES_BETWEEN_POLLS))
        self._undoable = _followed_by_failures(plan.steps, False)[0]

    def finish(self, value: Any) -> None:
        raise NotImplementedError

    def emitter(self) -> Emitter:
        return Emitter(self.f, self, self.target)

    def _slot(self, key: Any, type_: str, align: int = 0) -> Val:
        if key not in self._slots:
            self._slots[key] = self.f.slot(type_, None if align else "zeroinitializer", align)
        return self._slots[key]

    def symbol(self, symbol: Symbol, type_: str) -> Val:
        return self.f.load(type_, self._slot(symbol, type_))

    def set(self, symbol: Symbol, value: Val) -> None:
        self.f.store(value, self._slot(symbol, value.type))

    def adopt(self, storage: Storage, array: Val) -> None:
        self.f.store(array, self._slot(("array", storage), "ptr"))
        self.f.store(self.f.load("ptr", array, py.ARRAY_DATA), self._slot(storage, "ptr"))

    def array_of(self, storage: Storage) -> Val:
        return self.f.load("ptr", self._slot(("array", storage), "ptr"))

    def _block(self, storage: Storage) -> Val:
        return self.f.offset(self.f.load("ptr", self._arena), block_offset(self.layout.block[storage]))

    def pointer(self, storage: Storage) -> Val:
        if storage.home is Home.FROZEN:
            if storage.array is None:
                storage.array = _aligned_bytes(storage.count * storage.dtype.itemsize)
            return self.f.load("ptr", self.frame.object(storage.array), py.ARRAY_DATA)
        if storage in self.layout.on_stack:
            return self._slot(storage, f"[{max(storage.count, 1)} x {llvm.memory_type(storage.dtype)}]", 64)  # type: ignore[type-var]
        return self.f.load("ptr", self._slot(storage, "ptr"))

    def extent_of(
        self, storage: Storage, offset: Size = 0, dims: Sequence[tuple[Size, Size]] | None = None
    ) -> list[Val]:
        """The first byte and the one past the last, of a storage or of some sizes and strides within it."""
        low, high = offset, offset + 1
        for size, stride in zip(storage.shape, storage.strides) if dims is None else dims:
            reach = sizes.maximum(size - 1, 0) * stride
            low, high = low + sizes.minimum(reach, 0), high + sizes.maximum(reach, 0)
        emitter = self.emitter()
        return [self.f.offset(self.pointer(storage), emitter.size(end * storage.dtype.itemsize)) for end in (low, high)]

    def open(self) -> None:
        f = self.f
        if self.layout.block:
            f.store(arena := f.call("ptr", "opscript.take_arena"), self._arena)
            f.jump_if(f.compare("eq", arena, NULL), self.out_of_memory)
        if self.plan.once:
            is_ready = f.load("ptr", self.frame.object(np.zeros(1, bool)), py.ARRAY_DATA)
            with f.when(f.compare("eq", f.load("i8", is_ready), 0), UNLIKELY):  # the GIL keeps other threads out
                for nest in self.plan.once:
                    self._call_kernel(nest)
                f.store(Val("i8", "1"), is_ready)

    def close(self, undo: Val) -> None:
        self.hold_gil()
        if self._undoable:
            self.f.call(
                "void", "opscript.close_journal", self.f.load("ptr", self._journal), self.f.convert("zext", undo, "i64")
            )
        if self.layout.block:
            self.f.call("void", "opscript.return_arena", self.f.load("ptr", self._arena))

    def hold_gil(self) -> None:
        f, state = self.f, self.f.load("ptr", self._thread_state)
        with f.when(f.compare("ne", state, NULL)):
            f.call("void", "PyEval_RestoreThread", state)
            f.store(NULL, self._thread_state)

    def _release_gil(self) -> None:
        f = self.f
        with f.when(f.compare("eq", f.load("ptr", self._thread_state), NULL)):
            f.store(f.call("ptr", "PyEval_SaveThread"), self._thread_state)

    def reserve(self, storage: Storage, size: Val, keep: bool = False) -> None:
        f, block = self.f, self._block(storage)
        with f.when(f.compare("ugt", size, f.load("i64", block, 8)), UNLIKELY):
            grown = f.call("i64", "opscript.grow", f.load("ptr", self._arena), block, size, i64(keep))
            f.jump_if(f.compare("eq", grown, 0), self.out_of_memory)
        f.store(f.load("ptr", block), self._slot(storage, "ptr"))

    def _byte_count(self, factors: Sequence[Size]) -> Val:
        """A product that leaves with a MemoryError rather than wrap around."""
        f, emitter, total = self.f, self.emitter(), sizes.product(factors)
        if isinstance(total, int) and total < 2**62:
            return i64(total)
        product = i64(1)
        for factor in factors:
            pair = f.call("{i64, i1}", "llvm.smul.with.overflow.i64", product, emitter.size(factor))
            f.jump_if(f.op("i1", f"extractvalue {pair}, 1"), self.out_of_memory)
            product = f.op("i64", f"extractvalue {pair}, 0")
        return product

    @contextlib.contextmanager
    def _allocating(self, size: Size) -> Iterator[None]:
        """Have NumPy use our memory handler, if this many bytes are worth it."""
        if sizes.bounds(size)[1] < LARGE_BYTES:
            yield
            return
        f, is_large = self.f, self.f.compare("sge", self.emitter().size(sizes.minimum(size, 2**62)), LARGE_BYTES)
        usual = self.frame.slot()
        with f.when(is_large):
            self.frame.own(f.call("ptr", "PyDataMem_SetHandler", f.module.external("opscript.allocator")), usual)
        yield
        with f.when(is_large):
            f.call("void", "Py_DecRef", f.call("ptr", "PyDataMem_SetHandler", f.load("ptr", usual)))

    def _create(self, storage: Storage, group: Group | None = None) -> None:
        itemsize = storage.dtype.itemsize
        if storage.home is Home.RESULT:
            self.hold_gil()
            emitter = self.emitter()
            is_plain = storage.strides == dense_strides(storage.shape)
            strides = None if is_plain else [emitter.size(stride * itemsize) for stride in storage.strides]
            with self._allocating(storage.count * itemsize):
                array = self.frame.new_array(storage.dtype, list(map(emitter.size, storage.shape)), strides)
            self.adopt(storage, self.frame.own(array))
        elif group is not None and storage in group.private:
            threads = self.f.load("i64", self.f.module.external("opscript.threads"))
            self.reserve(storage, self.f.binary("mul", self.emitter().size(tasks.tile_bytes(group, storage)), threads))
        elif storage in self.layout.block:
            self.reserve(storage, self._byte_count([*storage.shape, itemsize]))

    def run(self, steps: Sequence[Step]) -> None:
        f = self.f
        for step in steps:
            emitter = self.emitter()
            match step:
                case Compute():
                    self._compute(step)
                case Assign(values):
                    for symbol, value in [(symbol, emitter.value(expr)) for symbol, expr in values.items()]:
                        self.set(symbol, value)
                case Check(condition):
                    f.jump_unless(emitter.value(condition), self.failure)
                case Put((access, expr)):
                    emitter.store(access, emitter.value(expr), Point())
                case Grow(storage, count):
                    self.reserve(storage, self._byte_count([count, storage.dtype.itemsize]), keep=True)
                case Foreign():
                    if step in self._undoable:
                        raise Refused(step.node, "the call might have to start again after it, which would repeat it")
                    self.hold_gil()
                    foreign.emit_call(self, step)
                case Move():
                    self._move(step)
                case Jump(label):
                    f.jump(self.failure if label is None else self._labels[label])
                case Return(value):
                    self.finish(value)
                case Branch(condition, then, otherwise):
                    end = f.label()
                    with f.when(emitter.value(condition)):
                        self.run(then)
                        f.jump(end)
                    self.run(otherwise)
                    f.place(end)
                case Scope():
                    self._scope(step)

    def _scope(self, scope: Scope) -> None:
        f = self.f
        end = self._labels[scope.end] = f.label()
        if scope.again is None:
            self.run(scope.steps)
        else:
            again = self._labels[scope.again] = f.label()
            has_inner_loops = any(isinstance(step, Scope) and step.again for step in all_steps(scope.steps))
            is_short = isinstance(scope.trips, int) and scope.trips <= _SHORT_LOOP and not has_inner_loops
            weight = _CYCLES_OF_A_PASS + sum(_cycles(scope.steps))
            is_short = is_short and isinstance(weight, int) and weight < PARALLEL_CYCLES
            if is_short:
                self._spend(weight * scope.trips)  # type: ignore[operator]
            with f.forever():
                self.run(scope.steps)
                f.place(again)
                if not is_short:
                    self._spend(weight)
        f.place(end)

    def _spend(self, cycles: Size) -> None:
        f = self.f
        left = f.binary("sub", f.load("i64", self._budget), self.emitter().size(cycles))
        f.store(left, self._budget)
        with f.when(f.compare("slt", left, 0), UNLIKELY):
            f.store(i64(_CYCLES_BETWEEN_POLLS), self._budget)
            self._release_gil()
            self.hold_gil()
            f.jump_if(f.compare("slt", f.call("i32", "PyErr_CheckSignals"), 0), self.frame.error)

    def _move(self, move: Move) -> None:
        f, (target, source) = self.f, move
        if target in self.layout.on_stack:
            f.copy(self.pointer(target), self.pointer(source), self._byte_count([target.count, target.dtype.itemsize]))
            return
        blocks = self._block(target), self._block(source)
        for block, contents in zip(blocks, [f.load("{ptr, i64}", block) for block in blocks[::-1]]):
            f.store(contents, block)
        f.store(self.pointer(source), self._slot(target, "ptr"))

    def _compute(self, compute: Compute) -> None:
        waiting = dict.fromkeys(storage for storage in compute.fresh if storage in self.layout.used)
        for storage in [each for each in waiting if each.home is Home.RESULT]:  # while the GIL is still ours
            self._create(storage)
            del waiting[storage]
        for group in compute.groups:
            for storage in memory.storages_of(group):
                if waiting.pop(storage, False) is None:
                    self._create(storage, group)
            for nest in group.nests:
                if nest in self._undoable:
                    self._record(nest)
            self._launch(group)
        for storage in waiting:
            self._create(storage)

    def _record(self, nest: Nest) -> None:
        """Save what a nest is about to overwrite, so that Python can start the call afresh."""
        f, loops = self.f, (*nest.loops, *nest.inner)
        for (storage, address), _ in nest.stores:
            if storage.is_external:
                first = sizes.substitute(address, dict.fromkeys(sizes.symbols(address) - nest.free_symbols(), 0))
                dims = [(loop.extent, stride_along(address, loop.index)) for loop in loops]
                part, whole = self.extent_of(storage, first, dims), self.extent_of(storage)
                part = part if nest.placement is None else whole
                saved = self._slot(("saved", storage), "i64")
                is_done = f.call("i64", "opscript.record", self._journal, saved, *part, *whole)
                f.jump_if(f.compare("eq", is_done, 0), self.out_of_memory)

    def _call_kernel(self, nest: Nest) -> None:
        kernel = emit_kernel(self.f.module, nest, self.target)
        arguments = [
            self.pointer(each) if isinstance(each, Storage) else self.symbol(*each) for each in kernel.parameters
        ]
        failed = self.f.call("i1", kernel.name, *arguments)
        if nest.conditions:
            self.f.jump_if(failed, self.failure)

    def _launch(self, group: Group) -> None:
        f, cycles = self.f, self.emitter().size(group.cycles)
        if not isinstance(group.cycles, int) or group.cycles >= _CYCLES_WORTH_THE_GIL:
            with f.when(f.compare("sge", cycles, _CYCLES_WORTH_THE_GIL)):
                self._release_gil()
        if not group.loops:
            for nest in group.nests:
                self._call_kernel(nest)
            return
        task = tasks.emit_task(f.module, group, self.target)
        values = [self.pointer(each) if isinstance(each, Storage) else self.symbol(*each) for each in task.parameters]
        shared = self.frame.words([i64(0), *values])
        is_parallel = f.convert("zext", f.compare("sge", cycles, PARALLEL_CYCLES), "i64")
        count = self.emitter().size(tasks.task_count(group))
        f.call("void", "opscript.run_tasks", Val("ptr", f"@{task.name}"), shared, count, is_parallel)
        if any(nest.conditions for nest in group.nests):
            f.jump_if(f.compare("ne", f.load("i64", shared), 0), self.failure)


def _aligned_bytes(count: Any) -> Any:
    buffer = np.empty(count + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:count]


def _cycles(steps: Sequence[Step]) -> list[Size]:
    """Of the work in a loop's body, leaving out inner loops, which count for themselves."""
    found: list[Size] = []
    for step in steps:
        if isinstance(step, Compute):
            found += [sizes.maximum(group.cycles, 0) for group in step.groups]
        elif not (isinstance(step, Scope) and step.again):
            found += [each for body in bodies(step) for each in _cycles(body)]
    return found


def _may_fail(step: Step) -> bool:
    if isinstance(step, Compute):
        return any(nest.conditions for nest in step.nests)
    return isinstance(step, Check) or (isinstance(step, Jump) and step.label is None)


def _followed_by_failures(steps: Sequence[Step], fails_later: bool) -> tuple[set[Nest | Foreign], bool]:
    """The work that the caller can see, after which the call may yet go to Python; and whether the steps may fail."""
    found: set[Nest | Foreign] = set()
    for step in reversed(steps):
        if isinstance(step, Scope) and step.again:
            fails_later = fails_later or any(map(_may_fail, all_steps(step.steps)))
        for group in reversed(step.groups) if isinstance(step, Compute) else ():
            fails_later = fails_later or any(nest.conditions for nest in group.nests)
            found.update(nest for nest in group.nests if fails_later and any(s.is_external for s in nest.writes()))
        if isinstance(step, Foreign) and fails_later and not step.is_pure:
            found.add(step)
        inner = [_followed_by_failures(body, fails_later) for body in bodies(step)]
        found.update(*(work for work, _ in inner))
        fails_later = fails_later or _may_fail(step) or any(fails for _, fails in inner)
    return found, fails_later
