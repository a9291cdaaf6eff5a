"""The differentiated versions of one graph. Sizes are constants until calls differ in them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from opscript import forks, types
from opscript.ir import Graph
from opscript.jit.passes.gradients import Differentiated, Inputs, differentiate
from opscript.jit.passes.specialize import Fixed
from opscript.jit.passes.specialize.values import is_constant
from opscript.jit.runtime.retargetable import Function
from opscript.ops.core.staged import Undecided
from opscript.types import Array, TensorType, Type, sizes
from opscript.types.containers import Outline

_MAX_ATTEMPTS = 24  # for one kind of call; those that no version then fits go on a tape
_MAX_REFUSALS = 6

Spec = Type | Fixed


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


class _Kind:
    """The calls that differ only in their sizes and their numbers."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan | None] = {}
        self.sizes: dict[tuple[int, int], set[int]] = collections.defaultdict(set)
        self.refusals = 0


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
            for specs, numbers_vary in _descriptions(leaves, kind):
                known = tuple(repr(each) if isinstance(each, Fixed) else each for each in specs)
                if known not in kind.plans and len(kind.plans) < _MAX_ATTEMPTS and kind.refusals < _MAX_REFUSALS:
                    graphs = self.attempt(Inputs(outline, specs, active, captured), seeds, joint)
                    kind.plans[known] = graphs and Plan(graphs, self._compile, numbers_vary)
                    kind.refusals = 0 if graphs else kind.refusals + 1
                if plan := kind.plans.get(known):
                    return plan
        return None

    def attempt(self, inputs: Inputs, seeds: Sequence[int] | None, joint: bool) -> Differentiated | None:
        try:
            return differentiate(self.graph, inputs, seeds, joint)
        except Undecided as error:
            self.obstacle = str(error)
            return None


def _is_open(leaf: object) -> bool:
    return type(leaf) in (int, float, complex)


def _kind_of(leaf: object) -> object:
    return (leaf.dtype, leaf.ndim) if isinstance(leaf, np.ndarray) else type(leaf) if _is_open(leaf) else repr(leaf)


def _descriptions(leaves: Sequence[Any], kind: _Kind) -> Iterator[tuple[list[Spec], bool]]:
    symbols: dict[int, sizes.Size] = {}

    def loosened(size: int, place: tuple[int, int]) -> sizes.Size:
        """0 and 1 stay as they are, since they change what operators do. Sizes that are equal now share a symbol."""
        if len(kind.sizes[place]) < 2:
            kind.sizes[place].add(size)
        if len(kind.sizes[place]) < 2 or size < 2:
            return size
        return symbols.setdefault(size, sizes.symbol(f"n{len(symbols)}", 2))

    def described(leaf: Any, position: int, sizes_vary: bool, numbers_vary: bool) -> Spec:
        if not isinstance(leaf, np.ndarray):
            return types.type_of(leaf) if numbers_vary and _is_open(leaf) else Fixed(leaf)
        shape = [loosened(size, (position, dim)) for dim, size in enumerate(leaf.shape)] if sizes_vary else leaf.shape
        return TensorType(leaf.dtype, tuple(shape))

    for sizes_vary, numbers_vary in ((True, True), (True, False), (False, True), (False, False)):
        yield (
            [described(leaf, position, sizes_vary, numbers_vary) for position, leaf in enumerate(leaves)],
            numbers_vary,
        )
