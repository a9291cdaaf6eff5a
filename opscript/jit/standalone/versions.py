"""The versions of a function that together take every call of its declared types.

One version with no guards is tried first. Where the code asks questions that types cannot answer, or has a state, each
version answers them as one example call does, and its guards lead to the examples for which it does not.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opscript.codegen.native import signature
from opscript.codegen.native.costs import Costs
from opscript.codegen.native.plan import Plan, dense_strides
from opscript.codegen.native.signature import ArraySpec, FixedSpec, NumberSpec, Spec
from opscript.errors import Error
from opscript.ir import Graph
from opscript.jit.passes.specialize import Specialization
from opscript.jit.runtime.interpreter import interpret
from opscript.jit.runtime.native.compilation import always_raises, plan_with_no_more_guards, specialize_for
from opscript.jit.runtime.native.inputs import Example, typical_example, zeros_for
from opscript.jit.runtime.native.outcomes import Obstacles
from opscript.jit.standalone.state import Held
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

MAX_VERSIONS = 16  # of one function, besides those that only raise
_MAX_RAISING = 4
_CALLS_IN_A_ROW = 3  # that are tried, to find the kinds of state that a model goes through
_MAX_STATES = 64
_SIZES_TRIED = 512

State: TypeAlias = tuple[Held, ...]


class Version(NamedTuple):
    state: list[Spec]
    found: Specialization
    plan: Plan


class Function:
    """A graph that takes its arguments and then the state."""

    def __init__(
        self, name: str, graph: Graph, specs: Sequence[Spec], costs: Costs, typical: Mapping[str, int]
    ) -> None:
        self.name, self.graph, self.specs, self._costs = name, graph, specs, costs
        self.leaves = list(signature.leaves(specs))
        self.versions: list[Version] = []
        self.typical = typical_example(self.leaves, typical)
        self.examples = [self.typical]

    def add_general_version(self) -> None:
        """Raises `Obstacles`."""
        self._add([], {}, self.typical)

    def _add(self, state: list[Spec], examples: Mapping[Symbol | int, float], typical: Example) -> None:
        specs = [*self.specs, *state]
        found = specialize_for(self.graph, specs, examples, bool(examples))
        if always_raises(found) and sum(always_raises(each.found) for each in self.versions) >= _MAX_RAISING:
            return
        plan = plan_with_no_more_guards(found, specs, self._costs, typical, shares_results=False)
        self.versions.append(Version(state, found, plan))

    def cover(self, states: Sequence[State]) -> bool:
        """Add versions until every example fits one in each of the states. Returns whether there are new examples."""
        known = len(self.examples)
        for example in self.examples:  # it grows
            for state in states:
                if not any(self._fits(version, example, state) for version in self.versions):
                    self._add_for(example, state, states)
        return len(self.examples) > known

    def _add_for(self, example: Example, state: State, states: Sequence[State]) -> None:
        specs = [_spec_of(value, position, states) for position, value in enumerate(state)]
        count, examples = len(self.versions), {**example, **self._state_values(specs, state)}
        self._add(specs, examples, {})
        if len(self.versions) == count:
            return
        version = self.versions[-1]
        self.examples += [each for each in self._neighbours(version, example, state) if each not in self.examples]
        if sum(not always_raises(each.found) for each in self.versions) > MAX_VERSIONS:
            raise Error(
                f"{self.name} would need over {MAX_VERSIONS} versions, since sizes or ints choose its code",
                help="fix the sizes that can be fixed, and give ints their values, as in '=3'",
            )

    def _state_values(self, specs: Sequence[Spec], state: State) -> Example:
        """Raises ValueError unless the state fits the specs."""
        found: Example = {}
        position = len(self.leaves)
        for spec, value in zip(specs, state):
            if isinstance(spec, ArraySpec) and isinstance(value, np.ndarray) and value.dtype == spec.dtype:
                for size, actual in zip(spec.shape, value.shape, strict=True):
                    if (symbol := sizes.as_symbol(size)) and actual >= symbol.low:
                        found[symbol] = actual
                    elif size != actual:
                        raise ValueError
            elif spec != (FixedSpec(None) if value is None else NumberSpec(type(value))):
                raise ValueError
            elif type(value) is int:
                found[position] = value
            position += value is not None
        return found

    def _values(self, version: Version, example: Example, state: State) -> dict[Symbol, int]:
        """Of the symbols in a version's guards. Raises ValueError unless the state fits it."""
        values = {**example, **self._state_values(version.state, state)}
        return {self._symbol(version, key): value for key, value in values.items()}

    def _symbol(self, version: Version, key: Symbol | int) -> Symbol:
        symbol = (
            key if isinstance(key, Symbol) else sizes.as_symbol(version.found.sizes[version.found.graph.inputs[key]])
        )
        assert symbol is not None
        return symbol

    def _fits(self, version: Version, example: Example, state: State) -> bool:
        try:
            values = self._values(version, example, state)
        except ValueError:
            return False
        return all(_holds(guard, values) for guard in version.found.guards)

    def _neighbours(self, version: Version, example: Example, state: State) -> Iterator[Example]:
        """For each guard, an example that gets as far as that guard and then fails it."""
        guards, values = version.found.guards, self._values(version, example, state)
        for position, guard in enumerate(guards):
            landmarks = {*_constants(guard[1]), *(values[symbol] for symbol in sizes.symbols(guard[1]))}
            near = {each for mark in landmarks for each in (mark - 1, mark, mark + 1, -mark, 2 * mark)}
            for key in (key for key in example if self._symbol(version, key) in sizes.symbols(guard[1])):
                symbol = self._symbol(version, key)
                tried = (
                    each
                    for each in sorted({*near, *range(-2, _SIZES_TRIED)}, key=lambda n: (n not in near, abs(n)))
                    if each >= symbol.low
                )
                failing = [each for each in tried if _first_failure(guards, values | {symbol: each}) == position]
                yield from (example | {key: each} for each in failing[: 4 if guard[0] == "eq" else 1])

    def next_states(self, state: State) -> Iterator[State]:
        """What calls on zeros make of a state."""
        for example in self.examples:
            arguments = zeros_for(self.specs, example)
            copies = [value.copy() if isinstance(value, np.ndarray) else value for value in state]
            if not any(always_raises(each.found) and self._fits(each, example, state) for each in self.versions):
                try:
                    with np.errstate(all="ignore"):
                        yield interpret(self.graph, *arguments, *copies)[-len(state) :]
                except (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError):  # the model's own
                    continue


def find_versions(functions: Sequence[Function], initial: State) -> dict[Function, Obstacles]:
    """Gives each function its versions. Returns why some cannot have any."""
    refused: dict[Function, Obstacles] = {}
    open_functions = list(functions) if initial else [each for each in functions if not _has_general_version(each)]
    while True:
        states = _reachable(open_functions, initial) if initial else [initial]
        has_more = False
        for function in open_functions[:]:
            try:
                has_more |= function.cover(states)
            except Obstacles as obstacles:
                refused[function] = obstacles
                open_functions.remove(function)
        if not has_more or not initial:
            return refused


def _has_general_version(function: Function) -> bool:
    try:
        function.add_general_version()
    except Obstacles:
        return False
    return True


def _reachable(functions: Sequence[Function], initial: State) -> list[State]:
    states, latest = {_outline(initial): initial}, [initial]
    for _ in range(_CALLS_IN_A_ROW):
        made = {_outline(new): new for state in latest for function in functions for new in function.next_states(state)}
        latest = [state for outline, state in made.items() if outline not in states][: _MAX_STATES - len(states)]
        states |= {_outline(state): state for state in latest}
    return list(states.values())


def _outline(state: State) -> tuple[object, ...]:
    return tuple(
        (x.dtype, x.shape) if isinstance(x, np.ndarray) else float if isinstance(x, float) else x for x in state
    )


def _spec_of(value: Held, position: int, states: Sequence[State]) -> Spec:
    """A size that differs among the states is a symbol."""
    if not isinstance(value, np.ndarray):
        return FixedSpec(None) if value is None else NumberSpec(type(value))
    others = [
        other.shape for state in states if isinstance(other := state[position], np.ndarray) and other.ndim == value.ndim
    ]
    shape = tuple(
        size if size == 0 or all(other[dim] == size for other in others) else sizes.symbol(f"state{position}_{dim}", 1)
        for dim, size in enumerate(value.shape)
    )
    return ArraySpec(value.dtype, shape, dense_strides(shape))


def _holds(guard: tuple[str, Size], values: Mapping[Symbol, int]) -> bool:
    try:
        return bool(getattr(operator, guard[0])(sizes.evaluate(guard[1], values), 0))
    except ZeroDivisionError:
        return False


def _first_failure(guards: Sequence[tuple[str, Size]], values: Mapping[Symbol, int]) -> int | None:
    return next((position for position, guard in enumerate(guards) if not _holds(guard, values)), None)


def _constants(size: Size) -> Iterator[int]:
    for monomial, factor in sizes.terms(size).items():
        yield abs(factor)
        for atom in monomial:
            if isinstance(atom, sizes.Apply):
                yield from (*_constants(atom.left), *_constants(atom.right))
