"""The variables of the function that runs a plan, and the two parties that it works with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from opscript.codegen.native.emit.emitter import Emitter
from opscript.codegen.native.llvm import Function, Val, i64
from opscript.codegen.native.plan import Borrow, Compute, Failure, Foreign, Move, Result, Storage
from opscript.types import Array, sizes
from opscript.types.sizes import Size, Symbol


class Frame:
    """A slot for each symbol and for each storage's address. LLVM promotes them to registers."""

    def __init__(self, f: Function) -> None:
        self.f = f
        self.out_of_memory = f.label()  # the host places it
        self.make_emitter: Callable[[Function, Frame], Emitter] = Emitter  # a device may have its own way to memory
        self._slots: dict[Symbol | Storage, Val] = {}
        self._pinned: dict[Storage, Callable[[], Val]] = {}

    def emitter(self) -> Emitter:
        return self.make_emitter(self.f, self)

    def _slot(self, key: Symbol | Storage, type_: str) -> Val:
        if key not in self._slots:
            self._slots[key] = self.f.slot(type_, "zeroinitializer")
        return self._slots[key]

    def symbol(self, symbol: Symbol, type_: str) -> Val:
        return self.f.load(type_, self._slot(symbol, type_))

    def pointer(self, storage: Storage) -> Val:
        return self._pinned[storage]() if storage in self._pinned else self.f.load("ptr", self._slot(storage, "ptr"))

    def set(self, key: Symbol | Storage, value: Val) -> None:
        self.f.store(value, self._slot(key, value.type))

    def pin(self, storage: Storage, address: Callable[[], Val]) -> None:
        """Give a storage one address for the whole call, which is emitted wherever it is needed."""
        self._pinned[storage] = address

    def words(self, values: Sequence[Val]) -> Val:
        array = self.f.slot(f"[{max(len(values), 1)} x i64]")
        for position, value in enumerate(values):
            self.f.store(value, array, 8 * position)
        return array

    def overlap(self, one: Storage, other: Storage) -> Val:
        f, (low, high), (other_low, other_high) = self.f, self._extent_of(one), self._extent_of(other)
        return f.binary("and", f.compare("ult", low, other_high), f.compare("ult", other_low, high))

    def _extent_of(self, storage: Storage) -> list[Val]:
        """The first byte, and the one past the last."""
        reaches = [sizes.maximum(size - 1, 0) * stride for size, stride in zip(storage.shape, storage.strides)]
        ends = sum(sizes.minimum(each, 0) for each in reaches), 1 + sum(sizes.maximum(each, 0) for each in reaches)
        emitter, start = self.emitter(), self.pointer(storage)
        return [self.f.offset(start, emitter.size(end * storage.dtype.itemsize)) for end in ends]

    def byte_count(self, factors: Sequence[Size]) -> Val:
        """A product that runs out of memory rather than wrap around."""
        f, emitter, total = self.f, self.emitter(), sizes.product(factors)
        if isinstance(total, int) and total < 2**62:
            return i64(total)
        product = i64(1)
        for factor in factors:
            pair = f.call("{i64, i1}", "llvm.smul.with.overflow.i64", product, emitter.size(factor))
            f.jump_if(f.op("i1", f"extractvalue {pair}, 1"), self.out_of_memory)
            product = f.op("i64", f"extractvalue {pair}, 0")
        return product


class Host(Protocol):
    """Who calls."""

    def constant(self, array: Array) -> Val:
        """The address of an array that exists now, and that lives as long as the code."""

    def create_result(self, storage: Storage) -> None: ...

    def borrow(self, step: Borrow) -> None: ...

    def before_work(self, cycles: Size) -> None:
        """The host will not be needed for about this long."""

    def poll(self) -> None:
        """A long loop has run for some milliseconds. The host may end the call."""

    def call(self, step: Foreign) -> None: ...

    def fail(self, failures: Sequence[Failure]) -> None:
        """End the call. At least one of these has happened, and the first that has counts."""

    def finish(self, value: Result) -> None: ...


class Device(Protocol):
    """Where the nests run, and their memory lies."""

    used: set[Storage]

    def open(self) -> None: ...

    def close(self) -> None:
        """Runs however the call ends, even before `open`."""

    def compute(self, step: Compute) -> None: ...

    def cycles(self, step: Compute) -> Size:
        """Roughly how long the host's thread spends on it."""

    def reserve(self, storage: Storage, size: Val, keep: bool = False) -> None:
        """Make room for this many bytes of a list."""

    def move(self, step: Move) -> None: ...
