"""The states of a `Fold`, for some points of it at once."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from opscript.codegen.native.emit.emitter import Emitter, Point
from opscript.codegen.native.llvm import Val
from opscript.codegen.native.plan import Fold


class Folder:
    def __init__(self, nest: Fold, emitter: Emitter, points: Sequence[Point]) -> None:
        """Emits the states' first values."""
        f = self.f = emitter.f
        self.nest, self.following = nest, nest.following
        self.states = [
            [f.variable(f.splat(emitter.value(each, point), point.lanes)) for each in nest.initial] for point in points
        ]

    def step(self, emitter: Emitter, points: Sequence[Point]) -> None:
        self._provide("carried", emitter, points)
        emitter.prepare(self.following, points)
        for point, states in zip(points, self.states):
            for state, value in zip(states, self.following):
                state.set(self.f.splat(emitter.value(value, point), point.lanes))

    def is_running(self) -> Val:
        """For a fold that `stops`."""
        return self.f.any(functools.reduce(functools.partial(self.f.binary, "or"), (s[0].get() for s in self.states)))

    def finish(self, emitter: Emitter, points: Sequence[Point]) -> None:
        self._provide("state", emitter, points)

    def _provide(self, op: str, emitter: Emitter, points: Sequence[Point]) -> None:
        for expr in self.nest.parts():
            if expr.op == op:
                for point, states in zip(points, self.states):
                    emitter.provide(expr, point, states[expr.data].get())
