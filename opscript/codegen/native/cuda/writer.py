"""A scheduled kernel as an LLVM function."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from opscript.codegen.native import llvm
from opscript.codegen.native.cuda import ordering
from opscript.codegen.native.cuda.frames import LOOP_METADATA, KernelFrame, Parameter
from opscript.codegen.native.cuda.kernels import GRID, Kernel
from opscript.codegen.native.cuda.loops import Skeleton
from opscript.codegen.native.cuda.nests import AtomicScatter, Merge, SortedScatter, count_of
from opscript.codegen.native.cuda.passes import extents_at, points_at, stepping
from opscript.codegen.native.cuda.phases import Phase
from opscript.codegen.native.cuda.target import Context, divided_up
from opscript.codegen.native.cuda.teams import Team, special
from opscript.codegen.native.cuda.vectors import Vectors
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.llvm import Module, Val, i64
from opscript.codegen.native.passes.variables import set_by
from opscript.codegen.native.plan import (
    Compute,
    Fold,
    Map,
    Nest,
    Reduction,
    Scan,
    Scatter,
    Sort,
    Storage,
    TopK,
    all_steps,
)
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_LEAST_VECTORS = 1024  # of a pointwise kernel; with fewer, more threads are worth more than wider ones


class Written(NamedTuple):
    number: int  # the kernel's name is `name_of(number)`
    parameters: list[Parameter]
    blocks: Size
    remainders: list[Size]  # it may be launched only if all are 0


def name_of(number: int) -> str:
    return f"kernel{number}"


class Kernels:
    """The module of all a plan's kernels. Those with the same text are one. `flag` is set by a check that fails."""

    def __init__(self, context: Context, is_aligned: Callable[[Storage], bool], flag: Storage) -> None:
        self.module, self.context, self.is_aligned, self.flag = Module(), context, is_aligned, flag
        self.module.loop_metadata = LOOP_METADATA
        self._numbers: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def variants(self, kernel: Kernel) -> list[Written]:
        """The last may always be launched."""
        symbols = set().union(*(nest.free_symbols() for nest in kernel.nests)) - {row.index for row in kernel.rows}
        symbols -= {symbol for step in all_steps(kernel.steps) for symbol in set_by(step)}
        first = self._write(kernel, symbols)
        return [first, self._write(kernel, ())] if first.remainders else [first]

    def _write(self, kernel: Kernel, known: Collection[Symbol]) -> Written:
        frame = KernelFrame(self.module, kernel, self.is_aligned)
        frame.written.add(self.flag)
        vectors = Vectors(frame, self.context, known)
        threads = _Writer(frame, vectors, self.flag).write()
        f = frame.f
        text = "\n".join([*f.signature, str(kernel.block), *f.slots, *f.lines])
        if text not in self._numbers:
            self._numbers[text], f.result = len(self), "ptx_kernel void"
            self.module.add(f, name_of(self._numbers[text]), f'convergent "nvvm.maxntid"="{kernel.block}"')
        return Written(
            self._numbers[text], frame.parameters, divided_up(threads, kernel.block), list(vectors.remainders)
        )


class _Writer:
    def __init__(self, frame: KernelFrame, vectors: Vectors, flag: Storage) -> None:
        self.f, self.frame, self.kernel, self.vectors, self.flag = frame.f, frame, frame.kernel, vectors, flag
        f, kernel = self.f, frame.kernel
        within = special(f, "tid.x")
        f.call("void", "llvm.assume", f.compare("ult", within, kernel.block))
        self.thread = f.binary("add nsw nuw", f.binary("mul nsw nuw", special(f, "ctaid.x"), kernel.block), within)
        size = max(kernel.team, 1)
        self.team = Team(f, size, f.binary("urem", within, size), frame.shared)

    def write(self) -> Size:
        """Returns how many threads it needs."""
        threads = self._write_pointwise() if self.kernel.team == GRID else self._write_rows()
        self.f.do("ret void")
        return threads

    def _leave_unless_below(self, number: Val, count: Size) -> None:
        with self.f.when(self.f.compare("uge", number, self.frame.emitter().size(count))):
            self.f.finish("ret void")

    def _write_pointwise(self) -> Size:
        (nest,) = self.kernel.nests
        phase = Phase(self.frame, self.vectors, nest, self.flag)
        width = phase.map_width(_LEAST_VECTORS) if isinstance(nest, Map) else 1
        count = sizes.product(extents_at(nest.loops, Point(), width))
        self._leave_unless_below(self.thread, count)
        points = points_at(self.frame, nest.loops, Point(), self.thread, width)
        match nest:
            case Merge():
                ordering.merge(phase, *points)
            case SortedScatter():
                ordering.scatter_sorted(phase, *points)
            case AtomicScatter():
                ordering.scatter_atomically(phase, *points)
            case Scatter():
                phase.store_at(self.frame.emitter(), *points)
            case _:
                phase.store(points)
        return count

    def _write_rows(self) -> Size:
        f, frame, kernel = self.f, self.frame, self.kernel
        row = special(f, "ctaid.x") if kernel.team == kernel.block else f.binary("udiv", self.thread, kernel.team)
        self._leave_unless_below(row, count_of(kernel.rows))
        for index, value in points_at(frame, kernel.rows, Point(), row)[0].indices.items():
            frame.bind(frame.emitter().size(value), index)
        self._copy_carried(is_entering=True)
        Skeleton(frame, self._compute).run(kernel.steps)
        self._copy_carried(is_entering=False)
        return count_of(kernel.rows) * kernel.team

    def _copy_carried(self, is_entering: bool) -> None:
        f, frame, team = self.f, self.frame, self.team
        for storage in self.kernel.carried:
            access = next(each for nest in self.kernel.nests for each in nest.accesses() if each.storage is storage)
            element, start = llvm.memory_type(storage.element), access.address - frame.local_address(access)
            far = f.offset(frame.global_pointer(storage), frame.emitter().size(start), element)
            source, target = (far, frame.pointer(storage)) if is_entering else (frame.pointer(storage), far)
            with stepping(f, team.lane, i64(self.kernel.private[storage]), team.size) as index:
                f.store(f.load(element, f.offset(source, index, element)), f.offset(target, index, element))
        if self.kernel.carried and is_entering:
            team.synchronize()

    def _compute(self, step: Compute) -> None:
        unordered: list[Nest] = []  # since the last barrier
        for nest in step.nests:
            if self._conflicts(nest, unordered):
                self.team.synchronize()
                unordered = []
            self._run(nest)
            unordered.append(nest)
        if step is not self.kernel.steps[-1]:
            self.team.synchronize()

    def _conflicts(self, nest: Nest, earlier: Sequence[Nest]) -> bool:
        reads, writes = nest.reads(), nest.writes()
        met = ((each.writes() & (reads | writes)) | (each.reads() & writes) for each in earlier)
        return any(storages - self.kernel.replicated for storages in met)

    def _run(self, nest: Nest) -> None:
        phase = Phase(self.frame, self.vectors, nest, self.flag)
        match nest:
            case Map() | Fold():
                phase.map(self.team)
            case Reduction():
                phase.reduce(self.team)
            case Scan():
                phase.scan(self.team)
            case TopK():
                phase.top(self.team)
            case Sort():
                ordering.sort(phase, self.team)
            case _:
                assert isinstance(nest, Scatter)
                ordering.scatter(phase, self.team)
