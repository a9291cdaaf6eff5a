"""What a plan's body asks of CPython: results that are NumPy's arrays, the GIL, signals and exceptions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.hosts.cpython import api as py
from opscript.codegen.native.hosts.cpython.allocator import LARGE_BYTES
from opscript.codegen.native.hosts.cpython.context import BROKEN_ASSUMPTIONS
from opscript.codegen.native.hosts.cpython.failures import FailureSite, FailureSites, TakeOver
from opscript.codegen.native.hosts.cpython.results import Boxer
from opscript.codegen.native.llvm import NULL, Val
from opscript.codegen.native.plan import Borrow, Cause, Failure, Foreign, Result, Storage, dense_strides
from opscript.types import Array, sizes
from opscript.types.sizes import Size

_CYCLES_WORTH_THE_GIL = 200_000


class PythonHost:
    def __init__(self, take_over: TakeOver, frame: Frame, context: Val) -> None:
        f = self.f = frame.f
        objects = self._make_objects(frame, context)
        self.frame, self.objects, self._take_over = frame, objects, take_over
        self.run_in_python, self.leave = f.label(), f.label()
        self.result = f.slot("ptr", "null")
        self._sites = FailureSites(frame, objects)
        self._note_broken, self._broken = f.label(), f.variable(NULL)
        self._has_assumptions = False
        self._thread_state = f.slot("ptr", "null")  # set while the GIL is released

    def _make_objects(self, frame: Frame, context: Val) -> py.Objects:
        return py.Objects(frame, context)

    def constant(self, array: Array) -> Val:
        return self.f.load("ptr", self.objects.constant(array), py.ARRAY_DATA)

    def hold_gil(self) -> None:
        f, state = self.f, self.f.load("ptr", self._thread_state)
        with f.when(f.compare("ne", state, NULL)):
            f.call("void", "PyEval_RestoreThread", state)
            f.store(NULL, self._thread_state)

    def _release_gil(self) -> None:
        f = self.f
        with f.when(f.compare("eq", f.load("ptr", self._thread_state), NULL)):
            f.store(f.call("ptr", "PyEval_SaveThread"), self._thread_state)

    def before_work(self, cycles: Size) -> None:
        if not isinstance(cycles, int) or cycles >= _CYCLES_WORTH_THE_GIL:
            with self.f.when(self.f.compare("sge", self.frame.emitter().size(cycles), _CYCLES_WORTH_THE_GIL)):
                self._release_gil()

    def poll(self) -> None:
        self._release_gil()  # other threads get their turn
        self.hold_gil()
        self.f.jump_if(self.f.compare("slt", self.f.call("i32", "PyErr_CheckSignals"), 0), self.objects.error)

    def create_result(self, storage: Storage) -> None:
        self.hold_gil()
        emitter, itemsize = self.frame.emitter(), storage.dtype.itemsize
        is_plain = storage.strides == dense_strides(storage.shape)
        strides = None if is_plain else [emitter.size(stride * itemsize) for stride in storage.strides]
        self.frame.byte_count([*storage.shape, itemsize])  # NumPy would call this overflow a ValueError
        with self._allocating(storage.count * itemsize):
            array = self.objects.new_array(storage.dtype, list(map(emitter.size, storage.shape)), strides)
        self.objects.adopt(storage, self.objects.own(array))

    @contextlib.contextmanager
    def _allocating(self, size: Size) -> Iterator[None]:
        """Have NumPy use our memory handler, if this many bytes are worth it."""
        if sizes.bounds(size)[1] < LARGE_BYTES:
            yield
            return
        f, usual = self.f, self.objects.slot()
        is_large = f.compare("sge", self.frame.emitter().size(sizes.minimum(size, 2**62)), LARGE_BYTES)
        with f.when(is_large):
            self.objects.own(f.call("ptr", "PyDataMem_SetHandler", f.module.external("opscript.allocator")), usual)
        yield
        with f.when(is_large):
            f.call("void", "Py_DecRef", f.call("ptr", "PyDataMem_SetHandler", f.load("ptr", usual)))

    def borrow(self, step: Borrow) -> None:
        self.objects.adopt(step.item, self.objects.item_of(step.source, self.frame.emitter().size(step.position)))

    def call(self, step: Foreign) -> None:
        from opscript.codegen.native.hosts.cpython import foreign  # few plans need it

        self.hold_gil()
        foreign.emit_call(self.frame, self.objects, step)

    def fail(self, failures: Sequence[Failure]) -> None:
        first = failures[0]
        if first.state is not None:
            self._sites.add(self._site(failures))
        elif first.cause is Cause.ASSUMPTION:
            self._broken.set(self.objects.constant((first.place.span, first.reason)))
            self._has_assumptions = True
            self.f.jump(self._note_broken)
        else:
            self.f.jump(self.run_in_python)

    def _site(self, failures: Sequence[Failure]) -> FailureSite:
        return FailureSite(failures, self._take_over)

    def place_failures(self) -> None:
        """The blocks that all the failures of one sort jump to."""
        f, objects = self.f, self.objects
        self._sites.place(self.hold_gil, self.result, self.leave)
        if not self._has_assumptions:
            return
        f.place(self._note_broken)
        self.hold_gil()
        broken = self._broken.get()
        status = f.call("i32", "PyDict_SetItem", objects.context_item(BROKEN_ASSUMPTIONS), broken, broken)
        f.jump_if(f.compare("slt", status, 0), objects.error)
        f.jump(self.run_in_python)

    def finish(self, value: Result) -> None:
        self.hold_gil()
        self.f.store(self.objects.retain(Boxer(self.frame, self.objects).box(value)), self.result)
        self.f.jump(self.leave)
