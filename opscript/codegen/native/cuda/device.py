"""Running a scheduled plan on a GPU: memory for its storages, and launching its kernels in the order of a stream."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Collection

import numpy as np

from opscript.codegen.native import llvm
from opscript.codegen.native.cuda import loops
from opscript.codegen.native.cuda.calls import BLOCK, BLOCK_BYTES, Calls, CudaHost
from opscript.codegen.native.cuda.kernels import Kernel
from opscript.codegen.native.cuda.nests import count_of
from opscript.codegen.native.cuda.products import Product
from opscript.codegen.native.cuda.scheduler import Launch, OnHost, schedule
from opscript.codegen.native.cuda.target import Context, Target
from opscript.codegen.native.cuda.teams import to_word
from opscript.codegen.native.cuda.writer import Kernels, Written
from opscript.codegen.native.emit.emitter import Emitter, Point
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Access
from opscript.codegen.native.llvm import FALSE, NULL, TRUE, UNLIKELY, Function, Val, i32, i64
from opscript.codegen.native.passes.lifetimes import Lifetimes
from opscript.codegen.native.plan import Compute, Grow, Home, Move, Plan, Storage, all_steps, as_size
from opscript.cuda import arrays, blas
from opscript.cuda.driver import Gpu
from opscript.types import Array, dtypes
from opscript.types.sizes import Size, Symbol

_CYCLES_OF_A_LAUNCH = 10_000
_UPLOADED: weakref.WeakValueDictionary[tuple[int, Gpu], Array] = weakref.WeakValueDictionary()


def target_of(gpu: Gpu) -> Target:
    return Target(gpu.architecture, gpu.multiprocessors, lambda: blas.blas_for(gpu) is not None)


class Cuda:
    """`aligned` are the arguments that begin on a multiple of 16 bytes.

    Before the code is called, `functions` must be given the handles of `kernels`.
    """

    def __init__(
        self, plan: Plan, gpu: Gpu, target: Target, aligned: Collection[object], frame: Frame, host: CudaHost
    ) -> None:
        self.f, self.frame, self.host, self.gpu, self.calls = frame.f, frame, host, gpu, Calls(frame, host)
        self.schedule, self._aligned = schedule(context := Context(plan, target)), aligned
        self._flag = Storage(dtypes.INT32, (), ())
        self.kernels = Kernels(context, self._is_aligned, self._flag)
        self._variants = {
            launch: self.kernels.variants(launch) for launch in self._launches() if isinstance(launch, Kernel)
        }
        self.functions = np.zeros(len(self.kernels), np.uint64)

        lifetimes = Lifetimes(plan, self._needs)
        self.used = set(lifetimes.spans)
        on_host = self.schedule.on_host
        self._block = lifetimes.blocks(each for each in lifetimes.temporaries() if each not in on_host)
        self._block[self._flag] = max(self._block.values(), default=-1) + 1
        self._device_blocks = self._block[self._flag] + 1
        lists = lifetimes.blocks(each for each in lifetimes.temporaries() if each in on_host)
        self._block |= {storage: self._device_blocks + block for storage, block in lists.items()}
        self._all_blocks = max(self._block.values()) + 1
        self._blocks = self.f.slot(f"[{self._all_blocks} x {BLOCK}]", "zeroinitializer")
        self._is_open = self.f.slot("i1", "false")
        frame.make_emitter = functools.partial(_HostEmitter, self._read)
        for storage in self.used:
            if storage.home is Home.FROZEN:
                frame.pin(storage, functools.partial(self._frozen, storage))

    def _launches(self) -> list[Launch]:
        return [launch for launches in self.schedule.launches.values() for launch in launches]

    def _needs(self, step: Compute) -> list[list[Storage]]:
        found = [launch.storages() for launch in self.schedule.launches[step]]
        if isinstance(step, loops.Rehearsal):
            return [[*found[0], *(each.storage for each in all_steps([step.loop]) if isinstance(each, Grow))]]
        return found

    def _is_aligned(self, storage: Storage) -> bool:
        if storage.home is Home.FROZEN:
            return all(isinstance(stride, int) and stride >= 0 for stride in storage.strides)
        return not storage.is_external or storage in self._aligned

    def _frozen(self, storage: Storage) -> Val:
        """Versions share one copy of a constant."""
        assert storage.array is not None
        if (found := _UPLOADED.get(key := (id(storage.array), self.gpu))) is None:
            copy = arrays.upload_as_it_lies(storage.array, self.gpu.default_stream).layout
            found = _UPLOADED[key] = arrays.view_at(arrays.address_of(copy), copy, (copy, storage.array)).view(
                arrays.Layout
            )
        return self.host.constant(found)

    def _read(self, storage: Storage, pointer: Val) -> Val | None:
        type_, size = llvm.memory_type(storage.element), storage.element.itemsize
        return None if storage in self.schedule.on_host else self.calls.read(type_, pointer, size)

    def open(self) -> None:
        self.calls.checked("opscript.cuCtxPushCurrent_v2", self.host.context())
        self.f.store(TRUE, self._is_open)

    def close(self) -> None:
        f = self.f
        with f.when(f.load("i1", self._is_open)):
            with f.count(i64(0), i64(self._device_blocks)) as block:
                address = f.load("ptr", f.offset(self._blocks, block, BLOCK))
                with f.when(f.compare("ne", address, NULL)):
                    f.call("i32", "opscript.cuMemFreeAsync", address, self.host.stream())
            for number in range(self._device_blocks, self._all_blocks):
                f.call("void", "free", f.load("ptr", self._blocks, number * BLOCK_BYTES))
            f.call("i32", "opscript.cuCtxPopCurrent_v2", f.slot("ptr"))

    def _block_of(self, storage: Storage) -> Val:
        return self.f.offset(self._blocks, self._block[storage] * BLOCK_BYTES)

    def reserve(self, storage: Storage, size: Val, keep: bool = False) -> None:
        f, block = self.f, self._block_of(storage)
        if storage not in self.schedule.on_host:
            self.calls.grow(block, size, keep)
        else:
            with f.when(f.compare("ugt", size, capacity := f.load("i64", block, 8)), UNLIKELY):
                size = f.intrinsic("umax", size, f.binary("shl", capacity, 1))
                grown = f.call("ptr", "realloc", f.load("ptr", block), size)
                f.jump_if(f.compare("eq", grown, NULL), self.frame.out_of_memory)
                f.store(grown, block)
                f.store(size, block, 8)
        self.frame.set(storage, f.load("ptr", block))

    def move(self, step: Move) -> None:
        f, blocks = self.f, [self._block_of(storage) for storage in step]
        for block, contents in zip(blocks, [f.load(BLOCK, block) for block in blocks[::-1]]):
            f.store(contents, block)
        self.frame.set(step.target, self.frame.pointer(step.source))

    def cycles(self, step: Compute) -> Size:
        return _CYCLES_OF_A_LAUNCH * len(self.schedule.launches[step])

    def compute(self, step: Compute) -> None:
        launches = self.schedule.launches[step]
        is_loop = isinstance(step, loops.Rehearsal)
        fresh = [each for each in step.fresh if each in (launches[0].storages() if is_loop else self.used)]
        for storage in fresh:
            if storage.home is Home.RESULT:
                self.host.create_result(storage)
        waiting = {storage: None for storage in fresh if storage in self._block}
        for launch in launches:
            for storage in launch.storages():
                if waiting.pop(storage, False) is None:
                    self._make_room(storage)
            match launch:
                case Kernel() if isinstance(step, loops.Rehearsal):
                    self._rehearse(step, launch)
                case Kernel():
                    self._run(launch)
                case Product():
                    library = blas.blas_for(self.gpu)
                    assert library is not None
                    self.calls.multiply(launch, library)
                case OnHost():
                    self._fill_list(launch)
        for storage in waiting:
            self._make_room(storage)

    def _make_room(self, storage: Storage) -> None:
        self.reserve(storage, self.frame.byte_count([*storage.shape, storage.dtype.itemsize]))

    def _run(self, kernel: Kernel) -> None:
        """The host waits only for a kernel that has checks."""
        f, frame, flag = self.f, self.frame, self._flag
        failures = list(dict.fromkeys(check.failure for nest in kernel.nests for check in nest.checks))
        if failures:
            self._make_room(flag)
            self.calls.checked("opscript.cuMemsetD32Async", frame.pointer(flag), i32(0), i64(1), self.host.stream())
        self._launch(kernel, {})
        if failures:
            with f.when(f.compare("ne", self.calls.read("i32", frame.pointer(flag), 4), 0), UNLIKELY):
                self.host.fail(failures)

    def _launch(self, kernel: Kernel, first_values: dict[Symbol, Val]) -> None:
        f, frame, end = self.f, self.frame, self.f.label()

        def launch(variant: Written) -> None:
            words = [
                frame.pointer(each)
                if isinstance(each, Storage)
                else to_word(f, first_values.get(each[0]) or frame.symbol(*each))
                for each in variant.parameters
            ]
            function = f.load("ptr", self.host.constant(self.functions), 8 * variant.number)
            self.calls.launch(function, frame.emitter().size(variant.blocks), kernel.block, words)

        *particular, general = self._variants[kernel]
        for variant in particular:
            with f.when(f.compare("eq", frame.emitter().size(sum(variant.remainders)), 0)):
                launch(variant)
                f.jump(end)
        launch(general)
        f.place(end)

    def _rehearse(self, step: loops.Rehearsal, kernel: Kernel) -> None:
        f, frame, failed, end = self.f, self.frame, self.f.label(), self.f.label()
        first_values = {symbol: frame.symbol(symbol, type_) for symbol, type_ in loops.variables_of(step.loop).items()}
        rehearsal = loops.Skeleton(frame, reserve=self.reserve, fail=lambda _: f.jump(failed), poll=self.host.poll)
        rehearsal.run([step.loop])
        self._launch(kernel, first_values)
        frame.set(step.has_run, TRUE)
        f.jump(end)
        f.place(failed)
        for symbol, value in {**first_values, step.has_run: FALSE}.items():
            frame.set(symbol, value)
        f.place(end)

    def _fill_list(self, work: OnHost) -> None:
        f, frame, nest = self.f, self.frame, work.nest
        with f.count(i64(0), frame.emitter().size(count_of(nest.loops))) as index:
            frame.set(counter := Symbol("$item"), index)
            emitter, point = frame.emitter(), Point({loop.index: as_size(counter) for loop in nest.loops})
            for target, value in [(target, emitter.value(value, point)) for target, value in nest.stores]:
                emitter.store(target, value, point)

    def summary(self) -> str:
        counts = collections.Counter(
            "loop in one kernel"
            if isinstance(step, loops.Rehearsal)
            else "kernel"
            if isinstance(launch, Kernel)
            else "cuBLAS call"
            for step, launches in self.schedule.launches.items()
            for launch in launches
            if not isinstance(launch, OnHost)
        )
        parts = [f"{count} {name if count == 1 else _PLURALS[name]}" for name, count in counts.items()]
        return f"{', '.join(parts) or 'views and scalar code'} on {self.gpu.name}"


_PLURALS = {"kernel": "kernels", "cuBLAS call": "cuBLAS calls", "loop in one kernel": "loops in one kernel each"}


class _HostEmitter(Emitter):
    """Scalar code that needs an element of a tensor waits for it."""

    def __init__(self, read: Callable[[Storage, Val], Val | None], f: Function, frame: Frame) -> None:
        super().__init__(f, frame)
        self._from_device = read

    def _read(self, pointer: Val, access: Access, point: Point) -> Val:
        return self._from_device(access.storage, pointer) or super()._read(pointer, access, point)
