"""The variables and memory of a kernel that is being written. Whatever it asks for becomes a parameter."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from opscript.codegen.native.cuda import libm
from opscript.codegen.native.cuda.kernels import Kernel, padded_bytes
from opscript.codegen.native.cuda.target import VECTOR_BYTES
from opscript.codegen.native.cuda.teams import from_word, special
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Access
from opscript.codegen.native.llvm import Function, Module, Val
from opscript.codegen.native.plan import Storage, as_size
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

Parameter = Storage | tuple[Symbol, str]

# Unrolling is what keeps several of a thread's loads in flight. A loop with a short body has it forced.
_UNROLLED, _SHORT_BODY = (2, 4, 8, 16), 800  # the instructions that all the copies may have together
LOOP_METADATA = "\n".join(
    [
        '!0 = distinct !{!0, !1}\n!1 = !{!"llvm.loop.isvectorized", i32 1}\n!3 = distinct !{!3, !1}',
        *(f'!1{n} = distinct !{{!1{n}, !1, !{{!"llvm.loop.unroll.count", i32 {n}}}}}' for n in _UNROLLED),
    ]
)


class KernelFunction(Function):
    @contextlib.contextmanager
    def forever(self, may_vectorise: bool = False) -> Iterator[str]:
        """What the CPU would vectorise is unrolled, if it is an innermost loop in which threads do not meet."""
        start = len(self.lines)
        with super().forever(may_vectorise) as end:
            yield end
        body = self.lines[start:-1]
        is_plain = not any("!llvm.loop" in line or "@llvm.nvvm." in line for line in body)
        if may_vectorise and is_plain and (fitting := [n for n in _UNROLLED if n * len(body) <= _SHORT_BODY]):
            self.lines[-1] = self.lines[-1].replace("!llvm.loop !3", f"!llvm.loop !1{fitting[-1]}")


class KernelFrame(Frame):
    def __init__(self, module: Module, kernel: Kernel, is_aligned: Callable[[Storage], bool]) -> None:
        super().__init__(KernelFunction(module))
        self.kernel, self.is_aligned = kernel, is_aligned
        self.parameters: list[Parameter] = []
        self.written = {storage for nest in kernel.nests for storage in nest.writes()}
        self._pointers: dict[Storage, Val] = {}
        self._own: dict[Storage, Val] = {}
        self._bound: dict[Symbol, Val] = {}
        self._serial = itertools.count()

    def emitter(self) -> KernelEmitter:
        return KernelEmitter(self)

    @contextlib.contextmanager
    def _at_entry(self) -> Iterator[None]:
        lines, self.f.lines = self.f.lines, self.f.slots
        yield
        self.f.lines = lines

    def bind(self, value: Val, symbol: Symbol | None = None) -> Size:
        """A symbol for an index that has just been computed."""
        self._bound[symbol := symbol or Symbol(f"$c{next(self._serial):04}")] = value
        return as_size(symbol)

    def symbol(self, symbol: Symbol, type_: str) -> Val:
        return self._bound.get(symbol) or super().symbol(symbol, type_)

    def _slot(self, key: Symbol | Storage, type_: str) -> Val:
        """A variable begins with the value that it has on the host."""
        if key not in self._slots:
            assert isinstance(key, Symbol)
            self.parameters.append((key, type_))
            with self._at_entry():
                self._slots[key] = self.f.variable(from_word(self.f, self.f.parameter("i64"), type_)).pointer
        return self._slots[key]

    def global_pointer(self, storage: Storage) -> Val:
        if storage not in self._pointers:
            # LLVM moves the accesses of a `noalias` pointer across barriers.
            promise = "noalias readonly" if storage not in self.written else "noalias" * (self.kernel.team < 2)
            if storage not in self.written and self.is_aligned(storage) and _is_whole_vectors(storage):
                promise += f" align {VECTOR_BYTES}"
            self.parameters.append(storage)
            self._pointers[storage] = self.f.parameter("ptr", promise)
        return self._pointers[storage]

    def pointer(self, storage: Storage) -> Val:
        if storage not in self.kernel.private:
            return self.global_pointer(storage)
        if storage not in self._own:
            with self._at_entry():
                self._own[storage] = self._own_memory(storage)
        return self._own[storage]

    def _own_memory(self, storage: Storage) -> Val:
        f, kernel = self.f, self.kernel
        size = padded_bytes(storage, kernel.private[storage])
        if kernel.team == 1 or storage in kernel.replicated:
            return f.slot(f"[{size} x i8]", None, VECTOR_BYTES)
        team = f.binary("udiv", special(f, "tid.x"), kernel.team)
        return f.offset(self.shared(size * (kernel.block // kernel.team)), f.binary("mul", team, size))

    def shared(self, size: int) -> Val:
        """New bytes of the block's shared memory. Kernels that name the same variable do not share its contents."""
        name = f"shared_{next(self._serial)}_{size}"
        definition = f"@{name} = internal addrspace(3) global [{size} x i8] undef, align {VECTOR_BYTES}"
        self.f.module.declarations[name] = definition
        return Val("ptr", f"addrspacecast (ptr addrspace(3) @{name} to ptr)")

    def local_address(self, access: Access) -> Size:
        """From where `pointer` points."""
        if access.storage not in self.kernel.private:
            return access.address
        return sizes.substitute(access.address, {row.index: 0 for row in self.kernel.rows})


def _is_whole_vectors(storage: Storage) -> bool:
    """Told of its alignment, LLVM joins nearby loads, and reads all of the vector that they are in."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(storage.shape, storage.strides))
    return span == storage.count and storage.count * storage.dtype.itemsize % VECTOR_BYTES == 0


class KernelEmitter(libm.DeviceEmitter):
    def __init__(self, frame: KernelFrame) -> None:
        super().__init__(frame.f, frame)
        self._frame = frame

    def address(self, access: Access, point: Point) -> Val:
        return super().address(Access(access.storage, self._frame.local_address(access)), point)
