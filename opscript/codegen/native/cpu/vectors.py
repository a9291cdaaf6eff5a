"""Vectors in the CPU's memory: contiguous, strided or gathered, with masked ends."""

from __future__ import annotations

from collections.abc import Sequence

from opscript.codegen.native import llvm
from opscript.codegen.native.cpu.analysis import SMALL_STRIDES
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.emit.emitter import Emitter, Environment, Point
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.llvm import Function, Val, i32, vector, vector_of
from opscript.codegen.native.plan import stride_along
from opscript.types.dtypes import DType


class VectorEmitter(Emitter):
    def __init__(self, f: Function, environment: Environment, target: Target) -> None:
        super().__init__(f, environment)
        self.target = target

    def _scale(self, expr: Expr, x: Val, power: Val) -> Val:
        f, width = self.f, expr.dtype.itemsize * 8
        if self.target.has("avx512vl") and x.lanes * width in (128, 256, 512):
            name = f"llvm.x86.avx512.mask.scalef.p{'s' if width == 32 else 'd'}.{x.lanes * width}"
            everything, rounding = Val(f"i{max(x.lanes, 8)}", "-1"), [i32(4)] * (x.lanes * width == 512)
            return f.call(x.type, name, x, power, x, everything, *rounding)
        return super()._scale(expr, x, power)

    def mask(self, point: Point) -> Val:
        if isinstance(point.active, Val):
            return point.active
        return vector_of("i1", [int(lane < point.active) for lane in range(point.lanes)])

    def _read(self, pointer: Val, access: Access, point: Point) -> Val:
        f, dtype = self.f, access.storage.element
        element, stride = llvm.memory_type(dtype), stride_along(access.address, point.axis) if point.axis else 0
        if not pointer.lanes:
            if stride == 0:
                return super()._read(pointer, access, point)
            if stride == 1:
                return self._load_run(pointer, dtype, point)
            if stride == -1 and point.is_full:
                run = self._load_run(f.offset(pointer, 1 - point.lanes, element), dtype, point)
                return f.shuffle(run, None, range(point.lanes)[::-1])
            if isinstance(stride, int) and stride in SMALL_STRIDES and point.is_full:
                return self._load_strided(pointer, dtype, point, stride)
        type_, pointers = vector(element, point.lanes), f.offset(pointer, self._steps(access.address, point), element)
        name = f"llvm.masked.gather.{llvm.suffix(type_)}.{llvm.suffix(pointers.type)}"
        return f.call(type_, name, pointers, i32(dtype.itemsize), self.mask(point), Val(type_, "zeroinitializer"))

    def _load_run(self, pointer: Val, dtype: DType, point: Point) -> Val:
        f, element, count = self.f, llvm.memory_type(dtype), point.active
        if isinstance(count, int) and count.bit_count() <= 2:  # plain loads, which LLVM can keep in registers
            run = f.load(vector(element, count), pointer, align=dtype.itemsize)
            return run if point.is_full else f.shuffle(run, None, [min(lane, count) for lane in range(point.lanes)])
        type_ = vector(element, point.lanes)
        name = f"llvm.masked.load.{llvm.suffix(type_)}.p0"
        return f.call(type_, name, pointer, i32(dtype.itemsize), self.mask(point), Val(type_, "zeroinitializer"))

    def _load_strided(self, pointer: Val, dtype: DType, point: Point, stride: int) -> Val:
        """Whole vectors that cover the elements and nothing past the last, shuffled together."""
        f, element, lanes = self.f, llvm.memory_type(dtype), point.lanes
        found, last = None, (lanes - 1) * stride
        for start in range(0, last + 1, lanes):
            start = min(start, last + 1 - lanes)
            run = self._load_run(f.offset(pointer, start, element), dtype, point)
            picks = [
                lanes + lane * stride - start if 0 <= lane * stride - start < lanes else lane for lane in range(lanes)
            ]
            found = f.shuffle(found or run, run, picks)
        assert found is not None
        return found

    def _write(self, pointer: Val, value: Val, access: Access, point: Point) -> None:
        f, dtype, count = self.f, access.storage.element, point.active
        element, value = llvm.memory_type(dtype), f.splat(value, point.lanes)
        if point.axis is None:
            super()._write(pointer, value, access, point)
        elif stride_along(access.address, point.axis) != 1:
            pointers = f.offset(pointer, self._steps(access.address, point), element)
            name = f"llvm.masked.scatter.{llvm.suffix(value.type)}.{llvm.suffix(pointers.type)}"
            f.call("void", name, value, pointers, i32(dtype.itemsize), self.mask(point))
        elif isinstance(count, int) and count.bit_count() <= 2:
            f.store(value if point.is_full else f.shuffle(value, None, range(count)), pointer, align=dtype.itemsize)
        else:
            name = f"llvm.masked.store.{llvm.suffix(value.type)}.p0"
            f.call("void", name, value, pointer, i32(dtype.itemsize), self.mask(point))

    def transpose(self, rows: Sequence[Val]) -> list[Val]:
        """A square of vectors, turned. Each round swaps the off-diagonal blocks of one size."""
        turned, count, block = list(rows), len(rows), 1
        while block < count:
            low = [lane if not lane & block else count + lane - block for lane in range(count)]
            high = [lane + block if not lane & block else count + lane for lane in range(count)]
            for row in (row for row in range(count) if not row & block):
                pair = turned[row], turned[row + block]
                turned[row], turned[row + block] = self.f.shuffle(*pair, low), self.f.shuffle(*pair, high)
            block *= 2
        return turned
