"""The differentiated versions of one graph. Sizes are constants until calls differ in them."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opscript import forks, types
from opscript.ir import Graph
from opscript.jit.passes.gradients import Differentiated, Inputs, differentiate
from opscript.jit.passes.specialize import Fixed
from opscript.jit.passes.specialize.values import is_constant
from opscript.jit.runtime.footprint import Footprint
from opscript.jit.runtime.retargetable import Function
from opscript.ops.core.staged import Undecided
from opscript.types import Array, TensorType, Type, sizes
from opscript.types.containers import Outline

_MAX_PLANS = 24  # for one kind of call; those that no version then fits go on a tape
_MAX_REFUSALS = 3  # of one level, which is then no longer tried
_NUMBERS = (int, float, complex)

Spec = Type | Fixed


class _Level(NamedTuple):
    """How much of a call a plan leaves open."""

    sizes_vary: bool
    open_numbers: tuple[type, ...]


_LEVELS = [_Level(vary, numbers) for numbers in (_NUMBERS, (float, complex), ()) for vary in (True, False)]


class Plan:
    """A differentiated graph, and the functions that run it."""

    def __init__(self, graphs: Differentiated, compile: Callable[[Graph], Function], numbers_vary: bool) -> None:
        self.graphs, self._compile, self.numbers_vary = graphs, compile, numbers_vary

    @functools.cached_property
    def forward(self) -> Function:
        return self._compile(self.graphs.forward)

    @functools.cached_property
    def backward(self) -> Function:
        assert self.graphs.backward is not None
        return self._compile(self.graphs.backward)

    @functools.cached_property
    def written(self) -> list[int]:
        """The inputs that it writes to. It takes them to share no memory with the others."""
        return Footprint(self.graphs.forward).written_inputs


class _Kind:
    """The calls that differ only in their sizes and their numbers."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self.sizes: dict[tuple[int, int], set[int]] = collections.defaultdict(set)
        self.refused: dict[_Level, set[Hashable]] = collections.defaultdict(set)


class Plans:
    def __init__(self, graph: Graph, compile: Callable[[Graph], Function]) -> None:
        self.graph, self._compile = graph, compile
        self.obstacle = ""  # why the last call that had no plan had none
        self._kinds: dict[Hashable, _Kind] = collections.defaultdict(_Kind)
        self._lock = forks.new_lock()

    def choose(
        self,
        outline: Outline,
        leaves: Sequence[Any],
        active: Sequence[int],
        seeds: Sequence[int] | None,
        joint: bool,
        captured: Sequence[Array] = (),
    ) -> Plan | None:
        """None if the call needs a tape. Each attempt takes more of the call for granted than the one before."""
        if not all(isinstance(leaf, np.ndarray) or is_constant(leaf) for leaf in leaves):
            self.obstacle = "an argument that is not made of tensors, numbers, strings, tuples, lists and dicts"
            return None
        key = (outline, tuple(map(_kind_of, leaves)), tuple(active), None if seeds is None else tuple(seeds), joint)
        with self._lock:
            kind = self._kinds[key]
            for level in _LEVELS:
                specs = _described(leaves, kind, level)
                known = tuple(repr(each) if isinstance(each, Fixed) else each for each in specs)
                if (
                    known not in kind.plans
                    and len(kind.plans) < _MAX_PLANS
                    and len(kind.refused[level]) < _MAX_REFUSALS
                ):
                    is_new = not any(known in each for each in kind.refused.values())
                    if is_new and (graphs := self.attempt(Inputs(outline, specs, active, captured), seeds, joint)):
                        kind.plans[known] = Plan(graphs, self._compile, level.open_numbers == _NUMBERS)
                    else:
                        kind.refused[level].add(known)
                if plan := kind.plans.get(known):
                    return plan
        return None

    def attempt(self, inputs: Inputs, seeds: Sequence[int] | None, joint: bool) -> Differentiated | None:
        try:
            return differentiate(self.graph, inputs, seeds, joint)
        except Undecided as error:
            self.obstacle = str(error)
            return None


def _kind_of(leaf: object) -> object:
    return (
        (leaf.dtype, leaf.ndim)
        if isinstance(leaf, np.ndarray)
        else type(leaf)
        if type(leaf) in _NUMBERS
        else repr(leaf)
    )


def _described(leaves: Sequence[Any], kind: _Kind, level: _Level) -> list[Spec]:
    symbols: dict[int, sizes.Size] = {}

    def loosened(size: int, place: tuple[int, int]) -> sizes.Size:
        """0 and 1 stay as they are, since they change what operators do. Sizes that are equal now share a symbol."""
        if len(kind.sizes[place]) < 2:
            kind.sizes[place].add(size)
        if len(kind.sizes[place]) < 2 or size < 2:
            return size
        return symbols.setdefault(size, sizes.symbol(f"n{len(symbols)}", 2))

    def described(position: int, leaf: Any) -> Spec:
        if not isinstance(leaf, np.ndarray):
            return types.type_of(leaf) if type(leaf) in level.open_numbers else Fixed(leaf)
        shape = [loosened(size, (position, dim)) for dim, size in enumerate(leaf.shape)]
        return TensorType(leaf.dtype, tuple(shape) if level.sizes_vary else leaf.shape)

    return list(itertools.starmap(described, enumerate(leaves)))
