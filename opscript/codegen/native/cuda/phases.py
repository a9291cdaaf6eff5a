"""One nest as the threads of a team run it: maps, reductions, scans and the best few of a row."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from opscript.codegen.native import llvm
from opscript.codegen.native.cuda.frames import KernelEmitter, KernelFrame
from opscript.codegen.native.cuda.nests import contiguous_index, count_of
from opscript.codegen.native.cuda.passes import extents_at, only_if, points_at, spread, stepping
from opscript.codegen.native.cuda.target import WARP, power_of_two
from opscript.codegen.native.cuda.teams import Team
from opscript.codegen.native.cuda.vectors import Vectors
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.emit.folds import Folder
from opscript.codegen.native.emit.reducers import Reducer, State, leaders
from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.llvm import TRUE, UNLIKELY, Val, Variable, i32, i64
from opscript.codegen.native.plan import Compaction, Fold, Nest, Storage, TopK
from opscript.types import sizes

_NO_POSITION = i32(2**31 - 1)


class Phase:
    """A check that fails sets `flag`, and the nest runs to its end."""

    def __init__(self, frame: KernelFrame, vectors: Vectors, nest: Nest, flag: Storage) -> None:
        self.f, self.frame, self.vectors, self.nest, self.flag = frame.f, frame, vectors, nest, flag
        self.context, self.unrolled = vectors.context, vectors.context.tuning.unrolled_passes
        self.leader = {} if isinstance(nest, Fold) else leaders(nest)
        self.reducers = {expr: Reducer(self.f, expr, nest) for expr in self.leader.values()}

    def map_width(self, threads: int) -> int:
        """Vectors are used only where they leave no thread idle."""
        nest = self.nest
        if not nest.loops or nest.inner or self.context.example(count_of(nest.loops)) < 4 * threads:
            return 1
        return self.vectors.width(nest.loops[-1], nest.roots, [store.target for store in nest.stores])

    def map(self, team: Team) -> None:
        if not self.nest.loops and not self.nest.inner:
            return self._finish_together(team, Point(), {})
        width = self.map_width(team.size)
        for points, is_active in spread(
            self.frame, self.nest.loops, Point(), team.lane, team.size, width, self.unrolled
        ):
            with only_if(self.f, is_active):
                self.store(points)

    def store(self, points: Sequence[Point]) -> None:
        """Every load comes before any store, since a nest may update memory in place."""
        emitter, nest = self.frame.emitter(), self.nest
        if isinstance(nest, Fold):
            self._fold(nest, emitter, *points)
        elif nest.loops:
            self.vectors.load(emitter, nest.roots, nest.loops[-1].index, points)
        values = [[emitter.value(store.value, point) for point in points] for store in nest.stores]
        self._test_conditions(emitter, points)
        for store, row in zip(nest.stores, values):
            self.vectors.store(emitter, store.target, row, points[0])

    def _test_conditions(self, emitter: KernelEmitter, points: Sequence[Point]) -> None:
        if failures := [emitter.value(~check.condition, point) for point in points for check in self.nest.checks]:
            with self.f.when(functools.reduce(functools.partial(self.f.binary, "or"), failures), UNLIKELY):
                self.f.store(i32(1), self.frame.global_pointer(self.flag))

    def outputs(self, team: Team) -> Iterator[tuple[Team, Point]]:
        """Give each index of the outer loops to a part of the team, and yield inside the code for it."""
        for part, point, is_active in self._outputs_in_step(team):
            with only_if(self.f, is_active):
                yield part, point

    def _outputs_in_step(self, team: Team) -> Iterator[tuple[Team, Point, Val]]:
        nest, context = self.nest, self.context
        size = team.size
        if nest.loops:
            length, rows = context.example(count_of(nest.inner)), self.frame.kernel.rows
            size = max(team.size // power_of_two(context.example(count_of(nest.loops))), 1)
            if contiguous_index(nest, rows, context) in [loop.index for loop in nest.inner]:
                size = max(size, power_of_two(min(length // 4, context.tuning.coalescing_lanes)))
            size = min(size, team.size, WARP, power_of_two(length))
        part, number = team.divided(size)
        for (point,), is_active in spread(self.frame, nest.loops, Point(), number, team.size // size, in_step=size > 1):
            yield part, point, is_active

    def reduce(self, team: Team) -> None:
        """Idle parts of the team join in the exchanges, which keeps a warp together."""
        f = self.f
        for part, output, is_active in self._outputs_in_step(team):
            states = {expr: list(map(f.variable, reducer.identity(0))) for expr, reducer in self.reducers.items()}
            with only_if(f, is_active):
                self._accumulate(part, output, states)
            totals = {expr: part.reduce(_read(each), self.reducers[expr].combine) for expr, each in states.items()}
            with only_if(f, is_active):
                self._finish_together(part, output, totals)

    def _accumulate(self, part: Team, output: Point, states: dict[Expr, list[Variable]]) -> None:
        nest, operands = self.nest, [arg for expr in self.reducers for arg in expr.args]
        is_long = self.context.example(count_of(nest.inner)) >= 4 * part.size
        width = self.vectors.width(nest.inner[-1], operands, ()) if is_long else 1
        for points, is_active in spread(self.frame, nest.inner, output, part.lane, part.size, width, self.unrolled):
            self.vectors.load(emitter := self.frame.emitter(), operands, nest.inner[-1].index, points)
            for expr, variables in states.items():
                state = _read(variables)
                for point in points:
                    values = [emitter.value(arg, point) for arg in expr.args]
                    state = self.reducers[expr].step(state, values, self._position(emitter, point))
                _write(variables, self._chosen(is_active, state, _read(variables)))

    def _fold(self, nest: Fold, emitter: KernelEmitter, output: Point) -> None:
        """The thread takes its output through all the passes."""
        f, frame = self.f, self.frame
        folder, point, end = Folder(nest, emitter, [output]), output, f.label()
        with contextlib.ExitStack() as passes:
            for index, extent in nest.inner:
                stop = frame.emitter().size(sizes.substitute(extent, point.indices))
                point = point.at(index, frame.bind(passes.enter_context(f.count(i64(0), stop))))
            folder.step(frame.emitter(), [point])
            if nest.stops:
                f.jump_unless(folder.is_running(), end, "")
        f.place(end)
        folder.finish(emitter, [output])

    def _position(self, emitter: KernelEmitter, point: Point) -> Val:
        return self.f.convert("trunc", emitter.size(point.indices[self.nest.inner[0].index]), "i32")

    def _chosen(self, condition: Val, then: State, otherwise: State) -> State:
        return then if condition == TRUE else tuple(map(functools.partial(self.f.select, condition), then, otherwise))

    def _emitter_with(self, point: Point, states: dict[Expr, State]) -> KernelEmitter:
        emitter = self.frame.emitter()
        for expr, leader in self.leader.items():
            emitter.provide(expr, point, self.reducers[leader].result(states[leader], expr))
        return emitter

    def _finish_together(self, team: Team, point: Point, states: dict[Expr, State]) -> None:
        """All the members have the results. The first stores them, but for those that each keeps a copy of."""
        replicated = self.frame.kernel.replicated
        emitter = self._emitter_with(point, states)
        copies = [
            (target, emitter.value(value, point)) for target, value in self.nest.stores if target.storage in replicated
        ]
        with only_if(self.f, TRUE if team.size == 1 else self.f.compare("eq", team.lane, 0)):
            others = [store for store in self.nest.stores if store.target.storage not in replicated]
            values = [emitter.value(store.value, point) for store in others]
            self._test_conditions(emitter, [point])
            for store, value in zip(others, values):
                emitter.store(store.target, value, point)
        for target, value in copies:
            self.frame.emitter().store(target, value, point)

    def scan(self, team: Team) -> None:
        """The team takes a stretch at a time, with a member to each element."""
        f, nest = self.f, self.nest
        for part, output in self.outputs(team):
            count = self.frame.emitter().size(sizes.product(extents_at(nest.inner, output)))
            carried = {expr: list(map(f.variable, reducer.identity(0))) for expr, reducer in self.reducers.items()}
            with stepping(f, i64(0), count, part.size) as start:
                is_active = f.compare("slt", flat := f.binary("add", start, part.lane), count)
                (point,) = points_at(self.frame, nest.inner, output, f.select(is_active, flat, start))
                emitter, states = self.frame.emitter(), {}
                for expr, reducer in self.reducers.items():
                    own = (emitter.value(expr.args[0], point), *[self._position(emitter, point)] * reducer.has_position)
                    states[expr], total = part.scan(own, _read(carried[expr]), functools.partial(_followed_by, reducer))
                    _write(carried[expr], total)
                    if isinstance(nest, Compaction):  # an element that is not kept would overwrite the next that is
                        is_active = f.binary("and", is_active, f.compare("ne", own[0], 0))
                with f.when(is_active):
                    self.store_at(self._emitter_with(point, states), point)

    def store_at(self, emitter: KernelEmitter, point: Point) -> None:
        """Each value goes where its own offset says, if it has one."""
        values = [emitter.value(store.value, point) for store in self.nest.stores]
        offsets = [emitter.value(v.args[1], point) if v.op == "placed" else None for _, v in self.nest.stores]
        self._test_conditions(emitter, [point])
        for store, value, offset in zip(self.nest.stores, values, offsets):
            emitter.store(store.target, value, point, offset)

    def top(self, team: Team) -> None:
        """Each round finds the best of the items that rank after the last one found."""
        f, nest = self.f, self.nest
        assert isinstance(nest, TopK)
        ((expr, reducer),), (loop,) = self.reducers.items(), nest.inner
        worst = llvm.literal(math.nan, reducer.dtype) if reducer.shuns_nan and reducer.is_float else None
        nothing = (worst or reducer.identity(0)[0], _NO_POSITION)
        for part, output in self.outputs(team):
            last, width = list(map(f.variable, nothing)), self.vectors.width(loop, expr.args, ())
            with f.count(i64(0), self.frame.emitter().size(nest.count)) as rank:
                best, (bar, bar_position) = list(map(f.variable, nothing)), _read(last)
                for points, is_active in spread(self.frame, [loop], output, part.lane, part.size, width):
                    self.vectors.load(emitter := self.frame.emitter(), expr.args, loop.index, points)
                    for point in points:
                        value, position = emitter.value(expr.args[0], point), self._position(emitter, point)
                        is_later = f.select(
                            reducer.beats(value, bar), llvm.FALSE, f.compare("sgt", position, bar_position)
                        )
                        is_left = f.binary(
                            "or", f.binary("or", reducer.beats(bar, value), is_later), f.compare("eq", rank, 0)
                        )
                        item = self._chosen(f.binary("and", is_left, is_active), (value, position), nothing)
                        _write(best, reducer.combine(_read(best), item))
                _write(last, found := part.reduce(_read(best), reducer.combine))
                self._finish_together(part, output.at(loop.index, self.frame.bind(rank)), {expr: found})
                part.synchronize()


def _followed_by(reducer: Reducer, earlier: State, later: State) -> State:
    return reducer.step(earlier, later[:1], later[-1])


def _read(variables: Sequence[Variable]) -> State:
    return tuple(variable.get() for variable in variables)


def _write(variables: Sequence[Variable], state: State) -> None:
    for variable, value in zip(variables, state):
        variable.set(value)
