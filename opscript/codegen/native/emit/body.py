"""A plan's steps as the body of a function: its scalar code and its control flow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from opscript.codegen.native import expressions
from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.emit.frame import Device, Frame, Host
from opscript.codegen.native.llvm import TRUE, UNLIKELY, Val, i64
from opscript.codegen.native.plan import (
    Assign,
    Borrow,
    Branch,
    Check,
    Compute,
    Foreign,
    Grow,
    Jump,
    Label,
    Let,
    Move,
    Put,
    Return,
    Scope,
    Step,
    all_steps,
    bodies,
)
from opscript.codegen.native.plan.steps import scalar_roots
from opscript.types import sizes
from opscript.types.sizes import Size

_CYCLES_BETWEEN_POLLS = 1 << 24
_CYCLES_OF_A_PASS = 8
_SHORT_LOOP = 1 << 20  # cycles
_LIGHT_PASS = 24_000  # cycles
_TRIVIAL_PASS = 64  # cycles


class Body:
    def __init__(self, frame: Frame, host: Host, device: Device) -> None:
        self.f, self.frame, self.host, self.device = frame.f, frame, host, device
        self._labels: dict[Label, str] = {}
        self._short: dict[Scope, int | None] = {}
        self._budget = self.f.slot("i64", str(_CYCLES_BETWEEN_POLLS))

    def run(self, steps: Sequence[Step]) -> None:
        f, frame = self.f, self.frame
        for step in steps:
            emitter = frame.emitter()
            match step:
                case Compute():
                    self.device.compute(step)
                case Let(symbol, expr):
                    frame.set(symbol, emitter.value(expr))
                case Assign(values):
                    for symbol, value in [(symbol, emitter.value(expr)) for symbol, expr in values.items()]:
                        frame.set(symbol, value)
                case Check(condition, failure):
                    with f.when(f.binary("xor", emitter.value(condition), TRUE), UNLIKELY):
                        self.host.fail([failure])
                case Put((access, expr)):
                    emitter.store(access, emitter.value(expr), Point())
                case Grow(storage, count):
                    self.device.reserve(storage, frame.byte_count([count, storage.dtype.itemsize]), keep=True)
                case Foreign():
                    self.host.call(step)
                case Move():
                    self.device.move(step)
                case Borrow():
                    self.host.borrow(step)
                case Jump(label):
                    f.jump(self._labels[label])
                case Return(result):
                    self.host.finish(result)
                case Branch(condition, then, otherwise):
                    end = f.label()
                    with f.when(emitter.value(condition)):
                        self.run(then)
                        f.jump(end)
                    self.run(otherwise)
                    f.place(end)
                case Scope():
                    self._scope(step)

    def _scope(self, scope: Scope) -> None:
        f = self.f
        end = self._labels[scope.end] = f.label()
        if scope.again is None:
            self.run(scope.steps)
        elif scope.counter is None:
            with f.forever():
                self._pass(scope)
                self._spend(self._weight(scope))
        else:
            self._counted(scope, self.frame.emitter().size(scope.counter.extent), self._weight(scope))
        f.place(end)

    def _counted(self, loop: Scope, trips: Val, weight: Size) -> None:
        """Light passes run in stretches that are paid for at once, so that no poll lies in the innermost loop."""
        f = self.f
        if self._cycles_if_short(loop) is not None:
            self._passes(loop, i64(0), trips)
        elif not isinstance(weight, int) or weight >= _LIGHT_PASS or any(map(self._polls, all_steps(loop.steps))):
            self._passes(loop, i64(0), trips, weight)
        elif weight < _TRIVIAL_PASS and _walks_memory(loop):
            self._passes(loop, i64(0), trips)
            self._spend(f.binary("mul", trips, weight))
        else:
            done = f.variable(i64(0))
            with f.forever() as end:
                start = done.get()
                count = f.intrinsic("smin", f.binary("sub", trips, start), i64(_CYCLES_BETWEEN_POLLS // weight))
                self._spend(f.binary("mul", f.intrinsic("smax", count, i64(0)), weight))
                done.set(stop := f.binary("add nsw", start, count))
                self._passes(loop, start, stop)
                f.jump_if(f.compare("sge", stop, trips), end, "")

    def _passes(self, loop: Scope, start: Val, stop: Val, weight: Size = 0) -> None:
        assert loop.counter is not None
        with self.f.count(start, stop, may_vectorise=True) as index:
            self.frame.set(loop.counter.index, index)
            self._pass(loop)
            if weight != 0:
                self._spend(weight)

    def _pass(self, loop: Scope) -> None:
        assert loop.again is not None
        again = self._labels[loop.again] = self.f.label()
        self.run(loop.steps)
        self.f.place(again)

    def _weight(self, loop: Scope) -> Size:
        return _CYCLES_OF_A_PASS + sum(self._cycles(loop.steps))

    def _cycles(self, steps: Sequence[Step]) -> Iterator[Size]:
        """Of the work in a loop's body, leaving out the inner loops that count for themselves."""
        for step in steps:
            if isinstance(step, Compute):
                yield self.device.cycles(step)
            elif isinstance(step, Scope) and step.again:
                yield self._cycles_if_short(step) or 0
            else:
                for body in bodies(step):
                    yield from self._cycles(body)

    def _polls(self, step: Step) -> bool:
        return isinstance(step, Scope) and step.again is not None and self._cycles_if_short(step) is None

    def _cycles_if_short(self, loop: Scope) -> int | None:
        """A short loop has no poll of its own: the loop around it pays for it."""
        if loop not in self._short:
            trips = sizes.bounds(loop.counter.extent)[1] if loop.counter else math.inf
            total = max(trips, 0) * sizes.bounds(self._weight(loop))[1]
            self._short[loop] = int(total) if total <= _SHORT_LOOP else None
        return self._short[loop]

    def _spend(self, cycles: Size | Val) -> None:
        f = self.f
        spent = cycles if isinstance(cycles, Val) else self.frame.emitter().size(cycles)
        left = f.binary("sub", f.load("i64", self._budget), spent)
        f.store(left, self._budget)
        with f.when(f.compare("slt", left, 0), UNLIKELY):
            f.store(i64(_CYCLES_BETWEEN_POLLS), self._budget)
            self.host.poll()


def _walks_memory(loop: Scope) -> bool:
    """Whether each pass touches new elements, so that the loop takes no longer than a nest may."""
    assert loop.counter is not None
    for step in itertools.takewhile(lambda each: not bodies(each), loop.steps):
        accesses = [expr.data for expr in expressions.walk(scalar_roots(step)) if expr.op == "load"]
        if isinstance(step, Compute):
            accesses += (access for nest in step.nests if not nest.loops for access in nest.accesses())
        for _, address in accesses:
            if (loop.counter.index,) in sizes.terms(address):
                return True
    return False
