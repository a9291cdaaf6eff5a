"""128-bit loads and stores, which must be aligned. What cannot be proved of that, the host tests at each launch."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from opscript.codegen.native import expressions, llvm
from opscript.codegen.native.cuda.frames import KernelEmitter, KernelFrame
from opscript.codegen.native.cuda.nests import is_linear
from opscript.codegen.native.cuda.target import VECTOR_BYTES, Context
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.expressions import Access, Expr
from opscript.codegen.native.llvm import Val
from opscript.codegen.native.plan import Loop, stride_along
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_WIDEST = 8
_LONG_BODY = 400  # instructions, past which memory is not what a kernel waits for


class Vectors:
    """`known` are the symbols whose values may be relied on. `remainders` collects what must then be 0."""

    def __init__(self, frame: KernelFrame, context: Context, known: Collection[Symbol]) -> None:
        self.frame, self.context, self._known = frame, context, known
        self.remainders: dict[Size, None] = {}

    def width(self, loop: Loop, roots: Sequence[Expr], stores: Sequence[Access]) -> int:
        """How many neighbouring indices of a loop each thread should take."""
        loads = [each.data for each in expressions.walk(roots) if each.op == "load" and not each.args]
        runs = [access for access in (*stores, *loads) if stride_along(access.address, loop.index) == 1]
        if not runs or expressions.cost(roots) > _LONG_BODY:
            return 1
        width = min(VECTOR_BYTES // max(access.storage.element.itemsize for access in runs), _WIDEST)
        needs = [self._needs(access, loop.index, width) for access in stores or runs[:1]]
        return width if self._relies_on([self._multiple(loop.extent, width), *needs]) else 1

    def _relies_on(self, needs: Sequence[list[Size] | None]) -> bool:
        if None in needs:
            return False
        self.remainders.update((remainder, None) for each in needs for remainder in each or ())
        return True

    def _needs(self, access: Access, index: Symbol, width: int) -> list[Size] | None:
        address, is_own = self.frame.local_address(access), access.storage in self.frame.kernel.private
        if stride_along(address, index) != 1 or not is_linear(address, index):
            return None
        if not (is_own or self.frame.is_aligned(access.storage)):
            return None
        return self._multiple(sizes.substitute(address, {index: 0}), width)

    def _multiple(self, size: Size, width: int) -> list[Size] | None:
        """The remainders that must be 0 for a size to be a multiple; None if it is not likely to be one."""
        found: list[Size] = []
        for monomial, factor in sizes.terms(size).items():
            if factor % width == 0:
                continue
            atoms = tuple(atom for atom in monomial if sizes.symbols(sizes.Sym({(atom,): 1})) <= set(self._known))
            fixed = sizes.from_terms({atoms: factor})
            if atoms and self.context.plan.example(fixed) % width == 0:
                found.append(fixed % width)
            elif len(monomial) == 1 and isinstance(atom := monomial[0], sizes.Apply) and atom.name in ("min", "max"):
                left, right = self._multiple(atom.left, width), self._multiple(atom.right, width)
                if left is None or right is None:
                    return None
                found += left + right
            else:
                return None
        return found

    def load(self, emitter: KernelEmitter, roots: Sequence[Expr], index: Symbol, points: Sequence[Point]) -> None:
        """Fetch whatever lies side by side at these points, which differ in one index."""
        f, width = emitter.f, len(points)
        for load in (each for each in expressions.walk(roots) if each.op == "load" and not each.args):
            if width > 1 and self._relies_on([self._needs(load.data, index, width)]):
                dtype = load.dtype
                type_ = llvm.vector(llvm.memory_type(dtype), width)
                found = f.load(type_, emitter.address(load.data, points[0]), align=width * dtype.itemsize)
                for lane, point in enumerate(points):
                    emitter.provide(load, point, emitter.from_memory(f.lane(found, lane), dtype))

    def store(self, emitter: KernelEmitter, target: Access, values: Sequence[Val], first: Point) -> None:
        if len(values) == 1:
            return emitter.store(target, values[0], first)
        f, dtype = emitter.f, target.storage.element
        whole = Val(llvm.vector(llvm.memory_type(dtype), len(values)), "poison")
        for lane, value in enumerate(values):
            whole = f.op(whole.type, f"insertelement {whole}, {f.convert('zext', value, whole.element)}, i32 {lane}")
        f.store(whole, emitter.address(target, first), align=len(values) * dtype.itemsize)
