"""A plan's steps as the body of a function: its scalar code and its control flow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opscript.codegen.native.emit.emitter import Point
from opscript.codegen.native.emit.frame import Device, Frame, Host
from opscript.codegen.native.llvm import TRUE, UNLIKELY, i64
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
from opscript.types.sizes import Size

_CYCLES_BETWEEN_POLLS = 1 << 24
_CYCLES_OF_A_PASS = 8
_SHORT_LOOP = 1024  # passes
_LIGHT_PASS = 24_000  # cycles


class Body:
    def __init__(self, frame: Frame, host: Host, device: Device) -> None:
        self.f, self.frame, self.host, self.device = frame.f, frame, host, device
        self._labels: dict[Label, str] = {}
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
        else:
            again = self._labels[scope.again] = f.label()
            weight = _CYCLES_OF_A_PASS + sum(self._cycles(scope.steps))
            if (total := _cycles_if_short(scope, weight)) is not None:
                self._spend(total)
            with f.forever():
                self.run(scope.steps)
                f.place(again)
                if total is None:
                    self._spend(weight)
        f.place(end)

    def _cycles(self, steps: Sequence[Step]) -> Iterator[Size]:
        """Of the work in a loop's body, leaving out inner loops, which count for themselves."""
        for step in steps:
            if isinstance(step, Compute):
                yield self.device.cycles(step)
            elif not _is_loop(step):
                for body in bodies(step):
                    yield from self._cycles(body)

    def _spend(self, cycles: Size) -> None:
        f = self.f
        left = f.binary("sub", f.load("i64", self._budget), self.frame.emitter().size(cycles))
        f.store(left, self._budget)
        with f.when(f.compare("slt", left, 0), UNLIKELY):
            f.store(i64(_CYCLES_BETWEEN_POLLS), self._budget)
            self.host.poll()


def _is_loop(step: Step) -> bool:
    return isinstance(step, Scope) and step.again is not None


def _cycles_if_short(loop: Scope, weight: Size) -> int | None:
    """A short loop pays for all its passes at once, and so has no poll inside it."""
    if not isinstance(loop.trips, int) or not isinstance(weight, int) or any(map(_is_loop, all_steps(loop.steps))):
        return None
    return weight * loop.trips if loop.trips <= _SHORT_LOOP and weight < _LIGHT_PASS else None
