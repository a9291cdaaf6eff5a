"""Where paths meet: what all of them agree on stays known, and the rest travels in slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from attrs import frozen

from opscript import types
from opscript.ir import Block, Value
from opscript.jit.passes.specialize.mode import Mode
from opscript.jit.passes.specialize.residual import Residual
from opscript.jit.passes.specialize.values import (
    Known,
    StagedList,
    Unset,
    Variant,
    formula,
    is_same,
    known_type,
    tag_of,
    tuple_like,
)
from opscript.ops.core.staged import Staged, StagedNumber
from opscript.types import Type

Pattern: TypeAlias = Known  # with `Slot`s in it


@frozen
class Slot:
    """A part of a merged value that differs between the paths."""

    type: Type
    alternatives: frozenset[Type] = frozenset()  # of a `Variant`, which travels as a tag and a value for each

    @classmethod
    def of(cls, value: Known, type_: Type) -> Slot:
        return cls(type_, _exact_types(value) if isinstance(value, Variant) else frozenset())

    @property
    def by_tag(self) -> dict[int, Type]:
        return dict(sorted((tag, type_) for type_ in self.alternatives if (tag := tag_of(type_)) is not None))

    @property
    def parts(self) -> list[Type]:
        """The types of the graph's values that carry it."""
        if not self.alternatives:
            return [self.type]
        return [types.INT, *(type_ for type_ in self.by_tag.values() if type_ is not types.NONE)]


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
        type_ = types.join(pattern_type(pattern), self.scopes.scoped(known_type(value)))
        exact = _exact_types(pattern) | _exact_types(value)
        splits = self.residual.mode is Mode.NATIVE and len(exact) > 1 and None not in map(tag_of, exact)
        return Slot(type_, exact if splits else frozenset())

    def _pattern_of(self, value: Known) -> Pattern:
        if isinstance(value, tuple):
            return tuple_like(value, map(self._pattern_of, value))
        return value if self._is_known_here(value) else Slot.of(value, self.scopes.scoped(known_type(value)))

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
            if isinstance(pattern, Slot) and pattern.alternatives:
                filled += self._split(pattern, value)
            elif isinstance(pattern, Slot):
                filled.append(self.residual.materialize(value, pattern.type))
            elif isinstance(pattern, tuple):
                filled += self.fill(pattern, value if isinstance(value, tuple) else [value] * len(pattern))
        return filled

    def _split(self, slot: Slot, value: Known) -> list[Value]:
        unset = Unset(None, types.NEVER)
        if isinstance(value, Unset):
            return [self.residual.materialize(unset, type_) for type_ in slot.parts]
        tag = value.tag if isinstance(value, Variant) else tag_of(known_type(value))
        given = value.alternatives.values() if isinstance(value, Variant) else [value]
        by_tag = {tag_of(known_type(each)): each for each in given}
        parts = [self.residual.materialize(by_tag.get(tag_of(type_), unset), type_) for type_ in slot.parts[1:]]
        return [self.residual.materialize(tag), *parts]

    def _variant(self, slot: Slot, make: Callable[[Type], Value]) -> Variant:
        tag = StagedNumber(make(types.INT), types.INT)  # with no formula: nothing is to be proved or guarded of it
        alternatives = {
            key: None if type_ is types.NONE else self.residual.lift(make(type_)) for key, type_ in slot.by_tag.items()
        }
        return Variant(tag, alternatives)

    def deliver(self, patterns: Sequence[Pattern], arrivals: Sequence[Arrival]) -> None:
        for block, values in arrivals:
            with self.scopes.inside(block):
                block.results = self.fill(patterns, values)

    def instantiate(self, patterns: Sequence[Pattern], make: Callable[[Type], Value]) -> list[Known]:
        """The patterns with a new value in each slot."""

        def build(pattern: Pattern) -> Known:
            if isinstance(pattern, tuple):
                return tuple_like(pattern, map(build, pattern))
            if not isinstance(pattern, Slot):
                return pattern
            return self._variant(pattern, make) if pattern.alternatives else self.residual.lift(make(pattern.type))

        return list(map(build, patterns))

    def emit(self, kind: str, inputs: list[Value], blocks: list[Block], patterns: Sequence[Pattern]) -> list[Known]:
        """A node that has an output for each slot."""
        node = self.residual.emit(
            kind, inputs, [type_ for slot in slots(patterns) for type_ in slot.parts], blocks=blocks
        )
        outputs = iter(node.outputs)
        return self.instantiate(patterns, lambda _: next(outputs))


def _exact_types(pattern: Pattern) -> frozenset[Type]:
    """The types that it may have, where a tag tells them apart; otherwise its one type."""
    if isinstance(pattern, Variant):
        return frozenset(map(known_type, pattern.alternatives.values()))
    return (
        pattern.alternatives
        if isinstance(pattern, Slot) and pattern.alternatives
        else frozenset([pattern_type(pattern)])
    )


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
