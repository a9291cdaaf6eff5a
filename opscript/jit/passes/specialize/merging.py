"""Where paths meet: what all of them agree on stays known, and the rest travels in slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from attrs import frozen

from opscript import types
from opscript.ir import Block, Value
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import Known, StagedList, Unset, formula, is_same, known_type, tuple_like
from opscript.ops.core.staged import Staged
from opscript.types import Type

Pattern: TypeAlias = Known  # with `Slot`s in it


@frozen
class Slot:
    """A part of a merged value that differs between the paths."""

    type: Type


class Arrival(NamedTuple):
    block: Block
    values: Sequence[Known]


class Merger:
    def __init__(self, residual: Residual) -> None:
        self.residual, self.scopes = residual, residual.scopes

    def arrive(self, values: Sequence[Known], target: Block) -> Arrival:
        """Note a jump. Lists made inside `target` go in the graph now, while their items are what this path has."""
        for value in values:
            if isinstance(value, tuple):
                self.arrive(value, target)
            elif isinstance(value, StagedList):
                with self.scopes.only_up_to(target):
                    is_outer = self.scopes.is_open(value.home)
                if not is_outer:
                    self.residual.realize(value)
        return Arrival(self.scopes.block, values)

    def cover(self, arrivals: Sequence[Arrival], patterns: Sequence[Pattern] | None = None) -> list[Pattern]:
        """The least patterns that cover all that arrives, and the given patterns."""
        if patterns is None:
            patterns = [Unset(None, types.NEVER)] * len(arrivals[0].values) if arrivals else []
        for arrival in arrivals:
            patterns = list(map(self._widen, patterns, arrival.values))
        return list(patterns)

    def _widen(self, pattern: Pattern, value: Known) -> Pattern:
        if isinstance(value, Unset):
            return pattern
        if isinstance(pattern, Unset):
            return self._pattern_of(value)
        if isinstance(pattern, tuple) and isinstance(value, tuple):
            if type(pattern) is type(value) and len(pattern) == len(value):
                return tuple_like(pattern, map(self._widen, pattern, value))
        if not isinstance(pattern, Slot) and is_same(pattern, value):
            return pattern
        return Slot(types.join(pattern_type(pattern), self.scopes.scoped(known_type(value))))

    def _pattern_of(self, value: Known) -> Pattern:
        if isinstance(value, tuple):
            return tuple_like(value, map(self._pattern_of, value))
        return value if self._is_known_here(value) else Slot(self.scopes.scoped(known_type(value)))

    def _is_known_here(self, value: Known) -> bool:
        if isinstance(value, slice):
            return all(map(self._is_known_here, (value.start, value.stop, value.step)))
        if isinstance(value, StagedList):
            return self.scopes.is_open(value.home)
        if not isinstance(value, Staged) or isinstance(value, Unset):
            return True
        return self.scopes.in_scope(formula(value)) if value.value is None else self.scopes.is_visible(value.value)

    def fill(self, patterns: Sequence[Pattern], values: Sequence[Known]) -> list[Value]:
        """The graph's values for the slots of the patterns."""
        filled: list[Value] = []
        for pattern, value in zip(patterns, values):
            if isinstance(pattern, Slot):
                filled.append(self.residual.materialize(value, pattern.type))
            elif isinstance(pattern, tuple):
                filled += self.fill(pattern, value if isinstance(value, tuple) else [value] * len(pattern))
        return filled

    def deliver(self, patterns: Sequence[Pattern], arrivals: Sequence[Arrival]) -> None:
        for block, values in arrivals:
            with self.scopes.inside(block):
                block.results = self.fill(patterns, values)

    def instantiate(self, patterns: Sequence[Pattern], make: Callable[[Type], Value]) -> list[Known]:
        """The patterns with a new value in each slot."""

        def build(pattern: Pattern) -> Known:
            if isinstance(pattern, tuple):
                return tuple_like(pattern, map(build, pattern))
            return self.residual.lift(make(pattern.type)) if isinstance(pattern, Slot) else pattern

        return list(map(build, patterns))

    def emit(self, kind: str, inputs: list[Value], blocks: list[Block], patterns: Sequence[Pattern]) -> list[Known]:
        """A node that has an output for each slot."""
        node = self.residual.emit(kind, inputs, [slot.type for slot in slots(patterns)], blocks=blocks)
        outputs = iter(node.outputs)
        return self.instantiate(patterns, lambda _: next(outputs))


def pattern_type(pattern: Pattern) -> Type:
    if isinstance(pattern, Slot):
        return pattern.type
    if isinstance(pattern, tuple):
        shape = known_type(tuple_like(pattern, [None] * len(pattern)))
        assert isinstance(shape, types.TupleType)
        return types.TupleType(tuple(map(pattern_type, pattern)), shape.fields, shape.cls)
    return types.NEVER if isinstance(pattern, Unset) else known_type(pattern)


def slots(patterns: Sequence[Pattern]) -> list[Slot]:
    found: list[Slot] = []
    for pattern in patterns:
        found += [pattern] if isinstance(pattern, Slot) else slots(pattern) if isinstance(pattern, tuple) else []
    return found


def same_patterns(left: Sequence[Pattern], right: Sequence[Pattern]) -> bool:
    return all(
        one is other
        or (isinstance(one, Slot) and isinstance(other, Slot) and one == other)
        or (isinstance(one, tuple) and isinstance(other, tuple) and same_patterns(one, other))
        for one, other in zip(left, right)
    )
