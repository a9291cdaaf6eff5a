"""One nest as an LLVM function: loops in blocks of registers, with the ragged ends masked."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opscript.codegen.native import llvm
from opscript.codegen.native.cpu import bitonic
from opscript.codegen.native.cpu.blocking import BlockedNest
from opscript.codegen.native.cpu.stores import Write, store_all
from opscript.codegen.native.cpu.target import Target
from opscript.codegen.native.cpu.vectors import VectorEmitter
from opscript.codegen.native.cpu.words import WordEmitter, reducer_for
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.emit.folds import Folder
from opscript.codegen.native.emit.reducers import Reducer, State, leaders
from opscript.codegen.native.expressions import Access, Expr, has_position, own_cost
from opscript.codegen.native.llvm import UNLIKELY, Effort, Function, Module, Val, Variable, i64, vector_of
from opscript.codegen.native.passes.fusion import epilogue_length
from opscript.codegen.native.plan import (
    Compaction,
    Fold,
    Home,
    Loop,
    Map,
    Reduction,
    Scan,
    Scatter,
    Sort,
    Storage,
    TopK,
    as_size,
    stride_along,
)
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

BEGIN, END = Symbol("$begin", 0), Symbol("$end", 0)


class Kernel(NamedTuple):
    """A function that returns whether a check failed. Its parameters are storages, and symbols with their types."""

    name: str
    parameters: list[Storage | tuple[Symbol, str]]


class Piece(NamedTuple):
    """One register's worth of a loop."""

    start: Size
    active: int | Val = 1


def emit_kernel(module: Module, member: BlockedNest, target: Target, depth: int = 0, is_aligned: bool = True) -> Kernel:
    """With a `depth`, the loops before that one are parameters, and that one runs from BEGIN to END.

    If it `is_aligned`, BEGIN is a whole number of the loop's steps, and so is END unless the loop ends there.
    """
    nest = member.nest
    count, loops = sizes.product(loop.extent for loop in (*nest.loops, *nest.inner)), nest.loops[max(depth - 1, 0) :]
    if not is_aligned:
        index = loops[0].index
        loops[0] = Loop(index, as_size(END) - as_size(BEGIN))
        nest = nest.reindexed({index: as_size(index) + as_size(BEGIN)}, loops, nest.inner)
    writer = _KernelWriter(module, member._replace(nest=nest), loops, bool(depth) and is_aligned, target)
    writer.write()
    is_small = isinstance(count, int) and count <= target.tuning.inlined_elements
    name = module.add(writer.f, None, "alwaysinline" if is_small else "noinline")
    if _gains_by_passes(member):
        module.efforts[name] = Effort.FULL
    return Kernel(name, writer.parameters)


def _gains_by_passes(member: BlockedNest) -> bool:
    """Whether it has what only LLVM's optimiser sees to: scalar loops, a fill, or dear work to move out of a loop."""
    nest, blocking = member
    if blocking.vector is None or type(nest) not in (Map, Reduction):
        return True
    is_fill = not nest.loads()
    is_interleaved = blocking.jam is not None and not nest.inner and blocking.rows != blocking.lanes
    dear = (expr for expr in nest.parts() if own_cost(expr) > 1 or expr.op == "intrinsic")
    return is_fill or is_interleaved or any(blocking.vector not in expr.symbols for expr in dear)


class _KernelWriter:
    def __init__(self, module: Module, member: BlockedNest, loops: list[Loop], is_tiled: bool, target: Target) -> None:
        nest, self.blocking = member
        self.f, self.nest, self.target = Function(module, "i1"), nest, target
        self.axis, self.lanes, self.unroll, self.jam, self.rows = self.blocking
        self.loops, self.tiled = loops, loops[0].index if is_tiled else None
        self.parameters: list[Storage | tuple[Symbol, str]] = []
        self.known: dict[Storage | Symbol, Val] = {}
        self.targets = [store.target for store in nest.stores]
        self.failed = self.f.variable(llvm.FALSE)
        self.is_across = self.axis in [loop.index for loop in self.loops]
        self.leader = {} if isinstance(nest, Fold) else leaders(nest)
        self.reducers = {expr: reducer_for(self.f, expr, nest, target) for expr in self.leader.values()}

    def symbol(self, symbol: Symbol, type_: str) -> Val:
        if symbol not in self.known:
            self.parameters.append((symbol, type_))
            self.known[symbol] = self.f.parameter(type_)
        return self.known[symbol]

    def pointer(self, storage: Storage) -> Val:
        if storage not in self.known:
            self.parameters.append(storage)
            self.known[storage] = self.f.parameter("ptr", "noalias")
        return self.known[storage]

    def emitter(self) -> VectorEmitter:
        return WordEmitter(self.f, self, self.target)

    def write(self) -> None:
        blocked = [loop for index in (self.axis, self.jam) for loop in self.loops if loop.index == index]
        plain = [loop for loop in self.loops if loop not in blocked]
        is_product = bool(self.nest.inner)  # there, the vector operand's panel should stay in cache
        self._descend([*plain, *(blocked if is_product else blocked[::-1])], [[Point()]], self._body)
        self.f.do(f"ret {self.failed.get()}")

    def _descend(
        self, loops: Sequence[Loop], block: list[list[Point]], body: Callable[[list[list[Point]]], None]
    ) -> None:
        """Open the loops. A block has a row for each jammed index, and in it a point for each vector."""
        if not loops:
            return body(block)
        loop = loops[0]
        for pieces in self._pieces(loop, block[0][0]):
            if loop.index == self.axis:
                inner = [
                    [row[0].at(self.axis, s)._replace(axis=self.axis, lanes=self.lanes, active=n) for s, n in pieces]
                    for row in block
                ]
            else:
                inner = [[point.at(loop.index, piece.start) for point in row] for piece in pieces for row in block]
            self._descend(loops[1:], inner, body)

    def _pieces(self, loop: Loop, point: Point) -> Iterator[list[Piece]]:
        """Emit a loop's main part and its ragged end, yielding inside each the pieces of one pass."""
        f, is_tiled = self.f, loop.index == self.tiled
        width = self.lanes if loop.index == self.axis else 1
        step, extent = self.blocking.step(loop.index), sizes.substitute(loop.extent, point.indices)
        begin, end = (as_size(BEGIN), as_size(END)) if is_tiled else (0, extent)
        for counter in self._count(begin // step, end // step):
            yield [Piece(counter * step + at, width) for at in range(0, step, width)]
        if step == 1 or extent % step == 0:
            return
        if isinstance(extent, int):
            rest = [Piece(at, min(width, extent - at)) for at in range(extent - extent % step, extent, width)]
            with f.when(f.compare("eq", self.emitter().size(end), extent)):
                yield rest
            return
        for counter in self._count(end // step * (step // width), (end + width - 1) // width):
            left = self.emitter().size(sizes.minimum(end - counter * width, width))
            remaining = f.splat(f.convert("trunc", left, "i32"), width)
            yield [
                Piece(counter * width, f.compare("slt", vector_of("i32", range(width)), remaining) if width > 1 else 1)
            ]

    def _count(self, begin: Size, end: Size) -> Iterator[Size]:
        if isinstance(begin, int) and isinstance(end, int) and end - begin <= 1:
            yield from range(begin, end)
            return
        emitter = self.emitter()
        with self.f.count(emitter.size(begin), emitter.size(end)) as counter:
            symbol = Symbol(f"$c{len(self.known):04}")
            self.known[symbol] = counter
            yield as_size(symbol)

    def _body(self, block: list[list[Point]]) -> None:
        points = [point for row in block for point in row]
        emitter = self.emitter()
        match self.nest:
            case Sort() as nest:
                for point in points:
                    self._sort(nest, point)
            case TopK() as nest:
                for point in points:
                    self._top(nest, point)
            case Fold() as nest:
                self._fold(nest, emitter, block)
                self._finish(emitter, points)
            case Scan():
                self._reduce(block)
            case Reduction() if self._loops_over_epilogue(block):
                self._finish_by_rows(block, self._reduce(block))
            case Reduction():
                for point, states in zip(points, self._reduce(block)):
                    self._provide(emitter, point, states)
                self._finish(emitter, points)
            case _ if self.jam and len(points) == self.lanes and points[0].is_full:
                self._turned_square(emitter, points)
            case _:
                self._finish(emitter, points)

    def _loops_over_epilogue(self, block: list[list[Point]]) -> bool:
        return self.is_across and len(block) > 1 and epilogue_length(self.nest) > self.target.tuning.unrolled_epilogue

    def _finish_by_rows(self, block: list[list[Point]], totals: list[dict[Expr, State]]) -> None:
        """The totals wait on the stack, so that a long epilogue is written once and has the registers to itself."""
        f, jam, width = self.f, self.jam, len(block[0])
        assert jam is not None
        waiting = {}
        for expr, leader in self.leader.items():
            results = [self.reducers[leader].result(states[leader], expr) for states in totals]
            type_ = results[0].type
            waiting[expr] = type_, f.slot(f"[{len(results)} x {type_}]")
            for at, result in enumerate(results):
                f.store(result, f.offset(waiting[expr][1], at, type_))
        for row in self._count(0, len(block)):
            emitter, points = self.emitter(), [point.at(jam, point.indices[jam] + row) for point in block[0]]
            for (at, point), (expr, (type_, array)) in itertools.product(enumerate(points), waiting.items()):
                emitter.provide(expr, point, f.load(type_, f.offset(array, emitter.size(row * width + at), type_)))
            emitter.prepare(self.nest.roots, points)
            self._finish(emitter, points)

    def _provide(self, emitter: VectorEmitter, point: Point, states: dict[Expr, State]) -> None:
        for expr, leader in self.leader.items():
            emitter.provide(expr, point, self.reducers[leader].result(states[leader], expr))

    def _finish(self, emitter: VectorEmitter, points: Sequence[Point]) -> None:
        # Every load comes before any store, since a nest may update memory in place.
        if not self.nest.inner and not self.jam:
            emitter.prepare(self.nest.roots, points)
        values = [[emitter.value(store.value, point) for store in self.nest.stores] for point in points]
        self._test_conditions(emitter, points)
        writes = [Write(*each, point) for point, row in zip(points, values) for each in zip(self.targets, row)]
        if not isinstance(self.nest, Scatter | Compaction):
            return store_all(emitter, writes)
        offset = self.nest.stores[0].value.args[1]
        for write in writes:
            emitter.store(*write, emitter.value(offset, write.point))

    def _test_conditions(self, emitter: VectorEmitter, points: Sequence[Point]) -> None:
        f = self.f
        for point in points:
            for condition, _ in self.nest.checks:
                fails = emitter.value(~condition, point)
                fails = f.binary("and", fails, emitter.mask(point)) if fails.lanes else fails
                self.failed.set(f.binary("or", self.failed.get(), f.any(fails)))

    def _turned_square(self, emitter: VectorEmitter, points: Sequence[Point]) -> None:
        """A square block, where what is contiguous along the rows is moved that way and transposed in registers."""
        axis, jam, corner = self.axis, self.jam, points[0]
        assert axis is not None and jam is not None
        columns = [corner.at(axis, corner.indices[axis] + lane)._replace(axis=jam) for lane in range(self.lanes)]

        def turns(address: Size) -> bool:
            return stride_along(address, jam) == 1 and stride_along(address, axis) not in (0, 1)

        for load in self.nest.loads():
            if turns(load.data.address) and not load.args:
                for point, row in zip(points, emitter.transpose([emitter.load(load.data, each) for each in columns])):
                    emitter.provide(load, point, row)
        results = [
            [self.f.splat(emitter.value(value, point), self.lanes) for point in points] for _, value in self.nest.stores
        ]
        self._test_conditions(emitter, points)
        for (target, _), rows in zip(self.nest.stores, results):
            for point, row in zip(columns, emitter.transpose(rows)) if turns(target.address) else zip(points, rows):
                emitter.store(target, row, point)

    def _reduce(self, block: list[list[Point]]) -> list[dict[Expr, State]]:
        """Run the inner loops. Gives the results for each point of the block."""
        f, lanes = self.f, self.lanes if self.axis else 0
        width = len(block[0]) if self.is_across or not self.axis else self.unroll
        registers: list[list[dict[Expr, list[Variable]]]] = [
            [{e: list(map(f.variable, r.identity(lanes))) for e, r in self.reducers.items()} for _ in range(width)]
            for _ in block
        ]

        def read(cell: dict[Expr, list[Variable]]) -> dict[Expr, State]:
            return {expr: tuple(part.get() for part in parts) for expr, parts in cell.items()}

        def accumulate(inner: list[list[Point]]) -> None:
            emitter = self.emitter()
            self._fetch_ahead(emitter, inner[0][0])
            if not self.jam and not isinstance(self.nest, Scan):
                emitter.prepare([arg for each in self.reducers for arg in each.args], inner[0])
            for points, cells in zip(inner, registers):
                for point, cell in zip(points, cells):
                    for expr, state in read(cell).items():
                        for part, value in zip(cell[expr], self._step(emitter, self.reducers[expr], state, point)):
                            part.set(value)
                    if isinstance(self.nest, Scan):
                        self._provide(emitter, point, read(cell))
                        self._finish(emitter, [point])

        inner = sorted(self.nest.inner, key=lambda loop: loop.index == self.axis)
        self._descend(inner, block, accumulate)
        states = [[read(cell) for cell in cells] for cells in registers]
        if self.is_across or not self.axis:
            return [cell for cells in states for cell in cells]
        return [{e: r.fold([cell[e] for cell in cells]) for e, r in self.reducers.items()} for cells in states]

    def _fold(self, nest: Fold, emitter: VectorEmitter, block: list[list[Point]]) -> None:
        points, end = [point for row in block for point in row], self.f.label()
        folder = Folder(nest, emitter, points)
        for point, (is_running, *_) in zip(points, folder.states):
            if nest.stops and not point.is_full:
                is_running.set(emitter.mask(point))

        def step(inner: list[list[Point]]) -> None:
            folder.step(self.emitter(), [point for row in inner for point in row])
            if nest.stops:
                self.f.jump_unless(folder.is_running(), end, "")

        self._descend(nest.inner, block, step)
        self.f.place(end)
        folder.finish(emitter, points)

    def _fetch_ahead(self, emitter: VectorEmitter, point: Point) -> None:
        """While the blocks of rows work through one panel of weights, each brings in a share of the next."""
        if not (self.is_across and self.axis and self.jam):
            return
        inner, width = self.nest.inner, self.lanes * self.unroll
        for storage, address in self.far_panels:
            panel = sizes.product(extent for _, extent in inner) * width
            # Each step asks for one vector, so it takes as many blocks as a row has vectors.
            within = sum(stride_along(address, r) // self.unroll * as_size(r) for r, _ in inner)
            share = self._block_number(address) % self.unroll * (panel // self.unroll)
            start = sizes.substitute(address, {r: 0 for r, _ in inner})
            pointer = emitter.address(Access(storage, start + panel + share + within), point)
            self.f.call("void", "llvm.prefetch.p0", pointer, llvm.i32(0), llvm.i32(2), llvm.i32(1))

    @functools.cached_property
    def far_panels(self) -> list[Access]:
        """The packed weights that are too many to stay in a near cache."""
        last, far = self.nest.inner[-1].index, self.target.tuning.far_elements
        return [
            Access(storage, address)
            for storage, address in (load.data for load in self.nest.loads())
            if storage.home is Home.FROZEN and sizes.bounds(storage.count)[0] > far
            if self.axis in sizes.symbols(address) and stride_along(address, last) == self.lanes * self.unroll
        ]

    def _block_number(self, address: Size) -> Size:
        """Among the blocks that read one panel."""
        number: Size = 0
        for index, extent in self.nest.loops:
            if index not in sizes.symbols(address):
                step = self.blocking.step(index)
                number = number * ((extent + step - 1) // step) + as_size(index) // step
        return number

    def _step(self, emitter: VectorEmitter, reducer: Reducer, state: State, point: Point) -> State:
        f, lanes = self.f, state[0].lanes
        operands = [f.splat(emitter.value(arg, point), lanes) for arg in reducer.expr.args]
        position = state[-1]
        if reducer.has_position:
            position = f.splat(f.convert("trunc", emitter.size(point.indices[self.nest.inner[0].index]), "i32"), lanes)
            if lanes and not self.is_across:
                position = f.binary("add", position, vector_of("i32", range(lanes)))
        updated = reducer.step(state, operands, position)
        if self.is_across or point.is_full:
            return updated
        return tuple(f.select(emitter.mask(point), new, old) for new, old in zip(updated, state))

    def _sort(self, nest: Sort, row: Point) -> None:
        emitter, (loop,), ((place, _),) = self.emitter(), nest.inner, nest.stores
        start = emitter.address(place, row.at(loop.index, 0))
        bitonic.emit_sort(self.f, self.target, start, emitter.size(loop.extent), nest.words, nest.block)

    def _top(self, nest: TopK, row: Point) -> None:
        """Keep the best items so far in order. A vector is looked into only if a lane beats the worst of them."""
        f, (loop,), (reducer,) = self.f, self.nest.inner, self.reducers.values()
        element, count = llvm.register_type(reducer.dtype), self.emitter().size(nest.count)
        room = self.target.tuning.lowering.max_top
        values, positions = f.slot(f"[{room} x {element}]"), f.slot(f"[{room} x i64]")
        staged = f.slot(f"[{self.lanes * self.unroll} x {element}]")
        held, worst = f.variable(i64(0)), f.variable(reducer.identity(0)[0])

        def insert(value: Val, position: Val) -> None:
            has_room = f.compare("slt", held.get(), count)
            with f.when(f.binary("or", has_room, reducer.beats(value, worst.get()))):
                held.set(f.binary("add", held.get(), f.convert("zext", has_room, "i64")))
                place = f.variable(f.binary("sub", held.get(), 1))
                with f.forever() as end:
                    before = f.binary("sub", place.get(), 1)
                    f.jump_if(f.compare("slt", before, 0), end, "")
                    f.jump_unless(reducer.beats(value, f.load(element, f.offset(values, before, element))), end, "")
                    for array, type_ in ((values, element), (positions, "i64")):
                        f.store(f.load(type_, f.offset(array, before, type_)), f.offset(array, place.get(), type_))
                    place.set(before)
                f.store(value, f.offset(values, place.get(), element))
                f.store(position, f.offset(positions, place.get(), "i64"))
                worst.set(f.load(element, f.offset(values, f.binary("sub", held.get(), 1), element)))

        def scan(block: list[list[Point]]) -> None:
            emitter, (points,) = self.emitter(), block
            vectors = [f.splat(emitter.value(reducer.expr.args[0], point), self.lanes) for point in points]
            has_room, threshold = f.compare("slt", held.get(), count), f.splat(worst.get(), self.lanes)
            wide = f"i{max(self.lanes * len(points), 64)}"
            hits: list[Val] = []
            for at, (point, vector) in enumerate(zip(points, vectors)):
                wins = f.binary("or", reducer.beats(vector, threshold), f.splat(has_room, self.lanes))
                bits = f.convert("zext", f.bits(f.binary("and", wins, emitter.mask(point))), wide)
                hits.append(f.binary("or", f.binary("shl", bits, at * self.lanes), hits[-1] if hits else 0))
            start = emitter.size(points[0].indices[loop.index])
            with f.when(f.compare("ne", hits[-1], 0), UNLIKELY):
                for at, vector in enumerate(vectors):
                    f.store(vector, f.offset(staged, at * self.lanes, element), align=1)
                pending = f.variable(hits[-1])
                with f.forever() as end:
                    lane = f.convert("trunc", f.intrinsic("cttz", pending.get(), llvm.TRUE), "i64")
                    insert(f.load(element, f.offset(staged, lane, element)), f.binary("add", start, lane))
                    pending.set(f.binary("and", pending.get(), f.binary("sub", pending.get(), 1)))
                    f.jump_if(f.compare("eq", pending.get(), 0), end, "")

        self._descend([loop], [[row]], scan)
        for rank in self._count(0, nest.count):
            emitter, point = self.emitter(), row.at(loop.index, rank)
            for expr in self.leader:
                array, type_ = (positions, "i64") if has_position(expr) else (values, element)
                emitter.provide(expr, point, f.load(type_, f.offset(array, emitter.size(rank), type_)))
            self._finish(emitter, [point])
