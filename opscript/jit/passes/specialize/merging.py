"""Where paths meet: what all of them agree on stays known, and the rest travels in slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opscript import types
from opscript.ir import Block, Value
from opscript.jit.passes.specialize.sequences import SequenceStage
from opscript.jit.passes.specialize.values import StagedList, Unset, formula, is_same, known_type
from opscript.ops.core.staged import Staged
from opscript.types import Type


class Slot:
    """A part of a merged value that differs between the paths."""

    def __init__(self, type_: Type) -> None:
        self.type = type_

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self.type == other.type


class Arrival(NamedTuple):
    block: Block
    values: Sequence[Any]


class MergeStage(SequenceStage):
    def arrive(self, values: Sequence[Any], target: Block) -> Arrival:
        """Note a jump. Lists made inside `target` go in the graph now, while their items are what this path has."""
        for value in values:
            if isinstance(value, tuple):
                self.arrive(value, target)
            elif isinstance(value, StagedList):
                with self.only_up_to(target):
                    is_outer = self.is_open(value.home)
                if not is_outer:
                    self.realize(value)
        return Arrival(self.block, values)

    def widen(self, pattern: Any, value: Any) -> Any:
        """The least pattern that covers a pattern and one more value. A pattern is a known value with `Slot`s in it."""
        if isinstance(value, Unset):
            return pattern
        if isinstance(pattern, Unset):
            return self._pattern_of(value)
        if isinstance(pattern, tuple) and type(pattern) is type(value) and len(pattern) == len(value):
            return tuple.__new__(type(pattern), map(self.widen, pattern, value))
        if not isinstance(pattern, Slot) and is_same(pattern, value):
            return pattern
        return Slot(types.join(pattern_type(pattern), self.scoped(known_type(value))))

    def _pattern_of(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self._pattern_of, value))
        return value if self.is_known_here(value) else Slot(self.scoped(known_type(value)))

    def is_known_here(self, value: Any) -> bool:
        if isinstance(value, slice):
            return all(map(self.is_known_here, (value.start, value.stop, value.step)))
        if isinstance(value, StagedList):
            return self.is_open(value.home)
        if not isinstance(value, Staged) or isinstance(value, Unset):
            return True
        return self.in_scope(formula(value)) if value.value is None else self.is_visible(value.value)

    def cover(self, patterns: Sequence[Any], arrivals: Sequence[Arrival]) -> list[Any]:
        covered = list(patterns)
        for arrival in arrivals:
            covered = list(map(self.widen, covered, arrival.values))
        return covered

    def fill(self, patterns: Sequence[Any], values: Sequence[Any]) -> list[Value]:
        """The graph's values for the slots of the patterns."""
        filled: list[Value] = []
        for pattern, value in zip(patterns, values):
            if isinstance(pattern, Slot):
                filled.append(self.materialize(value, pattern.type))
            elif isinstance(pattern, tuple):
                filled += self.fill(pattern, [value] * len(pattern) if isinstance(value, Unset) else value)
        return filled

    def deliver(self, patterns: Sequence[Any], arrivals: Sequence[Arrival]) -> None:
        for block, values in arrivals:
            with self.inside(block):
                block.results = self.fill(patterns, values)

    def instantiate(self, patterns: Sequence[Any], make: Callable[[Type], Value]) -> list[Any]:
        """The patterns with a new value in each slot."""

        def build(pattern: Any) -> Any:
            if isinstance(pattern, tuple):
                return tuple.__new__(type(pattern), map(build, pattern))
            return self.lift(make(pattern.type)) if isinstance(pattern, Slot) else pattern

        return list(map(build, patterns))


def pattern_type(pattern: Any) -> Type:
    if isinstance(pattern, Slot):
        return pattern.type
    if isinstance(pattern, tuple):
        shape = known_type(tuple.__new__(type(pattern), [None] * len(pattern)))
        assert isinstance(shape, types.TupleType)
        return types.TupleType(tuple(map(pattern_type, pattern)), shape.fields, shape.cls)
    return types.NEVER if isinstance(pattern, Unset) else known_type(pattern)


def slots(patterns: Sequence[Any]) -> list[Slot]:
    found: list[Slot] = []
    for pattern in patterns:
        found += [pattern] if isinstance(pattern, Slot) else slots(pattern) if isinstance(pattern, tuple) else []
    return found


def same_patterns(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return all(
        one is other
        or (isinstance(one, Slot) and one == other)
        or (isinstance(one, tuple) and isinstance(other, tuple) and same_patterns(one, other))
        for one, other in zip(left, right)
    )


def unset(count: int) -> list[Any]:
    return [Unset(None, types.NEVER)] * count
