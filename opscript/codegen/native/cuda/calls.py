"""The host's side of a kernel: generated calls of the driver and of cuBLAS."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from opscript.codegen.native.cuda.products import Matrix, Product
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.emit.frame import Frame, Host
from opscript.codegen.native.llvm import NULL, Function, Module, Val, i32, i64, literal
from opscript.cuda import blas, driver
from opscript.types import dtypes
from opscript.types.sizes import Size

BLOCK, BLOCK_BYTES = "{ptr, i64}", 16  # an address and a capacity
_BUFFER, _BUFFER_SIZE = 1, 2  # keys in a launch's `extra`
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_TYPES = {"float32": 68, "float64": 70}  # not TF32
_ANY_ALGORITHM = -1


class CudaHost(Host, Protocol):
    """What a host tells a call that runs on a GPU."""

    def stream(self) -> Val: ...

    def context(self) -> Val: ...

    def require(self, status: Val, check: Callable[[int], None]) -> None:
        """Unless a status is 0, end the call with the error that `check` raises for it."""

    def waiting(self) -> AbstractContextManager[None]:
        """Other threads may run during what is emitted inside, and only then."""


class Calls:
    def __init__(self, frame: Frame, host: CudaHost) -> None:
        self.f, self.frame, self.host = frame.f, frame, host

    def checked(self, name: str, *arguments: Val) -> None:
        self.host.require(self.f.call("i32", name, *arguments), driver.check)

    def launch(self, function: Val, blocks: Val, threads: int, words: Sequence[Val]) -> None:
        buffer, size = self.frame.words(words), i64(8 * len(words))
        self.checked(_launcher(self.f.module), function, blocks, i32(threads), self.host.stream(), buffer, size)

    def grow(self, block: Val, size: Val, keep: bool) -> None:
        self.checked(_grower(self.f.module), block, size, i64(keep), self.host.stream())

    def read(self, type_: str, address: Val, size: int) -> Val:
        """A number from the device's memory, once the work so far is done."""
        f, place = self.f, self.f.slot("i64")
        with self.host.waiting():
            copied = f.call("i32", "opscript.cuMemcpyDtoHAsync_v2", place, address, i64(size), self.host.stream())
            waited = f.call("i32", "opscript.cuStreamSynchronize", self.host.stream())
        self.host.require(f.select(f.compare("ne", copied, 0), copied, waited), driver.check)
        return f.load(type_, place)

    def multiply(self, product: Product, library: blas.Blas) -> None:
        f, emitter = self.f, self.frame.emitter()
        table = self.host.constant(np.array(library, np.uint64))
        handle, set_stream, multiply = (f.load("ptr", table, 8 * at) for at in range(len(library)))
        scale = dtypes.for_arithmetic(product.a.start.storage.dtype)

        def narrow(size: Size) -> Val:
            """cuBLAS refuses a negative size, and so one that does not fit."""
            wide = emitter.size(size)
            return f.select(f.compare("ult", wide, 2**31), f.convert("trunc", wide, "i32"), i32(-1))

        def operand(matrix: Matrix) -> list[Val]:
            type_ = i32(_DATA_TYPES[matrix.start.storage.dtype.name])
            return [
                emitter.address(matrix.start, Point()),
                type_,
                narrow(matrix.leading),
                emitter.size(matrix.batch_stride),
            ]

        one, zero = (f.variable(literal(number, scale)).pointer for number in (1.0, 0.0))
        arguments = [handle, i32(int(product.a.is_transposed)), i32(int(product.b.is_transposed))]
        arguments += [*map(narrow, product.sizes), one, *operand(product.a), *operand(product.b), zero]
        arguments += [
            *operand(product.c),
            narrow(product.batches),
            i32(_COMPUTE_TYPES[scale.name]),
            i32(_ANY_ALGORITHM),
        ]
        self.host.require(f.call("i32", set_stream, handle, self.host.stream()), blas.check)
        self.host.require(f.call("i32", multiply, *arguments), blas.check)


def _launcher(module: Module) -> str:
    f = Function(module, "i32")
    function, blocks, threads, stream, buffer, size = map(f.parameter, ("ptr", "i64", "i32", "ptr", "ptr", "i64"))
    with f.when(f.compare("sle", blocks, 0)):
        f.finish("ret i32 0")
    extra = Frame(f).words([i64(_BUFFER), buffer, i64(_BUFFER_SIZE), f.variable(size).pointer, NULL])
    grid = f.convert("trunc", f.intrinsic("smin", blocks, i64(2**31)), "i32")  # the driver refuses that many
    shape = grid, i32(1), i32(1), threads, i32(1), i32(1), i32(0)
    f.do(f"ret {f.call('i32', 'opscript.cuLaunchKernel', function, *shape, stream, NULL, extra)}")
    return module.add(f, None, "noinline")


def _grower(module: Module) -> str:
    """Gives a block room for so many bytes. One whose contents are kept at least doubles."""
    f = Function(module, "i32")
    block, size, keeps, stream = map(f.parameter, ("ptr", "i64", "i64", "ptr"))
    old, capacity, place = f.load("ptr", block), f.load("i64", block, 8), f.slot("ptr")
    with f.when(f.compare("ule", size, capacity)):
        f.finish("ret i32 0")

    def attempt(name: str, *arguments: Val) -> None:
        with f.when(f.compare("ne", status := f.call("i32", f"opscript.{name}", *arguments, stream), 0)):
            f.finish(f"ret {status}")

    size = f.intrinsic("umax", size, f.binary("mul", capacity, f.binary("shl", keeps, 1)))
    attempt("cuMemAllocAsync", place, size)
    f.store(f.load("ptr", place), block)
    f.store(size, block, 8)
    with f.when(f.compare("ne", old, NULL)):
        with f.when(f.compare("ne", keeps, 0)):
            attempt("cuMemcpyDtoDAsync_v2", f.load("ptr", place), old, capacity)
        attempt("cuMemFreeAsync", old)
    f.do("ret i32 0")
    return module.add(f, None, "noinline")
